//! A session's totals, with each call counted once.

use serde::{Deserialize, Serialize};

use super::bill::Revision;
use super::{Recent, ShortHash};
use crate::domain::event::{LlmCall, Usage};
use crate::domain::limits::REVISABLE_CALLS;
use crate::domain::units::{Tokens, hash};

/// The first frame of a stream reports no more output than this.
const OPENING_TOKENS: u32 = 16;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub llm_calls: u32,
    pub tool_calls: u32,
    pub overflows: u32,
    pub peak: Tokens,
    /// Input, cache reads, cache writes and output.
    pub tokens: [Tokens; 4],
    pub recent: Recent<Counted>,
    /// What `tool_calls` was at the latest model call.
    #[serde(default)]
    tool_calls_before: u32,
    /// Whether two tool calls have had one id.
    #[serde(default)]
    pub(super) reuses_tool_ids: bool,
    /// Those of `tool_calls` that another session made. They keep their numbers, which name their results.
    #[serde(default)]
    pub copied_tool_calls: u32,
}

/// A call that had an id, and what it added to the totals.
pub type Counted = (ShortHash, Counts);
/// In the order of `Ledger::tokens`.
type Counts = [u32; 4];

/// The counted call that another is a copy of.
pub struct Original {
    position: usize,
    counts: Counts,
    pub is_latest: bool,
    /// Whether any of the copy's counts is larger.
    pub is_outgrown: bool,
}

/// A retry that succeeds under the id of the call that failed is another call.
fn key(id: &str, failed: bool) -> ShortHash {
    (hash(id) ^ u64::from(failed)).into()
}

fn counts(call: &LlmCall) -> Counts {
    let usage = call.usage;
    [usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens, usage.output_tokens]
        .map(|tokens| u32::try_from(tokens.0).unwrap_or(u32::MAX))
}

fn usage(counts: Counts) -> Usage {
    let [input_tokens, cache_read_tokens, cache_write_tokens, output_tokens] =
        counts.map(|n| Tokens(n.into()));
    Usage { input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, ..Usage::default() }
}

/// Whether `part` gives the prompt of `whole`, or leaves out its cached part or all of it.
fn has_prompt_of([part, ..]: Counts, [input, read, written, _]: Counts) -> bool {
    [input, input.saturating_sub(read).saturating_sub(written), 0].contains(&part)
}

/// A stream's prompt grows from its first frame to its last when the server runs tools of its own.
fn opens([input, .., output]: Counts, [last_input, .., last_output]: Counts) -> bool {
    output <= OPENING_TOKENS && output < last_output && input < last_input
}

impl Ledger {
    /// The recent calls under a key, with their positions.
    fn uses(&self, key: ShortHash) -> impl Iterator<Item = (usize, Counts)> {
        let calls = self.recent.may_hold(key).then(|| self.recent.iter()).into_iter().flatten();
        calls
            .enumerate()
            .filter_map(move |(position, (known, counts))| (known == key).then_some((position, counts)))
    }

    /// Whether the server has given this call's id to several others.
    pub fn is_reused(&self, call: &LlmCall) -> bool {
        call.call_id.as_deref().is_some_and(|id| self.uses(key(id, false)).count() > 1)
    }

    /// Some servers give every reply one id, so a copy must have the original's prompt as well.
    pub fn original(&self, call: &LlmCall) -> Option<Original> {
        let (position, known) = self.uses(key(call.call_id.as_deref()?, call.error.is_some())).last()?;
        let (new, is_latest, is_reused) =
            (counts(call), position + 1 == self.recent.len(), self.is_reused(call));
        let same_prompt = has_prompt_of(new, known) || has_prompt_of(known, new);
        let streaming = is_latest && !is_reused && self.tool_calls == self.tool_calls_before;
        let is_outgrown = new.iter().zip(known).any(|(new, known)| *new > known);
        let same_step = is_latest && (self.tool_calls == self.tool_calls_before || is_outgrown);
        let is_copy = (same_prompt && (same_step || !is_reused))
            || (streaming && (opens(known, new) || opens(new, known)));
        is_copy.then_some(Original { position, counts: known, is_latest, is_outgrown })
    }

    /// A copy only corrects the totals. Returns None if the call is new.
    pub(super) fn record(&mut self, call: &LlmCall) -> Option<Revision> {
        if call.gives_size() {
            self.peak = self.peak.max(call.usage.stated_size().unwrap_or_default());
        }
        let (counts, original) = (counts(call), self.original(call));
        let before = original.as_ref().map_or([0; 4], |original| original.counts);
        // Streamed counts only grow, so the largest is the latest whatever the order of arrival.
        let after: Counts = std::array::from_fn(|kind| counts[kind].max(before[kind]));
        for (kind, total) in self.tokens.iter_mut().enumerate() {
            *total += Tokens((after[kind] - before[kind]).into());
        }
        match original {
            Some(Original { position, is_outgrown: true, .. }) => {
                self.recent.edit_from(position, |calls| calls[position].1 = after);
            }
            Some(_) => {}
            None => {
                self.llm_calls += 1;
                self.overflows += u32::from(call.overflowed());
                self.tool_calls_before = self.tool_calls;
                if let Some(id) = &call.call_id {
                    self.recent.remember(&(key(id, call.error.is_some()), counts), REVISABLE_CALLS);
                }
            }
        }
        original.map(|Original { is_latest, .. }| Revision {
            before: usage(before),
            after: usage(after),
            is_latest,
        })
    }
}
