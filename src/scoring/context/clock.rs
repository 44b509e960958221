//! A session's event time, which late events don't rewind.

use serde::{Deserialize, Serialize};

use crate::domain::units::Timestamp;

/// Events in a row from before a leap that show the leap, not them, to be wrong.
const WITNESSES: u8 = 4;
/// No agent pauses for a year, so nothing bears out a longer leap, and one witness undoes it.
const ABSURD_SECONDS: u32 = 365 * 86_400;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Clock {
    pub now: Timestamp,
    leap: Option<Leap>,
}

/// A jump forward that no second event has borne out. A session's first event is one too.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Leap {
    from: Timestamp,
    absurd: bool,
    witnesses: u8,
}

impl Clock {
    /// Returns the milliseconds moved, which are negative only when a leap is taken back.
    ///
    /// One timestamp far in the future would make every later event late, and freeze the agent's
    /// score. So a leap of over `leap_seconds` is undone if events carry on from before it.
    pub fn advance(&mut self, at: Timestamp, leap_seconds: u32) -> i64 {
        let (before, started) = (self.now, self.now != Timestamp::default());
        if at > before.plus_seconds(leap_seconds) {
            let absurd = started && at > before.plus_seconds(ABSURD_SECONDS);
            self.leap = Some(Leap { from: before, absurd, witnesses: 0 });
            self.now = at;
        } else if at >= before.minus_seconds(leap_seconds) {
            (self.now, self.leap) = (before.max(at), self.leap.filter(|leap| leap.absurd));
        } else if let Some(leap) = self.leap.as_mut().filter(|leap| at >= leap.from) {
            leap.witnesses += 1;
            if leap.absurd || leap.witnesses == WITNESSES {
                (self.now, self.leap) = (at, None);
            }
        }
        if started { self.now.0 - before.0 } else { 0 }
    }
}
