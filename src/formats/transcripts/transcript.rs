//! What all transcript readers share: the clock, the agent in hand, and the events so far.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::Value;

use super::turns::Turns;
use crate::domain::event::{Body, Event, Kind, LlmCall, ToolCall};
use crate::domain::labels::{FROM_TRANSCRIPT, Labels};
use crate::domain::limits;
use crate::domain::units::{TimeError, Timestamp, Tokens, hash};
use crate::formats::codec::{BadRecord, Field};
use crate::formats::embedding;
use crate::formats::item::Item;
use crate::scoring::digest;

/// 2000-01-01, the time of a transcript that has none.
pub const FIXED_TIME: Timestamp = Timestamp(946_684_800_000);
/// A file's order is the truth, so a time up to this far behind the last one is taken to equal it.
const SKEW_SECONDS: u32 = 3600;
/// Follow-ups are never dropped, but aren't restated as the task itself is.
const FOLLOW_UP_IMPORTANCE: f64 = 0.5;

pub trait Format {
    fn record(&mut self, record: &Value, out: &mut Transcript) -> Result<(), BadRecord>;

    /// Called when a live file has no more for now, for whatever is too urgent to hold back.
    fn pause(&mut self, _out: &mut Transcript) {}

    /// Called at the end of the input, for whatever was held back.
    fn finish(&mut self, _out: &mut Transcript) {}

    /// Whether a file may rightly have token counts and give nothing, as a copy of another's history does.
    fn leaves_out_calls(&self) -> bool {
        false
    }
}

#[derive(Debug, Clone, Default)]
pub struct Agent {
    pub id: String,
    pub session: Option<String>,
    pub name: Option<String>,
    pub parent: Option<String>,
}

impl Agent {
    /// Its sub-agent `own`, which has a context to itself.
    pub fn child(&self, own: &str) -> Self {
        let mut id = format!("{}/{own}", self.id);
        if id.len() > limits::ID_BYTES {
            id = format!("{:016x}/{own}", hash(&self.id));
        }
        Self { id, parent: Some(self.id.clone()), ..self.clone() }
    }
}

pub struct Transcript {
    pub items: VecDeque<Item>,
    /// Whom the next events are about.
    pub agent: Agent,
    pub now: Timestamp,
    /// Counts records from 1, whatever the file's layout in lines.
    pub record: usize,
    /// Whether the record in hand is the first of an array.
    pub begins_list: bool,
    /// Keeps event ids apart where a session runs through several files.
    pub part: String,
    /// The name of the folder that the file is in, if that is known.
    pub folder: Option<String>,
    /// Whether the record in hand was copied from another session.
    pub copied: bool,
    /// For every event from here on.
    labels: Labels,
    /// By agent, in formats that can go back to an earlier turn.
    turns: HashMap<String, Turns>,
    line: usize,
    emitted: usize,
    calls: usize,
    noted: HashSet<&'static str>,
    /// Agents that have been given their task.
    tasked: HashSet<String>,
}

impl Transcript {
    pub fn new(name: &str) -> Self {
        Self {
            items: VecDeque::new(),
            agent: Agent { id: name.to_owned(), ..Agent::default() },
            now: FIXED_TIME,
            record: 0,
            begins_list: false,
            part: String::new(),
            folder: None,
            copied: false,
            labels: Labels::from_iter([FROM_TRANSCRIPT]),
            turns: HashMap::new(),
            line: 0,
            emitted: 0,
            calls: 0,
            noted: HashSet::new(),
            tasked: HashSet::new(),
        }
    }

    pub fn begin_record(&mut self, line: usize) {
        self.line = line;
        self.record += 1;
    }

    pub fn finish(&mut self) {
        if self.calls == 0 {
            self.note("this transcript has no model call with token counts");
        }
    }

    /// Tells the user, once for each file.
    pub fn note(&mut self, text: &'static str) {
        if self.noted.insert(text) {
            self.items.push_back(Item::Note { line: self.line, text: text.to_owned() });
        }
    }

    pub fn bad(&mut self, why: BadRecord) {
        self.items.push_back(Item::Bad { line: self.line, why });
    }

    /// Labels the events that follow. A value that is missing, or too long for a label, changes nothing.
    pub fn label(&mut self, key: &str, value: Option<&str>) {
        if let Some(value) = value.filter(|value| (1..=limits::LABEL_VALUE_BYTES).contains(&value.len())) {
            self.labels.insert(key, value);
        }
    }

    /// Names the project after the folder that the session began in, wherever the agent goes later.
    pub fn label_project(&mut self, folder: &Value) {
        if self.labels.get("project").is_none() {
            let name =
                folder.as_str().and_then(|path| path.rsplit(['/', '\\']).find(|part| !part.is_empty()));
            self.label("project", name);
        }
    }

    /// The record in hand begins a turn of the agent in hand.
    pub fn begin_turn(&mut self) {
        self.turns.entry(self.agent.id.clone()).or_default().begin(self.record);
    }

    /// Abandons the turns that began after the record with this number.
    pub fn rewind_to(&mut self, record: usize) {
        self.roll_back(self.turns.get(&self.agent.id).map_or(0, |turns| turns.since(record)));
    }

    /// Abandons the last `count` turns.
    pub fn roll_back(&mut self, count: usize) {
        if let Some(removal) = self.turns.get_mut(&self.agent.id).and_then(|turns| turns.abandon(count)) {
            self.emit(removal);
        }
    }

    /// Begins a conversation at the first of its times that can be read.
    pub fn start_clock<'a>(&mut self, mut times: impl Iterator<Item = &'a Value>) {
        self.now = times.find_map(|time| self.read_time(time)).unwrap_or(self.now);
    }

    fn read_time(&mut self, time: &Value) -> Option<Timestamp> {
        let Some(text) = time.as_str() else { return Timestamp::from_epoch(time.as_f64()?).ok() };
        match text.parse() {
            Err(TimeError::Zone) => {
                let time = format!("{}Z", text.trim()).parse().ok()?;
                self.note("times with no zone are taken as UTC");
                Some(time)
            }
            parsed => parsed.ok(),
        }
    }

    pub fn set_time(&mut self, time: &Value) {
        if time.is_null() || time == "" {
            return;
        }
        match self.read_time(time) {
            Some(time) if time < self.now && time >= self.now.minus_seconds(SKEW_SECONDS) => {}
            Some(time) => self.now = time,
            None => self.note("a time can't be read; it and any others like it inherit the one before"),
        }
    }

    pub fn emit(&mut self, body: Body) {
        self.emit_at(self.now, body);
    }

    /// For a call whose counts are worked out from the text. Its session's reports say so too.
    pub fn estimated(&mut self, call: LlmCall) {
        self.note("these messages have no usage, so sizes are estimated from their text");
        self.emit(Body::LlmCall(call));
        if let Some(Item::Event { event, .. }) = self.items.back_mut() {
            event.labels.insert("token_counts", "estimated");
        }
    }

    pub fn emit_at(&mut self, at: Timestamp, body: Body) {
        self.emitted += 1;
        self.calls += usize::from(matches!(body, Body::LlmCall(_)));
        if let Some(turns) = self.turns.get_mut(&self.agent.id) {
            turns.follow(&body);
        }
        let event = Event {
            labels: self.labels.clone(),
            session_id: self.agent.session.clone(),
            timestamp: Some(at),
            event_id: Some(format!("{}.{}{}", at.0, self.part, self.emitted)),
            parent_agent_id: self.agent.parent.clone(),
            agent_name: self.agent.name.clone(),
            copied: self.copied,
            ..Event::new(&self.agent.id, body)
        };
        self.items.push_back(Item::Event { line: self.line, event: event.into() });
    }

    /// The event for a piece of the conversation, unless it is empty.
    pub fn chunk(&mut self, id: String, kind: Kind, content: &Content) -> Option<Body> {
        let mut chunk = digest::chunk(id, kind, &content.text, embedding::model());
        chunk.tokens += content.attached_tokens;
        if chunk.tokens == Tokens::ZERO {
            return None;
        }
        // People and agents repeat themselves, and it means something when they do.
        chunk.text_hash = None;
        if kind == Kind::Task && !self.tasked.insert(self.agent.id.clone()) {
            chunk.importance = Some(FOLLOW_UP_IMPORTANCE);
        }
        Some(Body::Chunk(chunk))
    }

    pub fn say(&mut self, id: String, kind: Kind, content: &Content) {
        if let Some(chunk) = self.chunk(id, kind, content) {
            self.emit(chunk);
        }
    }
}

/// A tool call that is waiting for its result.
pub struct Request {
    pub tool: String,
    pub arguments: Value,
}

impl Request {
    pub fn new(tool: &Value, arguments: &Value) -> Self {
        Self { tool: id(tool).unwrap_or_else(|| "unknown".into()), arguments: arguments.clone() }
    }

    /// What a call's arguments add to the context.
    pub fn size(arguments: &Value) -> Tokens {
        digest::estimate(&Field { name: "", value: arguments }.text().unwrap_or_default())
    }

    /// `request` is None where the file begins after the call was made.
    pub fn answer(request: Option<Self>, call_id: String, result: &Content, error: bool) -> ToolCall {
        let Self { tool, arguments } = request.unwrap_or_else(|| Self::new(&Value::Null, &Value::Null));
        let arguments = Some(&arguments).filter(|arguments| !arguments.is_null());
        let call = digest::tool_call(tool, arguments, Some(&result.text), embedding::model());
        ToolCall {
            call_id: Some(call_id),
            error,
            result_tokens: call.result_tokens + result.attached_tokens,
            // Two screenshots with one caption aren't the same.
            result_hash: call.result_hash.filter(|_| result.attached_tokens == Tokens::ZERO),
            ..call
        }
    }
}

/// What a model sees of a message's content, which may be a string, a part, or a list of parts.
#[derive(Default)]
pub struct Content {
    pub text: String,
    /// Images and PDFs.
    pub attached_tokens: Tokens,
}

impl Content {
    pub fn of(content: &Value) -> Self {
        let mut gathered = Self::default();
        gathered.add(content);
        gathered
    }

    pub fn tokens(&self) -> Tokens {
        digest::estimate(&self.text) + self.attached_tokens
    }

    pub fn add(&mut self, content: &Value) {
        if let Some(size) = digest::attachment(content) {
            self.attached_tokens += size;
            return;
        }
        match content {
            Value::String(text) => {
                if !self.text.is_empty() {
                    self.text.push('\n');
                }
                self.text.push_str(text);
            }
            Value::Array(parts) => parts.iter().for_each(|part| self.add(part)),
            part if part["type"].as_str().is_some_and(|kind| kind.contains("image")) => {
                self.attached_tokens += digest::IMAGE;
            }
            part if part["source"]["type"] == "text" => self.add(&part["source"]["data"]),
            Value::Object(part) => {
                let inner = ["text", "content", "refusal"].iter().find_map(|key| part.get(*key));
                inner.into_iter().for_each(|inner| self.add(inner));
            }
            _ => {}
        }
    }
}

/// A string or a number that an event would accept as an id.
pub fn id(value: &Value) -> Option<String> {
    let id = Field { name: "", value }.id().ok()?;
    id.filter(|id| id.len() < limits::ID_BYTES / 2 && !value.is_boolean())
}

pub fn flag(value: &Value) -> bool {
    Field { name: "", value }.flag().unwrap_or(false)
}

/// A whole number, in quotes or not.
pub fn number(value: &Value) -> Option<i64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).map(|number: f64| number as i64)
}

/// A message's content, which may be one part or a list of them.
pub fn parts(message: &Value) -> &[Value] {
    let content = &message["content"];
    content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice)
}

/// No items, for anything but a list.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A count above zero.
pub fn tokens(value: &Value) -> Option<Tokens> {
    Field { name: "", value }.tokens().ok()?.filter(|count| *count > Tokens::ZERO)
}

/// The whole number that follows `label` in `text`.
pub fn number_after(text: &str, label: &str) -> Option<i64> {
    let rest = text.split_once(label)?.1.trim_start();
    rest.split(|letter: char| !letter.is_ascii_digit() && letter != '-').next()?.parse().ok()
}
