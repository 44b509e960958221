//! What a span says of its call or its tool.

use super::*;

#[test]
fn a_genai_span_gives_every_field_of_a_call() {
    let attributes = json!({
        "gen_ai.conversation.id": "c", "gen_ai.request.model": "gpt-4o", "gen_ai.response.model": "gpt-4o-0806",
        "gen_ai.response.id": "r1", "gen_ai.usage.output_tokens": "70", "gen_ai.usage.reasoning.output_tokens": 50,
        "gen_ai.usage.cache_read.input_tokens": 600, "gen_ai.usage.cache_creation.input_tokens": 300,
        "gen_ai.conversation.compacted": true,
    });
    let expected = json!({
        "type": "llm_call", "agent_id": "c", "session_id": "c", "trace_id": TRACE,
        "timestamp": "2026-03-01T09:00:00.250Z", "labels": {"service.name": "shop", "team": "search"}, "model": "gpt-4o-0806",
        "call_id": "r1", "input_tokens": 1000, "cache_read_tokens": 600, "cache_write_tokens": 300,
        "cache_write_1h_tokens": 0, "output_tokens": 70, "reasoning_tokens": 50, "context_window": null, "error": null,
    });
    let found = events(&traces(&[span(1, 0, [250, 900], chat(1000, attributes))]));
    assert_eq!(found, [with(expected, json!({"event_id": found[0]["event_id"].as_str().unwrap()}))]);
}

#[test]
fn a_span_gives_the_reserved_output_the_cost_and_why_the_reply_ended() {
    let asks = json!([{"role": "assistant", "parts": [{"type": "tool_call", "id": "a", "name": "ls"}]}]);
    let stop = |more| chat(1, with(json!({"gen_ai.response.finish_reasons": r#"["stop"]"#}), more));
    let inference = json!({
        "llm.token_count.prompt": 1, "llm.invocation_parameters": r#"{"max_completion_tokens": 70}"#,
        "llm.finish_reason": "length", "llm.cost.total": "0.25",
    });
    for (attributes, expected) in [
        (stop(json!({"gen_ai.request.max_tokens": 900, "operation.cost": "0.5"})), json!([900, 0.5, "stop"])),
        (stop(json!({"gen_ai.output.messages": asks.to_string()})), json!([null, null, "tool_calls"])),
        (
            stop(json!({"gen_ai.response.id": "resp_1", "gen_ai.request.max_tokens": i64::MAX})),
            json!([null, null, null]),
        ),
        (inference, json!([70, 0.25, "length"])),
    ] {
        let call = &events(&traces(&[span(1, 0, [0, 1], attributes)]))[0];
        assert_eq!(json!([call["max_output_tokens"], call["cost_usd"], call["finish_reason"]]), expected);
    }
}

#[test]
fn a_tool_s_text_is_taken_out_of_its_envelope() {
    let read = |arguments: Value, result: Value| {
        let text = json!({"gen_ai.tool.call.arguments": arguments.to_string(), "gen_ai.tool.call.result": result.to_string()});
        let event = events(&traces(&[span(1, 0, [0, 1], tool(text))])).remove(0);
        ["arguments_hash", "result_hash", "call_id", "error"].map(|field| event[field].clone())
    };
    let (arguments, message) =
        (json!({"path": "a"}), json!({"content": "no", "tool_call_id": "c1", "status": "error"}));
    let [plain_arguments, plain_result, ..] = read(arguments.clone(), json!("no"));
    for result in [
        json!({"type": "tool", "data": message}),
        json!({"output": {"lc": 1, "kwargs": message}, "kwargs": {"name": "search"}}),
        json!({"graph": null, "update": {"messages": [{"type": "tool", "data": message}]}}),
    ] {
        let wrapped = json!({"input_str": "{'path': 'a'}", "metadata": {"step": 4}, "inputs": arguments});
        assert_eq!(
            read(wrapped, result),
            [plain_arguments.clone(), plain_result.clone(), json!("c1"), json!(true)]
        );
    }
    assert_ne!(read(arguments, json!({"output": "no", "exit_code": 1}))[1], plain_result);
}

#[test]
fn a_prompt_smaller_than_its_cached_part_left_that_out() {
    let attributes = chat(10, json!({"gen_ai.usage.cache_read_input_tokens": 600}));
    assert_eq!(story(&traces(&[span(1, 0, [0, 1], attributes)])), ["trace: 610"]);
}

#[test]
fn a_failure_is_read_from_its_status_its_type_or_its_exception() {
    let failed = |id, attributes, more| {
        with(span(id, 0, [id.into(), 50], with(json!({"gen_ai.operation.name": "chat"}), attributes)), more)
    };
    let thrown = json!([{"name": "exception", "attributes": pairs(&json!({"exception.message": "prompt is too long"}))}]);
    let request = traces(&[
        failed(1, json!({"error.type": "context_length_exceeded"}), json!({})),
        failed(2, json!({}), json!({"status": {"code": "STATUS_CODE_ERROR"}, "events": thrown})),
        failed(3, json!({"error.type": "429"}), json!({"status": {"code": 2, "message": "slow down"}})),
        failed(4, json!({}), json!({"status": {"code": 1}})),
    ]);
    assert_eq!(story(&request), ["trace: context_overflow", "trace: context_overflow", "trace: rate_limit"]);
}

#[test]
fn openllmetry_is_read_by_its_association_properties() {
    let own = |more| with(json!({"traceloop.association.properties.session_id": "s"}), more);
    let request = traces(&[
        span(2, 1, [1, 2], own(json!({"llm.request.type": "chat", "gen_ai.usage.prompt_tokens": 100}))),
        span(
            3,
            1,
            [3, 4],
            own(
                json!({"traceloop.span.kind": "tool", "traceloop.entity.name": "ls", "traceloop.entity.output": "a b"}),
            ),
        ),
        span(
            1,
            0,
            [0, 5],
            own(json!({"traceloop.span.kind": "workflow", "gen_ai.usage.prompt_tokens": 100})),
        ),
    ]);
    assert_eq!(story(&request), ["s: 100", "s: ls 1"]);
}

#[test]
fn a_span_past_a_limit_is_rejected_alone() {
    let request = traces(&[
        span(1, 0, [1, 1], chat(2_000_000_000, json!({}))),
        span(2, 0, [2, 2], chat(1, json!({"gen_ai.conversation.id": "c".repeat(600)}))),
        with(span(3, 0, [3, 3], chat(1, json!({}))), json!({"traceId": ""})),
        with(span(4, 0, [4, 4], chat(1, json!({}))), json!({"startTimeUnixNano": u64::MAX})),
        // Each is the other's parent.
        span(5, 6, [5, 5], chat(1, json!({}))),
        span(6, 5, [5, 5], json!({})),
    ]);
    let mapped = mapped(&request, "");
    assert_eq!((mapped.events.len(), mapped.rejected.len()), (1, 4));
    for ((_, why), cause) in
        mapped.rejected.iter().zip(["prompt_tokens", "agent_id", "otlp.session_id", "timestamp"])
    {
        assert!(why.problem.contains(cause), "{why}");
    }
}

#[test]
fn cache_writes_for_an_hour_are_read_under_each_name_in_use() {
    let genai = chat(1000, json!({"gen_ai.usage.cache_creation.input_tokens": 300}));
    let inference =
        json!({"llm.token_count.prompt": 1000, "llm.token_count.prompt_details.cache_write": 300});
    for (call, name) in [
        (&genai, "gen_ai.usage.cache_creation.ephemeral_1h_input_tokens"),
        (&genai, "gen_ai.usage.cache_creation_1h.input_tokens"),
        (&genai, "gen_ai.usage.cache_creation_1h_input_tokens"),
        (&inference, "llm.token_count.prompt_details.cache_write_1h"),
    ] {
        let call = &events(&traces(&[span(1, 0, [0, 1], with(call.clone(), json!({name: 200})))]))[0];
        assert_eq!([&call["cache_write_tokens"], &call["cache_write_1h_tokens"]], [300, 200], "{name}");
    }
}
