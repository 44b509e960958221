//! OpenInference, as Arize Phoenix's instrumentations write it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Convention, Entry, Ids, Operation, dollars, fill, finish_reason, genai, reserved};
use crate::formats::otlp::envelope::HIDDEN;

pub const CONVENTION: Convention = Convention {
    knows: |entry| entry.get(&[KIND, PROMPT]).is_some(),
    read,
    ids,
    // LangChain's instrumentation gives this kind to each step of a node that is named `agent`.
    is_agent: |entry| entry.is(KIND, "agent") && graph_node(entry).is_none(),
};

const KIND: &str = "openinference.span.kind";
const PROMPT: &str = "llm.token_count.prompt";

fn read(entry: &Entry) -> Option<Operation> {
    match entry.text(&[KIND]).map(|kind| kind.to_uppercase()).as_deref() {
        Some("LLM") | None => call(entry).or_else(|| genai::call(entry)),
        Some("TOOL") => Some(tool(entry)),
        Some(_) => None,
    }
}

fn call(entry: &Entry) -> Option<Operation> {
    /// The provider's answer, or the request's settings.
    #[derive(Default, Deserialize)]
    struct Body {
        id: Option<String>,
        model: Option<String>,
        max_tokens: Option<Value>,
        max_completion_tokens: Option<Value>,
        max_output_tokens: Option<Value>,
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
    let (request, answer) = (body("llm.invocation_parameters"), body("output.value"));
    let model = entry
        .text(&["llm.response.model_name", "llm.model_name", "llm.request.model_name"])
        .or(request.model);
    // With no model beside it, an id may be part of what the model said.
    let call_id = entry.text(&["gen_ai.response.id"]).or(answer.model.and(answer.id));
    let most = request.max_completion_tokens.or(request.max_output_tokens).or(request.max_tokens);
    let fields = json!({
        "finish_reason": finish_reason(entry, model.as_deref(), call_id.as_deref()),
        "model": model,
        "call_id": call_id,
        "usage": usage,
        "max_output_tokens": reserved(most.and_then(|most| most.as_u64())),
        "cache_write_1h_tokens": entry.number(genai::HOUR_WRITES),
        "cost_usd": dollars(entry, &["llm.cost.total"]),
        "error": entry.error(),
    });
    Operation::call(entry, fields)
}

fn tool(entry: &Entry) -> Operation {
    let shown = |key| entry.get(&[key]).filter(|value| *value != HIDDEN);
    let mut fields = json!({
        "tool": entry.get(&["tool.name"]),
        "call_id": entry.get(&["tool.id", "tool_call.id", "gen_ai.tool.call.id"]),
        "arguments": shown("input.value"),
        "result": shown("output.value"),
        "error": entry.error().map(|_| true),
    });
    fill(&mut fields, &json!({"tool": (!entry.name.is_empty()).then_some(&entry.name)}));
    Operation::wrapped_tool(entry, fields)
}

fn ids(entry: &Entry) -> Ids {
    let agent = graph_node(entry).unwrap_or_else(|| Ids::named(entry.text(&["agent.name", "graph.node.id"])));
    Ids { session: entry.text(&["session.id"]), ..agent }
}

fn graph_node(entry: &Entry) -> Option<Ids> {
    let metadata = entry.text(&["metadata"])?.parse::<Value>().ok()?;
    genai::graph_node(|key| metadata[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned))
}
