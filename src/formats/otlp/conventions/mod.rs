//! What each instrumentation's attributes mean.

mod claude_code;
mod codex;
mod gemini_cli;
mod genai;
mod openinference;
mod openllmetry;
mod vercel_ai;

use serde_json::{Value, json};

use super::entry::Entry;
use super::envelope;
use super::span::Ids;
use super::values::Nanos;
use crate::domain::event::Cause;
use crate::domain::limits;
use crate::domain::units::Tokens;
use crate::formats::codec::usage;

/// An event with a higher cost would be refused.
const MOST_DOLLARS: f64 = 1e6;
pub const TOOL_CALLS: &str = "tool_calls";

/// To add a convention, write its file and list it here. The first that knows an entry reads it, so those
/// that also write the GenAI attributes come before them.
const CONVENTIONS: &[Convention] = &[
    claude_code::CONVENTION,
    codex::CONVENTION,
    gemini_cli::CONVENTION,
    openinference::CONVENTION,
    openllmetry::CONVENTION,
    vercel_ai::CONVENTION,
    genai::CONVENTION,
];

struct Convention {
    knows: fn(&Entry) -> bool,
    read: fn(&Entry) -> Option<Operation>,
    ids: fn(&Entry) -> Ids,
    /// Whether a span is one run of an agent.
    is_agent: fn(&Entry) -> bool,
}

fn knowing(entry: &Entry) -> impl Iterator<Item = &'static Convention> {
    CONVENTIONS.iter().filter(|convention| (convention.knows)(entry))
}

pub fn read(entry: &Entry) -> Option<Operation> {
    let operation = (knowing(entry).next()?.read)(entry)?;
    Some(Operation { counts: counts(&operation.fields), ..operation })
}

fn counts(fields: &Value) -> Option<(Tokens, Tokens)> {
    let usage = usage::read(fields.get("usage")?).ok()?;
    (usage.input_tokens > Tokens::ZERO).then_some((usage.input_tokens, usage.output_tokens))
}

pub fn ids(entry: &Entry) -> Ids {
    knowing(entry).map(|convention| (convention.ids)(entry)).fold(Ids::default(), Ids::or)
}

pub fn is_agent(entry: &Entry) -> bool {
    knowing(entry).any(|convention| (convention.is_agent)(entry))
}

fn session(entry: &Entry, keys: &[&str]) -> Ids {
    Ids { session: entry.text(keys), ..Ids::default() }
}

/// A call or a compaction, before it is known whose it is.
#[derive(Debug)]
pub struct Operation {
    pub kind: Cause,
    /// As in a JSON event.
    pub fields: Value,
    /// The input and output of a call that gave a size.
    pub counts: Option<(Tokens, Tokens)>,
    pub at: Nanos,
    pub harness: Option<Harness>,
    /// Of its entry, and of others that record it.
    pub position: usize,
    pub copies: Vec<usize>,
}

/// A ready-made agent. Unlike a library, it records each operation once and says whose it is.
#[derive(Debug, Default)]
pub struct Harness {
    pub name: &'static str,
    pub sub_agent: Option<String>,
    /// The sub-agent above `sub_agent`, if there is one.
    pub spawned_by: Option<String>,
}

impl Operation {
    fn new(kind: Cause, fields: Value, at: Nanos) -> Self {
        Self { kind, fields, counts: None, at, harness: None, position: 0, copies: Vec::new() }
    }

    /// It is timed at its start, when its prompt was the context. None if it has no size and didn't fail.
    fn call(entry: &Entry, fields: Value) -> Option<Self> {
        let counted = ["prompt_tokens", "input_tokens"].iter().any(|key| !fields["usage"][key].is_null());
        (counted || !fields["error"].is_null()).then(|| Self::new(Cause::LlmCall, fields, entry.start))
    }

    /// It is timed at its end, when its result joined the context.
    fn tool(entry: &Entry, mut fields: Value) -> Self {
        fill(&mut fields, &json!({"tool": "unknown"}));
        Self::new(Cause::ToolCall, fields, entry.end)
    }

    /// A framework's tool, whose text may be in an envelope.
    fn wrapped_tool(entry: &Entry, mut fields: Value) -> Self {
        envelope::unwrap(&mut fields);
        Self::tool(entry, fields)
    }

    fn compaction(entry: &Entry, tokens_after: Option<&Value>) -> Self {
        Self::new(Cause::Compacted, json!({"tokens_after": tokens_after}), entry.end)
    }

    fn of(self, harness: Harness) -> Self {
        Self { harness: Some(harness), ..self }
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        [self.position].into_iter().chain(self.copies.iter().copied())
    }
}

/// Gives `fields` whatever it lacks and `other` has.
pub fn fill(fields: &mut Value, other: &Value) {
    let (Value::Object(fields), Value::Object(other)) = (fields, other) else { return };
    for (key, value) in other {
        match fields.entry(key).or_insert(Value::Null) {
            gap @ Value::Null => gap.clone_from(value),
            known => fill(known, value),
        }
    }
}

/// Why a reply ended. Gemini and OpenAI's Responses API say `stop` of one that calls tools, too.
fn finish_reason(entry: &Entry, model: Option<&str>, response_id: Option<&str>) -> Option<String> {
    let stated =
        entry.get(&["gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason"]);
    let stated = stated.map(envelope::parsed);
    let stated =
        stated.as_ref().and_then(|stated| stated.get(0).unwrap_or(stated).as_str()).map(str::to_lowercase);
    let is_ambiguous = !entry.messages.has_reply
        && (model.is_some_and(|model| model.contains("gemini"))
            || response_id.is_some_and(|id| id.starts_with("resp_"))
            || entry.get(&[genai::ADK_EVENT]).is_some());
    match stated.as_deref() {
        _ if !entry.messages.requests.is_empty() => Some(TOOL_CALLS.into()),
        Some(reason) if reason.starts_with("tool") || reason == "function_call" => Some(TOOL_CALLS.into()),
        Some("stop") if is_ambiguous => None,
        _ => stated,
    }
}

/// A cost that can't be read is left out, so that its call still counts.
fn dollars(entry: &Entry, keys: &[&str]) -> Option<f64> {
    entry.text(keys)?.trim().parse().ok().filter(|dollars| (0.0..=MOST_DOLLARS).contains(dollars))
}

/// Some clients state the largest integer to mean no limit.
fn reserved(tokens: Option<u64>) -> Option<u64> {
    tokens.filter(|tokens| (1..=limits::TOKENS).contains(tokens))
}

/// For a result of which only the length is given.
fn tokens_in(entry: &Entry, length: &str) -> Option<u64> {
    entry.number(&[length]).map(|bytes| bytes.div_ceil(crate::scoring::digest::BYTES_PER_TOKEN as u64))
}
