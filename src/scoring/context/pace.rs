//! How quickly a traced agent makes calls, which says how far it gets before its spans are exported.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::makeup::Listed;
use super::{Context, remember};
use crate::domain::units::{Timestamp, Tokens};

/// Enough that one pause, or one quick retry, changes nothing.
const GAPS: usize = 3;

/// The latest gaps between calls, in milliseconds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pace(SmallVec<[u16; GAPS]>);

impl Pace {
    pub(super) fn record(&mut self, previous: Timestamp, at: Timestamp) {
        // Calls with one time have no real times, or ran side by side.
        if at > previous {
            remember(&mut self.0, (at.0 - previous.0).try_into().unwrap_or(u16::MAX));
        }
    }

    fn median_ms(&self) -> Option<u16> {
        let mut gaps = self.0.clone();
        gaps.sort_unstable();
        gaps.get(gaps.len() / 2).copied()
    }
}

impl Context {
    /// How many calls beyond the projected one may begin while a batch waits to be exported.
    pub fn unseen_calls(&self, batch_seconds: f64) -> f64 {
        let Some(gap) = self.activity.size.pace.median_ms() else { return 0.0 };
        let in_a_batch = batch_seconds * 1000.0 / f64::from(gap);
        // Where results have no sizes, the projection is a step behind: only the next call's span shows
        // what they added, and by its export the call after it has begun.
        let is_behind = Listed::of(&self.chunks).input == Tokens::ZERO;
        f64::from(is_behind) + if in_a_batch > 1.0 { in_a_batch.ceil() } else { 0.0 }
    }
}
