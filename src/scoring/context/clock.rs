//! A session's event time. Late events don't turn it back, unless they show that it was wrong.

use serde::{Deserialize, Serialize};

use crate::domain::limits::{CLOCK_SKEW_SECONDS, LONGEST_PAUSE_SECONDS};
use crate::domain::units::Timestamp;

/// It takes this many events in a row to show the clock wrong by their times alone.
const WITNESSES: u8 = 3;
/// A leap is believed once this many events have carried on from it.
const SUPPORT: u8 = 4;
/// Late calls in a row, each larger than the context, that show themselves to be the latest.
const LARGER_CALLS: u8 = 2;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Clock {
    pub now: Timestamp,
    leap: Option<Leap>,
    #[serde(default)]
    late: Option<LateRun>,
}

/// A jump forward that may be a pause or a wrong clock. A session's first event is one too.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Leap {
    from: Timestamp,
    /// Longer than any pause, so nothing bears it out, and one witness undoes it.
    absurd: bool,
    /// Events in a row that carry on from before it.
    witnesses: u8,
    /// Events that carry on from after it.
    #[serde(default)]
    support: u8,
}

/// The late events since the last that was on time. They are a backlog, or the clock was set back.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct LateRun {
    /// None once a call has been smaller than the context, as those of a backlog are.
    larger_calls: Option<u8>,
    /// Since this arrival, `steady_events` have each come about `delay_ms` after their stamps.
    steady_since: Timestamp,
    steady_events: u8,
    delay_ms: i64,
}

impl Clock {
    /// Returns the milliseconds moved.
    pub fn advance(&mut self, at: Timestamp) -> u64 {
        let (before, started) = (self.now, self.now != Timestamp::default());
        if at > before.plus_seconds(CLOCK_SKEW_SECONDS) {
            let absurd = started && at > before.plus_seconds(LONGEST_PAUSE_SECONDS);
            self.leap = Some(Leap { from: before, absurd, witnesses: 0, support: 0 });
        } else if at >= before.minus_seconds(CLOCK_SKEW_SECONDS) {
            let supported =
                |leap: Leap| Leap { witnesses: 0, support: SUPPORT.min(leap.support + 1), ..leap };
            self.leap = self.leap.map(supported).filter(|leap| leap.absurd || leap.support < SUPPORT);
        }
        if at >= before {
            (self.now, self.late) = (at, None);
        }
        if started { self.now.0.abs_diff(before.0) } else { 0 }
    }

    pub fn is_far_behind(&self, at: Timestamp) -> bool {
        at < self.now.minus_seconds(CLOCK_SKEW_SECONDS)
    }

    /// Weighs a late event, and goes back to it if the clock is what was wrong. Returns whether it did.
    ///
    /// Contexts grow, so for a model call, `is_larger` than the context is a sign that it is the latest.
    pub fn reconsider(&mut self, at: Timestamp, arrival: Timestamp, is_larger: Option<bool>) -> bool {
        let is_far = self.is_far_behind(at);
        let leap = self.leap.as_mut().filter(|leap| is_far && at >= leap.from);
        let undoes_leap = leap.is_some_and(|leap| {
            leap.witnesses += 1;
            leap.absurd || is_larger == Some(true) || leap.witnesses >= WITNESSES + leap.support
        });
        let run = self.late.get_or_insert(LateRun::new(at, arrival));
        run.count(at, arrival, is_larger);
        let was_wrong = undoes_leap || run.has_grown() || (is_far && run.is_live(arrival));
        if was_wrong {
            *self = Self { now: at, leap: None, late: None };
        }
        was_wrong
    }
}

impl LateRun {
    fn new(at: Timestamp, arrival: Timestamp) -> Self {
        Self { larger_calls: Some(0), steady_since: arrival, steady_events: 0, delay_ms: arrival.0 - at.0 }
    }

    fn count(&mut self, at: Timestamp, arrival: Timestamp, is_larger: Option<bool>) {
        let restarted = Self { larger_calls: self.larger_calls, ..Self::new(at, arrival) };
        if restarted.delay_ms.abs_diff(self.delay_ms) > u64::from(CLOCK_SKEW_SECONDS) * 1000 / 4 {
            *self = restarted;
        }
        self.steady_events = self.steady_events.saturating_add(1);
        if let Some(is_larger) = is_larger {
            self.larger_calls = self.larger_calls.filter(|_| is_larger).map(|calls| calls + 1);
        }
    }

    fn has_grown(&self) -> bool {
        self.larger_calls >= Some(LARGER_CALLS)
    }

    /// A backlog comes faster than it happened. Events that keep pace with their stamps are happening now.
    fn is_live(&self, arrival: Timestamp) -> bool {
        self.steady_events >= WITNESSES && arrival >= self.steady_since.plus_seconds(CLOCK_SKEW_SECONDS)
    }
}
