//! What is read from Claude Code's and Codex's records besides their counts.

use serde_json::{Value, json};

use crate::domain::event::{Body, Event, FinishReason, LlmCall};
use crate::formats::item::Item;
use crate::formats::reader::Reader;

fn events(records: impl IntoIterator<Item = Value>) -> Vec<Event> {
    let text = String::from_iter(records.into_iter().map(|record| format!("{record}\n")));
    let items = Reader::new(text.as_bytes(), "file").map(Result::unwrap);
    items.filter_map(|item| if let Item::Event { event, .. } = item { Some(*event) } else { None }).collect()
}

fn calls(events: &[Event]) -> impl Iterator<Item = &LlmCall> {
    events.iter().filter_map(|event| if let Body::LlmCall(call) = &event.body { Some(call) } else { None })
}

fn kinds(events: &[Event]) -> Vec<&str> {
    let kind =
        |event: &Event| if let Body::Chunk(chunk) = &event.body { Some(chunk.kind.as_str()) } else { None };
    events.iter().filter_map(kind).collect()
}

fn removals(events: &[Event]) -> Value {
    let removed = |event: &Event| match &event.body {
        Body::ChunksRemoved { chunk_ids, tokens_after } => Some(json!([chunk_ids, tokens_after])),
        _ => None,
    };
    events.iter().filter_map(removed).collect()
}

fn user(uuid: &str, parent: Option<&str>, content: Value) -> Value {
    json!({"type": "user", "sessionId": "s", "uuid": uuid, "parentUuid": parent, "message": {"content": content}})
}

/// One line of the message `id`, whose prompt was `input` tokens and whose output 1,000.
fn assistant(uuid: &str, parent: &str, id: &str, input: u64, part: Value) -> Value {
    let message =
        json!({"id": id, "content": [part], "usage": {"input_tokens": input, "output_tokens": 1000}});
    json!({"type": "assistant", "sessionId": "s", "uuid": uuid, "parentUuid": parent, "message": message})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn tool_use(id: &str) -> Value {
    json!({"type": "tool_use", "id": id, "name": "Read", "input": "x".repeat(400)})
}

fn result(id: &str) -> Value {
    json!([{"type": "tool_result", "tool_use_id": id, "content": "ok"}])
}

#[test]
fn a_claude_code_call_says_how_it_ended_and_how_much_it_thought() {
    let thinking = |text: String| json!({"type": "thinking", "thinking": text});
    let found = events([
        assistant("a", "", "m1", 9000, thinking("x".repeat(800))),
        assistant("b", "a", "m1", 9000, tool_use("t1")),
        user("c", Some("b"), result("t1")),
        assistant("d", "c", "m2", 9500, thinking(String::new())),
        assistant("e", "d", "m2", 9500, text(&"x".repeat(1200))),
        user("f", Some("e"), "Thanks".into()),
    ]);
    assert_eq!(
        Vec::from_iter(calls(&found).map(|call| (call.finish_reason, call.usage.reasoning_tokens.0))),
        [(Some(FinishReason::ToolCalls), 200), (Some(FinishReason::Stop), 700)]
    );
}

#[test]
fn only_what_a_person_typed_is_a_task() {
    let attached = |attachment| json!({"type": "attachment", "sessionId": "s", "attachment": attachment});
    let mut from_a_peer = user("c", Some("b"), "The build is done.".into());
    from_a_peer["origin"] = json!({"kind": "peer"});
    let found = events([
        user("a", None, json!([text("<ide_opened_file>a.rs</ide_opened_file>"), text("Fix it")])),
        user("b", Some("a"), "<task-notification>done</task-notification>".into()),
        from_a_peer,
        attached(json!({"type": "queued_command", "commandMode": "prompt", "prompt": "And the docs"})),
        attached(json!({"type": "file", "content": {"file": {"content": "fn main() {}"}}})),
        attached(json!({"type": "hook_system_message", "content": "Only the person sees this."})),
    ]);
    assert_eq!(kinds(&found), ["message", "task", "message", "message", "task", "document"]);
}

#[test]
fn a_rewind_takes_back_the_abandoned_turns_and_parallel_results_take_back_nothing() {
    let kept = [
        user("p1", None, "One".into()),
        assistant("a1", "p1", "m1", 9000, tool_use("t1")),
        assistant("a2", "a1", "m1", 9000, tool_use("t2")),
        user("r1", Some("a1"), result("t1")),
        user("r2", Some("a2"), result("t2")),
        json!({"type": "system", "subtype": "turn_duration", "uuid": "end", "parentUuid": "r1"}),
        user("p2", Some("end"), "Two!".into()),
        assistant("a3", "p2", "m2", 12_001, tool_use("t3")),
        user("r3", Some("a3"), result("t3")),
    ];
    assert_eq!(removals(&events(kept.clone())), json!([]));
    let rewound =
        |parent| removals(&events(kept.clone().into_iter().chain([user("p3", parent, "Again".into())])));
    assert_eq!(rewound(Some("end")), json!([[["p2", "t3"], 12_000]]));
    assert_eq!(rewound(None), json!([[["p1", "t1", "t2", "p2", "t3"], 8999]]));
    assert_eq!(rewound(Some("not in this file")), json!([]));
}

#[test]
fn transcripts_are_labelled_with_their_project_branch_and_harness() {
    let line = |cwd| json!({"type": "user", "sessionId": "s", "cwd": cwd, "gitBranch": "fix", "version": "2.1.9", "message": {"content": "Go"}});
    let claude = events([line("C:\\work\\shop"), line("C:\\work\\shop\\src")]);
    let meta = json!({"id": "s", "cwd": "/work/shop/", "cli_version": "0.9.0", "git": {"branch": "fix"}});
    let codex = events([codex("session_meta", meta), message("user", "Go")]);
    let labels = |harness, version| json!({"project": "shop", "branch": "fix", "harness": harness, "harness_version": version, "read_from": "transcript"});
    assert_eq!(
        json!([claude[1].labels, codex[0].labels]),
        json!([labels("claude-code", "2.1.9"), labels("codex", "0.9.0")])
    );
}

fn codex(kind: &str, payload: Value) -> Value {
    json!({"type": kind, "payload": payload})
}

fn message(role: &str, said: &str) -> Value {
    codex("response_item", json!({"type": "message", "role": role, "content": [text(said)]}))
}

fn count(input_tokens: u64) -> Value {
    codex(
        "event_msg",
        json!({"type": "token_count", "info": {"last_token_usage": {"input_tokens": input_tokens}}}),
    )
}

#[test]
fn a_codex_call_says_how_it_ended_and_names_a_tool_s_mcp_server() {
    let found = events([
        message("assistant", "Looking."),
        codex(
            "response_item",
            json!({"type": "function_call", "call_id": "c", "namespace": "mcp__git__", "name": "log"}),
        ),
        codex("response_item", json!({"type": "function_call_output", "call_id": "c", "output": "ok"})),
        count(9000),
        message("assistant", "Done."),
        count(9100),
        message("user", "<subagent_notification>done</subagent_notification>"),
    ]);
    let reasons = Vec::from_iter(calls(&found).filter_map(|call| call.finish_reason));
    assert_eq!(
        (reasons, kinds(&found)),
        (vec![FinishReason::ToolCalls, FinishReason::Stop], vec!["reply", "reply", "message"])
    );
    assert!(matches!(&found[2].body, Body::ToolCall(call) if call.tool == "mcp__git__log"));
}

#[test]
fn a_codex_rollback_takes_back_that_many_turns() {
    let turn = |size| [message("user", "Next"), count(size)];
    let rollback = codex("event_msg", json!({"type": "thread_rolled_back", "num_turns": 2}));
    let found = events([9000, 20_001, 30_000].into_iter().flat_map(turn).chain([rollback]));
    assert_eq!(removals(&found), json!([[["m2", "m4"], 20_000]]));
}

#[test]
fn a_codex_turn_on_another_model_says_so_before_its_call() {
    let turn = |model, window| {
        let started = codex("event_msg", json!({"type": "task_started", "model_context_window": window}));
        [started, codex("turn_context", json!({"model": model}))]
    };
    let found = events([turn("large", 258_400), turn("large", 258_400), turn("small", 125_000)].concat());
    assert_eq!(
        json!(Vec::from_iter(found.iter().map(|event| &event.body))),
        json!([{"type": "model_changed", "model": "small", "context_window": 125_000}])
    );
}
