//! The spans of a scripted agent, in the shapes that frameworks give them.

use serde_json::{Value, json};

use super::{pairs, span, with};
use crate::domain::units::hash;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    GenAi,
    /// Flattened messages, and tools with no id.
    OpenInference,
    /// Text in span events.
    Strands,
    Vercel,
}

/// Which spans name the conversation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Naming {
    None,
    Root,
    Every,
}

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub dialect: Dialect,
    pub naming: Naming,
    /// Each call and its tool are under a span of their own.
    pub steps: bool,
    pub content: bool,
    /// Every tool call's id is `call_0`.
    pub reused_ids: bool,
}

#[derive(Clone)]
enum Message {
    Text(&'static str, String),
    Request { id: String, tool: &'static str },
    Result { id: String },
}

pub const RESULT: &str = "forty bytes of what a tool has found: ok";

pub struct Script {
    shape: Shape,
    conversation: u64,
    trace: u64,
    clock: u64,
    last_id: u8,
    pub spans: Vec<Value>,
    /// Each tool call's id, in the order of their results.
    pub tool_ids: Vec<String>,
}

impl Script {
    /// Two runs, of four calls and two. In the first, a tool runs a sub-agent of three calls. The main agent's
    /// prompts have 1,000 tokens and up, and the sub-agent's 100 and up, each plus `conversation`.
    pub fn new(shape: Shape, conversation: u64) -> Self {
        let mut script = Self {
            shape,
            conversation,
            trace: 0,
            clock: conversation * 7,
            last_id: 0,
            spans: vec![],
            tool_ids: vec![],
        };
        let mut history = Vec::new();
        for tools in [&["list", "research", "read"][..], &["read"]] {
            script.trace += 1;
            // Every conversation opens alike.
            history.push(Message::Text("user", format!("turn {}", script.trace)));
            script.run("coder", 0, &mut history, tools);
        }
        script
    }

    fn run(&mut self, agent: &str, parent: u8, history: &mut Vec<Message>, tools: &[&'static str]) {
        let run = self.open();
        for tool in tools.iter().copied().map(Some).chain([None]) {
            if tool.is_none() {
                history.push(Message::Text("user", format!("sum up for {}", self.conversation)));
            }
            let step = self.shape.steps.then(|| self.open());
            let under = step.unwrap_or(run).0;
            let random = format!("call_{:016x}", hash(&format!("{}.{}", self.conversation, self.last_id)));
            let id = if self.shape.reused_ids { "call_0".into() } else { random };
            let done = Message::Text("assistant", format!("done with {}", self.conversation));
            let reply = tool.map_or(done, |tool| Message::Request { id: id.clone(), tool });
            self.call(agent, under, history, &reply);
            history.push(reply);
            if let Some(tool) = tool {
                self.tool(under, tool, &id);
                history.push(Message::Result { id });
            }
            step.inspect(|step| self.close(*step, run.0, json!({}), Vec::new()));
        }
        let attributes = match self.shape.dialect {
            Dialect::OpenInference => json!({"openinference.span.kind": "AGENT", "agent.name": agent}),
            Dialect::Vercel => json!({"ai.operationId": "ai.generateText", "ai.usage.inputTokens": 99_999}),
            _ => json!({"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}),
        };
        self.close(run, parent, attributes, Vec::new());
    }

    fn call(&mut self, agent: &str, parent: u8, history: &[Message], reply: &Message) {
        let opened = self.open();
        self.clock += 1000;
        let replies = history.iter().filter(|message| message.role() == "assistant").count() as u64;
        let tokens = (replies + 1) * if agent == "coder" { 1000 } else { 100 } + self.conversation;
        let system = Message::Text("system", format!("You are the {agent}"));
        let prompt = Vec::from_iter([&system].into_iter().chain(history));
        let (dialect, mut events) = (self.shape.dialect, Vec::new());
        let list = |messages: &[&Message]| {
            Value::from_iter(messages.iter().map(|it| it.written(dialect))).to_string()
        };
        let (counts, content) = match dialect {
            Dialect::OpenInference => {
                let inputs =
                    prompt.iter().enumerate().map(|(n, it)| (format!("llm.input_messages.{n}"), *it));
                let flattened =
                    inputs.chain([("llm.output_messages.0".into(), reply)]).flat_map(|(start, message)| {
                        let fields = message.written(dialect).as_object().unwrap().clone();
                        fields.into_iter().map(move |(key, value)| (format!("{start}.message.{key}"), value))
                    });
                (
                    json!({"openinference.span.kind": "LLM", "llm.token_count.prompt": tokens}),
                    flattened.collect(),
                )
            }
            Dialect::Vercel => (
                json!({"ai.operationId": "ai.generateText.doGenerate", "gen_ai.usage.input_tokens": tokens}),
                json!({"ai.prompt.messages": list(&prompt), "ai.response.toolCalls": reply.written(dialect)["content"].to_string()}),
            ),
            Dialect::Strands => {
                events.extend(
                    prompt
                        .iter()
                        .map(|it| (format!("gen_ai.{}.message", it.role()), json!({"content": list(&[it])}))),
                );
                events.push(("gen_ai.choice".into(), json!({"message": list(&[reply])})));
                (super::chat(tokens, json!({})), json!({}))
            }
            Dialect::GenAi => (
                super::chat(tokens, json!({})),
                json!({"gen_ai.input.messages": list(&prompt), "gen_ai.output.messages": list(&[reply])}),
            ),
        };
        self.close(opened, parent, if self.shape.content { with(counts, content) } else { counts }, events);
    }

    fn tool(&mut self, parent: u8, tool: &str, id: &str) {
        let opened = self.open();
        if tool == "research" {
            let mut history = vec![Message::Text("user", "look it up".into())];
            self.run("researcher", opened.0, &mut history, &["fetch", "fetch"]);
        }
        let named = json!({"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, "gen_ai.tool.call.id": id});
        let (names, content) = match self.shape.dialect {
            Dialect::OpenInference => (
                json!({"openinference.span.kind": "TOOL", "tool.name": tool}),
                json!({"output.value": RESULT}),
            ),
            Dialect::Vercel => (
                json!({"ai.operationId": "ai.toolCall", "ai.toolCall.name": tool, "ai.toolCall.id": id}),
                json!({"ai.toolCall.result": json!(RESULT).to_string()}),
            ),
            Dialect::Strands => (named, json!({})),
            Dialect::GenAi => (named, json!({"gen_ai.tool.call.result": RESULT})),
        };
        let events =
            vec![("gen_ai.choice".into(), json!({"message": json!([{"text": RESULT}]).to_string()}))];
        self.close(opened, parent, if self.shape.content { with(names, content) } else { names }, events);
        self.tool_ids.push(id.into());
    }

    /// A span's id and its start.
    fn open(&mut self) -> (u8, u64) {
        (self.last_id, self.clock) = (self.last_id + 1, self.clock + 2);
        (self.last_id, self.clock)
    }

    fn close(
        &mut self,
        (id, start): (u8, u64),
        parent: u8,
        mut attributes: Value,
        events: Vec<(String, Value)>,
    ) {
        let Shape { naming, dialect, content, .. } = self.shape;
        if naming == Naming::Every || (naming == Naming::Root && parent == 0) {
            attributes["session.id"] = format!("chat-{}", self.conversation).into();
        }
        self.clock += 2;
        let events = events.into_iter().filter(|_| dialect == Dialect::Strands && content);
        let events = events.map(|(name, attributes)| json!({"name": name, "attributes": pairs(&attributes)}));
        let trace_id = format!("{:016x}{:016x}", self.conversation, self.trace);
        let more = json!({"traceId": trace_id, "events": Value::from_iter(events)});
        self.spans.push(with(span(id, parent, [start, self.clock], attributes), more));
    }
}

impl Message {
    fn role(&self) -> &str {
        match self {
            Self::Text(role, _) => role,
            Self::Request { .. } => "assistant",
            Self::Result { .. } => "tool",
        }
    }

    fn written(&self, dialect: Dialect) -> Value {
        let body = match (dialect, self) {
            (Dialect::GenAi, Self::Text(_, text)) => json!({"parts": [{"type": "text", "content": text}]}),
            (Dialect::GenAi, Self::Request { id, tool }) => {
                json!({"parts": [{"type": "tool_call", "id": id, "name": tool}]})
            }
            (Dialect::GenAi, Self::Result { id }) => {
                json!({"parts": [{"type": "tool_call_response", "id": id, "response": RESULT}]})
            }
            (Dialect::Strands, Self::Text(_, text)) => return json!({"text": text}),
            (Dialect::Strands, Self::Request { id, tool }) => {
                return json!({"toolUse": {"toolUseId": id, "name": tool}});
            }
            (Dialect::Strands, Self::Result { id }) => {
                return json!({"toolResult": {"toolUseId": id, "content": [{"text": RESULT}]}});
            }
            (_, Self::Text(_, text)) => json!({"content": text}),
            (Dialect::OpenInference, Self::Request { id, tool }) => {
                json!({"tool_calls.0.tool_call.id": id, "tool_calls.0.tool_call.function.name": tool})
            }
            (Dialect::OpenInference, Self::Result { id }) => json!({"tool_call_id": id, "content": RESULT}),
            (Dialect::Vercel, Self::Request { id, tool }) => {
                json!({"content": [{"type": "tool-call", "toolCallId": id, "toolName": tool}]})
            }
            (Dialect::Vercel, Self::Result { id }) => {
                json!({"content": [{"type": "tool-result", "toolCallId": id, "output": {"type": "text", "value": RESULT}}]})
            }
        };
        with(body, json!({"role": self.role()}))
    }
}
