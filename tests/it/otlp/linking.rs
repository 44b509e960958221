//! Spans that carry no ids are linked as `replay` links them, on every route and across a restart.

use serde_json::{Value, json};

use crate::site::with_args;
use crate::support::*;

/// A request for each span, in the order of their ends. The main agent makes two calls in one trace and a third
/// in another. Between the first two, its tool runs a sub-agent.
fn requests() -> Vec<String> {
    let call = |tokens: u32, texts: &[&str]| {
        let turns = ["user", "assistant"].into_iter().cycle().zip(texts);
        let messages = Value::from_iter(turns.map(|(role, text)| json!({"role": role, "content": text})));
        json!({"gen_ai.usage.input_tokens": tokens.to_string(), "gen_ai.input.messages": messages.to_string()})
    };
    let operation = |name: &str| json!({"gen_ai.operation.name": name, "gen_ai.tool.name": "research"});
    let spans = [
        (1, 2, 1, [1, 2], call(50_000, &["fix it"])),
        (1, 5, 4, [5, 6], call(1000, &["look it up"])),
        (1, 6, 4, [7, 8], call(2000, &["look it up", "looking", "go on"])),
        (1, 4, 3, [4, 9], operation("invoke_agent")),
        (1, 3, 1, [3, 10], operation("execute_tool")),
        (1, 7, 1, [11, 12], call(51_000, &["fix it", "asking", "found"])),
        (2, 9, 8, [13, 14], call(52_000, &["fix it", "asking", "found", "fixed", "thanks"])),
    ];
    let request = |(trace, id, parent, times, attributes): (u8, u8, u8, [u64; 2], Value)| {
        let [start, end] = times.map(|second| format!("{}000000000", 1_772_355_600 + second));
        let pairs = attributes.as_object().unwrap().iter();
        let span = json!({
            "traceId": format!("{trace:032x}"), "spanId": format!("{id:016x}"), "parentSpanId": format!("{parent:016x}"),
            "startTimeUnixNano": start, "endTimeUnixNano": end,
            "attributes": Value::from_iter(pairs.map(|(key, text)| json!({"key": key, "value": {"stringValue": text}}))),
        });
        json!({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).to_string()
    };
    spans.into_iter().map(request).collect()
}

fn replayed() -> Vec<Value> {
    let reports = replay(&requests().join("\n"));
    let (main, sub) = (&reports[0]["agent_id"], &reports[1]["agent_id"]);
    let agents = reports.iter().map(|report| &report["agent_id"]);
    assert_eq!(Vec::from_iter(agents), [main, sub, sub, main, main]);
    assert_eq!(&reports[1]["parent_agent_id"], main);
    reports
}

fn post(daemon: &Daemon, request: &str) {
    assert_eq!(daemon.post("/v1/traces", request.to_owned()), (200, json!({})));
}

#[test]
fn standalone_goes_on_linking_after_a_kill_and_counts_resends_once() {
    let (home, requests, expected) = (tempfile::tempdir().unwrap(), requests(), replayed());
    let start = || Daemon::spawn(with_args(rotwatch(), &["serve"]).current_dir(&home)).ready();
    let killed = start();
    requests[..2].iter().for_each(|request| post(&killed, request));
    drop(killed);
    let daemon = start();
    requests.iter().for_each(|request| post(&daemon, request));

    let history = |report: &Value| {
        let agent = report["agent_id"].as_str().unwrap().replace('/', "%2F");
        daemon.get(&format!("/v1/agents/{agent}/history")).1["reports"].as_array().unwrap().clone()
    };
    assert_same_reports(expected[..2].iter().flat_map(history).collect(), expected);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn on_kafka_replicas_and_the_collector_s_topic_share_one_linker_across_a_restart() {
    let (deployment, requests) = (Deployment::new(), requests());
    deployment.create_topic("spans", 1, &[]);
    let start = |name: &str, roles: &str| {
        let mut serve = with_args(deployment.rotwatch("serve"), &["--roles", roles]);
        serve.env("ROTWATCH_INSTANCE", name).env("ROTWATCH_OTLP__TOPICS", deployment.topic("spans"));
        Daemon::spawn(&mut serve).ready()
    };
    let scorer = start("scorer", "score");
    let replicas = [start("first", "api,normalize"), start("second", "api")];
    let send =
        |count| requests.iter().take(count).zip(replicas.iter().cycle()).for_each(|(it, to)| post(to, it));
    send(2);
    deployment.await_reports(2);
    scorer.stop();

    let _scorer = start("scorer", "score");
    send(5);
    deployment.produce("spans", requests.iter().map(|request| (None, request.as_bytes())));
    assert_same_reports(deployment.await_reports(5), replayed());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn linking_goes_on_across_a_growth_of_the_partitions() {
    let (deployment, requests) = (Deployment::new(), requests());
    let start =
        |roles| Daemon::spawn(&mut with_args(deployment.rotwatch("serve"), &["--roles", roles])).ready();
    let (api, scorer) = (start("api"), start("score"));
    requests[..2].iter().for_each(|request| post(&api, request));
    deployment.await_reports(2);
    scorer.stop();
    requests[2..4].iter().for_each(|request| post(&api, request));
    run(deployment.rotwatch("grow").arg("11"), "").ok();

    let _scorer = start("score");
    requests[4..].iter().for_each(|request| post(&api, request));
    assert_same_reports(deployment.await_reports(5), replayed());
    let mut homes = deployment.records("events");
    homes.retain(|record| record.key.starts_with(b"otlp-"));
    assert!(
        homes.iter().any(|record| record.partition != homes[0].partition),
        "the spans' partition didn't change"
    );
}
