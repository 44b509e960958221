//! How much of a context the agent is still working with.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::{Chunk, Context, Permille};
use crate::domain::event::Kind;
use crate::domain::sketch::{PLAIN_WORD, TermSet};
use crate::domain::units::Tokens;
use crate::scoring::settings::Scoring;

/// A review walks the chunks, so it waits until one in this many has changed. An event then costs the
/// same on average, however many there are.
const REVIEW_EVERY: usize = 8;

/// What the last review found. It is stored, so a restored context scores the same until the next.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct InUse {
    /// Of the tokens that their words don't show to be relevant.
    share: Permille,
    /// The chunks at that time: their count of changes, and their number.
    changes: u32,
    chunks: usize,
}

impl Context {
    /// The share of judged tokens that is relevant, by a producer's word, by their own words or by use.
    pub fn relevant_share(&self) -> Option<f64> {
        let index = self.chunks.index();
        let judged = index.stated.tokens + index.inferred.tokens;
        let relevant = index.stated.relevant() + index.inferred.tokens.get() - self.unused();
        (judged > Tokens::ZERO).then(|| relevant / judged.get())
    }

    /// Tokens that no producer has judged, and that are neither close to the task nor in use.
    pub fn unused_tokens(&self) -> Tokens {
        Tokens(self.unused() as u64)
    }

    fn unused(&self) -> f64 {
        let inferred = self.chunks.index().inferred;
        (inferred.tokens.get() - inferred.relevant()) * (1.0 - self.activity.in_use.share.get())
    }

    pub(super) fn review_use_if_due(&mut self, scoring: &Scoring) {
        let (last, chunks) = (self.activity.in_use, self.chunks.iter().len());
        // Many chunks that go at once count as one change, so their number is watched too.
        let changed = (self.chunks.meta.changes().wrapping_sub(last.changes) as usize)
            .max(chunks.abs_diff(last.chunks));
        if changed > chunks / REVIEW_EVERY && self.chunks.index().inferred.tokens > Tokens::ZERO {
            self.review_use(scoring);
        }
    }

    /// A chunk is in use if its terms come up again in the agent's latest steps: its calls, their results
    /// and its replies. What an inferred task uses of an earlier one has come through a gate.
    pub(super) fn review_use(&mut self, scoring: &Scoring) {
        let rules = &scoring.inference;
        let most_terms = self.chunks.iter().map(|chunk| chunk.gist.said.len() + chunk.gist.held.len()).max();
        let most_steps = rules.working_steps.min(self.chunks.iter().len());
        let (mut working, mut steps) = (TermSet::with_room(most_steps * most_terms.unwrap_or(0)), 0);
        let (mut doubtful, mut used, mut reused) = (0.0, 0.0, HashSet::default());
        for (position, chunk) in self.chunks.iter().enumerate().rev() {
            let mut is_foreign = self.is_foreign(chunk);
            let is_a_step =
                matches!(chunk.kind, Kind::ToolResult | Kind::Reply) && !is_foreign && !chunk.reused;
            steps += usize::from(is_a_step);
            let is_among_latest = |most| is_a_step && steps <= most;
            if is_among_latest(rules.working_steps) {
                working.extend(chunk.gist.said.iter());
            }
            let inferred = chunk.relevance.filter(|relevance| !relevance.stated);
            let tokens = inferred.map_or(0.0, |relevance| chunk.tokens.get() * (1.0 - relevance.share.get()));
            let may_be_gated = is_foreign && self.infers_tasks() && !chunk.kind.is_pinned();
            let is_in_question = may_be_gated || (tokens > 0.0 && !is_foreign);
            let share = if is_in_question && !is_among_latest(rules.new_steps) {
                use_of(chunk, &working, scoring)
            } else {
                1.0
            };
            if is_among_latest(rules.working_steps) {
                working.extend(chunk.gist.held.iter());
            }
            if may_be_gated && share >= 1.0 {
                reused.insert(position);
                is_foreign = false;
            }
            doubtful += tokens;
            used += if is_foreign { 0.0 } else { tokens * share };
        }
        if !reused.is_empty() {
            let mut positions = 0..;
            self.chunks.rewrite(|chunk| {
                reused.contains(&positions.next()?).then(|| Chunk { reused: true, ..chunk.clone() })
            });
            self.chunks.reindex(scoring);
        }
        self.activity.in_use = InUse {
            share: Permille::of(if doubtful > 0.0 { used / doubtful } else { 1.0 }),
            changes: self.chunks.meta.changes(),
            chunks: self.chunks.iter().len(),
        };
    }
}

/// From 0 to 1. A few identifiers make full use, and so does half of a chunk that has few.
fn use_of(chunk: &Chunk, working: &TermSet, scoring: &Scoring) -> f64 {
    let (mut held, mut recurring) = (0.0, 0.0);
    for term in chunk.gist.held.iter() {
        let weight = if term & PLAIN_WORD == 0 { 1.0 } else { *scoring.inference.word_weight };
        held += weight;
        recurring += weight * f64::from(u8::from(working.contains(term)));
        if recurring >= scoring.inference.used_identifiers {
            return 1.0;
        }
    }
    if held > 0.0 { (recurring / scoring.inference.used_identifiers.min(held / 2.0)).min(1.0) } else { 0.0 }
}
