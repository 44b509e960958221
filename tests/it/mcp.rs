//! The MCP server. The official client's steps are in `tests/clients/tools.py`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::site::*;
use crate::support::*;

/// Starts `rotwatch mcp`, and returns its answers to `calls`.
fn ask(command: &mut Command, calls: &[(&str, Value)]) -> Vec<Value> {
    let mut server = command.arg("mcp").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = server.stdin.take().unwrap();
    let mut output = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut request = |method: &str, params: Value| {
        writeln!(input, "{}", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
            .unwrap();
        output.next().unwrap().unwrap().parse::<Value>().unwrap()["result"].take()
    };
    let client = json!({"name": "test", "version": "1"});
    request("initialize", json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}));
    let answers = Vec::from_iter(calls.iter().map(|(name, arguments)| {
        let result = request("tools/call", json!({"name": name, "arguments": arguments}));
        result["content"][0]["text"].as_str().unwrap().parse().unwrap()
    }));
    drop(input);
    assert!(server.wait().unwrap().success());
    answers
}

#[test]
fn advice_is_in_order_of_priority_then_gain() {
    let check = |tokens, calls, minutes| {
        let arguments = json!({
            "model": "gpt-4o", "token_count": tokens, "tool_calls_count": calls, "session_duration_minutes": minutes,
        });
        ("check_my_health", arguments)
    };
    let answers = ask(&mut rotwatch(), &[check(1, 0, 0), check(42_000, 16, 91), check(200_000, 31, 46)]);
    let summary = |answer: &Value| {
        let actions =
            answer["recommendations"].as_array().unwrap().iter().map(|advice| advice["action"].clone());
        json!([answer["health_score"], answer["status"], Value::from_iter(actions)])
    };
    let last = [
        "immediate_context_reset",
        "break_into_subtasks",
        "offload_to_memory",
        "verify_outputs",
        "session_checkpoint",
    ];
    assert_eq!(
        Value::from_iter(answers.iter().map(summary)),
        json!([
            [98, "healthy", ["continue"]],
            [73, "healthy", ["session_checkpoint", "break_into_subtasks", "plan_compaction"]],
            [20, "danger", last],
        ])
    );
}

#[test]
fn history_goes_on_from_a_context_rot_detection_file_and_outlives_the_process() {
    let home = TempDir::new().unwrap();
    let (history, log) = (home.path().join("health.db"), home.path().join("calls.log"));
    let old = "CREATE TABLE health_checks (id, agent_id, timestamp, health_score, status, token_count,
                   token_percentage, model, tool_calls_count, session_duration_minutes);
               CREATE TABLE service_calls (id, timestamp, tool, agent_id, model, token_count, health_score,
                   status, duration_ms);
               INSERT INTO health_checks VALUES (1, 'a', '2026-01-02 03:04:05', 30, 'danger', 9, 1.5, 'o3', 0, 0);
               INSERT INTO service_calls VALUES
                   (1, '2026-01-02 03:04:05', 'check_my_health', 'a', 'o3', 9, 30, 'danger', 1),
                   (2, '2026-01-02 03:04:06', 'check_my_health', 'anonymous', 'o3', 9, 99, 'healthy', 1);";
    rusqlite::Connection::open(&history).unwrap().execute_batch(old).unwrap();
    let session =
        |calls: &[_]| ask(rotwatch().env("HEALTH_HISTORY_DB", &history).env("LOG_FILE", &log), calls);

    session(&[("check_my_health", json!({"agent_id": "a", "token_count": 7, "context_summary": "private"}))]);
    let answers =
        session(&[("get_health_history", json!({"agent_id": "a"})), ("get_service_stats", json!({}))]);
    let checks = &answers[0]["recent_checks"];
    assert_eq!(
        json!([checks[0]["token_count"], checks[1]["timestamp"], checks[2]]),
        json!([7, "2026-01-02 03:04:05", null])
    );
    assert_eq!(answers[1]["calls_by_tool"], json!({"check_my_health": 3, "get_health_history": 1}));
    assert_eq!(answers[1]["calls_last_24h"], 2);

    let log = std::fs::read_to_string(log).unwrap();
    let tools = Value::from_iter(log.lines().map(|line| line.parse::<Value>().unwrap()["tool"].take()));
    assert_eq!(tools, json!(["check_my_health", "get_health_history", "get_service_stats"]));
    assert!(!log.contains("private"));
}

#[test]
fn a_file_that_cannot_be_used_is_named() {
    let home = TempDir::new().unwrap();
    for variable in ["HEALTH_HISTORY_DB", "LOG_FILE"] {
        let error = run(rotwatch().arg("mcp").env(variable, home.path().join("no/file")), "").error();
        assert_contains(&error, variable);
    }
}

mod third_party {
    use super::*;

    fn visit(site: &Site, transport: &str) {
        site.fill(&fleet());
        site.visit("tools.py", &[transport]);
    }

    #[test]
    #[ignore = "needs other programs: run scripts/test --all"]
    fn the_official_client_uses_every_tool_over_stdio() {
        visit(&Site::on_sqlite(), "stdio");
    }

    #[test]
    #[ignore = "needs other programs: run scripts/test --all"]
    fn the_official_client_uses_every_tool_over_http_on_sqlite() {
        visit(&Site::on_sqlite(), "http");
    }

    #[test]
    #[ignore = "needs other programs: run scripts/test --all"]
    fn the_official_client_uses_every_tool_over_http_on_two_replicas() {
        visit(&Site::on_clickhouse(&Deployment::new()), "http");
    }
}
