//! Wrong timestamps, and right ones that look wrong.

use super::*;

const HOUR: u32 = 3600;

/// Sixteen calls, five seconds apart, that fill the window. `shift` gives each one's error in seconds.
fn filling(shift: impl Fn(i64) -> i64) -> Vec<Value> {
    let stamp = |n: i64| json!({"timestamp": Timestamp(START.0 + (5 * n + shift(n)) * 1000)});
    (0..16).map(|n| call(18_000 + 12_000 * n as u64).with(stamp(n))).collect()
}

/// The calls whose reports didn't give their size.
#[track_caller]
fn missed(run: &Run) -> Vec<u64> {
    assert!(run.reports.is_sorted_by_key(|report| report.timestamp));
    assert!(!run.fired(Signal::Overflow).is_empty());
    let calls = (0..).zip(&run.reports);
    calls.filter(|(n, report)| report.context.tokens.0 != 18_000 + 12_000 * n).map(|(n, _)| n).collect()
}

#[test]
fn one_call_stamped_ahead_costs_no_size_and_no_order_in_a_backfill() {
    for (wrong, seconds) in [(0, 3600), (1, 3600), (9, 3600), (0, 8 * 3600), (9, 8 * 3600), (9, 200)] {
        let run = Run::of(filling(|n| if n == wrong { seconds } else { 0 }));
        assert!(missed(&run).is_empty(), "call {wrong}, {seconds} seconds ahead");
    }
}

#[test]
fn a_small_error_or_a_clock_that_is_set_back_costs_one_call() {
    assert_eq!(missed(&Run::of(filling(|n| if n == 8 { 50 } else { 0 }))), [9]);
    assert_eq!(missed(&Run::of(filling(|n| if n == 8 { -3600 } else { 0 }))), [8]);
    assert_eq!(missed(&Run::of(filling(|n| if n >= 8 { -3600 } else { 0 }))), [8]);
}

#[test]
fn a_live_event_is_no_later_than_its_arrival() {
    let shifts: [fn(i64) -> i64; 3] = [|_| 3600, |n| if n == 0 { 8 * 3600 } else { 0 }, |n| n % 2 * 8 * 3600];
    for shift in shifts {
        let run = Run::of([]).live(filling(shift));
        assert_eq!(run.reports, Run::of(filling(|_| 0)).reports);
    }
}

#[test]
fn a_year_in_the_wrong_century_is_left_behind() {
    let run =
        Run::of([call(3000), call(2000).with(json!({"timestamp": "2150-01-01T00:00:00Z"})), call(1000)]);
    assert_eq!((run.last().context.tokens.0, run.last().timestamp), (1000, START.plus_seconds(10)));
}

#[test]
fn a_slow_clock_is_followed_once_it_has_kept_pace_even_if_the_context_shrinks() {
    let before = Run::of([]).wait(HOUR).then((0..6).map(|_| call(50_000)));
    let run = before.live((0..14).map(|n| call(48_000).with(at(5 * n))));
    assert_eq!(run.last().context.tokens.0, 48_000);
}

#[test]
fn a_real_pause_stands_against_stragglers_and_a_backlog() {
    let resumed = Run::of([call(10_000)]).wait(9 * HOUR).then([call(90_000)]);
    let paused_at = resumed.last().timestamp;
    assert_eq!(paused_at, START.plus_seconds(9 * HOUR + 5));
    let run = resumed.then([call(20_000).with(at(10)), call(30_000).with(at(20))]);
    assert_eq!((run.last().context.tokens.0, run.last().timestamp), (90_000, paused_at));

    // The backlog passes the present size on its way to a compaction that was never announced.
    let backlog = (0..17).map(|n| call(30_000 + 10_000 * u64::from(n)).with(at(30 + 60 * n)));
    let run = run.then((0..4).map(|_| call(91_000))).then(backlog);
    assert_eq!((run.last().context.tokens.0, run.triggers().len()), (91_000, 0));
}

#[test]
fn one_fast_stamp_in_a_batch_makes_no_later_event_late() {
    let compacted = event("compacted").with(json!({"tokens_after": 20_000}));
    let batch =
        [(call(170_000), 0), (call(190_000), 3600), (compacted, 14), (call(21_000), 16), (call(22_000), 18)];
    let run = Run::under("").wait(20).live(batch.map(|(event, second)| event.with(at(second))));
    assert_eq!((run.last().context.tokens.0, run.last().context.generation), (22_000, 1));
}

#[test]
fn a_refusal_counts_after_a_call_that_was_stamped_far_ahead() {
    let refusal = json!({"type": "llm_call", "error": "prompt is too long"});
    let run = Run::of([call(50_000), call(60_000).with(at(3600)), refusal]);
    assert_eq!(run.fired(Signal::Overflow).len(), 1);
}
