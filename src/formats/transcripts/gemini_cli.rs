//! Gemini CLI's chats: one object with `messages`, or a header and then lines that add to it or change it.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::{Value, json};

use super::held::Held;
use super::transcript::{Agent, Content, Format, Request, Transcript, flag, id, list, parts};
use crate::domain::event::{Body, FinishReason, Kind, LlmCall};
use crate::domain::units::hash;
use crate::formats::codec::{self, BadRecord};

const HARNESS: &str = "gemini-cli";
/// How the summary starts that takes the place of older messages.
const SUMMARY: &str = "<state_snapshot>";
/// How user messages start when Gemini CLI wrote them, not the user.
const NOT_A_PROMPT: &[&str] = &["<session_context>", "<hook_context>", "System:", "This is the Gemini CLI."];
/// How a result starts once its text has been moved out of the context.
const MASKED: &str = "<tool_output_masked>";
/// What comes before the project's folder in the message that opens a chat.
const BEFORE_FOLDER: &[&str] = &["**Workspace Directories:**", "currently working in the directory:"];

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    is_header(record).then(|| Box::<GeminiCli>::default() as _)
}

fn is_header(record: &Value) -> bool {
    record.get("sessionId").is_some() && record.get("projectHash").is_some()
}

#[derive(Default)]
struct GeminiCli {
    /// By a hash of each one's text or call id, since messages get new ids when the history is rewritten.
    held: Held<u64>,
    /// Messages are written again as they grow. These are the ids of those already said, counted and answered.
    said: HashSet<String>,
    counted: HashSet<String>,
    answered: HashSet<String>,
    /// Messages since the last call. They may turn out to be copies, made for a rewrite of the history.
    waiting: Vec<Value>,
    /// The ids of the prompts, to which a rewind goes back.
    prompts: Vec<String>,
}

impl Format for GeminiCli {
    fn record(&mut self, record: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        if is_header(record) {
            self.begin(record, out)?;
            list(&record["messages"]).iter().for_each(|message| self.message(message, out));
        } else if let Some(target) = id(&record["$rewindTo"]) {
            self.finish(out);
            if let Some(first) = self.prompts.iter().position(|prompt| *prompt == target) {
                out.roll_back(self.prompts.drain(first..).count());
            }
        } else if let Some(history) = record["$set"]["messages"].as_array() {
            out.set_time(&record["$set"]["lastUpdated"]);
            self.rewrite(history, out);
        } else if record["tokens"].is_object() || record["toolCalls"].is_array() {
            self.finish(out);
            self.message(record, out);
        } else if record.get("id").is_some() {
            self.waiting.push(record.clone());
        } else if record.get("$set").is_none() {
            return Err(BadRecord::at("id", "expected a message, `$set` or `$rewindTo`"));
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Transcript) {
        std::mem::take(&mut self.waiting).iter().for_each(|message| self.message(message, out));
    }
}

impl GeminiCli {
    fn begin(&mut self, header: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        self.finish(out);
        let own = id(&header["sessionId"]).ok_or_else(|| BadRecord::at("sessionId", "expected an id"))?;
        // Only the name of its folder says whose sub-agent it is.
        let parent = out.folder.clone().filter(|folder| header["kind"] == "subagent" && folder != "chats");
        *self = Self::default();
        out.agent = Agent { id: own.clone(), session: Some(own), name: Some(HARNESS.into()), parent };
        out.label("harness", Some(HARNESS));
        if header["kind"] == "subagent" {
            out.label_project(&header["directories"][0]);
        }
        out.start_clock([&header["startTime"]].into_iter());
        Ok(())
    }

    /// The history is now just these messages: it was compressed, masked, or cut back after a failure.
    fn rewrite(&mut self, history: &[Value], out: &mut Transcript) {
        // Errors are shown to the person, and are never in the history.
        self.waiting.retain(|message| message["type"] == "error");
        self.finish(out);
        let had = HashSet::<u64>::from_iter(self.held.keys().copied());
        let texts = Vec::from_iter(history.iter().map(|message| spoken(message).text));
        let results =
            history.iter().flat_map(responses).filter(|response| !result(response).text.starts_with(MASKED));
        let results = results.filter_map(|response| id(&response["functionResponse"]["id"]));
        let kept =
            HashSet::<u64>::from_iter(texts.iter().map(|text| hash(text)).chain(results.map(|id| hash(&id))));
        let has_new_summary = texts.iter().any(|text| text.contains(SUMMARY) && !had.contains(&hash(text)));
        if has_new_summary && !self.counted.is_empty() {
            self.held.compact(|key| kept.contains(key), None, out);
        } else {
            self.held.remove(|key| kept.contains(key), out);
        }
        for (message, text) in history.iter().zip(&texts) {
            let (name, mut message) = (id(&message["id"]).unwrap_or_default(), Cow::Borrowed(message));
            if had.contains(&hash(text)) {
                self.said.insert(name);
            } else if self.said.remove(&name) {
                // Its text has changed, so it comes again, now.
                message.to_mut()["timestamp"].take();
            }
            self.message(&message, out);
        }
    }

    fn message(&mut self, message: &Value, out: &mut Transcript) {
        let Some(name) = id(&message["id"]) else {
            return out.bad(BadRecord::at("id", "a message has none"));
        };
        let (content, is_new) = (spoken(message), self.said.insert(name.clone()));
        if is_new {
            out.set_time(&message["timestamp"]);
        }
        let key = hash(&content.text);
        match message["type"].as_str().unwrap_or_default() {
            "user" if is_new => {
                let kind = kind_of(&content.text);
                if kind == Kind::Message {
                    out.label_project(&folder_in(&content.text).into());
                } else if kind == Kind::Task && responses(message).next().is_none() {
                    out.begin_turn();
                    self.prompts.push(name.clone());
                }
                for part in responses(message) {
                    let response = &part["functionResponse"];
                    let request = Request::new(&response["name"], &Value::Null);
                    self.answer(
                        &response["id"],
                        request,
                        &result(part),
                        response["response"].get("error").is_some(),
                        out,
                    );
                }
                self.held.say(key, name, kind, &content, out);
            }
            "gemini" => {
                if message["tokens"].is_object() && self.counted.insert(name.clone()) {
                    match call(message, &name, &content) {
                        Ok(call) => out.emit(Body::LlmCall(call)),
                        Err(why) => out.bad(why),
                    }
                }
                if is_new {
                    self.held.say(key, name, Kind::Reply, &content, out);
                }
                list(&message["toolCalls"]).iter().for_each(|call| self.tool(call, out));
            }
            "error" if is_new => {
                let failed = codec::failed_call(&content.text);
                if failed.overflowed() {
                    out.emit(Body::LlmCall(LlmCall { call_id: Some(name), ..failed }));
                }
            }
            _ if message["tokens"].is_object() => {
                out.bad(BadRecord::at("tokens", "only a `gemini` message has any"))
            }
            _ => {}
        }
    }

    fn tool(&mut self, call: &Value, out: &mut Transcript) {
        let Some(status @ ("success" | "error" | "cancelled")) = call["status"].as_str() else { return };
        if id(&call["id"]).is_some_and(|call_id| !self.answered.contains(&call_id)) {
            out.set_time(&call["timestamp"]);
            // A rewrite gives each of several parallel calls the results of them all.
            let is_another_s =
                |part: &&Value| part["functionResponse"].get("id").is_some_and(|of| *of != call["id"]);
            let all = call["result"].as_array().map_or(std::slice::from_ref(&call["result"]), Vec::as_slice);
            let mut content = Content::default();
            all.iter().filter(|part| !is_another_s(part)).for_each(|part| add_result(part, &mut content));
            self.answer(
                &call["id"],
                Request::new(&call["name"], &call["args"]),
                &content,
                status == "error",
                out,
            );
        }
    }

    fn answer(
        &mut self,
        call_id: &Value,
        request: Request,
        result: &Content,
        failed: bool,
        out: &mut Transcript,
    ) {
        if let Some(call_id) = id(call_id).filter(|call_id| self.answered.insert(call_id.clone())) {
            self.held.answer(hash(&call_id), Request::answer(Some(request), call_id, result, failed), out);
        }
    }
}

/// A message's text and attachments, without its thoughts, calls and results.
fn spoken(message: &Value) -> Content {
    let mut content = Content::default();
    parts(message).iter().filter(|part| !flag(&part["thought"])).for_each(|part| content.add(part));
    content.text = content.text.trim().to_owned();
    content
}

fn responses(message: &Value) -> impl Iterator<Item = &Value> {
    parts(message).iter().filter(|part| part.get("functionResponse").is_some())
}

fn result(part: &Value) -> Content {
    let mut content = Content::default();
    add_result(part, &mut content);
    content
}

fn add_result(part: &Value, content: &mut Content) {
    let Some(wrapper) = part.get("functionResponse") else { return content.add(part) };
    let response = &wrapper["response"];
    match ["output", "error"].iter().find_map(|key| response.get(key)).filter(|text| text.is_string()) {
        Some(text) => content.add(text),
        None => content.add(&response.to_string().into()),
    }
    content.add(&wrapper["parts"]);
}

fn kind_of(user_text: &str) -> Kind {
    let is_command = user_text.starts_with('/') && user_text[1..].chars().all(char::is_alphabetic);
    if user_text.contains(SUMMARY) {
        Kind::Summary
    } else if is_command || NOT_A_PROMPT.iter().any(|start| user_text.starts_with(start)) {
        Kind::Message
    } else {
        Kind::Task
    }
}

fn folder_in(text: &str) -> Option<&str> {
    let (_, rest) = BEFORE_FOLDER.iter().find_map(|label| text.split_once(label))?;
    rest.trim_start_matches([' ', '\r', '\n', '-']).lines().next().map(str::trim_end)
}

fn call(message: &Value, name: &str, reply: &Content) -> Result<LlmCall, BadRecord> {
    let tokens = &message["tokens"];
    let usage = codec::usage::read(&json!({
        "promptTokenCount": tokens["input"],
        "cachedContentTokenCount": tokens["cached"],
        "candidatesTokenCount": tokens["output"],
        "thoughtsTokenCount": tokens["thoughts"],
        "toolUsePromptTokenCount": tokens["tool"],
    }))?;
    // Tool calls are added to a message later, so one that has only text may or may not end the turn.
    let carries_on = reply.text.is_empty() || !list(&message["toolCalls"]).is_empty();
    let (model, finish_reason) = (id(&message["model"]), carries_on.then_some(FinishReason::ToolCalls));
    Ok(LlmCall { model, call_id: Some(name.to_owned()), usage, finish_reason, ..LlmCall::default() })
}
