//! `check_my_health`: the capacity lens, with the shape, statuses and advice of context-rot-detection 0.1.3.

use std::cmp::Reverse;

use serde::Serialize;

use crate::domain::event::LlmCall;
use crate::domain::report::{Accuracy, Action, Capacity, Level, Priority};
use crate::domain::units::Tokens;
use crate::scoring::engine::Rules;
use crate::scoring::health::capacity;
use crate::scoring::models::ModelClues;

#[derive(Serialize)]
pub struct Checkup {
    pub health_score: u8,
    pub status: &'static str,
    pub token_utilization: Utilization,
    quality_estimate: QualityEstimate,
    session_fatigue: Fatigue,
    recommendations: Vec<Advice>,
}

#[derive(Serialize)]
pub struct Utilization {
    current: Tokens,
    max_effective: Tokens,
    pub percentage: f64,
    danger_zone_starts_at: Tokens,
}

#[derive(Serialize)]
struct QualityEstimate {
    retrieval_accuracy: Accuracy,
    middle_content_risk: Level,
    estimated_hallucination_risk: Level,
}

#[derive(Serialize)]
struct Fatigue {
    tool_call_burden: Level,
    session_length_risk: Level,
    recommendation: &'static str,
}

#[derive(Serialize)]
struct Advice {
    priority: Priority,
    action: &'static str,
    reason: &'static str,
    estimated_quality_gain: u8,
}

/// From the highest share of the danger zone down. The first that is reached applies.
const SIZE_ADVICE: [(f64, Action, Priority, u8, &str); 4] = [
    (
        100.0,
        Action::ImmediateContextReset,
        Priority::Critical,
        40,
        "The context is in the danger zone. Save what matters and start a fresh one now.",
    ),
    (
        80.0,
        Action::CompactContext,
        Priority::Critical,
        25,
        "The context is close to the danger zone. Summarize it now, and drop finished work.",
    ),
    (
        60.0,
        Action::CompactContext,
        Priority::High,
        15,
        "The context is large enough to cost quality soon. Summarize its older parts.",
    ),
    (
        40.0,
        Action::PlanCompaction,
        Priority::Medium,
        5,
        "The context is filling. Decide what could be summarized or dropped.",
    ),
];

pub fn check(rules: &Rules, model: Option<String>, tokens: Tokens, tool_calls: u32, minutes: u32) -> Checkup {
    // The call has no size, so that a guess beyond the window isn't taken to disprove the window.
    let clues = rules.models.update(&ModelClues::default(), &LlmCall { model, ..LlmCall::default() });
    let curve = rules.models.resolve(&clues.unwrap_or_default(), None).curve;
    let lens = capacity::measure(tokens, tool_calls, minutes.into(), &curve, &rules.scoring.capacity);
    let percentage = (tokens.get() / curve.danger_zone.get().max(1.0) * 1000.0).round() / 10.0;
    Checkup {
        health_score: lens.score,
        status: match lens.score {
            70.. => "healthy",
            40.. => "warning",
            _ => "danger",
        },
        token_utilization: Utilization {
            current: tokens,
            max_effective: curve.danger_zone,
            percentage,
            danger_zone_starts_at: curve.danger_zone,
        },
        quality_estimate: QualityEstimate {
            retrieval_accuracy: lens.retrieval_accuracy,
            middle_content_risk: lens.middle_content_risk,
            estimated_hallucination_risk: lens.hallucination_risk,
        },
        session_fatigue: Fatigue {
            tool_call_burden: lens.tool_call_burden,
            session_length_risk: lens.session_length_risk,
            recommendation: match lens.tool_call_burden.max(lens.session_length_risk) {
                Level::Low => "The session is fresh.",
                Level::Moderate => "If the work grows, split it into sub-tasks.",
                Level::High => "Save your progress, and split what is left into sub-tasks.",
                Level::Critical => "Save your progress, and go on in a new session.",
            },
        },
        recommendations: advise(percentage, &lens),
    }
}

fn advise(percentage: f64, lens: &Capacity) -> Vec<Advice> {
    let size = SIZE_ADVICE.into_iter().find(|(from, ..)| percentage >= *from);
    let size = size.map(|(_, action, priority, gain, reason)| (action.as_str(), priority, gain, reason));
    let risks = [
        (
            lens.middle_content_risk,
            Action::OffloadToMemory,
            8,
            "What lies in the middle of the context may be missed. Write key facts to external memory.",
        ),
        (
            lens.tool_call_burden,
            Action::BreakIntoSubtasks,
            12,
            "Many tool results have piled up. Give the remaining work to sub-tasks with fresh contexts.",
        ),
        (
            lens.session_length_risk,
            Action::SessionCheckpoint,
            10,
            "The session has run for long. Save progress so that a new one can take over.",
        ),
        (
            lens.hallucination_risk,
            Action::VerifyOutputs,
            5,
            "Recall from this context is unreliable. Check claims against their sources.",
        ),
    ];
    let risks = risks.into_iter().filter_map(|(level, action, gain, reason)| match level {
        Level::Low | Level::Moderate => None,
        Level::High => Some((action.as_str(), Priority::High, gain, reason)),
        Level::Critical => Some((action.as_str(), Priority::Critical, gain, reason)),
    });
    let mut all = Vec::from_iter(size.into_iter().chain(risks));
    if all.is_empty() {
        all.push(("continue", Priority::Low, 0, "The context is in good health."));
    }
    all.sort_by_key(|&(_, priority, gain, _)| Reverse((priority, gain)));
    let advice = |(action, priority, estimated_quality_gain, reason)| Advice {
        priority,
        action,
        reason,
        estimated_quality_gain,
    };
    all.into_iter().map(advice).collect()
}
