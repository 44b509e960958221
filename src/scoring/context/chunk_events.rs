//! Adding, removing and flagging a context's chunks.

use super::window::Bucket;
use super::{Activity, Chunk, Context, Identity, Permille};
use crate::domain::event::{Kind, NewChunk};
use crate::domain::units::{Timestamp, Tokens, hash};
use crate::scoring::settings::Scoring;

impl Context {
    pub(super) fn chunk(&mut self, new: &NewChunk, at: Timestamp, scoring: &Scoring) {
        self.heed_tags(new, scoring);
        // With no description, the first task chunk says what the task is.
        let describes_task = new.kind == Kind::Task && self.identity.topic.words.is_empty();
        if let Some(sketch) = new.sketch.as_ref().filter(|_| describes_task) {
            self.identity.edit().topic = sketch.topic();
            self.rejudge(false, scoring);
        }
        let mut chunk = Chunk::of(new, at, &self.identity, scoring);
        // Every turn of a conversation would otherwise be a task that is lost in the middle.
        let has_a_prompt = self.infers_tasks() && self.chunks.index().of_kind(Kind::Task) > Tokens::ZERO;
        if new.kind == Kind::Task && has_a_prompt && self.chunks.find(&chunk.id).is_none() {
            chunk.importance.get_or_insert(Permille::of(*scoring.quality.default_importance));
        }
        self.add(chunk, scoring);
    }

    pub(super) fn add(&mut self, mut chunk: Chunk, scoring: &Scoring) {
        let Activity { size, generation, window, clock, turn, .. } = &mut self.activity;
        let replaced = self.chunks.find(&chunk.id);
        if chunk.at < generation.began_at || replaced.is_some_and(|old| chunk.at < old.at) {
            return;
        }
        let before = replaced.map_or(Tokens::ZERO, |old| old.tokens);
        chunk.unlisted_before = size.projected() - self.chunks.tokens();
        if chunk.kind == Kind::Task && chunk.at >= size.as_of {
            size.begin_turn();
            turn.mid_task = Some(false);
        }
        if chunk.kind.is_output() {
            chunk.unlisted_before -= chunk.tokens;
            if chunk.kind == Kind::Reply && chunk.at >= size.as_of {
                size.say(chunk.tokens - before);
            }
        } else {
            // A chunk older than the latest call is already in that call's count.
            if chunk.at >= size.as_of {
                size.add(chunk.tokens - before);
                size.remove(before - chunk.tokens);
            }
            let counts = Bucket { added: chunk.tokens - before, ..Bucket::at(chunk.at) };
            window.count(counts, clock.now, scoring.window_seconds);
        }
        let wrong = |id: &u64| self.identity.wrong.contains(id) || self.chunks.is_poisoned(*id);
        // The same text under the same id is a resend, not a correction.
        let still_wrong = replaced.is_some_and(|old| old.poisoned && old.is_copy_of(&chunk));
        chunk.poisoned = still_wrong || chunk.parents.iter().any(wrong);
        Identity::mark(&mut self.identity, hash(&chunk.id), chunk.poisoned);
        self.chunks.push(chunk, scoring);
        self.infer_task(scoring);
    }

    pub fn remove(&mut self, ids: &[String], at: Timestamp, scoring: &Scoring) {
        let freed = self.chunks.remove_named(ids, |chunk| chunk.at <= at, scoring);
        if at >= self.activity.size.as_of {
            self.activity.size.remove(freed);
        }
    }

    pub(super) fn flag(&mut self, id: &str) {
        self.activity.generation.errors_since_flag = Some(0);
        for tainted in self.chunks.poison(hash(id)) {
            Identity::mark(&mut self.identity, tainted, true);
        }
    }
}
