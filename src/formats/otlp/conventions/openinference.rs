//! OpenInference, as Arize Phoenix's instrumentations write it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Act, AgentRef, Convention, Entry, fill, genai};

pub const CONVENTION: Convention = Convention {
    knows: |entry| entry.get(&[KIND, PROMPT]).is_some(),
    read,
    session: |entry| entry.text(&["session.id"]),
    agent,
};

const KIND: &str = "openinference.span.kind";
const PROMPT: &str = "llm.token_count.prompt";
/// Stands for content that was hidden. Taken as text, it would make every tool call look the same.
const HIDDEN: &str = "__REDACTED__";

fn read(entry: &Entry) -> Option<Act> {
    match entry.text(&[KIND]).map(|kind| kind.to_uppercase()).as_deref() {
        Some("LLM") | None => call(entry).or_else(|| genai::call(entry)),
        Some("TOOL") => Some(tool(entry)),
        Some(_) => None,
    }
}

fn call(entry: &Entry) -> Option<Act> {
    /// The provider's answer, or the request's settings.
    #[derive(Default, Deserialize)]
    struct Body {
        id: Option<String>,
        model: Option<String>,
    }
    let body = |key| {
        let text = entry.get(&[key]).and_then(Value::as_str);
        text.and_then(|text| serde_json::from_str::<Body>(text).ok()).unwrap_or_default()
    };
    let usage = json!({
        "prompt_tokens": entry.get(&[PROMPT]),
        "completion_tokens": entry.get(&["llm.token_count.completion"]),
        "total_tokens": entry.get(&["llm.token_count.total"]),
        "cache_read_tokens": entry.get(&["llm.token_count.prompt_details.cache_read"]),
        "cache_write_tokens": entry.get(&["llm.token_count.prompt_details.cache_write"]),
        "reasoning_tokens": entry.get(&["llm.token_count.completion_details.reasoning"]),
    });
    let model = entry
        .text(&["llm.response.model_name", "llm.model_name", "llm.request.model_name"])
        .or_else(|| body("llm.invocation_parameters").model);
    // With no model beside it, an id may be part of what the model said.
    let answer = body("output.value");
    let call_id = entry.text(&["gen_ai.response.id"]).or(answer.model.and(answer.id));
    Act::call(entry, json!({"model": model, "call_id": call_id, "usage": usage, "error": entry.error()}))
}

fn tool(entry: &Entry) -> Act {
    let shown = |key| entry.get(&[key]).filter(|value| *value != HIDDEN);
    let mut fields = json!({
        "tool": entry.get(&["tool.name"]),
        "call_id": entry.get(&["tool.id", "tool_call.id", "gen_ai.tool.call.id"]),
        "arguments": shown("input.value"),
        "result": shown("output.value"),
        "error": entry.error().map(|_| true),
    });
    fill(&mut fields, &json!({"tool": (!entry.name.is_empty()).then_some(&entry.name)}));
    Act::tool(entry, fields)
}

fn agent(entry: &Entry) -> Option<AgentRef> {
    let metadata = entry.text(&["metadata"]).and_then(|text| text.parse::<Value>().ok()).unwrap_or_default();
    let noted = |key: &str| metadata[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    if let Some(node) = noted("langgraph_node") {
        return genai::graph_node(noted("langgraph_checkpoint_ns"), Some(node));
    }
    entry.text(&["agent.name", "graph.node.id"]).map(AgentRef::named)
}
