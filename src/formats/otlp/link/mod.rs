//! Gives each model call and tool call to its context window, as soon as its span arrives.
//!
//! A span ends before its parents, so what they will say can't be waited for. Calls under different parents
//! are different contexts until something ties them: a prompt that continues another, a step that follows
//! from the last, or the same ids. Every runtime drives this one state machine, and stores its changes in
//! the transaction that takes its events.

mod context;
mod table;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::span::{Ancestry, Call, Kind, Span, SpanId, TOOL_REQUESTS, Tool};
use super::tree::agree;
use crate::domain::event::{Body, Event, ToolCall};
use crate::domain::limits;
use crate::domain::units::{Timestamp, hash};
use crate::scoring::engine::StateError;
use context::Context;
use table::{Key, Table};

/// What the keys of state records begin with. `state::Restore` sets them aside by their first byte.
const TRACE: &[u8] = b"ot";
const CONTEXT: &[u8] = b"oc";

/// Of traces, and of contexts. Past this, the one that has been idle longest is forgotten.
const MOST_ROWS: usize = 200_000;
/// Contexts of one trace that a span is compared with.
const CONTEXTS_IN_TRACE: usize = 256;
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
    /// Hashes of the ids of results that were taken from a prompt, in case their spans come after all.
    recovered: VecDeque<u64>,
}

fn remember(list: &mut VecDeque<u64>, item: u64, most: usize) {
    list.drain(..list.len().saturating_sub(most - 1));
    list.push_back(item);
}

impl Linker {
    /// The events of a span. `now` starts the count to expiry.
    pub fn link(&mut self, span: Span, now: Timestamp) -> Vec<Event> {
        let trace_key = span.trace ^ span.group;
        let is_structure = matches!(span.kind, Kind::Agent | Kind::Other);
        match self.traces.get(trace_key) {
            Some(trace) if trace.seen.contains(&span.id) => return Vec::new(),
            Some(trace) if is_structure => {
                self.leave(&trace.contexts.clone(), &span, now);
                return Vec::new();
            }
            None if is_structure => return Vec::new(),
            _ => {}
        }
        let mut trace = self.traces.remove(trace_key).unwrap_or_default();
        remember(&mut trace.seen, span.id, SEEN_IN_TRACE);
        let events = match &span.kind {
            Kind::Call(call) => self.link_call(&mut trace, &span, call, now),
            Kind::Tool(tool) => Vec::from_iter(self.link_tool(&mut trace, &span, tool, now)),
            _ => Vec::new(),
        };
        if span.kind != Kind::Copy {
            self.leave(&trace.contexts, &span, now);
        }
        self.traces.insert(trace_key, trace, now);
        self.forget_while(|_, rows| rows > MOST_ROWS, usize::MAX);
        events
    }

    fn link_call(&mut self, trace: &mut Trace, span: &Span, call: &Call, now: Timestamp) -> Vec<Event> {
        let like = self.linked(span, [call.signature.link()]);
        if self.in_trace(trace).chain(like).any(|(_, context)| context.is_copied_by(span, call)) {
            return Vec::new();
        }
        let tied = self.tied(trace, span, call).and_then(|key| self.contexts.get(key).cloned());
        let mut context = tied.unwrap_or_else(|| self.named(trace, span, call));
        let results = if trace.last_tool.is_some() { Vec::new() } else { call.results.clone() };
        let events = context.take_call(span, Call { results, ..call.clone() });
        for event in &events {
            if let Body::ToolCall(ToolCall { call_id: Some(id), .. }) = &event.body {
                remember(&mut trace.recovered, hash(id), TOOL_REQUESTS);
            }
        }
        let key = self.put(context, now);
        if !trace.contexts.contains(&key) {
            if trace.contexts.len() == CONTEXTS_IN_TRACE {
                let is_over = |key: &Key| self.contexts.get(*key).is_none_or(|context| context.step.finished);
                trace.contexts.remove(trace.contexts.iter().position(is_over).unwrap_or(1));
            }
            trace.contexts.push(key);
        }
        events
    }

    /// The context that something other than ids ties a call to. The strongest evidence is tried first.
    fn tied(&self, trace: &Trace, span: &Span, call: &Call) -> Option<Key> {
        if span.ids.agent_id.is_some() {
            return None;
        }
        let near = || self.in_trace(trace).filter(|(_, context)| context.admits(span, call));
        let by_prompt = |(key, context): (Key, &Context)| {
            Some((
                Reverse(context.continued_by(span, call)?),
                context.has_sibling(span, call),
                context.step.end,
                key,
            ))
        };
        let elsewhere = || {
            // Older prompts are left out, since many conversations may open alike.
            let links = call.prompt.earlier.first().into_iter().chain(&call.prompt.tool_ids).copied();
            self.linked(span, links)
                .filter(|(_, context)| context.admits(span, call))
                .filter_map(by_prompt)
                .max()
        };
        let by_parent = || {
            let has_ids = span.ids.session.is_some() || span.ids.key.is_some();
            let siblings = near().filter(|(_, context)| context.has_sibling(span, call));
            let siblings = siblings.filter(|(_, context)| has_ids || !context.is_unlike(span, call));
            siblings.max_by_key(|(_, context)| context.step.end).map(|(key, _)| key)
        };
        let by_step = || {
            let signs =
                near().filter_map(|(key, it)| Some((it.signs_of_next_step(span, call)?, it.step.end, key)));
            signs.max().map(|(.., key)| key)
        };
        let continued = near().filter_map(by_prompt).max().or_else(elsewhere);
        continued.map(|(.., key)| key).or_else(by_parent).or_else(by_step)
    }

    /// The context that a call's ids name, or a new one.
    fn named(&self, trace: &Trace, span: &Span, call: &Call) -> Context {
        let spawners = self.in_trace(trace).filter(|(_, context)| context.may_have_spawned(span, call));
        let parent = spawners.map(|(_, context)| context).max_by_key(|context| context.step.end);
        let mut new = new_context(span, &call.ancestry, &call.event.0, parent);
        match self.contexts.get(key_of(&new)) {
            Some(known) if !known.excludes(span, call) => return known.clone(),
            Some(_) => new.agent_id = self.unused_id(&new, span, call),
            None => {}
        }
        Context { parent_agent_id: parent.map(|parent| parent.agent_id.clone()), ..new }
    }

    /// For a context whose usual id another has.
    fn unused_id(&self, usual: &Context, span: &Span, call: &Call) -> String {
        // Live, a parent's name has seldom come yet. Without a conversation's id, that alone would make the
        // id differ from a replay's.
        let inherited = call.ancestry.ids.key.as_ref().filter(|_| usual.conversation.is_some());
        let name = span.ids.name.as_ref().or(inherited).filter(|_| span.ids.key.is_none());
        let base = &usual.agent_id;
        let named = name.map(|name| format!("{base}/{name}"));
        let numbered = format!("{}/{:08x}", named.as_ref().unwrap_or(base), span.id as u32);
        let is_free = |id: &String| {
            let context = Context { agent_id: id.clone(), ..usual.clone() };
            id.len() <= limits::ID_BYTES && self.contexts.get(key_of(&context)).is_none()
        };
        named.into_iter().chain([numbered]).find(is_free).unwrap_or_else(|| format!("{:016x}", span.id))
    }

    fn link_tool(&mut self, trace: &mut Trace, span: &Span, tool: &Tool, now: Timestamp) -> Option<Event> {
        let Body::ToolCall(result) = &tool.event.0.body else { return None };
        let name = hash(&result.tool);
        let is_copy = trace.last_tool.replace((span.parent, name)) == Some((span.id, name));
        let id = result.call_id.as_deref().map(hash);
        let recovered = trace.recovered.iter().position(|known| Some(*known) == id);
        if recovered.and_then(|at| trace.recovered.remove(at)).is_some() || is_copy {
            return None;
        }
        let by_id = self.linked(span, id);
        // A context that began inside the tool is a sub-agent's.
        let is_inside =
            |it: &Context| it.step.open == span.id || (it.began > tool.start && it.began < span.end);
        let callers =
            self.in_trace(trace).chain(by_id).filter(|(_, it)| it.admits_tool(span) && !is_inside(it));
        let caller = callers.max_by_key(|(_, context)| {
            let step = &context.step;
            let request = step.request_for(result).map(|at| &step.requests[at]);
            (
                step.trace == span.trace && (span.parent == step.parent || span.parent == step.open),
                request.is_some_and(|request| result.call_id.as_ref() == Some(&request.id)),
                step.trace == span.trace,
                tool.ancestry.agent.is_some() && tool.ancestry.agent == step.agent,
                span.ids.key == context.key,
                request.is_some(),
                !step.finished,
                (step.start <= tool.start, step.end),
            )
        });
        let mut context = caller.map(|(_, context)| context.clone()).unwrap_or_else(|| {
            let new = new_context(span, &tool.ancestry, &tool.event.0, None);
            self.contexts.get(key_of(&new)).cloned().unwrap_or(new)
        });
        let event = context.take_tool(span, tool);
        self.put(context, now);
        Some(event)
    }

    /// Tells the contexts whose latest call is directly under `span` that it has ended.
    fn leave(&mut self, contexts: &[Key], span: &Span, now: Timestamp) {
        for key in contexts {
            if let Some(mut context) = self.contexts.get(*key).filter(|it| it.step.open == span.id).cloned() {
                context.leave(span);
                self.put(context, now);
            }
        }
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

/// A context with the ids that the manual gives a span like this. `draft` has the trace's id if there is no other.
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
        ..Context::default()
    }
}

fn key_of(context: &Context) -> Key {
    hash(&format!("{}\0{}", context.agent_id, context.session_id)) ^ context.group
}

fn links_of(context: Option<&Context>, key: Key) -> impl Iterator<Item = (u64, Key)> {
    context.into_iter().flat_map(move |it| it.step.links.iter().map(move |link| (link ^ it.group, key)))
}
