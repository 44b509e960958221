//! Advice to compact because it pays. Carrying a token costs on every call, while compacting costs a
//! summary, a cold cache and some reading again.

use super::{Detector, Evidence, Finding, Remedy, counted, size};
use crate::domain::event::{Compacted, Usage};
use crate::domain::report::{Action, Priority, Signal};
use crate::domain::units::{Tokens, round};
use crate::scoring::context::Context;

pub const COST: Detector = Detector { signal: Signal::Cost, find, reason, remedy };

/// What compacting now would come to, if the session makes as many calls again as it has since it last compacted.
struct Estimate {
    /// The context straight after it.
    target: Tokens,
    /// What later calls would no longer carry, and what carrying that would cost.
    excess: Tokens,
    carrying_usd: f64,
    compacting_usd: f64,
}

impl Estimate {
    fn of(Evidence { context, health, params, .. }: &Evidence) -> Option<Self> {
        let (activity, projected, scoring) = (&context.activity, health.forecast.projected, params.scoring);
        let carrying = activity.generation.carrying?;
        let target = match activity.generation.number {
            0 => scoring.compacted_size(carrying.first_prompt).max(context.fixed_tokens()),
            _ => carrying.first_prompt,
        };
        let after = target + scoring.cost.reread_tokens;
        if after > projected.times(*scoring.size.fall) {
            return None;
        }
        let rates = params.models.prices_for(&context.identity.model)?.rates(context.now(), projected);
        let summary = Usage {
            input_tokens: projected,
            cache_read_tokens: activity.cache.holds().min(projected),
            output_tokens: scoring.cost.summary_tokens,
            ..Usage::default()
        };
        let new =
            (after - context.fixed_tokens()).min(scoring.cost.restored_tokens + scoring.cost.reread_tokens);
        Some(Self {
            target,
            excess: projected - after,
            carrying_usd: carrying.dollars(projected - after),
            compacting_usd: rates.dollars(summary) + activity.cache.dollars_to_fill(new, rates),
        })
    }

    fn saving_usd(&self) -> f64 {
        self.carrying_usd - self.compacting_usd
    }
}

fn find(evidence: &Evidence) -> Option<Finding> {
    let (activity, rules) = (&evidence.context.activity, &evidence.params.scoring.cost);
    let estimate = Estimate::of(evidence)?;
    if activity.size.has_just_fallen() || estimate.saving_usd() <= 0.0 {
        return None;
    }
    let payback = if activity.turn.mid_task == Some(false) { rules.payback } else { rules.mid_task_payback };
    let is_wanted = evidence.params.cost_advice;
    let finding = Finding {
        priority: if is_wanted { Priority::Medium } else { Priority::Low },
        ..evidence.finding(Signal::Cost, Action::CompactContext, Tokens::ZERO)
    };
    let finding = evidence.past(estimate.carrying_usd, payback * estimate.compacting_usd, finding)?;
    // One order to compact is enough.
    Some(Finding { worthwhile: is_wanted && !size::presses(evidence), ..finding })
}

pub fn saving_usd(evidence: &Evidence) -> Option<f64> {
    Estimate::of(evidence).map(|estimate| round(estimate.saving_usd(), 4))
}

fn reason(evidence: &Evidence, _: &Finding, _: &Remedy) -> String {
    let estimate = Estimate::of(evidence).expect("it was found from this evidence");
    let calls = evidence.context.activity.generation.carrying.map_or(0, |carrying| carrying.calls);
    format!(
        "Compacting costs about {}, and takes {} tokens off every later call. If the session goes on as long \
         again, for {}, that saves about {}.",
        dollars(estimate.compacting_usd),
        estimate.excess,
        counted(calls, "call"),
        dollars(estimate.saving_usd()),
    )
}

fn dollars(amount: f64) -> String {
    if amount < 0.1 { format!("${amount:.3}") } else { format!("${amount:.2}") }
}

/// It names no chunks to evict, since the price that was weighed is a summary's.
fn remedy(evidence: &Evidence, finding: &Finding) -> Remedy {
    let target = Estimate::of(evidence).map(|estimate| estimate.target);
    let act = |context: &mut Context, _: &[String]| {
        let compacted = Compacted { tokens_after: target, ..Compacted::default() };
        context.compact(&compacted, context.now(), None, evidence.params.scoring);
    };
    let mut remedy = Remedy::tried(evidence, finding, [], act);
    remedy.target = target;
    remedy
}
