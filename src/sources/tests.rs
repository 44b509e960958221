use serde_json::json;

use super::*;
use crate::event::Body;

fn read(text: &str) -> Vec<Item> {
    Reader::new(text.as_bytes(), "file").map(Result::unwrap).collect()
}

/// Each event in a few words.
fn outline(text: &str) -> Vec<String> {
    let line = |item| match item {
        Item::Event { event, .. } => {
            let sub = event.parent_agent_id.map(|_| format!("{} ", event.agent_id)).unwrap_or_default();
            sub + &match event.body {
                Body::LlmCall(call) => {
                    format!("call {}{}", call.usage.input_tokens.0, call.error.unwrap_or_default())
                }
                Body::ToolCall(call) => format!(
                    "{} {}{}",
                    call.tool,
                    call.call_id.unwrap(),
                    if call.error { " failed" } else { "" }
                ),
                Body::Chunk(chunk) => chunk.kind.to_string(),
                other => other.cause().to_string(),
            }
        }
        Item::Bad { line, why } => format!("line {line}: {why}"),
        Item::Note { text, .. } => text,
    };
    read(text).into_iter().map(line).collect()
}

const CLAUDE_CODE: &str = include_str!("../../tests/fixtures/claude-code.jsonl");
const CODEX: &str = include_str!("../../tests/fixtures/codex.jsonl");
const MINI: &str = include_str!("../../tests/fixtures/mini-swe-agent.json");

#[test]
fn claude_code_has_streamed_copies_sub_agents_and_compactions() {
    assert_eq!(
        outline(CLAUDE_CODE).join(", "),
        "task, call 12000, reply, call 12000, Read toolu_1, call 12200, Edit toolu_2, \
         cc-1/scout task, cc-1/scout call 5000, cc-1/scout reply, call 12400, Read toolu_3, \
         call 12550, Bash toolu_4 failed, call 198500, reply, compacted, summary, call 14000, reply"
    );
}

#[test]
fn a_codex_call_comes_before_its_output_and_only_once() {
    assert_eq!(
        outline(CODEX).join(", "),
        "system, system, task, call 9000, exec_command call_1, call 9300, exec_command call_2 failed, \
         call 9400, exec_command call_3 failed, call 9500, exec_command call_4 failed, compacted, \
         call 4000, reply, exec_command call_5"
    );
    let events = read(CODEX)
        .into_iter()
        .filter_map(|item| if let Item::Event { event, .. } = item { Some(event) } else { None });
    let events = Vec::from_iter(events);
    assert_eq!(events[3].timestamp.unwrap().to_string(), "2026-03-01T09:00:03.000Z");
    let (Body::ToolCall(first), Body::ToolCall(second)) = (&events[6].body, &events[8].body) else {
        panic!()
    };
    assert_eq!(first.result_hash, second.result_hash, "timings are no part of a result");
}

#[test]
fn mini_swe_agent_s_results_are_named_by_their_messages() {
    assert_eq!(
        outline(MINI).join(", "),
        "system, task, call 900, reply, bash m3, call 1000, reply, bash m5 failed, \
         call 1100, reply, bash m7 failed, call 1200, reply, bash m9, session_ended"
    );
}

#[test]
fn a_message_list_without_usage_is_estimated_and_says_so() {
    let call = json!({"id": "c1", "function": {"name": "find", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "x".repeat(400)},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "x".repeat(800)},
        {"role": "assistant", "content": "Done."},
    ]);
    for text in [messages.to_string(), json!({"messages": messages}).to_string()] {
        let found = outline(&text);
        assert!(found[1].contains("estimated"));
        assert_eq!(found[2..], ["call 100", "find c1", "call 301", "reply"]);
    }
}

#[test]
fn an_overflow_in_a_transcript_is_a_failed_call() {
    let claude = json!({"type": "assistant", "sessionId": "s", "message": {"model": "<synthetic>", "content": "Prompt is too long"}});
    let codex = json!({"type": "event_msg", "payload": {"type": "error", "codex_error_info": "context_window_exceeded"}});
    for record in [claude, codex] {
        assert_eq!(outline(&record.to_string()), ["call 0context_overflow"]);
    }
}

#[test]
fn an_unfinished_last_line_is_a_note_and_any_other_broken_line_an_error() {
    let whole = outline(CLAUDE_CODE);
    let live = outline(&format!("{CLAUDE_CODE}{{\"type\":\"user\",\"mess"));
    assert_eq!(
        live.split_last().unwrap(),
        (&"the last line is unfinished, and was left out".to_owned(), &whole[..])
    );
    let broken = outline(&format!("{{\"type\":\"user\",\"mess\n{CLAUDE_CODE}"));
    assert!(broken[0].starts_with("line 1: not valid JSON") && broken[1..] == whole[..]);
}

#[test]
fn unreadable_times_inherit_the_one_before_with_one_warning() {
    let items = read(&CLAUDE_CODE.replace("2026-03-01T09:01", "yesterday "));
    assert_eq!(items.iter().filter(|item| matches!(item, Item::Note { .. })).count(), 1);
    let Some(Item::Event { event, .. }) = items.last() else { panic!() };
    assert_eq!(event.timestamp.unwrap().to_string(), "2026-03-01T09:00:26.000Z");
}

#[test]
fn an_image_counts_as_an_image_and_not_as_its_encoding() {
    let image = json!({"type": "image", "source": {"data": "A".repeat(100_000)}});
    let record = json!({"type": "user", "sessionId": "s", "message": {"content": [{"type": "tool_result", "content": [image]}]}});
    let Item::Event { event, .. } = read(&record.to_string()).remove(0) else { panic!() };
    assert!(matches!(event.body, Body::ToolCall(call) if call.result_tokens.0 == 1500));
}

#[test]
fn a_file_in_no_known_format_names_what_an_event_lacks() {
    assert_eq!(outline("{\"name\": \"left-pad\"}\n"), ["line 1: type: this field is required"]);
    assert_eq!(outline("\n"), ["there are no records in it"]);
}

#[test]
fn counts_in_quotes_read_the_same() {
    assert_eq!(read(&CODEX.replace("258400", "\"258400\"").replace(":9000,", ":9000.0,")), read(CODEX));
}
