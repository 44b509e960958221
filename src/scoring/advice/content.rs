//! Advice about what a context holds. Each piece names the chunks behind it.

use super::{Case, Detector, Finding, Remedy, counted, percent};
use crate::domain::report::{Action, Signal};
use crate::domain::units::Tokens;
use crate::scoring::context::{Chunk, Chunks, Context, Fault};
use crate::scoring::health::{patterns, quality};

/// Chunks at least this deep lie in the middle seven tenths of the context.
const BURIED: f64 = 0.5;

pub const POISONING: Detector = Detector {
    signal: Signal::Poisoning,
    find: |case| {
        case.health.patterns.poisoning.filter(|risk| *risk > 0.0)?;
        let poisoned = case.context.chunks.index().poisoned;
        let action = if poisoned.droppable == Tokens::ZERO {
            Action::VerifyOutputs
        } else if patterns::errors_persist(case.context, &case.standard.scoring.patterns) {
            Action::TruncateContext
        } else {
            Action::EvictChunks
        };
        Some(case.finding(Signal::Poisoning, action, poisoned.tokens))
    },
    reason: |case, finding, _| {
        let errors = counted(case.context.activity.generation.errors_since_flag.unwrap_or(0), "tool call");
        let poison = format!("{} tokens were flagged as wrong or derive from what was", finding.tokens);
        match finding.action {
            Action::EvictChunks => format!("{poison}."),
            Action::TruncateContext => {
                format!("{poison}, and the last {errors} failed. Go back to before the first.")
            }
            _ if finding.tokens > Tokens::ZERO => {
                format!("{poison}. They are in the system prompt or the task: correct them.")
            }
            _ => format!(
                "The flagged chunks are gone, but the last {errors} failed. Check the work that rested on them."
            ),
        }
    },
    remedy: |case, finding| {
        let chunks = case.context.chunks.iter();
        match finding.action {
            Action::EvictChunks => Remedy::evicting(case, finding, chunks.filter(|chunk| chunk.poisoned)),
            Action::TruncateContext => {
                let sound = |chunk: &&Chunk| !chunk.poisoned || chunk.kind.is_pinned();
                Remedy::evicting(case, finding, chunks.skip_while(sound))
            }
            _ => Remedy::ending(case, finding, chunks.filter(|chunk| chunk.poisoned)),
        }
    },
};

pub const LOOP: Detector = Detector {
    signal: Signal::Loop,
    find: |case| {
        patterns::current_loop(case.context, &case.standard.scoring.patterns)?;
        Some(case.finding(Signal::Loop, Action::BreakLoop, Tokens::ZERO))
    },
    reason: |case, _, _| match case.context.activity.repeats.cycle() {
        Some(cycle) if cycle.length > 1 => {
            format!(
                "A cycle of {} tool calls has run {} times with the same results.",
                cycle.length, cycle.repeats
            )
        }
        cycle => {
            format!("One tool call has run {} times with the same result.", cycle.map_or(0, |c| c.repeats))
        }
    },
    remedy: |case, finding| {
        let calls = case.context.activity.repeats.cycle().map_or(0, |cycle| cycle.length * cycle.repeats);
        let results = case.context.chunks.iter().rev().filter(|chunk| chunk.tool.is_some());
        let results = Vec::from_iter(results.take(calls as usize));
        let mut remedy = Remedy::ending(case, finding, results.iter().rev().copied());
        let tool = results.first().and_then(|chunk| chunk.tool);
        remedy.tool = tool.map(|tool| case.context.identity.tool_name(tool).to_owned());
        remedy
    },
};

pub const CONTAMINATION: Detector = Detector {
    signal: Signal::Contamination,
    find: |case| {
        let share = 1.0 - case.health.quality.contamination_score?;
        let tokens = quality::foreign(case.context).droppable;
        worth_evicting(
            case,
            Signal::Contamination,
            tokens,
            share,
            *case.standard.scoring.advice.contamination,
        )
    },
    reason: |case, finding, _| {
        let share = percent(1.0 - case.health.quality.contamination_score.unwrap_or(1.0));
        format!(
            "{share} of the tagged context came from another task or stage without a gate; {} tokens can go.",
            finding.tokens
        )
    },
    remedy: |case, finding| {
        let foreign = case.context.chunks.iter().filter(|chunk| case.context.is_foreign(chunk));
        Remedy::evicting(case, finding, foreign)
    },
};

pub const DISTRACTION: Detector = Detector {
    signal: Signal::Distraction,
    find: |case| {
        let index = case.context.chunks.index();
        let tokens = index.faulty(Fault::Duplicate) + index.faulty(Fault::Irrelevant);
        let risk = patterns::proven_distraction(case.context);
        worth_evicting(case, Signal::Distraction, tokens, risk, *case.standard.scoring.advice.distraction)
    },
    reason: |case, _, _| {
        let index = case.context.chunks.index();
        let parts = [(Fault::Duplicate, "repeated later"), (Fault::Irrelevant, "irrelevant to the task")];
        let found = parts.into_iter().filter(|(fault, _)| index.faulty(*fault) > Tokens::ZERO);
        let phrases = found.map(|(fault, phrase)| format!("{} tokens are {phrase}", index.faulty(fault)));
        format!("{}, of {} in known chunks.", Vec::from_iter(phrases).join(" and "), index.tokens)
    },
    remedy: |case, finding| {
        Remedy::evicting(case, finding, faulty(case.context, &[Fault::Duplicate, Fault::Irrelevant]))
    },
};

pub const CLASH: Detector = Detector {
    signal: Signal::Clash,
    find: |case| {
        let tokens = case.context.chunks.index().faulty(Fault::Outdated);
        (tokens > Tokens::ZERO).then(|| case.finding(Signal::Clash, Action::EvictChunks, tokens))
    },
    reason: |_, finding, remedy| {
        let chunks = counted(remedy.chunks.len() as u64, "chunk");
        format!("The context has newer versions of {chunks}, holding {} tokens.", finding.tokens)
    },
    remedy: |case, finding| Remedy::evicting(case, finding, faulty(case.context, &[Fault::Outdated])),
};

pub const CONFUSION: Detector = Detector {
    signal: Signal::Confusion,
    find: |case| {
        let finding = case.finding(Signal::Confusion, Action::BreakIntoSubtasks, Tokens::ZERO);
        case.past(case.health.patterns.confusion?, *case.standard.scoring.advice.confusion, finding)
    },
    reason: |case, _, _| {
        let returns = counted(case.context.chunks.index().task_returns, "time");
        format!("The context goes back to an earlier task {returns}. Give each task its own.")
    },
    remedy: |case, finding| {
        let current = case.context.origin().map(|origin| origin.task);
        let other =
            |chunk: &&Chunk| chunk.ungated_origin().is_some_and(|origin| Some(origin.task) != current);
        Remedy::evicting(case, finding, case.context.chunks.iter().filter(other))
    },
};

pub const STALENESS: Detector = Detector {
    signal: Signal::Staleness,
    find: |case| {
        let finding = case.finding(Signal::Staleness, Action::RefreshChunks, Tokens::ZERO);
        case.past(1.0 - case.health.quality.freshness?, *case.standard.scoring.advice.staleness, finding)
    },
    reason: |case, _, remedy| {
        let age = percent(1.0 - case.health.quality.freshness.unwrap_or(1.0));
        let oldest = counted(remedy.chunks.len() as u64, "chunk");
        format!("Dated chunks are on average {age} of the task's lifetime old. Fetch {oldest} again.")
    },
    remedy: |case, finding| {
        let (context, scoring) = (case.context, case.standard.scoring);
        let (now, lifetime) = (context.now(), f64::from(context.lifetime_seconds(scoring)));
        let too_old = lifetime * *scoring.advice.staleness * (1.0 - *scoring.triggers.hysteresis);
        let matters = |chunk: &Chunk| chunk.importance(scoring).0 > 0;
        let stale = |chunk: &&Chunk| {
            matters(chunk) && chunk.dated().is_some_and(|at| now.seconds_since(at) >= too_old)
        };
        Remedy::tried(case, finding, context.chunks.iter().filter(stale), |context, ids| {
            let named = Chunks::named(ids);
            let refreshed = |chunk: &Chunk| Chunk { modified_at: Some(now), at: now, ..chunk.clone() };
            context.chunks.rewrite(|chunk| named(chunk).then(|| refreshed(chunk)));
        })
    },
};

pub const LOST_IN_MIDDLE: Detector = Detector {
    signal: Signal::LostInMiddle,
    find: |case| {
        let rules = &case.standard.scoring.advice;
        let room = case.standard.model.window.times(*rules.restate_share);
        let small = case.context.chunks.index().important_tokens <= room;
        let action = if small { Action::RestateAtEnd } else { Action::OffloadToMemory };
        let finding = case.finding(Signal::LostInMiddle, action, Tokens::ZERO);
        case.past(case.health.patterns.lost_in_middle?, *rules.lost_in_middle, finding)
    },
    reason: |case, _, remedy| {
        let chunks = counted(remedy.chunks.len() as u64, "important chunk");
        format!(
            "The middle of this {}-token context, where recall is worst, holds {chunks}.",
            patterns::extent(case.context)
        )
    },
    remedy: |case, finding| {
        let (context, extent) = (case.context, patterns::extent(case.context));
        let important = context.chunks.index().layout.important();
        let depths = important
            .iter()
            .map(|(place, middle)| (context.chunks.at(*place), patterns::depth(*middle, extent)));
        let deep = depths.clone().map(|(_, depth)| depth).fold(0.0, f64::max).min(BURIED);
        let buried = depths.filter(|(_, depth)| *depth >= deep).map(|(chunk, _)| chunk);
        match finding.action {
            Action::RestateAtEnd => Remedy::tried(case, finding, buried, |context, ids| {
                context.chunks.restate(Chunks::named(ids), extent);
            }),
            _ => Remedy::ending(case, finding, buried),
        }
    },
};

fn worth_evicting(case: &Case, signal: Signal, tokens: Tokens, risk: f64, threshold: f64) -> Option<Finding> {
    let enough = tokens > Tokens::ZERO && tokens >= case.standard.scoring.advice.least_tokens;
    case.past(risk, threshold, case.finding(signal, Action::EvictChunks, tokens)).filter(|_| enough)
}

fn faulty<'a>(context: &'a Context, faults: &[Fault]) -> impl Iterator<Item = &'a Chunk> + use<'a> {
    context.chunks.index().faults.find(faults).into_iter().map(|position| context.chunks.at(position))
}
