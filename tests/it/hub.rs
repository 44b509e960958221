//! Windows from a model hub, here a server on loopback.

use serde_json::{Value, json};

use crate::support::*;

fn hub() -> Mock {
    Mock::new(|path| match path.strip_suffix("/resolve/main/config.json")? {
        "/acme/plain" => Some(r#"{"max_position_embeddings": 32768}"#),
        "/acme/vision" => {
            Some(r#"{"max_position_embeddings": 1024, "text_config": {"max_position_embeddings": 131072}}"#)
        }
        "/acme/absurd" => Some(r#"{"n_positions": 1000000000000}"#),
        "/acme/html" => Some("<html>"),
        _ => None,
    })
}

fn call(model: &str) -> Value {
    json!({"type": "llm_call", "agent_id": model, "model": model, "input_tokens": 100})
}

fn windows(hub: &Mock, offline: &str, models: &[&str]) -> Value {
    let mut replay = rotwatch();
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
        "acme/plain",
        "acme/vision",
        "acme/absurd",
        "acme/html",
        "acme/gone",
        "huggingface/acme/plain",
        "acme/gone",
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
    assert_eq!(windows(&hub, "1", &["acme/plain"]), json!(["128000 assumed"]));
    assert_eq!(
        windows(&hub, "", &["openai/o3", "acme/../plain"]),
        json!(["200000 catalog", "128000 assumed"])
    );
    assert_eq!(hub.requests().len(), 0);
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
        daemon.post("/v1/events", call("acme/plain").to_string());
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
