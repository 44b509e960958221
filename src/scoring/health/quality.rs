//! Density, contamination and freshness, after cq-engine's Context Health Score.

use crate::domain::event::Kind;
use crate::domain::report::{Inferred, Quality};
use crate::domain::units::{Tokens, round};
use crate::scoring::context::{Context, Held};
use crate::scoring::settings;

pub fn measure(context: &Context, rules: &settings::Quality) -> Quality {
    let (index, size) = (context.chunks.index(), &context.activity.size);
    let known = context.chunks.tokens();
    let tokens = size.projected().max(known);
    let insufficient_context = tokens < rules.least_tokens;

    let density = if tokens == Tokens::ZERO {
        Some(0.0)
    } else {
        context.relevant_share().filter(|_| !insufficient_context)
    };
    let contamination_score = contamination(context).map(|share| 1.0 - share);
    let stated_freshness = index.ages.freshness(context.now());
    let freshness = stated_freshness.or_else(|| index.reads.ages.freshness(context.now()));
    let inferred = Inferred {
        density: density.is_some() && index.inferred.tokens > Tokens::ZERO,
        contamination_score: contamination_score.is_some() && context.infers_tasks(),
        freshness: freshness.is_some() && stated_freshness.is_none(),
    };

    let parts = [
        (density, rules.density_weight),
        (contamination_score, rules.contamination_weight),
        (freshness, rules.freshness_weight),
    ];
    let measured = parts.iter().filter_map(|(value, weight)| Some(((*value)?, **weight)));
    let (sum, weight) =
        measured.fold((0.0, 0.0), |(sum, total), (value, weight)| (sum + value * weight, total + weight));
    let rounded = |value: Option<f64>| value.map(|value| round(value, 4));
    Quality {
        score: rounded((weight > 0.0).then(|| sum / weight)),
        density: rounded(density),
        contamination_score: rounded(contamination_score),
        freshness: rounded(freshness),
        insufficient_context,
        coverage: rounded(known.share_of(tokens)),
        inferred: (inferred != Inferred::default()).then_some(inferred),
    }
}

/// What the score and the advice go by. An agent knows its own edits, so a read counts only by its age.
pub fn staleness(context: &Context, quality: &Quality) -> Option<f64> {
    let freshness = match quality.inferred {
        Some(Inferred { freshness: true, .. }) => {
            context.chunks.index().reads.ages.freshness_by_age(context.now())
        }
        _ => quality.freshness,
    };
    Some(1.0 - freshness?)
}

/// Tokens from another task or stage that didn't come through a gate.
pub fn foreign(context: &Context) -> Held {
    let current = context.origin();
    let origins = context.chunks.index().origins.iter();
    let foreign = origins.filter(|(origin, _)| current.is_some_and(|now| origin.is_foreign_to(now)));
    foreign.map(|(_, held)| *held).sum()
}

fn contamination(context: &Context) -> Option<f64> {
    let index = context.chunks.index();
    let task = context.identity.task.as_ref();
    // Prompts alone can't show that a task has changed.
    let prompts = if context.infers_tasks() { index.of_kind(Kind::Task) } else { Tokens::ZERO };
    if task.is_none() && index.tagged <= prompts {
        return None;
    }
    let judged = index.tagged + index.of_kind(Kind::System) + index.of_kind(Kind::Tools);
    let nothing_came_before = task.is_some_and(|task| task.first);
    foreign(context).tokens.share_of(judged).or(nothing_came_before.then_some(0.0))
}
