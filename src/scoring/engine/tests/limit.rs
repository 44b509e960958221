//! The limit that an agent really meets, and being warned of it in time.

use serde_json::{Value, json};

use super::*;
use crate::domain::report::{Action, LimitSource, Priority, Status, WindowSource};

fn limit(run: &Run) -> (u64, Option<LimitSource>) {
    (run.last().model.limit().0, run.last().model.limit_source)
}

fn window(run: &Run) -> (u64, WindowSource) {
    (run.last().model.context_window.0, run.last().model.window_source)
}

fn is_pressed(run: &Run) -> bool {
    run.triggers()
        .iter()
        .any(|advice| advice.priority >= Priority::High || advice.action == Action::CompactContext)
}

/// Calls that grow by 5,000 tokens, with `fields`.
fn climb(from: u64, to: u64, fields: &Value) -> Vec<Value> {
    (from..=to).step_by(5000).map(|tokens| call(tokens).with(fields.clone())).collect()
}

fn claude_code(version: &str, model: &str) -> Value {
    json!({"model": model, "labels": {"harness": "claude-code", "harness_version": version}})
}

fn forced() -> Value {
    event("compacted").with(json!({"forced": true}))
}

#[test]
fn a_harness_is_warned_before_it_compacts_by_itself() {
    let run = Run::of(climb(100_000, 170_000, &claude_code("2.1.37", "claude-opus-4-6")));
    assert_eq!(
        (window(&run), limit(&run)),
        ((200_000, WindowSource::Harness), (167_000, Some(LimitSource::Harness)))
    );
    let [advice] = run.fired(Signal::Overflow)[..] else { panic!("{:?}", run.triggers()) };
    assert_eq!((advice.action, advice.priority), (Action::CompactContext, Priority::High));
    assert!(advice.reason.contains("2,000 tokens are left of the 167,000 at which claude-code compacts"));
    assert_ne!(run.last().status, Status::Critical);
}

#[test]
fn a_harness_s_limit_depends_on_its_version_and_the_model() {
    let on = |fields| limit(&Run::of([call(1000).with(fields)])).0;
    assert_eq!(on(claude_code("2.1.7", "claude-opus-4-5")), 155_000);
    assert_eq!(on(claude_code("2.1.150", "claude-opus-4-7")), 967_000);
    assert_eq!(on(claude_code("2.1.37", "claude-opus-4-6[1m]")), 967_000);
    assert_eq!(on(json!({"model": "gpt-5.5", "labels": {"harness": "codex"}})), 244_800);
    assert_eq!(on(json!({"labels": {"harness": "our-own"}})), 200_000);
}

#[test]
fn a_window_that_depends_on_the_plan_is_a_guess_until_the_session_settles_it() {
    let either = claude_code("2.1.110", "claude-opus-4-6");
    let early = || Run::of(climb(100_000, 165_000, &either));
    assert_eq!((window(&early()), is_pressed(&early())), ((200_000, WindowSource::Assumed), false));

    let large = early().then(climb(170_000, 260_000, &either));
    assert_eq!((window(&large), is_pressed(&large)), ((1_000_000, WindowSource::Catalog), false));

    let small = early().then([forced()]).then(climb(50_000, 165_000, &either));
    assert_eq!((limit(&small), is_pressed(&small)), ((167_000, Some(LimitSource::Compaction)), true));
}

#[test]
fn a_guess_never_orders_a_compaction() {
    let run = Run::of(climb(60_000, 125_000, &json!({"model": "prod-7"})));
    assert!(!run.fired(Signal::Overflow).is_empty() && !is_pressed(&run));
}

#[test]
fn a_budget_replaces_a_guess_even_if_it_is_larger() {
    let run = Run::under("[[policy]]\nname = 'p'\nbudget_tokens = 150_000");
    let run = run.then(climb(100_000, 145_000, &json!({"model": "prod-7"})));
    assert_eq!((window(&run), is_pressed(&run)), ((150_000, WindowSource::Policy), true));
}

#[test]
fn a_window_given_outright_stays_the_limit() {
    let configured = Run::under("[[model]]\nname = 'claude-opus-4-6'\ncontext_window = 400_000");
    let harness = claude_code("2.1.37", "claude-opus-4-6");
    let stated = json!({"context_window": 400_000});
    for (run, fields) in [(configured, harness), (Run::under(""), stated)] {
        let run = run.then([call(160_000).with(fields.clone()), forced(), call(40_000).with(fields)]);
        assert_eq!(limit(&run), (400_000, None));
    }
}

#[test]
fn reserved_output_comes_out_of_a_shared_window_only() {
    let served = json!({"model": "local", "context_window": 131_072, "max_output_tokens": 65_536});
    let run = Run::of(climb(40_000, 64_000, &served));
    assert_eq!((limit(&run), is_pressed(&run)), ((65_536, Some(LimitSource::ReservedOutput)), true));

    let gpt = call(1000).with(json!({"model": "gpt-5", "max_output_tokens": 128_000}));
    assert_eq!(limit(&Run::of([gpt.clone()])), (272_000, None));
    assert_eq!(limit(&Run::of([gpt.with(json!({"context_window": 400_000}))])).0, 272_000);
}

#[test]
fn a_reserve_that_takes_nothing_from_the_prompt_is_no_limit() {
    let whatever_is_left = [20_011, 31_207].map(|n| call(n).with(json!({"max_output_tokens": 200_000 - n})));
    assert!(Run::of(whatever_is_left).triggers().is_empty());
    let unenforced = Run::of(climb(130_000, 150_000, &json!({"max_output_tokens": 64_000})));
    assert_eq!(limit(&unenforced), (200_000, None));
}

#[test]
fn a_refusal_that_names_the_limit_teaches_it_until_a_call_passes_it() {
    let refusal = event("llm_call").with(json!({"error": "context_overflow", "limit_tokens": 120_000}));
    let run = Run::of([call(110_000), refusal.clone(), event("compacted")]).then(climb(
        30_000,
        115_000,
        &json!({}),
    ));
    assert_eq!((window(&run), run.fired(Signal::Overflow).len()), ((120_000, WindowSource::Refusal), 2));
    assert_eq!(window(&run.then([call(125_000)])), (200_000, WindowSource::Catalog));

    let stated = Run::of([call(110_000).with(json!({"context_window": 262_144})), refusal]);
    assert_eq!((window(&stated).0, limit(&stated)), (262_144, (120_000, Some(LimitSource::Refusal))));
}

#[test]
fn a_switch_to_a_smaller_model_warns_before_its_first_call() {
    let run = Run::of([call(130_000), event("model_changed").with(json!({"model": "gpt-4o"}))]);
    assert_eq!(run.fired(Signal::Overflow)[0].priority, Priority::Critical);
}

#[test]
fn one_forced_compaction_teaches_the_limit_and_so_do_two_alike_that_nothing_asked_for() {
    let generation = |end: Value| climb(20_000, 100_000, &json!({})).into_iter().chain([end]);
    assert_eq!(limit(&Run::of(generation(forced()))), (100_000, Some(LimitSource::Compaction)));

    let once = Run::of(generation(event("compacted")));
    assert_eq!(limit(&once), (200_000, None));
    let twice = once.then(generation(event("compacted")));
    assert_eq!(limit(&twice).0, 100_000);
    assert_eq!(limit(&twice.then(climb(20_000, 110_000, &json!({})))), (200_000, None));
}

#[test]
fn a_compaction_that_a_person_or_our_advice_asked_for_teaches_nothing() {
    let by_hand = event("compacted").with(json!({"forced": false}));
    for (size, end) in [(100_000, by_hand), (170_000, event("compacted"))] {
        let generation = || climb(20_000, size, &json!({})).into_iter().chain([end.clone()]);
        assert_eq!(limit(&Run::of(generation()).then(generation())), (200_000, None));
    }
}

#[test]
fn a_count_that_stands_still_as_content_arrives_is_being_cut() {
    let steps =
        |size: fn(u64) -> u64| Run::of((0..4).flat_map(|n| [output(&n.to_string(), 3000), call(size(n))]));
    let cut = steps(|_| 16_386);
    assert_eq!((limit(&cut), is_pressed(&cut)), ((16_386, Some(LimitSource::Truncation)), true));
    assert_eq!(limit(&cut.then([call(20_000)])), (200_000, None));
    assert_eq!(limit(&steps(|n| 16_386 + 400 * n)), (200_000, None));
}

/// The call at which an agent is first warned, if it adds 8,000 tokens every `millis` to a window of 128,000.
fn warned_at(first: u64, millis: u64, results_have_sizes: bool, fields: &Value) -> u64 {
    let step = |n: u64| {
        let at = |offset| json!({"model": "gpt-4o", "timestamp": Timestamp(START.0 + (n * millis + offset) as i64)});
        let result = output(&n.to_string(), if results_have_sizes { 8000 } else { 0 });
        [call(first + 8000 * n).with(at(0)), result.with(at(millis - 1))].map(|it| it.with(fields.clone()))
    };
    let run = Run::of((0..16).flat_map(step));
    let warns = |report: &&Report| report.triggers().any(|advice| advice.signal == Signal::Overflow);
    run.reports.iter().find(warns).unwrap().context.tokens.0
}

#[test]
fn a_traced_agent_is_warned_in_time_however_its_batches_fall() {
    for (millis, first) in
        [900, 1020, 1200, 2550, 4000, 6000, 20_000].into_iter().flat_map(|it| [(it, 1000), (it, 4000)])
    {
        for results_have_sizes in [true, false] {
            let warned = warned_at(first, millis, results_have_sizes, &json!({"trace_id": "t"}));
            // The next call begins as the span ends. The span may then wait 5 seconds, and the advice takes a moment.
            let reached = warned + 8000 * (1 + 5200 / millis);
            let case = format!("{millis} ms from {first}, sizes: {results_have_sizes}");
            assert!((104_000..=128_000).contains(&reached), "{reached} at {case}");
        }
    }
}

#[test]
fn an_agent_that_sends_its_own_events_is_warned_no_earlier_for_being_fast() {
    assert_eq!(warned_at(8000, 1200, false, &json!({})), 120_000);
}

#[test]
fn a_traced_agent_that_compacts_just_to_its_target_is_seen_to_have_compacted() {
    let traced = |n: u64, tokens| {
        call(tokens).with(at(n as u32)).with(json!({"model": "gpt-4o", "trace_id": "t", "output_tokens": 50}))
    };
    let run = Run::of((1..=9).map(|n| traced(n, 8000 * n)));
    let target = run.fired(Signal::Overflow)[0].target_tokens.unwrap().0;
    let run = run.then([traced(10, target), traced(11, target + 8000)]);
    assert_eq!(run.last().context.generation, 1);
}
