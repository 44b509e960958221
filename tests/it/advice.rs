//! `POST /v1/advice`, standalone and on Kafka.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const PATIENT: &str = "/v1/advice?timeout=25";

fn event(agent: &str, number: u32, mut fields: Value) -> Value {
    let common =
        json!({"agent_id": agent, "event_id": format!("e{number}"), "timestamp": 1_772_355_600 + number});
    fields.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
    fields
}

fn call(agent: &str, number: u32, tokens: u32) -> Value {
    event(agent, number, json!({"type": "llm_call", "model": "gpt-4o", "input_tokens": tokens}))
}

fn tool(agent: &str, number: u32, tokens: u32) -> Value {
    event(
        agent,
        number,
        json!({"type": "tool_call", "tool": format!("tool{number}"), "result_tokens": tokens}),
    )
}

#[track_caller]
fn ask(daemon: &Daemon, events: &[Value]) -> Value {
    let (status, report) = daemon.post(PATIENT, lines(events));
    assert_eq!(status, 200, "{report}");
    report
}

fn triggers(report: &Value) -> Vec<&Value> {
    let advice = report["recommendations"].as_array().unwrap().iter();
    advice.filter(|advice| advice["trigger"] == true).map(|advice| &advice["id"]).collect()
}

/// Returns the reports that should have been published.
fn contract(one: &Daemon, other: &Daemon) -> Vec<Value> {
    let events = [
        call("a", 1, 1000),
        tool("a", 2, 500),
        call("a", 3, 127_000),
        tool("a", 4, 100),
        tool("a", 5, 100),
        call("a", 6, 127_500),
        event("a", 7, json!({"type": "compacted", "tokens_after": 9000})),
    ];
    let published = replay(&lines(&events));
    let projected = |report: &Value| report["context"]["projected_tokens"].as_u64().unwrap();
    assert_eq!(ask(one, &events[..1]), published[0]);

    let quiet = ask(other, &events[1..2]);
    assert!(projected(&quiet) >= projected(&published[0]) + 500, "{quiet}");
    assert_eq!([&quiet["cause"], &quiet["report_id"]], [&json!("tool_call"), &published[0]["report_id"]]);

    let urgent = ask(one, &events[2..4]);
    assert!(!triggers(&published[1]).is_empty());
    assert_eq!(triggers(&urgent), triggers(&published[1]));
    assert!(projected(&urgent) >= projected(&published[1]) + 100, "{urgent}");
    assert_eq!(ask(other, &events[2..4]), urgent);

    let later = ask(one, &events[4..5]);
    assert_eq!((triggers(&later).len(), &later["recommendations"][0]["id"]), (0, triggers(&urgent)[0]));
    assert_eq!(&ask(other, &events[5..]), published.last().unwrap());

    let unknown = json!({"type": "recommendation_result", "recommendation_id": "r", "result": "applied"});
    for (path, events, status, cause) in [
        (PATIENT, vec![call("b", 1, 5), call("c", 1, 5)], 400, "same agent_id and session_id"),
        (PATIENT, vec![json!([])], 400, "at least one event"),
        (PATIENT, vec![json!({"type": "llm_call", "input_tokens": 5})], 400, "line 1: agent_id"),
        (PATIENT, vec![event("b", 2, unknown)], 404, "no such session"),
        ("/v1/advice?timeout=0", vec![call("b", 1, 5)], 400, "timeout: expected seconds"),
    ] {
        let (found, answer) = one.post(path, lines(&events));
        assert_eq!(found, status, "{answer}");
        assert_contains(answer["error"].as_str().unwrap(), cause);
    }
    published
}

#[test]
fn standalone_an_answer_takes_every_event_into_account_and_changes_no_report() {
    let home = TempDir::new().unwrap();
    let serve = || Daemon::spawn(rotwatch().arg("serve").current_dir(&home)).ready();
    let daemon = serve();
    let published = contract(&daemon, &daemon);
    assert_eq!(daemon.get("/v1/reports").1["reports"], json!(published));

    let request = [call("d", 1, 127_000), tool("d", 2, 100)];
    let answer = ask(&daemon, &request);
    daemon.stop();
    assert!(!triggers(&answer).is_empty());
    assert_eq!(ask(&serve(), &request), answer);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn on_kafka_any_replica_answers_and_a_request_that_timed_out_can_be_resent() {
    let deployment = Deployment::new();
    let serve = |role| {
        let mut command = deployment.rotwatch("serve");
        Daemon::spawn(command.args(["--roles", role]).env_remove("ROTWATCH_CLICKHOUSE__URL")).ready()
    };
    let (one, other) = (serve("api"), serve("api"));
    let request = [call("d", 1, 127_000), tool("d", 2, 100)];
    let timeout = eventually("the events to be stored", || {
        let (status, answer) = one.post("/v1/advice?timeout=1", lines(&request));
        assert_eq!(status, 504, "{answer}");
        (answer["accepted"] == 2).then_some(answer)
    });
    assert_contains(timeout["error"].as_str().unwrap(), "timed out after 1 seconds");

    let _scorer = serve("score");
    let mut published = replay(&lines(&request));
    assert_eq!(triggers(&ask(&other, &request)), triggers(&published[0]));
    published.extend(contract(&one, &other));
    assert_same_reports(deployment.await_reports(published.len()), published);
}
