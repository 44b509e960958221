//! Sharing a call's price out: to a cache miss, and to the tools whose output its prompt carried.

use std::collections::BTreeMap;

use super::carrying::Carrying;
use super::{Activity, Context, Slot};
use crate::domain::cost::{Charge, Usd};
use crate::domain::event::{Kind, Usage};
use crate::domain::units::{Timestamp, Tokens, round};
use crate::scoring::models::prices::Rates;
use crate::scoring::settings::Scoring;

/// A call that carried the conversation, and where the one before it left off.
#[derive(Clone, Copy)]
pub(super) struct Prompt {
    pub usage: Usage,
    pub size: Tokens,
    pub at: Timestamp,
    pub previous_size: Tokens,
    pub first_new_slot: Slot,
}

/// What one token of a call's prompt comes to at its rates, in dollars.
#[derive(Clone, Copy)]
struct TokenPrices {
    /// For one that the cache didn't have.
    uncached: f64,
    cached: f64,
    /// On average, for one that the call before had sent too.
    carried: f64,
}

impl TokenPrices {
    fn of(prompt: Prompt, rates: Rates) -> Self {
        let usage = prompt.usage;
        let cached = rates.cache_read / Rates::PER_TOKENS;
        let whole = rates.dollars(Usage { output_tokens: Tokens::ZERO, ..usage });
        let unread = usage.input_tokens - usage.cache_read_tokens;
        let uncached = (whole - cached * usage.cache_read_tokens.get()) / unread.get().max(1.0);
        let new = (prompt.size - prompt.previous_size).min(unread);
        let old = usage.input_tokens - new;
        let carried = if old > Tokens::ZERO { (whole - uncached * new.get()) / old.get() } else { uncached };
        Self { uncached, cached, carried }
    }
}

impl Context {
    pub(super) fn attribute(
        &mut self,
        charge: &mut Charge,
        prompt: Prompt,
        rates: Option<Rates>,
        scoring: &Scoring,
    ) {
        let Activity { cache, size, generation, .. } = &mut self.activity;
        let miss = cache.call(prompt.usage, prompt.size, prompt.at, &scoring.cost);
        // A prompt that has shrunk this far was compacted, whether or not anyone says so.
        let miss = miss.filter(|_| !size.has_just_fallen());
        charge.cache_miss = miss.map(|miss| miss.cause);
        let prices = rates.map(|rates| TokenPrices::of(prompt, rates));
        match &mut generation.carrying {
            Some(carrying) if size.calls > 1 => carrying.call(prices.map_or(0.0, |prices| prices.carried)),
            unstarted => *unstarted = Some(Carrying::starting_at(prompt.size)),
        }
        let (Some(usd), Some(rates), Some(prices)) = (charge.usd, rates, prices) else {
            charge.cache_miss_usd = charge.cache_miss_usd.filter(|_| miss.is_none());
            return;
        };
        // A price that the sender gave is shared out in the proportions of the rates.
        let listed = rates.dollars(prompt.usage);
        let factor = if listed > 0.0 { usd / listed } else { 0.0 };
        if let Some(miss) = miss {
            let extra = miss.tokens.get() * (prices.uncached - prices.cached).max(0.0);
            charge.cache_miss_usd = Some(Usd::of(factor * extra).dollars());
        }
        charge.usd_by_tool = self.usd_by_tool(prompt, prices, factor);
    }

    /// Visits only the chunks that have come since the call before.
    fn usd_by_tool(&self, prompt: Prompt, prices: TokenPrices, factor: f64) -> BTreeMap<String, f64> {
        let (index, size) = (self.chunks.index(), &self.activity.size);
        let listed = index.of_kind(Kind::ToolResult);
        // An agent may have trimmed its results without a word.
        let Some(room) = (prompt.size - size.makeup.fixed).share_of(listed) else { return BTreeMap::new() };
        let scale = size.chunk_scale().min(room);
        let mut dollars = Vec::from_iter(index.by_tool.iter().map(|tokens| tokens.get() * prices.carried));
        // New output is at the end of the prompt, where the cache has nothing.
        let mut unread = (prompt.size - prompt.previous_size)
            .min(prompt.usage.input_tokens - prompt.usage.cache_read_tokens)
            .times(1.0 / scale.max(f64::MIN_POSITIVE));
        for chunk in self.chunks.since(prompt.first_new_slot) {
            let Some(total) = chunk.tool.and_then(|tool| dollars.get_mut(usize::from(tool))) else {
                continue;
            };
            if chunk.at > prompt.at {
                // It overtook this call on the way here.
                *total -= chunk.tokens.get() * prices.carried;
            } else {
                *total += chunk.tokens.min(unread).get() * (prices.uncached - prices.carried);
                unread -= chunk.tokens;
            }
        }
        // To a millionth of a dollar, which keeps reports short.
        let rounded =
            (0..=u8::MAX).zip(dollars).map(|(tool, dollars)| (tool, round(dollars * scale * factor, 6)));
        self.by_tool_name(rounded.filter(|(_, dollars)| *dollars > 0.0))
    }
}
