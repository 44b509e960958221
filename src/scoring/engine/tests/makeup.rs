//! What fills a context, what outlasts a compaction, and what only looks like one.

use serde_json::{Value, json};

use super::*;
use crate::domain::event::Kind;
use crate::domain::units::Tokens;

fn kinds(run: &Run) -> Value {
    json!(run.last().context.tokens_by_kind)
}

fn of_kind(kind: &str, tokens: u64) -> Value {
    chunk(kind, tokens).with(json!({"kind": kind}))
}

fn small_model(tokens: u64) -> Value {
    call(tokens).with(json!({"model": "claude-haiku-4-5"}))
}

#[test]
fn each_step_s_count_is_shared_out_and_the_rest_is_other() {
    let thinks = json!({"output_tokens": 900, "reasoning_tokens": 600, "finish_reason": "tool_calls"});
    let run = Run::of([of_kind("task", 100), call(20_100).with(thinks), output("a", 4000), call(25_000)]);
    let told = json!({"system": 20_000, "task": 100, "reply": 300, "reasoning": 600, "tool_result": 4000});
    assert_eq!(kinds(&run), told);
    assert_eq!(kinds(&run.then([call(33_000)])), told.with(json!({"other": 8000})));
}

#[test]
fn results_are_given_in_the_provider_s_tokens_but_not_beyond_belief() {
    let after = |size| kinds(&Run::of([call(10_000), output("a", 2000), call(size)]));
    assert_eq!(after(13_000), json!({"system": 10_000, "tool_result": 3000}));
    assert_eq!(after(50_000), json!({"system": 10_000, "tool_result": 2000, "other": 38_000}));
}

#[test]
fn arguments_count_as_the_reply_where_the_call_s_own_count_misses_them() {
    let write = tool("write", &"x".repeat(7999), "");
    let run = Run::of([call(10_000).with(json!({"output_tokens": 2})), write, event("session_ended")]);
    assert_eq!(kinds(&run), json!({"system": 10_000, "reply": 2000}));
}

#[test]
fn the_fixed_part_is_split_only_as_chunks_split_it() {
    assert_eq!(kinds(&Run::of([of_kind("system", 3000), call(12_500)])), json!({"system": 12_500}));
    let both = Run::of([of_kind("system", 3000), of_kind("tools", 9000), call(12_500)]);
    assert_eq!(kinds(&both), json!({"system": 3000, "tools": 9000, "other": 500}));
}

#[test]
fn a_conversation_that_began_unseen_is_not_called_a_system_prompt() {
    assert_eq!(kinds(&Run::of([call(120_000)])), json!({"other": 120_000}));
}

#[test]
fn the_kinds_always_sum_to_the_projection() {
    for seed in 0..5 {
        for report in Run::of(random_events(seed, 300)).reports {
            let sum: Tokens = report.context.tokens_by_kind.values().copied().sum();
            assert_eq!(sum, report.context.projected_tokens, "{:?}", report.context);
        }
    }
}

#[test]
fn the_fixed_part_outlasts_a_compaction_in_the_size_the_tokens_freed_and_the_gains() {
    let compacting =
        |first| Run::of([call(first), output("a", 190_000 - first), call(190_000), event("compacted")]);
    let [light, heavy] = [5000, 50_000].map(compacting);
    let [after_light, after_heavy] = [&light, &heavy].map(|run| run.last().compaction.clone().unwrap());
    assert_eq!((kinds(&heavy), after_heavy.tokens_freed.0), (json!({"system": 50_000}), 140_000));
    assert!(after_heavy.actual_gain < after_light.actual_gain);

    let refusal = event("llm_call").with(json!({"error": "context_overflow"}));
    assert_eq!(heavy.then([refusal]).last().recommendations[0].target_tokens, Some(Tokens(50_000)));
}

#[test]
fn a_compaction_is_expected_to_put_back_what_the_last_one_did() {
    let run = Run::of([call(20_000), output("a", 100_000), call(120_000), event("compacted"), call(27_000)]);
    let run = run.then([output("b", 93_000), call(120_000), event("compacted")]);
    assert_eq!(
        (run.last().context.projected_tokens.0, run.last().compaction.as_ref().unwrap().tokens_freed.0),
        (27_000, 93_000)
    );
    let run = run.then([of_kind("summary", 3000), event("session_ended")]);
    assert_eq!(kinds(&run), json!({"system": 20_000, "summary": 3000, "other": 4000}));
}

#[test]
fn claude_code_s_count_after_a_compaction_leaves_out_the_fixed_part() {
    let after = |labels: Value| {
        let compacted = event("compacted").with(json!({"tokens_after": 6000}));
        Run::of([call(24_000).with(labels), call(60_000), compacted]).last().context.projected_tokens.0
    };
    assert_eq!([after(json!({"labels": {"harness": "claude-code"}})), after(json!({}))], [30_000, 6000]);
}

#[test]
fn side_calls_to_a_small_model_leave_the_context_as_it_was() {
    let run = Run::of([call(14_000), output("a", 40_000), call(54_000)])
        .then([400, 1200, 9000, 500].map(small_model));
    assert_eq!(
        (run.last().context.tokens.0, run.last().model.name.as_deref()),
        (54_000, Some("claude-sonnet-4"))
    );
    let run = run.then([call(54_000), call(54_000)]);
    assert_eq!((run.last().context.generation, run.last().window.llm_calls), (0, 8));
    assert_eq!(kinds(&run), json!({"system": 14_000, "tool_result": 40_000}));
}

#[test]
fn a_title_before_the_first_call_is_not_the_fixed_part() {
    assert_eq!(kinds(&Run::of([small_model(400), call(14_000)])), json!({"system": 14_000}));
}

#[test]
fn a_conversation_that_goes_on_smaller_under_another_model_was_compacted() {
    let run = Run::of([call(150_000)]).then([20_000, 22_000, 25_000, 26_000].map(small_model));
    assert_eq!((run.last().context.generation, run.last().context.tokens.0), (1, 26_000));
}

#[test]
fn another_tokenizer_s_lower_count_is_no_compaction() {
    let run = Run::of([call(100_000)]).then([65_000, 66_000].map(small_model));
    assert_eq!((run.last().context.generation, run.last().context.tokens.0), (0, 66_000));
}

#[test]
fn thinking_that_leaves_at_a_new_turn_is_no_compaction() {
    let thinks = json!({"output_tokens": 20_000, "reasoning_tokens": 20_000, "finish_reason": "tool_calls"});
    let step = |n: u64| [call(30_000 + 21_000 * n).with(thinks.clone()), output(&n.to_string(), 1000)];
    let turn = || Run::of((0..4).flat_map(step)).then([call(114_000), of_kind("task", 100)]);
    let run = turn().then([call(34_100), call(34_100)]);
    assert_eq!(
        (run.last().context.generation, kinds(&run)),
        (0, json!({"system": 30_000, "task": 100, "tool_result": 4000}))
    );
    assert_eq!(turn().then([call(15_000), call(16_000)]).last().context.generation, 1);
}

#[test]
fn a_removal_that_states_what_is_left_is_no_compaction() {
    let rewind = event("chunks_removed").with(json!({"chunk_ids": ["b"], "tokens_after": 30_000}));
    let run =
        Run::of([call(20_000), output("a", 10_000), call(30_000), output("b", 100), call(90_000), rewind]);
    let run = run.then([call(30_000), call(30_000)]);
    assert_eq!(
        (run.last().context.generation, kinds(&run)),
        (0, json!({"system": 20_000, "tool_result": 10_000}))
    );
}

#[test]
fn usage_summed_over_a_server_s_searches_is_not_the_context() {
    let searching = |input: u64| {
        let usage = json!({"input_tokens": input, "server_tool_use": {"web_search_requests": 4}});
        Run::of([call(58_000), event("llm_call").with(json!({"usage": usage}))])
    };
    let summed = searching(340_000);
    assert_eq!((summed.last().context.tokens.0, summed.last().model.context_window.0), (78_000, 200_000));
    assert_eq!(searching(70_000).last().context.tokens.0, 70_000);
}

#[test]
fn one_spike_does_not_widen_the_window_for_good() {
    let run = Run::of([58_000, 333_000, 66_000].map(call));
    assert_eq!((run.last().model.context_window.0, run.last().context.generation), (200_000, 0));
    assert!(!run.last().context.tokens_by_kind.contains_key(&Kind::Reply));
}

#[test]
fn the_closing_report_totals_each_tool_and_each_mcp_server_over_all_generations() {
    let tools = (0..12).map(|n| format!("mcp__{}__t{n}", ["git", "web"][n % 2])).chain(["Read".into()]);
    let round = |id: &'static str| {
        tools.clone().map(move |tool| output(&format!("{id}{tool}"), 100).with(json!({"tool": tool})))
    };
    let run = Run::of(round("a")).then([event("compacted")]).then(round("b")).then(round("b"));
    let run = run.then([event("session_ended")]);
    let session = run.last().session.as_ref().unwrap();
    assert_eq!((session.tokens_by_tool.len(), session.tokens_by_tool["Read"].0), (13, 200));
    assert_eq!(json!(session.tokens_by_mcp_server), json!({"git": 1200, "web": 1200}));
}

#[test]
fn skills_and_rules_files_are_evicted_last() {
    let load = |id: &str, name: &str, arguments: Value| {
        output(id, 20_000).with(json!({"tool": name, "arguments": arguments}))
    };
    let run = Run::of([
        load("skill", "Skill", json!({"name": "review"})),
        load("rules", "bash", json!({"command": "cat docs/AGENTS.md"})),
        load("code", "read_file", json!({"path": "agents.py"})),
        output("log", 60_000),
        call(195_000),
    ]);
    assert_eq!(run.last().recommendations[0].evict.as_deref().unwrap(), ["code", "log", "skill"]);
}
