//! Gemini CLI's log events. Its GenAI events and spans repeat them with less, and are left out.

use serde_json::json;

use super::{Convention, Entry, Harness, Operation, session, tokens_in};

pub const CONVENTION: Convention = Convention {
    knows: |entry| entry.name.starts_with("gemini_cli.") || &*entry.scope == NAME,
    read,
    ids: |entry| session(entry, &["session.id"]),
    is_agent: |_| false,
};

const NAME: &str = "gemini-cli";

fn read(entry: &Entry) -> Option<Operation> {
    let operation = match &*entry.name {
        "gemini_cli.api_response" | "gemini_cli.api_error" => call(entry)?,
        "gemini_cli.tool_call" => tool(entry),
        // It is also written for one that failed, and then frees nothing.
        "gemini_cli.chat_compression" => {
            let [before, after] = ["tokens_before", "tokens_after"].map(|key| entry.number(&[key]));
            let failed = before.zip(after).is_some_and(|(before, after)| after >= before);
            (!failed).then(|| Operation::compaction(entry, entry.get(&["tokens_after"])))?
        }
        _ => return None,
    };
    let sub_agent = sub_agent(entry).filter(|_| !is_utility(entry));
    Some(operation.of(Harness { name: NAME, sub_agent, spawned_by: None }))
}

/// Routing, summaries and loop checks have prompts of their own, which never grow.
fn is_utility(entry: &Entry) -> bool {
    entry.text(&["role"]).is_some_and(|role| role.starts_with("utility"))
}

fn call(entry: &Entry) -> Option<Operation> {
    let fields = json!({
        "model": entry.get(&["model", "model_name"]),
        "side_call": is_utility(entry),
        "usage": {
            "prompt_tokens": entry.get(&["input_token_count"]),
            "cache_read_tokens": entry.get(&["cached_content_token_count"]),
            "completion_tokens": entry.get(&["output_token_count"]),
            "thoughts_token_count": entry.get(&["thoughts_token_count"]),
        },
        "error": entry.get(&["error", "error.message"]),
    });
    Operation::call(entry, fields)
}

fn tool(entry: &Entry) -> Operation {
    let fields = json!({
        "tool": entry.get(&["function_name"]),
        "arguments": entry.get(&["function_args"]),
        "result_tokens": tokens_in(entry, "content_length"),
        "error": entry.is("success", "false"),
    });
    Operation::tool(entry, fields)
}

/// A sub-agent's prompt ids are `AGENT#TURN`, and the main agent's are `SESSION########TURN` or have no turn.
fn sub_agent(entry: &Entry) -> Option<String> {
    let prompt = entry.text(&["prompt_id"]).unwrap_or_default();
    let agent = prompt.rsplit_once('#').map(|(agent, _)| agent);
    let agent = agent.filter(|agent| !agent.ends_with('#') && !entry.is("session.id", agent));
    match entry.text(&["role"]).as_deref() {
        Some("main") => None,
        Some("subagent") => Some(agent.unwrap_or("subagent").to_owned()),
        _ => agent.map(str::to_owned),
    }
}
