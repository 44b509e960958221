//! Claude Code's transcripts: one line for each part of a message, and many lines that aren't messages.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use serde_json::Value;

use super::transcript::{Agent, Content, Format, Request, Transcript, flag, id, list, parts, tokens};
use crate::domain::event::{Body, Compacted, Kind, LlmCall, Usage};
use crate::formats::codec::{self, BadRecord};

/// How user messages start when Claude Code wrote them, not the user.
const NOT_A_PROMPT: &[&str] = &[
    "<command-",
    "<local-command",
    "<system-reminder",
    "<task-notification",
    "<bash-",
    "[Request interrupted",
];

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
}

impl Format for ClaudeCode {
    fn record(&mut self, record: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let kind = record["type"].as_str().unwrap_or_default();
        let subtype = record["subtype"].as_str().filter(|_| kind == "system");
        if self.session.is_none() {
            self.namesake = out.agent.id.strip_prefix("agent-").and_then(|own| id(&own.into()));
        }
        let sub_agent = self.sub_agent(record, out.record);
        // Other lines aren't part of the context, and some carry times from much later.
        if !matches!(
            subtype.unwrap_or(kind),
            "user" | "assistant" | "compact_boundary" | "microcompact_boundary"
        ) {
            return Ok(());
        }
        let said = ["uuid", "sessionId", "timestamp", "message"].map(|key| &record[key]);
        if !record["uuid"].is_null() && !self.written.insert(self.written.hasher().hash_one(said)) {
            return Ok(());
        }
        out.set_time(&record["timestamp"]);
        let main = self.main_agent(record, out);
        out.agent = sub_agent.map_or_else(|| main.clone(), |own| main.child(&own));
        let name = id(&record["uuid"]).unwrap_or_else(|| format!("m{}", out.record - 1));
        match subtype.unwrap_or(kind) {
            "user" => self.user(record, name, out),
            "assistant" => self.assistant(record, name, out)?,
            "compact_boundary" => out.emit(Body::Compacted(Compacted {
                tokens_after: tokens(&record["compactMetadata"]["postTokens"]),
                kept_chunk_ids: Some(Vec::new()),
                recommendation_id: None,
            })),
            _ => {
                let cleared = list(&record["microcompactMetadata"]["compactedToolIds"]);
                out.emit(Body::ChunksRemoved { chunk_ids: cleared.iter().filter_map(id).collect() });
            }
        }
        Ok(())
    }
}

impl ClaudeCode {
    fn main_agent(&mut self, record: &Value, out: &Transcript) -> Agent {
        if let Some(session) = id(&record["sessionId"]) {
            self.session = Some(session);
        }
        let session = self.session.get_or_insert_with(|| out.agent.id.clone()).clone();
        Agent { id: session.clone(), session: Some(session), name: Some("claude-code".into()), parent: None }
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

    fn assistant(&mut self, record: &Value, name: String, out: &mut Transcript) -> Result<(), BadRecord> {
        let message = &record["message"];
        let mut reply = Content::default();
        for part in parts(message) {
            match id(&part["id"]).filter(|_| part["type"] == "tool_use") {
                Some(call_id) => {
                    _ = self.requests.insert(call_id, Request::new(&part["name"], &part["input"]))
                }
                None => reply.add(part),
            }
        }
        if message["model"] == "<synthetic>" {
            let error = Some(codec::call_error(&reply.text)).filter(|error| error == LlmCall::OVERFLOW);
            if error.is_some() {
                out.emit(Body::LlmCall(LlmCall { call_id: Some(name), error, ..LlmCall::default() }));
            }
            return Ok(());
        }
        if !message["usage"].is_null() {
            let usage = codec::usage::read(&message["usage"])?;
            let call_id =
                id(&message["id"]).or_else(|| id(&record["requestId"])).unwrap_or_else(|| name.clone());
            if self.counted.insert(call_id.clone(), usage) != Some(usage) {
                let (model, call_id) = (id(&message["model"]), Some(call_id));
                out.emit(Body::LlmCall(LlmCall { model, call_id, usage, ..LlmCall::default() }));
            }
        }
        out.say(name, Kind::Reply, &reply);
        Ok(())
    }

    fn user(&mut self, record: &Value, name: String, out: &mut Transcript) {
        let mut said = Content::default();
        for part in parts(&record["message"]) {
            if part["type"] == "tool_result" {
                let call_id = id(&part["tool_use_id"]).unwrap_or_else(|| format!("m{}", out.record - 1));
                let (request, result) = (self.requests.remove(&call_id), Content::of(&part["content"]));
                out.emit(Body::ToolCall(Request::answer(request, call_id, &result, flag(&part["is_error"]))));
            } else {
                said.add(part);
            }
        }
        let kind = if flag(&record["isCompactSummary"]) {
            Kind::Summary
        } else if flag(&record["isMeta"]) || NOT_A_PROMPT.iter().any(|start| said.text.starts_with(start)) {
            Kind::Message
        } else {
            Kind::Task
        };
        out.say(name, kind, &said);
    }
}
