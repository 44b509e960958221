//! A session's event time, which late events don't rewind.

use serde::{Deserialize, Serialize};

use crate::units::Timestamp;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Clock {
    pub now: Timestamp,
    /// Where the clock stood before a leap that no second event has borne out.
    leapt_from: Option<Timestamp>,
}

impl Clock {
    /// Returns the milliseconds moved, which are negative only when a leap is taken back.
    ///
    /// One timestamp far in the future would make every later event late, and freeze the agent's
    /// score. So a leap of over `leap_seconds` is undone if events carry on from before it.
    pub fn advance(&mut self, at: Timestamp, leap_seconds: u32) -> i64 {
        let before = self.now;
        if at > before.plus_seconds(leap_seconds) {
            self.leapt_from = Some(before);
            self.now = at;
        } else if at >= before.minus_seconds(leap_seconds) {
            self.leapt_from = None;
            self.now = before.max(at);
        } else if self.leapt_from.is_some_and(|from| at >= from) {
            self.leapt_from = None;
            self.now = at;
        }
        let started = before != Timestamp::default();
        if started { self.now.0 - before.0 } else { 0 }
    }
}
