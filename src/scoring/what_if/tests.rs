use serde_json::{Value, json};

use super::*;
use crate::scoring::engine::tests::cost_advice::{THRIFTY, working};
use crate::scoring::engine::tests::{Run, With, call, event, random_events, rules};

const OBSERVED: &str = "[[policy]]\nname = 'watch'\nmode = 'observe'\ncost_advice = true";

fn compare(policy: &str, events: impl IntoIterator<Item = Value>) -> Comparison {
    let mut what_if = WhatIf::new(rules(policy));
    Run::of(events).reports.iter().for_each(|report| what_if.take(report));
    what_if.finish()
}

/// It grows to 260,000 tokens, is refused, compacts in mid-task, and makes `more` calls.
fn forced(more: u64) -> impl Iterator<Item = Value> {
    let refusal = json!({"type": "llm_call", "error": "context_overflow"});
    working(20_000, 60, 7)
        .chain([refusal, event("compacted").with(json!({"forced": true}))])
        .chain(working(30_000, more, 1000))
}

#[test]
fn a_policy_that_enforces_nothing_changes_nothing() {
    for events in (0..20).map(|seed| random_events(seed, 150)).chain([forced(30).collect()]) {
        let Comparison { actual, simulated, .. } = compare(OBSERVED, events);
        assert_eq!(simulated, actual);
    }
}

#[test]
fn one_compaction_saves_what_it_stops_carrying_less_its_own_cost() {
    let Comparison { sessions, actual, simulated } = compare(THRIFTY, working(20_000, 55, 45));
    assert_eq!(
        (sessions, actual.compactions, simulated.compactions, simulated.mid_task_compactions),
        (1, 0, 1, 0)
    );
    // From 200,000 tokens to 44,000 for ten calls, less the summary, and 20,000 tokens written and not read.
    let saved = 10.0 * 156_000.0 * 0.5e-6 - 0.201 - 20_000.0 * 5.75e-6;
    assert!((actual.cost_usd - simulated.cost_usd - saved).abs() < 1e-6, "{actual:?} {simulated:?}");
}

#[test]
fn a_compaction_after_the_last_turn_is_paid_for_and_saves_nothing() {
    let Comparison { actual, simulated, .. } = compare(THRIFTY, working(20_000, 45, 45));
    assert!(simulated.cost_usd > actual.cost_usd);
}

#[test]
fn an_agent_that_compacted_between_turns_is_spared_a_later_overflow() {
    let Comparison { actual, simulated, .. } = compare(THRIFTY, forced(3));
    assert_eq!((actual.compactions, actual.mid_task_compactions, actual.overflows), (1, 1, 1));
    assert_eq!((simulated.compactions, simulated.mid_task_compactions, simulated.overflows), (1, 0, 0));
}

#[test]
fn an_agent_still_meets_its_own_limit_if_it_grows_that_far() {
    let simulated =
        compare(&format!("{THRIFTY}[scoring.cost]\nmid_task_payback = 1000"), forced(50)).simulated;
    assert_eq!((simulated.compactions, simulated.mid_task_compactions, simulated.overflows), (2, 1, 1));
}

#[test]
fn a_budget_brings_compactions_and_a_side_call_does_not() {
    let side = call(500).with(json!({"model": "claude-haiku-4-5"}));
    let policy = "[[policy]]\nname = 'small'\nbudget_tokens = 100_000";
    let plain = compare(policy, working(20_000, 60, 1000));
    let mixed = compare(policy, working(20_000, 60, 1000).flat_map(|call| [call, side.clone()]));
    assert!(plain.simulated.compactions >= 3 && plain.simulated.compactions == mixed.simulated.compactions);
    assert!((mixed.simulated.cost_usd - plain.simulated.cost_usd - 60.0 * 0.0005).abs() < 1e-6);
}
