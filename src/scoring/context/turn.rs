//! Whether the agent is in the middle of a turn, or has answered.

use serde::{Deserialize, Serialize};

use crate::domain::event::FinishReason;

/// Each is None where the events don't say.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Turn {
    pub mid_task: Option<bool>,
    /// What it was just before the latest call, for a compaction that only that call showed.
    pub(super) mid_task_before_call: Option<bool>,
}

impl Turn {
    pub(super) fn call(&mut self, finish: Option<FinishReason>) {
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
