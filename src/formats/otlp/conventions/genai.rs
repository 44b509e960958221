//! OpenTelemetry's own GenAI conventions, with the older names that are still written.
//!
//! `gen_ai.conversation.compacted` stays true for every later call, so it can't say when a compaction
//! came. The engine infers that from the fall in size.

use serde_json::json;

use super::{Act, AgentRef, Convention, Entry};

pub const CONVENTION: Convention = Convention {
    knows: |_| true,
    read,
    session: |entry| entry.text(&["gen_ai.conversation.id", "session.id", "gcp.vertex.agent.session_id"]),
    agent,
};

const MODEL: &[&str] = &["gen_ai.response.model", "gen_ai.request.model"];
const PROMPT: &[&str] = &["gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"];
/// Their usage is a sum over calls, or no context's.
const NOT_CALLS: &[&str] = &["invoke_agent", "create_agent", "invoke_workflow", "embeddings", "retrieval"];

fn read(entry: &Entry) -> Option<Act> {
    // A span's name starts with its operation.
    let named = entry.name.split(' ').next().unwrap_or_default();
    match entry.text(&["gen_ai.operation.name"]).as_deref() {
        Some("chat" | "generate_content" | "text_completion") => call(entry),
        Some("execute_tool") => tool(entry),
        Some(_) => None,
        None if named == "execute_tool" => tool(entry),
        None if NOT_CALLS.contains(&named) => None,
        None => entry.get(PROMPT).or(entry.get(MODEL).filter(|_| !entry.is_log)).and_then(|_| call(entry)),
    }
}

pub fn call(entry: &Entry) -> Option<Act> {
    let usage = json!({
        "prompt_tokens": entry.get(PROMPT),
        "completion_tokens": entry.get(&["gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"]),
        "total_tokens": entry.get(&["gen_ai.usage.total_tokens", "llm.usage.total_tokens"]),
        "cache_read_tokens": entry.get(&[
            "gen_ai.usage.cache_read.input_tokens",
            "gen_ai.usage.cache_read_input_tokens",
        ]),
        "cache_write_tokens": entry.get(&[
            "gen_ai.usage.cache_write.input_tokens",
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.cache_creation_input_tokens",
        ]),
        "reasoning_tokens": entry.get(&[
            "gen_ai.usage.reasoning.output_tokens",
            "gen_ai.usage.reasoning_tokens",
            "llm.usage.reasoning_tokens",
        ]),
    });
    let (model, call_id) = (entry.get(MODEL), entry.get(&["gen_ai.response.id"]));
    Act::call(entry, json!({"model": model, "call_id": call_id, "usage": usage, "error": entry.error()}))
}

pub fn tool(entry: &Entry) -> Option<Act> {
    let named = entry.name.strip_prefix("execute_tool ").map(str::to_owned);
    let tool = entry.text(&["gen_ai.tool.name"]).or(named);
    // Google's ADK adds one span for all the tools that ran at once.
    if tool.as_deref() == Some("(merged tools)") {
        return None;
    }
    let fields = json!({
        "tool": tool,
        "call_id": entry.get(&["gen_ai.tool.call.id"]),
        "arguments": entry.get(&["gen_ai.tool.call.arguments", "gcp.vertex.agent.tool_call_args"]),
        "result": entry.get(&["gen_ai.tool.call.result"]).or_else(|| {
            // With content capture off, the ADK writes an empty object, which would look like a loop.
            entry.get(&["gcp.vertex.agent.tool_response"]).filter(|result| *result != "{}")
        }),
        "error": entry.error().map(|_| true),
    });
    Some(Act::tool(entry, fields))
}

fn agent(entry: &Entry) -> Option<AgentRef> {
    // The ADK names its agent on one of the three spans of a call, which may not arrive together.
    if entry.get(&["gcp.vertex.agent.event_id"]).is_some() {
        return None;
    }
    let name = entry.text(&["gen_ai.agent.name"]);
    Some(AgentRef { key: entry.text(&["gen_ai.agent.id"]).or(name.clone())?, name })
}

/// The node of a LangGraph graph, from a path such as `research:ID|model:ID` or else from its own name.
/// The nodes of the prebuilt loop work on one list of messages, and so are one agent.
pub fn graph_node(path: Option<String>, node: Option<String>) -> Option<AgentRef> {
    let path = path.or(node)?;
    let mut nodes = Vec::from_iter(path.split('|').filter_map(|step| step.split(':').next()));
    nodes.pop_if(|last| matches!(*last, "agent" | "model" | "tools"));
    (!nodes.is_empty()).then(|| AgentRef::named(nodes.join("/")))
}
