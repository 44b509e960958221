//! `rotwatch report`, from files and from both stores.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::site::*;
use crate::support::*;

const FORMULA: &str = "=HYPERLINK(\"x\");=1";
const THRIFTY: &str = "[[policy]]\nname = \"thrifty\"\ncost_advice = true\n";

fn of(who: &Value, timestamp: impl Into<Value>, mut event: Value) -> Value {
    event["timestamp"] = timestamp.into();
    event.as_object_mut().unwrap().extend(who.as_object().unwrap().clone());
    event
}

/// A million tokens cost $3.75 to write, $0.30 to read and $15 as output.
fn call(read: u32, written: u32, finish_reason: &str) -> Value {
    json!({
        "type": "llm_call", "model": "claude-sonnet-4", "input_tokens": read + written, "cache_read_tokens": read,
        "cache_write_tokens": written, "output_tokens": 1000, "finish_reason": finish_reason,
    })
}

/// Sessions that are all still open. January's costs $0.98625, February's has no price, and March's is long.
fn quarter() -> String {
    let january = json!({"agent_id": "jan", "labels": {"team": "search", "project": "shop"}});
    let tool = |name: &str, tokens: u32| json!({"type": "tool_call", "tool": name, "result_tokens": tokens});
    let february = json!({"agent_id": ODD_ID, "labels": {"team": FORMULA, "project": ODD_ID}});
    let mut events = vec![
        of(&january, "2026-01-06T21:00:00Z", call(0, 100_000, "tool_calls")),
        of(&january, "2026-01-06T21:00:05Z", tool("mcp__github__search", 20_000)),
        of(&january, "2026-01-06T21:00:10Z", call(100_000, 21_000, "stop")),
        of(&january, "2026-01-07T08:00:00Z", call(0, 122_000, "tool_calls")),
        of(
            &january,
            "2026-01-07T08:00:10Z",
            json!({"type": "compacted", "tokens_after": 9000, "forced": true}),
        ),
        of(&february, "2026-02-02T09:00:00Z", tool(ODD_ID, 500)),
        of(
            &february,
            "2026-02-02T09:00:01Z",
            json!({"type": "llm_call", "model": ODD_ID, "input_tokens": 127_000}),
        ),
    ];
    let march = json!({"agent_id": "mar", "labels": {"team": "search"}});
    for step in 0..80 {
        let mut call = call(step * 5000, 5000, "stop");
        call["model"] = "claude-sonnet-4-6".into();
        call["context_window"] = 1_000_000.into();
        events.push(of(&march, 1_772_355_600 + step * 30, call));
    }
    lines(&events)
}

fn report(arguments: &[&str]) -> Command {
    let mut command = with_args(rotwatch(), &["report"]);
    command.args(arguments);
    command
}

fn from_events(events: &str, arguments: &[&str]) -> Value {
    run(report(&["-", "--format", "json"]).args(arguments), events).ok().json().remove(0)
}

fn from_history(site: &Site, arguments: &[&str]) -> Value {
    let mut command = report(&["--url", &site.reader().url, "--format", "json"]);
    run(command.args(arguments).env("ROTWATCH_HTTP__READ_TOKEN", READ_TOKEN), "").ok().json().remove(0)
}

fn pick(rows: &Value, fields: &[&str]) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| Value::from_iter(fields.iter().map(|field| row[field].clone())))
        .collect()
}

fn home_with_policy() -> (TempDir, String) {
    let home = TempDir::new().unwrap();
    let policy = home.path().join("policy.toml");
    fs::write(&policy, THRIFTY).unwrap();
    (home, policy.display().to_string())
}

#[test]
fn a_week_has_its_own_bill_misses_tools_and_compactions() {
    let week = from_events(&quarter(), &["--since", "2026-01-05", "--until", "2026-01-12"]);
    assert_eq!(json!([week["sessions"], week["llm_calls"], week["cost_usd"]]), json!([1, 3, 0.98625]));
    let days = json!([["2026-01-06", 0.51375], ["2026-01-07", 0.4725]]);
    assert_eq!(pick(&week["by"]["day"], &["name", "cost_usd"]), days);
    // 121,000 tokens were written again, which a hit would have read.
    assert_eq!(week["cache_miss_causes"], json!([{"cause": "idle", "calls": 1, "cost_usd": 0.41745}]));
    // Its output was written to the cache twice.
    assert_eq!(pick(&week["mcp_servers"], &["name", "tokens"]), json!([["github", 20_000]]));
    assert!((week["tools"][0]["cost_usd"].as_f64().unwrap() - 0.15).abs() < 0.01, "{}", week["tools"]);
    let forced = pick(&week["latest_forced_compactions"], &["agent_id", "timestamp"]);
    assert_eq!(forced, json!([["jan", "2026-01-07T08:00:10.000Z"]]));
    assert_eq!(week["savings"][0]["saving_usd"], 0.42);
}

#[test]
fn an_unknown_price_is_counted_and_never_shown_as_nothing() {
    let label = format!("team={FORMULA}");
    let unpriced = from_events(&quarter(), &["--label", &label]);
    assert_eq!(json!([unpriced["cost_usd"], unpriced["unpriced_calls"]]), json!([null, 1]));
    let worst = pick(&unpriced["worst_sessions"], &["lowest_at", "limiting_signal"]);
    assert_eq!(worst[0][0], "2026-02-02T09:00:01.000Z", "{worst}");
    let screen = run(&mut report(&["-", "--label", &label]), quarter()).ok().stdout;
    assert_contains(&screen, "1 call with no known price");
    assert!(!screen.contains('$'), "{screen}");
}

#[test]
fn what_if_compares_the_bill_with_that_of_agents_that_obey() {
    let (_home, policy) = home_with_policy();
    let summary = from_events(&quarter(), &["--what-if", &policy]);
    let [actual, simulated] = ["actual", "simulated"].map(|side| &summary["what_if"][side]);
    assert_eq!(actual["cost_usd"], summary["cost_usd"]);
    let saved = actual["cost_usd"].as_f64().unwrap() - simulated["cost_usd"].as_f64().unwrap();
    assert!(saved > 1.0 && simulated["compactions"].as_u64() > actual["compactions"].as_u64(), "{simulated}");
    assert!((summary["savings"][0]["saving_usd"].as_f64().unwrap() - saved).abs() < 0.01);
}

fn assert_history_agrees_with_files(site: &Site) {
    let (_home, policy) = home_with_policy();
    assert_eq!(from_history(site, &[]), from_events("", &[]));
    let reports = site.fill(&quarter());
    for arguments in [
        &["--what-if", &policy][..],
        &["--since", "2026-01-07T08:30:00Z", "--until", "2026-02-03", "--by", "agent_name"],
        &["--label", "team=search", "--by", "label:project"],
    ] {
        assert_eq!(from_history(site, arguments), from_events(&quarter(), arguments), "{arguments:?}");
    }
    let open =
        site.sql("SELECT closed + 0, round(cost_usd, 5), cache_misses FROM sessions WHERE agent_id = 'jan'");
    assert_eq!(open, ["0\t0.98625\t1"]);

    let (mut exported, mut page) = (Vec::new(), site.ask("/v1/export", &[("limit", "30")]));
    while let Value::Array(reports) = page["reports"].take() {
        exported.extend(reports);
        if let Some(cursor) = page["next_cursor"].as_str() {
            page = site.ask("/v1/export", &[("limit", "30"), ("cursor", cursor)]);
        }
    }
    assert_same_reports(exported, reports);

    let user = |n: u32| json!({"type": "llm_call", "agent_id": format!("u{n}"), "agent_name": "Many", "input_tokens": 1, "cost_usd": n, "labels": {"user": n.to_string()}});
    let mut send = with_args(rotwatch(), &["send", "-", "--url", &site.writer().url]);
    run(send.env("ROTWATCH_HTTP__INGEST_TOKEN", INGEST_TOKEN), lines(&Vec::from_iter((1..=1003).map(user))))
        .ok();
    eventually("the users", || (site.sql("SELECT count(*) FROM sessions") == ["1006"]).then_some(()));
    let users =
        site.ask("/v1/summary", &[("by", "label:user"), ("agent_name", "Many")])["by"]["label:user"].take();
    assert_eq!(pick(&users, &["name", "sessions", "cost_usd"])[1000], json!(["(other)", 3, 6.0]));
    let sample = site.ask("/v1/export", &[("sample", "0.1"), ("agent_name", "Many"), ("limit", "1000")]);
    assert!((50..150).contains(&sample["reports"].as_array().unwrap().len()));
}

#[test]
fn sqlite_agrees_with_files() {
    assert_history_agrees_with_files(&Site::on_sqlite());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn clickhouse_agrees_with_files() {
    assert_history_agrees_with_files(&Site::on_clickhouse(&Deployment::new()));
}

#[test]
fn users_text_stays_text_on_the_screen_the_page_and_the_sheet() {
    let home = TempDir::new().unwrap();
    let screen = run(report(&["-", "--html", "page.html"]).current_dir(&home), quarter()).ok().stdout;
    assert!(screen.contains("<img src=x>") && !screen.contains('\u{1b}'), "{screen}");
    assert!(
        screen.lines().count() <= 45 && screen.lines().all(|line| line.chars().count() <= 80),
        "{screen}"
    );

    let page = fs::read_to_string(home.path().join("page.html")).unwrap();
    assert_contains(&page, "&lt;img src=x&gt;");
    assert!(["<img", "<script", "<link", "url(", "href="].iter().all(|outside| !page.contains(outside)));

    let sheet = run(&mut report(&["-", "--format", "csv", "--by", "team"]), quarter()).ok().stdout;
    let rows = Vec::from_iter(csv::Reader::from_reader(sheet.as_bytes()).into_records().map(Result::unwrap));
    let cells = Vec::from_iter(rows.iter().map(|row| (&row[1], &row[2], row[3].is_empty())));
    assert_eq!(cells, [("search", "2", false), (&format!("'{FORMULA}"), "1", true)]);
}

#[test]
fn a_copied_or_forked_transcript_counts_once() {
    // A call, its tool's result, and a compaction.
    let step = |session: &str, n: u32| {
        let (usage, tool) = (json!({"input_tokens": 100_000, "output_tokens": 0}), format!("toolu_{n:024}"));
        let request = json!({"type": "tool_use", "id": tool, "name": "Read", "input": {}});
        let message = json!({"id": format!("msg_{n:024}"), "role": "assistant", "model": "claude-sonnet-4", "content": [{"type": "text", "text": "a secret"}, request], "usage": usage});
        let result = json!({"type": "tool_result", "tool_use_id": tool, "content": "word ".repeat(1000)});
        let records = [
            json!({"type": "assistant", "message": message}),
            json!({"type": "user", "message": {"role": "user", "content": [result]}}),
            json!({"type": "system", "subtype": "compact_boundary"}),
        ];
        let stamp = |(record, second): (Value, u32)| {
            let who = json!({"sessionId": session, "uuid": format!("{session}-{n}-{second}")});
            of(&who, format!("2026-03-01T09:0{n}:0{second}Z"), record)
        };
        Vec::from_iter(records.into_iter().zip(0..).map(stamp))
    };
    let transcript = |session, steps| lines(&Vec::from_iter((0..steps).flat_map(|n| step(session, n))));
    let home = TempDir::new().unwrap();
    for (name, session, steps) in
        [("a", "s1", 2), ("a-copy", "s1", 2), ("fork", "s2", 3), ("unused-fork", "s3", 2)]
    {
        fs::write(home.path().join(format!("{name}.jsonl")), transcript(session, steps)).unwrap();
    }
    let returned = from_events(&transcript("s1", 3), &[])["tools"][0]["tokens"].as_u64().unwrap();
    let printed = run(report(&["--format", "json"]).arg(home.path()), "").ok();
    assert!(!printed.stdout.contains("secret"));
    let site = Site::on_sqlite();
    let mut send = with_args(rotwatch(), &["send", "--url", &site.writer().url]);
    run(send.arg(home.path()).env("ROTWATCH_HTTP__INGEST_TOKEN", INGEST_TOKEN), "").ok();
    for summary in [printed.json().remove(0), from_history(&site, &[])] {
        assert_eq!(
            json!([summary["sessions"], summary["llm_calls"], summary["cost_usd"], summary["compactions"]]),
            json!([2, 3, 0.9, 3])
        );
        assert_eq!(summary["tools"][0]["tokens"], returned);
    }
}

#[test]
fn a_session_is_among_the_worst_for_its_lowest_moment_in_any_hour() {
    let call = |hour: u32, tokens: u32| json!({"type": "llm_call", "agent_id": "a", "model": "gpt-4o", "input_tokens": tokens, "timestamp": format!("2026-03-01T0{hour}:30:00Z")});
    let compacted = json!({"type": "compacted", "agent_id": "a", "tokens_after": 900, "timestamp": "2026-03-01T03:00:00Z"});
    let summary = from_events(&lines(&[call(1, 1000), call(2, 127_000), compacted, call(4, 1000)]), &[]);
    let worst = pick(&summary["worst_sessions"], &["lowest_at", "limiting_signal"]);
    assert_eq!(worst, json!([["2026-03-01T02:30:00.000Z", "overflow"]]));
}

#[test]
fn the_final_counts_of_a_sessions_last_call_are_billed() {
    let frame = |output: u32| json!({"type": "llm_call", "agent_id": "a", "call_id": "c", "model": "claude-sonnet-4", "input_tokens": 1000, "output_tokens": output});
    assert_eq!(from_events(&lines(&[frame(1), frame(2000)]), &[])["cost_usd"], 0.033);
}

#[test]
fn bad_input_is_named_and_harms_no_file() {
    let home = TempDir::new().unwrap();
    fs::write(home.path().join("run.jsonl"), quarter()).unwrap();
    for (arguments, cause) in [
        (&["--html", "run.jsonl", "-"][..], "run.jsonl exists and isn't a page"),
        (&["run.jsonl", "--html", "missing/page.html"], "can't write missing/page.html"),
        (&["run.jsonl", "--what-if", "missing.toml"], "missing.toml"),
        (&["run.jsonl", "--since", "2026-02-01", "--until", "2026-01-01"], "--since must be before --until"),
        (&["run.jsonl", "--since", "soon"], "or a date such as"),
        (&["run.jsonl", "--by", "colour"], "expected day, team"),
        (&["--model", "o3"], "FILE"),
    ] {
        assert_contains(&run(report(arguments).current_dir(&home), "").error(), cause);
    }
    assert_eq!(fs::read_to_string(home.path().join("run.jsonl")).unwrap(), quarter());
    assert_contains(
        &run(rotwatch().args(["replay", "-", "--format", "csv"]), "").error(),
        "only `rotwatch report`",
    );

    let partly = run(&mut report(&["-"]), quarter() + "{\"type\": \"llm_call\"}\n");
    assert_contains(&partly.stdout, "in 3 sessions");
    assert_contains(&partly.error(), "1 record was left out");
}
