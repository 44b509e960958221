//! A model's list prices, by the time of the call and the size of its prompt.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::event::Usage;
use crate::domain::units::{Timestamp, Tokens};

/// Dollars for a million tokens. Where a provider has no price for its cache, it is that of `input`.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub struct Rates {
    /// The part of a prompt that is neither read from the cache nor written to it.
    pub input: f64,
    pub output: f64,
    pub cache_read: f64,
    pub cache_write: f64,
    pub cache_write_1h: f64,
}

impl Rates {
    pub const PER_TOKENS: f64 = 1e6;

    pub fn dollars(self, usage: Usage) -> f64 {
        let parts = [
            (usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, self.input),
            (usage.cache_read_tokens, self.cache_read),
            (usage.cache_write_tokens - usage.cache_write_1h_tokens, self.cache_write),
            (usage.cache_write_1h_tokens, self.cache_write_1h),
            (usage.output_tokens, self.output),
        ];
        parts.iter().map(|(tokens, rate)| tokens.get() * rate).sum::<f64>() / Self::PER_TOKENS
    }
}

/// A user's own rates for a model, in dollars for a million tokens.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OwnRates {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    cache_write_1h: Option<f64>,
}

impl OwnRates {
    /// A cache rate that is left out keeps the proportion to `input` that it has in the `listed` prices.
    pub fn prices(self, listed: Option<&Prices>) -> Result<Prices, &'static str> {
        let listed = listed.map(|prices| prices.0[0].rates).filter(|rates| rates.input > 0.0);
        let rate = |own: Option<f64>, pick: fn(Rates) -> f64| {
            own.unwrap_or(self.input * listed.map_or(1.0, |rates| pick(rates) / rates.input))
        };
        let rates = Rates {
            input: self.input,
            output: self.output,
            cache_read: rate(self.cache_read, |rates| rates.cache_read),
            cache_write: rate(self.cache_write, |rates| rates.cache_write),
            cache_write_1h: rate(self.cache_write_1h, |rates| rates.cache_write_1h),
        };
        let prices = vec![Rule { from: None, daily: None, above: None, rates }].try_into();
        prices.or(Err("each of its prices must be from 0 to 1,000,000"))
    }
}

/// Never empty. The last rule that applies wins, and the first is the default.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<Rule>")]
pub struct Prices(Vec<Rule>);

#[derive(Debug, PartialEq, Deserialize)]
struct Rule {
    from: Option<Timestamp>,
    /// Its first minute of each day in UTC, and the minute after its last.
    daily: Option<(i64, i64)>,
    /// A longer prompt pays these rates for all of its tokens.
    above: Option<Tokens>,
    #[serde(flatten)]
    rates: Rates,
}

impl Prices {
    /// The rates for a call at `time`, whose whole prompt has `prompt` tokens.
    pub fn rates(&self, time: Timestamp, prompt: Tokens) -> Rates {
        self.0.iter().rfind(|rule| rule.applies(time, prompt)).unwrap_or(&self.0[0]).rates
    }
}

impl Rule {
    fn applies(&self, time: Timestamp, prompt: Tokens) -> bool {
        let minute = time.0.div_euclid(60_000).rem_euclid(24 * 60);
        let in_hours = |(start, end): (i64, i64)| {
            if start <= end { (start..end).contains(&minute) } else { !(end..start).contains(&minute) }
        };
        self.from.is_none_or(|from| time >= from)
            && self.daily.is_none_or(in_hours)
            && self.above.is_none_or(|above| prompt > above)
    }
}

impl TryFrom<Vec<Rule>> for Prices {
    type Error = &'static str;
    fn try_from(rules: Vec<Rule>) -> Result<Self, Self::Error> {
        let is_sound = |rule: &Rule| {
            let Rates { input, output, cache_read, cache_write, cache_write_1h } = rule.rates;
            [input, output, cache_read, cache_write, cache_write_1h]
                .iter()
                .all(|rate| (0.0..=1e6).contains(rate))
        };
        if rules.is_empty() || !rules.iter().all(is_sound) {
            return Err("expected one or more sets of prices, each from 0 to 1,000,000");
        }
        Ok(Self(rules))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_rates_follow_the_date_the_hour_and_the_prompt() {
        let mut rules = json!([
            {"input": 1},
            {"input": 2, "above": 200_000},
            {"input": 3, "from": "2026-03-13T00:00:00Z"},
            {"input": 4, "daily": [23 * 60, 60]},
        ]);
        for name in ["output", "cache_read", "cache_write", "cache_write_1h"] {
            (0..4).for_each(|rule| rules[rule][name] = json!(9));
        }
        let prices: Prices = serde_json::from_value(rules).unwrap();
        for (time, prompt, rate) in [
            ("2026-03-12T12:00:00Z", 200_000, 1.0),
            ("2026-03-12T12:00:00Z", 200_001, 2.0),
            ("2026-03-13T01:00:00Z", 200_001, 3.0),
            ("2026-03-13T00:59:00Z", 1, 4.0),
            ("2026-03-13T23:00:00Z", 1, 4.0),
        ] {
            assert_eq!(prices.rates(time.parse().unwrap(), Tokens(prompt)).input, rate, "{time}");
        }
    }
}
