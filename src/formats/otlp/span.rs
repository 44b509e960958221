//! What the linker is told of a span: ids, times, hashes and a digested event, and no text.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::values::Nanos;
use crate::domain::event::Event;
use crate::domain::limits;
use crate::formats::codec::{self, BadRecord, json};

/// How many earlier prompts, and how many tool call ids, a prompt is known by.
pub const EARLIER_PROMPTS: usize = 16;
/// Tool calls in one reply that are matched with their spans.
pub const TOOL_REQUESTS: usize = 64;
/// Results taken from one prompt. With embeddings, more could pass a broker's 1 MB.
pub const TOOL_RESULTS: usize = 16;

/// How a record of spans begins on the events topic.
const RECORD_START: &[u8] = br#"{"type":"otlp_spans","spans":["#;
/// A record holds more than this only if it has a single span.
const RECORD_BYTES: usize = 256 << 10;

/// A hash of a trace's id, or of a span's id and its trace's. Zero is none.
pub type SpanId = u64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Span {
    /// From `otlp.partition_by`. Only spans of one group are linked.
    pub group: u64,
    pub trace: SpanId,
    pub id: SpanId,
    pub parent: SpanId,
    pub end: Nanos,
    /// What its own attributes say.
    #[serde(default, skip_serializing_if = "Ids::is_empty")]
    pub ids: Ids,
    pub kind: Kind,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Call(Box<Call>),
    Tool(Box<Tool>),
    /// One run of an agent.
    Agent,
    /// A second record of a call or a tool that came with it.
    Copy,
    /// Such as one step of an agent's loop.
    Other,
}

/// Whose a span is, as far as attributes say.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    /// From `otlp.agent_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// Tells one agent of a session from the others, and is a part of its id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// What the ancestors that came in the same request show.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ancestry {
    pub ids: Ids,
    /// The nearest agent's span, unless a tool's is nearer.
    pub agent: Option<SpanId>,
    /// When the nearest tool began.
    pub tool_start: Option<Nanos>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub event: Draft,
    pub start: Nanos,
    pub ancestry: Ancestry,
    pub signature: Signature,
    pub prompt: Prompt,
    /// The tool calls in the reply, if the span has the reply.
    pub requests: Vec<ToolRequest>,
    /// By its finish reason.
    pub wants_tools: bool,
    /// The tool results that end the prompt, for tools whose spans lack them or never come.
    pub results: Vec<Draft>,
    /// The `agent_id` under which a client has reported this call itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reported_as: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    pub event: Draft,
    pub start: Nanos,
    pub ancestry: Ancestry,
    /// Otherwise the event has the span's id as its `call_id`.
    pub has_call_id: bool,
}

/// What shows that two spans record one call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub instrumentation: u64,
    pub resource: u64,
    pub response_id: Option<u64>,
    /// Zero for a call that failed.
    pub input_tokens: u64,
    pub output_tokens: u64,
}

/// Hashes by which a prompt is seen to continue another. All are empty where content isn't recorded.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    pub system: Option<u64>,
    /// Of all the other messages.
    pub whole: Option<u64>,
    /// What `whole` was before each reply in it, newest first.
    pub earlier: Vec<u64>,
    /// Of its tool call ids that are random, newest first. They outlast an eviction or a summary.
    pub tool_ids: Vec<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolRequest {
    pub id: String,
    /// Hashes, like the event's.
    pub tool: u64,
    pub arguments: Option<u64>,
}

/// An event whose agent and session are still to be filled in.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Draft(pub Event);

impl<'de> Deserialize<'de> for Draft {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Box::<RawValue>::deserialize(deserializer)?;
        codec::decode_event(text.get().as_bytes()).map(Self).map_err(serde::de::Error::custom)
    }
}

impl Ids {
    pub fn named(name: Option<String>) -> Self {
        Self { key: name.clone(), name, ..Self::default() }
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            agent_id: self.agent_id.or(other.agent_id),
            session: self.session.or(other.session),
            key: self.key.or(other.key),
            name: self.name.or(other.name),
        }
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn bound(&mut self) {
        for id in [&mut self.agent_id, &mut self.session, &mut self.key, &mut self.name] {
            id.take_if(|id| id.len() > limits::ID_BYTES);
        }
    }
}

impl Prompt {
    /// Whether it is known to hold no reply of the model's.
    pub fn is_opening(&self) -> bool {
        self.whole.is_some() && self.earlier.is_empty() && self.tool_ids.is_empty()
    }
}

impl Span {
    /// Leaves out whatever could make a state record too large.
    pub(super) fn bounded(mut self) -> Self {
        self.ids.bound();
        match &mut self.kind {
            Kind::Call(call) => {
                call.ancestry.ids.bound();
                call.reported_as.take_if(|id| id.len() > limits::ID_BYTES);
                call.prompt.earlier.truncate(EARLIER_PROMPTS);
                call.prompt.tool_ids.truncate(EARLIER_PROMPTS);
                call.requests.retain(|request| request.id.len() <= limits::ID_BYTES);
                call.requests.truncate(TOOL_REQUESTS);
            }
            Kind::Tool(tool) => tool.ancestry.ids.bound(),
            _ => {}
        }
        self
    }
}

pub(super) fn key(group: u64) -> String {
    format!("otlp-{group:x}")
}

/// Keys and values for the events topic. A group has one key, so its spans stay in order.
pub fn encode(spans: &[Span]) -> Vec<(String, Vec<u8>)> {
    let mut spans = Vec::from_iter(spans);
    spans.sort_by_key(|span| span.group);
    let mut records = Vec::<(u64, Vec<u8>)>::new();
    for span in spans {
        let text = json::print(span);
        match records.last_mut() {
            Some((group, value)) if *group == span.group && value.len() + text.len() < RECORD_BYTES => {
                value.push(b',');
                value.extend(text.bytes());
            }
            _ => records.push((span.group, [RECORD_START, text.as_bytes()].concat())),
        }
    }
    let closed = |(group, value): (u64, Vec<u8>)| (key(group), [&value[..], b"]}"].concat());
    records.into_iter().map(closed).collect()
}

/// None for any other record of the events topic.
pub fn decode(record: &[u8]) -> Option<Result<Vec<Span>, BadRecord>> {
    #[derive(Deserialize)]
    struct Record {
        spans: Vec<Span>,
    }
    let read = || Ok(json::parse::<Record>(record)?.spans.into_iter().map(Span::bounded).collect());
    record.starts_with(RECORD_START).then(read)
}

/// Whether a tool call's id is random, and so belongs to one conversation. `call_0` doesn't.
pub fn is_random(id: &str) -> bool {
    id.split(|letter: char| !letter.is_ascii_alphanumeric()).any(|word| {
        let distinct = word.bytes().fold(0_u128, |seen, byte| seen | 1 << byte).count_ones();
        let has_capitals = word.bytes().filter(u8::is_ascii_uppercase).count() > 4;
        word.len() >= 9
            && distinct >= 6
            && (has_capitals || word.contains(|digit: char| digit.is_ascii_digit()))
    })
}
