//! Moving a context's time on, and back.

use super::{Activity, Chunk, Context};
use crate::domain::units::Timestamp;
use crate::scoring::settings::Scoring;

impl Context {
    /// Moves event time on. Returns whether `at` is behind it.
    pub(super) fn advance(&mut self, at: Timestamp, scoring: &Scoring) -> bool {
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
}
