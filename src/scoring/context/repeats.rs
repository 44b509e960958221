//! Tool calls that come round again with the same arguments and the same results, timings and random ids aside.

use serde::{Deserialize, Serialize};

use super::remember;
use crate::domain::event::ToolCall;
use crate::domain::units::hash;

const LONGEST_CYCLE: usize = 5;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Repeats {
    /// Fingerprints of the latest calls, newest last.
    latest: Vec<u32>,
    /// For each cycle length, how many calls in a row have matched the call one cycle earlier.
    runs: [u32; LONGEST_CYCLE],
    last_failed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cycle {
    pub length: u32,
    pub repeats: u32,
    /// A single successful call, which may be waiting for something.
    pub may_be_a_poll: bool,
}

impl Repeats {
    pub(super) fn record(&mut self, call: &ToolCall) {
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
        remember(&mut self.latest, fingerprint, LONGEST_CYCLE);
        self.last_failed = call.error;
    }

    /// The cycle that has come round most often, or None if no calls can be compared.
    pub fn cycle(&self) -> Option<Cycle> {
        let cycles = (1..).zip(self.runs).map(|(length, run)| Cycle {
            length,
            repeats: run / length + 1,
            may_be_a_poll: length == 1 && !self.last_failed,
        });
        let longest_running = cycles.min_by_key(|cycle| std::cmp::Reverse(cycle.repeats));
        longest_running.filter(|_| !self.latest.is_empty())
    }
}
