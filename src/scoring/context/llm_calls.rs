//! What a call to the model does to a context.

use super::size::Shrink;
use super::window::Bucket;
use super::{Activity, Context, Effect, Shrinkage};
use crate::domain::event::{Kind, LlmCall};
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::models::Models;
use crate::scoring::settings::Scoring;

impl Context {
    pub(super) fn llm_call(
        &mut self,
        call: &LlmCall,
        at: Timestamp,
        models: &Models,
        scoring: &Scoring,
    ) -> Effect {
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
}
