//! Moving a context's time on, and back.

use super::{Activity, Chunk, Context};
use crate::domain::event::{Body, Event, LlmCall};
use crate::domain::units::Timestamp;
use crate::scoring::settings::Scoring;

/// A call up to this many times the projected size may be the next one. One from before a compaction is larger.
const NEXT_CALL_AT_MOST: f64 = 1.4;

impl Context {
    /// Moves event time on. Returns whether `at` is behind it.
    pub(super) fn advance(&mut self, at: Timestamp, scoring: &Scoring) -> bool {
        let Activity { clock, generation, window, .. } = &mut self.activity;
        generation.active_ms += clock.advance(at).min(u64::from(scoring.pause_seconds) * 1000);
        window.slide(clock.now, scoring.window_seconds);
        at < clock.now
    }

    /// Turns time back to a late event, if that shows an earlier timestamp to have been wrong.
    /// Otherwise one wrong clock would make every later event late, and freeze the score.
    pub fn correct_time(&mut self, event: &Event, at: Timestamp, arrival: Timestamp, scoring: &Scoring) {
        if at >= self.now() {
            return;
        }
        let is_larger = match &event.body {
            Body::LlmCall(call) if self.activity.ledger.original(call).is_some() => return,
            Body::LlmCall(call) => self.is_larger(call, at),
            _ => None,
        };
        let Activity { clock, size, generation, window, .. } = &mut self.activity;
        if !clock.reconsider(at, arrival, is_larger) {
            return;
        }
        window.rewind(at);
        size.as_of = size.as_of.min(at);
        generation.began_at = generation.began_at.min(at);
        self.chunks.rewrite(|chunk| (chunk.at > at).then(|| Chunk { at, ..chunk.clone() }));
        self.chunks.reindex(scoring);
        if let Some(task) = &mut self.identity.edit().task {
            task.started_at = task.started_at.min(at);
        }
    }

    /// Whether a late call has outgrown the context. None if its size says nothing about the clock.
    fn is_larger(&self, call: &LlmCall, at: Timestamp) -> Option<bool> {
        let Activity { clock, size, generation, .. } = &self.activity;
        if call.overflowed() && clock.is_far_behind(at) && at >= generation.began_at {
            return Some(true);
        }
        let prompt = call.usage.input_tokens;
        let may_precede_compaction = at < generation.began_at || size.has_just_fallen();
        let is_plausible = !may_precede_compaction || prompt <= size.projected().times(NEXT_CALL_AT_MOST);
        let is_telling =
            call.gives_size() && prompt != size.tokens && (at < size.as_of || clock.is_far_behind(at));
        is_telling.then_some(prompt > size.tokens && is_plausible)
    }
}
