//! Tool calls that share an id: two records of one call, or a server that numbers every reply's calls from 0.

use serde::{Deserialize, Serialize};

use super::{Activity, Context};
use crate::domain::event::ToolCall;
use crate::domain::units::Timestamp;

/// Which tool call a chunk is the result of.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CallMark {
    /// Among the session's tool calls, from 1.
    number: u32,
    /// How many model calls came before it.
    turn: u32,
    arguments: Option<u32>,
}

/// The name of a result that has no id of its own.
pub fn numbered(number: u32) -> String {
    format!("tool-{number}")
}

impl Context {
    /// Whether a call that is just like an earlier one, id and all, may still be a new one.
    pub fn may_reuse_id(&self, call: &ToolCall) -> bool {
        let ledger = &self.activity.ledger;
        let mark = call.call_id.as_deref().and_then(|id| self.chunks.find(id)?.call);
        ledger.reuses_tool_ids || mark.is_some_and(|mark| mark.turn + 1 >= ledger.llm_calls)
    }

    /// An id names its latest use. So if another call's result holds this call's id, that result is
    /// given its number for a name. Returns the mark for this call's result.
    pub(super) fn claim_id(&mut self, call: &ToolCall, tool: u8, at: Timestamp) -> CallMark {
        let Activity { ledger, size, .. } = &mut self.activity;
        let arguments = call.arguments_hash.map(|hash| hash.0 as u32);
        let new = CallMark { number: ledger.tool_calls + 1, turn: ledger.llm_calls, arguments };
        let holder = call.call_id.as_deref().and_then(|id| self.chunks.find(id));
        let Some((holder, old)) = holder.and_then(|chunk| Some((chunk, chunk.call?))) else { return new };
        let same_request =
            holder.tool == Some(tool) && old.arguments.zip(arguments).is_none_or(|(a, b)| a == b);
        let same_turn = old.turn == new.turn || (at < size.as_of && !ledger.reuses_tool_ids);
        if same_request && same_turn {
            return CallMark { arguments: arguments.or(old.arguments), ..old };
        }
        ledger.reuses_tool_ids = true;
        self.chunks.rename(&holder.id.clone(), numbered(old.number));
        new
    }
}
