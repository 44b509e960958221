//! Calls whose counts aren't the context's: those on the side, and sums over a server's own passes.

use super::*;
use crate::domain::report::Status;
use crate::domain::units::Tokens;

fn on(model: &str, tokens: u64) -> Value {
    call(tokens).with(json!({"model": model}))
}

fn refusal(model: &str, message: &str) -> Value {
    json!({"type": "llm_call", "model": model, "error": message})
}

fn compacted(tokens: u64) -> Value {
    event("compacted").with(json!({"tokens_after": tokens}))
}

#[test]
fn no_summed_count_widens_the_window_for_good() {
    for start in [
        vec![call(333_000)],
        vec![call(150_000), compacted(50_000), call(333_000)],
        vec![call(58_000), call(333_000), compacted(50_000)],
        vec![call(58_000), call(333_000), call(400)],
        vec![call(58_000), call(333_000), call(343_000)],
    ] {
        let run = Run::of(start.clone()).then((66_000..197_000).step_by(10_000).map(call));
        assert_eq!(run.last().model.context_window, Tokens(200_000), "{start:?}");
        assert_ne!(run.last().status, Status::Healthy, "{start:?}");
    }
}

#[test]
fn a_session_that_goes_back_to_a_model_still_knows_its_limit() {
    let refused =
        refusal("qwen3.6-27b", "request (124071 tokens) exceeds the available context size (123904 tokens)");
    let run = Run::of([on("qwen3.6-27b", 118_000), refused, compacted(30_000), on("qwen3.6-27b", 30_000)])
        .then([on("claude-haiku-4-5", 29_000), on("qwen3.6-27b", 40_000)]);
    assert_eq!(run.last().model.context_window, Tokens(123_904));
}

#[test]
fn a_refused_call_to_a_smaller_model_presses_nobody() {
    let refused = refusal("claude-haiku-4-5", "prompt is too long: 230000 tokens > 200000 maximum");
    let run = Run::of([on("claude-opus-4-8", 120_000), refused, on("claude-opus-4-8", 121_000)]);
    assert_eq!(run.fired(Signal::Overflow).len(), 0);
}

#[test]
fn tiny_calls_to_the_same_model_are_no_compaction() {
    let run = Run::of([180_000, 190_000, 420, 1150, 192_000, 193_000].map(call));
    assert_eq!((run.last().context.generation, run.fired(Signal::Thrash).len()), (0, 0));
}

#[test]
fn a_large_call_to_a_smaller_model_is_a_switch_only_if_the_next_call_carries_on_from_it() {
    let aside = || Run::of([on("claude-opus-4-8", 300_000), on("claude-haiku-4-5", 198_000)]);
    assert_eq!(aside().last().context.tokens, Tokens(300_000));
    let back = aside().then([301_000, 302_000].map(|tokens| on("claude-opus-4-8", tokens)));
    assert_eq!((back.triggers().len(), back.last().context.generation), (0, 0));

    let switched = aside().then([on("claude-haiku-4-5", 199_000)]);
    assert_eq!((switched.fired(Signal::Overflow).len(), switched.last().context.generation), (1, 0));
}

#[test]
fn a_call_to_a_smaller_model_with_the_whole_context_is_a_switch_at_once() {
    let run = Run::of([on("claude-opus-4-8", 197_000), on("claude-haiku-4-5", 198_000)]);
    assert_eq!(run.fired(Signal::Overflow).len(), 1);
}
