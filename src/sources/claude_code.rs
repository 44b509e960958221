//! Claude Code's transcripts: one line for each part of a message, and many lines that aren't messages.

use std::collections::HashMap;

use serde_json::Value;

use super::transcript::{Agent, Content, Format, Request, Transcript, id, tokens};
use crate::codec::{self, BadRecord};
use crate::event::{Body, Compacted, Kind, LlmCall, Usage};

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
    requests: HashMap<String, Request>,
    /// The usage last sent for each message, which its lines repeat.
    counted: HashMap<String, Usage>,
}

impl Format for ClaudeCode {
    fn record(&mut self, record: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let kind = record["type"].as_str().unwrap_or_default();
        let compacts = kind == "system" && record["subtype"] == "compact_boundary";
        // Other lines aren't part of the context, and some carry times from much later.
        if !(compacts || kind == "user" || kind == "assistant") {
            return Ok(());
        }
        out.set_time(&record["timestamp"]);
        self.identify(record, out);
        let name = id(&record["uuid"]).unwrap_or_else(|| format!("m{}", out.record - 1));
        if compacts {
            let tokens_after = tokens(&record["compactMetadata"]["postTokens"]);
            out.emit(Body::Compacted(Compacted {
                tokens_after,
                kept_chunk_ids: Some(Vec::new()),
                recommendation_id: None,
            }));
        } else if kind == "user" {
            self.user(record, name, out);
        } else {
            self.assistant(record, name, out)?;
        }
        Ok(())
    }
}

impl ClaudeCode {
    fn identify(&mut self, record: &Value, out: &mut Transcript) {
        if let Some(session) = id(&record["sessionId"]) {
            self.session = Some(session);
        }
        let session = self.session.get_or_insert_with(|| out.agent.id.clone()).clone();
        let main = Agent {
            id: session.clone(),
            session: Some(session.clone()),
            name: Some("claude-code".into()),
            parent: None,
        };
        out.agent = if record["isSidechain"] == true {
            let own = id(&record["agentId"]).unwrap_or_else(|| "sidechain".into());
            Agent { id: format!("{session}/{own}"), parent: Some(session), ..main }
        } else {
            main
        };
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
                out.emit(Body::ToolCall(Request::answer(
                    request,
                    call_id,
                    &result,
                    part["is_error"] == true,
                )));
            } else {
                said.add(part);
            }
        }
        let kind = if record["isCompactSummary"] == true {
            Kind::Summary
        } else if record["isMeta"] == true || NOT_A_PROMPT.iter().any(|start| said.text.starts_with(start)) {
            Kind::Message
        } else {
            Kind::Task
        };
        out.say(name, kind, &said);
    }
}

fn parts(message: &Value) -> &[Value] {
    let content = &message["content"];
    content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice)
}
