//! What a compaction does to a context.

use super::repeats::Repeats;
use super::{Activity, Chunk, Chunks, Context, Effect, Generation, Shrinkage};
use crate::domain::event::Compacted;
use crate::domain::units::Timestamp;

/// How long after a compaction was inferred that word of one is taken to be about it.
const NOTICE_SECONDS: u32 = 60;

impl Context {
    pub fn compact(&mut self, compacted: &Compacted, at: Timestamp) -> Effect {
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
        let freed = size.compact(compacted.tokens_after, self.chunks.listed_tokens(), at);
        self.begin_generation(Shrinkage { at, freed, inferred: false })
    }

    pub(super) fn begin_generation(&mut self, shrunk: Shrinkage) -> Effect {
        self.chunks.close_gaps();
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
