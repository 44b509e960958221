//! OpenLLMetry: the GenAI attributes, with its own kinds of span and its association properties.

use serde_json::json;

use super::{Act, Convention, Entry, fill, genai};

pub const CONVENTION: Convention = Convention {
    knows: |entry| {
        entry.attributes.keys().any(|key| key.starts_with("traceloop.") || key == "llm.request.type")
    },
    read,
    session: |entry| {
        let associated =
            || ["session_id", "conversation_id", "thread_id", "chat_id"].map(|key| property(entry, key));
        entry.text(&["gen_ai.conversation.id"]).or_else(|| associated().into_iter().flatten().next())
    },
    agent: |entry| {
        genai::graph_node(property(entry, "langgraph_checkpoint_ns"), property(entry, "langgraph_node"))
    },
};

fn property(entry: &Entry, key: &str) -> Option<String> {
    entry.text(&[format!("traceloop.association.properties.{key}")])
}

fn read(entry: &Entry) -> Option<Act> {
    match (entry.text(&["llm.request.type"]).as_deref(), entry.text(&["traceloop.span.kind"]).as_deref()) {
        (Some("chat" | "completion"), _) => genai::call(entry),
        (_, Some("tool")) => tool(entry),
        (Some("embedding" | "rerank"), _) | (_, Some("workflow" | "task" | "agent")) => None,
        _ => (genai::CONVENTION.read)(entry),
    }
}

fn tool(entry: &Entry) -> Option<Act> {
    let mut fields = json!({
        "tool": entry.get(&["gen_ai.tool.name", "traceloop.entity.name"]),
        "arguments": entry.get(&["gen_ai.tool.call.arguments", "traceloop.entity.input"]),
        "result": entry.get(&["gen_ai.tool.call.result", "traceloop.entity.output"]),
    });
    fill(&mut fields, &genai::tool(entry)?.fields);
    Some(Act::tool(entry, fields))
}
