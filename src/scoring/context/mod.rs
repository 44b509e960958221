//! One context window, as its events describe it. All of it is bounded, and none of it is text.

mod ages;
mod attribution;
mod bill;
mod carrying;
mod chunk;
mod chunk_events;
mod chunks;
mod clock;
mod compaction;
mod faults;
mod identity;
mod in_use;
mod index;
mod inferred_tasks;
mod ledger;
mod llm_calls;
mod makeup;
mod pace;
mod positions;
mod prompt_cache;
mod reads;
mod recent;
mod repeats;
mod side_calls;
mod size;
mod stall;
mod tasks;
mod timing;
mod tool_calls;
mod tool_ids;
mod tool_totals;
mod tracked;
mod turn;
mod window;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use chunk::{Chunk, Origin, Permille};
pub use chunks::{ChunkListMeta, Chunks, Slot};
pub use faults::Fault;
pub use identity::Identity;
pub use index::{Held, Index};
pub use recent::{Recent, ShortHash};
pub use repeats::Cycle;
pub use tracked::Tracked;

use crate::domain::event::{Body, Event};
use crate::domain::report::WindowSummary;
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::harness::{self, Harness};
use crate::scoring::models::Models;
use crate::scoring::settings::Scoring;
use bill::Bill;
use carrying::Carrying;
use clock::Clock;
use in_use::InUse;
use ledger::Ledger;
use prompt_cache::PromptCache;
use repeats::Repeats;
use side_calls::SideCalls;
use size::Size;
use tool_totals::ToolTotals;
use turn::Turn;
use window::Window;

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
    #[serde(default)]
    side_calls: SideCalls,
    #[serde(default)]
    tool_totals: ToolTotals,
    #[serde(default)]
    in_use: InUse,
    #[serde(default)]
    pub bill: Bill,
    #[serde(default)]
    pub cache: PromptCache,
    #[serde(default)]
    pub turn: Turn,
    #[serde(default)]
    unreported_tool_totals: ToolTotals,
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
    /// None until it has had a call.
    #[serde(default)]
    pub carrying: Option<Carrying>,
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
    /// Another session's history, which was counted and judged there.
    Copied,
    Applied,
    Compacted(Shrinkage),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shrinkage {
    pub at: Timestamp,
    pub freed: Tokens,
    /// The last prompt that was sent before it, and what the context had grown to.
    pub sent: Tokens,
    pub reached: Tokens,
    pub inferred: bool,
    pub mid_task: Option<bool>,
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
        // Copied history comes first, so a later event only looks like another session's.
        let copied = event.copied && self.activity.ledger.llm_calls == 0;
        let mut effect = Effect::Applied;
        match &event.body {
            Body::LlmCall(_) if copied => {}
            Body::LlmCall(call) => {
                effect = self.llm_call(call, at, event.trace_id.is_some(), models, scoring)
            }
            Body::ModelChanged { model, context_window } => {
                self.change_model(model, *context_window, at, models)
            }
            Body::Compacted(compacted) => {
                let harness = self.identity.labels.get(harness::NAME_LABEL).and_then(Harness::find);
                effect = self.compact(compacted, at, harness, scoring);
                // Generations count the session's own compactions.
                if copied && matches!(effect, Effect::Compacted(_)) {
                    self.activity.generation.number -= 1;
                }
            }
            Body::ToolCall(call) => self.tool_call(call, at, copied, scoring),
            Body::Chunk(chunk) => self.chunk(chunk, at, scoring),
            Body::ChunksRemoved { chunk_ids, tokens_after } => {
                self.remove(chunk_ids, at, scoring);
                if let Some(tokens) = tokens_after.filter(|_| at >= self.activity.size.as_of) {
                    self.activity.size.cut_back(tokens, at);
                }
            }
            Body::ChunkFlagged { chunk_id } => self.flag(chunk_id),
            Body::TaskStarted(task) => self.start_task(task, at, scoring),
            Body::RecommendationResult { .. } | Body::SessionEnded { .. } => {}
        }
        self.settle(scoring);
        if copied { Effect::Copied } else { effect }
    }

    /// Brings the totals over chunks up to date. Call it after any change, before reading them.
    pub fn settle(&mut self, scoring: &Scoring) {
        self.chunks.reindex(scoring);
        self.review_use_if_due(scoring);
        let horizon = self.now().minus_seconds(self.lifetime_seconds(scoring));
        self.chunks.settle(horizon);
    }

    pub fn lifetime_seconds(&self, scoring: &Scoring) -> u32 {
        let stated = self.identity.task.as_ref().and_then(|task| task.lifetime_seconds);
        stated.unwrap_or(scoring.quality.lifetime_seconds)
    }

    /// The task and stage in hand: the one started or inferred last, or else the latest chunk's.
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
}

/// Appends to a list that keeps only its latest `MOST` items. They lie within the session, which saves a
/// cache miss for each list.
fn remember<T, const MOST: usize>(list: &mut SmallVec<[T; MOST]>, item: T) {
    if list.len() >= MOST {
        list.remove(0);
    }
    list.push(item);
}
