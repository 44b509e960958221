//! What the provider's cache should hold of a context, and why a call didn't find it there.

use serde::{Deserialize, Serialize};

use crate::domain::cost::CacheMiss;
use crate::domain::event::Usage;
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::models::prices::Rates;
use crate::scoring::settings;

const HOUR_SECONDS: u32 = 3600;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PromptCache {
    /// What the latest call left there, and when.
    tokens: Tokens,
    at: Timestamp,
    /// What this model's calls have shown. Some providers cache only what they count as written. Others count
    /// only reads, and reads that grow with the conversation show that whole prompts are cached.
    reads_grow: bool,
    counts_writes: bool,
    /// Whether most of the latest write is kept for an hour.
    hourly: bool,
    /// Whether the session has gone to another model since the latest call.
    model_changed: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Miss {
    pub cause: CacheMiss,
    /// What would have been read.
    pub tokens: Tokens,
}

impl PromptCache {
    /// Takes a call that carries the conversation, which has `size` tokens.
    pub(super) fn call(
        &mut self,
        usage: Usage,
        size: Tokens,
        at: Timestamp,
        rules: &settings::Cost,
    ) -> Option<Miss> {
        let lost = self.tokens.min(size) - usage.cache_read_tokens;
        let lifetime = if self.hourly { HOUR_SECONDS } else { rules.cache_seconds };
        let cause = match self.model_changed {
            _ if at > self.at.plus_seconds(lifetime) => CacheMiss::Idle,
            true => CacheMiss::ModelChanged,
            false => CacheMiss::PrefixChanged,
        };
        if self.model_changed {
            *self = Self::default();
        }
        self.reads_grow |= self.tokens > Tokens::ZERO && usage.cache_read_tokens > self.tokens;
        if usage.cache_write_tokens > Tokens::ZERO {
            self.counts_writes = true;
            self.hourly = usage.cache_write_1h_tokens.times(2.0) > usage.cache_write_tokens;
        }
        let counted = (usage.cache_read_tokens + usage.cache_write_tokens).min(size);
        self.tokens = if self.reads_grow && !self.counts_writes { size } else { counted };
        self.at = at;
        (lost >= rules.least_miss_tokens).then_some(Miss { cause, tokens: lost })
    }

    pub fn holds(&self) -> Tokens {
        self.tokens
    }

    /// How much more it costs to send `tokens` for the first time than to send them again.
    pub fn dollars_to_fill(&self, tokens: Tokens, rates: Rates) -> f64 {
        let first_time = match (self.counts_writes, self.hourly) {
            (true, true) => rates.cache_write_1h,
            (true, false) => rates.cache_write,
            (false, _) => rates.input,
        };
        let again = if self.tokens > Tokens::ZERO { rates.cache_read } else { first_time };
        tokens.get() * (first_time - again).max(0.0) / Rates::PER_TOKENS
    }

    pub(super) fn change_model(&mut self) {
        self.model_changed = true;
    }

    /// A compacted context is a new prompt, so nothing is expected of the next call.
    pub(super) fn expect_nothing(&mut self) {
        self.tokens = Tokens::ZERO;
    }
}
