//! One step of an agent's loop: a model call, and the tools that answer it.

use serde::{Deserialize, Serialize};

use crate::domain::event::ToolCall;
use crate::domain::units::hash;
use crate::formats::otlp::span::{Ancestry, Call, Prompt, Signature, Span, SpanId, ToolRequest, is_random};
use crate::formats::otlp::values::Nanos;

/// A context's latest call, and what has happened since.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Step {
    pub trace: SpanId,
    pub id: SpanId,
    pub parent: SpanId,
    /// Its nearest ancestor that hasn't been seen to end.
    pub open: SpanId,
    pub agent: Option<SpanId>,
    pub tool_start: Option<Nanos>,
    pub start: Nanos,
    pub end: Nanos,
    pub signature: Signature,
    /// The size and the prompt of the latest call that didn't fail.
    pub tokens: u64,
    pub prompt: Prompt,
    /// The hashes that a span would have if it continued this call, or copied it.
    pub links: Vec<u64>,
    /// The reply's tool calls that have no result yet.
    pub requests: Vec<ToolRequest>,
    /// Those whose spans have come with no result.
    pub without_text: Vec<ToolRequest>,
    pub made_requests: bool,
    pub wants_tools: bool,
    /// A tool has returned or the call failed, so another call is due.
    pub answered: bool,
    /// That tool gave the conversation to another agent.
    pub handed_off: bool,
    pub parent_ended: bool,
    /// The run of its agent is over.
    pub finished: bool,
    /// The agent as which a client reports this step. Its spans then give no events.
    pub reported_as: Option<String>,
}

impl Signature {
    /// Copies that are in different traces are found by this.
    pub fn link(&self) -> u64 {
        hash(&format!("{}.{}.{}", self.resource, self.input_tokens, self.output_tokens))
    }
}

pub fn is_handoff(tool: &ToolCall) -> bool {
    tool.tool.starts_with("handoff") || tool.tool.starts_with("transfer_to_")
}

impl Step {
    pub fn next(&self, span: &Span, call: &Call) -> Self {
        let placed = Self {
            trace: span.trace,
            id: span.id,
            parent: span.parent,
            open: span.parent,
            agent: call.ancestry.agent,
            tool_start: call.ancestry.tool_start,
            start: call.start,
            end: span.end.max(1),
            signature: call.signature,
            reported_as: call.reported_as.clone(),
            ..Self::default()
        };
        // A retry continues the prompt before the one that failed.
        if call.signature.input_tokens == 0 {
            let Self { prompt, links, tokens, .. } = self.clone();
            return Self { prompt, links, tokens, answered: true, ..placed };
        }
        let asked =
            call.requests.iter().filter(|request| is_random(&request.id)).map(|request| hash(&request.id));
        let answered = call.prompt.tool_ids.first().copied().filter(|_| call.requests.is_empty());
        Self {
            tokens: call.signature.input_tokens,
            prompt: Prompt { tool_ids: Vec::new(), ..call.prompt.clone() },
            links: asked.chain(answered).chain(call.prompt.whole).chain([call.signature.link()]).collect(),
            requests: call.requests.clone(),
            made_requests: !call.requests.is_empty(),
            wants_tools: call.wants_tools || !call.requests.is_empty(),
            ..placed
        }
    }

    /// Which of the open requests a tool's span answers: by id, by name and arguments, by name, or as the
    /// only one, since a handoff's span isn't named for its tool.
    pub fn request_for(&self, tool: &ToolCall) -> Option<usize> {
        let (name, arguments) = (hash(&tool.tool), tool.arguments_hash.map(|hashed| hashed.0));
        let fit = |request: &ToolRequest| {
            (tool.call_id.as_ref() == Some(&request.id), request.tool == name, request.arguments == arguments)
        };
        let (at, best) = self.requests.iter().enumerate().rev().max_by_key(|(_, request)| fit(request))?;
        let (by_id, by_name, _) = fit(best);
        (by_id || by_name || (self.requests.len() == 1 && is_handoff(tool))).then_some(at)
    }

    /// Whether a tool has the same parent, or the nearest ancestor that is still open.
    pub fn is_beside(&self, tool: &Span) -> bool {
        self.trace == tool.trace && (tool.parent == self.parent || tool.parent == self.open)
    }

    /// Whether a tool must answer a later call than this, or another context's.
    pub fn cannot_have_asked_for(&self, span: &Span, tool: &ToolCall) -> bool {
        let is_elsewhere = self.wants_tools && !self.parent_ended && !self.is_beside(span);
        span.end >= self.start
            && if self.made_requests { self.request_for(tool).is_none() } else { is_elsewhere }
    }

    /// Whether it may be waiting for a tool.
    pub fn is_waiting(&self) -> bool {
        let unseen = !self.parent_ended || (self.wants_tools && !self.answered);
        !self.finished && if self.made_requests { !self.requests.is_empty() } else { unseen }
    }

    /// Whether a call is in a tool that this one isn't in.
    pub fn encloses(&self, ancestry: &Ancestry) -> bool {
        ancestry.tool_start.is_some_and(|start| start >= self.start && Some(start) != self.tool_start)
    }

    pub fn is_larger_than(&self, call: &Call) -> bool {
        (1..self.tokens).contains(&call.signature.input_tokens)
    }

    pub fn precedes(&self, span: &Span, call: &Call) -> bool {
        self.start <= call.start && !self.overlaps(span, call)
    }

    /// JavaScript times each span from its own reading of the clock, so a tenth of a call is allowed for.
    pub fn overlaps(&self, span: &Span, call: &Call) -> bool {
        let shorter = self.end.saturating_sub(self.start).min(span.end.saturating_sub(call.start));
        self.end.min(span.end).saturating_sub(self.start.max(call.start)) > shorter / 10
    }
}
