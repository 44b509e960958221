//! Tool calls that come round again with the same arguments and the same results, timings and random ids aside.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Context, remember};
use crate::domain::event::ToolCall;
use crate::domain::units::hash;

const LONGEST_CYCLE: usize = 5;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Repeats {
    /// Fingerprints of the latest calls, newest last.
    latest: SmallVec<[u32; LONGEST_CYCLE]>,
    /// For each cycle length, how many calls in a row have matched the call one cycle earlier.
    runs: [u32; LONGEST_CYCLE],
    last_failed: bool,
    /// A bit for each of the latest calls that waited for something, the newest lowest.
    #[serde(default)]
    waits: u8,
    /// The generation's active time at the last call that repeated none.
    #[serde(default)]
    began_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cycle {
    pub length: u32,
    pub repeats: u32,
    /// A single successful call, which may be waiting for something.
    pub may_be_a_poll: bool,
    /// One of its calls is known to wait for something that is still running.
    pub is_a_wait: bool,
    pub active_seconds: u64,
}

impl Context {
    /// The cycle that has come round most often, or None if no calls can be compared.
    pub fn cycle(&self) -> Option<Cycle> {
        self.activity.repeats.cycle(self.activity.generation.active_ms)
    }
}

impl Repeats {
    pub(super) fn record(&mut self, call: &ToolCall, active_ms: u64) {
        // Two successes are the same only if both parts are. For a failure, either will do.
        let parts = [call.arguments_hash, call.result_hash.map(|exact| call.outcome_hash.unwrap_or(exact))];
        if parts.iter().flatten().count() < if call.error { 1 } else { 2 } {
            *self = Self::default();
            return;
        }
        let [arguments, result] = parts.map(|part| part.map_or(0, |hash| hash.0));
        let fingerprint = (hash(&call.tool) ^ arguments.rotate_left(21) ^ result) as u32;
        for (back, run) in self.runs.iter_mut().enumerate() {
            let repeats = self.latest.iter().nth_back(back) == Some(&fingerprint);
            *run = if repeats { run.saturating_add(1) } else { 0 };
        }
        remember(&mut self.latest, fingerprint);
        self.last_failed = call.error;
        self.waits = self.waits << 1 | u8::from(call.waiting);
        if self.cycle(active_ms).is_none_or(|cycle| cycle.repeats == 1) {
            self.began_ms = active_ms;
        }
    }

    fn cycle(&self, active_ms: u64) -> Option<Cycle> {
        if self.latest.is_empty() {
            return None;
        }
        let cycles = (1..).zip(self.runs).map(|(length, run)| Cycle {
            length,
            repeats: run / length + 1,
            may_be_a_poll: length == 1 && !self.last_failed,
            is_a_wait: self.waits.trailing_zeros() < length,
            active_seconds: active_ms.saturating_sub(self.began_ms) / 1000,
        });
        cycles.min_by_key(|cycle| std::cmp::Reverse(cycle.repeats))
    }
}
