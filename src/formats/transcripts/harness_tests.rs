//! The sessions of pi, OpenCode and Gemini CLI.

use serde_json::{Value, json};

use crate::domain::event::{Body, Event};
use crate::formats::item::Item;
use crate::formats::reader::Reader;

fn read(file: &str, records: &[Value]) -> Vec<Item> {
    let text = String::from_iter(records.iter().map(|record| format!("{record}\n")));
    Reader::new(text.as_bytes(), "file").at(file.as_ref()).map(Result::unwrap).collect()
}

fn first_event(file: &str, records: &[Value]) -> Event {
    let event = |item| if let Item::Event { event, .. } = item { Some(*event) } else { None };
    read(file, records).into_iter().find_map(event).unwrap()
}

/// Each item in a few words.
fn outline(records: &[Value]) -> String {
    let words = |item| match item {
        Item::Event { event, .. } => match event.body {
            Body::LlmCall(call) => match call.error {
                Some(error) => format!("{error} {}", call.limit_tokens.unwrap_or_default().0),
                None => format!("call {}", call.usage.context_tokens.unwrap_or(call.usage.input_tokens).0),
            },
            Body::ToolCall(call) => {
                format!("{}{}", call.call_id.unwrap(), if call.error { " failed" } else { "" })
            }
            Body::Chunk(chunk) => format!("{} {}", chunk.kind, chunk.chunk_id),
            Body::ChunksRemoved { chunk_ids, .. } => format!("removed {}", chunk_ids.join(" ")),
            Body::Compacted(compacted) => {
                format!("compacted to [{}]", compacted.kept_chunk_ids.unwrap().join(" "))
            }
            other => other.cause().to_string(),
        },
        Item::Bad { why, .. } => why.to_string(),
        Item::Note { text, .. } => text,
    };
    Vec::from_iter(read("file", records).into_iter().map(words)).join(", ")
}

fn pi_header() -> Value {
    json!({"type": "session", "version": 3, "id": "s", "cwd": "/code/shop", "timestamp": "2026-03-01T09:00:00Z"})
}

/// A prompt, a read and its result, with the ids `{name}1` to `{name}3`.
fn pi_turn(name: &str, after: Option<&str>, cached: u64) -> Vec<Value> {
    let usage =
        json!({"input": 5, "cacheRead": cached, "cacheWrite": 95, "output": 9, "cost": {"total": 0.5}});
    let read = json!({"type": "toolCall", "id": name, "name": "read", "arguments": {"path": name}});
    let messages = [
        json!({"role": "user", "content": "Go on"}),
        json!({"role": "assistant", "content": [read], "model": "o3", "usage": usage, "stopReason": "toolUse"}),
        json!({"role": "toolResult", "toolCallId": name, "content": [{"type": "text", "text": "x"}]}),
    ];
    let entry = |(message, at): (Value, u8)| {
        let parent = if at == 1 { json!(after) } else { json!(format!("{name}{}", at - 1)) };
        json!({"type": "message", "id": format!("{name}{at}"), "parentId": parent, "message": message})
    };
    messages.into_iter().zip(1..).map(entry).collect()
}

#[test]
fn pi_has_branches_compactions_and_refusals() {
    let compaction = json!({"type": "compaction", "id": "z", "parentId": "c3", "summary": "So far", "firstKeptEntryId": "c1"});
    let refused = json!({"role": "assistant", "stopReason": "error", "errorMessage": "prompt is too long: 9 tokens > 8192"});
    let refusal = json!({"type": "message", "id": "r", "parentId": "z", "message": refused});
    let turns = [pi_turn("a", None, 900), pi_turn("b", Some("a3"), 1900), pi_turn("c", Some("a3"), 1400)];
    let session = [vec![pi_header()], turns.concat(), vec![compaction, refusal]].concat();
    assert_eq!(
        outline(&session),
        "task a1, call 1000, a, task b1, call 2000, b, removed b1 b, task c1, call 1500, c, \
         compacted to [c1 c], summary z, context_overflow 8192"
    );
    assert_eq!(
        json!(first_event("file", &session).labels),
        json!({"harness": "pi", "project": "shop", "read_from": "transcript"})
    );
    let Item::Event { event, .. } = &read("file", &session)[1] else { panic!() };
    assert_eq!(
        (&json!(event)["cost_usd"], &json!(event)["finish_reason"]),
        (&json!(0.5), &json!("tool_calls"))
    );
}

#[test]
fn pi_s_oldest_files_name_entries_by_their_places() {
    let mut entries = [pi_turn("a", None, 900), pi_turn("b", None, 1900)].concat();
    for entry in &mut entries {
        *entry = json!({"type": "message", "message": entry["message"]});
    }
    let compaction = json!({"type": "compaction", "summary": "So far", "firstKeptEntryIndex": 4});
    assert_eq!(
        outline(&[vec![pi_header()], entries, vec![compaction]].concat()),
        "task m2, call 1000, a, task m5, call 2000, b, compacted to [m5 b], summary m8"
    );
}

#[test]
fn a_pi_fork_marks_what_it_copied_from_its_parent_and_leaves_out_those_calls() {
    let (mut header, mut copied, mut own) =
        (pi_header(), pi_turn("a", None, 900), pi_turn("b", Some("a3"), 1900));
    header["parentSession"] = json!("/sessions/parent.jsonl");
    copied.iter_mut().for_each(|entry| entry["timestamp"] = json!("2026-03-01T08:00:00Z"));
    own.iter_mut().for_each(|entry| entry["timestamp"] = json!("2026-03-01T09:01:00Z"));
    let fork = [vec![header], copied, own].concat();
    assert_eq!(outline(&fork), "task a1, a, task b1, call 2000, b");
    let is_copied = |item| matches!(item, Item::Event { event, .. } if event.copied);
    assert_eq!(
        Vec::from_iter(read("file", &fork).into_iter().map(is_copied)),
        [true, true, false, false, false]
    );
}

#[test]
fn opencode_has_cleared_results_compactions_undone_turns_and_sub_agents() {
    let at = |second: u64| 1_772_355_600_000 + second * 1000;
    let message = |second, id: &str, role: &str, parts: Value| json!({"info": {"id": id, "role": role, "modelID": "o3", "time": {"created": at(second)}}, "parts": parts});
    let text = json!({"type": "text", "text": "Go on"});
    let finish = |read: u64| json!({"type": "step-finish", "tokens": {"input": 100, "output": 9, "cache": {"read": read}}});
    let tool = |id: &str, state: Value| json!({"type": "tool", "callID": id, "tool": "bash", "state": state});
    let cleared = tool("t1", json!({"status": "completed", "output": "x", "time": {"compacted": at(3)}}));
    let failed = tool("t2", json!({"status": "completed", "output": "x", "metadata": {"exit": 2}}));
    let mut summary = message(7, "s", "assistant", json!([text, finish(400)]));
    summary["info"]["summary"] = json!(true);
    let messages = [
        message(1, "u1", "user", json!([text])),
        message(2, "a1", "assistant", json!([cleared, finish(900), failed, finish(1900)])),
        message(4, "u2", "user", json!([text])),
        message(5, "a2", "assistant", json!([text, finish(2900)])),
        message(6, "c", "user", json!([{"type": "compaction", "auto": true, "tail_start_id": "u2"}])),
        summary,
        message(8, "u3", "user", json!([text])),
    ];
    let info = json!({"id": "child", "parentID": "main", "directory": "C:\\code\\shop", "revert": {"messageID": "u3"}});
    let export = [json!({"info": info, "messages": messages})];
    assert_eq!(
        outline(&export),
        "task u1, call 1000, t1, call 2000, t2 failed, removed t1, task u2, call 3000, reply a2, call 3000, \
         compacted to [u2 a2], summary s, task u3, removed u3"
    );
    let event = first_event("file", &export);
    assert_eq!(event.parent_agent_id.as_deref(), Some("main"));
    assert_eq!(
        json!(event.labels),
        json!({"harness": "opencode", "project": "shop", "read_from": "transcript"})
    );
}

fn gemini_header(kind: &str) -> Value {
    json!({"sessionId": "s", "projectHash": "0b7d", "startTime": "2026-03-01T09:00:00Z", "kind": kind})
}

fn prompt(id: &str, text: &str) -> Value {
    json!({"id": id, "type": "user", "content": [{"text": text}]})
}

fn gemini_result(call_id: &str, output: &str) -> Value {
    json!([{"functionResponse": {"id": call_id, "name": "read_file", "response": {"output": output}}}])
}

/// A reply, the same again with its tool call, and the result as a message.
fn gemini_step(id: &str, input: u64) -> Vec<Value> {
    let (call_id, tokens) = (format!("{id}-read"), json!({"input": input, "cached": input - 1, "output": 9}));
    let (reply, result) =
        (json!({"id": id, "type": "gemini", "content": "", "tokens": tokens}), gemini_result(&call_id, "x"));
    let mut again = reply.clone();
    again["toolCalls"] = json!([{"id": call_id, "name": "read_file", "status": "success", "result": result}]);
    vec![reply, again, json!({"id": format!("{id}-result"), "type": "user", "content": result})]
}

#[test]
fn gemini_cli_s_lines_and_its_single_object_read_alike() {
    let opening = prompt("o", "<session_context>\n- **Workspace Directories:**\n  - /code/shop\n");
    let (start, step) = (vec![opening, prompt("u", "Go")], gemini_step("g", 1000));
    let lines = [vec![gemini_header("subagent")], start.clone(), step.clone()].concat();
    let mut object = gemini_header("main");
    object["messages"] = json!([&start[..], &step[1..]].concat());
    for session in [&lines[..], &[object]] {
        assert_eq!(outline(session), "message o, task u, call 1000, g-read");
    }
    let event = first_event("chats/main/s.jsonl", &lines);
    assert_eq!(event.parent_agent_id.as_deref(), Some("main"));
    assert_eq!(
        json!(event.labels),
        json!({"harness": "gemini-cli", "project": "shop", "read_from": "transcript"})
    );
}

#[test]
fn gemini_cli_has_rewinds_masked_results_and_compressions() {
    let result = |id: &str, call_id, output| json!({"id": id, "type": "user", "content": gemini_result(call_id, output)});
    // Rewriting the history first writes a copy of each message, with a new id.
    let masked = vec![
        prompt("a2", "One"),
        result("r1", "a-read", "<tool_output_masked>"),
        prompt("c2", "Three"),
        result("r2", "c-read", "x"),
    ];
    let compressed = [prompt("z", "<state_snapshot>"), prompt("c3", "Three"), result("r3", "c-read", "x")];
    let session = [
        vec![gemini_header("main"), prompt("a1", "One")],
        gemini_step("a", 1000),
        vec![prompt("b1", "Two")],
        gemini_step("b", 2000),
        vec![json!({"$rewindTo": "b1"}), prompt("c1", "Three")],
        gemini_step("c", 1500),
        masked.clone(),
        vec![json!({"$set": {"messages": masked}}), json!({"$set": {"messages": compressed}})],
    ];
    assert_eq!(
        outline(&session.concat()),
        "task a1, call 1000, a-read, task b1, call 2000, b-read, removed b1 b-read, task c1, call 1500, c-read, \
         removed a-read b1 b-read, compacted to [c1 c-read], summary z"
    );
}

#[test]
fn a_call_of_an_unknown_type_is_named_and_not_passed_over() {
    let (mut entry, mut reply) = (pi_turn("a", None, 900).remove(1), gemini_step("g", 1000).remove(0));
    (entry["type"], reply["type"]) = (json!("Message"), json!("Gemini"));
    assert!(outline(&[pi_header(), entry]).starts_with("message: only"));
    assert!(outline(&[gemini_header("main"), reply]).starts_with("tokens: only"));
}

#[test]
fn the_output_of_codex_exec_is_refused_with_the_remedy() {
    let run = [json!({"type": "thread.started", "thread_id": "t"}), json!({"type": "turn.completed"})];
    assert!(outline(&run).contains("give this thread's rollout"));
}
