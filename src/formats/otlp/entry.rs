//! A span or a log record, whichever encoding it came in.

use std::sync::Arc;

use serde_json::Value;

use super::messages::{self, Messages};
use super::values::{Attributes, NANOS_PER_MS, Nanos, SpanEvent};
use crate::domain::units::{Timestamp, hash};
use crate::formats::codec::BadRecord;

/// These are large, and nothing reads them.
const UNREAD: &[&str] = &[
    "gen_ai.tool.definitions",
    "gen_ai.task.input",
    "gen_ai.task.output",
    "llm.tools.",
    "ai.prompt.tools",
    "pydantic_ai.all_messages",
];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Entry {
    pub(super) is_log: bool,
    pub(super) name: String,
    /// The instrumentation that wrote it.
    pub(super) scope: Arc<str>,
    /// Ids are in hex, or empty. A log record's `parent_id` is the span that it was written in.
    pub(super) trace_id: String,
    pub(super) span_id: String,
    pub(super) parent_id: String,
    pub(super) start: Nanos,
    pub(super) end: Nanos,
    /// What a span that failed said, which may be nothing.
    pub(super) failure: Option<String>,
    pub(super) attributes: Attributes,
    pub(super) resource: Arc<Attributes>,
    pub(super) messages: Messages,
}

pub fn is_wanted(key: &str) -> bool {
    !UNREAD.iter().any(|start| key.starts_with(start))
}

/// An id of all zeros is no id.
pub fn hex(id: &[u8]) -> String {
    let digits = id.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    let digits = digits.filter_map(|digit| char::from_digit(digit.into(), 16));
    if id.iter().all(|byte| *byte == 0) { String::new() } else { digits.collect() }
}

impl Entry {
    /// Completes a span. One that lacks a time is taken to have been brief.
    pub(super) fn into_span(mut self, failed: bool, status: &str, events: &[SpanEvent]) -> Self {
        let last =
            |name: &str, key: &str| events.iter().rfind(|event| event.name == name)?.attributes.get(key);
        if self.is("gen_ai.operation.name", "execute_tool") || self.name.starts_with("execute_tool") {
            // Strands has a tool's text in events, laid out as a model's prompt and reply are.
            let details = "gen_ai.client.inference.operation.details";
            let result = last("gen_ai.choice", "message").or(last(details, "gen_ai.output.messages"));
            for (key, value) in [("arguments", last("gen_ai.tool.message", "content")), ("result", result)] {
                self.attributes.entry(format!("gen_ai.tool.call.{key}")).or_insert(value.cloned().into());
            }
        }
        self.messages = messages::take(&mut self.attributes, events);
        let thrown = last("exception", "exception.message").and_then(Value::as_str);
        let failure = failed.then(|| thrown.filter(|thrown| thrown.len() > status.len()).unwrap_or(status));
        let start = if self.start == 0 { self.end } else { self.start };
        Self { start, end: self.end.max(start), failure: failure.map(str::to_owned), ..self }
    }

    /// Completes a log record. Codex puts a place in its source in `name`, and leaves the time out.
    pub(super) fn into_log(mut self, observed: Nanos, body: &str) -> Self {
        self.messages = messages::take(&mut self.attributes, &[]);
        let names = [self.text(&["event.name"]).unwrap_or_default(), self.name.clone(), body.to_owned()];
        let stated = self.text(&["event.timestamp"]).and_then(|time| time.parse::<Timestamp>().ok());
        let stated = stated.map(|time| time.0 as u64 * NANOS_PER_MS);
        let end = Some(self.end).filter(|time| *time > 0).or(stated).unwrap_or(observed);
        let took = self.number(&["duration_ms"]).unwrap_or(0).saturating_mul(NANOS_PER_MS);
        let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or_default();
        Self { is_log: true, name, start: end.checked_sub(took).unwrap_or(end), end, ..self }
    }

    /// The same for every copy of the entry, in either encoding.
    pub(super) fn id(&self) -> String {
        if !self.span_id.is_empty() {
            return format!("{:016x}", hash(&format!("{}.{}", self.trace_id, self.span_id)));
        }
        let content = (&self.trace_id, &self.parent_id, &self.name, self.end, &self.attributes);
        format!("{:016x}", hash(&crate::formats::codec::json::print(&content)))
    }

    /// The first of `keys` that has a value, on the entry or else on its resource.
    pub(super) fn get(&self, keys: &[impl AsRef<str>]) -> Option<&Value> {
        let places = keys.iter().flat_map(|key| [&self.attributes, &*self.resource].map(|all| (all, key)));
        places.filter_map(|(all, key)| all.get(key.as_ref())).find(|value| !value.is_null() && *value != "")
    }

    pub(super) fn text(&self, keys: &[impl AsRef<str>]) -> Option<String> {
        self.get(keys).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    pub(super) fn number(&self, keys: &[&str]) -> Option<u64> {
        self.text(keys)?
            .trim()
            .parse::<f64>()
            .ok()
            .filter(|number| *number >= 0.0)
            .map(|number| number as u64)
    }

    /// Flags come as text too.
    pub(super) fn is(&self, key: &str, word: &str) -> bool {
        self.text(&[key]).is_some_and(|text| text.eq_ignore_ascii_case(word))
    }

    /// Why a span failed, by the general conventions.
    pub(super) fn error(&self) -> Option<String> {
        match (self.text(&["error.type"]), self.failure.as_deref()) {
            (Some(kind), Some(said)) if !said.is_empty() => Some(format!("{kind}: {said}")),
            (Some(kind), _) => Some(kind),
            (None, Some("")) => Some("error".into()),
            (None, said) => said.map(str::to_owned),
        }
    }

    pub(super) fn blame(&self, why: &BadRecord) -> BadRecord {
        let brief = |text: &str| String::from_iter(text.chars().take(64));
        match self.is_log {
            true => BadRecord::new(format!("log record {:?}: {why}", brief(&self.name))),
            false => BadRecord::new(format!("span {} {:?}: {why}", brief(&self.span_id), brief(&self.name))),
        }
    }
}
