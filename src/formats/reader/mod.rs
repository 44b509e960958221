//! Files into events. The format is told from the content.

mod live;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead};
use std::path::Path;

use serde_json::Value;

use super::item::{Item, may_be_foreign};
use super::transcripts::{self, Format, Transcript};
use crate::domain::event::{Cause, Event};
use crate::domain::limits;
use crate::formats::codec::json_stream::{Record, Records};
use crate::formats::codec::{self, BadRecord, json};
use crate::formats::embedding;
pub use live::Live;

/// Records to look at before a file that fits no transcript format is read as events.
const LOOK_AHEAD: usize = 20;

/// What most formats call the size of a prompt.
const PROMPT_COUNTS: &[&str] =
    &["\"input_tokens\"", "\"inputTokens\"", "\"prompt_tokens\"", "\"promptTokens\"", "\"promptTokenCount\""];

pub struct Reader<R> {
    records: Records<R>,
    kind: Kind,
    transcript: Transcript,
    finished: bool,
    is_pipe: bool,
    records_taken: usize,
    /// Whether any record has given an event or an error of its own.
    is_understood: bool,
    /// The first line with a model call's counts, until the file is understood.
    unread_counts: Option<usize>,
}

enum Kind {
    Undecided(Vec<Record>),
    Events,
    Transcript(Box<dyn Format>),
}

impl<R: BufRead> Reader<R> {
    /// `name` stands in for the agent's id in a transcript that has none.
    pub fn new(input: R, name: &str) -> Self {
        Self {
            records: Records::new(input),
            kind: Kind::Undecided(Vec::new()),
            transcript: Transcript::new(name),
            finished: false,
            is_pipe: false,
            records_taken: 0,
            is_understood: false,
            unread_counts: None,
        }
    }

    /// For a pipe, whose next record may be hours away, so that nothing urgent waits for it.
    pub fn of_pipe(input: R, name: &str) -> Self {
        Self { is_pipe: true, ..Self::new(input, name) }
    }

    /// Some formats name a sub-agent's parent only by the folder that its file is in.
    pub fn at(mut self, file: &Path) -> Self {
        self.transcript.folder =
            file.parent().and_then(Path::file_name).map(|name| name.to_string_lossy().into());
        self
    }

    fn take(&mut self, record: Record) {
        self.records_taken += 1;
        if !self.is_understood && self.unread_counts.is_none() && has_counts(&record.bytes) {
            self.unread_counts = Some(record.line);
        }
        let known = self.transcript.items.len();
        self.read(record);
        if let (Kind::Transcript(format), true) = (&mut self.kind, self.is_pipe) {
            format.pause(&mut self.transcript);
        }
        self.is_understood |= self.transcript.items.range(known..).any(|item| match item {
            Item::Event { .. } => true,
            Item::Bad { why, .. } => !may_be_foreign(why),
            Item::Note { .. } => false,
        });
    }

    fn read(&mut self, record: Record) {
        let line = record.line;
        match &mut self.kind {
            Kind::Undecided(waiting) => {
                let value = json::parse(&record.bytes).unwrap_or(Value::Null);
                waiting.push(record);
                let held: usize = waiting.iter().map(|record| record.bytes.len()).sum();
                let has_seen_enough = waiting.len() == LOOK_AHEAD || held > limits::EVENT_BYTES;
                if is_event(&value) {
                    self.decide(Kind::Events);
                } else if let Some(format) = transcripts::detect(&value) {
                    self.decide(Kind::Transcript(format));
                } else if has_seen_enough {
                    self.decide(Kind::Events);
                }
            }
            Kind::Events => self.transcript.items.push_back(match event(&record) {
                Ok(event) => Item::Event { line, event: event.into() },
                Err(why) => Item::Bad { line, why },
            }),
            Kind::Transcript(format) => {
                self.transcript.begin_record(line);
                self.transcript.begins_list = record.begins_list;
                let read = record
                    .checked()
                    .and_then(json::parse)
                    .and_then(|value| format.record(&value, &mut self.transcript));
                match read {
                    Ok(()) => {}
                    Err(_) if record.cut_short && record.checked().is_ok() => {
                        self.transcript.note("the last line is unfinished, and was left out")
                    }
                    Err(why) => self.transcript.bad(why),
                }
            }
        }
    }

    fn decide(&mut self, kind: Kind) {
        if let Kind::Undecided(waiting) = std::mem::replace(&mut self.kind, kind) {
            waiting.into_iter().for_each(|record| self.read(record));
        }
    }

    fn finish(&mut self) {
        self.finished = true;
        match &mut self.kind {
            Kind::Undecided(waiting) if waiting.is_empty() => {
                self.transcript.begin_record(1);
                self.transcript.note("there are no records in it");
            }
            Kind::Undecided(_) => self.decide(Kind::Events),
            Kind::Events => {}
            Kind::Transcript(format) => {
                format.finish(&mut self.transcript);
                self.transcript.finish();
            }
        }
        // Settings and summaries name counts too, but come one to a file.
        let is_log = match &self.kind {
            Kind::Transcript(format) => !format.leaves_out_calls(),
            _ => self.records_taken > 1,
        };
        let gave_an_event = self.transcript.items.iter().any(|item| matches!(item, Item::Event { .. }));
        if let Some(line) = self.unread_counts.filter(|_| is_log && !self.is_understood && !gave_an_event) {
            let why = BadRecord::new("it has a model call's token counts, but in a format that isn't known");
            self.transcript.items.push_back(Item::Bad { line, why });
        }
    }
}

fn event(record: &Record) -> Result<Event, BadRecord> {
    codec::decode_json_event(record.checked()?, embedding::model()).map_err(|why| {
        let names_an_agent =
            || json::parse(&record.bytes).is_ok_and(|it: Value| it.get("agent_id").is_some());
        // Such a record was meant as an event, so its error mustn't pass for the sign of some other JSON.
        if may_be_foreign(&why) && names_an_agent() { BadRecord::new(why) } else { why }
    })
}

fn has_counts(record: &[u8]) -> bool {
    PROMPT_COUNTS.iter().any(|key| {
        memchr::memmem::find_iter(record, key).any(|at| {
            let value = record[at + key.len()..].iter().find(|byte| !b": \t".contains(byte));
            matches!(value, Some(b'1'..=b'9'))
        })
    })
}

fn is_event(record: &Value) -> bool {
    let typed = record["type"].as_str().is_some_and(|word| word.trim().parse::<Cause>().is_ok());
    (typed && record.get("payload").is_none())
        || (record.get("agent_id").is_some() && record.get("type").is_some())
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = io::Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.transcript.items.is_empty() && !self.finished {
            match self.records.next() {
                Some(Ok(record)) => self.take(record),
                Some(Err(error)) => {
                    self.finished = true;
                    return Some(Err(error));
                }
                None => self.finish(),
            }
        }
        self.transcript.items.pop_front().map(Ok)
    }
}
