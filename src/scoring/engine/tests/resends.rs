//! Events that come twice, and calls that only look as if they did.

use serde_json::json;

use super::storage::Store;
use super::*;
use crate::domain::event::Verdict;
use crate::domain::limits::RESEND_HORIZON;

fn id(call_id: impl ToString) -> Value {
    json!({"call_id": call_id.to_string()})
}

/// Calls, results and compactions, a second apart.
fn steps(count: u32) -> Vec<Value> {
    let step = |n: u32| match n % 100 {
        99 => event("compacted").with(json!({"tokens_after": 9000})),
        place if place % 2 == 0 => call(9000 + u64::from(place) * 1900).with(id(format!("m{n}"))),
        _ => output(&format!("t{n}"), 900),
    };
    (0..count).map(|n| step(n).with(at(n)).with(json!({"event_id": n}))).collect()
}

fn without(field: &str, events: &[Value]) -> Vec<Value> {
    events.iter().map(|event| event.clone().with(json!({field: null}))).collect()
}

fn totals(run: Run) -> (u32, u32) {
    let run = run.then([event("session_ended")]);
    let session = run.last().session.as_ref().unwrap();
    (session.llm_calls, session.tool_calls)
}

#[test]
fn a_resend_is_known_among_the_last_ten_thousand_events_after_a_restart() {
    let numbered = |n: usize| call(9000).with(id(n)).with(json!({"event_id": n}));
    let (mut store, mut run, mut written) = (Store::default(), Run::of([]), Vec::new());
    for start in (0..RESEND_HORIZON + 1000).step_by(500) {
        run = run.then((start..start + 500).map(numbered));
        written.push(store.save(&mut run));
    }
    assert!(written.iter().all(|bytes| *bytes < 500 * 24), "{written:?}");
    let held: usize = store.0.values().map(Vec::len).sum();
    assert!(held < RESEND_HORIZON * 15, "old ids are deleted, but {held} bytes are left");

    let resent = Vec::from_iter((1000..RESEND_HORIZON + 1000).step_by(7).map(numbered));
    let mut run = store.restart(run).then(without("event_id", &resent)).then(resent);
    assert_eq!(run.reports.len(), RESEND_HORIZON + 1000);
    run.engine.expire(run.now.plus_seconds(86_400), usize::MAX);
    store.save(&mut run);
    assert_eq!(store.0.len(), 0);
}

#[test]
fn a_batch_that_is_sent_again_changes_no_report_whichever_ids_it_has() {
    let by_call = without("event_id", &steps(300));
    for batch in [steps(300), without("timestamp", &by_call), by_call] {
        let next = || [call(20_000).with(at(9000)), event("session_ended").with(at(9001))];
        let [once, twice] = [1, 2].map(|times| {
            let mut run = (0..times).fold(Run::of([]), |run, _| run.then(batch.clone()));
            run.now = START.plus_seconds(9000);
            run.then(next()).reports
        });
        assert!(once == twice, "{}", batch[0]);
    }
}

#[test]
fn an_ended_session_that_is_sent_again_stays_ended() {
    let mut batch = without("timestamp", &steps(150));
    batch.push(event("session_ended").with(json!({"event_id": "end"})));
    let mut store = Store::default();
    let twice = store.restart(Run::of(batch.clone())).then(batch.clone());
    assert_eq!(twice.reports, Run::of(batch).reports);
}

#[test]
fn a_second_run_under_one_session_id_may_repeat_the_first_run_s_calls() {
    let calls = || (0..3).map(|n| call(9000 + n).with(id(n)));
    let run = Run::of(calls()).then([event("session_ended"), task("again")]).then(calls());
    assert_eq!(totals(run), (3, 0));
}

#[test]
fn a_small_session_has_little_state() {
    let numbered = |n: u64| call(9000 + n).with(id(format!("msg_{n:024}"))).with(json!({"event_id": n}));
    let bytes = Store::default().save(&mut Run::of((0..2).map(numbered)));
    assert!(bytes < 768, "{bytes}");
}

#[test]
fn a_server_that_gives_every_call_one_id_loses_no_calls_results_or_loops() {
    let failing =
        tool("bash", "make", "No rule to make target").with(json!({"error": true})).with(id("call_0"));
    let turn = |n: u64| [call(9000 + 900 * n).with(id("chatcmpl-0")), failing.clone()];
    let events = Vec::from_iter((0..12).flat_map(turn));
    for events in [without("timestamp", &events), events] {
        let run = Run::of(events);
        assert!(!run.fired(Signal::Loop).is_empty());
        assert_eq!(totals(run), (12, 12));
    }
}

#[test]
fn under_one_id_a_streamed_copy_counts_once_and_a_size_may_come_again() {
    let copies =
        |tokens| [1, 300].map(|output| call(tokens).with(id("0")).with(json!({"output_tokens": output})));
    assert_eq!(totals(Run::of([9000, 9900, 10_800, 9000].into_iter().flat_map(copies))), (4, 0));
}

#[test]
fn a_copy_may_add_to_the_prompt_what_the_server_searched_for_or_cached() {
    let first = call(2000).with(id("m")).with(json!({"output_tokens": 3}));
    let searched = call(11_000).with(json!({"output_tokens": 500}));
    let cached = call(11_000).with(json!({"output_tokens": 3, "cache_read_tokens": 9000}));
    for copy in [searched, cached] {
        assert_eq!(totals(Run::of([first.clone(), copy.with(id("m")), first.clone()])), (1, 0));
    }
}

#[test]
fn an_id_names_its_latest_result_and_earlier_ones_go_by_their_numbers() {
    let read = |path: &str| tool("read", path, path).with(id("call_0")).with(json!({"result_tokens": 5000}));
    let mut run = Run::of([call(1000), read("a"), read("b"), read("b"), call(11_000), read("b")]);
    let names = |run: &mut Run| {
        Vec::from_iter(run.engine.context("a", None).unwrap().chunks.iter().map(|chunk| chunk.id.clone()))
    };
    assert_eq!(names(&mut run), ["tool-1", "tool-2", "call_0"]);
    let removed = event("chunks_removed").with(json!({"chunk_ids": ["tool-1", "call_0"]}));
    assert_eq!(names(&mut Store::default().restart(run.then([removed]))), ["tool-2"]);
}

#[test]
fn every_result_reaches_a_report() {
    let result =
        |id, result| event("recommendation_result").with(json!({"recommendation_id": id, "result": result}));
    let run = Run::of([
        call(1000),
        result("a", "failed"),
        result("b", "skipped"),
        result("a", "applied"),
        call(2000),
    ]);
    let results = run.reports.iter().filter_map(|report| report.result.as_ref());
    assert_eq!(
        Vec::from_iter(results.map(|result| (result.recommendation_id.as_str(), result.result))),
        [("a", Verdict::Failed), ("b", Verdict::Skipped), ("a", Verdict::Applied)]
    );
}

#[test]
fn with_one_id_for_every_reply_calls_of_one_size_all_count() {
    let reply = |tokens| call(tokens).with(json!({"call_id": "chatcmpl-0"}));
    let steps = (0..6).flat_map(|step| [tool("read", &step.to_string(), "text"), reply(16_386)]);
    let run = Run::of([reply(18_000)]).then(steps).then([event("session_ended")]);
    assert_eq!(run.last().session.as_ref().unwrap().llm_calls, 7);
}

#[test]
fn with_one_id_for_every_reply_and_no_timestamps_a_second_refusal_counts() {
    let refusal = || json!({"type": "llm_call", "error": "prompt is too long"});
    let compacted = event("compacted").with(json!({"tokens_after": 20_000}));
    let events = [call(50_000), call(60_000), refusal(), compacted, call(21_000), call(30_000), refusal()];
    let run = Run::of(events.map(|event| event.with(json!({"call_id": "x", "timestamp": null}))));
    assert_eq!(run.last().status, crate::domain::report::Status::Critical);
}
