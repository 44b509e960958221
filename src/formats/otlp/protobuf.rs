//! OTLP in protobuf.

use std::sync::Arc;

use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, LogsData};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{Span, TracesData};
use prost::Message;
use serde_json::Value;

use super::entry::{Entry, hex, is_wanted};
use super::values::{Attributes, SpanEvent};
use crate::formats::codec::BadRecord;

/// The tags of a message's first and second fields, where they have a length.
pub const FIRST_FIELD: u8 = 0x0a;
const SECOND_FIELD: u8 = 0x12;
/// An attribute's value or a list of scopes comes this early, and its tag is a byte that no text has.
pub const TELLING_BYTES: usize = 300;

pub fn may_begin(bytes: &[u8]) -> bool {
    bytes.first() == Some(&FIRST_FIELD) && bytes.iter().take(TELLING_BYTES).any(|byte| *byte == SECOND_FIELD)
}

/// The fields of a span and of a log record differ in type, so only one of the two readings works.
pub fn decode(bytes: &[u8]) -> Result<Vec<Entry>, BadRecord> {
    if bytes.first().is_some_and(|tag| *tag != FIRST_FIELD) {
        return Err(BadRecord::new("not OTLP: it doesn't begin as traces or logs in protobuf do"));
    }
    TracesData::decode(bytes).map(spans).or_else(|as_traces| {
        LogsData::decode(bytes).map(logs).map_err(|as_logs| {
            BadRecord::new(format!("not OTLP traces ({as_traces}), and not logs ({as_logs})"))
        })
    })
}

fn spans(data: TracesData) -> Vec<Entry> {
    let mut entries = Vec::new();
    for group in data.resource_spans {
        let resource = resource(group.resource);
        for scoped in group.scope_spans {
            let scope = scoped.scope.unwrap_or_default().name.into();
            let origin = Entry { scope, resource: Arc::clone(&resource), ..Entry::default() };
            entries.extend(scoped.spans.into_iter().map(|one| span(one, origin.clone())));
        }
    }
    entries
}

fn logs(data: LogsData) -> Vec<Entry> {
    let mut entries = Vec::new();
    for group in data.resource_logs {
        let resource = resource(group.resource);
        for scoped in group.scope_logs {
            let scope = scoped.scope.unwrap_or_default().name.into();
            let origin = Entry { scope, resource: Arc::clone(&resource), ..Entry::default() };
            entries.extend(scoped.log_records.into_iter().map(|one| log(one, origin.clone())));
        }
    }
    entries
}

fn span(span: Span, origin: Entry) -> Entry {
    let status = span.status.unwrap_or_default();
    let events = span.events.into_iter();
    let events = events.map(|event| SpanEvent { name: event.name, attributes: attributes(event.attributes) });
    let entry = Entry {
        name: span.name,
        trace_id: hex(&span.trace_id),
        span_id: hex(&span.span_id),
        parent_id: hex(&span.parent_span_id),
        start: span.start_time_unix_nano,
        end: span.end_time_unix_nano,
        attributes: attributes(span.attributes),
        ..origin
    };
    let failed = status.code() == StatusCode::Error;
    entry.into_span(failed, &status.message, &Vec::from_iter(events))
}

fn log(record: LogRecord, origin: Entry) -> Entry {
    let entry = Entry {
        name: record.event_name,
        trace_id: hex(&record.trace_id),
        parent_id: hex(&record.span_id),
        end: record.time_unix_nano,
        attributes: attributes(record.attributes),
        ..origin
    };
    entry.into_log(record.observed_time_unix_nano, value(record.body).as_str().unwrap_or_default())
}

fn resource(resource: Option<Resource>) -> Arc<Attributes> {
    attributes(resource.unwrap_or_default().attributes).into()
}

fn attributes(pairs: Vec<KeyValue>) -> Attributes {
    pairs.into_iter().filter(|pair| is_wanted(&pair.key)).map(|pair| (pair.key, value(pair.value))).collect()
}

fn value(any: Option<AnyValue>) -> Value {
    match any.and_then(|any| any.value) {
        Some(Any::StringValue(text)) => text.into(),
        Some(Any::BoolValue(flag)) => flag.into(),
        Some(Any::IntValue(number)) => number.into(),
        Some(Any::DoubleValue(number)) => number.into(),
        Some(Any::ArrayValue(list)) => list.values.into_iter().map(|item| value(Some(item))).collect(),
        Some(Any::KvlistValue(list)) => attributes(list.values).into(),
        _ => Value::Null,
    }
}
