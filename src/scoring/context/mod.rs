//! One context window, as its events describe it. All of it is bounded, and none of it is text.

mod ages;
mod chunk;
mod chunks;
mod clock;
mod faults;
mod identity;
mod index;
mod ledger;
mod positions;
mod recent;
mod repeats;
mod size;
mod tracked;
mod window;

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

pub use chunk::{Chunk, Origin, Permille};
pub use chunks::{ChunkListMeta, Chunks, Slot};
pub use faults::Fault;
pub use identity::Identity;
pub use index::{Held, Index};
pub use recent::{Recent, ShortHash};
pub use repeats::Cycle;
pub use tracked::Tracked;

use crate::domain::event::{Body, Compacted, Event, Kind, LlmCall, NewChunk, TaskStarted, ToolCall};
use crate::domain::report::WindowSummary;
use crate::domain::sketch::Sketch;
use crate::domain::units::{Timestamp, Tokens, hash};
use crate::scoring::models::Models;
use crate::scoring::settings::Scoring;
use chunk::Relevance;
use clock::Clock;
use ledger::Ledger;
use repeats::Repeats;
use size::{Shrink, Size};
use window::{Bucket, Window};

/// How long after a compaction was inferred that word of one is taken to be about it.
const NOTICE_SECONDS: u32 = 60;

#[derive(Debug, Clone)]
pub struct Context {
    pub identity: Tracked<Identity>,
    pub activity: Activity,
    pub chunks: Chunks,
}

/// The part that nearly every event changes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Activity {
    pub clock: Clock,
    pub size: Size,
    pub ledger: Ledger,
    pub repeats: Repeats,
    pub generation: Generation,
    pub window: Window,
    /// Where the chunks stood at each of the last two calls. Times can tie, and slots can't.
    call_slots: [Slot; 2],
}

/// The stretch between two compactions.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Generation {
    pub number: u32,
    pub tool_calls: u32,
    active_ms: u64,
    began_at: Timestamp,
    /// From a fall in size, with no word of it yet.
    inferred: bool,
    /// Tool errors in a row since a chunk was flagged. None until one is.
    pub errors_since_flag: Option<u32>,
}

impl Generation {
    pub fn active_minutes(&self) -> f64 {
        self.active_ms as f64 / 60_000.0
    }
}

/// What an event amounted to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Effect {
    /// Another copy of a call that was already counted.
    Repeated,
    Applied,
    Compacted(Shrinkage),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shrinkage {
    pub at: Timestamp,
    pub freed: Tokens,
    pub inferred: bool,
}

impl Context {
    pub fn new(first: &Event, at: Timestamp) -> Self {
        Self {
            identity: Tracked::changed(Identity::new(first, at)),
            activity: Activity::default(),
            chunks: Chunks::default(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.activity.clock.now
    }

    pub fn apply(&mut self, event: &Event, at: Timestamp, models: &Models, scoring: &Scoring) -> Effect {
        let late = self.advance(at, scoring);
        Identity::merge(&mut self.identity, event, late);
        let mut effect = Effect::Applied;
        match &event.body {
            Body::LlmCall(call) => effect = self.llm_call(call, at, models, scoring),
            Body::Compacted(compacted) => effect = self.compact(compacted, at),
            Body::ToolCall(call) => self.tool_call(call, at, scoring),
            Body::Chunk(chunk) => self.chunk(chunk, at, scoring),
            Body::ChunksRemoved { chunk_ids } => self.remove(chunk_ids, at, scoring),
            Body::ChunkFlagged { chunk_id } => self.flag(chunk_id),
            Body::TaskStarted(task) => self.start_task(task, at, scoring),
            Body::RecommendationResult { .. } | Body::SessionEnded { .. } => {}
        }
        self.settle(scoring);
        effect
    }

    /// Brings the totals over chunks up to date. Call it after any change, before reading them.
    pub fn settle(&mut self, scoring: &Scoring) {
        let horizon = self.now().minus_seconds(self.lifetime_seconds(scoring));
        self.chunks.settle(horizon, scoring);
    }

    pub fn lifetime_seconds(&self, scoring: &Scoring) -> u32 {
        let stated = self.identity.task.as_ref().and_then(|task| task.lifetime_seconds);
        stated.unwrap_or(scoring.quality.lifetime_seconds)
    }

    /// The task and stage in hand: the one started last, or else the latest chunk's.
    pub fn origin(&self) -> Option<Origin> {
        self.identity.origin().or(self.chunks.index().latest_origin)
    }

    /// Whether a chunk came from another task or stage, and not through a gate.
    pub fn is_foreign(&self, chunk: &Chunk) -> bool {
        let origins = chunk.ungated_origin().zip(self.origin());
        origins.is_some_and(|(origin, current)| origin.is_foreign_to(current))
    }

    pub fn window(&self) -> WindowSummary {
        self.activity.window.summary(|tool| self.identity.tool_name(tool))
    }

    /// Moves event time on. Returns whether `at` is behind it.
    fn advance(&mut self, at: Timestamp, scoring: &Scoring) -> bool {
        let Activity { clock, size, generation, window, .. } = &mut self.activity;
        let elapsed_ms = clock.advance(at, scoring.idle_seconds);
        let now = clock.now;
        generation.active_ms += elapsed_ms.clamp(0, i64::from(scoring.pause_seconds) * 1000) as u64;
        window.slide(now, scoring.window_seconds);
        if elapsed_ms < 0 {
            window.rewind(now);
            size.as_of = size.as_of.min(now);
            generation.began_at = generation.began_at.min(now);
            self.chunks.rewrite(|chunk| (chunk.at > now).then(|| Chunk { at: now, ..chunk.clone() }));
            self.chunks.reindex(scoring);
            if let Some(task) = &mut self.identity.edit().task {
                task.started_at = task.started_at.min(now);
            }
        }
        at < now
    }

    fn llm_call(&mut self, call: &LlmCall, at: Timestamp, models: &Models, scoring: &Scoring) -> Effect {
        let Activity { size, ledger, window, clock, call_slots, .. } = &mut self.activity;
        if !ledger.record(call) {
            if call.error.is_none() && call.call_id == size.last_call_id {
                size.revise(call.usage);
                // Of two records of one call, either may be the one that states the window.
                if let Some(model) =
                    call.context_window.and_then(|_| models.update(&self.identity.model, call))
                {
                    self.identity.edit().model = model;
                }
            }
            return Effect::Repeated;
        }
        let late = at < size.as_of;
        let (expected, had_a_call) = (size.projected(), size.calls > 0);
        let ([large_call, small_call], mut shrink) = (*call_slots, None);
        if !late {
            if let Some(model) = models.update(&self.identity.model, call) {
                self.identity.edit().model = model;
            }
            shrink = size.call(call, at, &scoring.size);
            if call.gives_size() {
                *call_slots = [small_call, self.chunks.meta.next_slot];
                // Output that overtook its call on the way here is still to be counted.
                let newer = self.chunks.iter().rev().take_while(|chunk| chunk.at > at);
                size.add(newer.filter(|chunk| chunk.kind != Kind::Reply).map(|chunk| chunk.tokens).sum());
            }
        }
        let added = if had_a_call { size.projected() - expected } else { Tokens::ZERO };
        window.count(Bucket { llm_calls: 1, added, ..Bucket::at(at) }, clock.now, scoring.window_seconds);
        let Some(Shrink { at, freed }) = shrink else {
            return Effect::Applied;
        };
        // A summary that came between the two calls is the compaction's own.
        let stays = |slot, kind: Kind| {
            slot >= small_call || kind.is_pinned() || (kind == Kind::Summary && slot >= large_call)
        };
        self.chunks.remove_slots(|slot, chunk| !stays(slot, chunk.kind));
        self.begin_generation(Shrinkage { at, freed, inferred: true })
    }

    fn tool_call(&mut self, call: &ToolCall, at: Timestamp, scoring: &Scoring) {
        let tool = Identity::tool_number(&mut self.identity, &call.tool);
        let Activity { ledger, generation, repeats, window, clock, .. } = &mut self.activity;
        let known = call.call_id.as_deref().and_then(|id| self.chunks.find(id));
        let counted = known.filter(|chunk| chunk.tool.is_some()).map(|chunk| chunk.tokens);
        if counted.is_none() {
            ledger.tool_calls += 1;
            if at >= generation.began_at {
                generation.tool_calls += 1;
                if let Some(errors) = &mut generation.errors_since_flag {
                    *errors = if call.error { *errors + 1 } else { 0 };
                }
                repeats.record(call);
            }
        }
        let counts = Bucket {
            tool_calls: counted.is_none().into(),
            tool_errors: (counted.is_none() && call.error).into(),
            by_tool: smallvec![(tool, call.result_tokens - counted.unwrap_or_default())],
            ..Bucket::at(at)
        };
        window.count(counts, clock.now, scoring.window_seconds);
        let numbered = || format!("tool-{}", ledger.tool_calls);
        let id = call.call_id.clone().unwrap_or_else(numbered);
        let chunk = Chunk::of_result(id, call, tool, at, &self.identity, scoring);
        self.add(chunk, scoring);
    }

    fn chunk(&mut self, new: &NewChunk, at: Timestamp, scoring: &Scoring) {
        // With no description, the first task chunk says what the task is.
        let describes_task = new.kind == Kind::Task && self.identity.topic.words.is_empty();
        if let Some(sketch) = new.sketch.as_ref().filter(|_| describes_task) {
            self.identity.edit().topic = sketch.topic();
            self.rejudge(false, scoring);
        }
        self.add(Chunk::of(new, at, &self.identity, scoring), scoring);
    }

    fn add(&mut self, mut chunk: Chunk, scoring: &Scoring) {
        let Activity { size, generation, window, clock, .. } = &mut self.activity;
        let replaced = self.chunks.find(&chunk.id);
        if chunk.at < generation.began_at || replaced.is_some_and(|old| chunk.at < old.at) {
            return;
        }
        let before = replaced.map_or(Tokens::ZERO, |old| old.tokens);
        chunk.unlisted_before = size.projected() - self.chunks.tokens();
        if chunk.kind == Kind::Reply {
            chunk.unlisted_before -= chunk.tokens;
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
    }

    pub fn remove(&mut self, ids: &[String], at: Timestamp, scoring: &Scoring) {
        let freed = self.chunks.remove_named(ids, |chunk| chunk.at <= at, scoring);
        if at >= self.activity.size.as_of {
            self.activity.size.remove(freed);
        }
    }

    fn flag(&mut self, id: &str) {
        self.activity.generation.errors_since_flag = Some(0);
        for tainted in self.chunks.poison(hash(id)) {
            Identity::mark(&mut self.identity, tainted, true);
        }
    }

    fn start_task(&mut self, started: &TaskStarted, at: Timestamp, scoring: &Scoring) {
        let previous = self.identity.task.as_ref();
        if previous.is_some_and(|task| at < task.started_at) {
            return;
        }
        let another = previous.is_some_and(|task| task.id != started.task_id);
        let identity = self.identity.edit();
        identity.start_task(started, at);
        let topic = started.sketch.as_ref().map(Sketch::topic);
        if another || topic.as_ref().is_some_and(|topic| *topic != identity.topic) {
            identity.topic = topic.unwrap_or_default();
            self.rejudge(another, scoring);
        }
    }

    fn rejudge(&mut self, another_task: bool, scoring: &Scoring) {
        let topic = &self.identity.topic;
        self.chunks.rewrite(|chunk| {
            let relevance = Relevance::rejudged(chunk, topic, another_task, scoring);
            (relevance != chunk.relevance).then(|| Chunk { relevance, ..chunk.clone() })
        });
        self.chunks.reindex(scoring);
    }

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

    fn begin_generation(&mut self, shrunk: Shrinkage) -> Effect {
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

/// Appends to a list that keeps only its latest `most` items.
fn remember<T>(list: &mut Vec<T>, item: T, most: usize) {
    list.drain(..list.len().saturating_sub(most - 1));
    list.push(item);
}
