//! Advice about what a context holds. Each piece names the chunks behind it.

use super::{Detector, Evidence, Finding, MEDIUM, Remedy, counted, percent};
use crate::domain::report::{Action, Signal};
use crate::domain::units::Tokens;
use crate::scoring::context::{Chunk, Chunks, Context, Fault};
use crate::scoring::health::{patterns, quality};

/// Chunks at least this deep lie in the middle seven tenths of the context.
const BURIED: f64 = 0.5;

pub const POISONING: Detector = Detector {
    signal: Signal::Poisoning,
    find: |evidence| {
        evidence.health.patterns.poisoning.filter(|risk| *risk > 0.0)?;
        let poisoned = evidence.context.chunks.index().poisoned;
        let action = if poisoned.droppable == Tokens::ZERO || !evidence.can_evict() {
            Action::VerifyOutputs
        } else if patterns::errors_persist(evidence.context, &evidence.params.scoring.patterns) {
            Action::TruncateContext
        } else {
            Action::EvictChunks
        };
        Some(evidence.finding(Signal::Poisoning, action, poisoned.tokens))
    },
    reason: |evidence, finding, _| {
        let errors =
            counted(evidence.context.activity.generation.errors_since_flag.unwrap_or(0), "tool call");
        let poison = format!("{} tokens were flagged as wrong or derive from what was", finding.tokens);
        match finding.action {
            Action::EvictChunks => format!("{poison}."),
            Action::TruncateContext => {
                format!("{poison}, and the last {errors} failed. Go back to before the first.")
            }
            _ if evidence.context.chunks.index().poisoned.droppable > Tokens::ZERO => {
                format!("{poison}. This agent can't drop them: check the work that rests on them.")
            }
            _ if finding.tokens > Tokens::ZERO => {
                format!("{poison}. They are in the system prompt or the task: correct them.")
            }
            _ => format!(
                "The flagged chunks are gone, but the last {errors} failed. Check the work that rested on them."
            ),
        }
    },
    remedy: |evidence, finding| {
        let chunks = evidence.context.chunks.iter();
        match finding.action {
            Action::EvictChunks => Remedy::evicting(evidence, finding, chunks.filter(|chunk| chunk.poisoned)),
            Action::TruncateContext => {
                let sound = |chunk: &&Chunk| !chunk.poisoned || chunk.kind.is_pinned();
                Remedy::evicting(evidence, finding, chunks.skip_while(sound))
            }
            _ => Remedy::ending(evidence, finding, chunks.filter(|chunk| chunk.poisoned)),
        }
    },
};

pub const LOOP: Detector = Detector {
    signal: Signal::Loop,
    find: |evidence| {
        patterns::current_loop(evidence.context, &evidence.params.scoring.patterns)?;
        Some(evidence.finding(Signal::Loop, Action::BreakLoop, Tokens::ZERO))
    },
    reason: |evidence, _, _| match evidence.context.cycle() {
        Some(cycle) if cycle.is_a_wait => {
            let minutes = counted(cycle.active_seconds / 60, "minute");
            format!(
                "The agent has polled {} times in {minutes} with no change. What it waits for may be stuck.",
                cycle.repeats
            )
        }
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
    remedy: |evidence, finding| {
        let calls = evidence.context.cycle().map_or(0, |cycle| cycle.length * cycle.repeats);
        let results = evidence.context.chunks.iter().rev().filter(|chunk| chunk.tool.is_some());
        let results = Vec::from_iter(results.take(calls as usize));
        let mut remedy = Remedy::ending(evidence, finding, results.iter().rev().copied());
        let tool = results.first().and_then(|chunk| chunk.tool);
        remedy.tool = tool.map(|tool| evidence.context.identity.tool_name(tool).to_owned());
        remedy
    },
};

pub const CONTAMINATION: Detector = Detector {
    signal: Signal::Contamination,
    find: |evidence| {
        let share = 1.0 - evidence.health.quality.contamination_score?;
        let tokens = quality::foreign(evidence.context).droppable;
        let rules = &evidence.params.scoring.advice;
        if !evidence.context.infers_tasks() {
            return worth_evicting(evidence, Signal::Contamination, tokens, share, *rules.contamination);
        }
        // A summary keeps the gist, so it is safer than an eviction if the old task isn't over after all.
        let finding = evidence.finding(Signal::Contamination, Action::CompactContext, tokens);
        evidence.past(share, *rules.new_task, finding).filter(|_| tokens >= rules.least_tokens.max(Tokens(1)))
    },
    reason: |evidence, finding, _| {
        let share = percent(1.0 - evidence.health.quality.contamination_score.unwrap_or(1.0));
        let tokens = finding.tokens;
        if evidence.context.infers_tasks() {
            format!(
                "This looks like a new task, so compact or start afresh. Earlier work holds {tokens} tokens \
                 that it hasn't used, {share} of the conversation."
            )
        } else {
            format!(
                "{share} of the tagged context came from another task or stage without a gate; {tokens} tokens can go."
            )
        }
    },
    remedy: |evidence, finding| {
        let foreign = evidence.context.chunks.iter().filter(|chunk| evidence.context.is_foreign(chunk));
        Remedy::evicting(evidence, finding, foreign)
    },
};

pub const DISTRACTION: Detector = Detector {
    signal: Signal::Distraction,
    find: |evidence| {
        let index = evidence.context.chunks.index();
        let tokens = index.faulty(Fault::Duplicate) + index.faulty(Fault::Irrelevant);
        let risk = patterns::proven_distraction(evidence.context);
        worth_evicting(
            evidence,
            Signal::Distraction,
            tokens,
            risk,
            *evidence.params.scoring.advice.distraction,
        )
    },
    reason: |evidence, _, _| {
        let index = evidence.context.chunks.index();
        let parts = [(Fault::Duplicate, "repeated later"), (Fault::Irrelevant, "irrelevant to the task")];
        let found = parts.into_iter().filter(|(fault, _)| index.faulty(*fault) > Tokens::ZERO);
        let phrases = found.map(|(fault, phrase)| format!("{} tokens are {phrase}", index.faulty(fault)));
        format!("{}, of {} in known chunks.", Vec::from_iter(phrases).join(" and "), index.tokens)
    },
    remedy: |evidence, finding| {
        Remedy::evicting(evidence, finding, faulty(evidence.context, &[Fault::Duplicate, Fault::Irrelevant]))
    },
};

pub const CLASH: Detector = Detector {
    signal: Signal::Clash,
    find: |evidence| {
        let tokens = evidence.context.chunks.index().faulty(Fault::Outdated);
        if tokens > Tokens::ZERO { dropping(evidence, Signal::Clash, tokens) } else { None }
    },
    reason: |_, finding, remedy| {
        let chunks = counted(remedy.chunk_count(), "chunk");
        format!("The context has newer versions of {chunks}, holding {} tokens.", finding.tokens)
    },
    remedy: |evidence, finding| {
        Remedy::evicting(evidence, finding, faulty(evidence.context, &[Fault::Outdated]))
    },
};

pub const CONFUSION: Detector = Detector {
    signal: Signal::Confusion,
    find: |evidence| {
        // One inferred return may be no more than a detour that was taken for a task.
        if evidence.context.infers_tasks() && evidence.context.chunks.index().task_returns < 2 {
            return None;
        }
        let finding = evidence.finding(Signal::Confusion, Action::BreakIntoSubtasks, Tokens::ZERO);
        evidence.past(evidence.health.patterns.confusion?, *evidence.params.scoring.advice.confusion, finding)
    },
    reason: |evidence, _, _| {
        let returns = counted(evidence.context.chunks.index().task_returns, "time");
        format!("The context goes back to an earlier task {returns}. Give each task its own.")
    },
    remedy: |evidence, finding| {
        let current = evidence.context.origin().map(|origin| origin.task);
        let other =
            |chunk: &&Chunk| chunk.ungated_origin().is_some_and(|origin| Some(origin.task) != current);
        Remedy::evicting(evidence, finding, evidence.context.chunks.iter().filter(other))
    },
};

pub const STALENESS: Detector = Detector {
    signal: Signal::Staleness,
    find: |evidence| {
        let finding = evidence.finding(Signal::Staleness, Action::RefreshChunks, Tokens::ZERO);
        evidence.past(
            quality::staleness(evidence.context, &evidence.health.quality)?,
            *evidence.params.scoring.advice.staleness,
            finding,
        )
    },
    reason: |evidence, _, remedy| {
        let age = percent(quality::staleness(evidence.context, &evidence.health.quality).unwrap_or(0.0));
        let oldest = counted(remedy.chunk_count(), "chunk");
        if evidence.is_inferred(Signal::Staleness) {
            return format!(
                "Files were read on average {age} of the task's lifetime ago, and may have changed. Read {oldest} again."
            );
        }
        format!("Dated chunks are on average {age} of the task's lifetime old. Fetch {oldest} again.")
    },
    remedy: |evidence, finding| {
        let (context, scoring) = (evidence.context, evidence.params.scoring);
        let (now, lifetime) = (context.now(), f64::from(context.lifetime_seconds(scoring)));
        let too_old = lifetime * *scoring.advice.staleness * (1.0 - *scoring.triggers.hysteresis);
        if evidence.is_inferred(Signal::Staleness) {
            let is_old = |chunk: &Chunk| chunk.is_a_read() && now.seconds_since(chunk.at) >= too_old;
            let stale = context.chunks.iter().filter(|chunk| !chunk.overwritten && is_old(chunk));
            return Remedy::ending(evidence, finding, stale);
        }
        let matters = |chunk: &Chunk| chunk.importance(scoring).0 > 0;
        let stale = |chunk: &&Chunk| {
            matters(chunk) && chunk.dated().is_some_and(|at| now.seconds_since(at) >= too_old)
        };
        Remedy::tried(evidence, finding, context.chunks.iter().filter(stale), |context, ids| {
            let named = Chunks::named(ids);
            let refreshed = |chunk: &Chunk| Chunk { modified_at: Some(now), at: now, ..chunk.clone() };
            context.chunks.rewrite(|chunk| named(chunk).then(|| refreshed(chunk)));
        })
    },
};

pub const LOST_IN_MIDDLE: Detector = Detector {
    signal: Signal::LostInMiddle,
    find: |evidence| {
        let rules = &evidence.params.scoring.advice;
        let room = evidence.params.model.window.times(*rules.restate_share);
        let small = evidence.context.chunks.index().important_tokens <= room;
        let action = if small { Action::RestateAtEnd } else { Action::OffloadToMemory };
        let finding = evidence.finding(Signal::LostInMiddle, action, Tokens::ZERO);
        evidence.past(evidence.health.patterns.lost_in_middle?, *rules.lost_in_middle, finding)
    },
    reason: |evidence, _, remedy| {
        let chunks = counted(remedy.chunk_count(), "important chunk");
        format!(
            "The middle of this {}-token context, where recall is worst, holds {chunks}.",
            patterns::extent(evidence.context)
        )
    },
    remedy: |evidence, finding| {
        let (context, extent) = (evidence.context, patterns::extent(evidence.context));
        let important = context.chunks.index().positions.important();
        let depths = important
            .iter()
            .map(|(place, middle)| (context.chunks.at(*place), patterns::depth(*middle, extent)));
        let deep = depths.clone().map(|(_, depth)| depth).fold(0.0, f64::max).min(BURIED);
        let buried = depths.filter(|(_, depth)| *depth >= deep).map(|(chunk, _)| chunk);
        match finding.action {
            Action::RestateAtEnd => Remedy::tried(evidence, finding, buried, |context, ids| {
                context.chunks.restate(Chunks::named(ids), extent);
            }),
            _ => Remedy::ending(evidence, finding, buried),
        }
    },
};

fn worth_evicting(
    evidence: &Evidence,
    signal: Signal,
    tokens: Tokens,
    risk: f64,
    threshold: f64,
) -> Option<Finding> {
    if tokens == Tokens::ZERO || tokens < evidence.params.scoring.advice.least_tokens {
        return None;
    }
    evidence.past(risk, threshold, dropping(evidence, signal, tokens)?)
}

/// An agent that can't evict can still compact, but that is too much trouble for a small fault.
fn dropping(evidence: &Evidence, signal: Signal, tokens: Tokens) -> Option<Finding> {
    if evidence.can_evict() {
        return Some(evidence.finding(signal, Action::EvictChunks, tokens));
    }
    let finding = evidence.finding(signal, Action::CompactContext, tokens);
    evidence.past(evidence.health.headline.penalty(signal), MEDIUM, finding)
}

fn faulty<'a>(context: &'a Context, faults: &[Fault]) -> impl Iterator<Item = &'a Chunk> {
    let charged = context.chunks.iter().zip(context.chunks.index().faults.each());
    charged.filter(|(_, fault)| fault.is_some_and(|fault| faults.contains(&fault))).map(|(chunk, _)| chunk)
}
