//! Forgetting, on both runtimes. Every name that must go has `doomed` in it.

use std::collections::BTreeMap;
use std::process::Command;

use reqwest::blocking::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::site::{INGEST_TOKEN, READ_TOKEN, with_args};
use crate::support::*;
use crate::telemetry::Scrape;

const DOOMED: &str = "doomed'?\\/é";

fn call(agent: &str, session: &str, more: Value) -> Value {
    let mut call = json!({"type": "llm_call", "agent_id": agent, "session_id": session, "model": "gpt-4o", "input_tokens": 126_000});
    call.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    call
}

fn team(name: &str) -> Value {
    json!({"labels": {"team": name}})
}

fn under(parent: &str) -> Value {
    json!({"parent_agent_id": parent})
}

/// A session that leaves a row in every table.
fn whole_run(agent: &str, session: &str, name: &str) -> Vec<Value> {
    let event = |more| call(agent, session, more);
    vec![
        event(team(name)),
        event(json!({"type": "tool_call", "tool": name, "result_tokens": 500})),
        event(json!({"type": "recommendation_result", "recommendation_id": "", "result": "applied"})),
        event(json!({"type": "compacted", "tokens_after": 9000})),
        event(json!({"type": "session_ended"})),
    ]
}

fn fill(daemon: &Daemon) {
    for (agent, name) in [(DOOMED, "doomed-team"), ("kept", "kept-team")] {
        let mut run = whole_run(agent, "run", name);
        let ask = || Some(daemon.post("/v1/advice", run[0].to_string())).filter(|answer| answer.0 == 200);
        run[2]["recommendation_id"] = eventually("advice", ask).1["recommendations"][0]["id"].clone();
        assert_eq!(daemon.post("/v1/events", lines(&run[1..])).1["accepted"], 4);
    }
    let events = [
        call(DOOMED, "doomed-open", team("doomed-team")),
        // One sub-agent's id serves two parents.
        call("researcher", "doomed-open", under(DOOMED)),
        call("doomed-grandchild", "doomed-open", under("researcher")),
        call("researcher", "run", under("kept")),
        call("kept-grandchild", "run", under("researcher")),
        // It has the label for only a part of one session.
        call("shared", "doomed-job", json!({})),
        call("shared", "doomed-job", team("doomed-customer")),
        call("shared", "doomed-job", team("other")),
        call("shared", "kept-job", team("other")),
    ];
    assert_eq!(daemon.post("/v1/events", lines(&events)).1["accepted"], events.len());
    let span = json!({
        "traceId": "1".repeat(32), "spanId": "2".repeat(16), "startTimeUnixNano": "1772355600000000000", "endTimeUnixNano": "1772355601000000000",
        "attributes": [
            {"key": "gen_ai.conversation.id", "value": {"stringValue": "doomed-traced"}},
            {"key": "gen_ai.usage.input_tokens", "value": {"intValue": "500"}},
        ],
    });
    let resource = json!({"attributes": [{"key": "team", "value": {"stringValue": "doomed-customer"}}]});
    let traces = json!({"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]});
    assert_eq!(daemon.post("/v1/traces", traces.to_string()).0, 200);
    let check = json!({"name": "check_my_health", "arguments": {"token_count": 7, "agent_id": DOOMED}});
    let request = Client::new()
        .post(format!("{}/mcp", daemon.url))
        .header("accept", "application/json, text/event-stream");
    request
        .json(&json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": check}))
        .send()
        .unwrap();
}

fn delete(daemon: &Daemon, path: &str, token: &str) -> (u16, Value) {
    let client = Client::builder().timeout(None).build().unwrap();
    let answer = client.delete(format!("{}{path}", daemon.url)).bearer_auth(token).send().unwrap();
    (answer.status().as_u16(), answer.json().unwrap())
}

/// Straight after `fill`, so that on Kafka some of it is still on its way.
fn forget_the_doomed(daemon: &Daemon, forget: impl Fn() -> Command) {
    let label = |more: &[&str]| run(forget().args(["--label", "team=doomed-customer"]).args(more), "").ok();
    let planned = label(&["--dry-run", "--format", "json"]).json().remove(0);
    assert_eq!((&planned["sessions"], &planned["reports"]), (&json!(2), &json!(4)));
    assert_contains(
        &label(&[]).stdout,
        "agents: 2 (doomed-traced, shared)\n  sessions: 2 in history, 2 in state",
    );

    let (status, removed) = delete(daemon, "/v1/agents/doomed'%3F%5C%2F%C3%A9", "none");
    assert_eq!(
        (status, &removed["agent_ids"]),
        (200, &json!([DOOMED, "doomed-grandchild", "researcher"])),
        "{removed}"
    );
    assert_eq!(["sessions", "sessions_in_state", "mcp_calls"].map(|key| removed[key].clone()), [4, 4, 1]);
    assert_contains(&run(forget().arg("kep"), "").error(), "nothing is stored about the agent \"kep\"");

    assert_only_the_others_are_left(daemon);
    let metrics = Scrape::of(daemon).0;
    assert!(metrics.contains("kept-team") && !metrics.contains("doomed"), "{metrics}");
    assert!(!daemon.log().contains("doomed"));
}

fn assert_only_the_others_are_left(daemon: &Daemon) {
    let rows = daemon.get("/v1/agents?state=all").1["agents"].take();
    let name = |row: &Value| format!("{} {}", row["agent_id"], row["session_id"]).replace('"', "");
    let mut left = Vec::from_iter(rows.as_array().unwrap().iter().map(name));
    left.sort();
    assert_eq!(left, ["kept run", "kept-grandchild run", "researcher run", "shared kept-job"]);
}

fn a_later_event_starts_afresh(daemon: &Daemon) {
    let event = call(DOOMED, "doomed-open", json!({})).to_string();
    let report =
        eventually("advice", || Some(daemon.post("/v1/advice", event.clone())).filter(|it| it.0 == 200)).1;
    assert_eq!((&report["labels"], &report["sequence"]), (&json!({}), &json!(1)));
    let stored = || daemon.get("/v1/agents/-?agent_id=doomed'%3F%5C%2F%C3%A9").0 == 200;
    eventually("its report", || stored().then_some(()));
}

fn is_doomed(bytes: &[u8]) -> bool {
    bytes.windows(6).any(|word| word == b"doomed")
}

fn files_with_doomed_names(home: &TempDir) -> usize {
    let files = std::fs::read_dir(home).unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap());
    files.filter(|bytes| is_doomed(bytes)).count()
}

#[test]
fn standalone_no_byte_of_what_is_forgotten_stays_in_the_files() {
    let home = TempDir::new().unwrap();
    let start = || Daemon::spawn(rotwatch().arg("serve").current_dir(&home)).ready();
    let daemon = start();
    fill(&daemon);
    assert!(files_with_doomed_names(&home) > 0);
    forget_the_doomed(&daemon, || with_args(rotwatch(), &["forget", "--url", &daemon.url]));
    assert_eq!(files_with_doomed_names(&home), 0);

    drop(daemon);
    let daemon = start();
    assert_only_the_others_are_left(&daemon);
    a_later_event_starts_afresh(&daemon);
    let from_the_file =
        || run(rotwatch().args(["forget", DOOMED, "--db", "rotwatch.db"]).current_dir(&home), "");
    assert_contains(&from_the_file().error(), "another rotwatch has it open");
    daemon.stop();
    assert_contains(&from_the_file().ok().stdout, "reports: 1\n");
    assert_eq!(files_with_doomed_names(&home), 0);
}

fn assert_no_table_has_doomed_rows(deployment: &Deployment) {
    let tables =
        "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'";
    for table in deployment.sql(tables) {
        let rows = deployment.sql(&format!("SELECT * FROM {table}")).concat();
        assert!(!rows.contains("doomed"), "{table}: {rows}");
    }
    // It names no agent.
    assert_eq!(deployment.sql("SELECT uniqExact(recommendation_id) FROM result_log"), ["1"]);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn on_kafka_nothing_comes_back_by_a_restore_a_second_reading_or_a_dead_letter() {
    use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};

    let deployment = Deployment::new();
    let daemon = deployment.serve().ready();
    eventually("the tables", || deployment.try_sql("SELECT * FROM forgotten_log").ok());
    // Two sessions can't take their second event's labels, which become dead letters.
    let labels = |from: u32| Value::from_iter((from..from + 40).map(|number| (number.to_string(), "x")));
    let crowded = [(DOOMED, "doomed-open"), ("shared", "kept-job")];
    let crowded = crowded
        .map(|(agent, session)| [0, 40].map(|from| call(agent, session, json!({"labels": labels(from)}))));
    daemon.post("/v1/events", lines(crowded.as_flattened()));
    deployment.await_records("dead-letters", 2);
    fill(&daemon);
    forget_the_doomed(&daemon, || deployment.rotwatch("forget"));
    assert_no_table_has_doomed_rows(&deployment);
    let state = BTreeMap::from_iter(
        deployment.records("state").into_iter().map(|it| ((it.partition, it.key), it.value)),
    );
    assert!(!state.values().flatten().any(|value| is_doomed(value)));
    daemon.stop();

    let resent = run(deployment.rotwatch("dead-letters").arg("resend"), "").ok();
    assert_eq!(resent.stdout, "Sent again: 1\n");
    assert_contains(&resent.stderr, "it has been forgotten");
    let group: BaseConsumer =
        deployment.client().set("group.id", deployment.topic("history")).create().unwrap();
    let mut start = rdkafka::TopicPartitionList::new();
    start.add_partition_range(&deployment.topic("reports"), 0, Deployment::PARTITIONS - 1);
    start.set_all_offsets(rdkafka::Offset::Offset(0)).unwrap();
    group.commit(&start, CommitMode::Sync).unwrap();
    let (reports, daemon) = (deployment.records("reports").len() as f64, deployment.serve().ready());
    let stored = || Scrape::of(&daemon).series("rotwatch_stored_total").any(|(_, count)| count >= reports);
    eventually("the second reading", || stored().then_some(()));
    assert_no_table_has_doomed_rows(&deployment);
    assert_only_the_others_are_left(&daemon);
    a_later_event_starts_afresh(&daemon);
}

#[test]
fn only_the_admin_token_deletes_and_a_careless_request_deletes_nothing() {
    let home = TempDir::new().unwrap();
    let serve = |settings: &[(&str, &str)]| {
        let variables = settings.iter().map(|(name, value)| (format!("ROTWATCH_HTTP__{name}"), value));
        Daemon::spawn(rotwatch().arg("serve").envs(variables).current_dir(&home))
    };
    let open = serve(&[]).ready();
    open.post("/v1/events", call("a", "s", team("x")).to_string());
    for (path, status) in [
        ("/v1/agents", 400),
        ("/v1/agents/", 404),
        ("/v1/agents/%25", 404),
        ("/v1/agents?label=", 400),
        ("/v1/agents?label=team", 400),
        ("/v1/agents?label=team=", 400),
        ("/v1/agents?agent_id=", 400),
        ("/v1/agents?label=team=x&label=version=2", 400),
        ("/v1/agents/a?session_id=other", 400),
        ("/v1/agents/a?dry_run", 400),
        ("/v1/agents/a?dry_run=true", 200),
    ] {
        assert_eq!(delete(&open, path, "none").0, status, "{path}");
    }
    let from_a_page =
        Client::new().delete(format!("{}/v1/agents/a", open.url)).header("origin", "https://other.example");
    assert_eq!(from_a_page.send().unwrap().status(), 403);
    assert_eq!(open.post("/v1/events", r#"{"type":"forget","agent_id":"a","remove":true}"#).1["rejected"], 1);
    open.stop();

    let tokens = [("READ_TOKEN", READ_TOKEN), ("INGEST_TOKEN", INGEST_TOKEN), ("ADMIN_TOKEN", "admin")];
    for settings in [&tokens[..1], &tokens[1..2], &[("ALLOWED_HOSTS", "proxy.example")]] {
        let (status, answer) = delete(&serve(settings).ready(), "/v1/agents/a", settings[0].1);
        assert_eq!(status, 403);
        assert_contains(answer["error"].as_str().unwrap(), "set http.admin_token");
    }
    assert_contains(&serve(&[tokens[0], ("ADMIN_TOKEN", READ_TOKEN)]).failure(), "must differ");
    let guarded = serve(&tokens).ready();
    assert_eq!([READ_TOKEN, INGEST_TOKEN].map(|token| delete(&guarded, "/v1/agents/a", token).0), [401, 401]);
    let mut forget = with_args(rotwatch(), &["forget", "a", "--url", &guarded.url]);
    assert_contains(&run(forget.env("ROTWATCH_HTTP__ADMIN_TOKEN", "admin"), "").ok().stdout, "reports: 1\n");
}
