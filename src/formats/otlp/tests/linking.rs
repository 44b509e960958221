//! Whose each span is, however spans are cut into requests.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::scripted::{Dialect, Naming, RESULT, Script, Shape};
use super::*;

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Config::with("").unwrap().otlp);

/// Has only its stored state from one request to the next, and takes spans as Kafka would bring them.
#[derive(Default)]
struct Restarted {
    stored: BTreeMap<Vec<u8>, Vec<u8>>,
    events: Vec<Value>,
}

impl Restarted {
    fn with(&mut self, work: impl FnOnce(&mut Linker, &mut Vec<Value>)) {
        let mut linker = Linker::restore(self.stored.clone()).unwrap();
        work(&mut linker, &mut self.events);
        linker.store_changes(|key, value| match value {
            Some(value) => drop(self.stored.insert(key.into(), value.into())),
            None => drop(self.stored.remove(key)),
        });
    }

    fn take(&mut self, spans: &[Value]) {
        let mapped = map(&Encoding::Json.decode(traces(spans).to_string().as_bytes()).unwrap(), &SETTINGS);
        assert_eq!(mapped.rejected, []);
        let records = span::encode(&Vec::from_iter(mapped.spans.into_iter().map(|(_, span)| span)));
        let spans = records.iter().flat_map(|(_, record)| span::decode(record).unwrap().unwrap());
        self.with(|linker, events| {
            events.extend(spans.flat_map(|span| linker.link(span, Timestamp(5))).map(|event| json!(event)));
        });
    }
}

pub fn live(spans: &[Value], per_request: usize) -> Vec<Value> {
    let mut daemon = Restarted::default();
    spans.chunks(per_request).for_each(|request| daemon.take(request));
    daemon.events
}

/// As against an event that only passes on a name.
fn is_a_step(event: &Value) -> bool {
    event["type"] != "chunks_removed"
}

/// The sizes of each agent's calls with a `t` for each tool, and after `<` the first size of its parent.
fn contexts(events: &[Value]) -> Vec<String> {
    let mut agents = BTreeMap::<String, Vec<&Value>>::new();
    let events = events.iter().filter(|event| is_a_step(event));
    events.for_each(|event| agents.entry(event["agent_id"].to_string()).or_default().push(event));
    let word = |event: &&Value| event.get("input_tokens").map_or("t".into(), Value::to_string);
    let mut lines = Vec::from_iter(agents.values().map(|own| {
        let parent =
            own[0].get("parent_agent_id").map(|id| format!("< {}", word(&agents[&id.to_string()][0])));
        Vec::from_iter(own.iter().map(word).chain(parent)).join(" ")
    }));
    lines.sort();
    lines
}

/// The same whole, and a span at a time.
#[track_caller]
fn assert_contexts(spans: &[Value], expected: &[&str]) {
    for per_request in [spans.len(), 1] {
        assert_eq!(contexts(&live(spans, per_request)), expected, "{per_request} in a request");
    }
}

fn two_conversations(shape: Shape) -> Vec<Value> {
    let mut spans = [1, 2].map(|conversation| Script::new(shape, conversation).spans).concat();
    spans.sort_by_key(|span| span["endTimeUnixNano"].to_string());
    spans
}

pub const PLAIN: Shape =
    Shape { dialect: Dialect::GenAi, naming: Naming::None, steps: true, content: true, reused_ids: false };
const WHOLE: [&str; 4] = [
    "1001 t 2001 t 3001 t 4001 5001 t 6001",
    "1002 t 2002 t 3002 t 4002 5002 t 6002",
    "101 t 201 t 301 < 1001",
    "102 t 202 t 302 < 1002",
];

#[test]
fn every_dialect_gives_the_same_agents_however_it_is_cut_shuffled_or_resent() {
    let ids = |events: &[Value]| {
        let fields = ["agent_id", "session_id", "parent_agent_id", "call_id", "event_id"];
        Vec::from_iter(
            events.iter().filter(|it| is_a_step(it)).map(|event| fields.map(|field| event[field].clone())),
        )
    };
    for dialect in [Dialect::GenAi, Dialect::OpenInference, Dialect::Strands, Dialect::Vercel] {
        for (steps, reused_ids) in [(true, false), (false, true), (true, true)] {
            let shape = Shape { dialect, steps, reused_ids, ..PLAIN };
            let spans = two_conversations(shape);
            let replayed = events(&traces(&spans));
            assert_eq!(contexts(&replayed), WHOLE, "{shape:?}");
            for per_request in [1, 5, 17] {
                let (mut daemon, mut random) = (Restarted::default(), fastrand::Rng::with_seed(1));
                for mut request in spans.chunks(per_request).map(Vec::from) {
                    random.shuffle(&mut request);
                    daemon.take(&request);
                }
                spans.chunks(per_request + 20).for_each(|again| daemon.take(again));
                assert_eq!(ids(&daemon.events), ids(&replayed), "{shape:?}, {per_request} in a request");
            }
        }
    }
}

#[test]
fn results_have_the_model_s_ids_and_the_size_of_their_text() {
    for dialect in [Dialect::GenAi, Dialect::OpenInference, Dialect::Strands, Dialect::Vercel] {
        let script = Script::new(Shape { dialect, ..PLAIN }, 1);
        let results = live(&script.spans, 1).into_iter().filter(|event| event["type"] == "tool_call");
        let results = results.map(|result| json!([result["call_id"], result["result_tokens"]]));
        let expected = script.tool_ids.iter().map(|id| json!([id, RESULT.len() / 4]));
        assert_eq!(Vec::from_iter(results), Vec::from_iter(expected), "{dialect:?}");
    }
}

#[test]
fn a_conversation_s_id_goes_to_its_main_agent_with_content_or_without() {
    for (steps, content) in [(true, true), (true, false), (false, true), (false, false)] {
        let spans = two_conversations(Shape { naming: Naming::Every, steps, content, ..PLAIN });
        assert_contexts(&spans, &WHOLE);
        let events = live(&spans, 1);
        assert_eq!([&events[0]["agent_id"], &events[0]["session_id"]], ["chat-1"; 2]);
    }
}

#[test]
fn with_no_content_and_no_ids_each_run_is_whole() {
    for steps in [true, false] {
        let spans = Script::new(Shape { steps, content: false, ..PLAIN }, 1).spans;
        assert_contexts(&spans, &["1001 t 2001 t 3001 t 4001", "101 t 201 t 301 < 1001", "5001 t 6001"]);
    }
}

#[test]
fn a_name_on_the_root_is_the_session_if_it_is_in_time_and_else_a_label() {
    let spans = two_conversations(Shape { naming: Naming::Root, ..PLAIN });
    for per_request in [1, 4, 9, 30, spans.len()] {
        assert_eq!(contexts(&live(&spans, per_request)), WHOLE, "{per_request} in a request");
    }
    assert_eq!(live(&spans, spans.len())[0]["session_id"], "chat-1");
    let late = live(&spans, 1).pop().unwrap();
    assert_eq!(late["labels"]["conversation_id"], "chat-2");
}

#[test]
fn every_agent_ends_with_the_same_conversation_and_name_however_late_its_ancestors_come() {
    for (steps, content) in [(true, true), (false, true), (true, false), (false, false)] {
        let mut spans = Script::new(Shape { naming: Naming::Root, steps, content, ..PLAIN }, 1).spans;
        // With only the first run, no call follows the root.
        spans.truncate(1 + spans.iter().position(|span| span.to_string().contains("chat-1")).unwrap());
        for per_request in [1, 3, 7, spans.len()] {
            let events = live(&spans, per_request);
            let latest =
                BTreeMap::from_iter(events.iter().map(|event| (event["agent_id"].to_string(), event)));
            let names =
                latest.values().map(|event| json!([event["agent_name"], event["labels"]["conversation_id"]]));
            let mut names = Vec::from_iter(names);
            names.sort_by_key(Value::to_string);
            assert_eq!(json!(names), json!([["coder", "chat-1"], ["researcher", "chat-1"]]), "{per_request}");
        }
    }
}

#[test]
fn requests_in_any_order_lose_and_repeat_nothing() {
    let mut spans = two_conversations(PLAIN);
    let ids = |events: Vec<Value>| {
        let mut ids =
            Vec::from_iter(events.into_iter().filter(is_a_step).map(|event| event["call_id"].to_string()));
        ids.sort();
        ids
    };
    let expected = ids(live(&spans, spans.len()));
    for seed in 0..5 {
        fastrand::Rng::with_seed(seed).shuffle(&mut spans);
        assert_eq!(ids(live(&spans, 3)), expected, "seed {seed}");
    }
}

#[test]
fn state_holds_no_text_and_expires() {
    let mut daemon = Restarted::default();
    daemon.take(&two_conversations(PLAIN));
    let stored = Vec::from_iter(daemon.stored.values().flatten().copied());
    for text in ["forty", "You are", "turn 1", "done with", "look it up"] {
        assert!(!String::from_utf8_lossy(&stored).contains(text), "{text}");
    }
    daemon.with(|linker, _| linker.expire(Timestamp(4), usize::MAX));
    assert_eq!(daemon.stored.len(), 8);
    daemon.with(|linker, _| linker.expire(Timestamp(5), usize::MAX));
    assert_eq!(daemon.stored.len(), 0);
}

/// A call whose messages take turns, from the user's.
fn prompted(tokens: u64, system: &str, texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages =
        Value::from_iter(roles.zip(texts).map(|(role, text)| json!({"role": role, "content": text})));
    chat(tokens, json!({"gen_ai.input.messages": messages.to_string(), "gen_ai.system_instructions": system}))
}

fn in_trace(number: u8, span: Value) -> Value {
    with(span, json!({"traceId": format!("{number:032x}")}))
}

#[test]
fn a_chat_with_a_trace_for_each_call_is_one_session_through_a_failure() {
    let mut failed = prompted(0, "", &["hi", "hello", "more"]);
    failed["error.type"] = "429".into();
    let calls = [
        prompted(10, "", &["hi"]),
        failed,
        prompted(20, "", &["hi", "hello", "more"]),
        prompted(11, "", &["hi"]),
        prompted(30, "", &["hi", "hello", "more", "yes", "again"]),
    ];
    let spans = (1..).zip(calls).map(|(n, call)| in_trace(n, span(1, 0, [n.into(), n.into()], call)));
    assert_contexts(&Vec::from_iter(spans), &["10 0 20 30", "11"]);
}

#[test]
fn hidden_content_ties_nothing() {
    let hidden = |n: u8| prompted(n.into(), "", &["__REDACTED__"; 3][..n.into()]);
    assert_contexts(&[1, 3].map(|n| in_trace(n, span(1, 0, [n.into(), n.into()], hidden(n)))), &["1", "3"]);
}

#[test]
fn a_history_that_is_summarized_stays_its_agent_s() {
    let spans = [
        span(2, 1, [0, 10], prompted(9000, "coder", &["fix it"])),
        span(3, 1, [11, 12], tool(json!({}))),
        span(1, 9, [0, 13], json!({})),
        span(5, 4, [14, 20], prompted(8000, "summarizer", &["sum up"])),
        span(6, 4, [21, 30], prompted(500, "coder", &["so far"])),
    ];
    assert_contexts(&spans, &["8000", "9000 t 500"]);
}

#[test]
fn conversations_under_one_parent_are_apart_where_their_prompts_say_so() {
    let spans = [
        span(2, 1, [0, 100], prompted(100, "", &["a"])),
        span(3, 1, [1, 101], prompted(110, "", &["b"])),
        span(4, 1, [102, 200], prompted(200, "", &["a", "1", "a"])),
        span(5, 1, [103, 201], prompted(210, "", &["b", "1", "b"])),
        span(6, 1, [202, 300], prompted(120, "", &["c"])),
    ];
    assert_contexts(&spans, &["100 200", "110 210", "120"]);
}

#[test]
fn each_run_of_a_named_sub_agent_has_its_own_window() {
    let of = |name: &str, call| with(call, json!({"gen_ai.conversation.id": "c", "gen_ai.agent.name": name}));
    let spans = [
        span(2, 1, [0, 10], of("lead", prompted(1000, "", &["go"]))),
        span(4, 3, [13, 20], of("reader", prompted(9000, "", &["a"]))),
        span(3, 1, [11, 21], tool(json!({}))),
        span(6, 5, [23, 30], of("reader", prompted(100, "", &["b"]))),
        span(7, 5, [31, 40], of("reader", prompted(200, "", &["b", "1", "b"]))),
        span(5, 1, [22, 41], tool(json!({}))),
    ];
    assert_contexts(&spans, &["100 200 < 1000", "1000 t t", "9000 < 1000"]);
    assert_eq!(live(&spans, 1)[1]["agent_id"], "c/reader");
}

#[test]
fn a_call_recorded_twice_counts_once_across_requests() {
    let framework = |span| with(span, json!({"scope": "framework"}));
    let spans = [
        span(3, 2, [1, 9], chat(100, json!({}))),
        framework(span(2, 1, [0, 10], chat(100, json!({})))),
        span(4, 1, [11, 19], chat(200, json!({}))),
        in_trace(7, framework(span(5, 0, [12, 20], chat(200, json!({}))))),
        span(7, 6, [22, 23], tool(json!({}))),
        framework(span(6, 1, [21, 24], tool(json!({})))),
    ];
    assert_contexts(&spans, &["100 200 t"]);
}

#[test]
fn tools_with_no_spans_are_read_from_the_next_prompt() {
    let script = Script::new(Shape { steps: false, ..PLAIN }, 1);
    let calls =
        Vec::from_iter(script.spans.into_iter().filter(|span| !span.to_string().contains("execute_tool")));
    assert_contexts(&calls, &[WHOLE[0], WHOLE[2]]);
    let result = &live(&calls, 1)[1];
    assert_eq!(json!([result["call_id"], result["result_tokens"]]), json!([script.tool_ids[0], 10]));
}

#[test]
fn tools_that_end_before_their_streamed_calls_are_still_those_calls() {
    for steps in [true, false] {
        let mut spans = Script::new(Shape { steps, ..PLAIN }, 1).spans;
        for at in 1..spans.len() {
            let is_tool = spans[at].to_string().contains("execute_tool");
            if is_tool && spans[at - 1]["parentSpanId"] == spans[at]["parentSpanId"] {
                spans[at - 1]["endTimeUnixNano"] = spans[at]["endTimeUnixNano"].clone();
                spans.swap(at - 1, at);
            }
        }
        assert_contexts(&spans, &[WHOLE[0], WHOLE[2]]);
    }
}

#[test]
fn a_sub_agent_inside_a_call_s_span_names_its_parent() {
    let asking = |call| with(call, json!({"gen_ai.output.messages": r#"[{"id": "a", "name": "search"}]"#}));
    let search = || tool(json!({"gen_ai.tool.call.id": "a"}));
    let spans = [
        span(3, 2, [8, 9], search()),
        span(2, 1, [0, 10], asking(prompted(1000, "", &["go"]))),
        span(7, 6, [22, 30], prompted(100, "", &["look"])),
        span(6, 5, [21, 31], json!({"gen_ai.operation.name": "invoke_agent"})),
        span(5, 4, [20, 32], search()),
        span(4, 1, [11, 33], asking(prompted(2000, "", &["go", "asking", "found"]))),
    ];
    assert_contexts(&spans, &["100 < 1000", "1000 t 2000 t"]);
}

#[test]
fn a_tool_whose_call_never_comes_is_counted_when_its_parent_ends() {
    let spans =
        [span(3, 2, [1, 2], tool(json!({"gen_ai.tool.call.id": "a"}))), span(2, 1, [0, 3], json!({}))];
    assert_contexts(&spans, &["t"]);
}

#[test]
fn a_result_that_its_span_lacks_is_sized_from_the_next_prompt() {
    let mut spans = Script::new(PLAIN, 1).spans;
    for span in &mut spans {
        span["attributes"].as_array_mut().unwrap().retain(|pair| pair["key"] != "gen_ai.tool.call.result");
    }
    let events = live(&spans, 2);
    assert_eq!(events[1]["call_id"], events[2]["call_id"]);
    assert_eq!([&events[1]["result_tokens"], &events[2]["result_tokens"]], [0, 10]);
}

#[test]
fn a_handoff_keeps_its_conversation_even_with_no_content() {
    let run = |name: &str| json!({"openinference.span.kind": "AGENT", "agent.name": name});
    let spans = [
        span(3, 2, [1, 10], chat(700, json!({}))),
        span(4, 2, [11, 12], json!({"openinference.span.kind": "TOOL", "tool.name": "handoff to critic"})),
        span(2, 8, [1, 13], json!({})),
        span(8, 1, [0, 14], run("coder")),
        span(6, 5, [15, 20], chat(690, json!({}))),
        span(5, 1, [14, 21], run("critic")),
    ];
    assert_contexts(&spans, &["700 t 690"]);
}

#[test]
fn a_history_cut_back_to_its_task_is_not_taken_for_another_that_has_just_begun_it() {
    let spans = [
        span(2, 1, [0, 10], prompted(9000, "", &["fix it", "looking", "more"])),
        in_trace(2, span(2, 1, [5, 15], prompted(10, "", &["fix it"]))),
        span(3, 1, [20, 30], prompted(500, "", &["fix it", "so far", "go on"])),
    ];
    assert_contexts(&spans, &["10", "9000 500"]);
}

#[test]
fn spans_that_differ_in_partition_by_are_linked_apart() {
    let of = |worker: &str, texts| with(prompted(1, "", texts), json!({"worker": worker}));
    let request = traces(&[
        in_trace(1, span(1, 0, [1, 1], of("a", &["hi"]))),
        in_trace(2, span(1, 0, [2, 2], of("b", &["hi", "hello", "more"]))),
    ]);
    for (settings, tied) in [("", true), ("partition_by = ['worker']", false)] {
        let events = mapped(&request, settings).events;
        assert_eq!(events[0].1.agent_id == events[1].1.agent_id, tied);
    }
}
