//! Tool calls that come round again with the same arguments and the same results.

use serde::{Deserialize, Serialize};

use super::remember;
use crate::event::ToolCall;
use crate::units::hash;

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
        // Without both, two calls can't be shown to be the same.
        let (Some(arguments), Some(result)) = (call.arguments_hash, call.result_hash) else {
            *self = Self::default();
            return;
        };
        let fingerprint = (hash(&call.tool) ^ arguments.0.rotate_left(21) ^ result.0) as u32;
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
