//! One context window, and the evidence that a span is or isn't its own.

use serde::{Deserialize, Serialize};

use super::step::{Step, is_handoff};
use crate::domain::event::{Body, Event};
use crate::domain::limits;
use crate::domain::units::{Timestamp, hash};
use crate::formats::otlp::span::{Call, Kind, Span, Tool, ToolRequest};
use crate::formats::otlp::tree::agree;
use crate::formats::otlp::values::{NANOS_PER_MS, Nanos};

/// Holds a conversation's id that only an ancestor gives, since that may come too late to be the session's.
const CONVERSATION_LABEL: &str = "conversation_id";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Context {
    pub group: u64,
    pub agent_id: String,
    pub session_id: String,
    pub parent_agent_id: Option<String>,
    /// What its spans have said of it.
    pub conversation: Option<String>,
    pub key: Option<String>,
    pub name: Option<String>,
    /// Whether its first span named the conversation itself.
    pub names_conversation: bool,
    /// When its first call began.
    pub began: Nanos,
    pub step: Step,
}

impl Context {
    /// Whether the ids on a call's span allow it to be this context's.
    pub fn admits(&self, span: &Span, call: &Call) -> bool {
        let session_fits = match &span.ids.session {
            Some(own) => *own == self.session_id,
            None => agree(call.ancestry.ids.session.as_ref(), self.conversation.as_ref()),
        };
        session_fits
            && span.ids.key == self.key
            && span.ids.agent_id.as_ref().is_none_or(|id| *id == self.agent_id)
    }

    /// Whether the ids on a tool's span allow it. Few instrumentations say as much there as on a call's.
    pub fn admits_tool(&self, span: &Span) -> bool {
        let ours = [&self.key, &self.name];
        let is_ours = |said: &Option<String>| said.is_some() && ours.contains(&said);
        span.ids.agent_id.as_ref().is_none_or(|id| *id == self.agent_id)
            && agree(span.ids.session.as_ref(), self.conversation.as_ref())
            && (span.ids.key.is_none()
                || self.key.is_none()
                || is_ours(&span.ids.key)
                || is_ours(&span.ids.name))
    }

    /// Whether a span is around the latest call, or is another instrumentation's record of it.
    pub fn is_copied_by(&self, span: &Span, call: &Call) -> bool {
        let (step, ours, theirs) = (&self.step, self.step.signature, call.signature);
        let same_counts =
            (ours.input_tokens, ours.output_tokens) == (theirs.input_tokens, theirs.output_tokens);
        // A copy with ids that the first lacked is how its agent comes to be known by them.
        let adds_ids = span.ids.session.as_ref().is_some_and(|own| *own != self.session_id)
            || (span.ids.key.is_some() && span.ids.key != self.key);
        if span.id == step.open && !step.finished {
            // One that succeeded around one that failed was retried.
            return if same_counts { !adds_ids } else { ours.input_tokens > 0 };
        }
        same_counts
            && !adds_ids
            && ours.instrumentation != theirs.instrumentation
            && agree(ours.response_id, theirs.response_id)
            && (step.overlaps(span, call) || span.parent == step.id || span.id == step.parent)
    }

    /// How many replies back a call's prompt continues the latest one. A late call may be what it continued.
    pub fn continued_by(&self, span: &Span, call: &Call) -> Option<usize> {
        let (step, prompt) = (&self.step, &call.prompt);
        let back = |hashes: &[u64]| hashes.iter().position(|hashed| step.links.contains(hashed));
        let precedes = || step.prompt.earlier.iter().position(|earlier| Some(*earlier) == prompt.whole);
        match call.start < step.start {
            _ if step.overlaps(span, call) => None,
            true => precedes(),
            false => back(&prompt.earlier).or(back(&prompt.tool_ids)),
        }
    }

    /// Whether a call has the same parent, or the same agent's span around it.
    pub fn has_sibling(&self, span: &Span, call: &Call) -> bool {
        let step = &self.step;
        let same_run = call
            .ancestry
            .agent
            .is_some_and(|run| step.agent == Some(run) || (step.open == run && !step.finished));
        step.trace == span.trace && (span.parent == step.parent || same_run)
    }

    /// Whether a sibling's prompt shows it to be another conversation, as in a batch job or a summarizer.
    pub fn is_unlike(&self, span: &Span, call: &Call) -> bool {
        let step = &self.step;
        let other_system = !agree(step.prompt.system, call.prompt.system);
        let starts_anew = call.prompt.is_opening() && !step.wants_tools && !step.answered;
        step.prompt.whole.and(call.prompt.whole).is_some()
            && (step.overlaps(span, call)
                || (other_system && !step.requests.is_empty())
                || (step.is_larger_than(call) && (other_system || starts_anew)))
    }

    /// How many signs there are that a call is the next step, where each step has a span of its own and
    /// the prompt doesn't say. None for fewer than two.
    pub fn signs_of_next_step(&self, span: &Span, call: &Call) -> Option<usize> {
        let step = &self.step;
        let grew = call.prompt.whole.is_none() && !step.is_larger_than(call);
        let signs = [step.answered && step.requests.is_empty(), step.parent_ended, grew];
        let same_agent =
            !step.finished && agree(step.agent, call.ancestry.agent) && !self.is_other_agent(span, call);
        let could_be = step.trace == span.trace
            && step.precedes(span, call)
            && !step.encloses(&call.ancestry)
            && (same_agent || (step.handed_off && call.prompt.whole.is_none()));
        Some(signs.into_iter().filter(|sign| *sign).count()).filter(|count| could_be && *count >= 2)
    }

    /// Whether a call that nothing else ties to this context is another's, though it has the same ids.
    pub fn excludes(&self, span: &Span, call: &Call) -> bool {
        let step = &self.step;
        if span.ids.agent_id.is_some() || step.end == 0 {
            return false;
        }
        if span.ids.key.is_some() {
            // Another run of a sub-agent has a window of its own.
            return call.prompt.is_opening() && (self.parent_agent_id.is_some() || step.overlaps(span, call));
        }
        let inherited = &call.ancestry.ids;
        if span.ids.session.is_none() && inherited.session.is_none() && inherited.agent_id.is_none() {
            return true;
        }
        let (smaller, waiting) = (step.is_larger_than(call), step.is_waiting() && step.precedes(span, call));
        let same_agent = step.prompt.system.is_some_and(|system| call.prompt.system == Some(system));
        let looks_nested =
            (call.prompt.is_opening() && !step.requests.is_empty()) || (smaller && !step.parent_ended);
        step.trace == span.trace
            && (step.encloses(&call.ancestry)
                || step.overlaps(span, call)
                || (!step.finished && !agree(step.agent, call.ancestry.agent))
                || (self.is_other_agent(span, call) && (smaller || waiting || span.ids.session.is_none()))
                || (waiting && looks_nested && !same_agent))
    }

    /// Whether a new context may be running in one of this one's tools.
    pub fn may_have_spawned(&self, span: &Span, call: &Call) -> bool {
        let step = &self.step;
        let elsewhere = span.parent != step.parent && span.parent != 0;
        let in_tool = match call.ancestry.tool_start {
            Some(start) => step.encloses(&call.ancestry) && step.start <= start,
            None if step.is_waiting() => elsewhere || step.made_requests,
            // Where a call's span stays open around its tools, it comes after the sub-agent's.
            None => step.answered && !step.parent_ended && elsewhere,
        };
        in_tool && !step.finished && step.precedes(span, call)
    }

    fn is_other_agent(&self, span: &Span, call: &Call) -> bool {
        let name = span.ids.name.as_ref().or(call.ancestry.ids.name.as_ref());
        !agree(self.step.prompt.system, call.prompt.system) || !agree(self.name.as_ref(), name)
    }

    /// Takes a call. Returns its event, after those of the results that only its prompt shows.
    pub fn take_call(&mut self, span: &Span, call: Call) -> Vec<Event> {
        let ids = span.ids.clone().or(call.ancestry.ids.clone());
        self.conversation = self.conversation.take().or(ids.session);
        self.name = ids.name.or(self.name.take());
        let mut events = Vec::new();
        if call.start >= self.step.start {
            events = self.recover_results(&call);
            self.step = self.step.next(span, &call);
        }
        self.began = if self.began == 0 { call.start } else { self.began.min(call.start) };
        if call.reported_as.is_some() {
            return Vec::new();
        }
        events.push(call.event.0);
        events.into_iter().map(|event| self.sign(event)).collect()
    }

    fn recover_results(&self, call: &Call) -> Vec<Event> {
        let (step, of_call) = (&self.step, &call.event.0);
        let recovered = call.results.iter().filter_map(|draft| {
            let Body::ToolCall(mut result) = draft.0.body.clone() else { return None };
            let is_among = |all: &[ToolRequest]| all.iter().any(|it| Some(&it.id) == result.call_id.as_ref());
            if is_among(&step.without_text) && result.result_hash.is_some() {
                // It completes its span's event, whose arguments may have been spelled otherwise.
                result.arguments_hash = None;
            } else if step.answered || !is_among(&step.requests) {
                return None;
            }
            let event_id = format!("{:016x}", hash(&format!("{:?}", (&of_call.event_id, &result.call_id))));
            Some(Event { body: Body::ToolCall(result), event_id: Some(event_id), ..of_call.clone() })
        });
        recovered.collect()
    }

    /// Takes a tool's result, and names it by the id that the model gave its call.
    pub fn take_tool(&mut self, span: &Span, tool: &Tool) -> Option<Event> {
        let mut event = tool.event.0.clone();
        if let Body::ToolCall(result) = &mut event.body
            && span.end >= self.step.start
        {
            let step = &mut self.step;
            step.answered = true;
            step.handed_off |= is_handoff(result);
            if let Some(request) = step.request_for(result).map(|at| step.requests.remove(at)) {
                if !tool.has_call_id {
                    result.call_id = Some(request.id.clone());
                }
                let is_named_alike =
                    result.call_id.as_ref() == Some(&request.id) && hash(&result.tool) == request.tool;
                if is_named_alike && result.result_hash.is_none() {
                    step.without_text.push(request);
                }
            }
        }
        self.step.reported_as.is_none().then(|| self.sign(event))
    }

    /// Notes that the nearest open ancestor of the latest call has ended. If it brings a name, an event
    /// passes that on, since no other may follow.
    pub fn leave(&mut self, span: &Span) -> Option<Event> {
        let names = |context: &Self| [context.conversation.is_some(), context.name.is_some()];
        let known = names(self);
        let step = &mut self.step;
        step.open = span.parent;
        match span.kind {
            Kind::Call(_) if !step.finished => step.parent = span.parent,
            Kind::Agent if !step.finished => {
                (step.agent, step.finished) = (Some(span.id), true);
                self.name = self.name.take().or(span.ids.name.clone());
            }
            Kind::Tool(_) => step.finished = true,
            _ => step.parent_ended = true,
        }
        self.conversation = self.conversation.take().or(span.ids.session.clone());
        (names(self) != known && self.step.reported_as.is_none()).then(|| self.sign(self.no_change(span)))
    }

    /// An event that changes nothing in the context, and doesn't move its clock.
    fn no_change(&self, cause: &Span) -> Event {
        Event {
            event_id: Some(format!("{:016x}", cause.id)),
            timestamp: Some(Timestamp((self.step.start / NANOS_PER_MS) as i64)).filter(|at| at.0 > 0),
            ..Event::new("", Body::ChunksRemoved { chunk_ids: Vec::new(), tokens_after: None })
        }
    }

    /// The id by which reports know this agent.
    pub fn reported_id(&self) -> &str {
        self.step.reported_as.as_ref().unwrap_or(&self.agent_id)
    }

    fn sign(&self, event: Event) -> Event {
        let mut labels = event.labels;
        if let Some(inherited) = self.conversation.as_ref().filter(|_| !self.names_conversation)
            && labels.len() < limits::LABELS
        {
            labels.insert(CONVERSATION_LABEL, inherited);
        }
        Event {
            agent_id: self.agent_id.clone(),
            session_id: Some(self.session_id.clone()),
            parent_agent_id: self.parent_agent_id.clone(),
            agent_name: self.name.clone().or(event.agent_name),
            labels,
            ..event
        }
    }
}
