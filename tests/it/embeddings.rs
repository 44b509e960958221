//! Relevance by meaning, with the real model.

use std::path::Path;

use serde_json::json;

use crate::support::*;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

fn densities(model: &str, offline: &str, parts: &[&str]) -> Ran {
    let events = parts.iter().flat_map(|part| {
        let review = "Review the authentication module for security vulnerabilities";
        [
            json!({"type": "task_started", "agent_id": part, "task_id": "t", "description": review}),
            json!({"type": "chunk", "agent_id": part, "chunk_id": "c", "text": part, "tokens": 500}),
            json!({"type": "llm_call", "agent_id": part, "input_tokens": 500}),
        ]
    });
    let mut replay = rotwatch();
    replay.args(["replay", "-", "--format", "json"]).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    replay.envs([("ROTWATCH_SCORING__QUALITY__EMBEDDING_MODEL", model), ("HF_HUB_OFFLINE", offline)]);
    run(&mut replay, lines(&Vec::from_iter(events)))
}

#[test]
#[ignore = "downloads the model: run scripts/test --all"]
fn a_sentence_with_no_word_of_the_task_is_relevant_by_its_meaning() {
    let parts = ["the user table's schema", "marketing roadmap notes"];
    let measured = |model, offline| {
        Vec::from_iter(
            densities(model, offline, &parts)
                .ok()
                .json()
                .iter()
                .map(|report| report["quality"]["density"].clone()),
        )
    };
    assert_eq!(measured("", "1"), [0.0, 0.0]);
    assert_eq!(measured(MODEL, "0"), [1.0, 0.0]);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rotwatch").join(MODEL);
    assert_eq!(measured(folder.to_str().unwrap(), "1"), [1.0, 0.0]);
}

#[test]
fn a_model_that_cannot_be_had_is_a_clear_error() {
    assert_contains(&densities("acme/none", "1", &[]).error(), "HF_HUB_OFFLINE is set");
    assert_contains(&densities(env!("CARGO_MANIFEST_DIR"), "1", &[]).error(), "tokenizer.json");
}
