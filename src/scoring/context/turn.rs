//! Whether the agent is in the middle of a turn, or has answered.

use serde::{Deserialize, Serialize};

use crate::domain::event::FinishReason;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Turn {
    /// None where the events don't say.
    pub mid_task: Option<bool>,
    /// What it was just before the latest call, for a compaction that only that call showed.
    pub(super) mid_task_before_call: Option<bool>,
    /// Whether a call has ever followed an answer.
    has_had_turns: bool,
}

impl Turn {
    /// Whether the agent is at work, and has shown that its turns end. An autonomous agent's never do.
    pub fn will_end(self) -> bool {
        self.mid_task == Some(true) && self.has_had_turns
    }

    pub(super) fn call(&mut self, finish: Option<FinishReason>, is_first: bool) {
        self.has_had_turns |= !is_first && self.mid_task == Some(false);
        self.mid_task_before_call = self.mid_task.take();
        self.finish(finish);
    }

    /// Takes the reason that the latest call, or a copy of it, gives for its end.
    pub(super) fn finish(&mut self, finish: Option<FinishReason>) {
        self.mid_task = self.mid_task.or(match finish {
            Some(FinishReason::Stop) => Some(false),
            Some(FinishReason::ToolCalls) => Some(true),
            _ => None,
        });
    }
}
