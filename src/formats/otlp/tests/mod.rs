//! Builders of requests, which the tests of every subject share.

mod agents;
mod clients;
mod copies;
mod fields;
mod files;
mod harnesses;
mod linking;
mod scripted;

use serde_json::{Value, json};

use super::*;
use crate::config::Config;
use crate::domain::units::Timestamp;

const EPOCH: u64 = 1_772_355_600_000;
const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

fn pairs(attributes: &Value) -> Value {
    let pair = |(key, value): (&String, &Value)| {
        let kind = match value {
            Value::String(_) => "stringValue",
            Value::Bool(_) => "boolValue",
            _ => "intValue",
        };
        json!({"key": key, "value": {kind: value}})
    };
    attributes.as_object().unwrap().iter().map(pair).collect()
}

fn nanos(millis: u64) -> String {
    ((EPOCH + millis) * 1_000_000).to_string()
}

/// A parent of 0 is none.
fn span(id: u8, parent: u8, [start, end]: [u64; 2], attributes: Value) -> Value {
    json!({
        "traceId": TRACE, "spanId": format!("{id:016x}"), "parentSpanId": format!("{parent:016x}"),
        "startTimeUnixNano": nanos(start), "endTimeUnixNano": nanos(end), "attributes": pairs(&attributes),
    })
}

fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

fn chat(tokens: u64, more: Value) -> Value {
    with(json!({"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": tokens}), more)
}

fn tool(more: Value) -> Value {
    with(json!({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}), more)
}

fn agent(name: &str) -> Value {
    json!({
        "gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name, "gen_ai.conversation.id": "c",
        "gen_ai.usage.input_tokens": 99_999,
    })
}

/// A span's own `scope` names its instrumentation.
fn traces(spans: &[Value]) -> Value {
    let scopes = spans.iter().map(|span| json!({"scope": {"name": span["scope"]}, "spans": [span]}));
    let resource = json!({"attributes": pairs(&json!({"service.name": "shop", "team": "search"}))});
    json!({"resourceSpans": [{"resource": resource, "scopeSpans": Value::from_iter(scopes)}]})
}

/// A record each second, all with `common`.
fn logs(common: Value, records: &[(&str, Value)]) -> Value {
    let records = (1..).zip(records).map(|(second, (name, attributes))| {
        let attributes = with(with(common.clone(), json!({"event.name": name})), attributes.clone());
        json!({"timeUnixNano": "0", "observedTimeUnixNano": nanos(second * 1000), "attributes": pairs(&attributes)})
    });
    json!({"resourceLogs": [{"scopeLogs": [{"logRecords": Value::from_iter(records)}]}]})
}

fn mapped(request: &Value, settings: &str) -> Mapped {
    let entries = Encoding::Json.decode(request.to_string().as_bytes()).unwrap();
    let mut mapped = map(&entries, &Config::with(&format!("[otlp]\n{settings}")).unwrap().otlp);
    let mut linker = Linker::default();
    for (at, span) in std::mem::take(&mut mapped.spans) {
        mapped.events.extend(linker.link(span, Timestamp(0)).into_iter().map(|event| (at, event)));
    }
    mapped
}

fn events(request: &Value) -> Vec<Value> {
    let mapped = mapped(request, "");
    assert_eq!(mapped.rejected, []);
    mapped.events.iter().map(|(_, event)| json!(event)).collect()
}

/// Each event's agent and what it says.
fn story(request: &Value) -> Vec<String> {
    let line = |event: &Value| {
        let what = match event["type"].as_str().unwrap() {
            "llm_call" if event["error"].is_string() => event["error"].to_string(),
            "llm_call" => event["input_tokens"].to_string(),
            "tool_call" => format!(
                "{} {}{}",
                event["tool"],
                event["result_tokens"],
                if event["error"] == true { "!" } else { "" }
            ),
            _ => format!("down to {}", event["tokens_after"]),
        };
        format!("{}: {what}", event["agent_id"]).replace('"', "").replace(TRACE, "trace")
    };
    events(request).iter().map(line).collect()
}
