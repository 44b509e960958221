mod linking;
mod scripted;

use serde_json::{Value, json};

use super::*;
use crate::config::Config;
use crate::domain::units::Timestamp;
use crate::formats::item::Item;

const EPOCH: u64 = 1_772_355_600_000;
const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

fn pairs(attributes: &Value) -> Value {
    let pair = |(key, value): (&String, &Value)| {
        let kind = match value {
            Value::String(_) => "stringValue",
            Value::Bool(_) => "boolValue",
            _ => "intValue",
        };
        json!({"key": key, "value": {kind: value}})
    };
    attributes.as_object().unwrap().iter().map(pair).collect()
}

fn nanos(millis: u64) -> String {
    ((EPOCH + millis) * 1_000_000).to_string()
}

/// A parent of 0 is none.
fn span(id: u8, parent: u8, [start, end]: [u64; 2], attributes: Value) -> Value {
    json!({
        "traceId": TRACE, "spanId": format!("{id:016x}"), "parentSpanId": format!("{parent:016x}"),
        "startTimeUnixNano": nanos(start), "endTimeUnixNano": nanos(end), "attributes": pairs(&attributes),
    })
}

fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

fn chat(tokens: u64, more: Value) -> Value {
    with(json!({"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": tokens}), more)
}

fn tool(more: Value) -> Value {
    with(json!({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}), more)
}

fn agent(name: &str) -> Value {
    json!({
        "gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name, "gen_ai.conversation.id": "c",
        "gen_ai.usage.input_tokens": 99_999,
    })
}

/// A span's own `scope` names its instrumentation.
fn traces(spans: &[Value]) -> Value {
    let scopes = spans.iter().map(|span| json!({"scope": {"name": span["scope"]}, "spans": [span]}));
    let resource = json!({"attributes": pairs(&json!({"service.name": "shop", "team": "search"}))});
    json!({"resourceSpans": [{"resource": resource, "scopeSpans": Value::from_iter(scopes)}]})
}

/// A record each second, all with `common`.
fn logs(common: Value, records: &[(&str, Value)]) -> Value {
    let records = (1..).zip(records).map(|(second, (name, attributes))| {
        let attributes = with(with(common.clone(), json!({"event.name": name})), attributes.clone());
        json!({"timeUnixNano": "0", "observedTimeUnixNano": nanos(second * 1000), "attributes": pairs(&attributes)})
    });
    json!({"resourceLogs": [{"scopeLogs": [{"logRecords": Value::from_iter(records)}]}]})
}

fn mapped(request: &Value, settings: &str) -> Mapped {
    let entries = Encoding::Json.decode(request.to_string().as_bytes()).unwrap();
    let mut mapped = map(&entries, &Config::with(&format!("[otlp]\n{settings}")).unwrap().otlp);
    let mut linker = Linker::default();
    for (at, span) in std::mem::take(&mut mapped.spans) {
        mapped.events.extend(linker.link(span, Timestamp(0)).into_iter().map(|event| (at, event)));
    }
    mapped
}

fn events(request: &Value) -> Vec<Value> {
    let mapped = mapped(request, "");
    assert_eq!(mapped.rejected, []);
    mapped.events.iter().map(|(_, event)| json!(event)).collect()
}

/// Each event's agent and what it says.
fn story(request: &Value) -> Vec<String> {
    let line = |event: &Value| {
        let what = match event["type"].as_str().unwrap() {
            "llm_call" if event["error"].is_string() => event["error"].to_string(),
            "llm_call" => event["input_tokens"].to_string(),
            "tool_call" => format!(
                "{} {}{}",
                event["tool"],
                event["result_tokens"],
                if event["error"] == true { "!" } else { "" }
            ),
            _ => format!("down to {}", event["tokens_after"]),
        };
        format!("{}: {what}", event["agent_id"]).replace('"', "").replace(TRACE, "trace")
    };
    events(request).iter().map(line).collect()
}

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
fn sums_embeddings_and_other_spans_are_counted_and_give_nothing() {
    let request = traces(&[
        span(3, 2, [10, 20], chat(100, json!({}))),
        span(4, 2, [30, 40], chat(200, json!({}))),
        span(2, 1, [5, 45], json!({"gen_ai.usage.input_tokens": 300})),
        span(5, 1, [50, 60], chat(7, json!({"gen_ai.operation.name": "embeddings"}))),
        span(6, 1, [50, 60], json!({"llm.request.type": "embedding", "gen_ai.usage.prompt_tokens": 7})),
        span(7, 1, [50, 60], json!({"openinference.span.kind": "AGENT", "llm.token_count.prompt": 300})),
        span(8, 1, [50, 60], json!({"http.request.method": "GET", "error.type": "500"})),
        span(1, 0, [0, 99], agent("coder")),
    ]);
    assert_eq!(story(&request), ["c: 100", "c: 200"]);
    assert_eq!((mapped(&request, "").unrelated, &events(&request)[0]["agent_name"]), (6, &json!("coder")));
}

#[test]
fn a_call_recorded_twice_is_one_call_with_what_both_know() {
    let inner = chat(100, json!({"gen_ai.response.id": "r1"}));
    let outer = json!({"openinference.span.kind": "LLM", "llm.token_count.prompt": 100, "llm.model_name": "o3", "session.id": "s"});
    let outer = with(span(1, 0, [0, 30], outer), json!({"scope": "framework"}));
    let elsewhere = with(span(2, 0, [10, 20], inner.clone()), json!({"traceId": "1".repeat(32)}));
    for inner in [span(2, 1, [10, 20], inner.clone()), span(2, 0, [10, 20], inner), elsewhere] {
        let found = events(&traces(&[inner.clone(), outer.clone(), inner]));
        let facts = found.iter().map(|call| json!([call["agent_id"], call["model"], call["call_id"]]));
        assert_eq!(Vec::from_iter(facts), [json!(["s", "o3", "r1"])]);
    }
}

#[test]
fn copies_in_different_requests_share_an_id_and_equal_calls_in_a_row_do_not() {
    let id = |number, times| {
        events(&traces(&[span(number, 0, times, chat(100, json!({})))]))[0]["event_id"].clone()
    };
    assert_eq!(id(1, [100, 2000]), id(2, [103, 1990]));
    assert_ne!(id(1, [100, 2000]), id(2, [2000, 4000]));
    assert_ne!(id(1, [100, 200]), id(2, [200, 300]));
    let at_once = [1, 2].map(|number| span(number, 0, [0, 50], chat(100, json!({}))));
    assert_eq!(story(&traces(&at_once)).len(), 2);
}

#[test]
fn a_call_s_log_and_its_span_share_an_id_without_the_provider_s() {
    let span = span(1, 0, [0, 1], chat(1000, json!({})));
    let mut log = logs(json!({}), &[("gen_ai.client.inference.operation.details", chat(1000, json!({})))]);
    let record = &mut log["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0];
    (record["traceId"], record["spanId"]) = (span["traceId"].clone(), span["spanId"].clone());
    let [of_log, of_span] = [log, traces(&[span])].map(|request| events(&request)[0]["call_id"].clone());
    assert!(of_log.is_string() && of_log == of_span, "{of_log} {of_span}");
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
fn a_sub_agent_has_a_context_of_its_own() {
    let request = traces(&[
        span(2, 1, [1, 2], chat(100, json!({}))),
        span(5, 4, [5, 6], chat(10, json!({}))),
        span(6, 4, [7, 8], tool(json!({"gen_ai.tool.call.result": "12345678"}))),
        span(4, 3, [4, 9], agent("reader")),
        span(3, 1, [3, 10], tool(json!({"gen_ai.agent.name": "lead", "error.type": "timeout"}))),
        span(7, 1, [11, 12], chat(200, json!({}))),
        span(1, 0, [0, 13], agent("lead")),
    ]);
    assert_eq!(story(&request), ["c: 100", "c/reader: 10", "c/reader: search 2", "c: search 0!", "c: 200"]);
    assert_eq!(events(&request)[1]["parent_agent_id"], "c");
}

#[test]
fn agents_that_share_a_conversation_are_apart_and_keep_their_tools() {
    let of = |id: &str| json!({"gen_ai.conversation.id": "c", "gen_ai.agent.id": id, "gen_ai.agent.name": "worker"});
    let named = traces(&[
        span(1, 8, [0, 1], chat(100, of("w1"))),
        span(2, 9, [2, 3], chat(200, of("w2"))),
        span(3, 8, [4, 5], tool(json!({"gen_ai.agent.name": "worker"}))),
    ]);
    assert_eq!(story(&named), ["c/w1: 100", "c/w2: 200", "c/w1: search 0"]);
    let peers = [1, 2].map(|n| {
        [span(n, 0, [0, 9], agent(&format!("a{n}"))), span(n + 2, n, [n.into(), 5], chat(7, json!({})))]
    });
    assert_eq!(story(&traces(peers.as_flattened())), ["c: 7", "c/a2: 7"]);
}

#[test]
fn graph_nodes_are_agents_but_for_those_of_the_prebuilt_loop() {
    let node = |id: u8, kind: &str, path: &str| {
        let metadata = json!({"langgraph_node": "any", "langgraph_checkpoint_ns": path}).to_string();
        let attributes = json!({
            "openinference.span.kind": kind, "session.id": "s", "metadata": metadata,
            "llm.token_count.prompt": id, "tool.name": "search", "output.value": "__REDACTED__",
        });
        span(id, 100 + id, [id.into(), id.into()], attributes)
    };
    let request = traces(&[
        node(1, "LLM", "model:1"),
        node(2, "TOOL", "tools:2"),
        node(3, "LLM", "grade:3"),
        node(4, "LLM", "research:4|agent:5"),
        node(5, "TOOL", "research:4|tools:6"),
    ]);
    assert_eq!(
        story(&request),
        ["s: 1", "s: search 0", "s/grade: 3", "s/research: 4", "s/research: search 0"]
    );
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
fn claude_code_gives_its_version_and_says_whether_a_compaction_was_forced() {
    let records = [
        ("api_request", json!({"input_tokens": 900, "app.version": "2.1.37"})),
        ("compaction", json!({"trigger": "auto"})),
        ("compaction", json!({"trigger": "manual"})),
    ];
    let found = events(&logs(json!({"session.id": "s"}), &records));
    assert_eq!(found[0]["labels"]["harness_version"], "2.1.37");
    assert_eq!(json!([found[1]["forced"], found[2]["forced"]]), json!([true, false]));
}

#[test]
fn claude_code_is_split_by_who_asked() {
    let request = |source: &str, more| {
        let counts = json!({"input_tokens": "2", "cache_read_tokens": 900, "cache_creation_tokens": 98, "query_source": source});
        ("api_request", with(counts, more))
    };
    let records = [
        request("repl_main_thread:outputStyle:terse", json!({})),
        ("tool_result", json!({"tool_name": "Read", "success": "false", "tool_result_size_bytes": "400"})),
        request("agent:builtin:Explore", json!({})),
        request("agent:custom", json!({"agent_id": "a7"})),
        ("api_error", json!({"error": "prompt is too long: 250000 tokens", "query_source": "sdk"})),
        request("compact", json!({})),
        request("away_summary", json!({})),
        ("compaction", json!({"success": "false"})),
        ("compaction", json!({"success": "true", "post_tokens": "300"})),
        ("user_prompt", json!({})),
    ];
    assert_eq!(
        story(&logs(json!({"session.id": "s"}), &records)),
        [
            "s: 1000",
            "s: Read 100!",
            "s/agent:builtin:Explore: 1000",
            "s/a7: 1000",
            "s: context_overflow",
            "s: down to 300"
        ]
    );
    let attributes = json!({"session.id": "s", "gen_ai.conversation.id": "a7", "agent_id": "a7", "input_tokens": 2, "cache_creation_tokens": 98});
    let sub_agent = with(span(1, 0, [0, 1], attributes), json!({"name": "claude_code.llm_request"}));
    let request = traces(&[sub_agent]);
    assert_eq!(story(&request), ["s/a7: 100"]);
    assert_eq!(events(&request)[0]["labels"]["harness"], "claude-code");
}

#[test]
fn codex_gives_completed_responses_and_exit_codes() {
    let completed = |more| ("codex.sse_event", with(json!({"event.kind": "response.completed"}), more));
    let ran = |output: &str, cut: bool| {
        let output = format!("Wall time: 1 seconds\nProcess exited with code {output}");
        (
            "codex.tool_result",
            json!({"tool_name": "exec", "success": "true", "output": output, "output_truncated": cut}),
        )
    };
    let records = [
        completed(json!({"duration_ms": "3"})),
        completed(json!({"input_token_count": "1000", "cached_token_count": 900})),
        ran("1\nOutput:\nno", false),
        ran("0\nOriginal token count: 4000\nOutput:\nthe start", true),
        ("codex.sse_event", json!({"event.kind": "response.failed", "error.message": "the whole prompt"})),
        completed(json!({"error.message": "Codex ran out of room in the model's context window."})),
    ];
    let request = logs(json!({"conversation.id": "c"}), &records);
    assert_eq!(story(&request), ["c: 1000", "c: exec 15!", "c: exec 4000", "c: context_overflow"]);
    let repeat =
        span(1, 0, [0, 1], json!({"gen_ai.usage.input_tokens": 1000, "codex.usage.total_tokens": 1000}));
    assert!(events(&traces(&[repeat])).is_empty());
}

#[test]
fn gemini_cli_keeps_sub_agents_and_utilities_out_of_the_main_context() {
    let response = |role: &str, prompt: &str| {
        let counts = json!({"input_token_count": 1000, "output_token_count": 20, "thoughts_token_count": 30});
        ("gemini_cli.api_response", with(counts, json!({"role": role, "prompt_id": prompt})))
    };
    let records = [
        response("main", "s########0"),
        response("utility_router", "s########0"),
        response("subagent", "a7#0"),
        (
            "gemini_cli.tool_call",
            json!({"function_name": "ls", "success": true, "content_length": 40, "prompt_id": "a7#0"}),
        ),
        (
            "gemini_cli.tool_call",
            json!({"function_name": "ask", "success": false, "prompt_id": "s########0"}),
        ),
        ("gemini_cli.chat_compression", json!({"tokens_before": 1000, "tokens_after": 1000})),
        ("gemini_cli.chat_compression", json!({"tokens_before": 1000, "tokens_after": 300})),
    ];
    let mut request = logs(json!({"session.id": "s"}), &records);
    assert_eq!(story(&request), ["s: 1000", "s/a7: 1000", "s/a7: ls 10", "s: ask 0!", "s: down to 300"]);
    assert_eq!(events(&request)[0]["output_tokens"], 50);

    request = logs(
        json!({"session.id": "s"}),
        &[("gen_ai.client.inference.operation.details", chat(1000, json!({})))],
    );
    assert_eq!(story(&request), ["s: 1000"]);
    request["resourceLogs"][0]["scopeLogs"][0]["scope"] = json!({"name": "gemini-cli"});
    assert!(events(&request).is_empty());
}

#[test]
fn settings_name_the_agent_the_session_and_the_labels() {
    let own = json!({"gen_ai.conversation.id": "c", "worker": 7, "ticket": "t1", "role": "critic"});
    let request = traces(&[span(1, 0, [0, 1], chat(100, own))]);
    let who = |settings| {
        let event = &mapped(&request, settings).events[0].1;
        json!([event.agent_id, event.session_id, event.agent_name, event.labels])
    };
    assert_eq!(
        who("agent_id = ['absent', 'worker']\nlabels = ['team']"),
        json!(["7", "c", null, {"team": "search"}])
    );
    assert_eq!(
        who("session_id = 'ticket'\nagent_name = ['role']\nlabels = []"),
        json!(["t1/critic", "t1", "critic", {}])
    );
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

fn read(file: &[u8]) -> Option<Vec<Item>> {
    let (settings, mut is_otlp) = (Config::with("").unwrap().otlp, true);
    // A byte at a time, as from a slow pipe.
    let items = read_or(std::io::BufReader::with_capacity(1, file), &settings, |rest| {
        assert_eq!(std::io::read_to_string(rest).unwrap().as_bytes(), file);
        is_otlp = false;
        std::iter::empty()
    });
    is_otlp.then(|| items.map(Result::unwrap).collect())
}

#[test]
fn every_layout_and_spelling_of_a_file_gives_the_same_events_in_order_of_time() {
    let [late, early] =
        [2, 1].map(|n| traces(&[span(n, 0, [n.into(), 9], chat(u64::from(n) * 100, json!({})))]));
    let lines = format!("{late}\n{early}\n{late}\n");
    let respelled =
        |pairs: &[(&str, &str)]| pairs.iter().fold(lines.clone(), |text, (from, to)| text.replace(from, to));
    let expected = events(&json!([early, late]));
    assert_eq!(expected.len(), 2);
    for file in [
        format!("{{\"resourceMetrics\": []}}\n{lines}{{\"resourceSpans\": [{{"),
        format!("\u{feff}{:#}", json!([late, early])).replace('\n', "\r\n"),
        format!("\n{late:#}\n{early:#}"),
        respelled(&[("resourceSpans", "batches"), ("scopeSpans", "instrumentationLibrarySpans")]),
        respelled(&[("resourceSpans", "resource_spans"), ("spanId", "span_id"), ("intValue", "int_value")]),
        respelled(&[(TRACE, "CvdlGRbNQ92ESOshHIAxnA=="), ("0000000000000001", "AAAAAAAAAAE=")]),
        respelled(&[
            (TRACE, &TRACE.to_uppercase()),
            (":100}", ":\"100\"}"),
            (&format!("\"{}\"", nanos(1)), &nanos(1)),
        ]),
    ] {
        let found = read(file.as_bytes()).unwrap().into_iter().filter_map(|item| match item {
            Item::Event { event, .. } => Some(json!(event)),
            Item::Note { .. } => None,
            bad => panic!("{bad:?}"),
        });
        assert_eq!(Vec::from_iter(found), expected, "{file}");
    }
}

#[test]
fn protobuf_is_told_from_text_that_starts_with_a_newline() {
    use opentelemetry_proto::tonic::logs::v1::{LogRecord, LogsData, ResourceLogs, ScopeLogs};
    use prost::Message;

    // One of these lengths is the code of a bracket.
    for length in 80..130 {
        let log_records = vec![LogRecord {
            observed_time_unix_nano: 1,
            event_name: "x".repeat(length),
            ..LogRecord::default()
        }];
        let scope_logs = vec![ScopeLogs { log_records, ..ScopeLogs::default() }];
        let bytes = LogsData { resource_logs: vec![ResourceLogs { scope_logs, ..ResourceLogs::default() }] }
            .encode_to_vec();
        assert!(Encoding::of(&bytes).decode(&bytes).unwrap()[0].is_log);
        let framed = [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat().repeat(2);
        for (file, count) in [(bytes, "1 of 1 "), (framed, "2 of 2 ")] {
            assert!(matches!(&read(&file).unwrap()[0], Item::Note { text, .. } if text.starts_with(count)));
        }
    }
    for text in ["", "\n{\n\"type\": \"llm_call\"}", "[]", "{\"batches\": 3}", "{\"trace\": {\"id\": 1}}"] {
        assert_eq!(read(text.as_bytes()), None, "{text}");
    }
}
