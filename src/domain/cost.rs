//! Money, and what a report says of it.

use std::collections::BTreeMap;
use std::ops::{Add, AddAssign, Sub};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::string_enum;
use crate::domain::units::{Tokens, nearest};

/// Billionths of a dollar. Totals of whole numbers are exact, and arithmetic saturates.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Usd(i64);

impl Usd {
    pub const ZERO: Self = Self(0);

    pub fn of(dollars: f64) -> Self {
        Self(nearest(dollars * 1e9))
    }

    pub fn dollars(self) -> f64 {
        self.0 as f64 / 1e9
    }
}

impl Add for Usd {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Usd {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Usd {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// The latest call. Null if its price is unknown, or there has been none.
    pub call_usd: Option<f64>,
    /// The session so far. Null if the price of any of its calls is unknown.
    pub session_usd: Option<f64>,
    /// The session's calls whose price is known, and the number of the others.
    pub priced_usd: f64,
    pub unpriced_calls: u32,
    /// The session's cache misses so far, and what hits would have saved where that is known.
    pub session_cache_misses: u32,
    pub session_cache_miss_usd: f64,
    /// The likely cause, on the report of a call that missed the cache.
    pub cache_miss: Option<CacheMiss>,
    /// What was billed since the previous report. The report's own call is the last.
    pub charges: Vec<Charge>,
    /// What each tool returned since the previous report.
    pub tokens_by_tool: BTreeMap<String, Tokens>,
}

/// A call, or a correction that a later copy of a call brought. Each is in exactly one report.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Charge {
    /// The call's own, which for a side call isn't the session's.
    pub model: Option<String>,
    /// Null if the price is unknown. A correction may be negative.
    pub usd: Option<f64>,
    /// 0 in a correction.
    pub calls: u32,
    /// Negative in a correction that brings a call's price.
    pub unpriced_calls: i32,
    /// The whole prompt, cached part included.
    pub input_tokens: Tokens,
    pub cache_read_tokens: Tokens,
    pub cache_write_tokens: Tokens,
    pub cache_write_1h_tokens: Tokens,
    pub output_tokens: Tokens,
    pub cache_miss: Option<CacheMiss>,
    /// The part of `usd` that a hit would have saved. Null for a miss on a model whose rates are unknown.
    pub cache_miss_usd: Option<f64>,
    /// The part of `usd` that paid for each tool's output in the prompt.
    pub usd_by_tool: BTreeMap<String, f64>,
}

string_enum! {
    pub enum CacheMiss { Idle, ModelChanged, PrefixChanged }
}
