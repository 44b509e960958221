//! Coding agents' own telemetry.

use super::*;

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
            "s: 1000",
            "s: 1000",
            "s: down to 300"
        ]
    );
    let found = events(&logs(json!({"session.id": "s"}), &records));
    assert_eq!(Vec::from_iter((0..found.len()).filter(|n| found[*n]["side_call"] == true)), [5, 6]);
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
    assert_eq!(events(&request)[1]["side_call"], true);
    assert_eq!(
        story(&request),
        ["s: 1000", "s: 1000", "s/a7: 1000", "s/a7: ls 10", "s: ask 0!", "s: down to 300"]
    );
    assert_eq!(events(&request)[0]["output_tokens"], 50);

    request = logs(
        json!({"session.id": "s"}),
        &[("gen_ai.client.inference.operation.details", chat(1000, json!({})))],
    );
    assert_eq!(story(&request), ["s: 1000"]);
    request["resourceLogs"][0]["scopeLogs"][0]["scope"] = json!({"name": "gemini-cli"});
    assert!(events(&request).is_empty());
}
