//! What earlier releases stored must open whole. Never change a sample in `tests/formats`.
//!
//! Each was left by its `events.jsonl`. Scores may change between releases, so only facts are checked.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::site::sqlite_rows;
use crate::support::*;

const REPORTS_STORED: usize = 4;
/// The release stored no cost, so its one call is counted, on its own day, and has no price.
const RELEASED_USAGE: (&str, [&str; 1]) = (
    "SELECT day, sum(llm_calls), sum(unpriced_calls), sum(cost_usd) FROM usage WHERE agent_id = 'coder-7' GROUP BY day",
    ["2026-03-01\t1\t1\t\\N"],
);

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(name)
}

fn unzipped(name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(std::fs::File::open(sample(name)).unwrap()).read_to_end(&mut bytes).unwrap();
    bytes
}

/// So that the samples neither expire nor are pruned, however old they get.
fn ageless(serve: &mut Command) -> Daemon {
    Daemon::spawn(serve.envs([
        ("ROTWATCH_SCORING__IDLE_SECONDS", "4000000000"),
        ("ROTWATCH_HISTORY__RETENTION_DAYS", "10000"),
        ("ROTWATCH_HISTORY__SUMMARY_RETENTION_DAYS", "10000"),
    ]))
    .ready()
}

#[track_caller]
fn assert_reported_as_unpriced(daemon: &Daemon) {
    let arguments = ["report", "--format", "json", "--until", "2026-03-02", "--url", &daemon.url];
    let summary = run(rotwatch().args(arguments), "").ok().json().remove(0);
    assert_eq!(
        json!([summary["sessions"], summary["unpriced_calls"], summary["cost_usd"]]),
        json!([2, 2, null])
    );
}

/// A resend of a stored event, and a new call.
fn carry_on(daemon: &Daemon) {
    let call = |id: &str| json!({"type": "llm_call", "agent_id": "coder-7", "session_id": "s1", "timestamp": "2026-03-01T09:01:00Z", "event_id": id, "input_tokens": 16_000});
    assert_eq!(daemon.post("/v1/events", lines(&[call("e1"), call("new")])).0, 200);
}

#[track_caller]
fn assert_carried_on(report: &Value) {
    assert_eq!(report["report_id"], "874ac8ef15dd2e6b.19ca8a03e80-4");
    assert_eq!((&report["labels"]["team"], &report["task_id"]), (&json!("search"), &json!("t1")));
    assert_eq!(report["model"]["name"], "claude-opus-4-20250514");
    assert_eq!((&report["window"]["llm_calls"], &report["window"]["tool_calls"]), (&json!(2), &json!(1)));
    // The stored call's price was never kept, so only the new one's is known.
    let cost = &report["cost"];
    assert_eq!(
        json!([cost["session_usd"], cost["priced_usd"], cost["unpriced_calls"]]),
        json!([null, 0.24, 1])
    );
    // Documents of 12,000 tokens, with their share of what the new call counted.
    let documents = report["context"]["tokens_by_kind"]["document"].as_u64().unwrap();
    assert!((12_000..12_500).contains(&documents), "{documents}");
    let poison = &report["recommendations"][0];
    assert_eq!((&poison["evict"], &poison["trigger"]), (&json!(["prices-v1", "notes"]), &json!(false)));
}

#[test]
fn the_sqlite_file_of_version_1_opens_whole() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("rotwatch.db"), unzipped("v1/rotwatch.db.gz")).unwrap();
    let daemon = ageless(rotwatch().arg("serve").current_dir(&home));
    assert_eq!(sqlite_rows(&home.path().join("rotwatch.db"), RELEASED_USAGE.0), RELEASED_USAGE.1);
    assert_reported_as_unpriced(&daemon);
    carry_on(&daemon);
    let reports = daemon.get("/v1/reports").1["reports"].take();
    assert_eq!(reports.as_array().unwrap().len(), REPORTS_STORED + 1);
    assert_carried_on(&reports[REPORTS_STORED]);
}

#[test]
fn state_of_version_2_opens_with_its_archive() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("rotwatch.db"), unzipped("v2/rotwatch.db.gz")).unwrap();
    let daemon = ageless(rotwatch().arg("serve").current_dir(&home));
    let call = |event: &str, call: &str| json!({"type": "llm_call", "agent_id": "long-1", "session_id": "s1", "timestamp": "2026-03-01T09:13:20Z", "event_id": event, "call_id": call, "input_tokens": if call == "m10" { 11_000 } else { 14_000 }});
    // An archived event id, an archived call id, and a new call.
    let events = [call("e10", "other"), call("other", "m10"), call("e40", "m40")];
    assert_eq!(daemon.post("/v1/events", lines(&events)).0, 200);
    let reports = daemon.get("/v1/reports").1["reports"].take();
    let [.., report] = &reports.as_array().unwrap()[..] else { panic!("there are no reports") };
    assert_eq!((&report["sequence"], &report["context"]["last_call_id"]), (&json!(41), &json!("m40")));
    assert_eq!((&report["window"]["llm_calls"], &report["window"]["tool_calls"]), (&json!(41), &json!(4)));
    assert_eq!(report["context"]["tokens_by_kind"]["tool_result"], 31);

    // The head is now of version 3, and the archive may still be of version 2.
    daemon.stop();
    let daemon = ageless(rotwatch().arg("serve").current_dir(&home));
    assert_eq!(daemon.post("/v1/events", lines(&[call("e11", "again"), call("e40", "again")])).0, 200);
    assert_eq!(daemon.get("/v1/reports").1["reports"], reports);
}

fn fill_topic(deployment: &Deployment, suffix: &str, policy: &str) {
    deployment.create_topic(suffix, 1, &[("cleanup.policy", policy)]);
    let (producer, topic): (BaseProducer, _) =
        (deployment.client().set("enable.idempotence", "true").create().unwrap(), deployment.topic(suffix));
    let records = std::fs::read_to_string(sample("v1/topics.jsonl")).unwrap();
    for record in
        records.lines().map(|line| line.parse::<Value>().unwrap()).filter(|record| record["topic"] == suffix)
    {
        let [key, value] =
            ["key", "value"].map(|part| record[part].as_str().map(|text| STANDARD.decode(text).unwrap()));
        producer
            .send(BaseRecord { key: key.as_ref(), payload: value.as_ref(), ..BaseRecord::to(&topic) })
            .unwrap();
    }
    producer.flush(std::time::Duration::from_secs(60)).unwrap();
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn the_state_topic_of_version_2_and_avro_reports_of_version_1_open_whole() {
    let deployment = Deployment::new();
    for (suffix, policy) in [("events", "delete"), ("state", "compact"), ("reports", "delete")] {
        fill_topic(&deployment, suffix, policy);
    }
    let daemon = ageless(&mut deployment.rotwatch("serve"));
    carry_on(&daemon);
    assert_carried_on(&deployment.await_records("reports", REPORTS_STORED + 1)[REPORTS_STORED].json());
    assert_eq!(deployment.await_history(REPORTS_STORED + 1).len(), REPORTS_STORED + 1);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn avro_events_and_sketches_of_version_1_give_the_reports_of_their_text() {
    let deployment = Deployment::new();
    fill_topic(&deployment, "events", "delete");
    let _daemon = deployment.serve();
    let expected = replay(&std::fs::read_to_string(sample("v1/events.jsonl")).unwrap());
    assert_same_reports(deployment.await_reports(expected.len()), expected);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn the_clickhouse_database_of_version_1_opens_whole() {
    let deployment = Deployment::new();
    Deployment { name: "default".into(), ..deployment.clone() }
        .sql(&format!("CREATE DATABASE {}", deployment.name));
    String::from_utf8(unzipped("v1/clickhouse.sql.gz"))
        .unwrap()
        .split(";\n")
        .for_each(|statement| _ = deployment.sql(statement));
    let daemon = ageless(&mut deployment.rotwatch("serve"));
    assert_eq!(
        daemon
            .post("/v1/events", json!({"type": "llm_call", "agent_id": "new", "input_tokens": 1}).to_string())
            .0,
        200
    );
    assert_eq!(deployment.await_history(REPORTS_STORED + 1).len(), REPORTS_STORED + 1);
    assert_eq!(deployment.sql("SELECT signal FROM triggers ORDER BY timestamp"), ["clash", "poisoning"]);
    assert_eq!(deployment.sql(RELEASED_USAGE.0), RELEASED_USAGE.1);
    assert_reported_as_unpriced(&daemon);

    // As when its reports had run out before the upgrade.
    let older = ["SELECT sum(sessions) FROM model_health", "SELECT tool, peak_tokens FROM tool_usage"];
    let before = older.map(|query| deployment.sql(query));
    deployment.sql("DELETE FROM usage_log WHERE agent_id != 'new'");
    assert_eq!(older.map(|query| deployment.sql(query)), before);
}
