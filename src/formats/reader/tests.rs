use serde_json::json;

use super::*;
use crate::domain::event::Body;
use crate::domain::event::Event;

fn read(text: &str) -> Vec<Item> {
    Reader::new(text.as_bytes(), "file").map(Result::unwrap).collect()
}

/// Each event in a few words.
fn outline(text: &str) -> Vec<String> {
    let line = |item| match item {
        Item::Event { event, .. } => {
            let sub = event.parent_agent_id.map(|_| format!("{} ", event.agent_id)).unwrap_or_default();
            sub + &match event.body {
                Body::LlmCall(call) => {
                    format!("call {}{}", call.usage.input_tokens.0, call.error.unwrap_or_default())
                }
                Body::ToolCall(call) => format!(
                    "{} {}{}",
                    call.tool,
                    call.call_id.unwrap(),
                    if call.error { " failed" } else { "" }
                ),
                Body::Chunk(chunk) => chunk.kind.to_string(),
                other => other.cause().to_string(),
            }
        }
        Item::Bad { line, why } => format!("line {line}: {why}"),
        Item::Note { text, .. } => text,
    };
    read(text).into_iter().map(line).collect()
}

const CLAUDE_CODE: &str = include_str!("../../../tests/fixtures/claude-code.jsonl");
const CODEX: &str = include_str!("../../../tests/fixtures/codex.jsonl");
const ATIF: &str = include_str!("../../../tests/fixtures/atif.json");
const MINI: &str = include_str!("../../../tests/fixtures/mini-swe-agent.json");

#[test]
fn claude_code_has_streamed_copies_sub_agents_and_compactions() {
    assert_eq!(
        outline(CLAUDE_CODE).join(", "),
        "task, call 12000, reply, call 12000, Read toolu_1, call 12200, Edit toolu_2, \
         cc-1/scout task, cc-1/scout call 5000, cc-1/scout reply, call 12400, Read toolu_3, \
         call 12550, Bash toolu_4 failed, call 198500, reply, compacted, summary, call 14000, reply"
    );
}

#[test]
fn a_codex_call_comes_before_its_output_and_only_once() {
    assert_eq!(
        outline(CODEX).join(", "),
        "system, system, task, call 9000, exec_command call_1, call 9300, exec_command call_2 failed, \
         call 9400, exec_command call_3 failed, call 9500, exec_command call_4 failed, compacted, \
         call 4000, reply, exec_command call_5"
    );
    let events = read(CODEX)
        .into_iter()
        .filter_map(|item| if let Item::Event { event, .. } = item { Some(event) } else { None });
    let events = Vec::from_iter(events);
    assert_eq!(events[3].timestamp.unwrap().to_string(), "2026-03-01T09:00:03.000Z");
    let (Body::ToolCall(first), Body::ToolCall(second)) = (&events[6].body, &events[8].body) else {
        panic!()
    };
    assert_eq!(first.result_hash, second.result_hash, "timings are no part of a result");
}

#[test]
fn mini_swe_agent_s_results_are_named_by_their_messages() {
    assert_eq!(
        outline(MINI).join(", "),
        "system, task, call 900, reply, bash m3, call 1000, reply, bash m5 failed, \
         call 1100, reply, bash m7 failed, call 1200, reply, bash m9, session_ended"
    );
}

#[test]
fn a_message_list_without_usage_is_estimated_and_says_so() {
    let call = json!({"id": "c1", "function": {"name": "find", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "x".repeat(400)},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "x".repeat(800)},
        {"role": "assistant", "content": "Done."},
    ]);
    for text in [messages.to_string(), json!({"messages": messages}).to_string()] {
        let found = outline(&text);
        assert!(found[1].contains("estimated"));
        assert_eq!(found[2..], ["call 100", "find c1", "call 301", "reply"]);
    }
}

#[test]
fn an_overflow_in_a_transcript_is_a_failed_call() {
    let claude = json!({"type": "assistant", "sessionId": "s", "message": {"model": "<synthetic>", "content": "Prompt is too long"}});
    let codex = json!({"type": "event_msg", "payload": {"type": "error", "codex_error_info": "context_window_exceeded"}});
    for record in [claude, codex] {
        assert_eq!(outline(&record.to_string()), ["call 0context_overflow"]);
    }
}

#[test]
fn an_unfinished_last_line_is_a_note_and_any_other_broken_line_an_error() {
    let whole = outline(CLAUDE_CODE);
    let mut live = outline(&format!("{CLAUDE_CODE}{{\"type\":\"user\",\"mess"));
    live.remove(
        live.iter().position(|line| line == "the last line is unfinished, and was left out").unwrap(),
    );
    assert_eq!(live, whole);
    let broken = outline(&format!("{{\"type\":\"user\",\"mess\n{CLAUDE_CODE}"));
    assert!(broken[0].starts_with("line 1: not valid JSON") && broken[1..] == whole[..]);
}

#[test]
fn unreadable_times_inherit_the_one_before_with_one_warning() {
    let items = read(&CLAUDE_CODE.replace("2026-03-01T09:01", "yesterday "));
    assert_eq!(items.iter().filter(|item| matches!(item, Item::Note { .. })).count(), 1);
    let Some(Item::Event { event, .. }) = items.last() else { panic!() };
    assert_eq!(event.timestamp.unwrap().to_string(), "2026-03-01T09:00:26.000Z");
}

#[test]
fn an_image_counts_as_an_image_and_not_as_its_encoding() {
    let image = json!({"type": "image", "source": {"data": "A".repeat(100_000)}});
    let record = json!({"type": "user", "sessionId": "s", "message": {"content": [{"type": "tool_result", "content": [image]}]}});
    let Item::Event { event, .. } = read(&record.to_string()).remove(0) else { panic!() };
    assert!(matches!(event.body, Body::ToolCall(call) if call.result_tokens.0 == 1500));
}

#[test]
fn a_file_in_no_known_format_names_what_an_event_lacks() {
    assert_eq!(outline("{\"name\": \"left-pad\"}\n"), ["line 1: type: this field is required"]);
    assert_eq!(outline("\n"), ["there are no records in it"]);
}

#[test]
fn counts_in_quotes_read_the_same() {
    assert_eq!(read(&CODEX.replace("258400", "\"258400\"").replace(":9000,", ":9000.0,")), read(CODEX));
}

fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

fn events(text: &str) -> Vec<Event> {
    let event = |item| if let Item::Event { event, .. } = item { Some(*event) } else { None };
    read(text).into_iter().filter_map(event).collect()
}

fn trajectory(steps: Value) -> Value {
    json!({"schema_version": "ATIF-v1.6", "session_id": "r", "agent": {"name": "a"}, "steps": steps})
}

fn step(prompt_tokens: u64) -> Value {
    json!({"source": "agent", "message": "", "metrics": {"prompt_tokens": prompt_tokens}})
}

#[test]
fn atif_has_calls_that_span_steps_sub_agents_and_compactions() {
    assert_eq!(
        outline(ATIF).join(", "),
        "system, task, call 9000, reply, read c1, bash c2 failed, call 61000, reply, delegate c3, \
         run-1/scout task, run-1/scout call 2000, run-1/scout reply, \
         compacted, summary, call 3000, reply, keys c4"
    );
    let events = events(ATIF);
    let Body::LlmCall(call) = &events[2].body else { panic!() };
    assert_eq!((call.usage.cache_read_tokens.0, call.usage.cache_write_tokens.0), (8000, 700));
    let times = [0, 6, 10].map(|index| events[index].timestamp.unwrap().to_string());
    assert_eq!(times, ["2026-03-01T09:00:00.000Z", "2026-03-01T09:00:02.000Z", "2026-03-01T09:00:25.000Z"]);
}

#[test]
fn atif_calls_of_one_size_are_two_if_anything_came_between() {
    let mut answered = step(850);
    answered["observation"] = json!({"results": [{"content": "ok"}]});
    let found = outline(&trajectory(json!([answered, step(850), step(850)])).to_string());
    assert_eq!(found, ["call 850", "unknown m0", "call 850"]);
}

#[test]
fn an_atif_step_that_adds_up_calls_is_not_one_huge_context() {
    let mut sum = step(90_000);
    sum["llm_call_count"] = 3.into();
    sum["metrics"]["cost_usd"] = 0.25.into();
    let text = trajectory(json!([sum])).to_string();
    assert!(outline(&text)[0].contains("mean size"));
    let Body::LlmCall(call) = &events(&text)[0].body else { panic!("it is no call") };
    assert_eq!(call.usage.stated_size().map(|size| size.0), Some(30_000));
    assert_eq!((call.usage.input_tokens.0, call.cost_usd), (90_000, Some(0.25)));
}

#[test]
fn atif_without_usage_is_estimated_and_a_bad_count_is_named() {
    let steps =
        json!([{"source": "user", "message": "x".repeat(400)}, {"source": "agent", "message": "Done."}]);
    let found = events(&trajectory(steps).to_string());
    assert!(matches!(&found[1].body, Body::LlmCall(call) if call.usage.input_tokens.0 == 100));
    assert_eq!(found[1].labels.get("token_counts"), Some("estimated"));
    let found = outline(&ATIF.replace("61000", "\"61,000\""));
    assert!(found.iter().any(|line| line.starts_with("line 1: steps[6].metrics.prompt_tokens: expected")));
    assert!(found.contains(&"delegate c3".into()) && found.contains(&"call 3000".into()));
}

#[test]
fn atif_s_copied_steps_are_no_calls_unless_they_precede_the_file_s_own_compaction() {
    let mut copied = step(5000);
    copied["is_copied_context"] = true.into();
    assert_eq!(outline(&trajectory(json!([copied, step(900)])).to_string()), ["call 900"]);
    let boundary = json!({"source": "system", "extra": {"context_management": {"boundary": "replace"}}});
    let found = outline(&trajectory(json!([copied, boundary, step(900)])).to_string());
    assert_eq!(found, ["call 5000", "compacted", "call 900"]);
}

#[test]
fn atif_s_sidechains_and_sub_agent_files_are_other_agents() {
    let mut aside = step(700);
    aside["extra"] = json!({"is_sidechain": true, "agent_id": "x"});
    let found = outline(&trajectory(json!([step(5000), aside, step(5100)])).to_string());
    assert_eq!(found, ["call 5000", "r/x call 700", "call 5100"]);
    let mut file = trajectory(json!([step(700)]));
    file["agent"]["extra"] = json!({"parent_session_id": "r-cont-1"});
    assert_eq!(outline(&file.to_string()), ["r/a call 700"]);
}

#[test]
fn times_with_no_zone_are_utc_and_say_so() {
    let naive = ATIF.replace("Z\"", "\"");
    assert_eq!(events(&naive), events(ATIF));
    assert_eq!(outline(&naive)[0], "times with no zone are taken as UTC");
}

fn sidechain(uuid: &str, parent: Option<&str>, input_tokens: Option<u64>) -> Value {
    let (kind, message) = match input_tokens {
        Some(count) => ("assistant", json!({"usage": {"input_tokens": count}})),
        None => ("user", json!({"content": "Look around."})),
    };
    json!({"type": kind, "sessionId": "s", "isSidechain": true, "uuid": uuid, "parentUuid": parent, "message": message})
}

#[test]
fn claude_code_s_unnamed_sidechains_are_told_apart_by_their_chains() {
    let text = lines(&[
        sidechain("a", None, None),
        sidechain("b", None, None),
        json!({"type": "attachment", "isSidechain": true, "uuid": "a1", "parentUuid": "a"}),
        sidechain("b1", Some("b"), Some(200)),
        sidechain("a2", Some("a1"), Some(100)),
        json!({"type": "system", "subtype": "compact_boundary", "isSidechain": true, "logicalParentUuid": "b1"}),
    ]);
    assert_eq!(
        outline(&text).join(", "),
        "s/sidechain-a task, s/sidechain-b task, s/sidechain-b call 200, s/sidechain-a call 100, \
         s/sidechain-b compacted"
    );
    let own_file = Reader::new(text.as_bytes(), "agent-7f").next().unwrap().unwrap();
    assert!(matches!(own_file, Item::Event { event, .. } if event.agent_id == "s/7f"));
}

#[test]
fn claude_code_s_rewritten_lines_count_once_and_its_cleared_results_go() {
    let again = CLAUDE_CODE.lines().skip(1).take(4).collect::<Vec<_>>().join("\n");
    let clearing = json!({"type": "system", "subtype": "microcompact_boundary", "microcompactMetadata": {"compactedToolIds": ["toolu_1"]}});
    let mut found = events(&format!("{CLAUDE_CODE}{again}\n{clearing}"));
    assert_eq!(
        found.pop().unwrap().body,
        Body::ChunksRemoved { chunk_ids: vec!["toolu_1".into()], tokens_after: None }
    );
    assert_eq!(found, events(CLAUDE_CODE));
}

fn codex(kind: &str, payload: Value) -> Value {
    json!({"type": kind, "payload": payload})
}

fn count(input_tokens: u64) -> Value {
    let usage = json!({"input_tokens": input_tokens});
    codex(
        "event_msg",
        json!({"type": "token_count", "info": {"last_token_usage": usage, "total_token_usage": usage}}),
    )
}

#[test]
fn a_codex_sub_agent_does_not_count_the_calls_copied_from_its_parent() {
    let uuid = |millis: u32| format!("019fc8be-{millis:04x}-7000-8000-000000000000");
    let turn = |millis| codex("turn_context", json!({"turn_id": uuid(millis)}));
    let meta = codex("session_meta", json!({"id": uuid(5), "parent_thread_id": "p"}));
    let by_turns =
        [meta, turn(1), count(90_000), codex("compacted", json!({})), turn(6), count(90_000), count(700)];
    let mut by_ordinals = [
        codex("session_meta", json!({"id": "c", "subagent_history_start_ordinal": 2})),
        count(90_000),
        count(700),
    ];
    by_ordinals.iter_mut().zip(0..).for_each(|(record, ordinal)| record["ordinal"] = ordinal.into());
    let left_out = "calls copied from the parent thread were left out";
    assert_eq!(outline(&lines(&by_turns)), [left_out, &format!("{} call 700", uuid(5))]);
    assert_eq!(outline(&lines(&by_ordinals)), [left_out, "call 700"]);
}

#[test]
fn a_codex_compaction_has_its_summary_and_an_overflow_counts_once() {
    let error = json!({"type": "error", "codex_error_info": "context_window_exceeded"});
    let end = codex("event_msg", json!({"type": "task_complete", "error": error}));
    let text = lines(&[
        codex("event_msg", error.clone()),
        end.clone(),
        codex("compacted", json!({"message": "So far: the total is fixed."})),
        codex("event_msg", json!({"type": "context_compacted"})),
        count(700),
        end,
    ]);
    assert_eq!(
        outline(&text).join(", "),
        "call 0context_overflow, compacted, summary, call 700, call 0context_overflow"
    );
}

#[test]
fn each_list_of_messages_in_a_file_is_a_conversation() {
    let list = json!([{"role": "user", "content": "x".repeat(400)}, {"role": "assistant", "content": ""}]);
    let text = lines(&[list.clone(), list]);
    assert_eq!(outline(&text)[2..], ["call 100", "task", "call 100"]);
    assert_eq!(events(&text)[3].session_id.as_deref(), Some("2"));
}

#[test]
fn every_form_of_tool_call_in_a_message_list_reads_alike() {
    let (arguments, result) = (json!({"order": "x".repeat(28)}), "Error: no such order");
    let function = json!({"name": "find", "arguments": arguments.to_string()});
    for (call, answer, name) in [
        (
            json!({"role": "assistant", "tool_calls": [{"id": "c1", "function": function}]}),
            json!({"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": result}]}),
            "c1",
        ),
        (
            json!({"role": "assistant", "function_call": function}),
            json!({"role": "function", "content": result}),
            "m2",
        ),
        (
            json!({"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "find", "input": arguments}]}),
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": result, "is_error": true}]}),
            "c1",
        ),
    ] {
        let task = json!({"role": "user", "content": [{"type": "text", "text": "x".repeat(400)}, {"type": "image_url"}]});
        let found =
            outline(&json!([task, call, answer, {"role": "assistant", "refusal": "No."}]).to_string());
        assert_eq!(found[2..], ["call 1600", &format!("find {name} failed"), "call 1615", "reply"]);
    }
}
