//! Writes a workload's calls and tool calls as the Collector would: GenAI spans, in batches of OTLP protobuf.

use anyhow::Result;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, TracesData};
use prost::Message;
use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::cluster::Cluster;
use crate::workload::{Event, Workload};

/// With their text, this many stay well under a broker's 1 MB.
const SPANS_IN_A_REQUEST: usize = 100;
/// The workload has one time for each event, and some are a millisecond apart.
const SPAN_NANOS: u64 = 400_000;

/// Each attribute, and the event's field that it comes from.
const CALL: &[(&str, &str)] = &[
    ("gen_ai.conversation.id", "session_id"),
    ("gen_ai.agent.name", "agent_name"),
    ("gen_ai.request.model", "model"),
    ("gen_ai.response.id", "call_id"),
    ("gen_ai.usage.input_tokens", "input_tokens"),
    ("gen_ai.usage.output_tokens", "output_tokens"),
    ("gen_ai.usage.cache_read.input_tokens", "cache_read_tokens"),
    ("gen_ai.usage.cache_creation.input_tokens", "cache_write_tokens"),
    ("gen_ai.usage.reasoning.output_tokens", "reasoning_tokens"),
];
const TOOL: &[(&str, &str)] = &[
    ("gen_ai.tool.name", "tool"),
    ("gen_ai.tool.call.id", "call_id"),
    ("gen_ai.tool.call.arguments", "arguments"),
    ("gen_ai.tool.call.result", "result"),
];

#[derive(clap::Args)]
pub struct Spans {
    topic: String,
    #[command(flatten)]
    workload: Workload,
}

impl Spans {
    pub fn run(&self, cluster: &Cluster) -> Result<Value> {
        let mut spans = self.workload.events().filter_map(|event| span(&event)).peekable();
        let (writer, mut count, mut calls) = (cluster.writer(&[])?, 0, 0);
        while spans.peek().is_some() {
            let batch = Vec::from_iter(spans.by_ref().take(SPANS_IN_A_REQUEST));
            count += batch.len();
            calls += batch.iter().filter(|span| span.name == "chat").count();
            // One partition keeps them in order.
            writer.send(BaseRecord::to(&self.topic).partition(0).payload(&request(batch)[..]))?;
        }
        writer.flush()?;
        Ok(json!({ "spans": count, "calls": calls }))
    }
}

/// A session is one trace, whose root is still open.
fn span(event: &Event) -> Option<Span> {
    let (operation, fields) = match event.text("type") {
        "llm_call" => ("chat", CALL),
        "tool_call" => ("execute_tool", TOOL),
        _ => return None,
    };
    let attributes = fields.iter().filter_map(|(key, field)| Some(attribute(key, event.get(field)?)));
    let (session, start) =
        (event.text("session_id").as_bytes(), event.get("timestamp")?.as_u64()? * 1_000_000);
    Some(Span {
        trace_id: xxh3_128(session).to_be_bytes().into(),
        span_id: xxh3_64(event.text("event_id").as_bytes()).to_be_bytes().into(),
        parent_span_id: xxh3_64(session).to_be_bytes().into(),
        name: operation.into(),
        start_time_unix_nano: start,
        end_time_unix_nano: start + SPAN_NANOS,
        attributes: attributes.chain([attribute("gen_ai.operation.name", &operation.into())]).collect(),
        ..Span::default()
    })
}

fn request(spans: Vec<Span>) -> Vec<u8> {
    let attributes = vec![attribute("service.name", &"agents".into())];
    let group = ResourceSpans {
        resource: Some(Resource { attributes, ..Resource::default() }),
        scope_spans: vec![ScopeSpans { spans, ..ScopeSpans::default() }],
        ..ResourceSpans::default()
    };
    TracesData { resource_spans: vec![group] }.encode_to_vec()
}

fn attribute(key: &str, value: &Value) -> KeyValue {
    let value =
        value.as_i64().map(Any::IntValue).or(value.as_str().map(|text| Any::StringValue(text.into())));
    KeyValue { key: key.into(), value: Some(AnyValue { value }), ..KeyValue::default() }
}
