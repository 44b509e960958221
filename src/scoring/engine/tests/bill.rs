//! What calls cost, and that reports carry each amount once.

use super::*;
use crate::domain::cost::{CacheMiss, Charge, Usd};
use crate::domain::units::Tokens;

/// At $3 for a million tokens of input, $0.30 read, $3.75 written, $6 for an hour, and $15 of output.
fn cached(read: u64, written: u64) -> Value {
    call(read + written).with(json!({"cache_read_tokens": read, "cache_write_tokens": written}))
}

fn on(model: &str, call: Value) -> Value {
    call.with(json!({"model": model}))
}

fn frame(id: &str, output: u64) -> Value {
    call(10_000).with(json!({"call_id": id, "output_tokens": output}))
}

fn charges(run: &Run) -> Vec<&Charge> {
    run.reports.iter().flat_map(|report| &report.cost.charges).collect()
}

fn charged(run: &Run) -> f64 {
    charges(run).iter().filter_map(|charge| charge.usd).map(Usd::of).fold(Usd::ZERO, |a, b| a + b).dollars()
}

fn misses(run: &Run) -> Vec<CacheMiss> {
    run.reports.iter().filter_map(|report| report.cost.cache_miss).collect()
}

#[test]
fn each_part_of_a_call_has_its_own_rate() {
    let counts = json!({
        "cache_read_tokens": 50_000, "cache_write_tokens": 30_000, "cache_write_1h_tokens": 10_000, "output_tokens": 1000,
    });
    let run = Run::of([call(100_000).with(counts), call(100_000)]);
    assert_eq!(run.reports[0].cost.call_usd, Some(0.225));
    assert_eq!((run.last().cost.call_usd, run.last().cost.session_usd), (Some(0.3), Some(0.525)));
}

#[test]
fn a_long_prompt_pays_the_tier_that_held_on_its_date() {
    let long = || on("claude-opus-4-6", call(300_000));
    let run = Run::of([long()]).wait(20 * 86_400).then([long()]);
    assert_eq!(Vec::from_iter(run.reports.iter().map(|report| report.cost.call_usd)), [Some(3.0), Some(1.5)]);
}

#[test]
fn an_unknown_price_is_null_and_counted_and_a_stated_one_wins() {
    let stated = |call: Value| call.with(json!({"cost_usd": 0.5}));
    let run = Run::of([stated(call(10_000)), stated(on("ours", call(10_000))), on("ours", call(11_000))]);
    assert_eq!(run.reports[1].cost.session_usd, Some(1.0));
    let cost = &run.last().cost;
    assert_eq!((cost.call_usd, cost.session_usd, cost.priced_usd, cost.unpriced_calls), (None, None, 1.0, 1));
    assert_eq!((cost.charges[0].usd, cost.charges[0].unpriced_calls), (None, 1));
}

#[test]
fn own_rates_replace_the_list_and_keep_its_cache_discount() {
    let run = Run::under(
        "[[model]]\nname = 'claude-sonnet-4'\nprices = { input = 2, output = 10 }\n\
         [[model]]\nname = 'ours'\nprices = { input = 1, output = 2, cache_read = 0.5 }",
    )
    .then([cached(100_000, 0), on("ours", cached(100_000, 10_000))]);
    assert_eq!(Vec::from_iter(charges(&run).iter().map(|charge| charge.usd)), [Some(0.02), Some(0.06)]);
    let refused = Rules::from_toml("[[model]]\nname = 'ours'\nprices = { input = -1, output = 2 }");
    assert!(refused.err().unwrap().to_string().contains("prices must be from 0"));
}

#[test]
fn a_side_call_is_billed_to_its_own_model_and_misses_no_cache() {
    let run = Run::of([cached(0, 90_000), on("claude-haiku-4-5", call(1000)), cached(90_000, 1000)]);
    let side = &run.reports[1];
    assert_eq!((side.model.name.as_deref(), side.cost.call_usd), (Some("claude-sonnet-4"), Some(0.001)));
    assert_eq!(side.cost.charges[0].model.as_deref(), Some("claude-haiku-4-5"));
    assert_eq!(misses(&run), []);
}

#[test]
fn a_call_that_is_marked_as_on_the_side_or_gives_only_a_cost_is_billed_and_changes_nothing_else() {
    let fork = on("claude-haiku-4-5", call(199_000)).with(json!({"side_call": true}));
    let fee = on("claude-haiku-4-5", call(0)).with(json!({"cost_usd": 0.001}));
    let run = Run::of([call(100_000), fork, fee]);
    let report = run.last();
    assert_eq!((report.cost.session_usd, run.triggers().len()), (Some(0.5), 0));
    assert_eq!(
        (report.context.tokens, report.model.name.as_deref()),
        (Tokens(100_000), Some("claude-sonnet-4"))
    );
}

#[test]
fn a_gateway_s_own_charge_is_the_cost_unless_it_is_only_a_fee() {
    let costs = [false, true].map(|is_byok| {
        let usage = json!({"prompt_tokens": 1000, "cost": 0.25, "is_byok": is_byok});
        Run::of([call(1000).with(json!({"usage": usage}))]).last().cost.call_usd
    });
    assert_eq!(costs, [Some(0.25), Some(0.003)]);
}

#[test]
fn a_refused_call_costs_nothing() {
    let run = Run::of([on("ours", call(250_000)).with(json!({"error": "context_overflow"}))]);
    assert_eq!((run.last().cost.session_usd, charges(&run)[0].input_tokens), (Some(0.0), Tokens::ZERO));
}

#[test]
fn resends_cost_nothing_and_streamed_counts_are_charged_once() {
    let events =
        [frame("a", 1), frame("a", 1), frame("a", 1000), frame("b", 1), frame("a", 2000), frame("b", 1000)];
    let run = Run::of(events.clone()).then(events).then([event("session_ended"), frame("b", 2000)]);
    assert_eq!((run.last().cost.session_usd, charged(&run)), (Some(0.12), 0.12));
    assert_eq!(charges(&run).iter().map(|charge| charge.calls).sum::<u32>(), 2);
    assert_eq!(charges(&run).iter().map(|charge| charge.output_tokens).sum::<Tokens>(), Tokens(4000));
}

#[test]
fn a_copy_that_states_the_cost_replaces_the_first_price() {
    for model in ["claude-sonnet-4", "ours"] {
        let stated = frame("a", 100).with(json!({"cost_usd": 0.01}));
        let mut run = Run::of([frame("a", 100), stated, frame("a", 200)].map(|call| on(model, call)));
        run.reports.extend(run.engine.expire(run.now.plus_seconds(86_400), 100));
        assert_eq!((run.last().cost.session_usd, charged(&run)), (Some(0.01), 0.01), "{model}");
        assert_eq!(charges(&run).iter().map(|charge| charge.unpriced_calls).sum::<i32>(), 0);
    }
}

#[test]
fn a_miss_has_a_cause_and_a_price() {
    let run = Run::of([cached(0, 50_000), cached(50_000, 1000), cached(11_000, 41_000)]);
    assert_eq!(run.last().cost.charges[0].cache_miss_usd, Some(0.138));
    let run = run.wait(400).then([cached(0, 53_000), on("claude-opus-4-5", cached(0, 54_000))]);
    assert_eq!(misses(&run), [CacheMiss::PrefixChanged, CacheMiss::Idle, CacheMiss::ModelChanged]);
    assert_eq!((run.last().cost.session_cache_misses, run.last().cost.session_cache_miss_usd), (3, 0.62215));
}

#[test]
fn a_cache_that_is_kept_for_an_hour_does_not_go_idle_sooner() {
    let hourly = || cached(0, 50_000).with(json!({"cache_write_1h_tokens": 50_000}));
    let run = Run::of([hourly()]).wait(1800).then([hourly()]).wait(3700).then([hourly()]);
    assert_eq!(misses(&run), [CacheMiss::PrefixChanged, CacheMiss::Idle]);
}

#[test]
fn a_provider_that_counts_only_reads_can_miss() {
    let read = |size, read: u64| on("gpt-5", call(size)).with(json!({"cache_read_tokens": read}));
    let run = Run::of([read(40_000, 0), read(50_000, 39_936), read(60_000, 49_920), read(61_000, 49_920)]);
    assert_eq!(misses(&run.wait(3600).then([read(62_000, 0)])), [CacheMiss::PrefixChanged, CacheMiss::Idle]);
}

#[test]
fn what_was_never_cached_is_not_missed() {
    let only_the_system_prompt = |size, read: u64| {
        call(size).with(json!({"cache_read_tokens": read, "cache_write_tokens": 9000 - read}))
    };
    for events in [
        vec![call(50_000), call(60_000)],
        [50_000, 60_000, 70_000].map(|size| call(size).with(json!({"cache_read_tokens": 9000}))).into(),
        vec![only_the_system_prompt(50_000, 0), only_the_system_prompt(60_000, 9000)],
        vec![cached(0, 150_000), event("compacted"), cached(0, 30_000)],
        vec![cached(0, 150_000), cached(0, 30_000)],
    ] {
        assert_eq!(misses(&Run::of(events.clone())), [], "{events:?}");
    }
}

#[test]
fn a_tool_pays_for_every_call_that_carries_its_output() {
    let run = Run::of([cached(0, 10_000), output("r", 20_000), cached(10_000, 20_000), cached(30_000, 100)])
        .then([event("compacted"), cached(0, 12_000)]);
    let paid = Vec::from_iter(charges(&run).iter().map(|charge| charge.usd_by_tool.get("search").copied()));
    assert_eq!(paid, [None, Some(0.075), Some(0.006), None]);
    let returned = run.reports.iter().filter_map(|report| report.cost.tokens_by_tool.get("search").copied());
    assert_eq!(Vec::from_iter(returned), [Tokens(20_000)]);
}

#[test]
fn a_compaction_says_whether_it_was_forced_in_mid_task() {
    let ending = |reason: &str| call(150_000).with(json!({"finish_reason": reason}));
    let forced = || event("compacted").with(json!({"forced": true}));
    let advised = event("compacted").with(json!({"recommendation_id": "r"}));
    for (events, expected) in [
        (vec![ending("tool_calls"), forced()], (Some(true), Some(true))),
        (vec![call(150_000), output("r", 100), forced()], (Some(true), Some(true))),
        (vec![ending("stop"), advised], (Some(false), Some(false))),
        (vec![call(150_000), event("compacted")], (None, None)),
        (vec![ending("tool_calls"), call(30_000), call(31_000)], (None, Some(true))),
    ] {
        let compaction = Run::of(events.clone()).last().compaction.clone().unwrap();
        assert_eq!((compaction.forced, compaction.mid_task), expected, "{events:?}");
    }
}
