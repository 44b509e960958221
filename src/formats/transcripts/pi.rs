//! pi's sessions: a header, then entries that form a tree through their parents' ids.

use std::collections::HashMap;

use serde_json::Value;

use super::held::Held;
use super::transcript::{Agent, Content, Format, Request, Transcript, flag, id, number, parts};
use crate::domain::event::{Body, FinishReason, Kind, LlmCall};
use crate::domain::units::Timestamp;
use crate::formats::codec::{self, BadRecord, Field};
use crate::scoring::digest;

const HARNESS: &str = "pi";

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    is_header(record).then(|| Box::<Pi>::default() as _)
}

fn is_header(record: &Value) -> bool {
    record["type"] == "session" && record.get("id").is_some() && record.get("cwd").is_some()
}

#[derive(Default)]
struct Pi {
    /// The number of the header's record.
    header: usize,
    /// A fork starts with a copy of its parent's entries, which are older than this.
    forked_at: Option<Timestamp>,
    /// The number of each entry's record. The oldest files have no ids, and no branches.
    records: HashMap<String, usize>,
    latest: Option<String>,
    /// By the number of the record that added each.
    held: Held<usize>,
    requests: HashMap<String, Request>,
    awaits_reply: bool,
}

impl Format for Pi {
    fn record(&mut self, entry: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        if is_header(entry) {
            return self.begin(entry, out);
        }
        out.set_time(&entry["timestamp"]);
        out.copied = self.forked_at.zip(time(entry)).is_some_and(|(fork, at)| at < fork);
        self.follow_branch(entry, out);
        let name = id(&entry["id"]).unwrap_or_else(|| format!("m{}", out.record));
        match entry["type"].as_str().unwrap_or_default() {
            "message" => self.message(&entry["message"], name, out)?,
            "custom_message" => self.say(name, Kind::Message, &entry["content"], out),
            "branch_summary" => self.say(name, Kind::Summary, &entry["summary"], out),
            "compaction" => {
                let by_place =
                    number(&entry["firstKeptEntryIndex"]).map(|at| self.header + at.max(0) as usize);
                let by_id = id(&entry["firstKeptEntryId"]).and_then(|kept| self.records.get(&kept).copied());
                let first_kept = by_id.or(by_place).unwrap_or(usize::MAX);
                self.held.compact(|record| *record >= first_kept, None, out);
                self.say(name, Kind::Summary, &entry["summary"], out);
            }
            _ if entry["message"].is_object() => {
                return Err(BadRecord::at("message", "only a `message` entry has one"));
            }
            // Settings, labels and extensions' state, which no model sees.
            _ => {}
        }
        Ok(())
    }
}

impl Pi {
    fn begin(&mut self, header: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let session = id(&header["id"]).ok_or_else(|| BadRecord::at("id", "expected the session's id"))?;
        let is_fork = ["parentSession", "branchedFrom"].iter().any(|key| header[key].is_string());
        *self = Self { header: out.record, forked_at: time(header).filter(|_| is_fork), ..Self::default() };
        out.agent =
            Agent { id: session.clone(), session: Some(session), name: Some(HARNESS.into()), parent: None };
        out.label("harness", Some(HARNESS));
        out.label_project(&header["cwd"]);
        Ok(())
    }

    /// An entry whose parent isn't the entry before it abandons what came after that parent.
    fn follow_branch(&mut self, entry: &Value, out: &mut Transcript) {
        let Some(own) = id(&entry["id"]) else { return };
        let parent = id(&entry["parentId"]);
        // A parent that is missing was on a damaged line, and shows no branch.
        let record = parent.as_ref().map_or(Some(self.header), |parent| self.records.get(parent).copied());
        if let Some(record) = record.filter(|_| parent != self.latest) {
            out.rewind_to(record);
            self.held.forget(|added| *added <= record);
            self.awaits_reply = false;
        }
        self.records.insert(own.clone(), out.record);
        self.latest = Some(own);
    }

    fn message(&mut self, message: &Value, name: String, out: &mut Transcript) -> Result<(), BadRecord> {
        match message["role"].as_str().unwrap_or_default() {
            "user" => {
                out.begin_turn();
                self.awaits_reply = true;
                self.say(name, Kind::Task, &message["content"], out);
            }
            "assistant" => {
                // A branch may leave from any reply, so each can be taken back by itself.
                if !std::mem::take(&mut self.awaits_reply) {
                    out.begin_turn();
                }
                if !out.copied {
                    out.emit(Body::LlmCall(call(message, &name)?));
                }
                for part in parts(message).iter().filter(|part| part["type"] == "toolCall") {
                    let request = Request::new(&part["name"], &part["arguments"]);
                    self.requests.extend(id(&part["id"]).map(|call_id| (call_id, request)));
                }
                self.say(name, Kind::Reply, &message["content"], out);
            }
            "toolResult" => {
                let call_id = id(&message["toolCallId"]).unwrap_or(name);
                let request = self.requests.remove(&call_id);
                let request = request.unwrap_or_else(|| Request::new(&message["toolName"], &Value::Null));
                let (result, failed) = (Content::of(&message["content"]), flag(&message["isError"]));
                self.held.answer(out.record, Request::answer(Some(request), call_id, &result, failed), out);
            }
            "bashExecution" if !flag(&message["excludeFromContext"]) => {
                self.say(name, Kind::Message, &message["output"], out)
            }
            "custom" | "hookMessage" => self.say(name, Kind::Message, &message["content"], out),
            _ if message["usage"].is_object() => {
                return Err(BadRecord::at("message.usage", "only an `assistant` has any"));
            }
            _ => {}
        }
        Ok(())
    }

    fn say(&mut self, name: String, kind: Kind, content: &Value, out: &mut Transcript) {
        self.held.say(out.record, name, kind, &Content::of(content), out);
    }
}

fn call(message: &Value, name: &str) -> Result<LlmCall, BadRecord> {
    let (model, call_id) = (id(&message["model"]), Some(name.to_owned()));
    let reason = message["stopReason"].as_str().unwrap_or_default();
    if reason == "error" {
        let words = message["errorMessage"].as_str().unwrap_or_default();
        return Ok(LlmCall { model, call_id, ..codec::failed_call(words) });
    }
    let mut usage = codec::usage::read(&message["usage"])?;
    let thinking = parts(message).iter().filter_map(|part| part["thinking"].as_str()).map(digest::estimate);
    usage.reasoning_tokens = usage.reasoning_tokens.max(usage.output_tokens.min(thinking.sum()));
    // pi gives a cost of 0 for a model whose price it doesn't know.
    let cost = Field { name: "usage.cost.total", value: &message["usage"]["cost"]["total"] }.dollars()?;
    let (cost_usd, finish_reason) = (cost.filter(|cost| *cost > 0.0), FinishReason::from_provider(reason));
    Ok(LlmCall { model, call_id, usage, cost_usd, finish_reason, ..LlmCall::default() })
}

/// A time that can't be read is reported where the clock is set.
fn time(entry: &Value) -> Option<Timestamp> {
    Field { name: "", value: &entry["timestamp"] }.time().ok()?
}
