//! Whose context a tool's result joins.

use serde::{Deserialize, Serialize};

use super::context::Context;
use super::{Linker, Trace, key_of, new_context};
use crate::domain::event::{Body, Event, ToolCall};
use crate::domain::units::{Timestamp, hash};
use crate::formats::codec::json;
use crate::formats::otlp::span::{Kind, Span, SpanId, Tool};
use crate::formats::otlp::values::Nanos;
use crate::scoring::engine::Selector;

/// With embeddings, more could take a trace's record past a broker's 1 MB.
const EARLY_TOOLS: usize = 8;

/// A tool that came before the call that asked for it, as one does that a streamed reply starts. It waits
/// for that call, without which there is nothing to advise on.
#[derive(Serialize, Deserialize)]
pub struct EarlyTool {
    parent: SpanId,
    end: Nanos,
    /// In JSON, the only form in which an event can be read back.
    span: String,
}

impl EarlyTool {
    pub fn is_selected_by(&self, selector: &Selector) -> bool {
        json::parse::<Span>(self.span.as_bytes()).is_ok_and(|span| span.is_selected_by(selector))
    }

    /// Whether `span` is its call, or shows that its call won't come.
    pub fn is_released_by(&self, span: &Span) -> bool {
        let is_call =
            matches!(&span.kind, Kind::Call(call) if span.parent == self.parent || call.start > self.end);
        is_call || span.id == self.parent
    }
}

impl Linker {
    pub(super) fn link_tool(
        &mut self,
        trace: &mut Trace,
        span: &Span,
        tool: &Tool,
        now: Timestamp,
    ) -> Option<Event> {
        let Body::ToolCall(result) = &tool.event.0.body else { return None };
        let (name, id) = (hash(&result.tool), result.call_id.as_deref().map(hash));
        trace.has_tool_text |= result.result_hash.is_some();
        let is_copy = trace.last_tool.replace((span.parent, name)) == Some((span.id, name));
        let was_recovered = trace.recovered.iter().any(|(known, by)| Some(*known) == id && span.end <= *by);
        if is_copy || was_recovered {
            return None;
        }
        let is_early = match self.caller(trace, span, tool, result) {
            Some(caller) => caller.step.cannot_have_asked_for(span, result),
            None => {
                span.ids.session.is_none()
                    && span.ids.agent_id.is_none()
                    && tool.ancestry.ids.session.is_none()
            }
        };
        if is_early && tool.has_call_id && span.parent != 0 && trace.early_tools.len() < EARLY_TOOLS {
            trace.early_tools.push(EarlyTool { parent: span.parent, end: span.end, span: json::print(span) });
            return None;
        }
        self.give_to_caller(trace, span, now)
    }

    /// The events of the early tools that waited for `span`.
    pub(super) fn release_tools(&mut self, trace: &mut Trace, span: &Span, now: Timestamp) -> Vec<Event> {
        let released = Vec::from_iter(trace.early_tools.extract_if(.., |tool| tool.is_released_by(span)));
        let spans = released.iter().flat_map(|tool| json::parse::<Span>(tool.span.as_bytes()));
        spans.filter_map(|span| self.give_to_caller(trace, &span, now)).collect()
    }

    fn give_to_caller(&mut self, trace: &Trace, span: &Span, now: Timestamp) -> Option<Event> {
        let Kind::Tool(tool) = &span.kind else { return None };
        let Body::ToolCall(result) = &tool.event.0.body else { return None };
        let mut context = self.caller(trace, span, tool, result).cloned().unwrap_or_else(|| {
            let new = new_context(span, &tool.ancestry, &tool.event.0, None);
            self.contexts.get(key_of(&new)).cloned().unwrap_or(new)
        });
        let event = context.take_tool(span, tool);
        self.put(context, now);
        event
    }

    fn caller(&self, trace: &Trace, span: &Span, tool: &Tool, result: &ToolCall) -> Option<&Context> {
        // A context that began inside the tool is a sub-agent's.
        let is_inside =
            |it: &Context| it.step.open == span.id || (it.began > tool.start && it.began < span.end);
        let in_trace = trace.contexts.iter().copied();
        let by_id = self.linked(span, result.call_id.as_deref().map(hash)).map(|(key, _)| key);
        let callers = in_trace.chain(by_id).filter_map(|key| self.contexts.get(key));
        // From the strongest evidence to the weakest. An id such as `call_0` may be every context's.
        callers.filter(|it| it.admits_tool(span) && !is_inside(it)).max_by_key(|context| {
            let step = &context.step;
            let request = step.request_for(result).map(|at| &step.requests[at]);
            (
                step.is_beside(span),
                request.is_some_and(|request| result.call_id.as_ref() == Some(&request.id)),
                step.trace == span.trace,
                tool.ancestry.agent.is_some() && tool.ancestry.agent == step.agent,
                span.ids.key == context.key,
                request.is_some(),
                !step.finished,
                (step.start <= tool.start, step.end),
            )
        })
    }
}
