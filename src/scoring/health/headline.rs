//! The headline score. Each signal takes a share of what the others leave, so none is averaged away.

use super::{ScoringParams, either, is_inferred, patterns, progress, quality};
use crate::domain::event::Kind;
use crate::domain::report::{Patterns, Quality, Signal, Status};
use crate::domain::units::{Tokens, round};
use crate::scoring::context::{Context, Fault};

/// The penalties that alone take a score out of `healthy`, and into `critical`. Priorities use the
/// same two, which is why status and advice agree.
pub const HIGH: f64 = 0.2;
pub const CRITICAL: f64 = 0.6;
/// The most that size can cost when the limit is only a guess, or passing it fails no call.
const SHORT_OF_FAILURE: f64 = 0.5;
/// The cost of a context a quarter over its window, or one that the provider refused.
const OVERFLOWED: f64 = 0.8;
/// A smaller penalty limits nothing worth naming.
const NOTICEABLE: f64 = 0.05;

/// The next call, against the limit.
#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub projected: Tokens,
    /// The growth to be ready for.
    pub reach: Tokens,
    /// The calls that the agent may begin before we hear of them.
    pub unseen_calls: f64,
    pub calls_until_full: Option<u32>,
}

impl Forecast {
    pub(super) fn of(context: &Context, params: ScoringParams) -> Self {
        let (size, limit, rules) = (&context.activity.size, params.model.limit, &params.scoring.size);
        let projected = size.projected();
        let step = size.largest_step().max(limit.times(*rules.least_step));
        let unseen_calls = context.unseen_calls(rules.export_seconds);
        let reach = step.times(params.lead_calls) + size.mean_step().times(unseen_calls);
        let full = projected >= limit || size.refused;
        let calls = (limit - projected).0.checked_div(size.mean_step().0);
        Self {
            projected,
            // However large the steps, a context no larger than half its limit has little to give.
            reach: reach.min(limit.times(0.5)).max(Tokens(1)),
            unseen_calls,
            calls_until_full: if full { Some(0) } else { calls.map(|n| n.try_into().unwrap_or(u32::MAX)) },
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Headline {
    penalties: [f64; Signal::ALL.len()],
}

impl Headline {
    pub(super) fn of(
        context: &Context,
        forecast: &Forecast,
        quality: &Quality,
        risks: &Patterns,
        params: ScoringParams,
    ) -> Self {
        let weights = &params.scoring.headline;
        let index = context.chunks.index();
        // Good runs reread, repeat and move on. Weighing that as length is weighed keeps a large share of a
        // small context from costing more than a long context does.
        let bulk = |tokens: Tokens| tokens.get() / (tokens + weights.length_half_tokens).get();
        let material = |tokens: Tokens, ordinary: Tokens| {
            either(progress((tokens - ordinary).get(), 0.0, weights.material_tokens.get()), bulk(ordinary))
        };
        let inferred = |signal| is_inferred(signal, context, quality);
        let risk = |risk: Option<f64>| risk.unwrap_or(0.0);
        let shortfall = |score: Option<f64>| score.map_or(0.0, |score| 1.0 - score);
        let distracting =
            index.faulty(Fault::Duplicate) + index.stated.tokens.times(risk(index.stated.irrelevant_share()));

        let penalty = |signal| match signal {
            Signal::Overflow => overflow(context, forecast, params),
            Signal::Degradation => degradation(forecast.projected, params),
            Signal::Fatigue => *weights.fatigue * fatigue(context, params),
            // It comes with overflow or degradation, which already cost.
            Signal::Thrash => 0.0,
            // Money is no part of health.
            Signal::Cost => 0.0,
            Signal::Loop => *weights.looping * risk(risks.looping),
            Signal::Poisoning => *weights.poisoning * risk(risks.poisoning),
            Signal::Confusion if inferred(signal) => {
                *weights.confusion * risk(risks.confusion) * bulk(quality::foreign(context).tokens)
            }
            Signal::Confusion => *weights.confusion * risk(risks.confusion),
            Signal::LostInMiddle => *weights.lost_in_middle * risk(risks.lost_in_middle),
            Signal::Staleness if inferred(signal) => {
                *weights.inferred_staleness
                    * risk(quality::staleness(context, quality))
                    * bulk(index.of_kind(Kind::ToolResult))
            }
            Signal::Staleness => *weights.staleness * shortfall(quality.freshness),
            Signal::Clash => {
                let rereads = index.faults.tokens_from_tools(Fault::Outdated);
                *weights.clash * risk(risks.clash) * material(index.faulty(Fault::Outdated), rereads)
            }
            Signal::Contamination => {
                let foreign = quality::foreign(context).tokens;
                let guessed = if inferred(signal) { foreign } else { Tokens::ZERO };
                *weights.contamination * shortfall(quality.contamination_score) * material(foreign, guessed)
            }
            Signal::Distraction => {
                let repeats = index.faults.tokens_from_tools(Fault::Duplicate);
                either(
                    *weights.distraction
                        * patterns::proven_distraction(context)
                        * material(distracting, repeats),
                    *weights.inferred_distraction * bulk(context.unused_tokens()),
                )
            }
        };
        let mut penalties = [0.0; Signal::ALL.len()];
        for signal in Signal::ALL {
            let most = if inferred(*signal) { *weights.most_inferred } else { 1.0 };
            penalties[*signal as usize] = penalty(*signal).min(most);
        }
        Self { penalties }
    }

    pub fn penalty(&self, signal: Signal) -> f64 {
        self.penalties[signal as usize]
    }

    pub fn without(mut self, signal: Signal) -> Self {
        self.penalties[signal as usize] = 0.0;
        self
    }

    pub fn score(&self) -> f64 {
        // Overflow and degradation are two views of one size, so only the worse of them counts.
        let overflow_is_worse = self.penalty(Signal::Overflow) > self.penalty(Signal::Degradation);
        let counted = self.without(if overflow_is_worse { Signal::Degradation } else { Signal::Overflow });
        round(counted.penalties.iter().fold(100.0, |score, penalty| score * (1.0 - penalty)), 1)
    }

    pub fn status(&self) -> Status {
        Status::of(self.score())
    }

    pub fn limiting_signal(&self) -> Option<Signal> {
        let urgent = self.penalty(Signal::Overflow) >= HIGH;
        let worst = Signal::ALL.iter().copied().max_by(|a, b| self.penalty(*a).total_cmp(&self.penalty(*b)));
        let worst = worst.filter(|signal| self.penalty(*signal) >= NOTICEABLE)?;
        Some(if urgent && worst == Signal::Degradation { Signal::Overflow } else { worst })
    }
}

/// Falls gently from the first tokens, as published curves do, then through the model's own marks.
fn degradation(tokens: Tokens, ScoringParams { scoring, model, .. }: ScoringParams) -> f64 {
    let weights = &scoring.headline;
    let length = *weights.length * tokens.get() / (tokens + weights.length_half_tokens).get();
    let marks = [
        (0.0, 0.0),
        (model.curve.onset.get(), *weights.onset),
        (model.curve.danger_zone.get(), *weights.danger_zone),
        (model.window.get(), if model.source.is_a_guess() { SHORT_OF_FAILURE } else { CRITICAL }),
    ];
    either(length, along(&marks, tokens.get()))
}

fn overflow(context: &Context, forecast: &Forecast, ScoringParams { model, .. }: ScoringParams) -> f64 {
    if context.activity.size.refused {
        return OVERFLOWED;
    }
    let (limit, reach) = (model.limit.get(), forecast.reach.get());
    let ceiling = |penalty| if model.fails_past_limit() { penalty } else { SHORT_OF_FAILURE };
    let marks = [
        (limit - 2.0 * reach, 0.0),
        (limit - reach, HIGH),
        (limit, ceiling(CRITICAL)),
        (limit * 1.25, ceiling(OVERFLOWED)),
    ];
    along(&marks, forecast.projected.get())
}

/// From 0 to 1. Tool calls are left out, since what they add is already counted as length.
fn fatigue(context: &Context, ScoringParams { scoring, .. }: ScoringParams) -> f64 {
    let [short, _, long] = scoring.capacity.minutes;
    progress(context.activity.generation.active_minutes(), short, long)
}

/// The line through `marks`, flat beyond its ends.
fn along(marks: &[(f64, f64)], x: f64) -> f64 {
    let rises = marks.windows(2).map(|pair| {
        let [(x0, y0), (x1, y1)] = [pair[0], pair[1]];
        (y1 - y0).max(0.0) * progress(x, x0, x1)
    });
    // Rounded so that a mark is reached exactly, not missed by the last bit.
    round(rises.sum(), 9)
}
