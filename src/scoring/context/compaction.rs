//! What a compaction does to a context.

use super::makeup::Listed;
use super::repeats::Repeats;
use super::size::Left;
use super::{Activity, Chunk, Chunks, Context, Effect, Generation, Shrinkage};
use crate::domain::event::Compacted;
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::harness::Harness;
use crate::scoring::settings::Scoring;

/// How long after a compaction was inferred that word of one is taken to be about it.
const NOTICE_SECONDS: u32 = 60;

impl Context {
    pub fn compact(
        &mut self,
        compacted: &Compacted,
        at: Timestamp,
        harness: Option<&Harness>,
        scoring: &Scoring,
    ) -> Effect {
        let Activity { size, generation, .. } = &mut self.activity;
        // News of a compaction that the calls have already shown, or that a later one has outdated.
        let frees_little = compacted.tokens_after.is_none_or(|after| after.times(2.0) > size.tokens);
        let just_inferred = std::mem::take(&mut generation.inferred)
            && size.calls == 2
            && at <= size.as_of.plus_seconds(NOTICE_SECONDS);
        if at < generation.began_at || (just_inferred && frees_little) {
            return Effect::Applied;
        }
        let named = compacted.kept_chunk_ids.as_deref().map(Chunks::named);
        let kept = |chunk: &Chunk| named.as_ref().map_or(chunk.kind.is_pinned(), |named| named(chunk));
        self.chunks.remove(|chunk| chunk.at <= at && !kept(chunk));
        let listed = self.gather_what_stays(scoring);
        let Activity { size, turn, cache, .. } = &mut self.activity;
        let precedes_call = at < size.as_of || size.has_just_fallen();
        let mid_task = if precedes_call { turn.mid_task_before_call } else { turn.mid_task };
        if !precedes_call {
            cache.expect_nothing();
        }
        if size.makeup.fixed == Tokens::ZERO {
            size.makeup.fixed = harness.map_or(Tokens::ZERO, |harness| harness.fixed_tokens);
        }
        let fixed = size.makeup.fixed.max(listed.fixed);
        let left = match compacted.tokens_after {
            Some(after) if harness.is_some_and(|harness| harness.counts_only_messages) => {
                Left::Stated(fixed + after)
            }
            Some(after) => Left::Stated(after),
            None => Left::Expected {
                kept: fixed + listed.input.times(size.chunk_scale()) + listed.output,
                carried: size.carried.or(harness.map(|harness| harness.carried_tokens)).unwrap_or_default(),
            },
        };
        let (sent, reached) = size.before_compaction();
        let freed = size.compact(left, listed, at);
        self.begin_generation(Shrinkage { at, freed, sent, reached, inferred: false, mid_task })
    }

    /// Call it once a compaction's chunks have gone.
    pub(super) fn gather_what_stays(&mut self, scoring: &Scoring) -> Listed {
        self.chunks.close_gaps();
        self.chunks.reindex(scoring);
        Listed::of(&self.chunks)
    }

    pub(super) fn begin_generation(&mut self, shrunk: Shrinkage) -> Effect {
        self.activity.repeats = Repeats::default();
        self.activity.generation = Generation {
            number: self.activity.generation.number + 1,
            began_at: shrunk.at,
            inferred: shrunk.inferred,
            ..Generation::default()
        };
        Effect::Compacted(shrunk)
    }
}
