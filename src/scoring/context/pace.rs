//! How quickly a traced agent makes calls, which says how far it gets before its spans are exported.

use serde::{Deserialize, Serialize};

use super::remember;
use crate::domain::units::Timestamp;

/// Enough that one pause, or one quick retry, changes nothing.
const GAPS: usize = 3;

/// The latest gaps between calls, in milliseconds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pace(Vec<u16>);

impl Pace {
    pub(super) fn record(&mut self, previous: Timestamp, at: Timestamp) {
        // Calls with one time have no real times, or ran side by side.
        if at > previous {
            remember(&mut self.0, (at.0 - previous.0).try_into().unwrap_or(u16::MAX), GAPS);
        }
    }

    /// How many calls may begin while a batch waits to be exported. None if each call has a batch to itself.
    pub fn calls_per_batch(&self, batch_seconds: f64) -> f64 {
        let mut gaps = smallvec::SmallVec::<[u16; GAPS]>::from_slice(&self.0);
        gaps.sort_unstable();
        let calls = gaps.get(gaps.len() / 2).map_or(0.0, |gap| batch_seconds * 1000.0 / f64::from(*gap));
        if calls > 1.0 { calls.ceil() } else { 0.0 }
    }
}
