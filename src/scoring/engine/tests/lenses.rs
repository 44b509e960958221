//! Models, and the three lenses with their sources' worked examples.

use serde_json::json;

use super::*;
use crate::domain::report::{Action, Priority, Status, WindowSource};

const DAY: u32 = 86_400;
const REVIEW: &str = "Review the authentication module for security vulnerabilities";

#[track_caller]
fn assert_near(actual: Option<f64>, expected: f64) {
    assert!(actual.is_some_and(|actual| (actual - expected).abs() < 1e-3), "{actual:?} isn't {expected}");
}

fn on(model: &str, tokens: u64) -> Value {
    call(tokens).with(json!({"model": model}))
}

fn window(run: &Run) -> (u64, WindowSource) {
    (run.last().model.context_window.0, run.last().model.window_source)
}

fn text(id: &str, text: &str) -> Value {
    json!({"type": "chunk", "chunk_id": id, "text": text})
}

/// The ids that the first advice about `signal` names.
fn named(run: &Run, signal: Signal) -> Vec<&str> {
    let mut listed = run.reports.iter().flat_map(|report| &report.recommendations);
    let advice = listed.find(|advice| advice.signal == signal).unwrap();
    advice.evict.iter().chain(&advice.chunk_ids).flat_map(|ids| ids.iter()).map(String::as_str).collect()
}

#[test]
fn provider_spellings_find_their_model() {
    for name in [
        "claude-sonnet-4-20250514",
        "bedrock/us.anthropic.claude-sonnet-4-20250514-v1:0",
        "anthropic/claude-sonnet-4",
        "Claude-Sonnet-4",
    ] {
        assert_eq!(Run::of([on(name, 1000)]).last().model.profile.as_deref(), Some("claude-sonnet-4"));
    }
}

#[test]
fn a_long_context_variant_has_its_own_window_and_curve() {
    let run = Run::of([on("claude-sonnet-4-5[1m]", 219_313)]);
    assert_eq!((window(&run).0, run.last().model.onset.0, run.triggers().len()), (1_000_000, 650_000, 0));
}

#[test]
fn a_window_comes_from_the_event_then_the_configuration_then_the_catalog() {
    let models = "[[model]]\nname = 'prod-2'\nsame_as = 'gpt-4o'\n[[model]]\nname = 'o3'\ncontext_window = 90_000\nonset = 10_000";
    let under = |event| Run::under(models).then([event]);
    assert_eq!(
        window(&under(on("o3", 1).with(json!({"context_window": 50_000})))),
        (50_000, WindowSource::Event)
    );
    assert_eq!(window(&under(on("openai/o3", 1))), (90_000, WindowSource::Config));
    assert_eq!(under(on("o3", 1)).last().model.onset.0, 10_000);
    assert_eq!(window(&under(on("azure/prod-2", 1))), (128_000, WindowSource::Catalog));
    assert_eq!(window(&under(on("prod-3", 1))), (128_000, WindowSource::Assumed));
}

#[test]
fn a_larger_call_disproves_a_listed_window_but_not_a_stated_one() {
    assert_eq!(window(&Run::of([call(210_000), call(100_000)])), (420_000, WindowSource::Assumed));
    let switched = Run::of([call(210_000), on("gpt-4o", 120_000), on("gpt-4o", 121_000)]);
    assert_eq!(window(&switched), (128_000, WindowSource::Catalog));
    assert_eq!(
        window(&Run::of([call(210_000).with(json!({"context_window": 200_000}))])),
        (200_000, WindowSource::Event)
    );
}

#[test]
fn nobody_is_reset_on_a_guessed_window() {
    let run = Run::of([on("prod-eastus-2", 120_000), output("t", 190_000), on("prod-eastus-2", 310_000)]);
    assert_eq!(window(&run), (620_000, WindowSource::Assumed));
    assert!(run.triggers().iter().all(|advice| advice.priority < Priority::Critical));
}

#[test]
fn a_real_overflow_is_critical_and_proves_no_window() {
    let run = Run::of([call(150_000), call(260_000).with(json!({"error": "context_overflow"}))]);
    assert_eq!(
        (run.last().status, window(&run).0, run.last().context.tokens.0),
        (Status::Critical, 200_000, 150_000)
    );
}

#[test]
fn capacity_follows_the_formulas_of_its_source() {
    let tools = (0..12).map(|n| output(&n.to_string(), 0));
    // x = 0.25, q = 0.9, r = 0.8105: 36 + 20.26 + 15 + 15.
    let capacity = Run::of(tools).then([on("claude-opus-4", 155_000)]).last().capacity;
    assert_eq!(
        json!(capacity),
        json!({
            "score": 86, "retrieval_accuracy": "good", "middle_content_risk": "critical",
            "hallucination_risk": "moderate", "tool_call_burden": "moderate", "session_length_risk": "low",
        })
    );
}

#[test]
fn minutes_are_active_ones_since_the_last_compaction() {
    let risk = |run: &Run| run.last().capacity.session_length_risk.as_str();
    assert_eq!(risk(&Run::of([call(1000)]).wait(3 * 3600).then([call(1100)])), "low");
    let long = Run::of((0..=92).map(|minute| call(1000).with(at(minute * 60))));
    assert_eq!((risk(&long), long.fired(Signal::Fatigue)[0].action), ("critical", Action::SessionCheckpoint));
    assert_eq!(risk(&long.then([event("compacted").with(at(93 * 60))])), "low");
}

#[test]
fn the_patterns_score_uses_its_own_source_s_thresholds() {
    // 0.75 × 0.5, and 0.3 × the way from 100,000 to 180,000.
    assert_near(Some(Run::of([on("claude-opus-4-5", 150_000)]).last().patterns.score), 1.0 - 0.375 - 0.1875);
    assert_near(Some(Run::of([on("gpt-5.2", 132_000)]).last().patterns.score), 0.85);
}

#[test]
fn density_worked_example() {
    let parts = [("auth", 300, 1), ("schema", 80, 1), ("roadmap", 100, 0), ("build", 20, 0)];
    let run =
        Run::of(parts.map(|(id, tokens, relevance)| chunk(id, tokens).with(json!({"relevance": relevance}))))
            .then([call(500)]);
    assert_near(run.last().quality.density, 0.76);
    assert_near(run.last().quality.score, 0.76);
    assert_eq!(run.last().recommendations[0].evict.as_deref().unwrap(), ["roadmap", "build"]);
}

#[test]
fn contamination_worked_example() {
    let tagged = |id, tokens, task| chunk(id, tokens).with(json!({"task_id": task}));
    let run = Run::of([
        task("1"),
        tagged("summary", 100, "1").with(json!({"gated": true})),
        task("2"),
        tagged("logs", 150, "2"),
        task("3"),
    ]);
    let run = run.then([tagged("diff", 600, "3"), tagged("guide", 150, "3"), call(1000)]);
    assert_near(run.last().quality.contamination_score, 0.85);
    assert_eq!(named(&run, Signal::Contamination), ["logs"]);
}

#[test]
fn freshness_worked_example() {
    let dated = |(id, day, importance): (&str, u32, f64)| {
        chunk(id, 200).with(json!({"modified_at": START.plus_seconds(day * DAY), "importance": importance}))
    };
    let run = Run::under("").wait(7 * DAY).then([task("t").with(json!({"lifetime_seconds": 7 * DAY}))]);
    let run =
        run.then([("code", 6, 1.0), ("requirements", 1, 0.8), ("api", 5, 0.5)].map(dated)).then([call(600)]);
    assert_near(run.last().quality.freshness, 0.5776);
    assert_eq!(named(&run, Signal::Staleness), ["requirements"]);
    // Two days on, the requirements are capped at wholly stale.
    assert_near(
        run.wait(2 * DAY).then([call(600)]).last().quality.freshness,
        (4.0 / 7.0 + 0.5 * 3.0 / 7.0) / 2.3,
    );
}

#[test]
fn what_cannot_be_measured_is_null() {
    let run = Run::of([call(5000)]);
    let quality = run.last().quality;
    assert_eq!([quality.density, quality.contamination_score, quality.freshness, quality.score], [None; 4]);
    assert_eq!(
        json!(run.last().patterns),
        json!({"score": 1.0, "lost_in_middle": null, "poisoning": null, "distraction": null, "confusion": null, "clash": null, "loop": null})
    );
    assert_eq!(run.last().status, Status::Healthy);
}

#[test]
fn an_empty_context_has_no_density_and_a_tiny_one_is_flagged() {
    let judged = |run: Run| (run.last().quality.density, run.last().quality.insufficient_context);
    assert_eq!(judged(Run::of([chunk("c", 500), call(500), event("compacted")])), (Some(0.0), true));
    assert_eq!(judged(Run::of([chunk("c", 60).with(json!({"relevance": 1})), call(60)])), (None, true));
}

#[test]
fn ratios_are_over_what_can_be_judged_and_coverage_says_how_much_is_known() {
    let run = Run::of([
        chunk("judged", 1000).with(json!({"relevance": 0.5})),
        chunk("unjudged", 4000),
        call(20_000),
    ]);
    assert_eq!((run.last().quality.density, run.last().quality.coverage), (Some(0.5), Some(0.25)));
}

#[test]
fn density_from_text_is_judged_sentence_by_sentence_and_costs_little() {
    let (relevant, other) =
        ("Authentication modules check tokens. ", "Our marketing roadmap lists podcasts. ");
    let start = || Run::of([task("t").with(json!({"description": REVIEW}))]);
    let run = start().then([text("mixed", &(relevant.repeat(150) + &other.repeat(450))), call(6000)]);
    assert!((run.last().quality.density.unwrap() - 0.25).abs() < 0.04);

    let noise = start().then([text("noise", &other.repeat(5000)), call(50_000)]);
    assert_eq!((noise.last().quality.density, noise.triggers().len()), (Some(0.0), 0));
    assert!(start().then([call(50_000)]).last().health_score - noise.last().health_score < 3.0);
}

#[test]
fn a_new_task_judges_old_chunks_again_from_their_sketches() {
    let sketched = text("auth", "The authentication module has security checks.")
        .with(json!({"tokens": 300, "relevance": 1}));
    let run = Run::of([
        task("1").with(json!({"description": REVIEW})),
        sketched,
        chunk("bare", 100).with(json!({"relevance": 1})),
    ]);
    let run = run.then([task("2").with(json!({"description": "Plan the marketing roadmap"})), call(400)]);
    assert_near(run.last().quality.density, 0.25);
}

#[test]
fn an_untagged_chunk_belongs_to_the_stage_it_arrived_in() {
    let stage = |id: &str| task("t").with(json!({"stage_id": id}));
    let pinned = ["system", "task"].map(|kind| chunk(kind, 1000).with(json!({"kind": kind})));
    let run = Run::of([stage("plan")]).then(pinned).then([chunk("notes", 2000), call(4000)]);
    assert_near(run.last().quality.contamination_score, 1.0);
    let run = run.then([stage("build"), call(4000)]);
    assert_near(run.last().quality.contamination_score, 0.5);
    assert_eq!(named(&run, Signal::Contamination), ["notes"]);
}

#[test]
fn poison_follows_what_was_derived_from_it() {
    let derived = |id, parent: &str| chunk(id, 1000).with(json!({"derived_from": [parent]}));
    let remove = |ids: &[&str]| event("chunks_removed").with(json!({"chunk_ids": ids}));
    let run = Run::of([
        chunk("clean", 4000),
        chunk("bad", 1000),
        derived("summary", "bad"),
        derived("gone", "summary"),
        derived("plan", "gone"),
    ]);
    let run = run.then([remove(&["gone"]), event("chunk_flagged").with(json!({"chunk_id": "bad"}))]);
    assert_eq!(named(&run, Signal::Poisoning), ["bad", "summary", "plan"]);

    let run = run.then([remove(&["bad", "summary", "plan"]), derived("afterthought", "plan"), call(5000)]);
    assert_eq!(run.last().recommendations[0].evict.as_deref().unwrap(), ["afterthought"]);
    let corrected = run.then([chunk("afterthought", 1000), call(5000)]);
    assert_eq!(corrected.last().patterns.poisoning, Some(0.0));
}

#[test]
fn errors_that_persist_after_a_flag_call_for_going_back_and_then_for_checking() {
    let failures = (0..3).map(|n| output(&format!("t{n}"), 10).with(json!({"error": true})));
    let run = Run::of([
        chunk("clean", 4000),
        chunk("bad", 1000),
        event("chunk_flagged").with(json!({"chunk_id": "bad"})),
    ])
    .then(failures);
    let run = run.then([event("chunks_removed").with(json!({"chunk_ids": ["bad"]}))]);
    let fired = run.fired(Signal::Poisoning);
    assert_eq!(
        Vec::from_iter(fired.iter().map(|advice| advice.action)),
        [Action::EvictChunks, Action::TruncateContext, Action::VerifyOutputs]
    );
    assert_eq!(fired[1].evict.as_deref().unwrap(), ["bad", "t0", "t1", "t2"]);
}

#[test]
fn two_versions_of_one_source_clash_and_two_copies_distract() {
    let edition =
        |id, version: &str| chunk(id, 4000).with(json!({"source": "policy.md", "version": version}));
    assert_eq!(named(&Run::of([edition("old", "1"), edition("new", "2")]), Signal::Clash), ["old"]);
    let copies = Run::of([edition("first", "1"), edition("second", "1")]);
    assert_eq!(
        (named(&copies, Signal::Distraction), copies.last().patterns.clash),
        (vec!["first"], Some(0.0))
    );
}

#[test]
fn a_file_read_around_an_edit_clashes_but_a_test_run_twice_does_not() {
    let twice = |name, arguments| {
        Run::of([tool(name, arguments, "before"), tool(name, arguments, "after"), call(900)])
    };
    assert_eq!(named(&twice("bash", "cat a.py"), Signal::Clash), ["tool-1"]);
    let pointer = tool("read", "a.py", "File unchanged since last read.");
    assert!(Run::of([tool("read", "a.py", "x = 1"), pointer]).triggers().is_empty());
    assert_eq!(twice("bash", "pytest").last().patterns.clash, None);
}

#[test]
fn interleaved_tasks_confuse_but_tasks_in_turn_do_not() {
    let of_tasks = |tasks: &str| {
        let chunks = tasks
            .chars()
            .enumerate()
            .map(|(n, task)| chunk(&format!("{task}{n}"), 2000).with(json!({"task_id": task})));
        Run::of(chunks).then([call(12_000)])
    };
    assert_eq!(of_tasks("aaabbb").last().patterns.confusion, Some(0.0));
    let mixed = of_tasks("ababab");
    assert_near(mixed.last().patterns.confusion, 4.0 / 6.0);
    assert_eq!(
        (mixed.fired(Signal::Confusion)[0].action, named(&mixed, Signal::Confusion)),
        (Action::BreakIntoSubtasks, vec!["b1"])
    );
}

#[test]
fn what_matters_is_lost_only_in_the_middle_of_a_long_context() {
    let key = || chunk("key", 100).with(json!({"importance": 1}));
    let placed = |before, after| {
        Run::of([chunk("before", before), key(), chunk("after", after), call(before + after + 100)])
    };
    let risk = |run: &Run| run.last().patterns.lost_in_middle.unwrap();
    assert!([placed(0, 140_000), placed(140_000, 0), placed(2000, 2000)].iter().all(|run| risk(run) < 0.05));
    let buried = placed(70_000, 70_000);
    assert_eq!((risk(&buried), named(&buried, Signal::LostInMiddle)), (1.0, vec!["key"]));
    assert!(risk(&buried.then([key(), call(140_100)])) < 0.05);
    // Its place is known from the calls alone.
    assert!(risk(&Run::of([call(70_000), key(), call(100_000), call(140_000)])) > 0.99);
}

#[test]
fn a_task_that_follows_a_long_system_prompt_is_at_the_beginning() {
    let opening = [
        chunk("system", 30_000).with(json!({"kind": "system"})),
        chunk("task", 500).with(json!({"kind": "task"})),
    ];
    assert_eq!(Run::of(opening).then([call(90_000)]).last().patterns.lost_in_middle, Some(0.0));
}

#[test]
fn polling_with_changing_results_is_not_a_loop() {
    let run =
        Run::of((0..12).flat_map(|n| [tool("status", "7", &format!("{}% done", n * 8)), call(9000 + n)]));
    assert_eq!((run.last().window.tool_calls, run.triggers().len()), (12, 0));
}

#[test]
fn a_cycle_of_up_to_five_calls_with_the_same_results_is_a_loop() {
    for (length, error, repeats) in [(1, false, 5), (1, true, 3), (2, false, 3), (3, true, 3), (5, false, 3)]
    {
        let cycle = (0..length)
            .map(|step| tool("run", &step.to_string(), "same").with(json!({"error": error})))
            .cycle();
        assert!(Run::of(cycle.clone().take(length * repeats - 1)).fired(Signal::Loop).is_empty());
        assert_eq!(named(&Run::of(cycle.take(length * repeats)), Signal::Loop).len(), length * repeats);
    }
}

#[test]
fn calls_that_cannot_be_compared_are_no_loop() {
    let run =
        Run::of(vec![json!({"type": "tool_call", "tool": "write", "result": "ok"}); 20]).then([call(900)]);
    assert_eq!(run.last().patterns.looping, None);
}

#[test]
fn a_failure_that_repeats_is_a_loop_even_without_its_arguments() {
    let failure = json!({"type": "tool_call", "tool": "run_tests", "result": "1 failed", "error": true});
    assert_eq!(Run::of(vec![failure; 3]).fired(Signal::Loop).len(), 1);
}

#[test]
fn passages_of_one_document_are_neither_copies_nor_a_clash_until_it_changes() {
    let passage = |id: &str, version: Value| {
        text(id, id).with(json!({"tokens": 4000, "source": "policy.md", "version": version}))
    };
    assert!(
        Run::of([passage("refunds", Value::Null), passage("shipping", Value::Null)]).triggers().is_empty()
    );
    let run = Run::of([passage("refunds", json!(1)), passage("shipping", json!(1))]);
    assert!(run.triggers().is_empty());
    assert_eq!(named(&run.then([passage("revised", json!(2))]), Signal::Clash), ["refunds", "shipping"]);
}

#[test]
fn a_clash_keeps_the_version_that_is_newer_and_sound() {
    let edition = |id: &str, age| {
        chunk(id, 4000)
            .with(json!({"source": "a.md", "version": id, "modified_at": START.minus_seconds(age)}))
    };
    assert_eq!(named(&Run::of([edition("new", 10), edition("old", 99)]), Signal::Clash), ["old"]);
    let flagged = Run::of([
        edition("old", 99),
        edition("new", 10),
        event("chunk_flagged").with(json!({"chunk_id": "new"})),
        call(8000),
    ]);
    assert_eq!(
        Vec::from_iter(flagged.last().recommendations.iter().map(|advice| advice.signal)),
        [Signal::Poisoning]
    );
}

#[test]
fn a_stated_window_outlasts_another_spelling_and_a_fallback_that_failed() {
    let stated = || Run::of([call(300_000).with(json!({"context_window": 1_000_000}))]);
    for next in
        [on("claude-sonnet-4-20250514", 301_000), on("gpt-4o", 0).with(json!({"error": "rate limit"}))]
    {
        assert_eq!(window(&stated().then([next])), (1_000_000, WindowSource::Event));
    }
}

#[test]
fn a_successor_has_its_family_s_window_as_a_guess() {
    assert_eq!(window(&Run::of([on("claude-opus-5", 1000)])), (1_000_000, WindowSource::Catalog));
    assert_eq!(window(&Run::of([on("claude-opus-99", 1000)])), (1_000_000, WindowSource::Assumed));
}
