//! Commands that need no daemon.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

fn text_of(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

#[test]
fn replay_prints_a_timeline_for_people() {
    let shown = run(rotwatch().arg("replay").arg(fixture("claude-code.jsonl")), "").ok().stdout;
    for part in [
        "cc-1: claude-sonnet-4-20250514, window 200,000 (catalog), limit 167,000 (harness), 2026-03-01 UTC",
        "09:01:00  llm_call         198,500   99%    198,800",
        "=> compact_context (high, overflow, +",
        "compacted: 177,821 tokens freed",
        "Sessions: 2. Reports: 8. Triggers: 1.",
    ] {
        assert_contains(&shown, part);
    }
}

#[test]
fn ids_cannot_steer_the_terminal() {
    let event = json!({"type": "llm_call", "agent_id": "a\u{1b}[2J\nb", "input_tokens": 1});
    assert_contains(&run(rotwatch().args(["replay", "-"]), event.to_string()).ok().stdout, r"a\u{1b}[2J\nb");
}

#[test]
fn flags_override_the_file() {
    let model = |flags: &[&str]| {
        let model =
            &run(rotwatch().args(["replay", "-", "--format", "json"]).args(flags), text_of("codex.jsonl"))
                .ok()
                .json()[0]["model"];
        json!([model["name"], model["context_window"], model["window_source"]])
    };
    assert_eq!(model(&[]), json!(["gpt-5.5", 258_400, "event"]));
    assert_eq!(model(&["--context-window", "32000"]), json!(["gpt-5.5", 32_000, "flag"]));
    assert_eq!(model(&["--model", "gpt-4o"]), json!(["gpt-4o", 128_000, "catalog"]));
}

#[test]
fn files_as_people_save_them_give_the_same_reports() {
    for name in ["events.jsonl", "codex.jsonl"] {
        let text = text_of(name);
        let records = Value::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
        let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzipped.write_all(text.as_bytes()).unwrap();
        for saved in [
            format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")).into_bytes(),
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("{records:#}").into_bytes(),
            gzipped.finish().unwrap(),
        ] {
            assert_eq!(
                run(rotwatch().args(["replay", "-", "--format", "json"]), saved).ok().json(),
                replay(&text)
            );
        }
    }
}

#[test]
fn a_bad_line_is_named_and_fails_the_command_but_its_neighbours_are_scored() {
    let call = |tokens: Value| json!({"type": "llm_call", "agent_id": "a", "input_tokens": tokens});
    let ran = run(
        rotwatch().args(["replay", "-", "--format", "json"]),
        lines(&[json!(1), json!("1,200"), json!(3)].map(call)),
    );
    assert_eq!(ran.json().len(), 2);
    assert_contains(&ran.error(), "standard input, line 2: input_tokens: expected a whole number");
    assert_contains(
        &run(rotwatch().args(["replay", "nowhere.jsonl"]), "").error(),
        "can't read nowhere.jsonl",
    );
}

#[test]
fn plan_lists_just_enough_or_all_that_may_go() {
    let plan = |name: &str, free: &str| {
        run(rotwatch().args(["plan", "--format", "json", "--free", free]).arg(fixture(name)), "")
            .ok()
            .json()
            .remove(0)
    };
    let ids = |plan: &Value| {
        Vec::from_iter(plan["chunks"].as_array().unwrap().iter().map(|chunk| chunk["chunk_id"].clone()))
    };
    let all = plan("mini-swe-agent.json", "1000000");
    let tokens = all["chunks"].as_array().unwrap().iter().map(|chunk| chunk["tokens"].as_u64().unwrap());
    assert_eq!((ids(&all).len(), all["freed_tokens"].as_u64()), (8, Some(tokens.sum())));
    assert!(!ids(&all).contains(&json!("m0")) && !ids(&all).contains(&json!("m1")));
    assert_eq!(ids(&plan("mini-swe-agent.json", "1")), ids(&all)[..1]);
    assert_eq!(plan("claude-code.jsonl", "1")["agent_id"], "cc-1");
}

#[test]
fn compare_shows_the_triggers_that_other_settings_would_change() {
    let other = tempfile::NamedTempFile::new().unwrap();
    let compare = |toml: &str| {
        std::fs::write(&other, toml).unwrap();
        run(
            rotwatch().args(["replay", "-", "--format", "json", "--compare"]).arg(other.path()),
            text_of("codex.jsonl"),
        )
        .ok()
        .json()
    };
    assert_eq!(compare("")[0]["sessions_changed"], 0);
    let changes =
        compare("[scoring.patterns]\ncycle_repeats = 4\n[[policy]]\nname = 'tight'\nbudget_tokens = 9000");
    let outline = Vec::from_iter(changes.iter().map(|change| json!([change["change"], change["signal"]])));
    assert!(
        outline.contains(&json!(["removed", "loop"])) && outline.contains(&json!(["added", "overflow"])),
        "{outline:?}"
    );
    let totals = changes.last().unwrap()["totals"].as_array().unwrap();
    assert!(totals.iter().any(|row| row["signal"] == "loop" && row["current"] == 1 && row["other"] == 0));
}

#[test]
fn baseline_gives_the_mean_and_deviation_over_runs() {
    let folder = tempfile::tempdir().unwrap();
    for (name, relevance) in [("a", json!(0.4)), ("b", json!(0.6)), ("c", json!(0.8)), ("d", Value::Null)] {
        let chunk = json!({"type": "chunk", "agent_id": "same", "chunk_id": name, "tokens": 500, "relevance": relevance});
        let call = json!({"type": "llm_call", "agent_id": "same", "input_tokens": 500});
        std::fs::write(folder.path().join(format!("{name}.jsonl")), lines([&chunk, &call])).unwrap();
    }
    let output = folder.path().join("baseline.txt");
    run(rotwatch().arg("baseline").arg(folder.path()).arg("--output").arg(&output), "").ok();
    let record: Value = std::fs::read_to_string(output).unwrap().parse().unwrap();
    assert_eq!(record["runs"], 4);
    assert_eq!(
        record["measures"]["quality.density"],
        json!({"runs": 3, "mean": 0.6, "standard_deviation": 0.2})
    );
    assert_eq!(
        record["measures"]["quality.freshness"],
        json!({"runs": 0, "mean": null, "standard_deviation": null})
    );
}

#[test]
fn send_says_when_no_daemon_answers() {
    let not_rotwatch = Mock::new(|_| Some("hello"));
    let complaint =
        run(rotwatch().args(["send", "--url", &not_rotwatch.url]).arg(fixture("events.jsonl")), "").error();
    assert_contains(&complaint, "it doesn't seem to be rotwatch");
}

#[test]
fn conversations_in_files_of_one_name_are_different_agents() {
    let folder = tempfile::tempdir().unwrap();
    for run in ["first", "second"] {
        let messages = json!([{"role": "user", "content": run}, {"role": "assistant", "content": "Done."}]);
        std::fs::create_dir(folder.path().join(run)).unwrap();
        std::fs::write(folder.path().join(run).join("messages.json"), messages.to_string()).unwrap();
    }
    assert_contains(
        &run(rotwatch().arg("replay").arg(folder.path()), "").ok().stdout,
        "Sessions: 2. Reports: 2.",
    );
}

#[test]
fn plan_leaves_out_a_session_that_ended_and_began_again() {
    let chunk = |id| json!({"type": "chunk", "agent_id": "a", "chunk_id": id, "tokens": 10});
    let end = json!({"type": "session_ended", "agent_id": "a"});
    let plan = run(
        rotwatch().args(["plan", "-", "--free", "99", "--format", "json"]),
        lines([&chunk("old"), &end, &chunk("new"), &end]),
    )
    .ok()
    .json();
    assert_eq!((&plan[0]["chunks"][0]["chunk_id"], &plan[0]["freed_tokens"]), (&json!("new"), &json!(10)));
}
