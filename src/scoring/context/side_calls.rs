//! Calls that don't carry the conversation, such as for a title or a page's summary.

use serde::{Deserialize, Serialize};

use crate::domain::units::Tokens;
use crate::scoring::settings;

/// This many small calls in a row, each larger than the last, are the conversation after all...
const GROWING_CALLS: u8 = 3;
/// ...or this many, while they are too small to hold even a system prompt and a summary.
const GROWING_TINY_CALLS: u8 = 6;
/// ...or this many, if they could be the same conversation as another model counts it.
const SWITCHED_CALLS: u8 = 2;
/// A conversation seldom grows by more than this factor in one step.
const MOST_GROWTH: f64 = 2.0;

/// The run of growing side calls since the context's own last call.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct SideCalls {
    count: u8,
    latest: Tokens,
}

impl SideCalls {
    /// Takes a call that is smaller than the context. Returns whether it is on the side.
    pub(super) fn take(&mut self, size: Tokens, may_be_a_switch: bool, rules: &settings::Size) -> bool {
        let carries_on = size > self.latest && size <= self.latest.times(MOST_GROWTH);
        *self = Self { count: if carries_on { self.count + 1 } else { 1 }, latest: size };
        self.count
            < match size {
                _ if may_be_a_switch => SWITCHED_CALLS,
                _ if size < rules.least_fall_tokens => GROWING_TINY_CALLS,
                _ => GROWING_CALLS,
            }
    }
}
