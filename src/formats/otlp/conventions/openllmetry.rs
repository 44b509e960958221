//! OpenLLMetry: the GenAI attributes, with its own kinds of span and its association properties.

use serde_json::json;

use super::{Convention, Entry, Ids, Operation, fill, genai};

pub const CONVENTION: Convention = Convention {
    knows: |entry| {
        entry.attributes.keys().any(|key| key.starts_with("traceloop.") || key == "llm.request.type")
    },
    read,
    ids,
    is_agent: |entry| entry.is("traceloop.span.kind", "agent"),
};

fn ids(entry: &Entry) -> Ids {
    let associated = ["session_id", "conversation_id", "thread_id", "chat_id"];
    let session = entry.text(&["gen_ai.conversation.id"]);
    let session = session.or_else(|| associated.into_iter().find_map(|key| property(entry, key)));
    Ids { session, ..genai::graph_node(|key| property(entry, key)).unwrap_or_default() }
}

fn property(entry: &Entry, key: &str) -> Option<String> {
    entry.text(&[format!("traceloop.association.properties.{key}")])
}

fn read(entry: &Entry) -> Option<Operation> {
    match (entry.text(&["llm.request.type"]).as_deref(), entry.text(&["traceloop.span.kind"]).as_deref()) {
        (Some("chat" | "completion"), _) => genai::call(entry),
        (_, Some("tool")) => tool(entry),
        (Some("embedding" | "rerank"), _) | (_, Some("workflow" | "task" | "agent")) => None,
        _ => (genai::CONVENTION.read)(entry),
    }
}

fn tool(entry: &Entry) -> Option<Operation> {
    let mut fields = json!({
        "tool": entry.get(&["gen_ai.tool.name", "traceloop.entity.name"]),
        "arguments": entry.get(&["gen_ai.tool.call.arguments", "traceloop.entity.input"]),
        "result": entry.get(&["gen_ai.tool.call.result", "traceloop.entity.output"]),
    });
    fill(&mut fields, &genai::tool(entry)?.fields);
    Some(Operation::wrapped_tool(entry, fields))
}
