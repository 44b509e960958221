//! Claude Code's log events, and the spans of its tracing.

use serde_json::json;

use super::{Convention, Entry, Harness, Operation, dollars, session, tokens_in};

pub const CONVENTION: Convention =
    Convention { knows, read, ids: |entry| session(entry, &["session.id"]), is_agent: |_| false };

const SOURCE: &[&str] = &["query_source", "query_source_safe"];
const PREFIX: &str = "claude_code.";
/// These send a copy of a conversation once. They are paid for, but as agents they would draw its advice again.
const FORKS: &[&str] = &[
    "compact",
    "prompt_suggestion",
    "agent_summary",
    "away_summary",
    "extract_memories",
    "session_memory",
    "side_question",
    "auto_dream",
    "speculation",
    "magic_docs",
];

/// A log record's `event.name` has no prefix.
fn knows(entry: &Entry) -> bool {
    let is_event = matches!(&*entry.name, "api_request" | "api_error" | "tool_result" | "compaction");
    entry.name.starts_with(PREFIX) || (entry.is_log && is_event && entry.get(&["session.id"]).is_some())
}

fn read(entry: &Entry) -> Option<Operation> {
    let failed = entry.is("success", "false");
    let operation = match (entry.name.trim_start_matches(PREFIX), entry.is_log) {
        ("api_request", true) => call(entry, false)?,
        ("api_error", true) => call(entry, true)?,
        ("llm_request", false) => call(entry, failed || entry.failure.is_some())?,
        ("tool_result", true) => tool(entry, failed),
        // The span has no size. Timed before the log record of the same call, it never replaces that.
        ("tool", false) => Operation { at: entry.start, ..tool(entry, failed) },
        ("compaction", true) if !failed => compaction(entry),
        _ => return None,
    };
    (operation.fields["side_call"] == true || !is_fork(entry)).then(|| operation.of(harness(entry)))
}

fn call(entry: &Entry, failed: bool) -> Option<Operation> {
    let fields = json!({
        "model": entry.get(&["model"]),
        "call_id": entry.get(&["request_id"]),
        "context_window": entry.get(&["context_window_size"]),
        "cost_usd": dollars(entry, &["cost_usd"]),
        "side_call": is_fork(entry),
        "finish_reason": entry.get(&["stop_reason"]),
        "labels": {"harness_version": entry.get(&["app.version", "service.version"])},
        "usage": {
            "input_tokens": entry.get(&["input_tokens"]),
            "cache_read_input_tokens": entry.get(&["cache_read_tokens"]),
            "cache_creation_input_tokens": entry.get(&["cache_creation_tokens"]),
            "output_tokens": entry.get(&["output_tokens"]),
        },
        "error": failed.then(|| entry.text(&["error"]).or(entry.error()).unwrap_or("error".into())),
    });
    Operation::call(entry, fields)
}

fn compaction(entry: &Entry) -> Operation {
    let mut compaction = Operation::compaction(entry, entry.get(&["post_tokens"]));
    compaction.fields["forced"] = entry.text(&["trigger"]).map(|trigger| trigger == "auto").into();
    compaction
}

fn tool(entry: &Entry, failed: bool) -> Operation {
    let fields = json!({
        "tool": entry.get(&["tool_name"]),
        "call_id": entry.get(&["tool_use_id"]),
        "arguments": entry.get(&["tool_input"]),
        "result_tokens": tokens_in(entry, "tool_result_size_bytes").or(entry.number(&["result_tokens"])),
        "error": failed,
    });
    Operation::tool(entry, fields)
}

fn is_fork(entry: &Entry) -> bool {
    entry.text(SOURCE).is_some_and(|source| FORKS.contains(&source.as_str()))
}

fn harness(entry: &Entry) -> Harness {
    let source = entry.text(SOURCE);
    let sub_agent = match source.as_deref() {
        Some(fork) if FORKS.contains(&fork) => None,
        None if entry.is("llm_request.context", "standalone") => Some("standalone".into()),
        None | Some("main" | "sdk") => None,
        Some(main) if main.starts_with("repl_main_thread") => None,
        Some(_) => source.clone(),
    };
    // A tool's own call to a model carries the id of the agent that ran the tool, but isn't its context.
    let is_aside = sub_agent.as_ref().is_some_and(|source| source.starts_with("web_"));
    let sub_agent = entry.text(&["agent_id"]).filter(|_| !is_aside).or(sub_agent);
    Harness { name: "claude-code", sub_agent, spawned_by: entry.text(&["parent_agent_id"]) }
}
