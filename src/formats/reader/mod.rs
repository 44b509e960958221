//! Files into events. The format is told from the content.

mod live;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead};

use serde_json::Value;

use super::item::Item;
use super::transcripts::{self, Format, Transcript};
use crate::domain::event::Cause;
use crate::formats::codec::json_stream::{Record, Records};
use crate::formats::codec::{self, json};
pub use live::Live;

/// Records to look at before a file that fits no transcript format is read as events.
const LOOK_AHEAD: usize = 20;

pub struct Reader<R> {
    records: Records<R>,
    kind: Kind,
    transcript: Transcript,
    finished: bool,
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
        }
    }

    fn take(&mut self, record: Record) {
        let line = record.line;
        match &mut self.kind {
            Kind::Undecided(waiting) => {
                let value = json::parse(&record.bytes).unwrap_or(Value::Null);
                waiting.push(record);
                if is_event(&value) || waiting.len() == LOOK_AHEAD {
                    self.decide(Kind::Events);
                } else if let Some(format) = transcripts::detect(&value) {
                    self.decide(Kind::Transcript(format));
                }
            }
            Kind::Events => self.transcript.items.push_back(match codec::decode_json_event(&record.bytes) {
                Ok(event) => Item::Event { line, event: event.into() },
                Err(why) => Item::Bad { line, why },
            }),
            Kind::Transcript(format) => {
                self.transcript.begin_record(line);
                self.transcript.begins_list = record.begins_list;
                let read =
                    json::parse(&record.bytes).and_then(|value| format.record(&value, &mut self.transcript));
                match read {
                    Ok(()) => {}
                    Err(_) if record.cut_short => {
                        self.transcript.note("the last line is unfinished, and was left out")
                    }
                    Err(why) => self.transcript.bad(why),
                }
            }
        }
    }

    fn decide(&mut self, kind: Kind) {
        if let Kind::Undecided(waiting) = std::mem::replace(&mut self.kind, kind) {
            waiting.into_iter().for_each(|record| self.take(record));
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
    }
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
