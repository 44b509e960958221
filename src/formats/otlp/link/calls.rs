//! Whose context a model call is.

use std::cmp::Reverse;

use super::context::Context;
use super::table::Key;
use super::{Linker, Trace, key_of, new_context, remember};
use crate::domain::event::{Body, Event, ToolCall};
use crate::domain::limits;
use crate::domain::units::{Timestamp, hash};
use crate::formats::otlp::span::{Call, Span, TOOL_REQUESTS};

/// Contexts of one trace that a span is compared with.
const CONTEXTS_IN_TRACE: usize = 256;

impl Linker {
    pub(super) fn link_call(
        &mut self,
        trace: &mut Trace,
        span: &Span,
        call: &Call,
        now: Timestamp,
    ) -> Vec<Event> {
        let like = self.linked(span, [call.signature.link()]);
        if self.in_trace(trace).chain(like).any(|(_, context)| context.is_copied_by(span, call)) {
            return Vec::new();
        }
        let tied = self.tied(trace, span, call).and_then(|key| self.contexts.get(key).cloned());
        let mut context = tied.unwrap_or_else(|| self.named(trace, span, call));
        let results = if trace.has_tool_text { Vec::new() } else { call.results.clone() };
        let events = context.take_call(span, Call { results, ..call.clone() });
        for event in &events {
            if let Body::ToolCall(ToolCall { call_id: Some(id), .. }) = &event.body {
                remember(&mut trace.recovered, (hash(id), call.start), TOOL_REQUESTS);
            }
        }
        let key = self.put(context, now);
        if !trace.contexts.contains(&key) {
            if trace.contexts.len() == CONTEXTS_IN_TRACE {
                let is_over = |key: &Key| self.contexts.get(*key).is_none_or(|context| context.step.finished);
                // The first is usually the main agent.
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
        let continued = near().filter_map(by_prompt).max().map(|(.., key)| key);
        // Other traces come last: a history that was cut back to its task continues any that has just begun it.
        continued.or_else(by_parent).or_else(by_step).or_else(|| elsewhere().map(|(.., key)| key))
    }

    /// The context that a call's ids name, or a new one.
    fn named(&self, trace: &Trace, span: &Span, call: &Call) -> Context {
        let spawners = self.in_trace(trace).filter(|(_, context)| context.may_have_spawned(span, call));
        let parent = spawners
            .map(|(_, it)| it)
            .max_by_key(|it| (!it.step.answered || it.step.is_waiting(), it.step.end));
        let mut new = new_context(span, &call.ancestry, &call.event.0, parent);
        match self.contexts.get(key_of(&new)) {
            Some(known) if !known.excludes(span, call) => return known.clone(),
            Some(_) => new.agent_id = self.unused_id(&new, span, call),
            None => {}
        }
        Context { parent_agent_id: parent.map(|parent| parent.reported_id().to_owned()), ..new }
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
}
