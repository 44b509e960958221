//! Advice to compact because it pays.

use super::*;
use crate::domain::report::{Action, Priority};
use crate::domain::units::Tokens;

pub const THRIFTY: &str = "[[policy]]\nname = 'thrifty'\ncost_advice = true\n";

/// Calls that grow by 4,000 tokens, hit the cache, and end a turn at every `turn`th. The window is a million.
pub fn working(from: u64, calls: u64, turn: u64) -> impl Iterator<Item = Value> {
    (1..=calls).map(move |n| {
        let (size, reason) = (from + 4000 * n, if n % turn == 0 { "stop" } else { "tool_calls" });
        let read = if n == 1 { 0 } else { size - 4000 };
        call(size).with(json!({
            "model": "claude-opus-4-7", "cache_read_tokens": read, "cache_write_tokens": size - read,
            "output_tokens": 200, "finish_reason": reason,
        }))
    })
}

fn first_advised(run: &Run) -> &Report {
    run.reports.iter().find(|report| report.triggers().any(|advice| advice.signal == Signal::Cost)).unwrap()
}

#[test]
fn it_comes_at_the_end_of_a_turn_with_its_saving() {
    let run = Run::under(THRIFTY).then(working(20_000, 45, 15));
    let (report, advice) = (first_advised(&run), run.fired(Signal::Cost)[0]);
    assert_eq!((report.context.mid_task, report.sequence), (Some(false), 45));
    assert_eq!((advice.action, advice.priority), (Action::CompactContext, Priority::Medium));
    assert_eq!((advice.target_tokens, &advice.evict), (Some(Tokens(36_000)), &None));
    // 156,200 tokens for 44 calls at $0.50, less a summary of $0.201 and 20,000 tokens written and not read.
    assert_eq!(advice.estimated_saving_usd, Some(3.1204));
    assert!(advice.reason.contains("about $0.32") && advice.reason.ends_with("saves about $3.12."));
}

#[test]
fn without_the_policy_it_is_only_listed() {
    let run = Run::of(working(20_000, 45, 15));
    assert_eq!(run.triggers().len(), 0);
    let advice = &run.last().recommendations[0];
    assert_eq!((advice.signal, advice.priority), (Signal::Cost, Priority::Low));
}

#[test]
fn a_task_is_interrupted_once_and_only_for_a_much_larger_saving() {
    let [between_turns, mid_task] =
        [1, 1000].map(|turn| Run::under(THRIFTY).then(working(20_000, 100, turn)));
    let [small, large] = [&between_turns, &mid_task].map(|run| run.fired(Signal::Cost));
    assert_eq!((small.len(), large.len()), (1, 1));
    assert!(large[0].estimated_saving_usd.unwrap() > 3.0 * small[0].estimated_saving_usd.unwrap());
}

#[test]
fn it_follows_the_prices_and_the_sessions_own_cache_hits() {
    let due = |toml: &str, change: Value| {
        let run = Run::under(&format!("{THRIFTY}{toml}"));
        first_advised(&run.then(working(20_000, 150, 1).map(|call| call.with(change.clone())))).sequence
    };
    let listed = due("", json!({}));
    let cheap_reads =
        "[[model]]\nname = 'claude-opus-4-7'\nprices = { input = 5, output = 25, cache_read = 0.05 }";
    assert!(due(cheap_reads, json!({})) > 2 * listed);
    assert!(due("", json!({"cache_read_tokens": 0, "cache_write_tokens": 0})) < listed);
}

#[test]
fn there_is_none_without_a_price_or_for_what_a_compaction_would_leave() {
    let unpriced =
        working(20_000, 100, 1).map(|call| call.with(json!({"model": "ours", "context_window": 1_000_000})));
    assert_eq!(Run::under(THRIFTY).then(unpriced).fired(Signal::Cost).len(), 0);
    let steady = working(200_000, 1, 1).flat_map(|call| vec![call; 300]);
    let run = Run::under(THRIFTY).then([call(5000), event("compacted")]).then(steady);
    assert_eq!(run.fired(Signal::Cost).len(), 0);
}

#[test]
fn a_compaction_answers_it_and_starts_the_count_again() {
    let run = Run::under(THRIFTY).then(working(20_000, 45, 15)).then([event("compacted")]);
    let compaction = run.last().compaction.clone().unwrap();
    assert_eq!(compaction.recommendation_id.as_ref(), Some(&run.fired(Signal::Cost)[0].id));
    let run = run.then(working(32_000, 15, 15));
    assert_eq!((run.fired(Signal::Cost).len(), run.last().model.limit_source), (1, None));
}

#[test]
fn under_the_policy_the_danger_zone_waits_for_a_turn_to_end_if_turns_do() {
    let ordered_at = |toml: &str, first: &str| {
        let calls = [(100_000, first), (168_000, "tool_calls"), (169_000, "stop")];
        let calls = calls.map(|(size, reason)| call(size).with(json!({"finish_reason": reason})));
        let run = Run::under(&format!("{toml}[scoring.size]\nlead_calls = 0.01")).then(calls);
        let orders =
            |report: &&Report| report.triggers().any(|advice| advice.action == Action::CompactContext);
        Vec::from_iter(run.reports.iter().filter(orders).map(|report| report.sequence))
    };
    assert_eq!(ordered_at(THRIFTY, "stop"), [3]);
    assert_eq!(ordered_at(THRIFTY, "tool_calls"), [2]);
    assert_eq!(ordered_at("", "stop"), [2]);
}
