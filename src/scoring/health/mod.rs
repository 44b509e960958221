//! Three lenses on a context, and the headline score that is drawn from them.

pub mod capacity;
mod headline;
pub mod patterns;
pub mod quality;

pub use headline::{CRITICAL, Forecast, HIGH, Headline};

use crate::domain::report::{Capacity, Patterns, Quality, Signal};
use crate::scoring::context::Context;
use crate::scoring::models::{Model, Models};
use crate::scoring::settings::Scoring;

/// What a context is judged against.
#[derive(Clone, Copy)]
pub struct ScoringParams<'a> {
    pub scoring: &'a Scoring,
    pub models: &'a Models,
    pub model: Model,
    pub lead_calls: f64,
    pub cost_advice: bool,
}

#[derive(Debug, Clone)]
pub struct Health {
    pub capacity: Capacity,
    pub quality: Quality,
    pub patterns: Patterns,
    pub forecast: Forecast,
    pub headline: Headline,
}

impl Health {
    /// Takes the same time however many chunks there are.
    pub fn of(context: &Context, params: ScoringParams) -> Self {
        let ScoringParams { scoring, model, .. } = params;
        let (size, generation) = (&context.activity.size, &context.activity.generation);
        let minutes = generation.active_minutes();
        let capacity =
            capacity::measure(size.tokens, generation.tool_calls, minutes, &model.curve, &scoring.capacity);
        let quality = quality::measure(context, &scoring.quality);
        let patterns = patterns::measure(context, &model, &scoring.patterns);
        let forecast = Forecast::of(context, params);
        let headline = Headline::of(context, &forecast, &quality, &patterns, params);
        Self { capacity, quality, patterns, forecast, headline }
    }
}

/// Whether a signal rests on inference, and not on tags, counts or exact copies.
pub fn is_inferred(signal: Signal, context: &Context, quality: &Quality) -> bool {
    match signal {
        Signal::Contamination | Signal::Confusion => context.infers_tasks(),
        Signal::Staleness => quality.inferred.is_some_and(|inferred| inferred.freshness),
        // Nothing shows that what is waited for will never end.
        Signal::Loop => context.cycle().is_some_and(|cycle| cycle.is_a_wait),
        _ => false,
    }
}

/// How far `x` has come from `from` to `to`, from 0 to 1.
fn progress(x: f64, from: f64, to: f64) -> f64 {
    if x >= to { 1.0 } else { ((x - from) / (to - from).max(f64::MIN_POSITIVE)).max(0.0) }
}

/// The chance of either of two independent risks.
fn either(a: f64, b: f64) -> f64 {
    1.0 - (1.0 - a) * (1.0 - b)
}
