//! The prompt and the reply on a call's span, in any instrumentation's layout.
//!
//! They are most of a trace's bytes, so they are hashed as they are decoded and then dropped.

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::envelope::{self, HIDDEN};
use super::span::{EARLIER_PROMPTS, Prompt, TOOL_RESULTS, ToolRequest, is_random};
use super::values::{Attributes, SpanEvent};
use crate::domain::units::hash;

/// Attributes that hold a list of messages, and those that begin the keys of a flattened list.
const INPUTS: &[&str] = &[
    "gen_ai.input.messages",
    "ai.prompt.messages",
    "llm.input_messages",
    "gen_ai.prompt",
    "gcp.vertex.agent.llm_request",
];
const OUTPUTS: &[&str] = &[
    "gen_ai.output.messages",
    "ai.response.toolCalls",
    "llm.output_messages",
    "gen_ai.completion",
    "gcp.vertex.agent.llm_response",
];
const SYSTEM: &str = "gen_ai.system_instructions";

/// Fields that say nothing of a message, or that change while it stays in the conversation.
const NOT_CONTENT: &[&str] = &["role", "type", "finish_reason", "cache_control", "providerOptions"];
const CALL_ID: &[&str] = &["tool_call_id", "toolCallId", "toolUseId", "tool_use_id", "call_id", "id"];
const TOOL: &[&str] = &["name", "toolName"];
const ARGUMENTS: &[&str] = &["arguments", "input", "args"];
const RESULT: &[&str] = &["response", "result", "output", "content"];
/// No layout has more parts in a key. Values are nested by them, and walked by recursion.
const DEEPEST_KEY: usize = 10;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Messages {
    pub prompt: Prompt,
    /// The tool calls in the reply.
    pub requests: Vec<Request>,
    pub has_reply: bool,
    /// Each tool call that the end of the prompt answers, with its result.
    pub results: Vec<(Request, Value)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub id: String,
    pub tool: String,
    pub arguments: Value,
}

impl Request {
    pub fn hashed(&self) -> ToolRequest {
        ToolRequest {
            id: self.id.clone(),
            tool: hash(&self.tool),
            arguments: hash_arguments(&self.arguments),
        }
    }
}

fn hash_arguments(arguments: &Value) -> Option<u64> {
    let call = crate::scoring::digest::tool_call(String::new(), Some(arguments), None, None);
    call.arguments_hash.map(|hashed| hashed.0)
}

/// Takes the messages out of `attributes`, or else reads them from `events`.
pub fn take(attributes: &mut Attributes, events: &[SpanEvent]) -> Messages {
    let mut list = |keys: &[&str]| {
        let lists = Vec::from_iter(keys.iter().filter_map(|key| take_list(attributes, key)));
        let in_events =
            || events.iter().find_map(|event| event.attributes.get(keys[0])).map(envelope::parsed);
        lists.into_iter().next().or_else(in_events)
    };
    let (input, output, system) = (list(INPUTS), list(OUTPUTS), list(&[SYSTEM]));
    let choice = || events.iter().find(|event| event.name == "gen_ai.choice")?.attributes.get("message");
    let output = output.or_else(|| choice().map(envelope::parsed));

    let input = input.unwrap_or_else(|| events.iter().filter_map(message_in).collect());
    // Google's ADK has the whole request.
    let system = system.as_ref().or(input.pointer("/config/system_instruction"));
    let input = input.get("contents").unwrap_or(&input).as_array().map_or(&[][..], Vec::as_slice);
    Messages {
        prompt: prompt(system, input),
        requests: requests(output.as_slice()),
        has_reply: output.is_some(),
        results: results(input),
    }
}

fn take_list(attributes: &mut Attributes, key: &str) -> Option<Value> {
    let whole = attributes.remove(key).map(|value| envelope::parsed(&value));
    let mut numbered = std::collections::BTreeMap::<usize, Value>::new();
    attributes.retain(|name, value| {
        let path = name.strip_prefix(key).and_then(|rest| rest.strip_prefix('.')?.split_once('.'));
        let Some((Ok(number), path)) = path.map(|(number, path)| (number.parse(), path)) else { return true };
        let path = path.strip_prefix("message.").unwrap_or(path).splitn(DEEPEST_KEY, '.');
        let place = path.fold(numbered.entry(number).or_default(), |object, field| {
            if !object.is_object() {
                *object = Map::new().into();
            }
            &mut object[field]
        });
        *place = value.take();
        false
    });
    let flattened = (!numbered.is_empty()).then(|| numbered.into_values().collect());
    flattened.or(whole).filter(|list| *list != json!({}))
}

/// From an event such as `gen_ai.user.message`.
fn message_in(event: &SpanEvent) -> Option<Value> {
    let role = event.name.strip_prefix("gen_ai.")?.strip_suffix(".message")?;
    let fields = event.attributes.iter().map(|(key, value)| (key.clone(), envelope::parsed(value)));
    Some(fields.chain([("role".to_owned(), role.into())]).collect())
}

fn is_reply(message: &Value) -> bool {
    matches!(message["role"].as_str(), Some("assistant" | "model" | "ai" | "tool-call"))
}

fn prompt(system: Option<&Value>, messages: &[Value]) -> Prompt {
    let mut prompt = Prompt { system: system.and_then(|system| chain(None, system)), ..Prompt::default() };
    let (mut in_reply, mut has_content) = (false, None);
    for message in messages {
        if matches!(message["role"].as_str(), Some("system" | "developer")) {
            prompt.system = chain(prompt.system, message);
            continue;
        }
        if is_reply(message) && !in_reply {
            prompt.earlier.extend(prompt.whole);
        }
        in_reply = is_reply(message);
        prompt.whole = chain(prompt.whole, message);
        has_content.get_or_insert(prompt.whole.is_some());
    }
    // With content hidden, all conversations of one shape would look the same.
    if has_content != Some(true) {
        (prompt.whole, prompt.earlier) = (None, Vec::new());
    }
    prompt.earlier.reverse();
    for message in messages.iter().rev().take(2 * EARLIER_PROMPTS) {
        let ids = with_call_ids(message).into_iter().filter(|(id, _)| is_random(id));
        prompt.tool_ids.extend(ids.map(|(id, _)| hash(id)));
    }
    prompt.tool_ids.dedup();
    prompt
}

/// Adds the text in `value` to a running hash.
fn chain(so_far: Option<u64>, value: &Value) -> Option<u64> {
    match value {
        Value::String(text) if !text.is_empty() && text != HIDDEN => {
            Some(xxh3_64_with_seed(text.as_bytes(), so_far.unwrap_or_default()))
        }
        Value::Array(items) => items.iter().fold(so_far, chain),
        Value::Object(fields) => {
            let content = fields.iter().filter(|(key, _)| !NOT_CONTENT.contains(&key.as_str()));
            content.map(|(_, field)| field).fold(so_far, chain)
        }
        _ => so_far,
    }
}

fn first<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    let places = [object, &object["function"]];
    places.into_iter().flat_map(|place| keys.iter().filter_map(move |key| place.get(key))).next()
}

/// The tool calls and the tool results in a message, each with its id.
fn with_call_ids(value: &Value) -> Vec<(&str, &Value)> {
    // Some layouts give a message an `id` of its own, or a part that is no tool call.
    let is_tool_part = || {
        let kind = value["type"].as_str();
        value.get("role").is_none()
            && kind.is_none_or(|kind| kind.contains("tool") || kind.contains("function"))
    };
    let id = CALL_ID.iter().filter(|key| **key != "id" || is_tool_part()).find_map(|key| value[key].as_str());
    match (id, value) {
        (Some(id), _) => vec![(id, value)],
        (None, Value::Array(items)) => items.iter().flat_map(with_call_ids).collect(),
        (None, Value::Object(fields)) => fields.values().flat_map(with_call_ids).collect(),
        _ => Vec::new(),
    }
}

fn requests(replies: &[Value]) -> Vec<Request> {
    let request = |(id, call): (&str, &Value)| {
        let tool = first(call, TOOL)?.as_str()?.to_owned();
        let arguments = first(call, ARGUMENTS).filter(|arguments| *arguments != HIDDEN);
        Some(Request { id: id.to_owned(), tool, arguments: arguments.cloned().unwrap_or_default() })
    };
    replies.iter().flat_map(with_call_ids).filter_map(request).collect()
}

fn results(messages: &[Value]) -> Vec<(Request, Value)> {
    let after_reply = messages.iter().rposition(is_reply).map_or(0, |last| last + 1);
    let (before, after) = messages.split_at(after_reply);
    let reply_start = before.iter().rposition(|message| !is_reply(message)).map_or(0, |last| last + 1);
    let answers = Vec::from_iter(after.iter().flat_map(with_call_ids));
    let answered = |request: Request| {
        let (_, answer) = answers.iter().find(|(id, _)| *id == request.id)?;
        let result = first(answer, RESULT).filter(|result| *result != HIDDEN);
        Some((request, result.cloned().unwrap_or_default()))
    };
    requests(&before[reply_start..]).into_iter().take(TOOL_RESULTS).filter_map(answered).collect()
}
