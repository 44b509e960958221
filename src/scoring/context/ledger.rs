//! A session's totals, with each call counted once.

use serde::{Deserialize, Serialize};

use super::{Recent, ShortHash};
use crate::domain::event::LlmCall;
use crate::domain::limits::RESEND_HORIZON;
use crate::domain::units::{Tokens, hash};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub llm_calls: u32,
    pub tool_calls: u32,
    pub overflows: u32,
    pub peak: Tokens,
    /// Input, cache reads, cache writes and output.
    pub tokens: [Tokens; 4],
    pub recent: Recent<Counted>,
}

/// A call that had an id, and what it added to the totals.
pub type Counted = (ShortHash, [u32; 4]);

/// A retry that succeeds under the id of the call that failed is another call.
fn id(call: &LlmCall) -> Option<ShortHash> {
    call.call_id.as_deref().map(|id| (hash(id) ^ u64::from(call.error.is_some())).into())
}

impl Ledger {
    /// Whether this is a copy of a known call. A session that starts again may reuse the id alone.
    pub fn repeats(&self, call: &LlmCall) -> bool {
        let same = |(known, [input, ..]): &Counted| {
            Some(*known) == id(call) && call.usage.input_tokens.0 == u64::from(*input)
        };
        self.recent.iter().any(|counted| same(&counted))
    }

    /// Returns whether the call is new. A repeat only corrects the totals.
    pub(super) fn record(&mut self, call: &LlmCall) -> bool {
        let usage = call.usage;
        let counts =
            [usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens, usage.output_tokens]
                .map(|tokens| u32::try_from(tokens.0).unwrap_or(u32::MAX));
        let id = id(call);
        if call.error.is_none() {
            self.peak = self.peak.max(usage.input_tokens);
        }

        let known = id.filter(|id| self.recent.may_hold(*id));
        let known = known.and_then(|id| self.recent.iter().enumerate().find(|(_, (known, _))| *known == id));
        let before = known.map_or([0; 4], |(_, (_, counts))| counts);
        // Streamed counts only grow, so the largest is the latest whatever the order of arrival.
        let after: [u32; 4] = std::array::from_fn(|kind| counts[kind].max(before[kind]));
        for (kind, total) in self.tokens.iter_mut().enumerate() {
            *total += Tokens((after[kind] - before[kind]).into());
        }
        match known {
            Some((at, _)) if after != before => self.recent.edit_from(at, |calls| calls[at].1 = after),
            Some(_) => {}
            None => {
                self.llm_calls += 1;
                self.overflows += u32::from(call.overflowed());
                id.into_iter().for_each(|id| self.recent.remember(&(id, counts), RESEND_HORIZON));
            }
        }
        known.is_none()
    }
}
