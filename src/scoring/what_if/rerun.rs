//! One session, run again beside its record.

use super::Simulation;
use crate::domain::cost::Charge;
use crate::domain::event::{Body, Compacted, FinishReason, LlmCall, ToolCall, Usage};
use crate::domain::report::{Compaction, LimitSource, Report, WindowSource};
use crate::domain::units::Tokens;

/// A call that read this share of the prompt before it had the whole conversation in the cache.
const WARM: f64 = 0.9;

#[derive(Default)]
pub struct Rerun {
    /// The latest prompt in the record, and in the rerun.
    recorded: Tokens,
    size: Tokens,
    /// The output and tool results since then.
    step: Tokens,
    first_prompt: Tokens,
    /// The first prompt after the latest recorded compaction.
    compacted_prompt: Option<Tokens>,
    /// Whether the latest recorded call read from a cache or wrote to one.
    caches: bool,
    mid_task: Option<bool>,
    /// Whether the rerun has compacted since its latest call.
    is_cold: bool,
    /// Whether the latest call was far smaller than the one before, which only the next can explain.
    has_fallen: bool,
    /// The size of the latest recorded refusal, if the rerun was too small to be refused.
    refused_at: Option<Tokens>,
    /// A recorded compaction that no call has followed yet.
    pending: Option<Pending>,
    /// Where the agent compacted by itself in the record, while the rerun was still short of that.
    own_limit: Option<Tokens>,
}

#[derive(Clone, Copy, PartialEq)]
enum Pending {
    Kept,
    Avoided,
}

impl Rerun {
    pub fn take(&mut self, report: &Report, simulation: &mut Simulation) {
        let result_tokens = report.cost.tokens_by_tool.values().copied().sum();
        if result_tokens > Tokens::ZERO {
            self.step += result_tokens;
            self.mid_task = Some(true);
            let results = ToolCall { tool: "tools".into(), result_tokens, ..ToolCall::default() };
            self.tell(report, Body::ToolCall(results), simulation);
        }
        if let Some(compaction) = &report.compaction {
            self.recorded_compaction(report, compaction, simulation);
        }
        let call = report.cost.charges.last().filter(|charge| charge.calls == 1);
        if report.error.as_deref() == Some(LlmCall::OVERFLOW) && self.size < self.recorded {
            simulation.totals.overflows -= 1;
            self.refused_at = Some(self.recorded + self.step);
        } else if let Some(charge) = call.filter(|charge| self.carries_conversation(report, charge)) {
            self.call(report, charge, simulation);
        }
        if report.session.is_some() {
            simulation.tell(report, Body::SessionEnded { outcome: None });
            *self = Self::default();
        }
    }

    /// A side call, a late one and a failed one leave the context's size as it was.
    fn carries_conversation(&self, report: &Report, charge: &Charge) -> bool {
        let size = report.context.tokens;
        let has_grown = size != self.recorded && self.pending.is_none() && charge.input_tokens > size;
        report.error.is_none() && size > Tokens::ZERO && (size == charge.input_tokens || has_grown)
    }

    /// A person's compaction happens in any case. Any other is avoided if the rerun is smaller.
    fn recorded_compaction(&mut self, report: &Report, compaction: &Compaction, simulation: &mut Simulation) {
        let by_a_person = compaction.forced == Some(false) && compaction.recommendation_id.is_none();
        if self.size < self.recorded && !by_a_person {
            if compaction.forced != Some(false) {
                self.own_limit = Some(self.recorded + self.step);
            }
            self.pending = Some(Pending::Avoided);
        } else {
            simulation.totals.compact(compaction.mid_task);
            simulation.tell(
                report,
                Body::Compacted(Compacted { forced: compaction.forced, ..Compacted::default() }),
            );
            self.pending = Some(Pending::Kept);
        }
    }

    fn call(&mut self, report: &Report, charge: &Charge, simulation: &mut Simulation) {
        let recorded = report.context.tokens;
        let falls = recorded <= self.recorded.times(*simulation.rules.scoring.size.fall);
        self.has_fallen = falls && self.pending.is_none() && !self.has_fallen;
        if self.has_fallen {
            return;
        }
        if self.first_prompt == Tokens::ZERO {
            self.first_prompt = recorded;
        }
        let (growth, pending) = (recorded - self.recorded, self.pending.take());
        if pending.is_some() {
            self.compacted_prompt = Some(recorded);
        }
        let size = |rerun: &Self| match pending {
            Some(Pending::Kept) => recorded,
            Some(Pending::Avoided) => rerun.size + rerun.step,
            None => (rerun.size + growth - (rerun.recorded - recorded))
                .max(rerun.size.min(rerun.first_prompt).min(recorded)),
        };
        if size(self) > recorded && self.own_limit.is_some_and(|limit| size(self) >= limit) {
            simulation.totals.overflows +=
                u64::from(self.refused_at.is_some_and(|limit| size(self) >= limit));
            self.compact(report, Compacted { forced: Some(true), ..Compacted::default() }, simulation);
        }
        let size = size(self);

        let was = usage(charge);
        let is = match pending {
            Some(Pending::Kept) => was,
            _ => resized(was, was.input_tokens + size - recorded, self.cache_read(was, pending, simulation)),
        };
        let ratio = match (simulation.price(report, was), simulation.price(report, is)) {
            (Some(was), Some(is)) if was > 0.0 => is / was,
            _ => (is.input_tokens + is.output_tokens).get() / (was.input_tokens + was.output_tokens).get(),
        };
        simulation.totals.pay(charge.usd.unwrap_or_default() * (ratio - 1.0));

        (self.recorded, self.size, self.step) = (recorded, size, was.output_tokens);
        (self.is_cold, self.mid_task) = (false, report.context.mid_task);
        self.caches = was.cache_read_tokens + was.cache_write_tokens > Tokens::ZERO;
        self.tell(
            report,
            Body::LlmCall(call(report, Usage { context_tokens: Some(size), ..is })),
            simulation,
        );
    }

    /// What the rerun's call finds in the cache, where the recorded one had `was`.
    fn cache_read(&self, was: Usage, pending: Option<Pending>, simulation: &Simulation) -> Tokens {
        let read = was.cache_read_tokens;
        if self.is_cold {
            read.min(self.first_prompt).min(simulation.rules.scoring.size.most_fixed_tokens)
        } else if pending == Some(Pending::Avoided) && self.caches {
            self.size
        } else if read >= self.recorded.times(WARM) {
            read + self.size - self.recorded
        } else {
            read
        }
    }

    /// Tells the engine, and obeys it at once.
    fn tell(&mut self, report: &Report, body: Body, simulation: &mut Simulation) {
        if let recommendation_id @ Some(_) = simulation.tell(report, body) {
            self.compact(report, Compacted { recommendation_id, ..Compacted::default() }, simulation);
        }
    }

    /// A compaction that the record doesn't have. One that would free nothing isn't made.
    fn compact(&mut self, report: &Report, compacted: Compacted, simulation: &mut Simulation) {
        let scoring = &simulation.rules.scoring;
        let left = self.compacted_prompt.unwrap_or(scoring.compacted_size(self.first_prompt));
        let after = left + scoring.cost.reread_tokens;
        if after >= self.size || self.pending == Some(Pending::Kept) {
            return;
        }
        let summary = Usage {
            input_tokens: self.size + self.step,
            cache_read_tokens: if self.caches { self.size } else { Tokens::ZERO },
            output_tokens: scoring.cost.summary_tokens,
            ..Usage::default()
        };
        let price = simulation.price(report, summary);
        simulation.totals.pay(price.unwrap_or_default());
        simulation.totals.unpriced_calls += u64::from(price.is_none());
        simulation.totals.compact(self.mid_task);
        simulation.tell(report, Body::Compacted(Compacted { tokens_after: Some(after), ..compacted }));
        (self.size, self.is_cold) = (after, true);
    }
}

fn usage(charge: &Charge) -> Usage {
    let Charge {
        input_tokens,
        cache_read_tokens,
        cache_write_tokens,
        cache_write_1h_tokens,
        output_tokens,
        ..
    } = *charge;
    Usage {
        input_tokens,
        cache_read_tokens,
        cache_write_tokens,
        cache_write_1h_tokens,
        output_tokens,
        ..Usage::default()
    }
}

/// What isn't read is written to the cache in the same proportions as in `was`.
fn resized(was: Usage, input_tokens: Tokens, read: Tokens) -> Usage {
    let factor = (input_tokens - read).share_of(was.input_tokens - was.cache_read_tokens).unwrap_or(0.0);
    Usage {
        input_tokens,
        cache_read_tokens: read.min(input_tokens),
        cache_write_tokens: was.cache_write_tokens.times(factor),
        cache_write_1h_tokens: was.cache_write_1h_tokens.times(factor),
        ..was
    }
}

/// The event for a call, with what the recorded events said of the window. The rest follows from the rules.
fn call(report: &Report, usage: Usage) -> LlmCall {
    use WindowSource::*;
    let model = &report.model;
    let reserves = model.limit_source == Some(LimitSource::ReservedOutput);
    LlmCall {
        model: model.name.clone(),
        usage,
        context_window: matches!(model.window_source, Flag | Event | Refusal | Hub)
            .then_some(model.context_window),
        max_output_tokens: reserves.then(|| model.context_window - model.limit()),
        finish_reason: report
            .context
            .mid_task
            .map(|mid_task| if mid_task { FinishReason::ToolCalls } else { FinishReason::Stop }),
        ..LlmCall::default()
    }
}
