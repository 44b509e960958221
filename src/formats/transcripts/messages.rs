//! Lists of chat messages: mini-swe-agent's trajectories, and plain OpenAI-style conversations.

use std::collections::HashMap;

use serde_json::Value;

use super::transcript::{Content, Format, Request, Transcript, flag, id, list, number, number_after, parts};
use crate::domain::event::{Body, Kind, LlmCall, Outcome, Usage};
use crate::domain::units::Tokens;
use crate::formats::codec::{self, BadRecord};

const COMMAND_FENCES: &[&str] = &["```bash", "```mswea_bash_command"];

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    (record["messages"].is_array() || record["role"].is_string()).then(|| Box::<Messages>::default() as _)
}

#[derive(Default)]
struct Messages {
    model: Option<String>,
    /// mini-swe-agent writes commands as fenced text, and gets their results as user messages.
    results_come_as_user: bool,
    command: Option<Request>,
    requests: HashMap<String, Request>,
    /// A call with no id, as in the older form of the API.
    function_call: Option<Request>,
    index: usize,
    has_replied: bool,
    /// The size of all messages so far, for a list that has no usage.
    estimate: Tokens,
    has_usage: bool,
    conversations: usize,
    file: Option<String>,
}

impl Format for Messages {
    fn record(&mut self, record: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        match record["messages"].as_array() {
            Some(messages) => self.conversation(record, messages, out),
            None if record["role"].is_string() => {
                if out.begins_list {
                    self.conversation(&Value::Null, &[], out);
                }
                return self.message(record, false, out);
            }
            None => return Err(BadRecord::at("role", "expected a message, or an object with `messages`")),
        }
        Ok(())
    }
}

impl Messages {
    fn conversation(&mut self, run: &Value, messages: &[Value], out: &mut Transcript) {
        let file = self.file.take().unwrap_or_else(|| out.agent.id.clone());
        let is_mini =
            run["trajectory_format"].as_str().is_some_and(|format| format.starts_with("mini-swe-agent"))
                || run["info"].get("mini_version").is_some();
        let mut responses = messages.iter().map(|message| &message["extra"]["response"]);
        let conversations = self.conversations + 1;
        // Runs of one task share its name, and their first responses tell them apart.
        let numbered = (conversations > 1).then(|| conversations.to_string());
        out.agent.session = responses.find_map(|response| id(&response["id"])).or(numbered);
        out.agent.id = id(&run["instance_id"]).unwrap_or_else(|| file.clone());
        out.agent.name = is_mini.then(|| "mini-swe-agent".into());
        out.start_clock(messages.iter().map(time));
        *self = Self {
            model: id(&run["model"]).or_else(|| id(&run["info"]["config"]["model"]["model_name"])),
            results_come_as_user: is_mini,
            has_usage: messages.iter().any(|message| usage(message).is_object()),
            estimate: Request::size(&run["tools"]) + Content::of(&run["system"]).tokens(),
            conversations,
            file: Some(file),
            ..Self::default()
        };

        let status = run["info"]["exit_status"].as_str().filter(|status| !status.is_empty());
        for (index, message) in messages.iter().enumerate() {
            let closes = status.is_some() && index + 1 == messages.len();
            if let Err(BadRecord { field, problem }) = self.message(message, closes, out) {
                out.bad(BadRecord::at(format!("messages[{index}].{}", field.unwrap_or_default()), problem));
            }
        }
        if let Some(status) = status {
            if codec::call_error(status) == LlmCall::OVERFLOW {
                out.emit(Body::LlmCall(LlmCall {
                    error: Some(LlmCall::OVERFLOW.into()),
                    ..LlmCall::default()
                }));
            }
            // Whether a submitted patch was right isn't in the file.
            out.emit(Body::SessionEnded { outcome: (status != "Submitted").then_some(Outcome::Failure) });
        }
    }

    fn message(&mut self, message: &Value, closes: bool, out: &mut Transcript) -> Result<(), BadRecord> {
        let name = format!("m{}", self.index);
        self.index += 1;
        out.set_time(time(message));
        // Anthropic's lists have results among a user message's parts.
        let mut content = Content::default();
        for part in parts(message) {
            match id(&part["tool_use_id"]) {
                Some(call_id) => {
                    let result = Content::of(part);
                    self.estimate += result.tokens();
                    self.result(call_id, part, &result, flag(&part["is_error"]), out);
                }
                None => content.add(part),
            }
        }
        content.add(&message["refusal"]);
        let size = content.tokens();
        let exit_code = number_after(content.text.lines().next().unwrap_or_default(), "<returncode>")
            .or_else(|| number(&message["extra"]["returncode"]));
        match message["role"].as_str().unwrap_or_default() {
            "system" | "developer" => out.say(name, Kind::System, &content),
            "assistant" => self.reply(message, name, &content, size, out)?,
            "tool" | "function" => {
                // The format has no flag for a failure, so tools say it in words.
                let failed = exit_code.map_or(content.text.starts_with("Error:"), |code| code != 0);
                self.result(id(&message["tool_call_id"]).unwrap_or(name), message, &content, failed, out);
            }
            "user" if self.results_come_as_user && self.has_replied => {
                // No exit code means a timeout or a malformed command, except for the submission.
                let failed = exit_code.map_or(!closes, |code| code != 0);
                let mut call = Request::answer(self.command.take(), name, &content, failed);
                // The command is part of the reply's text, which has been counted.
                call.argument_tokens = Tokens::ZERO;
                out.emit(Body::ToolCall(call));
            }
            "user" => out.say(name, Kind::Task, &content),
            // mini-swe-agent's own last word, which no model sees.
            "exit" => {}
            _ => return Err(BadRecord::at("role", "expected system, developer, user, assistant or tool")),
        }
        self.estimate += size;
        Ok(())
    }

    fn result(&mut self, id: String, message: &Value, result: &Content, failed: bool, out: &mut Transcript) {
        let request = self.requests.remove(&id).or_else(|| self.function_call.take());
        let request = request.unwrap_or_else(|| Request::new(&message["name"], &Value::Null));
        out.emit(Body::ToolCall(Request::answer(Some(request), id, result, failed)));
    }

    fn reply(
        &mut self,
        message: &Value,
        name: String,
        content: &Content,
        size: Tokens,
        out: &mut Transcript,
    ) -> Result<(), BadRecord> {
        self.has_replied = true;
        let command = command(&content.text).unwrap_or(&content.text);
        self.command = Some(Request { tool: "bash".into(), arguments: command.into() });
        let mut arguments = Tokens::ZERO;
        let in_parts = parts(message).iter().filter(|part| part["type"] == "tool_use");
        let unnamed = message.get("function_call").filter(|call| call.is_object());
        for call in list(&message["tool_calls"]).iter().chain(in_parts).chain(unnamed) {
            let function = ["function", "custom"].iter().find_map(|key| call.get(key)).unwrap_or(call);
            let given = function.get("arguments").unwrap_or(&function["input"]);
            arguments += Request::size(given);
            let request = Request::new(&function["name"], given);
            match id(&call["id"]) {
                Some(id) => _ = self.requests.insert(id, request),
                None => self.function_call = Some(request),
            }
        }

        let model = id(&message["extra"]["response"]["model"]).or_else(|| id(&message["model"]));
        let model = model.or_else(|| self.model.clone());
        let call = LlmCall { model, call_id: Some(name.clone()), ..LlmCall::default() };
        match usage(message) {
            Value::Null if self.has_usage => {}
            Value::Null => {
                let (input_tokens, output_tokens) = (self.estimate, size + arguments);
                let usage = Usage { input_tokens, output_tokens, ..Usage::default() };
                out.estimated(LlmCall { usage, ..call });
            }
            usage => {
                self.has_usage = true;
                let (usage, cost_usd) = (codec::usage::read(usage)?, codec::usage::cost(usage));
                out.emit(Body::LlmCall(LlmCall { usage, cost_usd, ..call }));
            }
        }
        self.estimate += arguments;
        out.say(name, Kind::Reply, content);
        Ok(())
    }
}

fn usage(message: &Value) -> &Value {
    message.get("usage").filter(|usage| usage.is_object()).unwrap_or(&message["extra"]["response"]["usage"])
}

fn time(message: &Value) -> &Value {
    let places =
        [&message["timestamp"], &message["extra"]["timestamp"], &message["extra"]["response"]["created"]];
    places.into_iter().find(|time| !time.is_null()).unwrap_or(&Value::Null)
}

fn command(reply: &str) -> Option<&str> {
    let (_, fenced) = COMMAND_FENCES.iter().find_map(|fence| reply.split_once(fence))?;
    Some(fenced.split_once("\n```")?.0.trim())
}
