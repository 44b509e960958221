//! The headline score's properties, each over seeded random inputs.

use fastrand::Rng;
use serde_json::json;

use super::*;
use crate::domain::report::{Action, Priority, Status, WindowSource};

fn runs() -> impl Iterator<Item = Run> {
    (0..60).map(|seed| Run::of(random_events(seed, 150)))
}

/// Single calls, with a random model and a window that no size disproves.
fn scorers() -> impl Iterator<Item = (u64, impl Fn(u64) -> f64)> {
    (0..20).map(|seed| {
        let mut rng = Rng::with_seed(seed);
        let model = rng.choice(["claude-opus-4", "gpt-4o", "gpt-4.1", "gpt-5.2", "gemini-3-pro", "in-house"]);
        let (window, foreign) = (rng.u64(8000..1_200_000), rng.u64(..2) * rng.u64(..5000));
        (window, move |tokens| {
            let fields = json!({"model": model, "context_window": window});
            Run::of([task("old"), chunk("c", foreign), task("new"), call(tokens).with(fields)])
                .last()
                .health_score
        })
    })
}

#[test]
fn it_is_continuous_in_tokens_and_never_rises_with_them() {
    for (window, score) in scorers() {
        let scores = Vec::from_iter((1..=260).map(|step| score(window * step / 200)));
        assert!(
            scores.windows(2).all(|pair| (0.0..=2.0).contains(&(pair[0] - pair[1]))),
            "{window}: {scores:?}"
        );
    }
}

#[test]
fn it_falls_gently_from_the_first_tokens() {
    for (_, score) in scorers().filter(|(window, _)| *window > 100_000) {
        assert!((0.5..6.0).contains(&(score(1) - score(20_000))));
    }
}

#[test]
fn status_agrees_with_advice() {
    let mut seen = std::collections::BTreeSet::new();
    for report in runs().flat_map(|run| run.reports) {
        assert!((0.0..=100.0).contains(&report.health_score));
        let worst = report.recommendations.first().map(|advice| advice.priority);
        assert!(report.recommendations.is_sorted_by(|a, b| a.priority >= b.priority));
        assert!(report.status != Status::Healthy || worst < Some(Priority::High), "{report:?}");
        assert!(report.status == Status::Critical || worst < Some(Priority::Critical), "{report:?}");
        let wont_fit = report.context.projected_tokens >= report.model.context_window;
        assert!(
            !wont_fit
                || report.model.window_source == WindowSource::Assumed
                || report.status == Status::Critical
        );
        seen.insert((report.status, worst));
    }
    assert!(seen.len() >= 10, "the inputs are too tame: {seen:?}");
}

#[test]
fn one_severe_signal_is_not_averaged_away() {
    let sicknesses = [
        vec![event("chunk_flagged").with(json!({"chunk_id": "c"}))],
        vec![tool("test", "", "1 failed"); 5],
        vec![task("another")],
        vec![output("t", 200_000)],
    ];
    for (mut rng, sickness) in (0..40).map(Rng::with_seed).zip(sicknesses.iter().cycle()) {
        let tokens = rng.u64(4000..50_000);
        let perfect = chunk("c", tokens).with(json!({"relevance": 1, "modified_at": START}));
        let run = Run::of([task("t"), perfect, call(tokens)]);
        assert_eq!(run.last().status, Status::Healthy);
        assert_ne!(run.then(sickness.clone()).last().status, Status::Healthy, "{sickness:?}");
    }
}

#[test]
fn a_compaction_restores_it() {
    for seed in 0..60 {
        let who = json!({"agent_id": "agent-0", "session_id": format!("s{seed}"), "timestamp": "2026-06-01T00:00:00Z"});
        let fresh_start = [event("compacted").with(json!({"kept_chunk_ids": []})), call(10_000)]
            .map(|event| event.with(who.clone()));
        let run = Run::of(random_events(seed, 150)).then(fresh_start);
        assert!(run.last().health_score > 97.0 && run.last().recommendations.is_empty(), "seed {seed}");
    }
}

#[test]
fn missing_data_neither_helps_nor_harms_it() {
    for mut rng in (0..40).map(Rng::with_seed) {
        let tokens = rng.u64(1000..130_000);
        let score = |chunk: Option<Value>| {
            Run::of([task("t")])
                .then(chunk.map(|chunk| chunk.with(at(0))))
                .then([call(tokens).with(at(0))])
                .last()
                .health_score
        };
        let perfect = chunk("c", tokens)
            .with(json!({"relevance": 1, "modified_at": START, "source": "a", "version": 1}));
        assert_eq!([score(Some(chunk("c", tokens))), score(Some(perfect))], [score(None); 2]);
    }
}

#[test]
fn the_gain_is_what_taking_the_advice_gives() {
    let mut tried = 0;
    for seed in 0..40 {
        let (events, mut run) = (random_events(seed, 80), Run::of([]));
        for (position, sent) in events.iter().enumerate() {
            let before = run.reports.len();
            run = run.then([sent.clone()]);
            let Some(report) = run.reports.get(before) else { continue };
            for advice in report.triggers().filter(|advice| advice.action == Action::EvictChunks) {
                let who = json!({"agent_id": report.agent_id, "session_id": report.session_id, "timestamp": report.timestamp});
                let acts = [
                    event("chunks_removed").with(json!({"chunk_ids": advice.evict})),
                    event("session_ended"),
                ];
                let after = Run::of(events[..=position].to_vec())
                    .then(acts.map(|act| act.with(who.clone())))
                    .last()
                    .health_score;
                assert!(
                    ((after - report.health_score).max(0.0) - advice.estimated_quality_gain).abs() < 0.01,
                    "seed {seed}: {advice:?}"
                );
                tried += 1;
            }
        }
    }
    assert!(tried > 50);
}

#[test]
fn every_recommendation_has_figures_in_its_reason_and_what_it_takes_to_act() {
    for advice in runs().flat_map(|run| run.reports).flat_map(|report| report.recommendations) {
        assert!(advice.reason.contains(|letter: char| letter.is_ascii_digit()), "{advice:?}");
        let carries = match advice.action {
            Action::EvictChunks | Action::TruncateContext => advice.evict.is_some(),
            Action::RefreshChunks | Action::RestateAtEnd | Action::OffloadToMemory => {
                advice.chunk_ids.is_some()
            }
            Action::CompactContext | Action::PlanCompaction => advice.target_tokens.is_some(),
            Action::LimitToolOutput => advice.tool.is_some(),
            _ => true,
        };
        assert!(carries, "{advice:?}");
    }
}
