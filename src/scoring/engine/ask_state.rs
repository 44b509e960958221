//! Which triggers a session owes to the next caller who asks for advice.

use serde::{Deserialize, Serialize};

use crate::domain::report::{Report, Signal};

/// The signals that have triggered, as one bit for each, so that each is in one answer.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct AskState {
    unanswered: u32,
    /// The latest request's fingerprint and triggers. Its caller may not have had the answer.
    answered: Option<(u64, u32)>,
}

impl AskState {
    pub fn note(&mut self, report: &Report) {
        report.triggers().for_each(|advice| self.unanswered |= bit(advice.signal));
    }

    pub fn answer(&mut self, fingerprint: u64) -> u32 {
        let resent = self.answered.filter(|(latest, _)| *latest == fingerprint);
        let signals = std::mem::take(&mut self.unanswered) | resent.map_or(0, |(_, signals)| signals);
        self.answered = Some((fingerprint, signals));
        signals
    }
}

/// These are stored, so `Signal` may only grow at its end.
pub fn bit(signal: Signal) -> u32 {
    1 << signal as u32
}

const _: () = assert!(Signal::ALL.len() <= u32::BITS as usize);
