//! What a session's calls have cost, and what of that is yet to be reported.

use serde::{Deserialize, Serialize};

use super::Context;
use crate::domain::cost::{Charge, Cost, Usd};
use crate::domain::event::{LlmCall, Usage};
use crate::domain::limits::REVISABLE_CALLS;
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::models::Models;
use crate::scoring::models::prices::Rates;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Bill {
    total: Usd,
    /// The ledger's other calls have no known price, or came before sessions had a bill.
    priced_calls: u32,
    cache_misses: u32,
    cache_miss_total: Usd,
    latest: Latest,
    /// A copy of a call makes no report, so its correction waits here for the next.
    unreported: Vec<Charge>,
}

/// What a copy of the latest call needs to replace its price.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Latest {
    usd: Option<Usd>,
    /// Whether the sender gave the price.
    stated: bool,
    /// False if the call had no id, so that no copy can be of it.
    revisable: bool,
    cache_write_1h_tokens: Tokens,
}

/// A call's counts before a copy of it came, and since.
pub struct Revision {
    pub before: Usage,
    pub after: Usage,
    pub is_latest: bool,
}

impl Bill {
    pub fn has_unreported(&self) -> bool {
        !self.unreported.is_empty()
    }

    pub(super) fn add(&mut self, call: &LlmCall, charge: Charge) {
        let usd = charge.usd.map(Usd::of);
        self.total += usd.unwrap_or_default();
        self.priced_calls += u32::from(usd.is_some());
        self.cache_misses += u32::from(charge.cache_miss.is_some());
        self.cache_miss_total += Usd::of(charge.cache_miss_usd.unwrap_or_default());
        self.latest = Latest {
            usd,
            stated: call.cost_usd.is_some(),
            revisable: call.call_id.is_some(),
            cache_write_1h_tokens: call.usage.cache_write_1h_tokens,
        };
        self.unreported.push(charge);
    }

    /// Only the latest call's price is kept, so an earlier call's growth is priced at `rates`.
    pub(super) fn correct(
        &mut self,
        copy: &LlmCall,
        revision: Revision,
        model: Option<&str>,
        rates: Option<Rates>,
    ) {
        let Revision { mut before, mut after, is_latest } = revision;
        let is_latest = is_latest && self.latest.revisable;
        let hourly = copy.usage.cache_write_1h_tokens;
        before.cache_write_1h_tokens =
            if is_latest { self.latest.cache_write_1h_tokens } else { hourly.min(before.cache_write_tokens) };
        after.cache_write_1h_tokens = hourly.max(before.cache_write_1h_tokens);
        let [before, after] = [before, after].map(|usage| billed(copy, usage));

        let listed = |usage| list_price(usage, rates);
        let (was, is) = match copy.cost_usd.map(Usd::of) {
            _ if !is_latest => (listed(before), listed(after)),
            Some(stated) => (self.latest.usd, Some(stated)),
            None if self.latest.stated => (self.latest.usd, self.latest.usd),
            None => (self.latest.usd, listed(after)),
        };
        if (was, before) == (is, after) {
            return;
        }
        let difference = is.unwrap_or_default() - was.unwrap_or_default();
        self.total += difference;
        let mut unpriced_calls = 0;
        if is_latest {
            unpriced_calls = i32::from(was.is_some()) - i32::from(is.is_some());
            self.priced_calls = self.priced_calls.saturating_add_signed(-unpriced_calls);
            self.latest.usd = is;
            self.latest.stated |= copy.cost_usd.is_some();
            self.latest.cache_write_1h_tokens = after.cache_write_1h_tokens;
        }
        let correction = self.correction_for(model);
        if was.or(is).is_some() {
            correction.usd = Some((Usd::of(correction.usd.unwrap_or_default()) + difference).dollars());
        }
        correction.unpriced_calls += unpriced_calls;
        correction.input_tokens += after.input_tokens - before.input_tokens;
        correction.cache_read_tokens += after.cache_read_tokens - before.cache_read_tokens;
        correction.cache_write_tokens += after.cache_write_tokens - before.cache_write_tokens;
        correction.cache_write_1h_tokens += after.cache_write_1h_tokens - before.cache_write_1h_tokens;
        correction.output_tokens += after.output_tokens - before.output_tokens;
    }

    /// There is one for each model, and no more than there are calls to correct.
    fn correction_for(&mut self, model: Option<&str>) -> &mut Charge {
        let known = self.unreported.iter().position(|charge| charge.model.as_deref() == model);
        if known.is_none() && self.unreported.len() < REVISABLE_CALLS {
            let model = model.map(str::to_owned);
            self.unreported.push(Charge { model, cache_miss_usd: Some(0.0), ..Charge::default() });
        }
        let position = known.unwrap_or(self.unreported.len() - 1);
        &mut self.unreported[position]
    }
}

/// A call that failed before the model wrote anything isn't paid for, whatever size it gives.
fn billed(call: &LlmCall, usage: Usage) -> Usage {
    if call.error.is_some() && usage.output_tokens == Tokens::ZERO { Usage::default() } else { usage }
}

fn list_price(usage: Usage, rates: Option<Rates>) -> Option<Usd> {
    if usage == Usage::default() { Some(Usd::ZERO) } else { Some(Usd::of(rates?.dollars(usage))) }
}

/// The charge for a call, short of what only its place in the conversation can tell.
pub fn charge(call: &LlmCall, model: Option<&str>, rates: Option<Rates>) -> Charge {
    let usage = billed(call, call.usage);
    let usd = call.cost_usd.map(Usd::of).or_else(|| list_price(usage, rates));
    Charge {
        model: model.map(str::to_owned),
        usd: usd.map(Usd::dollars),
        calls: 1,
        unpriced_calls: usd.is_none().into(),
        input_tokens: usage.input_tokens,
        cache_read_tokens: usage.cache_read_tokens,
        cache_write_tokens: usage.cache_write_tokens,
        cache_write_1h_tokens: usage.cache_write_1h_tokens,
        output_tokens: usage.output_tokens,
        cache_miss_usd: Some(0.0),
        ..Charge::default()
    }
}

impl Context {
    /// The rates for `call`, whose context has `size` tokens. One that names no model goes to the session's.
    pub(super) fn rates(
        &self,
        call: &LlmCall,
        size: Tokens,
        at: Timestamp,
        models: &Models,
    ) -> Option<Rates> {
        match &call.model {
            Some(name) if call.model != self.identity.model.name => {
                Some(models.prices(name)?.rates(at, size))
            }
            _ => Some(models.prices_for(&self.identity.model)?.rates(at, size)),
        }
    }

    /// The totals, with nothing that is to be reported only once.
    pub fn cost(&self) -> Cost {
        let bill = &self.activity.bill;
        let unpriced_calls = self.activity.ledger.llm_calls.saturating_sub(bill.priced_calls);
        Cost {
            call_usd: bill.latest.usd.map(Usd::dollars),
            session_usd: (unpriced_calls == 0).then_some(bill.total.dollars()),
            priced_usd: bill.total.dollars(),
            unpriced_calls,
            session_cache_misses: bill.cache_misses,
            session_cache_miss_usd: bill.cache_miss_total.dollars(),
            ..Cost::default()
        }
    }

    /// Moves what is yet to be reported into the `cost` of a report that will be published.
    pub fn report_charges(&mut self, cost: &mut Cost) {
        cost.charges = std::mem::take(&mut self.activity.bill.unreported);
        cost.cache_miss = cost.charges.last().and_then(|charge| charge.cache_miss);
        cost.tokens_by_tool = self.take_unreported_tool_tokens();
    }
}
