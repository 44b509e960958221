//! The daemon's own logs, traces and metrics.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn traces_and_metrics_reach_an_otlp_receiver_and_logs_can_be_json() {
    let (receiver, home) = (Mock::new(|_| Some("")), tempfile::tempdir().unwrap());
    let mut serve = rotwatch();
    serve
        .arg("serve")
        .current_dir(&home)
        .envs([("OTEL_EXPORTER_OTLP_ENDPOINT", &*receiver.url), ("ROTWATCH_LOG__FORMAT", "json")]);
    let daemon = Daemon::spawn(&mut serve);
    daemon.post("/v1/events", json!({"type": "llm_call", "agent_id": "a", "input_tokens": 1}).to_string());
    assert!(daemon.log().lines().all(|line| line.parse::<Value>().unwrap()["message"].is_string()));
    daemon.stop();

    for (path, name) in [("/v1/traces", "commit"), ("/v1/metrics", "rotwatch.reports")] {
        let request = receiver.requests().into_iter().find(|request| request.path == path).expect(path);
        assert_eq!(request.headers["content-type"], "application/x-protobuf");
        assert_contains(&String::from_utf8_lossy(&request.body), name);
    }
}
