//! What it has cost to keep a token in the context since the last compaction.

use serde::{Deserialize, Serialize};

use crate::domain::cost::Usd;
use crate::domain::units::Tokens;

/// One token costs too little to count in whole units of `Usd`.
const PER_TOKENS: f64 = 1000.0;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Carrying {
    pub first_prompt: Tokens,
    /// The calls after the first, or since the model changed, and what they charged for `PER_TOKENS` old tokens.
    pub calls: u32,
    usd: Usd,
}

impl Carrying {
    pub(super) fn starting_at(first_prompt: Tokens) -> Self {
        Self { first_prompt, calls: 0, usd: Usd::ZERO }
    }

    pub(super) fn call(&mut self, dollars_per_token: f64) {
        self.calls += 1;
        self.usd += Usd::of(dollars_per_token * PER_TOKENS);
    }

    /// What `tokens` would have cost in all those calls, with the cache hits and misses that they had.
    pub fn dollars(self, tokens: Tokens) -> f64 {
        self.usd.dollars() * tokens.get() / PER_TOKENS
    }
}
