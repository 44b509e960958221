//! Codex's log events. Its spans repeat the usage, with no conversation, and are left out.

use serde_json::json;

use super::{Convention, Entry, Harness, Operation, session};
use crate::formats::transcripts::codex::unwrap_output;
use crate::formats::transcripts::transcript::number_after;
use crate::scoring::digest;

pub const CONVENTION: Convention = Convention {
    knows: |entry| entry.name.starts_with("codex.") || entry.get(&["codex.usage.total_tokens"]).is_some(),
    read,
    ids: |entry| session(entry, &["conversation.id"]),
    is_agent: |_| false,
};

/// Codex shows the model about this much of a command's output, whatever its length.
const MOST_SHOWN_TOKENS: i64 = 10_000;

fn read(entry: &Entry) -> Option<Operation> {
    let operation = match &*entry.name {
        // `response.failed` quotes the whole response, prompt and all. This event follows it with the cause.
        "codex.sse_event" if entry.is("event.kind", "response.completed") => call(entry)?,
        "codex.api_request" => call(entry)?,
        "codex.tool_result" => tool(entry),
        _ => return None,
    };
    Some(operation.of(Harness { name: "codex", ..Harness::default() }))
}

fn call(entry: &Entry) -> Option<Operation> {
    let fields = json!({
        "model": entry.get(&["model"]),
        "usage": {
            "prompt_tokens": entry.get(&["input_token_count"]),
            "cache_read_tokens": entry.get(&["cached_token_count"]),
            "cache_write_tokens": entry.get(&["cache_write_token_count"]),
            "completion_tokens": entry.get(&["output_token_count"]),
            "reasoning_tokens": entry.get(&["reasoning_token_count"]),
        },
        "error": entry.get(&["error.message"]),
    });
    // With counts, the event is about the answer's last frame, and its duration isn't the call's.
    Operation::call(entry, fields).map(|call| Operation { at: entry.end, ..call })
}

fn tool(entry: &Entry) -> Operation {
    let output = entry.text(&["output"]).unwrap_or_default();
    let (exit_code, printed) = unwrap_output(&output);
    // The log holds only the start of a long output, and two that start alike may differ.
    let is_cut = entry.is("output_truncated", "true") || output.ends_with("telemetry preview truncated ...]");
    let whole = number_after(&output, "Original token count:").filter(|_| is_cut);
    let fields = json!({
        "tool": entry.get(&["tool_name"]),
        "call_id": entry.get(&["call_id"]),
        "arguments": entry.get(&["arguments"]),
        "result": (!is_cut && !output.is_empty()).then_some(printed),
        "result_tokens": whole.map_or(digest::estimate(&output).0, |whole| whole.clamp(0, MOST_SHOWN_TOKENS) as u64),
        "error": entry.is("success", "false") || exit_code.is_some_and(|code| code != 0),
    });
    Operation::tool(entry, fields)
}
