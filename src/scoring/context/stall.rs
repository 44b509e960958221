//! Notices a server that cuts prompts in silence: content arrives, and the count stands still.

use serde::{Deserialize, Serialize};

use crate::domain::units::Tokens;
use crate::scoring::settings;

/// A count that moves by less than this share of itself stands still.
const STILL: f64 = 0.002;
/// One still call may be a retry of the call before.
const STILL_CALLS: u8 = 2;
/// In a small window, this share of it is as telling as the least fall is in a large one.
const TELLING_SHARE: f64 = 0.25;

/// The run of calls that didn't grow by what came before them.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Stall {
    calls: u8,
    lost: Tokens,
}

impl Stall {
    /// Takes a step in which `added` tokens arrived and none were removed.
    pub(super) fn step(&mut self, before: Tokens, size: Tokens, added: Tokens) {
        let moved = Tokens(size.0.abs_diff(before.0));
        if moved > size.times(STILL) || moved > added.times(0.1) {
            *self = Self::default();
        } else if added > Tokens::ZERO {
            *self = Self { calls: self.calls.saturating_add(1), lost: self.lost + added };
        }
    }

    pub(super) fn is_a_cut(self, size: Tokens, rules: &settings::Size) -> bool {
        self.calls >= STILL_CALLS && self.lost >= rules.least_fall_tokens.min(size.times(TELLING_SHARE))
    }
}
