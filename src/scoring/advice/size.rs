//! Advice about how large a context is and how long it has run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Case, Detector, Finding, Remedy, counted, eviction, percent};
use crate::domain::event::{Compacted, Kind};
use crate::domain::report::{Action, Level, Priority, Signal, WindowSource};
use crate::domain::units::Tokens;
use crate::scoring::context::Context;

pub const OVERFLOW: Detector = Detector {
    signal: Signal::Overflow,
    find: overflow,
    reason: |case, _, _| {
        let (size, outlook) = (&case.context.activity.size, case.health.outlook);
        let (projected, window) = (outlook.projected, window_phrase(case));
        if size.refused {
            format!("The provider refused the last call as too long, at about {projected} tokens.")
        } else if projected >= case.standard.model.window {
            format!("The next call would send about {projected} tokens, which won't fit {window}.")
        } else {
            let left = case.standard.model.window - projected;
            let growth = match size.largest_step() {
                Tokens::ZERO => String::new(),
                step => format!(", and recent calls have added up to {step} each"),
            };
            format!("After the next call {left} tokens are left of {window}{growth}.")
        }
    },
    remedy: compaction,
};

fn overflow(case: &Case) -> Option<Finding> {
    let (activity, model, outlook) = (&case.context.activity, case.standard.model, case.health.outlook);
    let finding =
        |action, priority| Finding { priority, ..case.finding(Signal::Overflow, action, Tokens::ZERO) };
    if activity.size.refused {
        let compaction_failed = activity.generation.number > 0 && activity.size.calls == 0;
        let action = if compaction_failed { Action::ImmediateContextReset } else { Action::CompactContext };
        return Some(finding(action, Priority::Critical));
    }
    let wont_fit = outlook.projected >= model.window && model.source != WindowSource::Assumed;
    let finding = finding(Action::CompactContext, if wont_fit { Priority::Critical } else { Priority::High });
    case.past((outlook.projected + outlook.reach).get(), model.window.get(), finding)
        .filter(|_| size_is_known(case))
}

pub const DEGRADATION: Detector = Detector {
    signal: Signal::Degradation,
    find: |case| degradation(case).filter(|_| overflow(case).is_none() && thrash(case).is_none()),
    reason: |case, finding, _| {
        let (curve, tokens) = (case.standard.model.curve, case.health.outlook.projected);
        let place = if finding.firm { "past" } else { "near" };
        let (name, mark) = match finding.action {
            Action::CompactContext => ("danger zone", curve.danger_zone),
            _ => ("onset of degradation", curve.onset),
        };
        format!("At {tokens} tokens the context is {place} the {name}, {mark} in {}.", window_phrase(case))
    },
    remedy: compaction,
};

fn degradation(case: &Case) -> Option<Finding> {
    let (curve, tokens) = (case.standard.model.curve, case.health.outlook.projected);
    let past = |mark: Tokens, action, priority| {
        let finding = Finding { priority, ..case.finding(Signal::Degradation, action, Tokens::ZERO) };
        case.past(tokens.get(), mark.get(), finding)
    };
    past(curve.danger_zone, Action::CompactContext, Priority::High)
        .or_else(|| past(curve.onset, Action::PlanCompaction, Priority::Medium))
        .filter(|_| size_is_known(case))
}

fn size_is_known(case: &Case) -> bool {
    let activity = &case.context.activity;
    let model_is_yet_to_be_named =
        activity.ledger.llm_calls == 0 && case.standard.model.source == WindowSource::Assumed;
    !activity.size.is_unconfirmed(case.standard.model.window) && !model_is_yet_to_be_named
}

fn window_phrase(case: &Case) -> String {
    let model = case.standard.model;
    match model.source {
        WindowSource::Assumed => format!("an assumed window of {}", model.window),
        WindowSource::Policy => format!("a budget of {}", model.window),
        _ => format!("a window of {}", model.window),
    }
}

fn target(case: &Case, action: Action) -> Tokens {
    let (model, rules) = (case.standard.model, &case.standard.scoring.size);
    let index = case.context.chunks.index();
    let pinned = index.of_kind(Kind::System) + index.of_kind(Kind::Task);
    if action == Action::ImmediateContextReset {
        return pinned;
    }
    // Low enough to be seen as a compaction, even if nobody announces it.
    let a_real_fall = case.health.outlook.projected.times(*rules.fall);
    let roomy = model.window.times(*rules.target).min(model.curve.onset);
    if a_real_fall > Tokens::ZERO { roomy.min(a_real_fall) } else { roomy }.max(pinned)
}

fn compaction(case: &Case, finding: &Finding) -> Remedy {
    let (context, target) = (case.context, target(case, finding.action));
    let resets = finding.action == Action::ImmediateContextReset;
    let excess = if resets { Tokens::ZERO } else { case.health.outlook.projected - target };
    let to_free = excess.times(1.0 / context.activity.size.chunk_scale());
    let plan = eviction::plan(context, to_free, case.standard.scoring);
    let act = |context: &mut Context, evicted: &[String]| {
        context.remove(evicted, context.now(), case.standard.scoring);
        let kept = context.chunks.iter().map(|chunk| chunk.id.clone());
        let kept_chunk_ids = (!resets).then(|| kept.collect());
        context.compact(
            &Compacted { tokens_after: Some(target), kept_chunk_ids, recommendation_id: None },
            context.now(),
        );
    };
    let mut remedy = Remedy::tried(case, finding, plan.iter().map(|step| step.chunk), act);
    remedy.target = Some(target);
    remedy
}

pub const THRASH: Detector = Detector {
    signal: Signal::Thrash,
    find: thrash,
    reason: |case, _, remedy| {
        let calls = counted(case.context.activity.size.calls, "call");
        let refill = format!(
            "{calls} after a compaction the context is back at {} tokens",
            case.health.outlook.projected
        );
        match heaviest_tool(case.context).filter(|_| remedy.tool.is_some()) {
            Some((tool, tokens)) => {
                format!("{refill}, {tokens} of them from {tool}. Compacting again won't last.")
            }
            None => format!("{refill}. The work is too large for one context."),
        }
    },
    remedy: |case, finding| {
        let mut remedy = compaction(case, finding);
        let tool = heaviest_tool(case.context).filter(|_| finding.action == Action::LimitToolOutput);
        remedy.tool = tool.map(|(name, _)| name.to_owned());
        remedy.chunks = [].into();
        remedy
    },
};

fn thrash(case: &Case) -> Option<Finding> {
    let activity = &case.context.activity;
    if activity.generation.number == 0 || activity.size.calls == 0 {
        return None;
    }
    let pressure =
        overflow(case).or_else(|| degradation(case)).filter(|size| size.priority >= Priority::High)?;
    let cures = [Action::LimitToolOutput, Action::BreakIntoSubtasks];
    let action =
        cures.into_iter().find(|cure| case.alerts.is_listed(Signal::Thrash, *cure)).or_else(|| {
            let output = case.context.chunks.index().of_kind(Kind::ToolResult);
            let by_tools = output.times(3.0) >= case.health.outlook.projected;
            let at_once = activity.size.calls <= case.standard.scoring.size.refill_calls;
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
    find: |case| {
        let long = case.health.capacity.session_length_risk == Level::Critical;
        long.then(|| case.finding(Signal::Fatigue, Action::SessionCheckpoint, Tokens::ZERO))
    },
    reason: |case, _, _| {
        let generation = &case.context.activity.generation;
        let full = case.health.outlook.projected.get() / case.standard.model.window.get();
        format!(
            "{:.0} active minutes and {} without a fresh start, with the window {} full. Save progress.",
            generation.active_minutes(),
            counted(generation.tool_calls, "tool call"),
            percent(full),
        )
    },
    remedy: |case, finding| Remedy::ending(case, finding, []),
};
