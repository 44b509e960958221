//! Codex's rollouts. A call's counts are written after the output of the tools that it called.

use std::collections::HashMap;

use serde_json::Value;

use super::transcript::{Agent, Content, Format, Request, Transcript, id, number, number_after, tokens};
use crate::domain::event::{Body, Compacted, FinishReason, Kind, LlmCall};
use crate::domain::units::{TextHash, Timestamp, Tokens};
use crate::formats::codec::{self, BadRecord};

const HARNESS: &str = "codex";
/// How user messages start when they hold Codex's standing instructions...
const INSTRUCTIONS: &[&str] = &["<environment_context", "<user_instructions", "# AGENTS.md"];
/// ...or anything else that Codex wrote, and not the user.
const NOTICES: &[&str] = &["<turn_aborted", "<subagent_", "<user_shell_command", "<user_action", "<skill>"];

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    (record["type"].is_string() && record["payload"].is_object()).then(|| Box::<Codex>::default() as _)
}

#[derive(Default)]
struct Codex {
    model: Option<String>,
    window: Option<Tokens>,
    requests: HashMap<String, Request>,
    /// The time of the first item of a call whose counts are still to come.
    call_began: Option<Timestamp>,
    /// What has followed that call, and must wait for it.
    held: Vec<(Timestamp, Body)>,
    /// Why that call ended, as far as its items tell.
    finish_reason: Option<FinishReason>,
    /// Whether a prompt is being worked on. A compaction that a person asks for has a turn to itself.
    is_at_work: bool,
    /// The running total last seen. A count that repeats it is the same call.
    total: Value,
    calls: usize,
    /// One compaction is written as two records.
    just_compacted: bool,
    /// So is one overflow.
    just_overflowed: bool,
    fork: Option<Fork>,
}

/// A fork or a sub-agent may start with a copy of its parent's records, stamped with new times.
struct Fork {
    made_at: Option<u64>,
    first_ordinal: Option<i64>,
    /// Whether the turn in hand began before the fork was made, if its id tells.
    turn_is_older: Option<bool>,
}

impl Fork {
    fn inherits(&mut self, record: &Value) -> bool {
        let starts_a_turn = record["type"] == "turn_context" || record["payload"]["type"] == "task_started";
        if starts_a_turn && self.turn_is_older != Some(false) {
            let times = minted_at(&record["payload"]["turn_id"]).zip(self.made_at);
            self.turn_is_older = times.map(|(turn, fork)| turn < fork);
        }
        let ordinals = number(&record["ordinal"]).zip(self.first_ordinal);
        match (ordinals, self.turn_is_older) {
            (_, Some(false)) => false,
            (Some((ordinal, first)), _) => ordinal < first,
            (None, older) => older.is_some(),
        }
    }
}

/// The milliseconds in a version 7 UUID.
fn minted_at(uuid: &Value) -> Option<u64> {
    let digits = uuid.as_str()?.replace('-', "");
    u64::from_str_radix(digits.get(..12).filter(|_| digits.get(12..13) == Some("7"))?, 16).ok()
}

impl Format for Codex {
    fn leaves_out_calls(&self) -> bool {
        true
    }

    fn record(&mut self, record: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let payload = &record["payload"];
        if self.fork.as_mut().is_some_and(|fork| fork.inherits(record)) {
            self.model = id(&payload["model"]).or(self.model.take());
            if payload["info"]["total_token_usage"].is_object() {
                self.total = payload["info"]["total_token_usage"].clone();
                out.note("calls copied from the parent thread were left out");
            }
            return Ok(());
        }
        out.set_time(&record["timestamp"]);
        out.agent.name = Some(HARNESS.into());
        out.label("harness", Some(HARNESS));
        match (record["type"].as_str().unwrap_or_default(), payload["type"].as_str().unwrap_or_default()) {
            // A forked rollout repeats its ancestors' records after its own.
            ("session_meta", _) if out.agent.session.is_none() => self.fork = begin(payload, out),
            ("turn_context", _) => self.take_model(&payload["model"], out),
            ("response_item", kind) => self.item(kind, payload, out),
            ("event_msg", "task_started") => {
                (self.just_overflowed, self.is_at_work) = (false, false);
                self.window = tokens(&payload["model_context_window"]).or(self.window)
            }
            ("event_msg", "token_count") => self.count(&payload["info"], out)?,
            ("event_msg", "error") => self.error(payload, out),
            ("event_msg", "thread_rolled_back") => {
                self.finish(out);
                let turns = number(&payload["num_turns"]).and_then(|turns| turns.try_into().ok());
                out.roll_back(turns.unwrap_or(0));
            }
            ("event_msg", "task_complete") => {
                self.is_at_work = false;
                self.finish(out);
                if !self.just_overflowed {
                    self.error(&payload["error"], out);
                }
            }
            ("compacted", _) | ("event_msg", "context_compacted") => {
                self.finish(out);
                if !std::mem::replace(&mut self.just_compacted, true) {
                    let forced = self.is_at_work.then_some(true);
                    out.emit(Body::Compacted(Compacted { forced, ..Compacted::default() }));
                }
                out.say(format!("m{}", out.record - 1), Kind::Summary, &Content::of(&payload["message"]));
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Transcript) {
        (self.call_began, self.finish_reason) = (None, None);
        self.held.drain(..).for_each(|(at, body)| out.emit_at(at, body));
    }
}

fn begin(meta: &Value, out: &mut Transcript) -> Option<Fork> {
    let own = id(&meta["id"]).unwrap_or_else(|| out.agent.id.clone());
    let spawned_by = &meta["source"]["subagent"]["thread_spawn"]["parent_thread_id"];
    let parent = id(&meta["parent_thread_id"]).or_else(|| id(spawned_by));
    out.agent = Agent { id: own.clone(), session: Some(own), parent, name: out.agent.name.take() };
    out.label("harness_version", meta["cli_version"].as_str());
    out.label("branch", meta["git"]["branch"].as_str());
    out.label_project(&meta["cwd"]);
    out.say("instructions".into(), Kind::System, &Content::of(&meta["base_instructions"]));
    let first_ordinal = number(&meta["subagent_history_start_ordinal"]);
    let fork = Fork { made_at: minted_at(&meta["id"]), first_ordinal, turn_is_older: None };
    (out.agent.parent.is_some() || first_ordinal.is_some() || meta["forked_from_id"].is_string())
        .then_some(fork)
}

impl Codex {
    /// A turn names its model before its first call, which may be too large for a new one.
    fn take_model(&mut self, model: &Value, out: &mut Transcript) {
        let Some(model) = id(model) else { return };
        if self.model.replace(model.clone()).is_some_and(|old| old != model) {
            self.finish(out);
            out.emit(Body::ModelChanged { model, context_window: self.window });
        }
    }

    fn item(&mut self, kind: &str, item: &Value, out: &mut Transcript) {
        let name = format!("m{}", out.record - 1);
        let call_id = id(&item["call_id"]).unwrap_or_else(|| name.clone());
        let from_the_model = kind == "reasoning" || kind.ends_with("_call") || item["role"] == "assistant";
        if from_the_model {
            self.call_began.get_or_insert(out.now);
        }
        // The server runs a web search within the call.
        if kind.ends_with("_call") && kind != "web_search_call" {
            self.finish_reason = Some(FinishReason::ToolCalls);
        } else if item["role"] == "assistant" && item["phase"] != "commentary" {
            self.finish_reason.get_or_insert(FinishReason::Stop);
        }
        let body = match kind {
            "message" | "agent_message" => {
                let content = Content::of(&item["content"]);
                let starts_with =
                    |starts: &[&str]| starts.iter().any(|start| content.text.starts_with(start));
                let kind = match item["role"].as_str() {
                    Some("assistant") => Kind::Reply,
                    Some("user") if starts_with(NOTICES) => Kind::Message,
                    Some("user") if !starts_with(INSTRUCTIONS) => Kind::Task,
                    Some(_) => Kind::System,
                    None => Kind::Message,
                };
                if kind == Kind::Task {
                    // A turn that was interrupted never gets its counts.
                    self.finish(out);
                    self.is_at_work = true;
                    out.begin_turn();
                }
                out.chunk(name, kind, &content)
            }
            "function_call" | "custom_tool_call" | "local_shell_call" => {
                let arguments = ["arguments", "input", "action"].iter().find_map(|key| item.get(key));
                let tool = item.get("name").unwrap_or(&item["type"]);
                let mut request = Request::new(tool, arguments.unwrap_or(&Value::Null));
                if let Some(server) = id(&item["namespace"]).filter(|space| space.starts_with("mcp__")) {
                    let tool = request.tool.trim_start_matches('_');
                    request.tool = format!("{}__{tool}", server.trim_end_matches('_'));
                }
                self.requests.insert(call_id, request);
                None
            }
            "function_call_output" | "custom_tool_call_output" => Some(self.result(call_id, &item["output"])),
            _ => None,
        };
        self.held.extend(body.map(|body| (out.now, body)));
        if self.call_began.is_none() {
            self.finish(out);
        }
    }

    fn result(&mut self, call_id: String, output: &Value) -> Body {
        let mut result = Content::of(output);
        let size = result.tokens();
        let (exit_code, printed) = unwrap_output(&result.text);
        let failed =
            exit_code.is_some_and(|code| code != 0) || printed.starts_with("apply_patch verification failed");
        result.text = printed;
        let mut call = Request::answer(self.requests.remove(&call_id), call_id, &result, failed);
        call.result_tokens = size;
        call.result_hash = call.result_hash.map(|hash| TextHash(hash.0 ^ u64::from(failed)));
        Body::ToolCall(call)
    }

    fn count(&mut self, info: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let (total, last) = (&info["total_token_usage"], &info["last_token_usage"]);
        self.window = tokens(&info["model_context_window"]).or(self.window);
        let total = if total.is_null() { last } else { total };
        if last.is_null() || *total == self.total {
            return Ok(());
        }
        self.total = total.clone();
        let call =
            LlmCall { usage: codec::usage::read(last)?, finish_reason: self.finish_reason, ..self.call() };
        self.just_compacted &= call.is_empty();
        self.just_overflowed &= call.is_empty();
        out.emit_at(self.call_began.unwrap_or(out.now), Body::LlmCall(call));
        self.finish(out);
        Ok(())
    }

    fn error(&mut self, payload: &Value, out: &mut Transcript) {
        let failed = codec::failed_call(&format!("{} {}", payload["codex_error_info"], payload["message"]));
        if failed.overflowed() {
            self.just_overflowed = true;
            self.finish(out);
            out.emit(Body::LlmCall(LlmCall {
                error: failed.error,
                limit_tokens: failed.limit_tokens,
                ..self.call()
            }));
        }
    }

    fn call(&mut self) -> LlmCall {
        self.calls += 1;
        let call_id = Some(format!("call-{}", self.calls));
        LlmCall { model: self.model.clone(), call_id, context_window: self.window, ..LlmCall::default() }
    }
}

/// A command's exit code and what it printed, without the timings that differ on every run.
pub fn unwrap_output(text: &str) -> (Option<i64>, String) {
    if text.starts_with(r#"{"output""#)
        && let Ok(wrapped) = serde_json::from_str::<Value>(text)
    {
        return (number(&wrapped["metadata"]["exit_code"]), Content::of(&wrapped["output"]).text);
    }
    match text.split_once("\nOutput:\n").filter(|(header, _)| header.contains("Wall time")) {
        Some((header, printed)) => {
            let exit_code =
                number_after(header, "exited with code").or_else(|| number_after(header, "Exit code:"));
            (exit_code, printed.to_owned())
        }
        None => (None, text.to_owned()),
    }
}
