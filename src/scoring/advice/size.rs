//! Advice about how large a context is and how long it has run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Detector, Evidence, Finding, Remedy, counted, eviction, percent};
use crate::domain::event::{Compacted, Kind};
use crate::domain::report::{Action, Level, LimitSource, Priority, Signal, WindowSource};
use crate::domain::units::Tokens;
use crate::scoring::context::Context;

pub const OVERFLOW: Detector =
    Detector { signal: Signal::Overflow, find: overflow, reason: overflow_reason, remedy: compaction };

fn overflow(evidence: &Evidence) -> Option<Finding> {
    let (activity, model, forecast) =
        (&evidence.context.activity, evidence.params.model, evidence.health.forecast);
    let finding =
        |action, priority| Finding { priority, ..evidence.finding(Signal::Overflow, action, Tokens::ZERO) };
    if activity.size.refused {
        let compaction_failed = activity.generation.number > 0 && activity.size.calls == 0;
        let action = if compaction_failed { Action::ImmediateContextReset } else { Action::CompactContext };
        return Some(finding(action, Priority::Critical));
    }
    let finding = if model.limit_is_a_guess() {
        finding(Action::PlanCompaction, Priority::Medium)
    } else if forecast.projected >= model.limit && model.fails_past_limit() {
        finding(Action::CompactContext, Priority::Critical)
    } else {
        finding(Action::CompactContext, Priority::High)
    };
    evidence
        .past((forecast.projected + forecast.reach).get(), model.limit.get(), finding)
        .filter(|_| size_is_known(evidence))
}

fn overflow_reason(evidence: &Evidence, _: &Finding, _: &Remedy) -> String {
    let (size, model, forecast) =
        (&evidence.context.activity.size, evidence.params.model, evidence.health.forecast);
    let (projected, limit) = (forecast.projected, limit_phrase(evidence));
    if size.refused {
        return format!("The provider refused the last call as too long, at about {projected} tokens.");
    }
    if projected >= model.limit {
        let outcome = if model.fails_past_limit() { "won't fit" } else { "is past" };
        return format!("The next call would send about {projected} tokens, which {outcome} {limit}.");
    }
    let mut reason = format!("After the next call {} tokens are left of {limit}", model.limit - projected);
    if size.largest_step() > Tokens::ZERO {
        reason += &format!(", and recent calls have added up to {} each", size.largest_step());
    }
    if forecast.unseen_calls > 0.0 {
        let calls = counted(forecast.unseen_calls as u64, "more call");
        reason += &format!(". At this pace, {calls} may begin before the next spans are exported");
    }
    reason + "."
}

/// The limit, and where it comes from.
fn limit_phrase(evidence: &Evidence) -> String {
    let model = evidence.params.model;
    let (limit, window) = (model.limit, window_phrase(evidence));
    let harness = model.harness.map_or("the agent", |harness| &harness.name);
    match model.limit_source {
        None => window,
        Some(LimitSource::ReservedOutput) => format!("the {limit} that reserved output leaves of {window}"),
        Some(LimitSource::Harness) => {
            format!("the {limit} at which {harness} compacts by itself in {window}")
        }
        Some(LimitSource::Compaction) => format!("the {limit} at which {harness} has compacted by itself"),
        Some(LimitSource::Refusal) => format!("the {limit} that a refusal named"),
        Some(LimitSource::Truncation) => format!("the {limit} to which the server cuts prompts in silence"),
    }
}

pub const DEGRADATION: Detector = Detector {
    signal: Signal::Degradation,
    find: |evidence| {
        degradation(evidence).filter(|_| overflow(evidence).is_none() && thrash(evidence).is_none())
    },
    reason: |evidence, finding, _| {
        let (curve, tokens) = (evidence.params.model.curve, evidence.health.forecast.projected);
        let place = if finding.firm { "past" } else { "near" };
        let (name, mark) = if finding.action == Action::CompactContext {
            ("danger zone", curve.danger_zone)
        } else {
            ("onset of degradation", curve.onset)
        };
        format!(
            "At {tokens} tokens the context is {place} the {name}, {mark} in {}.",
            window_phrase(evidence)
        )
    },
    remedy: compaction,
};

fn degradation(evidence: &Evidence) -> Option<Finding> {
    let (curve, tokens) = (evidence.params.model.curve, evidence.health.forecast.projected);
    let past = |mark: Tokens, action, priority| {
        let finding = Finding { priority, ..evidence.finding(Signal::Degradation, action, Tokens::ZERO) };
        evidence.past(tokens.get(), mark.get(), finding)
    };
    // A policy that takes cost advice wants its compactions between turns.
    let can_wait = evidence.params.cost_advice && evidence.context.activity.turn.will_end();
    past(curve.danger_zone, Action::CompactContext, Priority::High)
        .filter(|_| !evidence.params.model.source.is_a_guess() && !can_wait)
        .or_else(|| past(curve.onset, Action::PlanCompaction, Priority::Medium))
        .filter(|_| size_is_known(evidence))
}

/// Whether the context's size alone calls for a compaction.
pub fn presses(evidence: &Evidence) -> bool {
    overflow(evidence).or_else(|| degradation(evidence)).is_some_and(|size| size.priority >= Priority::High)
}

fn size_is_known(evidence: &Evidence) -> bool {
    let activity = &evidence.context.activity;
    let model_is_yet_to_be_named =
        activity.ledger.llm_calls == 0 && evidence.params.model.source == WindowSource::Assumed;
    !activity.size.is_unconfirmed(evidence.params.model.limit) && !model_is_yet_to_be_named
}

fn window_phrase(evidence: &Evidence) -> String {
    let model = evidence.params.model;
    match model.source {
        source if source.is_a_guess() => format!("an assumed window of {}", model.window),
        WindowSource::Policy => format!("a budget of {}", model.window),
        _ => format!("a window of {}", model.window),
    }
}

fn target(evidence: &Evidence, action: Action) -> Tokens {
    let (model, rules) = (evidence.params.model, &evidence.params.scoring.size);
    let pinned = evidence.context.fixed_tokens() + evidence.context.chunks.index().of_kind(Kind::Task);
    if action == Action::ImmediateContextReset {
        return pinned;
    }
    // Low enough to be seen as a compaction, even if nobody announces it.
    // A traced agent can't announce one, and its fall is measured from the last prompt, a step back.
    let (forecast, size) = (&evidence.health.forecast, &evidence.context.activity.size);
    let step = if forecast.unseen_calls > 0.0 { size.mean_step() } else { Tokens::ZERO };
    let a_real_fall = (forecast.projected - step).max(size.tokens.min(forecast.projected)).times(*rules.fall);
    let roomy = model.limit.times(*rules.target).min(model.curve.onset);
    if a_real_fall > Tokens::ZERO { roomy.min(a_real_fall) } else { roomy }.max(pinned)
}

fn compaction(evidence: &Evidence, finding: &Finding) -> Remedy {
    let (context, target) = (evidence.context, target(evidence, finding.action));
    let resets = finding.action == Action::ImmediateContextReset;
    let excess = if resets { Tokens::ZERO } else { evidence.health.forecast.projected - target };
    let to_free = excess.times(1.0 / context.activity.size.chunk_scale());
    let plan = eviction::plan(context, to_free, evidence.params.scoring);
    let act = |context: &mut Context, evicted: &[String]| {
        context.remove(evicted, context.now(), evidence.params.scoring);
        let kept = context.chunks.iter().map(|chunk| chunk.id.clone());
        let kept_chunk_ids = (!resets).then(|| kept.collect());
        let compacted = Compacted { tokens_after: Some(target), kept_chunk_ids, ..Compacted::default() };
        context.compact(&compacted, context.now(), None, evidence.params.scoring);
    };
    let mut remedy = Remedy::tried(evidence, finding, plan.iter().map(|step| step.chunk), act);
    remedy.target = Some(target);
    remedy
}

pub const THRASH: Detector = Detector {
    signal: Signal::Thrash,
    find: thrash,
    reason: |evidence, _, remedy| {
        let calls = counted(evidence.context.activity.size.calls, "call");
        let refill = format!(
            "{calls} after a compaction the context is back at {} tokens",
            evidence.health.forecast.projected
        );
        match heaviest_tool(evidence.context).filter(|_| remedy.tool.is_some()) {
            Some((tool, tokens)) => {
                format!("{refill}, {tokens} of them from {tool}. Compacting again won't last.")
            }
            None => format!("{refill}. The work is too large for one context."),
        }
    },
    remedy: |evidence, finding| {
        let mut remedy = compaction(evidence, finding);
        let tool = heaviest_tool(evidence.context).filter(|_| finding.action == Action::LimitToolOutput);
        remedy.tool = tool.map(|(name, _)| name.to_owned());
        remedy.chunks = [].into();
        remedy
    },
};

fn thrash(evidence: &Evidence) -> Option<Finding> {
    let activity = &evidence.context.activity;
    if activity.generation.number == 0 || activity.size.calls == 0 {
        return None;
    }
    let pressure = overflow(evidence)
        .or_else(|| degradation(evidence))
        .filter(|size| size.priority >= Priority::High)?;
    let cures = [Action::LimitToolOutput, Action::BreakIntoSubtasks];
    let action =
        cures.into_iter().find(|cure| evidence.alerts.is_listed(Signal::Thrash, *cure)).or_else(|| {
            let output = evidence.context.chunks.index().of_kind(Kind::ToolResult);
            let by_tools = output.times(3.0) >= evidence.health.forecast.projected;
            let at_once = activity.size.calls <= evidence.params.scoring.size.refill_calls;
            at_once.then_some(cures[usize::from(!by_tools)])
        })?;
    Some(Finding { signal: Signal::Thrash, action, priority: Priority::High, ..pressure })
}

fn heaviest_tool(context: &Context) -> Option<(&str, Tokens)> {
    let mut by_tool = BTreeMap::<u8, Tokens>::new();
    for (tool, tokens) in context.chunks.iter().filter_map(|chunk| Some((chunk.tool?, chunk.tokens))) {
        *by_tool.entry(tool).or_default() += tokens;
    }
    let (tool, tokens) = by_tool.into_iter().min_by_key(|&(_, tokens)| Reverse(tokens))?;
    Some((context.identity.tool_name(tool), tokens))
}

pub const FATIGUE: Detector = Detector {
    signal: Signal::Fatigue,
    find: |evidence| {
        let long = evidence.health.capacity.session_length_risk == Level::Critical;
        long.then(|| evidence.finding(Signal::Fatigue, Action::SessionCheckpoint, Tokens::ZERO))
    },
    reason: |evidence, _, _| {
        let generation = &evidence.context.activity.generation;
        let full = evidence.health.forecast.projected.get() / evidence.params.model.limit.get();
        format!(
            "{:.0} active minutes and {} without a fresh start, with the context {} of the way to its limit. Save progress.",
            generation.active_minutes(),
            counted(generation.tool_calls, "tool call"),
            percent(full),
        )
    },
    remedy: |evidence, finding| Remedy::ending(evidence, finding, []),
};
