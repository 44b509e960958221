//! How quickly a traced agent makes calls, which says how far it gets before its spans are exported.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::remember;
use crate::domain::units::Timestamp;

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

    /// How many calls may begin while a batch waits to be exported. None if each call has a batch to itself.
    pub fn calls_per_batch(&self, batch_seconds: f64) -> f64 {
        if self.0.is_empty() {
            return 0.0;
        }
        let mut gaps = self.0.clone();
        gaps.sort_unstable();
        let calls = batch_seconds * 1000.0 / f64::from(gaps[gaps.len() / 2]);
        if calls > 1.0 { calls.ceil() } else { 0.0 }
    }
}
