//! Windows from a model hub, here a server on loopback.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

fn hub() -> Mock {
    Mock::new(|path| match path.strip_suffix("/resolve/main/config.json")? {
        "/Qwen/plain" => Some(r#"{"max_position_embeddings": 32768}"#),
        "/Qwen/vision" => {
            Some(r#"{"max_position_embeddings": 1024, "text_config": {"max_position_embeddings": 131072}}"#)
        }
        "/Qwen/absurd" => Some(r#"{"n_positions": 1000000000000}"#),
        "/Qwen/python" => Some(r#"{"limit": [-Infinity, Infinity], "scale": NaN, "max_seq_len": 4096}"#),
        "/acme/private" => Some(r#"{"max_position_embeddings": 8192}"#),
        "/Qwen/html" => Some("<html>"),
        _ => None,
    })
}

fn call(model: &str) -> Value {
    json!({"type": "llm_call", "agent_id": model, "model": model, "input_tokens": 100})
}

fn windows(hub: &Mock, offline: &str, models: &[&str]) -> Value {
    windows_from(rotwatch(), hub, offline, models)
}

fn windows_from(mut replay: Command, hub: &Mock, offline: &str, models: &[&str]) -> Value {
    replay.args(["replay", "-", "--format", "json"]).envs([
        ("HF_ENDPOINT", &*hub.url),
        ("HF_TOKEN", "hf_test"),
        ("HF_HUB_OFFLINE", offline),
    ]);
    let ran = run(&mut replay, lines(&Vec::from_iter(models.iter().map(|model| call(model))))).ok();
    assert!(!ran.stderr.contains("hf_test"));
    ran.json()
        .iter()
        .map(|report| {
            format!(
                "{} {}",
                report["model"]["context_window"],
                report["model"]["window_source"].as_str().unwrap()
            )
        })
        .collect()
}

#[test]
fn a_repository_s_window_is_fetched_once_whether_or_not_that_works() {
    let hub = hub();
    let models = [
        "Qwen/plain",
        "Qwen/vision",
        "Qwen/absurd",
        "Qwen/html",
        "Qwen/gone",
        "huggingface/Qwen/plain",
        "Qwen/gone",
    ];
    let assumed = "128000 assumed";
    assert_eq!(
        windows(&hub, "0", &models),
        json!(["32768 hub", "131072 hub", assumed, assumed, assumed, "32768 hub", assumed])
    );
    assert_eq!(hub.requests().len(), 5);
    assert_eq!(hub.requests()[0].headers["authorization"], "Bearer hf_test");
}

#[test]
fn the_hub_is_not_asked_when_offline_or_for_listed_and_malformed_names() {
    let hub = hub();
    assert_eq!(windows(&hub, "1", &["Qwen/plain"]), json!(["128000 assumed"]));
    assert_eq!(
        windows(&hub, "", &["openai/o3", "Qwen/../plain"]),
        json!(["200000 catalog", "128000 assumed"])
    );
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn only_public_publishers_names_leave_unless_the_setting_says_otherwise() {
    let (hub, models) = (hub(), ["acme/private", "Qwen/python"]);
    let under = |scope| {
        let mut replay = rotwatch();
        replay.env("ROTWATCH_HUB__LOOK_UP", scope);
        windows_from(replay, &hub, "0", &models)
    };
    assert_eq!(under("none"), json!(["128000 assumed", "128000 assumed"]));
    assert_eq!(windows(&hub, "0", &models), json!(["128000 assumed", "4096 hub"]));
    assert_eq!(hub.requests().len(), 1);
    assert_eq!(under("all"), json!(["8192 hub", "4096 hub"]));
}

#[test]
fn the_daemon_scores_without_waiting_and_keeps_the_answer_in_state() {
    let (hub, home) = (hub(), tempfile::tempdir().unwrap());
    let serve = |offline| {
        Daemon::spawn(
            rotwatch()
                .arg("serve")
                .current_dir(&home)
                .envs([("HF_ENDPOINT", &*hub.url), ("HF_HUB_OFFLINE", offline)]),
        )
    };
    let next_window = |daemon: &Daemon| {
        daemon.post("/v1/events", call("Qwen/plain").to_string());
        let database = rusqlite::Connection::open(home.path().join("rotwatch.db")).unwrap();
        database
            .query_row("SELECT context_window FROM reports ORDER BY sequence DESC", [], |row| {
                row.get::<_, i64>(0)
            })
            .unwrap()
    };
    let online = serve("0");
    assert_eq!(next_window(&online), 128_000);
    eventually("the hub's answer", || (next_window(&online) == 32_768).then_some(()));
    online.stop();
    assert_eq!(next_window(&serve("1")), 32_768);
}
