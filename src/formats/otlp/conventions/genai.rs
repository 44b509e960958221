//! OpenTelemetry's own GenAI conventions, with the older names that are still written.
//!
//! `gen_ai.conversation.compacted` stays true for every later call, so it can't say when a compaction
//! came. The engine infers that from the fall in size.

use serde_json::json;

use super::{Convention, Entry, Ids, Operation, dollars, finish_reason, reserved};

pub const CONVENTION: Convention = Convention {
    knows: |_| true,
    read,
    ids,
    is_agent: |entry| {
        entry.is("gen_ai.operation.name", "invoke_agent") || entry.name.starts_with("invoke_agent")
    },
};

/// Marks the spans of Google's ADK.
pub const ADK_EVENT: &str = "gcp.vertex.agent.event_id";

const MODEL: &[&str] = &["gen_ai.response.model", "gen_ai.request.model"];
const PROMPT: &[&str] = &["gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"];
/// The part of the cache writes that is kept for an hour. No convention names it, and these are in use.
pub const HOUR_WRITES: &[&str] = &[
    "gen_ai.usage.cache_creation.ephemeral_1h_input_tokens",
    "gen_ai.usage.cache_creation_1h.input_tokens",
    "gen_ai.usage.cache_creation_1h_input_tokens",
    "llm.token_count.prompt_details.cache_write_1h",
];
/// Their usage is a sum over calls, or no context's.
const NOT_CALLS: &[&str] = &["invoke_agent", "create_agent", "invoke_workflow", "embeddings", "retrieval"];

fn read(entry: &Entry) -> Option<Operation> {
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

pub fn call(entry: &Entry) -> Option<Operation> {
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
            "gen_ai.usage.cache_write_input_tokens",
        ]),
        "reasoning_tokens": entry.get(&[
            "gen_ai.usage.reasoning.output_tokens",
            "gen_ai.usage.reasoning_tokens",
            "gen_ai.usage.details.reasoning_tokens",
            "llm.usage.reasoning_tokens",
        ]),
    });
    let (model, call_id) = (entry.text(MODEL), entry.text(&["gen_ai.response.id"]));
    let fields = json!({
        "finish_reason": finish_reason(entry, model.as_deref(), call_id.as_deref()),
        "model": model,
        "call_id": call_id,
        "usage": usage,
        "max_output_tokens": reserved(entry.number(&["gen_ai.request.max_tokens"])),
        "cache_write_1h_tokens": entry.number(HOUR_WRITES),
        "cost_usd": dollars(entry, &["gen_ai.usage.cost", "gen_ai.cost.total_cost", "operation.cost"]),
        "error": entry.error(),
    });
    Operation::call(entry, fields)
}

pub fn tool(entry: &Entry) -> Option<Operation> {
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
        "error": (entry.error().is_some() || entry.is("gen_ai.tool.status", "error")).then_some(true),
    });
    Some(Operation::wrapped_tool(entry, fields))
}

fn ids(entry: &Entry) -> Ids {
    let name = entry.text(&["gen_ai.agent.name"]);
    let key = entry.text(&["gen_ai.agent.id"]).or(name.clone());
    Ids {
        session: entry.text(&["gen_ai.conversation.id", "session.id", "gcp.vertex.agent.session_id"]),
        // The agents of one ADK session share its history.
        key: key.filter(|_| entry.get(&[ADK_EVENT]).is_none()),
        name,
        agent_id: None,
    }
}

/// The node of a LangGraph graph, from a path such as `research:ID|model:ID` or else from its own name.
/// The nodes of the prebuilt loop work on one list of messages, and so are one agent.
pub fn graph_node(metadata: impl Fn(&str) -> Option<String>) -> Option<Ids> {
    let path = metadata("langgraph_checkpoint_ns").or(metadata("langgraph_node"))?;
    let mut nodes = Vec::from_iter(path.split('|').filter_map(|step| step.split(':').next()));
    nodes.pop_if(|last| matches!(*last, "agent" | "model" | "tools"));
    let key = (!nodes.is_empty()).then(|| nodes.join("/"));
    let name = metadata("lc_agent_name").filter(|_| nodes.last().is_none_or(|last| *last == "tools"));
    Some(Ids { name: name.or(key.clone()), key, ..Ids::default() })
}
