//! Counting: the size of the context, the window, resends, late events and compactions.

use serde_json::json;

use super::*;
use crate::domain::event::Cause;
use crate::domain::units::Tokens;

fn sizes(run: &Run) -> Vec<u64> {
    run.reports.iter().map(|report| report.context.tokens.0).collect()
}

fn calls<const N: usize>(sizes: [u64; N]) -> Run {
    Run::of(sizes.map(call))
}

#[test]
fn the_context_is_the_last_call_not_a_total() {
    assert_eq!(sizes(&calls([50_000, 60_000, 70_000])), [50_000, 60_000, 70_000]);
}

#[test]
fn a_subagent_and_another_session_have_their_own_contexts() {
    let subagent = call(8000).with(json!({"agent_id": "b", "parent_agent_id": "a"}));
    let run = Run::of([call(90_000), subagent, call(3000).with(json!({"session_id": "2"})), call(92_000)]);
    let last = run.last();
    assert_eq!(
        (last.context.tokens.0, last.context.generation, last.window.llm_calls, last.sequence),
        (92_000, 0, 2, 2)
    );
}

#[test]
fn streamed_copies_of_a_call_count_once_with_their_final_counts() {
    let copy = |output: u32| call(9000).with(json!({"call_id": "m1", "output_tokens": output}));
    let run = Run::of([copy(9), copy(159), copy(9), event("session_ended")]);
    let last = run.last();
    assert_eq!((run.reports.len(), last.window.llm_calls, last.context.projected_tokens.0), (2, 1, 9159));
    let session = last.session.as_ref().unwrap();
    assert_eq!((session.llm_calls, session.input_tokens.0, session.output_tokens.0), (1, 9000, 159));
}

#[test]
fn a_retry_under_the_id_of_a_failed_call_counts() {
    let id = json!({"call_id": "m1"});
    let run = Run::of([
        event("llm_call").with(json!({"error": "overloaded"})).with(id.clone()),
        call(9000).with(id),
    ]);
    assert_eq!(sizes(&run), [0, 9000]);
}

#[test]
fn an_all_zero_frame_changes_nothing() {
    let run = Run::of([call(70_910), call(0).with(json!({"model": "<synthetic>"})), event("session_ended")]);
    assert_eq!((sizes(&run), run.last().model.name.as_deref()), (vec![70_910; 2], Some("claude-sonnet-4")));
}

#[test]
fn a_late_event_counts_but_rewinds_nothing() {
    let new = call(60_000).with(at(100)).with(json!({"labels": {"stage": "new"}}));
    let old =
        call(10_000).with(at(50)).with(json!({"model": "gpt-4", "labels": {"stage": "old", "team": "x"}}));
    let run = Run::of([new, output("old", 40_000).with(at(60)), old]);
    let last = run.last();
    assert_eq!(
        (last.context.tokens.0, last.context.projected_tokens.0, last.window.llm_calls),
        (60_000, 60_000, 2)
    );
    assert_eq!((last.timestamp, last.model.context_window.0), (START.plus_seconds(100), 200_000));
    assert_eq!(json!(last.labels), json!({"stage": "new", "team": "x"}));
}

#[test]
fn output_that_overtakes_its_call_is_still_projected() {
    let run = Run::of([output("t", 7000).with(at(20)), call(10_000).with(at(10))]);
    assert_eq!(run.last().context.projected_tokens.0, 17_000);
}

#[test]
fn the_window_slides_on_event_time() {
    let failed = output("t", 500).with(json!({"error": true}));
    let run = Run::of([
        call(1000).with(at(0)),
        failed.with(at(40)),
        call(1500).with(at(899)),
        call(1700).with(at(901)),
        call(1800).with(at(941)),
    ]);
    let counts =
        |report: &Report| (report.window.llm_calls, report.window.tool_errors, report.window.tokens_added.0);
    assert_eq!(
        Vec::from_iter(run.reports.iter().map(counts)),
        [(1, 0, 0), (2, 1, 500), (2, 1, 700), (3, 0, 300)]
    );
}

#[test]
fn the_window_names_the_five_largest_tools() {
    let outputs =
        (1..=7).map(|n| output(&format!("t{n}"), n * 100).with(json!({"tool": format!("tool{n}")})));
    let run = Run::of(outputs).then([call(5000)]);
    assert_eq!(
        Vec::from_iter(run.last().window.tokens_by_tool.values().map(|tokens| tokens.0)),
        [300, 400, 500, 600, 700]
    );
}

#[test]
fn hidden_reasoning_does_not_fill_the_window() {
    let run = Run::of([call(20_000).with(json!({"output_tokens": 50_200, "reasoning_tokens": 50_000}))]);
    assert_eq!(run.last().context.projected_tokens.0, 20_200);
}

#[test]
fn a_reply_is_not_counted_twice_and_a_repeated_chunk_replaces() {
    let reply = chunk("r", 300).with(json!({"kind": "reply"}));
    let run = Run::of([
        call(1000).with(json!({"output_tokens": 300})),
        reply,
        chunk("d", 900),
        chunk("d", 200),
        event("session_ended"),
    ]);
    assert_eq!(run.last().context.projected_tokens.0, 1500);
    assert_eq!(
        json!(run.last().context.tokens_by_kind),
        json!({"system": 1000, "reply": 300, "document": 200})
    );
}

#[test]
fn the_projection_learns_the_agent_s_tokenizer_and_whether_it_keeps_reasoning() {
    let turns =
        |turn: &dyn Fn(u64) -> [Value; 2]| Run::of((0..10).flat_map(turn)).then([event("session_ended")]);
    let dense = turns(&|n| [call(10_000 + n * 3000), output(&n.to_string(), 2000)]);
    let thinking = json!({"output_tokens": 3000, "reasoning_tokens": 3000});
    let keeps = turns(&|n| [call(10_000 + n * 3000).with(thinking.clone()), output(&n.to_string(), 0)]);
    for run in [dense, keeps] {
        assert!(run.last().context.projected_tokens.0.abs_diff(40_000) < 100, "{:?}", run.last().context);
    }
}

#[test]
fn a_lasting_fall_is_one_compaction() {
    let run = calls([150_000, 160_000, 30_000, 31_000, 32_000]);
    assert_eq!(Vec::from_iter(run.reports.iter().map(|report| report.context.generation)), [0, 0, 0, 1, 1]);
    let compaction = run.reports[3].compaction.as_ref().unwrap();
    assert_eq!((compaction.inferred, compaction.tokens_freed), (true, Tokens(130_000)));
}

#[test]
fn a_spike_or_a_dip_is_neither_growth_nor_a_compaction() {
    for outlier in [130_000, 2000] {
        let run = calls([59_000, 60_000, outlier, 61_000, 62_000]);
        assert_eq!((run.last().context.generation, run.last().context.calls_until_full), (0, Some(138)));
        assert!(run.triggers().is_empty());
    }
}

#[test]
fn an_announced_compaction_is_not_inferred_again_in_any_order() {
    let [big, small, next] =
        [call(150_000).with(at(0)), call(30_000).with(at(20)), call(31_000).with(at(30))];
    let compacted = event("compacted").with(at(10)).with(json!({"tokens_after": 90_000}));
    for position in 1..=3 {
        let mut events = vec![big.clone(), small.clone(), next.clone(), call(32_000).with(at(40))];
        events.insert(position, compacted.clone());
        let run = Run::of(events);
        assert_eq!(
            (run.reports.len(), run.last().context.generation, run.last().context.tokens.0),
            (5, 1, 32_000)
        );
    }
}

#[test]
fn an_eviction_that_was_reported_is_no_compaction() {
    let removed = event("chunks_removed").with(json!({"chunk_ids": ["big"]}));
    let run = Run::of([chunk("big", 80_000), call(100_000), removed, call(20_000), call(21_000)]);
    assert_eq!(run.last().context.generation, 0);
}

#[test]
fn a_compaction_keeps_the_system_prompt_and_the_task_unless_it_says_otherwise() {
    let kinds = ["system", "task", "document"].map(|kind| chunk(kind, 1000).with(json!({"kind": kind})));
    let after = |fields| {
        let run = Run::of(kinds.clone()).then([call(3000), event("compacted").with(fields)]);
        json!([run.last().context.tokens, run.last().context.tokens_by_kind])
    };
    assert_eq!(after(json!({})), json!([2000, {"system": 1000, "task": 1000}]));
    assert_eq!(
        after(json!({"kept_chunk_ids": ["document"], "tokens_after": 7000})),
        json!([7000, {"system": 1000, "document": 1000, "other": 5000}])
    );
}

#[test]
fn other_events_are_reported_only_when_the_status_changes_or_advice_fires() {
    let run = Run::of([
        task("t"),
        chunk("c", 100),
        call(1000),
        output("small", 100),
        output("huge", 250_000),
        output("more", 100),
    ]);
    assert_eq!(
        Vec::from_iter(run.reports.iter().map(|report| report.cause)),
        [Cause::LlmCall, Cause::ToolCall]
    );
}

#[test]
fn a_session_closes_once_and_its_id_may_be_used_again() {
    let end = || event("session_ended").with(json!({"outcome": "failure"}));
    let run = Run::of([call(199_000), end(), end(), call(198_000).with(at(1)), call(1000)]);
    let [_, closing, straggler, fresh] = &run.reports[..] else { panic!("{:?}", sizes(&run)) };
    let totals = |report: &Report| report.session.as_ref().map(|session| session.llm_calls);
    assert_eq!([closing, straggler, fresh].map(totals), [Some(1), Some(2), None]);
    assert!(closing.recommendations.is_empty() && straggler.recommendations.is_empty());
    assert_eq!((fresh.window.llm_calls, fresh.sequence), (1, 4));
}

#[test]
fn idleness_counts_from_arrival_and_an_agent_that_returns_reuses_no_id() {
    const IDLE: u32 = 6 * 3600;
    let backfilled = call(1000).with(json!({"timestamp": "2020-01-01T00:00:00Z"}));
    let mut run = Run::of([backfilled.clone()]).wait(95).then([backfilled]);
    assert_eq!(run.engine.expire(START.plus_seconds(IDLE + 99), 100), []);
    let closing = run.engine.expire(START.plus_seconds(IDLE + 100), 100);
    assert_eq!(
        (closing.len(), closing[0].cause, closing[0].session.as_ref().unwrap().llm_calls),
        (1, Cause::Expired, 2)
    );
    assert_eq!(run.engine.session_count(), 0);

    let run = run.wait(IDLE).then([call(1000)]);
    assert_eq!(run.last().sequence, run.reports[0].sequence);
    assert_ne!(run.last().report_id, run.reports[0].report_id);
}

#[test]
fn a_session_that_expires_ends_at_its_last_event_and_keeps_its_start_and_lowest_score() {
    let mut run = Run::of([call(190_000), event("compacted").with(json!({"tokens_after": 1000}))]);
    let (first, last) = (run.reports[0].clone(), run.last().clone());
    assert!(first.health_score < last.health_score);
    assert_eq!((last.started_at, last.lowest_score), (Some(first.timestamp), Some(first.health_score)));
    let closing = run.engine.expire(START.plus_seconds(86_400), 100);
    assert_eq!((closing[0].timestamp, closing[0].lowest_score), (last.timestamp, last.lowest_score));
}

#[test]
fn a_mass_expiry_comes_in_parts() {
    let mut run = Run::of((0..100).map(|agent| call(1000).with(json!({"agent_id": agent}))));
    let parts = std::iter::repeat_with(|| {
        run.engine.take_changes();
        run.engine.expire(START.plus_seconds(86_400), 120).len()
    });
    assert_eq!(Vec::from_iter(parts.take(5)), [30, 30, 30, 10, 0]);
}

#[test]
fn tool_output_counts_before_the_next_call_reports_it() {
    let run = Run::of([call(140_000), output("t", 65_000)]);
    assert_eq!(
        (run.last().context.projected_tokens.0, run.last().context.calls_until_full),
        (205_000, Some(0))
    );
    assert_eq!(run.fired(Signal::Overflow)[0].priority, crate::domain::report::Priority::Critical);
}

#[test]
fn word_of_a_compaction_that_was_just_inferred_is_no_second_one() {
    let announced = |after: u32| {
        calls([190_000, 30_000, 31_000]).then([event("compacted").with(json!({"tokens_after": after}))])
    };
    assert_eq!([30_000, 5000].map(|after| announced(after).last().context.generation), [1, 2]);
}

#[test]
fn an_inferred_compaction_drops_what_came_before_but_for_its_own_summary() {
    let summary = |id| chunk(id, 100).with(json!({"kind": "summary"}));
    let events = [
        summary("old"),
        output("a", 9000),
        call(190_000),
        output("b", 9000),
        summary("new"),
        call(20_000),
        output("c", 700),
        call(20_700),
    ];
    let run = Run::of(events.map(|event| event.with(at(0))));
    assert_eq!(
        json!(run.last().context.tokens_by_kind),
        json!({"summary": 100, "tool_result": 700, "other": 19_900})
    );
}

#[test]
fn a_later_copy_of_a_call_may_state_the_window() {
    let first = call(1000).with(json!({"call_id": "m1"}));
    let run = Run::of([first.clone(), first.with(json!({"context_window": 1_000_000})), call(2000)]);
    assert_eq!((run.reports.len(), run.last().model.context_window.0), (2, 1_000_000));
}
