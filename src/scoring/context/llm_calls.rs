//! What a call to the model does to a context.

use std::borrow::Cow;

use super::attribution::Prompt;
use super::bill;
use super::carrying::Carrying;
use super::makeup::Listed;
use super::side_calls::SideCalls;
use super::size::{Circumstances, Hindsight};
use super::window::Bucket;
use super::{Activity, Context, Effect, Shrinkage};
use crate::domain::event::{Kind, LlmCall, Usage};
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::models::{Lesson, ModelClues, Models};
use crate::scoring::settings::Scoring;

/// Two tokenizers count one text within this factor. A call further off isn't the same conversation.
const TOKENIZERS_DIFFER: f64 = 2.0;
/// Another model's count from this share of the context's is taken for the same conversation at once.
const COUNTED_ALIKE: f64 = 0.9;
/// Overflow advice never comes before this share of a limit.
const CROWDED: f64 = 0.5;
/// A context under this share of a limit fits it, however it is counted.
const WELL_WITHIN: f64 = 0.7;
/// A call this many times smaller than the context is on the side, even if it goes to the same model.
const TINY: f64 = 20.0;
/// A session may open with this many side calls before its first real one.
const OPENING_SIDE_CALLS: u32 = 2;

impl Context {
    /// `is_traced` says that the call came as a span, and so may have waited in a batch.
    pub(super) fn llm_call(
        &mut self,
        call: &LlmCall,
        at: Timestamp,
        is_traced: bool,
        models: &Models,
        scoring: &Scoring,
    ) -> Effect {
        let last_pass = self.activity.size.of_last_pass(call.usage);
        let model = call.model.as_deref().or(self.identity.model.name.as_deref());
        if let Some(revision) = self.activity.ledger.record(call) {
            // A copy may leave out the prompt, or its cached part.
            let prompt = if revision.after.input_tokens > call.usage.input_tokens {
                revision.after.input_tokens
            } else {
                last_pass
            };
            let rates = self.rates(call, prompt, at, models);
            let Activity { size, bill, turn, .. } = &mut self.activity;
            bill.correct(call, revision, model, rates);
            if call.error.is_none() && call.call_id == size.last_call_id {
                size.revise(call);
                turn.finish(call.finish_reason);
                // Of two records of one call, either may be the one that states the window or the reserve.
                if call.context_window.or(call.max_output_tokens).is_some()
                    && last_pass == call.usage.input_tokens
                {
                    self.update_model(call, models);
                }
            }
            return Effect::Repeated;
        }
        let rates = self.rates(call, last_pass, at, models);
        let mut charge = bill::charge(call, model, rates);
        let Activity { size, call_slots: [large_call, small_call], turn, .. } = &self.activity;
        let (expected, had_a_call, previous) = (size.projected(), size.calls > 0, size.as_of);
        let (large_call, small_call, mid_task) = (*large_call, *small_call, turn.mid_task_before_call);
        let prompt = Prompt {
            usage: call.usage,
            size: last_pass,
            at,
            previous_size: size.tokens,
            first_new_slot: small_call,
        };
        let mut call = Cow::Borrowed(call);
        if last_pass != call.usage.input_tokens {
            call.to_mut().usage = Usage { input_tokens: last_pass, ..call.usage };
        }
        let mut hindsight = None;
        if at >= previous && !self.is_on_the_side(&call, models, scoring) {
            hindsight = self.measure(&call, at, models, scoring);
            if call.gives_size() {
                self.attribute(&mut charge, prompt, rates, scoring);
                self.activity.turn.call(call.finish_reason, !had_a_call);
                if is_traced && had_a_call {
                    self.activity.size.pace.record(previous, at);
                }
            }
        }
        self.activity.bill.add(&call, charge);
        let Activity { size, window, clock, .. } = &mut self.activity;
        let added = if had_a_call { size.projected() - expected } else { Tokens::ZERO };
        window.count(Bucket { llm_calls: 1, added, ..Bucket::at(at) }, clock.now, scoring.window_seconds);
        let Some(Hindsight::Compacted { at, from, to }) = hindsight else {
            return Effect::Applied;
        };
        // A summary that came between the two calls is the compaction's own.
        let stays = |slot, kind: Kind| {
            slot >= small_call || kind.is_pinned() || (kind == Kind::Summary && slot >= large_call)
        };
        self.chunks.remove_slots(|slot, chunk| !stays(slot, chunk.kind));
        let listed = self.gather_what_stays(scoring);
        self.activity.size.open(last_pass, listed);
        self.begin_generation(Shrinkage {
            at,
            freed: from - to,
            sent: from,
            reached: from,
            inferred: true,
            mid_task,
        })
    }

    fn is_on_the_side(&mut self, call: &LlmCall, models: &Models, scoring: &Scoring) -> bool {
        let may_be_a_switch = self.is_a_doubtful_switch(call, models);
        let Activity { size, side_calls, .. } = &mut self.activity;
        let (tokens, is_another) =
            (call.usage.input_tokens, self.identity.model.is_another(call.model.as_deref()));
        // A call that gives only its cost says nothing of the context.
        if call.side_call || (call.error.is_none() && call.usage == Usage::default()) {
            return true;
        }
        if !call.gives_size() {
            // A prompt that was past a limit which the context is well within was some other prompt.
            let is_within = |limit: Tokens| size.projected() < limit.times(WELL_WITHIN);
            return size.calls > 0 && is_another && call.limit_tokens.is_some_and(is_within);
        }
        let is_small = tokens < scoring.size.least_fall_tokens;
        // After a compaction the size is only an estimate, so a call has to be small as well.
        let is_far_smaller = tokens.times(TOKENIZERS_DIFFER) < size.tokens.min(size.projected())
            && (size.calls > 0 || is_small)
            && (is_another || (size.calls > 0 && is_small && tokens.times(TINY) < size.tokens));
        let is_aside =
            (is_far_smaller || may_be_a_switch) && side_calls.take(tokens, may_be_a_switch, &scoring.size);
        if !is_aside {
            *side_calls = SideCalls::default();
        }
        is_aside
    }

    /// A somewhat smaller call to another model may be a switch, or a large call on the side. Only the next
    /// call can tell, which is worth waiting for if advice about size is at stake.
    fn is_a_doubtful_switch(&self, call: &LlmCall, models: &Models) -> bool {
        let (size, own) = (&self.activity.size, &self.identity.model);
        if size.calls == 0 || !own.is_another(call.model.as_deref()) {
            return false;
        }
        let context = size.tokens.min(size.projected());
        let doubtful = context.times(1.0 / TOKENIZERS_DIFFER)..context.times(COUNTED_ALIKE);
        let is_crowded = |clues: &ModelClues| context >= models.resolve(clues, None).limit.times(CROWDED);
        doubtful.contains(&call.usage.input_tokens)
            && (is_crowded(own) || models.update(own, call).is_some_and(|other| is_crowded(&other)))
    }

    /// Takes a call that carries the conversation.
    fn measure(
        &mut self,
        call: &LlmCall,
        at: Timestamp,
        models: &Models,
        scoring: &Scoring,
    ) -> Option<Hindsight> {
        let switched = call.gives_size() && self.identity.model.is_another(call.model.as_deref());
        self.update_model(call, models);
        let Activity { size, generation, call_slots, .. } = &mut self.activity;
        let tokens = call.usage.input_tokens;
        let has_just_begun = generation.number == 0 && size.calls <= OPENING_SIDE_CALLS;
        if switched && has_just_begun && size.projected().times(TOKENIZERS_DIFFER) < tokens {
            size.disregard_calls();
        }
        // Output that overtook its call on the way here is still to be counted.
        let newer = self.chunks.iter().rev().take_while(|chunk| chunk.at > at);
        let newer = newer.filter(|chunk| !chunk.kind.is_output()).map(|chunk| chunk.tokens).sum();
        let mut listed = Listed::of(&self.chunks);
        listed.input -= newer;
        let (is_first, recounted) =
            (size.is_unmeasured(), switched && tokens.times(TOKENIZERS_DIFFER) >= size.tokens);
        let hindsight = size.call(call, at, Circumstances { listed, recounted }, &scoring.size);
        if !call.gives_size() {
            return None;
        }
        *call_slots = [call_slots[1], self.chunks.meta.next_slot];
        size.add(newer);
        if is_first {
            let unlisted = size.open(tokens, listed);
            let window = models.resolve(&self.identity.model, None).window;
            // With more, the conversation began before we heard of it, and its fixed part is unknown.
            let most = listed.fixed + scoring.size.most_fixed_tokens.min(window.times(*scoring.size.target));
            size.makeup.fixed = if unlisted <= most { unlisted } else { Tokens::ZERO };
        }
        if size.stall.is_a_cut(tokens, &scoring.size) {
            self.learn(Lesson::Cut(tokens), models);
        }
        if let Some(Hindsight::Spike(tokens)) = hindsight {
            self.learn(Lesson::Spike(tokens), models);
        }
        hindsight
    }

    /// Takes word of the model that the next call will go to.
    pub(super) fn change_model(
        &mut self,
        model: &str,
        window: Option<Tokens>,
        at: Timestamp,
        models: &Models,
    ) {
        if at >= self.activity.size.as_of {
            let next =
                LlmCall { model: Some(model.to_owned()), context_window: window, ..LlmCall::default() };
            self.update_model(&next, models);
        }
    }

    fn update_model(&mut self, call: &LlmCall, models: &Models) {
        if let Some(model) = self.identity.model.labelled(&self.identity.labels) {
            self.identity.edit().model = model;
        }
        if let Some(model) = models.update(&self.identity.model, call) {
            if self.identity.model.is_another(model.name.as_deref()) {
                let Activity { cache, generation, .. } = &mut self.activity;
                cache.change_model();
                generation.carrying = generation.carrying.map(|old| Carrying::starting_at(old.first_prompt));
            }
            self.identity.edit().model = model;
        }
    }

    pub fn learn(&mut self, lesson: Lesson, models: &Models) {
        if let Some(model) = models.learn(&self.identity.model, lesson) {
            self.identity.edit().model = model;
        }
    }
}
