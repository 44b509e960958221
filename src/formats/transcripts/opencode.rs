//! What `opencode export` prints: one session, whose messages each have `info` and `parts`.

use serde_json::Value;

use super::held::Held;
use super::transcript::{Agent, Content, Format, Request, Transcript, flag, id, list, number};
use crate::domain::event::{Body, FinishReason, Kind, LlmCall};
use crate::domain::units::Tokens;
use crate::formats::codec::{self, BadRecord, Field};

const HARNESS: &str = "opencode";

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    let is_export = match record["messages"].as_array()?.first() {
        Some(message) => message["info"].is_object() && message["parts"].is_array(),
        None => record["info"].get("projectID").is_some(),
    };
    is_export.then(|| Box::new(OpenCode) as _)
}

struct OpenCode;

impl Format for OpenCode {
    fn record(&mut self, export: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let (info, messages) = (&export["info"], list(&export["messages"]));
        let own = id(&info["id"]).ok_or_else(|| BadRecord::at("info.id", "expected the session's id"))?;
        let parent = id(&info["parentID"]);
        out.agent = Agent { id: own.clone(), session: Some(own), name: Some(HARNESS.into()), parent };
        out.label("harness", Some(HARNESS));
        out.label("harness_version", info["version"].as_str());
        out.label_project(&info["directory"]);
        out.start_clock(messages.iter().map(|message| &message["info"]["time"]["created"]));

        let mut session = Session { messages, ..Session::default() };
        for index in 0..messages.len() {
            if let Err(BadRecord { field, problem }) = session.message(index, out) {
                out.bad(BadRecord::at(format!("messages[{index}].{}", field.unwrap_or_default()), problem));
            }
        }
        // Undone messages stay in the file until the next prompt.
        if let Some(first) = session.position(&info["revert"]["messageID"]) {
            out.roll_back(
                messages[first..].iter().filter(|message| message["info"]["role"] == "user").count(),
            );
        }
        Ok(())
    }
}

#[derive(Default)]
struct Session<'a> {
    messages: &'a [Value],
    /// By the index of each one's message, and the time at which OpenCode cleared it, if it did.
    held: Held<(usize, Option<i64>)>,
    /// The part that asked for the compaction in hand.
    compaction: Option<&'a Value>,
    size: Option<Tokens>,
}

impl<'a> Session<'a> {
    fn position(&self, message_id: &Value) -> Option<usize> {
        self.messages.iter().position(|message| !message_id.is_null() && message["info"]["id"] == *message_id)
    }

    fn message(&mut self, index: usize, out: &mut Transcript) -> Result<(), BadRecord> {
        let (info, parts) = (&self.messages[index]["info"], list(&self.messages[index]["parts"]));
        let name = id(&info["id"]).unwrap_or_else(|| format!("m{index}"));
        out.set_time(&info["time"]["created"]);
        let now = out.now.0;
        self.held.remove(|(_, cleared)| cleared.is_none_or(|at| at > now), out);
        match info["role"].as_str().unwrap_or_default() {
            "user" => {
                out.begin_turn();
                self.compaction = parts.iter().find(|part| part["type"] == "compaction").or(self.compaction);
                let added = content(parts.iter().filter(|part| flag(&part["synthetic"])));
                let typed = content(parts.iter().filter(|part| !flag(&part["synthetic"])));
                self.held.say((index, None), format!("{name}.added"), Kind::Message, &added, out);
                self.held.say((index, None), name, Kind::Task, &typed, out);
            }
            "assistant" => {
                // Older versions have several calls in one message.
                let mut steps = Vec::from_iter(parts.split_inclusive(is_finish));
                if steps.is_empty() {
                    steps.push(&[]);
                }
                let has_finishes = parts.iter().any(is_finish);
                for (number, step) in steps.into_iter().enumerate() {
                    let counts =
                        step.last().filter(|part| is_finish(part)).or((!has_finishes).then_some(info));
                    let name = if number == 0 { name.clone() } else { format!("{name}.{number}") };
                    self.step(index, name, step, counts, out)?;
                }
                if info["error"].is_object() && info["error"]["name"] != "MessageAbortedError" {
                    let failed = codec::failed_call(&info["error"].to_string());
                    out.emit(Body::LlmCall(LlmCall { model: id(&info["modelID"]), ..failed }));
                }
            }
            _ => return Err(BadRecord::at("info.role", "expected user or assistant")),
        }
        Ok(())
    }

    /// One call, its reply and its tools. `counts` is the object that has its tokens and cost.
    fn step(
        &mut self,
        index: usize,
        name: String,
        parts: &[Value],
        counts: Option<&Value>,
        out: &mut Transcript,
    ) -> Result<(), BadRecord> {
        let info = &self.messages[index]["info"];
        let is_summary = flag(&info["summary"]);
        if let Some(counts) = counts.filter(|counts| counts["tokens"].is_object()) {
            let mut call = call(info, counts, &name)?;
            // The summary is written from a shortened copy, whose size isn't the context's.
            if is_summary {
                call.usage.context_tokens = self.size;
            }
            if !call.is_empty() {
                self.size = Some(call.usage.context_tokens.unwrap_or(call.usage.input_tokens));
                out.emit(Body::LlmCall(call));
            }
        }
        let said = content(parts.iter());
        if is_summary && info["error"].is_null() && !said.text.is_empty() {
            let asked = self.compaction.take().unwrap_or(&Value::Null);
            let first_kept = self.position(&asked["tail_start_id"]).unwrap_or(index);
            self.held.compact(|(index, _)| *index >= first_kept, asked.get("auto").map(flag), out);
            self.held.say((index, None), name, Kind::Summary, &said, out);
        } else {
            self.held.say((index, None), name.clone(), Kind::Reply, &said, out);
            for (place, part) in parts.iter().enumerate().filter(|(_, part)| part["type"] == "tool") {
                let call_id = id(&part["callID"]).unwrap_or_else(|| format!("{name}-{place}"));
                self.tool(index, call_id, part, out);
            }
        }
        Ok(())
    }

    fn tool(&mut self, index: usize, call_id: String, part: &Value, out: &mut Transcript) {
        let state = &part["state"];
        let (mut result, failed) = match state["status"].as_str() {
            Some("completed") => (
                Content::of(&state["output"]),
                number(&state["metadata"]["exit"]).is_some_and(|code| code != 0),
            ),
            Some("error") => (Content::of(&state["error"]), true),
            _ => return,
        };
        result.add(&state["attachments"]);
        out.set_time(&state["time"]["end"]);
        let call =
            Request::answer(Some(Request::new(&part["tool"], &state["input"])), call_id, &result, failed);
        self.held.answer((index, number(&state["time"]["compacted"])), call, out);
    }
}

fn is_finish(part: &Value) -> bool {
    part["type"] == "step-finish"
}

/// The text and the attached images and PDFs that the model sees.
fn content<'a>(parts: impl Iterator<Item = &'a Value>) -> Content {
    let mut content = Content::default();
    let seen = parts
        .filter(|part| matches!(part["type"].as_str(), Some("text" | "file")) && !flag(&part["ignored"]));
    seen.for_each(|part| content.add(part));
    content
}

fn call(info: &Value, counts: &Value, name: &str) -> Result<LlmCall, BadRecord> {
    let reason = counts["reason"].as_str().or(counts["finish"].as_str());
    Ok(LlmCall {
        model: id(&info["modelID"]),
        call_id: Some(name.to_owned()),
        usage: codec::usage::read(&counts["tokens"])?,
        finish_reason: reason.and_then(FinishReason::from_provider),
        // It is 0 under a subscription, and where OpenCode doesn't know the price.
        cost_usd: Field { name: "cost", value: &counts["cost"] }.dollars()?.filter(|cost| *cost > 0.0),
        ..LlmCall::default()
    })
}
