//! Totals of model calls and what they cost.

use std::ops::AddAssign;

use crate::domain::cost::{CacheMiss, Usd};
use crate::domain::event::LlmCall;
use crate::domain::report::Report;

#[derive(Debug, Clone, Copy, Default)]
pub struct Spend {
    pub usd: Usd,
    pub calls: u64,
    pub unpriced_calls: i64,
    pub overflows: u64,
    pub prompt_tokens: u64,
    pub cache_read_tokens: u64,
    pub misses: [u64; CacheMiss::ALL.len()],
    pub miss_usd: [Usd; CacheMiss::ALL.len()],
}

impl Spend {
    pub(super) fn count(&mut self, report: &Report) {
        self.overflows += u64::from(report.error.as_deref() == Some(LlmCall::OVERFLOW));
        for charge in &report.cost.charges {
            self.usd += Usd::of(charge.usd.unwrap_or_default());
            self.calls += u64::from(charge.calls);
            self.unpriced_calls += i64::from(charge.unpriced_calls);
            self.prompt_tokens += charge.input_tokens.0;
            self.cache_read_tokens += charge.cache_read_tokens.0;
            if let Some(cause) = charge.cache_miss {
                self.misses[cause as usize] += 1;
                self.miss_usd[cause as usize] += Usd::of(charge.cache_miss_usd.unwrap_or_default());
            }
        }
    }

    /// Takes all that a counter can. A correction that would lower one stays, to be set against later calls.
    pub(super) fn take_rises(&mut self) -> Self {
        let left = Self {
            usd: self.usd.min(Usd::ZERO),
            unpriced_calls: self.unpriced_calls.min(0),
            ..Self::default()
        };
        let all = std::mem::replace(self, left);
        Self { usd: all.usd - left.usd, unpriced_calls: all.unpriced_calls - left.unpriced_calls, ..all }
    }
}

impl AddAssign for Spend {
    fn add_assign(&mut self, more: Self) {
        self.usd += more.usd;
        self.calls += more.calls;
        self.unpriced_calls += more.unpriced_calls;
        self.overflows += more.overflows;
        self.prompt_tokens += more.prompt_tokens;
        self.cache_read_tokens += more.cache_read_tokens;
        for cause in 0..CacheMiss::ALL.len() {
            self.misses[cause] += more.misses[cause];
            self.miss_usd[cause] += more.miss_usd[cause];
        }
    }
}
