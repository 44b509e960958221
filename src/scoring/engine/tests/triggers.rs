//! When advice fires, what it carries, and what became of it.

use serde_json::json;

use super::*;
use crate::domain::report::{Action, Mode, Priority, Status, WindowSource};

fn fired(run: &Run) -> Vec<String> {
    run.triggers()
        .iter()
        .map(|advice| format!("{} {} {}", advice.signal, advice.priority, advice.attempt))
        .collect()
}

fn nearly_full() -> Run {
    Run::of([call(198_000)])
}

fn answered(run: Run, verdict: &str) -> Run {
    let id = run.triggers()[0].id.clone();
    run.then([event("recommendation_result").with(json!({"recommendation_id": id, "result": verdict}))])
}

#[test]
fn a_growing_agent_hears_each_stage_once() {
    let run = Run::of((100..=200).step_by(4).map(|thousands| call(thousands * 1000)));
    assert_eq!(
        fired(&run),
        ["degradation medium 1", "degradation high 1", "overflow high 1", "overflow critical 1"]
    );
    let ids = std::collections::HashSet::<_>::from_iter(run.triggers().into_iter().map(|advice| &advice.id));
    assert_eq!((ids.len(), run.last().recommendations.len()), (4, 1));
}

#[test]
fn the_warning_comes_as_early_as_the_agent_s_own_growth_needs() {
    let warned_at = |step: u64| {
        let run = Run::of(
            (0..)
                .map(|n| 20_000 + n * step)
                .take_while(|size| *size < 200_000)
                .flat_map(|size| [call(size), output(&size.to_string(), step)]),
        );
        let warns = |report: &&Report| report.triggers().any(|advice| advice.signal == Signal::Overflow);
        run.reports.iter().find(warns).unwrap().context.projected_tokens.0
    };
    assert_eq!((warned_at(3000), warned_at(35_000)), (197_000, 160_000));
}

#[test]
fn hovering_at_a_threshold_triggers_once() {
    assert_eq!(fired(&Run::of([171_000, 169_000].repeat(10).into_iter().map(call))), ["degradation high 1"]);
    assert_eq!(fired(&Run::of([166_000, 164_000].repeat(200).into_iter().map(call))), ["degradation high 1"]);
    assert_eq!(fired(&Run::of([197_500, 195_000].repeat(10).into_iter().map(call))), ["overflow high 1"]);
}

#[test]
fn a_small_call_on_the_side_does_not_repeat_a_trigger() {
    assert_eq!(fired(&Run::of([200_000, 3000, 200_000].map(call))), ["overflow critical 1"]);
}

#[test]
fn advice_that_cleared_returns_only_after_the_cool_down() {
    let clash = |n: u32| chunk(&n.to_string(), 500).with(json!({"source": "a.md", "version": n}));
    let cleared = || Run::of([clash(1), clash(2), event("chunks_removed").with(json!({"chunk_ids": ["1"]}))]);
    let soon = cleared().then([clash(3), call(1000)]);
    assert_eq!((soon.triggers().len(), soon.last().recommendations.len()), (1, 1));
    assert_eq!(cleared().wait(300).then([clash(3)]).triggers().len(), 2);
}

#[test]
fn overflow_advice_that_expired_unheeded_fires_again() {
    assert_eq!(nearly_full().wait(290).then([call(198_100)]).triggers().len(), 1);
    let run = nearly_full().wait(300).then([call(198_100), call(198_200)]);
    assert_eq!(fired(&run), ["overflow high 1", "overflow high 2"]);
    assert_eq!(run.triggers()[0].id, run.triggers()[1].id);
}

#[test]
fn a_failed_attempt_is_repeated_at_once_but_not_for_ever() {
    let run = (0..10).fold(nearly_full(), |run, _| answered(run, "failed"));
    assert_eq!(fired(&run), ["overflow high 1", "overflow high 2", "overflow high 3", "overflow high 4"]);
    assert_eq!(run.last().result.as_ref().unwrap().result.as_str(), "failed");
    for verdict in ["applied", "skipped"] {
        let run = answered(nearly_full(), verdict).then([call(198_100)]);
        assert_eq!((run.triggers().len(), run.last().result.as_ref().unwrap().result.as_str()), (1, verdict));
    }
}

#[test]
fn compaction_clears_the_advice_and_restores_health() {
    let tools = (0..40).map(|n| tool("read", &format!("{n}.rs"), &format!("contents {n}")));
    let run = Run::of(tools).then([call(190_000), event("compacted"), call(20_000)]);
    assert_eq!((run.last().status, run.last().context.generation), (Status::Healthy, 1));
    assert!(
        run.reports.iter().all(|report| report.context.generation == 0 || report.recommendations.is_empty())
    );
}

#[test]
fn a_stale_count_after_a_compaction_triggers_nothing_unless_it_lasts() {
    let stale =
        || nearly_full().then([event("compacted").with(json!({"tokens_after": 30_000})), call(198_500)]);
    let recovered = stale().then([call(31_000), call(32_000)]);
    assert_eq!((recovered.triggers().len(), recovered.last().context.generation), (1, 1));
    assert_eq!(stale().then([call(198_900)]).fired(Signal::Overflow).len(), 2);
}

#[test]
fn refilling_straight_after_compaction_needs_a_different_cure() {
    let compacted =
        || nearly_full().then([event("compacted").with(json!({"tokens_after": 30_000})), call(30_000)]);
    let by_a_tool = compacted().then([output("t", 160_000), call(190_000)]);
    let cure = &by_a_tool.last().recommendations[0];
    assert_eq!((cure.action, cure.tool.as_deref()), (Action::LimitToolOutput, Some("search")));
    assert_eq!(
        compacted().then([chunk("book", 160_000)]).fired(Signal::Thrash)[0].action,
        Action::BreakIntoSubtasks
    );
    assert!(compacted().then((4..20).map(|n| call(n * 10_000))).fired(Signal::Thrash).is_empty());
}

#[test]
fn a_reset_is_advised_only_when_a_compaction_did_not_make_the_call_fit() {
    let refused = || event("llm_call").with(json!({"error": "context_overflow"}));
    let run = Run::of([call(100_000), refused(), refused(), event("compacted"), refused()]);
    assert_eq!(
        Vec::from_iter(run.triggers().iter().map(|advice| advice.action)),
        [Action::CompactContext, Action::ImmediateContextReset]
    );
}

#[test]
fn a_compaction_sent_or_inferred_is_tied_to_the_trigger_before_it() {
    let sent = [event("compacted").with(json!({"tokens_after": 100_000})), call(100_000)];
    for (events, inferred) in [(sent, false), ([call(100_000), call(100_000)], true)] {
        let run = nearly_full().wait(55).then(events);
        let (trigger, done) =
            (run.triggers()[0], run.reports.iter().find_map(|report| report.compaction.as_ref()).unwrap());
        assert_eq!((done.recommendation_id.as_ref(), done.inferred), (Some(&trigger.id), inferred));
        assert_eq!((done.delay_seconds, done.tokens_freed.0), (Some(60.0), 98_000));
        assert_eq!(done.predicted_gain, Some(trigger.estimated_quality_gain));
        assert!(done.actual_gain > 40.0 && (done.actual_gain - trigger.estimated_quality_gain).abs() < 0.2);
    }
}

#[test]
fn a_compaction_trigger_names_enough_to_drop_and_never_the_system_prompt_or_the_task() {
    let pinned = ["system", "task"].map(|kind| chunk(kind, 20_000).with(json!({"kind": kind})));
    let run = Run::of(pinned).then((0..16).map(|n| output(&format!("t{n}"), 10_000))).then([call(200_000)]);
    let advice = &run.last().recommendations[0];
    assert_eq!(advice.target_tokens.unwrap().0, 100_000);
    assert_eq!(advice.evict.as_deref().unwrap(), Vec::from_iter((0..10).map(|n| format!("t{n}"))));
}

#[test]
fn the_plan_drops_faults_first_and_the_last_holder_of_a_name_late() {
    let result =
        |id: &str, text: &str| tool("grep", id, text).with(json!({"call_id": id, "result_tokens": 1000}));
    let mut run = Run::of([
        chunk("question", 1000).with(json!({"kind": "message"})),
        chunk("contract", 1000).with(json!({"importance": 0.9})),
        chunk("reply", 1000).with(json!({"kind": "reply"})),
        result("unique", "retry_budget and parseHeader"),
        result("covered", "open_ledger"),
        result("covers", "open_ledger calls sync_ledger"),
        chunk("off-topic", 1000).with(json!({"relevance": 0})),
        chunk("wrong", 1000),
        event("chunk_flagged").with(json!({"chunk_id": "wrong"})),
        result("newest", "ok"),
    ]);
    let plan = crate::scoring::advice::eviction::plan(
        run.engine.context("a", None).unwrap(),
        crate::domain::units::Tokens(u64::MAX),
        &rules("").scoring,
    );
    let order = Vec::from_iter(plan.iter().map(|step| step.chunk.id.as_str()));
    assert_eq!(
        order,
        ["wrong", "off-topic", "covered", "unique", "covers", "reply", "contract", "question", "newest"]
    );
}

const POLICIES: &str = "
    [[policy]]
    name = 'payments'
    match = { labels = { team = 'payments' } }
    mode = 'observe'
    [[policy]]
    name = 'search'
    match = { agent_name = 'searcher', model = 'Claude-Sonnet-4-20250514' }
    percent = 25
    budget_tokens = 120_000
    lead_calls = 4";

#[test]
fn the_first_policy_that_matches_applies_and_observing_changes_only_the_mark() {
    let under = |fields| Run::under(POLICIES).then([call(198_000).with(fields)]).reports.remove(0);
    let (observed, plain) =
        (under(json!({"labels": {"team": "payments"}, "agent_name": "searcher"})), under(json!({})));
    assert_eq!(
        (observed.policy.name.as_str(), observed.policy.mode, plain.policy.mode),
        ("payments", Mode::Observe, Mode::Observe)
    );
    assert_eq!(Run::of([call(198_000)]).last().policy.mode, Mode::Enforce, "with no policy listed");
    assert_eq!(
        (observed.recommendations, observed.policy.revision),
        (plain.recommendations, plain.policy.revision.clone())
    );

    let budgeted = under(json!({"agent_name": "searcher"}));
    assert_eq!(
        (budgeted.model.context_window.0, budgeted.model.window_source),
        (120_000, WindowSource::Policy)
    );
    assert_eq!(budgeted.recommendations[0].priority, Priority::Critical);
    assert_ne!(budgeted.policy.revision, plain.policy.revision);
}

#[test]
fn a_policy_s_lead_time_brings_the_warning_forward() {
    let growing = [call(90_000), call(100_000)].map(|call| call.with(json!({"agent_name": "searcher"})));
    assert_eq!(Run::under(POLICIES).then(growing.clone()).fired(Signal::Overflow).len(), 1);
    assert_eq!(
        Run::under(&POLICIES.replace("lead_calls = 4", "")).then(growing).fired(Signal::Overflow).len(),
        0
    );
}

#[test]
fn raising_the_enforced_share_only_adds_sessions() {
    let enforced = |percent: &str| {
        let sessions = (0..1000).map(|n| call(1000).with(json!({"agent_name": "searcher", "session_id": n})));
        let run = Run::under(&POLICIES.replace("percent = 25", percent)).then(sessions);
        let enforced = run.reports.into_iter().filter(|report| report.policy.mode == Mode::Enforce);
        std::collections::HashSet::<_>::from_iter(enforced.map(|report| report.session_id))
    };
    let (quarter, half) = (enforced("percent = 25"), enforced("percent = 50"));
    assert!(
        (200..300).contains(&quarter.len()) && (450..550).contains(&half.len()) && quarter.is_subset(&half)
    );
    assert_eq!((enforced("percent = 0").len(), enforced("percent = 100").len()), (0, 1000));
}

#[test]
fn output_that_will_not_fit_is_never_put_down_to_a_stale_count() {
    for before in [vec![], vec![call(100_000)]] {
        let run = Run::of(before).then([event("compacted"), call(92_000), output("t", 120_000)]);
        assert_eq!(run.fired(Signal::Overflow)[0].priority, Priority::Critical);
    }
}

#[test]
fn filling_the_window_again_after_an_eviction_triggers_again() {
    let run = Run::of([call(100_000), output("a", 40_000), call(140_000), output("b", 65_000)]);
    let run = run.then([
        event("chunks_removed").with(json!({"chunk_ids": ["b"]})),
        call(141_000),
        output("c", 70_000),
    ]);
    assert_eq!(fired(&run).iter().filter(|trigger| *trigger == "overflow critical 1").count(), 2);
}

#[test]
fn a_copy_of_a_call_does_not_reopen_a_session_that_has_ended() {
    let copy = call(199_000).with(json!({"call_id": "m"}));
    assert_eq!(Run::of([copy.clone(), event("session_ended"), copy]).reports.len(), 2);
}

#[test]
fn advice_on_a_very_large_context_follows_its_chunks() {
    let copy = |id: &str, version: u32| chunk(id, 10).with(json!({"source": &id[..1], "version": version}));
    let filler = (0..1100).map(|n| chunk(&format!("filler-{n}"), 10));
    let run =
        Run::of(filler).then([copy("a1", 1), copy("a2", 2), copy("b1", 1), copy("b2", 2), call(12_000)]);
    let evicted = |run: &Run| run.last().recommendations[0].evict.as_deref().unwrap().to_vec();
    assert_eq!(evicted(&run), ["a1", "b1"]);
    let run = run.then([event("chunks_removed").with(json!({"chunk_ids": ["a2"]})), call(12_000)]);
    assert_eq!(evicted(&run), ["b1"]);
}
