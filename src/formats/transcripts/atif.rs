//! Harbor's Agent Trajectory Interchange Format: one document of steps for each stretch of a run.

use std::collections::HashMap;

use serde_json::Value;

use super::transcript::{Agent, Content, Format, Request, Transcript, flag, id, list, number, tokens};
use crate::domain::event::{Body, Compacted, Kind, LlmCall, Usage};
use crate::domain::units::{Tokens, hash};
use crate::formats::codec::{BadRecord, Field};

/// How Harbor's agents announced a compaction before the format had a field for it.
const COMPACTION_NOTICES: &[&str] = &["Performed context summarization", "Context compaction"];
/// Where converters say that a tool failed. The format itself has no field for it.
const ERROR_FLAGS: &[&str] = &["/tool_result_is_error", "/is_error", "/isError", "/metadata/is_error"];
/// Where a converter keeps what the model saw, when it has padded a result with its own records.
const RAW_RESULT: &str = "/extra/tool_result_metadata/raw_tool_result/content";

pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    let named = record["schema_version"].as_str().is_some_and(|version| version.starts_with("ATIF"));
    (named || (record["steps"].is_array() && record["agent"].is_object()))
        .then(|| Box::<Atif>::default() as _)
}

#[derive(Default)]
struct Atif {
    file: Option<String>,
    documents: usize,
}

impl Format for Atif {
    fn record(&mut self, document: &Value, out: &mut Transcript) -> Result<(), BadRecord> {
        let file = self.file.get_or_insert_with(|| out.agent.id.clone());
        self.documents += 1;
        let unnamed = if self.documents == 1 { file.clone() } else { format!("{file}-{}", self.documents) };
        let own = id(&document["trajectory_id"]);
        let run = id(&document["session_id"]).or(own.clone()).unwrap_or(unnamed);
        let run = continued(&run).0.to_owned();

        let (extra, name) = (&document["agent"]["extra"], id(&document["agent"]["name"]));
        let goes_on = document["continued_trajectory_ref"].is_string();
        let is_a_part = goes_on
            || !extra["continuation_index"].is_null()
            || flag(&document["steps"][0]["is_copied_context"]);
        // A sub-agent's file may share the run's id, but only the parts of one run share a context.
        let session = own.clone().filter(|_| !is_a_part).unwrap_or_else(|| run.clone());
        let parent = id(&extra["parent_session_id"]).map(|parent| continued(&parent).0.to_owned());
        let mut agent = Agent { id: run, session: Some(session), name, parent };
        if agent.parent.as_ref() == Some(&agent.id) {
            agent = agent.child(own.as_deref().or(agent.name.as_deref()).unwrap_or("sub-agent"));
        }
        Trajectory::read(document, agent, "", out)?;
        if goes_on {
            out.note("this run continues in another file, which counts only if it is given too");
        }
        Ok(())
    }
}

/// Splits `run.cont-2` or `run-cont-2`, as Harbor names a run's later parts, into the run and the part.
pub fn continued(name: &str) -> (&str, u32) {
    let split = name.rsplit_once("cont-").and_then(|(run, part)| {
        Some((run.strip_suffix(['.', '-']).filter(|run| !run.is_empty())?, part.parse().ok()?))
    });
    split.unwrap_or((name, 0))
}

struct Trajectory<'a> {
    agent: Agent,
    model: Option<String>,
    /// Tells this document's calls from those of the run's other files, whose steps count from 1 too.
    tag: String,
    has_usage: bool,
    /// Some writers mark all that precedes a compaction as copied, though it happened here.
    copies_from: usize,
    /// Embedded sub-agents that no step has called yet.
    unread: Vec<(usize, &'a Value)>,
    /// How many of Claude Code's unnamed sub-agents have begun.
    sidechains: usize,
    contexts: HashMap<String, Context<'a>>,
}

#[derive(Default)]
struct Context<'a> {
    /// The latest step that was a call, and its counts.
    call: Option<(&'a Value, Usage)>,
    /// Whether a result or a message has followed it.
    answered: bool,
    has_task: bool,
    awaits_handoff: bool,
    /// The size of all steps so far, for a document that has no usage.
    estimate: Tokens,
}

impl<'a> Trajectory<'a> {
    fn read(document: &'a Value, agent: Agent, place: &str, out: &mut Transcript) -> Result<(), BadRecord> {
        let steps = document["steps"].as_array();
        let steps =
            steps.ok_or_else(|| BadRecord::at(format!("{place}steps"), "expected a list of steps"))?;
        let first = steps.iter().find(|step| step["source"] == "agent" && !flag(&step["is_copied_context"]));
        let first =
            first.map(|step| format!("{} {}", step["message"], step["tool_calls"][0]["tool_call_id"]));
        let part = number(&document["agent"]["extra"]["continuation_index"]).unwrap_or_default();
        let mut this = Self {
            agent,
            model: id(&document["agent"]["model_name"]),
            tag: format!("{:08x}", hash(&format!("{part} {}", first.unwrap_or_default())) >> 32),
            has_usage: steps.iter().any(|step| usage(&step["metrics"]) != Ok(None)),
            copies_from: steps.iter().rposition(compacts).filter(|_| part == 0).unwrap_or_default(),
            unread: list(&document["subagent_trajectories"]).iter().enumerate().collect(),
            sidechains: 0,
            contexts: HashMap::new(),
        };
        out.start_clock(steps.iter().map(|step| &step["timestamp"]));
        for (index, step) in steps.iter().enumerate() {
            out.set_time(&step["timestamp"]);
            (out.agent, out.part) = (this.speaker(step), this.tag.clone());
            if let Err(BadRecord { field, problem }) = this.step(step, index, out) {
                out.bad(BadRecord::at(
                    format!("{place}steps[{index}].{}", field.unwrap_or_default()),
                    problem,
                ));
            }
            let called = list(&step["observation"]["results"]).iter();
            let called = called.flat_map(|result| list(&result["subagent_trajectory_ref"]));
            let is_called =
                |child: &Value| called.clone().any(|to| to["trajectory_id"] == child["trajectory_id"]);
            this.delegate(is_called, place, out);
        }
        this.delegate(|_| true, place, out);
        Ok(())
    }

    fn delegate(&mut self, is_due: impl Fn(&Value) -> bool, place: &str, out: &mut Transcript) {
        let now = out.now;
        for (index, child) in self.unread.extract_if(.., |(_, child)| is_due(child)) {
            let own = id(&child["trajectory_id"]).unwrap_or_else(|| index.to_string());
            let agent = Agent { name: id(&child["agent"]["name"]), ..self.agent.child(&own) };
            let read = Self::read(child, agent, &format!("{place}subagent_trajectories[{index}]."), out);
            read.unwrap_or_else(|why| out.bad(why));
            out.now = now;
        }
    }

    /// A run converted from Claude Code has its sub-agents' steps among its own.
    fn speaker(&mut self, step: &Value) -> Agent {
        if !flag(&step["extra"]["is_sidechain"]) {
            return self.agent.clone();
        }
        self.agent.child(&id(&step["extra"]["agent_id"]).unwrap_or_else(|| {
            self.sidechains += usize::from(step["source"] == "user");
            format!("sidechain-{}", self.sidechains)
        }))
    }

    fn step(&mut self, step: &'a Value, index: usize, out: &mut Transcript) -> Result<(), BadRecord> {
        let context = self.contexts.entry(out.agent.id.clone()).or_default();
        let (name, mut said) = (format!("m{index}"), Content::of(&step["message"]));
        let source = step["source"].as_str().unwrap_or_default();
        let copied = flag(&step["is_copied_context"]) && index >= self.copies_from;
        let results = list(&step["observation"]["results"]);
        if source != "agent" {
            context.answered = true;
        }
        let mut counted = Ok(());
        let kind = match source {
            "system" if compacts(step) => {
                if !copied {
                    out.emit(Body::Compacted(Compacted::default()));
                }
                said = Content::default();
                results.iter().for_each(|result| said.add(&result["content"]));
                let awaits_handoff = results.iter().any(|result| result["content"].is_null());
                *context = Context { has_task: context.has_task, awaits_handoff, ..Context::default() };
                Kind::Summary
            }
            "system" if context.has_task => Kind::Message,
            "system" => Kind::System,
            "user" if context.awaits_handoff || (copied && context.has_task) => Kind::Summary,
            "user" => Kind::Task,
            "agent" if copied => Kind::Message,
            "agent" => {
                let call_id = Some(format!("{}-{}", self.tag, index + 1));
                let model = id(&step["model_name"]).or_else(|| self.model.clone());
                let call = LlmCall { model, call_id, ..LlmCall::default() };
                counted = context.call(step, call, self.has_usage, out);
                Kind::Reply
            }
            _ => return Err(BadRecord::at("source", "expected system, user or agent")),
        };
        context.has_task |= kind == Kind::Task;
        context.awaits_handoff &= source == "system";
        if source == "system" && kind != Kind::Summary {
            results.iter().for_each(|result| said.add(&result["content"]));
        }
        context.estimate += said.tokens();
        if !is_a_caption(step, &said.text) {
            // A result with no id of its own takes the step's.
            let shares = source == "agent" && !results.is_empty();
            out.say(if shares { format!("{name}.reply") } else { name.clone() }, kind, &said);
        }
        if source == "agent" {
            context.results(step, &name, copied, out);
        }
        counted
    }
}

impl<'a> Context<'a> {
    fn call(
        &mut self,
        step: &'a Value,
        call: LlmCall,
        has_usage: bool,
        out: &mut Transcript,
    ) -> Result<(), BadRecord> {
        let calls = Field { name: "llm_call_count", value: &step["llm_call_count"] }.tokens()?;
        let arguments = list(&step["tool_calls"]).iter().map(|call| Request::size(&call["arguments"])).sum();
        let input_tokens = self.estimate;
        self.estimate += arguments;
        if !has_usage && calls != Some(Tokens::ZERO) {
            let output_tokens = Content::of(&step["message"]).tokens() + arguments;
            let usage = Usage { input_tokens, output_tokens, ..Usage::default() };
            out.estimated(LlmCall { usage, ..call });
            return Ok(());
        }
        let Some(mut usage) = usage(&step["metrics"])? else { return Ok(()) };
        // The steps of one call may each repeat its counts.
        let is_repeat = self.call.is_some_and(|(first, counted)| {
            let at_once = !step["timestamp"].is_null() && step["timestamp"] == first["timestamp"];
            counted == usage && (at_once || !self.answered)
        });
        if is_repeat {
            return Ok(());
        }
        (self.call, self.answered) = (Some((step, usage)), false);
        if let Some(Tokens(calls @ 2..)) = calls {
            out.note("some steps add up several calls, so each of those counts as one call of the mean size");
            usage.context_tokens = Some(Tokens(usage.input_tokens.0 / calls));
        }
        // A harness that knows no price writes 0.
        let cost = Field { name: "metrics.cost_usd", value: &step["metrics"]["cost_usd"] }.dollars()?;
        out.emit(Body::LlmCall(LlmCall { usage, cost_usd: cost.filter(|cost| *cost > 0.0), ..call }));
        Ok(())
    }

    fn results(&mut self, step: &Value, name: &str, copied: bool, out: &mut Transcript) {
        let (calls, results) = (list(&step["tool_calls"]), list(&step["observation"]["results"]));
        // The step's own notes are about its result only if it has just one.
        let notes = if results.len() == 1 { step } else { &Value::Null };
        for (nth, result) in results.iter().enumerate() {
            let answered = match &result["source_call_id"] {
                Value::Null if results.len() == calls.len() => vec![&calls[nth]],
                // One screen answers all the keys that were sent to a terminal.
                Value::Null => calls.iter().collect(),
                named => calls.iter().filter(|call| call["tool_call_id"] == *named).collect(),
            };
            let request = match answered[..] {
                [] => Request::new(&Value::Null, &step["message"]),
                [call] => Request::new(&call["function_name"], &call["arguments"]),
                [first, ..] => {
                    let arguments = answered.iter().map(|call| call["arguments"].clone()).collect();
                    Request::new(&first["function_name"], &arguments)
                }
            };
            let own = answered.first().filter(|_| nth == 0 || results.len() == calls.len());
            let call_id = id(&result["source_call_id"]).or_else(|| id(&own?["tool_call_id"]));
            let call_id =
                call_id.unwrap_or_else(|| if nth == 0 { name.to_owned() } else { format!("{name}.{nth}") });

            let raw = [result, notes].into_iter().find_map(|holder| holder.pointer(RAW_RESULT));
            let content = Content::of(raw.unwrap_or(&result["content"]));
            (self.estimate, self.answered) = (self.estimate + content.tokens(), true);
            if copied {
                out.say(call_id, Kind::ToolResult, &content);
            } else {
                let failed = has_failed(&result["extra"]) || has_failed(&notes["extra"]);
                out.emit(Body::ToolCall(Request::answer(Some(request), call_id, &content, failed)));
            }
        }
    }
}

/// None where a step has no prompt count, or the zeros of a call that is counted on another step.
fn usage(metrics: &Value) -> Result<Option<Usage>, BadRecord> {
    let count = |name, value| Field { name, value }.tokens().map(Option::unwrap_or_default);
    let extra = |keys: [&str; 2]| keys.iter().find_map(|key| tokens(&metrics["extra"][key]));
    let usage = Usage {
        input_tokens: count("metrics.prompt_tokens", &metrics["prompt_tokens"])?,
        cache_read_tokens: count("metrics.cached_tokens", &metrics["cached_tokens"])?,
        cache_write_tokens: extra(["cache_creation_input_tokens", "cache_write_input_tokens"])
            .unwrap_or_default(),
        output_tokens: count("metrics.completion_tokens", &metrics["completion_tokens"])?,
        reasoning_tokens: extra(["reasoning_tokens", "reasoning_output_tokens"]).unwrap_or_default(),
        cache_write_1h_tokens: tokens(&metrics["extra"]["cache_creation"]["ephemeral_1h_input_tokens"])
            .unwrap_or_default(),
        ..Usage::default()
    }
    .made_whole();
    Ok((usage.input_tokens > Tokens::ZERO).then_some(usage))
}

fn compacts(step: &Value) -> bool {
    let message = step["message"].as_str().filter(|_| step["source"] == "system").unwrap_or_default();
    match &step["extra"]["context_management"] {
        Value::Null => COMPACTION_NOTICES.iter().any(|notice| message.starts_with(notice)),
        change if change["boundary"].is_null() => change["type"] == "compaction",
        change => change["boundary"] == "replace",
    }
}

fn has_failed(extra: &Value) -> bool {
    let exit_code = number(&extra["exit_code"]);
    exit_code.is_some_and(|code| code != 0) || ERROR_FLAGS.iter().filter_map(|at| extra.pointer(at)).any(flag)
}

/// Whether a message is a converter's stand-in for a tool call, which no model wrote.
fn is_a_caption(step: &Value, message: &str) -> bool {
    let call = &step["tool_calls"][0];
    let words = id(&call["function_name"]).zip(id(&call["tool_call_id"]));
    words.is_some_and(|(tool, call_id)| message == format!("Executed {tool} {call_id}"))
}
