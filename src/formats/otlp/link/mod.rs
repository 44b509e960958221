//! Gives each model call and tool call to its context window, as soon as its span arrives.
//!
//! A span ends before its parents, so what they will say can't be waited for. Calls under different parents
//! are different contexts until something ties them: a prompt that continues another, a step that follows
//! from the last, or the same ids. Every runtime drives this one state machine, and stores its changes in
//! the transaction that takes its events.

mod calls;
mod context;
mod forget;
mod step;
mod table;
mod tools;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::span::{Ancestry, Kind, Span, SpanId};
use super::tree::agree;
use super::values::Nanos;
use crate::domain::event::Event;
use crate::domain::limits;
use crate::domain::units::{Timestamp, hash};
use crate::scoring::engine::StateError;
use context::Context;
use table::{Key, Table};
use tools::EarlyTool;

/// What the keys of state records begin with. `state::Restore` sets them aside by their first byte.
const TRACE: &[u8] = b"ot";
const CONTEXT: &[u8] = b"oc";

/// Of traces, and of contexts. Past this, the one that has been idle longest is forgotten.
const MOST_ROWS: usize = 200_000;
/// Calls and tools of one trace that are known if they are sent again: two full batches of an SDK's.
const SEEN_IN_TRACE: usize = 1024;
/// Contexts that are tried for one hash. More share it only if their conversations are the same so far.
const CONTEXTS_FOR_LINK: usize = 64;

#[derive(Default)]
pub struct Linker {
    traces: Table<Trace>,
    contexts: Table<Context>,
    /// The links of every context's latest call, which tie traces together.
    links: BTreeSet<(u64, Key)>,
}

#[derive(Default, Serialize, Deserialize)]
struct Trace {
    contexts: Vec<Key>,
    seen: VecDeque<SpanId>,
    /// The parent and the name of the latest tool. A span with both is a copy around it.
    last_tool: Option<(SpanId, u64)>,
    /// Whether a tool's span has had its result. Until one does, results are taken from prompts.
    has_tool_text: bool,
    /// Each result that was so taken, in case its span comes after all: its id's hash, and its call's start.
    recovered: VecDeque<(u64, Nanos)>,
    early_tools: Vec<EarlyTool>,
}

fn remember<T>(list: &mut VecDeque<T>, item: T, most: usize) {
    list.drain(..list.len().saturating_sub(most - 1));
    list.push_back(item);
}

impl Linker {
    /// The events of a span. `now` starts the count to expiry.
    pub fn link(&mut self, span: Span, now: Timestamp) -> Vec<Event> {
        let trace_key = span.trace ^ span.group;
        let is_structure = matches!(span.kind, Kind::Agent | Kind::Other);
        // Most spans of a trace change nothing in its record, which then needn't be written.
        match self.traces.get(trace_key) {
            Some(trace) if trace.seen.contains(&span.id) => return Vec::new(),
            Some(trace) if is_structure && !trace.early_tools.iter().any(|it| it.is_released_by(&span)) => {
                return self.leave(&trace.contexts.clone(), &span, now);
            }
            None if is_structure => return Vec::new(),
            _ => {}
        }
        let mut trace = self.traces.remove(trace_key).unwrap_or_default();
        remember(&mut trace.seen, span.id, SEEN_IN_TRACE);
        let mut events = match &span.kind {
            Kind::Call(call) => self.link_call(&mut trace, &span, call, now),
            Kind::Tool(tool) => Vec::from_iter(self.link_tool(&mut trace, &span, tool, now)),
            _ => Vec::new(),
        };
        events.extend(self.release_tools(&mut trace, &span, now));
        if span.kind != Kind::Copy {
            events.extend(self.leave(&trace.contexts, &span, now));
        }
        self.traces.insert(trace_key, trace, now);
        self.forget_while(|_, rows| rows > MOST_ROWS, usize::MAX);
        events
    }

    /// Tells the contexts whose latest call is directly under `span` that it has ended.
    fn leave(&mut self, contexts: &[Key], span: &Span, now: Timestamp) -> Vec<Event> {
        let mut events = Vec::new();
        for key in contexts {
            if let Some(mut context) = self.contexts.get(*key).filter(|it| it.step.open == span.id).cloned() {
                events.extend(context.leave(span));
                self.put(context, now);
            }
        }
        events
    }

    fn in_trace(&self, trace: &Trace) -> impl Iterator<Item = (Key, &Context)> {
        trace.contexts.iter().filter_map(|key| Some((*key, self.contexts.get(*key)?)))
    }

    /// The contexts, in any trace, that have one of `links`.
    fn linked(
        &self,
        span: &Span,
        links: impl IntoIterator<Item = u64>,
    ) -> impl Iterator<Item = (Key, &Context)> {
        let with = |link| self.links.range((link, 0)..=(link, Key::MAX)).take(CONTEXTS_FOR_LINK);
        let found = links.into_iter().flat_map(move |link| with(link ^ span.group));
        found.filter_map(|(_, key)| Some((*key, self.contexts.get(*key)?)))
    }

    fn put(&mut self, context: Context, now: Timestamp) -> Key {
        let key = key_of(&context);
        self.unindex(key);
        self.contexts.insert(key, context, now);
        self.index(key);
        key
    }

    fn index(&mut self, key: Key) {
        self.links.extend(links_of(self.contexts.get(key), key));
    }

    fn unindex(&mut self, key: Key) {
        links_of(self.contexts.get(key), key).for_each(|link| _ = self.links.remove(&link));
    }

    /// Forgets what has been idle since `cutoff`, but at most `most_records`, to keep a transaction small.
    pub fn expire(&mut self, cutoff: Timestamp, most_records: usize) {
        self.forget_while(|changed_at, _| changed_at <= cutoff, most_records / 2);
    }

    /// Takes the oldest of each table while `goes` holds of its time and the table's size.
    fn forget_while(&mut self, goes: impl Fn(Timestamp, usize) -> bool, most_each: usize) {
        for _ in 0..most_each {
            let trace = self.traces.oldest().filter(|(at, _)| goes(*at, self.traces.len()));
            let context = self.contexts.oldest().filter(|(at, _)| goes(*at, self.contexts.len()));
            if let Some((_, key)) = trace {
                self.traces.remove(key);
            }
            match context {
                Some((_, key)) => {
                    self.unindex(key);
                    self.contexts.remove(key);
                }
                None if trace.is_none() => break,
                None => {}
            }
        }
    }

    /// How many records `store_changes` would give.
    pub fn unstored(&self) -> usize {
        self.traces.unstored() + self.contexts.unstored()
    }

    /// Lends `sink` the key and value of each record that brings stored state up to date.
    pub fn store_changes(&mut self, mut sink: impl FnMut(&[u8], Option<&[u8]>)) {
        self.traces.store_changes(TRACE, &mut sink);
        self.contexts.store_changes(CONTEXT, &mut sink);
    }

    /// Pairs the key of each state record with the key that its spans have on the events topic. Traces come
    /// first, since only their contexts say where they belong. One with none left is passed over.
    pub fn placement(records: &[(&[u8], &[u8])]) -> Result<Vec<(Vec<u8>, String)>, StateError> {
        let linker =
            Self::restore(records.iter().map(|(key, value)| (key.to_vec(), value.to_vec())).collect())?;
        let group_of = |key: &Key| Some(linker.contexts.get(*key)?.group);
        let mut placed = Vec::from_iter(records.iter().filter_map(|(stored, _)| {
            let (kind, key) =
                stored.split_last_chunk().map(|(kind, key)| (kind, Key::from_be_bytes(*key)))?;
            let group = match kind {
                TRACE => linker.traces.get(key)?.contexts.iter().find_map(group_of)?,
                _ => group_of(&key)?,
            };
            Some((stored.to_vec(), super::span::key(group)))
        }));
        placed.sort_by_key(|(key, _)| !key.starts_with(TRACE));
        Ok(placed)
    }

    /// From the latest value of each key.
    pub fn restore(records: BTreeMap<Vec<u8>, Vec<u8>>) -> Result<Self, StateError> {
        let mut linker = Self::default();
        for (key, value) in &records {
            match key.split_last_chunk().map(|(kind, key)| (kind, Key::from_be_bytes(*key))) {
                Some((TRACE, key)) => linker.traces.restore(key, value)?,
                Some((CONTEXT, key)) => linker.contexts.restore(key, value).map(|()| linker.index(key))?,
                _ => return Err(StateError::Damaged("its key isn't one of ours".into())),
            }
        }
        Ok(linker)
    }
}

/// A context with a span's usual ids. `draft` has the trace's id for its session if there is no other.
fn new_context(span: &Span, ancestry: &Ancestry, draft: &Event, parent: Option<&Context>) -> Context {
    let conversation = span.ids.session.clone().or(ancestry.ids.session.clone());
    let is_parents = |parent: &&Context| {
        span.ids.session.is_none() && agree(conversation.as_ref(), parent.conversation.as_ref())
    };
    let session_id = match parent.filter(is_parents) {
        Some(parent) => parent.session_id.clone(),
        None => draft.session_id.clone().unwrap_or_else(|| draft.agent_id.clone()),
    };
    let keyed = span.ids.key.as_ref().map(|key| format!("{session_id}/{key}"));
    let agent_id = span.ids.agent_id.clone().or(ancestry.ids.agent_id.clone()).or(keyed);
    let agent_id = agent_id.unwrap_or_else(|| session_id.clone());
    let agent_id = if agent_id.len() <= limits::ID_BYTES { agent_id } else { draft.agent_id.clone() };
    Context {
        group: span.group,
        agent_id,
        session_id,
        conversation,
        key: span.ids.key.clone(),
        names_conversation: span.ids.session.is_some(),
        ..Context::default()
    }
}

fn key_of(context: &Context) -> Key {
    hash(&format!("{}\0{}", context.agent_id, context.session_id)) ^ context.group
}

fn links_of(context: Option<&Context>, key: Key) -> impl Iterator<Item = (u64, Key)> {
    context.into_iter().flat_map(move |it| it.step.links.iter().map(move |link| (link ^ it.group, key)))
}
