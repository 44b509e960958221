//! OpenTelemetry spans and log records into events.
//!
//! Nothing is kept from one request to the next. What is sent twice gets the same `event_id`, and the
//! engine counts it once.

mod conventions;
mod copies;
mod entry;
mod file;
mod json;
mod owners;
mod protobuf;
mod settings;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::HashSet;

use serde_json::{Value, json};

pub use entry::Entry;
pub use file::{begins, read_or};
pub use settings::Settings;

use crate::domain::event::Event;
use crate::formats::codec::{self, BadRecord};
use conventions::Act;
use owners::Owner;
use tree::Tree;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    Protobuf,
    Json,
}

impl Encoding {
    /// Protobuf starts with a newline, and its next byte may be a bracket.
    pub fn of(bytes: &[u8]) -> Self {
        let text = bytes.strip_prefix(codec::BYTE_ORDER_MARK).unwrap_or(bytes).trim_ascii_start();
        let is_json = matches!(text, [b'{' | b'[', ..]) && !protobuf::may_begin(bytes);
        if is_json { Self::Json } else { Self::Protobuf }
    }

    /// Reads one export request, of traces or of logs.
    pub fn decode(self, bytes: &[u8]) -> Result<Vec<Entry>, BadRecord> {
        match self {
            Self::Protobuf => protobuf::decode(bytes),
            Self::Json => json::decode(bytes),
        }
    }
}

/// Events and rejections come with the position of their entry.
#[derive(Debug, Default)]
pub struct Mapped {
    /// In order of time.
    pub events: Vec<(usize, Event)>,
    pub rejected: Vec<(usize, BadRecord)>,
    /// Entries about something else, and second records of one call.
    pub unrelated: usize,
}

pub fn map(entries: &[Entry], settings: &Settings) -> Mapped {
    let mut seen = HashSet::new();
    let acts = entries.iter().enumerate().filter_map(|(position, entry)| {
        let act = conventions::read(entry)?;
        seen.insert(entry.id()).then_some(Act { position, ..act })
    });
    let tree = Tree::new(entries, settings);
    let mut acts = copies::merge(acts.collect(), &tree);
    acts.sort_by_key(|act| (act.at, entries[act.position].start));

    let mut mapped = Mapped { unrelated: entries.len() - acts.len(), ..Mapped::default() };
    for (owner, act) in owners::of(&acts, &tree).into_iter().zip(acts) {
        let position = act.position;
        match event(act, owner, &tree, settings) {
            Ok(event) => mapped.events.push((position, event)),
            Err(why) => mapped.rejected.push((position, entries[position].blame(&why))),
        }
    }
    mapped
}

/// Goes by way of JSON, so that the event meets every check that a sent one does.
fn event(act: Act, owner: Option<Owner>, tree: &Tree, settings: &Settings) -> Result<Event, BadRecord> {
    let owner = owner.ok_or_else(|| {
        BadRecord::new("it has no conversation id and no trace id: name an attribute in otlp.session_id")
    })?;
    let entry = &tree.entries[act.position];
    let label = |key: &String| {
        let value = tree.lineage(act.position).find_map(|at| tree.entries[at].get(&[key]))?;
        Some((key.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
    };
    // This log is written inside the span of the call that it describes.
    let describes_span = entry.name == "gen_ai.client.inference.operation.details";
    let common = json!({
        "type": act.kind,
        "event_id": copies::event_id(&act, entry),
        "call_id": if entry.is_log { describes_span.then_some(&entry.parent_id) } else { Some(&entry.span_id) },
        "timestamp": (act.at > 0).then(|| (act.at / entry::NANOS_PER_MS) as f64 / 1000.0),
        "agent_id": owner.agent_id,
        "session_id": owner.session_id,
        "parent_agent_id": owner.parent_agent_id,
        "agent_name": owner.agent_name,
        "trace_id": entry.trace_id,
        "labels": Value::from_iter(settings.labels.iter().filter_map(label)),
    });
    let mut fields = act.fields;
    conventions::fill(&mut fields, &common);
    codec::decode_json_event(fields.to_string().as_bytes())
}
