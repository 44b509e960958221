//! Files and folders as people save them.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

fn encodings(text: &str) -> [Vec<u8>; 5] {
    let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzipped.write_all(text.as_bytes()).unwrap();
    [
        format!("\u{feff}\r\n{}", text.replace('\n', "\r\n\r\n")).into_bytes(),
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
        gzipped.finish().unwrap(),
        ruzstd::encoding::compress_to_vec(text.as_bytes(), ruzstd::encoding::CompressionLevel::Fastest),
    ]
}

/// Changes every number, flag and string, but for a tool's arguments, which the model wrote.
fn respelled(value: &Value, change: fn(&Value) -> Option<Value>) -> Value {
    match value {
        Value::Array(items) => items.iter().map(|item| respelled(item, change)).collect(),
        Value::Object(fields) => Value::from_iter(fields.iter().map(|(key, field)| match key.as_str() {
            "arguments" | "input" => (key, field.clone()),
            _ => (key, respelled(field, change)),
        })),
        _ => change(value).unwrap_or_else(|| value.clone()),
    }
}

fn time(value: &Value) -> Option<jiff::Timestamp> {
    value.as_str()?.parse().ok()
}

#[test]
fn every_format_gives_the_same_reports_however_it_is_saved() {
    let spellings: [fn(&Value) -> Option<Value>; 5] = [
        |value| (value.is_number() || value.is_boolean()).then(|| value.to_string().into()),
        |value| value.as_f64().map(Value::from),
        |value| Some(time(value)?.as_millisecond().into()),
        |value| {
            Some(time(value)?.display_with_offset(jiff::tz::offset(-5)).to_string().replace('T', " ").into())
        },
        |value| Some(time(value)?.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string().into()),
    ];
    let texts = FIXTURES.iter().chain(&["atif.json"]).map(|name| fs::read_to_string(fixture(name)).unwrap());
    let messages = json!([{"role": "user", "content": "Où est ma commande ?"}, {"role": "assistant", "content": "Ici."}]);
    for text in texts.chain([lines(messages.as_array().unwrap())]) {
        let records = serde_json::Deserializer::from_str(&text).into_iter::<Value>().map(Result::unwrap);
        let (records, expected) = (Value::from_iter(records), replay(&text));
        assert!(!expected.is_empty());
        let pretty = format!("{records:#}");
        let flat = pretty.lines().map(|line| format!("{}\n", line.trim_start())).collect();
        let layouts = [records.to_string(), pretty.replace("\n  ", "\n\t"), flat, pretty];
        let layouts =
            layouts.into_iter().chain(spellings.map(|change| respelled(&records, change).to_string()));
        for (number, saved) in layouts.map(String::into_bytes).chain(encodings(&text)).enumerate() {
            let ran = run(rotwatch().args(["replay", "-", "--format", "json"]), saved).ok();
            assert_eq!(ran.json(), expected, "form {number} of {text}");
        }
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_the_cause() {
    for (saved, cause) in [
        (
            &b"{\"type\": \"chunk\", \"agent_id\": \"caf\xe9 7\"}\n"[..],
            "line 1: not valid JSON: the text isn't UTF-8",
        ),
        (b"{\"steps\": [\n  {\"cost_usd\": NaN}]}\n", "NaN and Infinity must be null"),
        (b"{\"logprobs\": [-Infinity]}\n", "NaN and Infinity must be null"),
        (b"{\0\"\0a\0\"\0:\x001\0}\0", "UTF-16 with no byte-order mark"),
        (b"\xfd7zXZ\0", "packed with xz"),
    ] {
        assert_contains(&run(rotwatch().args(["replay", "-"]), saved).error(), cause);
    }
}

#[test]
fn the_configuration_file_reads_the_same_however_it_is_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let toml = "[scoring]\nwindow_seconds = 5\n\n[[policy]]\nname = \"équipe\"\npercent = 50\n";
    let reports = |saved: &[u8]| {
        fs::write(&file, saved).unwrap();
        let mut replay = rotwatch();
        replay.args(["replay", "--format", "json", "--config"]).arg(file.path()).arg(fixture("events.jsonl"));
        run(&mut replay, "").ok().json()
    };
    let expected = reports(toml.as_bytes());
    assert_eq!(expected[0]["policy"]["name"], "équipe");
    let quoted = toml.replace("= 50", "= \"50\"").replace("= 5\n", "= \"5\"\n");
    for saved in encodings(toml).into_iter().chain([quoted, toml.replace('\n', "\r")].map(String::into_bytes))
    {
        assert_eq!(reports(&saved), expected);
    }
}

#[test]
fn a_folder_s_other_files_are_skipped_and_a_run_s_parts_are_read_in_order() {
    let folder = TempDir::new().unwrap();
    let step = |tokens: u64| json!({"source": "agent", "message": "", "metrics": {"prompt_tokens": tokens}});
    let part = |session: &str, index: u8, steps: Value| json!({"schema_version": "ATIF-v1.6", "session_id": session, "agent": {"extra": {"continuation_index": index}}, "steps": steps});
    let handoff = json!({"source": "system", "message": "Performed context summarization and handoff."});
    for (name, content) in [
        ("trajectory.json", part("r", 0, json!([step(50_000), handoff]))),
        ("trajectory.cont-2.json", part("r-cont-2", 2, json!([step(2000), handoff]))),
        ("trajectory.cont-10.json", part("r-cont-10", 10, json!([step(3000)]))),
        ("config.json", json!({"trial": 1})),
        ("agent-1.meta.json", json!({"agentType": "Explore"})),
    ] {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    let ran = run(rotwatch().args(["replay", "--format", "json"]).arg(folder.path()), "").ok();
    let calls = ran.json().into_iter().filter(|report| report["cause"] == "llm_call");
    let calls = calls.map(|it| json!([it["agent_id"], it["context"]["tokens"], it["context"]["generation"]]));
    assert_eq!(Value::from_iter(calls), json!([["r", 50_000, 0], ["r", 2000, 1], ["r", 3000, 2]]));
    assert_eq!(ran.stderr.lines().count(), 1);
    assert_contains(&ran.stderr, "config.json, line 1: warning: this is neither events nor a transcript");
    run(rotwatch().arg("replay").arg(folder.path().join("config.json")), "").error();
}

#[test]
fn a_file_that_was_meant_for_us_but_is_not_understood_fails_its_folder() {
    let good = json!({"type": "llm_call", "agent_id": "a", "input_tokens": 9000});
    let replay_beside = |first: &Value, records: &[Value]| {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("first.json"), first.to_string()).unwrap();
        fs::write(folder.path().join("second.jsonl"), lines(records)).unwrap();
        run(rotwatch().arg("replay").arg(folder.path()), "")
    };
    let (package, counts) = (json!({"name": "app", "type": "module"}), json!({"promptTokenCount": 9000}));
    replay_beside(&good, &[package.clone(), package.clone()]).ok();
    replay_beside(&good, &[json!({"totals": counts})]).ok();
    for (records, cause) in [
        (vec![json!({"type": "lm_call", "agent_id": "b"})], "type: expected one of llm_call"),
        (
            vec![json!({"kind": "start"}), json!({"kind": "reply", "usage": counts})],
            "a format that isn't known",
        ),
        (
            vec![json!({"type": "reply", "sessionId": "s", "usageMetadata": counts})],
            "a format that isn't known",
        ),
    ] {
        assert_contains(&replay_beside(&good, &records).error(), cause);
    }
    assert_contains(&replay_beside(&package, std::slice::from_ref(&package)).error(), "none of the files");
}
