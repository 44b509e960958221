//! Removing what the linker knows of sessions that are to be forgotten.

use super::Linker;
use crate::formats::otlp::Span;
use crate::formats::otlp::span::Kind;
use crate::scoring::engine::{Names, Selector};

impl Span {
    /// By the names that it has before it is linked.
    pub fn is_selected_by(&self, selector: &Selector) -> bool {
        let event = match &self.kind {
            Kind::Call(call) => &call.event.0,
            Kind::Tool(tool) => &tool.event.0,
            _ => return false,
        };
        selector.selects(event.into())
    }
}

impl Linker {
    pub fn forget(&mut self, selector: &Selector) {
        let contexts = self.contexts.keys_where(|context| {
            selector.selects(Names {
                agent_id: &context.agent_id,
                session_id: Some(&context.session_id),
                parent_agent_id: context.parent_agent_id.as_deref(),
                labels: None,
            })
        });
        for key in &contexts {
            self.unindex(*key);
            self.contexts.remove(*key);
        }
        // A trace that others are still in holds only hashes, but for its early tools.
        let traces = self.traces.keys_where(|trace| {
            let is_emptied = trace.contexts.iter().any(|key| contexts.contains(key))
                && self.in_trace(trace).next().is_none();
            is_emptied || trace.early_tools.iter().any(|tool| tool.is_selected_by(selector))
        });
        traces.into_iter().for_each(|key| _ = self.traces.remove(key));
    }
}
