use proptest::prelude::*;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::*;
use crate::domain::event::{Body, LlmCall, Usage};
use crate::scoring::engine::tests::{Run, With, random_events};

fn decode(mut event: Value) -> Result<Event, BadRecord> {
    event.as_object_mut().unwrap().entry("agent_id").or_insert("a".into());
    decode_event(event.to_string().as_bytes())
}

fn llm_call(fields: Value) -> LlmCall {
    let Body::LlmCall(call) = decode(json!({"type": "llm_call"}).with(fields)).unwrap().body else {
        panic!()
    };
    call
}

fn varied_events() -> Vec<Value> {
    let fixture =
        include_str!("../../../tests/fixtures/events.jsonl").lines().map(|line| line.parse().unwrap());
    let early = json!({"type": "session_ended", "agent_id": "early", "timestamp": 100.5});
    fixture.chain([early]).chain((0..10).flat_map(|seed| random_events(seed, 200))).collect()
}

#[test]
fn an_event_without_its_text_reads_back_the_same_in_both_encodings() {
    for event in varied_events().into_iter().map(|event| decode(event).unwrap()) {
        for encoding in [Encoding::Json, Encoding::Avro] {
            assert_eq!(decode_event(&encoding.event(&event)).as_ref(), Ok(&event), "{encoding:?}");
        }
    }
}

#[test]
fn a_report_reads_back_the_same_in_both_encodings() {
    for report in Run::of(varied_events()).reports {
        for encoding in [Encoding::Json, Encoding::Avro] {
            assert_eq!(decode_report(&encoding.report(&report)).as_ref(), Ok(&report), "{encoding:?}");
        }
    }
}

#[test]
fn a_report_is_printed_as_serde_json_would() {
    let odd = json!({"agent_id": "\"é\\\n\u{1},", "labels": {"\t": ",", "": "", "\"at the start of a long key": "or at the very end of one\\"}});
    let events = varied_events().into_iter().flat_map(|event| [event.clone().with(odd.clone()), event]);
    for report in Run::of(events).reports {
        assert_eq!(String::from_utf8(Encoding::Json.report(&report)).unwrap(), json::print(&report));
    }
}

#[test]
fn an_avro_event_that_is_cut_short_or_runs_on_is_refused() {
    for event in varied_events().into_iter().take(40) {
        let bytes = Encoding::Avro.event(&decode(event).unwrap());
        for wrong in (10..bytes.len()).map(|end| bytes[..end].to_vec()).chain([[&bytes[..], &[0]].concat()]) {
            assert!(decode_event(&wrong).unwrap_err().problem.starts_with("not valid Avro"));
        }
    }
}

#[test]
fn the_json_schemas_describe_what_we_read_and_write() {
    let validator = |schema: &str| jsonschema::validator_for(&schema.parse().unwrap()).unwrap();
    let events = validator(include_str!("../../../schemas/json/event.schema.json"));
    for event in varied_events() {
        events.validate(&event).unwrap();
        events.validate(&json!(decode(event).unwrap())).unwrap();
    }
    assert!(!events.is_valid(&json!({"type": "llm_call", "agent_id": "a"})));

    let reports = validator(include_str!("../../../schemas/json/report.schema.json"));
    for report in Run::of(varied_events()).reports {
        reports.validate(&json!(report)).unwrap();
    }
}

#[test]
fn the_published_report_schema_is_current() {
    let settings = SchemaSettings::draft2020_12().for_serialize().with(|all| all.inline_subschemas = true);
    let generated = format!("{:#}\n", settings.into_generator().into_root_schema_for::<Report>().as_value());
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/schemas/json/report.schema.json");
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        std::fs::write(path, &generated).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == generated;
    assert!(is_current, "run: UPDATE_SCHEMAS=1 cargo test --lib report_schema");
}

#[test]
fn a_bad_event_names_its_field_and_the_cause() {
    let call = |field: &str, value: Value| json!({"type": "llm_call", "input_tokens": 1, field: value});
    let chunk =
        |field: &str, value: Value| json!({"type": "chunk", "chunk_id": "c", "tokens": 1, field: value});
    let many_labels = Value::from_iter((0..65).map(|number| (number.to_string(), "")));
    for (event, message) in [
        (json!({}), "type: this field is required"),
        (json!({"type": "expired"}), "type: expected one of llm_call, "),
        (json!({"type": "llm_call"}), "input_tokens: this field is required, unless"),
        (json!({"type": "llm_call", "usage": {"cost": 1}}), "usage: expected an object with a prompt count"),
        (
            json!({"type": "llm_call", "usage": {"prompt_tokens": -1}}),
            "usage.prompt_tokens: expected a whole",
        ),
        (json!({"type": "tool_call"}), "tool: this field is required"),
        (json!({"type": "chunk", "chunk_id": "c"}), "tokens: this field is required, unless"),
        (json!({"type": "chunks_removed", "chunk_ids": "c"}), "chunk_ids: expected a list"),
        (json!({"type": "session_ended", "outcome": "ok"}), "outcome: expected one of success, failure"),
        (call("agent_id", json!("")), "agent_id: this field is required"),
        (call("agent_id", json!("a".repeat(513))), "agent_id: expected a string of at most 512 bytes"),
        (call("input_tokens", json!(1.5)), "input_tokens: expected a whole number"),
        (call("input_tokens", json!(1e30)), "input_tokens: expected a whole number"),
        (call("timestamp", json!("2026-03-01T09:30:00")), "timestamp: expected a time zone"),
        (call("labels", json!({"team": []})), "labels.team: expected a string"),
        (call("labels", many_labels), "labels: expected an object of at most 64"),
        (chunk("relevance", json!(2)), "relevance: expected a number from 0 to 1, found 2"),
        (chunk("kind", json!("email")), "kind: expected one of system, "),
        (chunk("sketch", json!("v2:AAAA")), "sketch: expected a sketch of version 1"),
    ] {
        let error = decode(event).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn plain_meanings_are_read_however_they_are_spelled() {
    let plain = json!({"type": "llm_call", "agent_id": "7", "timestamp": "2026-03-01T09:30:00.250Z", "input_tokens": 1200, "labels": {"build": "41"}});
    let loose = json!({
        "type": "LLM_CALL", "agent_id": 7, "timestamp": 1_772_357_400.25, "input_tokens": "1200", "output_tokens": null,
        "labels": {"build": 41, "team": null}, "session_id": "", "error": false,
        // Unknown, or another type's.
        "cost": 0.2, "source": {"sdk": "x"}, "tokens": "n/a",
    });
    assert_eq!(decode(loose), decode(plain));
}

#[test]
fn arguments_are_the_same_as_json_or_as_json_in_a_string() {
    let call = |arguments| decode(json!({"type": "tool_call", "tool": "read", "arguments": arguments}));
    assert_eq!(call(json!({"path": "a.py", "limit": 5})), call(json!(r#"{ "path": "a.py", "limit": 5 }"#)));
}

#[test]
fn half_an_emoji_does_not_lose_a_call() {
    let call = |result: &str| {
        decode_event(
            format!(r#"{{"type":"tool_call","agent_id":"a","tool":"t","result":"{result}"}}"#).as_bytes(),
        )
    };
    assert_eq!(call(r"\ud83d\ude00 \\ud83d \ud83d").unwrap(), call("😀 \\\\ud83d \u{fffd}").unwrap());
}

#[test]
fn deep_nesting_and_huge_events_are_refused() {
    let nested =
        format!(r#"{{"type":"tool_call","agent_id":"a","tool":"t","arguments":{}}}"#, "[".repeat(100_000));
    assert!(decode_event(nested.as_bytes()).unwrap_err().problem.contains("recursion limit"));
    assert!(decode_event(&vec![b'{'; limits::EVENT_BYTES + 1]).unwrap_err().problem.contains("the limit is"));
}

#[test]
fn every_provider_s_usage_gives_the_whole_prompt() {
    // Each is a prompt of 1,210 with 1,000 read from the cache, and 50 out.
    let anthropic = json!({"input_tokens": 10, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200, "output_tokens": 50});
    let mut last_pass = anthropic.clone();
    last_pass["type"] = json!("message");
    for (provider, usage, reasoning) in [
        ("Anthropic", anthropic, 0),
        (
            "Anthropic, looping",
            json!({"input_tokens": 1210, "iterations": [{"type": "message", "input_tokens": 7}, last_pass, {"type": "advisor_message", "input_tokens": 5}]}),
            0,
        ),
        (
            "Anthropic, mostly uncached",
            json!({"input_tokens": 210, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": null, "output_tokens": 50, "iterations": []}),
            0,
        ),
        (
            "OpenAI chat",
            json!({"prompt_tokens": 1210, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 1000}, "completion_tokens_details": {"reasoning_tokens": 30}}),
            30,
        ),
        (
            "OpenAI responses",
            json!({"input_tokens": 1210, "output_tokens": 50, "input_tokens_details": {"cached_tokens": 1000}, "output_tokens_details": {"reasoning_tokens": 30}}),
            30,
        ),
        (
            "Gemini",
            json!({"promptTokenCount": 1210, "cachedContentTokenCount": 1000, "candidatesTokenCount": 20, "thoughtsTokenCount": 30}),
            30,
        ),
        (
            "Gemini's Python SDK",
            json!({"prompt_token_count": 1210, "cached_content_token_count": 1000, "candidates_token_count": 50, "thoughts_token_count": null}),
            0,
        ),
        (
            "Bedrock Converse",
            json!({"inputTokens": 10, "cacheReadInputTokens": 1000, "cacheWriteInputTokens": 200, "outputTokens": 50, "totalTokens": 1260}),
            0,
        ),
        (
            "LiteLLM",
            json!({"prompt_tokens": 1210, "completion_tokens": 50, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200}),
            0,
        ),
        (
            "a gateway that only renames",
            json!({"prompt_tokens": 10, "completion_tokens": 50, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 200}),
            0,
        ),
        (
            "a gateway with both spellings",
            json!({"prompt_tokens": 1210, "input_tokens": 210, "output_tokens": 50, "cache_read_input_tokens": 1000}),
            0,
        ),
        (
            "Claude Code's telemetry",
            json!({"input_tokens": 10, "cache_read_tokens": 1000, "cache_creation_tokens": 200, "output_tokens": 50}),
            0,
        ),
        (
            "a cache larger than the prompt",
            json!({"inputTokens": 210, "cachedInputTokens": 1000, "outputTokens": 50}),
            0,
        ),
        (
            "DeepSeek",
            json!({"prompt_tokens": 1210, "prompt_cache_hit_tokens": 1000, "completion_tokens": 50}),
            0,
        ),
        (
            "Gemini's Interactions",
            json!({"total_input_tokens": 1210, "total_cached_tokens": 1000, "total_output_tokens": 20, "total_thought_tokens": 30}),
            30,
        ),
        (
            "Anthropic, thinking",
            json!({"input_tokens": 210, "cache_read_input_tokens": 1000, "output_tokens": 50, "output_tokens_details": {"thinking_tokens": 30}}),
            30,
        ),
        (
            "Vercel's providers",
            json!({"inputTokens": {"total": 1210, "cacheRead": 1000}, "outputTokens": {"total": 50, "reasoning": 30}}),
            30,
        ),
        (
            "OpenCode, with reasoning apart",
            json!({"total": 1260, "input": 210, "output": 30, "reasoning": 20, "cache": {"read": 1000, "write": 0}}),
            20,
        ),
        (
            "LangChain",
            json!({"input_tokens": 1210, "output_tokens": 50, "input_token_details": {"cache_read": 1000}}),
            0,
        ),
    ] {
        let Body::LlmCall(call) = decode(json!({"type": "llm_call", "usage": usage})).unwrap().body else {
            panic!()
        };
        let Usage { input_tokens, cache_read_tokens, output_tokens, reasoning_tokens, .. } = call.usage;
        let counts = [input_tokens, cache_read_tokens, output_tokens, reasoning_tokens].map(|count| count.0);
        assert_eq!(counts, [1210, 1000, 50, reasoning], "{provider}");
    }
}

#[test]
fn a_prompt_is_never_smaller_than_its_cached_part() {
    let prompt = |input| {
        let counts = json!({"input_tokens": input, "cache_read_tokens": 9000, "cache_write_tokens": 500});
        llm_call(counts).usage.input_tokens.0
    };
    assert_eq!([0, 5, 9500, 9505].map(prompt), [9500, 9505, 9500, 9505]);
}

#[test]
fn counts_that_add_up_a_server_s_passes_keep_their_totals_and_give_the_context() {
    let pass = |kind, tokens| json!({"type": kind, "input_tokens": tokens});
    let passes = [pass("message", 700), pass("message", 900), pass("advisor_message", 50)];
    let fallen_back = [pass("message", 700), pass("fallback_message", 900)];
    for (usage, total, context) in [
        (json!({"input_tokens": 1600, "iterations": passes}), 1600, Some(900)),
        (json!({"input_tokens": 900, "iterations": fallen_back}), 900, None),
        (json!({"promptTokenCount": 900, "toolUsePromptTokenCount": 5000}), 5900, Some(900)),
    ] {
        let call = llm_call(json!({"usage": usage}));
        assert_eq!(
            (call.usage.input_tokens.0, call.usage.context_tokens.map(|size| size.0)),
            (total, context)
        );
        let ended = json!({"type": "session_ended", "agent_id": "a"});
        let run = Run::of([json!({"type": "llm_call", "agent_id": "a", "usage": usage}), ended]);
        let session = run.last().session.clone().unwrap();
        assert_eq!(
            (run.last().context.tokens.0, session.peak_tokens.0, session.input_tokens.0),
            (900, 900, total)
        );
    }
}

#[test]
fn an_error_that_says_no_is_no_error() {
    for no in
        [json!(false), json!("False"), json!(0), json!({}), json!([]), json!({"code": 0, "message": ""})]
    {
        assert_eq!(llm_call(json!({"input_tokens": 9, "error": no})).error, None, "{no}");
        let tool = decode(json!({"type": "tool_call", "tool": "t", "error": no})).unwrap();
        assert_eq!(json!(tool)["error"], false, "{no}");
    }
}

#[test]
fn a_provider_s_words_are_not_sent_on_but_the_limit_in_them_is() {
    let words = json!({"message": "prompt is too long: 9000 tokens > 8192 maximum, in 'my secret'"});
    let event = decode(json!({"type": "llm_call", "error": words})).unwrap();
    for encoding in [Encoding::Json, Encoding::Avro] {
        let sent = encoding.event(&event);
        assert!(!String::from_utf8_lossy(&sent).contains("secret"));
        let read = json!(decode_event(&sent).unwrap());
        assert_eq!((&read["error"], &read["limit_tokens"]), (&json!("context_overflow"), &json!(8192)));
    }
}

#[test]
fn the_cause_of_a_bad_record_quotes_no_phrase() {
    for field in ["type", "kind", "tokens", "timestamp", "labels", "sketch", "derived_from", "gated"] {
        let event = json!({"type": "chunk", "chunk_id": "c", "tokens": 1}).with(json!({field: "my secret"}));
        assert!(!decode(event).unwrap_err().to_string().contains("secret"), "{field}");
    }
    let why = json::parse::<u32>(br#""my secret, expected by nobody""#).unwrap_err();
    assert_eq!(why.problem, "invalid type: a string, expected u32");
}

#[test]
fn an_image_in_a_result_costs_what_an_image_costs() {
    let result = json!([{"type": "image", "mimeType": "image/png", "data": "aB3/".repeat(100_000)}]);
    for result in [result.to_string().into(), result] {
        let call = decode(json!({"type": "tool_call", "tool": "t", "result": result})).unwrap();
        assert_eq!(json!(call)["result_tokens"], 1502);
    }
}

#[test]
fn text_is_embedded_only_by_a_model_that_is_passed_in() {
    let chunk = br#"{"type": "chunk", "agent_id": "a", "chunk_id": "c", "text": "Parse the orders."}"#;
    let meanings = |embedder| match decode_json_event(chunk, embedder).unwrap().body {
        Body::Chunk(chunk) => chunk.sketch.unwrap().meanings.len(),
        _ => panic!(),
    };
    assert_eq!((meanings(Some(&|_| Some(vec![1.0, 0.5]))), meanings(None)), (1, 0));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_record_is_refused_or_read_as_an_event_that_we_can_send(
        seed in 0..500_u64,
        avro: bool,
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        cut: Option<prop::sample::Index>,
    ) {
        let encoding = if avro { Encoding::Avro } else { Encoding::Json };
        let mut bytes = encoding.event(&decode(random_events(seed, 3).remove(2)).unwrap());
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        match decode_event(&bytes) {
            Ok(event) => prop_assert_eq!(decode_event(&encoding.event(&event)), Ok(event)),
            Err(why) => prop_assert!(!why.problem.is_empty()),
        }
    }

    #[test]
    fn a_line_of_noise_costs_no_other_line(noise in r#"[{}\[\]",:\\ a1]{1,30}"#) {
        let input = format!("{{\"a\":1}}\n{noise}\n{{\"b\":2}}\n");
        let records = Vec::from_iter(json_stream::Records::new(input.as_bytes()).flatten().map(|record| record.bytes));
        prop_assert_eq!(&records[0], br#"{"a":1}"#);
        prop_assert_eq!(records.last().unwrap(), br#"{"b":2}"#);
    }
}

#[test]
fn langchain_s_cache_writes_are_the_sum_of_their_lifetimes() {
    let split =
        json!({"cache_creation": 0, "ephemeral_5m_input_tokens": 30, "ephemeral_1h_input_tokens": 50});
    let usage = usage::read(&json!({"input_tokens": 99, "input_token_details": split})).unwrap();
    assert_eq!(
        [usage.input_tokens.0, usage.cache_write_tokens.0, usage.cache_write_1h_tokens.0],
        [99, 80, 50]
    );
}
