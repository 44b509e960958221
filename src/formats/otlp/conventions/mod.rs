//! What each instrumentation's attributes mean.

mod claude_code;
mod codex;
mod gemini_cli;
mod genai;
mod openinference;
mod openllmetry;

use serde_json::{Value, json};

use super::entry::{Entry, Nanos};
use crate::domain::event::Cause;

/// To add a convention, write its file and list it here. The first that knows an entry reads it, so those
/// that also write the GenAI attributes come before them.
const CONVENTIONS: &[Convention] = &[
    claude_code::CONVENTION,
    codex::CONVENTION,
    gemini_cli::CONVENTION,
    openinference::CONVENTION,
    openllmetry::CONVENTION,
    genai::CONVENTION,
];

struct Convention {
    knows: fn(&Entry) -> bool,
    read: fn(&Entry) -> Option<Act>,
    session: fn(&Entry) -> Option<String>,
    agent: fn(&Entry) -> Option<AgentRef>,
}

fn knowing(entry: &Entry) -> impl Iterator<Item = &'static Convention> {
    CONVENTIONS.iter().filter(|convention| (convention.knows)(entry))
}

pub fn read(entry: &Entry) -> Option<Act> {
    (knowing(entry).next()?.read)(entry)
}

pub fn session(entry: &Entry) -> Option<String> {
    knowing(entry).find_map(|convention| (convention.session)(entry))
}

pub fn agent(entry: &Entry) -> Option<AgentRef> {
    knowing(entry).find_map(|convention| (convention.agent)(entry))
}

/// A call or a compaction, before it is known whose it is.
#[derive(Debug)]
pub struct Act {
    pub kind: Cause,
    /// As in a JSON event.
    pub fields: Value,
    pub at: Nanos,
    pub product: Option<Product>,
    /// Of its entry, and of others that record it.
    pub position: usize,
    pub copies: Vec<usize>,
}

/// A ready-made agent. Unlike a library, it records each act once and says whose it is.
#[derive(Debug, Default)]
pub struct Product {
    pub name: &'static str,
    pub sub_agent: Option<String>,
    /// The sub-agent above `sub_agent`, if there is one.
    pub spawned_by: Option<String>,
}

/// One of the agents in a conversation.
#[derive(Debug, Clone, PartialEq)]
pub struct AgentRef {
    pub key: String,
    pub name: Option<String>,
}

impl AgentRef {
    pub fn named(name: String) -> Self {
        Self { key: name.clone(), name: Some(name) }
    }

    /// One span may give an agent's id and name, and the next only its name.
    pub fn is(&self, other: &Self) -> bool {
        self.key == other.key
            || self.name.as_ref() == Some(&other.key)
            || other.name.as_ref() == Some(&self.key)
    }
}

impl Act {
    fn new(kind: Cause, fields: Value, at: Nanos) -> Self {
        Self { kind, fields, at, product: None, position: 0, copies: Vec::new() }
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

    fn compaction(entry: &Entry, tokens_after: Option<&Value>) -> Self {
        Self::new(Cause::Compacted, json!({"tokens_after": tokens_after}), entry.end)
    }

    fn of(self, product: Product) -> Self {
        Self { product: Some(product), ..self }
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

/// For a result of which only the length is given.
fn tokens_in(entry: &Entry, length: &str) -> Option<u64> {
    entry.number(&[length]).map(|bytes| bytes.div_ceil(crate::scoring::digest::BYTES_PER_TOKEN as u64))
}
