//! The ways a context goes wrong, each as a risk from 0 to 1, or None without the evidence.

use super::{either, progress};
use crate::domain::report::Patterns;
use crate::domain::units::{Tokens, round};
use crate::scoring::context::{Context, Cycle, Fault};
use crate::scoring::models::Model;
use crate::scoring::settings;

/// Any poison, or any loop, is at least half of the risk.
const PRESENT: f64 = 0.5;
/// The poison has gone, but the errors go on.
const AFTERMATH: f64 = 0.3;
/// Further repeats after which a loop is as bad as it gets.
const HOPELESS_REPEATS: f64 = 5.0;
/// Returns to an earlier task at which confusion is half of its worst.
const CONFUSING_RETURNS: f64 = 2.0;

pub fn measure(context: &Context, model: &Model, rules: &settings::Patterns) -> Patterns {
    let tokens = context.activity.size.tokens.get();
    let utilization = tokens / model.window.get();
    let crowded = if utilization > *rules.utilization_threshold { utilization } else { 0.0 };
    let (onset, severe) = model.curve.pattern_thresholds;
    let poisoning = poisoning(context, rules);
    let score = 1.0
        - crowded * *rules.utilization_weight
        - progress(tokens, onset.get(), severe.get()) * *rules.degradation_weight
        - poisoning.unwrap_or(0.0) * *rules.poisoning_weight;

    let rounded = |risk: Option<f64>| risk.map(|risk| round(risk, 4));
    Patterns {
        score: round(score.max(0.0), 4),
        lost_in_middle: rounded(lost_in_middle(context, model)),
        poisoning: rounded(poisoning),
        distraction: rounded(distraction(context)),
        confusion: rounded(confusion(context)),
        clash: rounded(clash(context)),
        looping: rounded(looping(context, rules)),
    }
}

/// The length that positions are measured against.
pub fn extent(context: &Context) -> Tokens {
    context.activity.size.projected().max(context.chunks.index().positions.end())
}

/// How deep in the middle a position is: 0 at either end, 1 half-way.
pub fn depth(position: Tokens, extent: Tokens) -> f64 {
    position.share_of(extent).map_or(0.0, |share| 4.0 * share * (1.0 - share))
}

/// The weighted mean `depth` of important chunks, which counts in full from the onset.
fn lost_in_middle(context: &Context, model: &Model) -> Option<f64> {
    let [weight, first, second] = context.chunks.index().positions.moments().map(|sum| sum as f64);
    let extent = extent(context).get();
    (weight > 0.0 && extent > 0.0).then(|| {
        let depth = 4.0 * (first / extent - second / (extent * extent)) / weight;
        depth.clamp(0.0, 1.0) * progress(extent, 0.0, model.curve.onset.get())
    })
}

pub fn errors_persist(context: &Context, rules: &settings::Patterns) -> bool {
    let errors = context.activity.generation.errors_since_flag;
    errors.is_some_and(|errors| errors >= rules.persistent_errors)
}

fn poisoning(context: &Context, rules: &settings::Patterns) -> Option<f64> {
    let index = context.chunks.index();
    match index.poisoned.tokens.share_of(index.tokens) {
        Some(share) if share > 0.0 => Some(either(PRESENT, share)),
        _ if errors_persist(context, rules) => Some(AFTERMATH),
        share => share.or(context.activity.generation.errors_since_flag.map(|_| 0.0)),
    }
}

fn duplicated(context: &Context) -> Option<f64> {
    let index = context.chunks.index();
    index.faulty(Fault::Duplicate).share_of(index.comparable)
}

/// Distraction without what was inferred from text: duplicates, and what producers call irrelevant.
pub fn proven_distraction(context: &Context) -> f64 {
    let irrelevant = context.chunks.index().stated.irrelevant_share();
    either(irrelevant.unwrap_or(0.0), duplicated(context).unwrap_or(0.0))
}

fn distraction(context: &Context) -> Option<f64> {
    let irrelevant = context.relevant_share().map(|share| 1.0 - share);
    [irrelevant, duplicated(context)].into_iter().flatten().reduce(either)
}

/// Rises with each return to an earlier task, and with the share that the other tasks hold.
fn confusion(context: &Context) -> Option<f64> {
    let index = context.chunks.index();
    let (mut total, mut largest, mut run) = (Tokens::ZERO, Tokens::ZERO, (0, Tokens::ZERO));
    // Origins are in order of task, so a task's stages come together.
    for (origin, held) in &index.origins {
        let earlier = if run.0 == origin.task { run.1 } else { Tokens::ZERO };
        run = (origin.task, earlier + held.tokens);
        largest = largest.max(run.1);
        total += held.tokens;
    }
    let mixed = progress((total - largest).share_of(total)?, 0.0, 0.5);
    let returns = f64::from(index.task_returns);
    Some(mixed * returns / (returns + CONFUSING_RETURNS))
}

fn clash(context: &Context) -> Option<f64> {
    let index = context.chunks.index();
    index.faulty(Fault::Outdated).share_of(index.tokens).filter(|_| index.editions > 0)
}

/// The cycle that the agent is caught in, and its repeats beyond those that make it a loop.
pub fn current_loop(context: &Context, rules: &settings::Patterns) -> Option<(Cycle, u32)> {
    let cycle = context.cycle()?;
    let needed = if cycle.is_a_wait && cycle.active_seconds < rules.wait_seconds.into() {
        rules.wait_repeats
    } else if cycle.may_be_a_poll || cycle.is_a_wait {
        rules.poll_repeats
    } else {
        rules.cycle_repeats
    };
    Some((cycle, cycle.repeats.checked_sub(needed)?))
}

fn looping(context: &Context, rules: &settings::Patterns) -> Option<f64> {
    context.cycle()?;
    let risk = |(_, beyond)| either(PRESENT, progress(f64::from(beyond), 0.0, HOPELESS_REPEATS));
    Some(current_loop(context, rules).map_or(0.0, risk))
}
