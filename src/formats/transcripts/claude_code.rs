//! Claude Code's transcripts: one line for each part of a message, and many lines that aren't messages.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use serde_json::Value;

use super::transcript::{Agent, Content, Format, Request, Transcript, flag, id, list, parts, tokens};
use crate::domain::event::{Body, Compacted, FinishReason, Kind, LlmCall, Usage};
use crate::domain::units::{Timestamp, Tokens};
use crate::formats::codec::{self, BadRecord};
use crate::scoring::digest;

const HARNESS: &str = "claude-code";

/// How the parts of a user message start when Claude Code wrote them, not the user.
const NOT_A_PROMPT: &[&str] = &[
    "<command-",
    "<local-command",
    "<system-reminder",
    "<task-",
    "<teammate-",
    "<ide_",
    "<bash-",
    "[Request interrupted",
];

/// The attachments that the model sees, and what each is. Others are only for the person, or the program.
const ATTACHMENTS: &[(&str, Kind)] = &[
    ("file", Kind::Document),
    ("directory", Kind::Document),
    ("edited_text_file", Kind::Document),
    ("selected_lines_in_ide", Kind::Document),
    ("diagnostics", Kind::Document),
    ("plan_file_reference", Kind::Document),
    ("mcp_resource", Kind::Document),
    ("nested_memory", Kind::Message),
    ("invoked_skills", Kind::Message),
    ("skill_listing", Kind::Message),
    ("agent_listing_delta", Kind::Message),
    ("deferred_tools_delta", Kind::Message),
    ("mcp_instructions_delta", Kind::Message),
    ("hook_additional_context", Kind::Message),
    ("queued_command", Kind::Message),
    ("task_reminder", Kind::Message),
    ("todo_reminder", Kind::Message),
];
/// The fields in which an attachment keeps what it shows.
const ATTACHED: &[&str] =
    &["content", "snippet", "files", "skills", "addedLines", "addedBlocks", "planContent"];

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    let ours = ["sessionId", "uuid", "leafUuid", "messageId"].iter().any(|key| record.get(key).is_some());
    let typed = record["type"].is_string();
    (typed && (ours || record["message"]["role"].is_string())).then(|| Box::<ClaudeCode>::default() as _)
}

#[derive(Default)]
struct ClaudeCode {
    session: Option<String>,
    /// The sub-agent that the file is named after.
    namesake: Option<String>,
    /// Which sub-agent wrote each line, where the lines don't say, and which wrote last.
    sidechains: HashMap<String, String>,
    sidechain: Option<String>,
    /// Hashes of the messages so far. A session that is resumed or compacted may write them again.
    written: HashSet<u64>,
    requests: HashMap<String, Request>,
    /// The usage last sent for each message, which its lines repeat.
    counted: HashMap<String, Usage>,
    /// For each line, the number of the latest message that it descends from, itself included.
    ancestors: HashMap<String, usize>,
    /// Whether lines name their parents, so that a prompt with none starts the conversation again.
    is_linked: bool,
    response: Option<Response>,
}

/// The first lines of a model's message, which wait until it is known how the message ends.
#[derive(Default)]
struct Response {
    id: String,
    events: Vec<(Timestamp, Body)>,
    finish_reason: Option<FinishReason>,
    /// The estimated size of its thinking, if it has any. Newer versions leave the text out.
    thinking: Option<Tokens>,
    /// The estimated size of the rest.
    visible: Tokens,
}

impl Response {
    /// Claude Code has no count of thinking, so it is told from the text, or from the output that isn't shown.
    fn reasoning(&self, usage: Usage) -> Tokens {
        match self.thinking {
            Some(Tokens::ZERO) => usage.output_tokens - self.visible,
            written => written.unwrap_or_default(),
        }
    }
}

impl Format for ClaudeCode {
    fn record(&mut self, record: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let kind = record["type"].as_str().unwrap_or_default();
        let subtype = record["subtype"].as_str().filter(|_| kind == "system");
        if self.session.is_none() {
            self.namesake = out.agent.id.strip_prefix("agent-").and_then(|own| id(&own.into()));
        }
        let sub_agent = self.sub_agent(record, out.record);
        let parent = id(&record["parentUuid"]).and_then(|parent| self.ancestors.get(&parent).copied());
        self.is_linked |= parent.is_some();
        if let Some(line) = id(&record["uuid"]) {
            let is_message = matches!(kind, "user" | "assistant");
            self.ancestors.entry(line).or_insert(parent.filter(|_| !is_message).unwrap_or(out.record));
        }
        match subtype.unwrap_or(kind) {
            "user" | "assistant" | "compact_boundary" | "microcompact_boundary" => {}
            "attachment" if attachment(&record["attachment"]).is_some() => {}
            "stop_hook_summary" | "turn_duration" => {
                self.release(Some(FinishReason::Stop), out);
                return Ok(());
            }
            // Other lines aren't part of the context, and some carry times from much later.
            _ => return Ok(()),
        }
        let said = ["uuid", "sessionId", "timestamp", "message"].map(|key| &record[key]);
        if !record["uuid"].is_null() && !self.written.insert(self.written.hasher().hash_one(said)) {
            return Ok(());
        }
        let main = self.main_agent(record, out);
        let agent = sub_agent.map_or_else(|| main.clone(), |own| main.child(&own));
        let name = id(&record["uuid"]).unwrap_or_else(|| format!("m{}", out.record - 1));
        let message_id = id(&record["message"]["id"]).or_else(|| id(&record["requestId"]));
        if agent.id != out.agent.id {
            self.release(None, out);
        } else if self.response.as_ref().map(|response| &response.id) != message_id.as_ref() {
            self.release((kind == "user").then_some(FinishReason::Stop), out);
        }
        out.agent = agent;
        out.set_time(&record["timestamp"]);
        out.label("harness", Some(HARNESS));
        out.label("harness_version", record["version"].as_str());
        out.label("branch", record["gitBranch"].as_str());
        out.label_project(&record["cwd"]);
        match subtype.unwrap_or(kind) {
            "user" => {
                let starts_again = self.is_linked && record.get("parentUuid") == Some(&Value::Null);
                self.user(record, name, parent.or(starts_again.then_some(0)), out);
            }
            "assistant" => self.assistant(record, message_id.unwrap_or_else(|| name.clone()), name, out)?,
            "attachment" => {
                if let Some((kind, content)) = attachment(&record["attachment"]) {
                    out.say(name, kind, &content);
                }
            }
            "compact_boundary" => out.emit(Body::Compacted(Compacted {
                tokens_after: tokens(&record["compactMetadata"]["postTokens"]),
                kept_chunk_ids: Some(Vec::new()),
                forced: record["compactMetadata"]["trigger"].as_str().map(|trigger| trigger == "auto"),
                ..Compacted::default()
            })),
            _ => {
                let cleared = list(&record["microcompactMetadata"]["compactedToolIds"]);
                let chunk_ids = cleared.iter().filter_map(id).collect();
                out.emit(Body::ChunksRemoved { chunk_ids, tokens_after: None });
            }
        }
        Ok(())
    }

    /// Thinking is always followed by more, but text may be the last line for hours.
    fn pause(&mut self, out: &mut Transcript) {
        if self
            .response
            .as_ref()
            .is_some_and(|response| response.thinking.is_none() || response.visible > Tokens::ZERO)
        {
            self.release(None, out);
        }
    }

    fn finish(&mut self, out: &mut Transcript) {
        self.release(None, out);
    }
}

impl ClaudeCode {
    fn main_agent(&mut self, record: &Value, out: &Transcript) -> Agent {
        if let Some(session) = id(&record["sessionId"]) {
            self.session = Some(session);
        }
        let session = self.session.get_or_insert_with(|| out.agent.id.clone()).clone();
        Agent { id: session.clone(), session: Some(session), name: Some(HARNESS.into()), parent: None }
    }

    /// Which sub-agent a line is from, if any. Older versions don't say, but each line names the one before.
    fn sub_agent(&mut self, record: &Value, number: usize) -> Option<String> {
        if !flag(&record["isSidechain"]) {
            // As `--output-format stream-json` marks them.
            return id(&record["parent_tool_use_id"]);
        }
        let mut before = ["parentUuid", "logicalParentUuid"].iter().filter_map(|key| id(&record[key]));
        let is_a_prompt = record["type"] == "user"
            && !flag(&record["isCompactSummary"])
            && parts(&record["message"]).iter().all(|part| part["type"] != "tool_result");
        let line = id(&record["uuid"]);
        let own = id(&record["agentId"])
            .or_else(|| before.find_map(|line| self.sidechains.get(&line).cloned()))
            .or_else(|| self.namesake.clone())
            .or_else(|| self.sidechain.clone().filter(|_| !is_a_prompt))
            .unwrap_or_else(|| format!("sidechain-{}", line.clone().unwrap_or_else(|| number.to_string())));
        self.sidechains.extend(line.map(|line| (line, own.clone())));
        self.sidechain = Some(own.clone());
        Some(own)
    }

    fn assistant(
        &mut self,
        record: &Value,
        call_id: String,
        name: String,
        out: &mut Transcript,
    ) -> Result<(), BadRecord> {
        let message = &record["message"];
        if message["model"] == "<synthetic>" {
            let failed = codec::failed_call(&Content::of(&message["content"]).text);
            if failed.overflowed() {
                out.emit(Body::LlmCall(LlmCall { call_id: Some(name), ..failed }));
            }
            return Ok(());
        }
        let response =
            self.response.get_or_insert_with(|| Response { id: call_id.clone(), ..Response::default() });
        let (mut reply, mut calls_a_tool) = (Content::default(), false);
        for part in parts(message) {
            match (part["type"].as_str(), id(&part["id"])) {
                (Some("tool_use"), Some(call_id)) => {
                    self.requests.insert(call_id, Request::new(&part["name"], &part["input"]));
                    response.visible += Request::size(&part["input"]);
                    calls_a_tool = true;
                }
                (Some("thinking" | "redacted_thinking"), _) => {
                    *response.thinking.get_or_insert_default() +=
                        digest::estimate(part["thinking"].as_str().unwrap_or_default());
                }
                _ => reply.add(part),
            }
        }
        response.visible += reply.tokens();
        if !message["usage"].is_null() {
            let usage = codec::usage::read(&message["usage"])?;
            if self.counted.insert(call_id.clone(), usage) != Some(usage) {
                let (model, call_id) = (id(&message["model"]), Some(call_id));
                let call = LlmCall { model, call_id, usage, ..LlmCall::default() };
                response.events.push((out.now, Body::LlmCall(call)));
            }
        }
        response.events.extend(out.chunk(name, Kind::Reply, &reply).map(|chunk| (out.now, chunk)));
        let stated = message["stop_reason"].as_str().and_then(FinishReason::from_provider);
        response.finish_reason = stated.or(calls_a_tool.then_some(FinishReason::ToolCalls));
        let is_answered = !reply.text.is_empty() && stated.is_some_and(|why| why != FinishReason::ToolCalls);
        if calls_a_tool || is_answered {
            self.release(None, out);
        }
        Ok(())
    }

    /// Emits the response in hand. `implied` is why it ended, if it doesn't say.
    fn release(&mut self, implied: Option<FinishReason>, out: &mut Transcript) {
        let Some(mut response) = self.response.take() else { return };
        for (at, mut body) in std::mem::take(&mut response.events) {
            if let Body::LlmCall(call) = &mut body {
                call.finish_reason = response.finish_reason.or(implied);
                if call.usage.reasoning_tokens == Tokens::ZERO {
                    call.usage.reasoning_tokens = response.reasoning(call.usage);
                }
            }
            out.emit_at(at, body);
        }
    }

    /// `parent` is the number of the message that this one follows.
    fn user(&mut self, record: &Value, name: String, parent: Option<usize>, out: &mut Transcript) {
        let is_summary = flag(&record["isCompactSummary"]);
        let by_a_person = !is_summary
            && !flag(&record["isMeta"])
            && record["origin"]["kind"].as_str().is_none_or(|origin| origin == "human");
        let (mut typed, mut added, mut has_results) = (Content::default(), Content::default(), false);
        for part in parts(&record["message"]) {
            if part["type"] == "tool_result" {
                let call_id = id(&part["tool_use_id"]).unwrap_or_else(|| format!("m{}", out.record - 1));
                let (request, result) = (self.requests.remove(&call_id), Content::of(&part["content"]));
                out.emit(Body::ToolCall(Request::answer(request, call_id, &result, flag(&part["is_error"]))));
                has_results = true;
            } else if by_a_person && !is_from_the_harness(part) {
                typed.add(part);
            } else {
                added.add(part);
            }
        }
        // The results of parallel calls branch too, but abandon nothing.
        if !has_results && !is_summary {
            parent.into_iter().for_each(|parent| out.rewind_to(parent));
            out.begin_turn();
        }
        let added_name = if typed.tokens() > Tokens::ZERO { format!("{name}.added") } else { name.clone() };
        out.say(added_name, if is_summary { Kind::Summary } else { Kind::Message }, &added);
        out.say(name, Kind::Task, &typed);
    }
}

fn is_from_the_harness(part: &Value) -> bool {
    let text = part.as_str().or(part["text"].as_str()).unwrap_or_default().trim_start();
    NOT_A_PROMPT.iter().any(|start| text.starts_with(start))
}

/// What the model sees of an attachment, if anything.
fn attachment(attachment: &Value) -> Option<(Kind, Content)> {
    let (_, kind) = ATTACHMENTS.iter().find(|(name, _)| attachment["type"] == *name)?;
    let prompt = &attachment["prompt"];
    let mut content = Content::of(prompt);
    ATTACHED.iter().for_each(|key| add_strings(&attachment[key], &mut content));
    // What a person types while the agent works.
    let is_typed = attachment["commandMode"] == "prompt" && !is_from_the_harness(prompt);
    (content.tokens() > Tokens::ZERO).then_some((if is_typed { Kind::Task } else { *kind }, content))
}

fn add_strings(value: &Value, content: &mut Content) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| add_strings(item, content)),
        Value::Object(fields) if !matches!(value["type"].as_str(), Some("image" | "pdf")) => {
            fields.values().for_each(|field| add_strings(field, content));
        }
        other => content.add(other),
    }
}
