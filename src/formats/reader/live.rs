//! Reads a file that is still being written, and gives each event a key that is the same at every reading.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufRead};

use xxhash_rust::xxh3::xxh3_64_with_seed as hash_from;

use super::{Kind, Reader};
use crate::domain::event::{Body, Event};
use crate::domain::units::hash;
use crate::formats::codec::json_stream::{Progress, Record, Records};
use crate::formats::item::{FOREIGN, Item, Items};

pub struct Live {
    /// Each event with its key. Keys are stored, so the way to them must not change.
    pub items: VecDeque<(u64, Item)>,
    reader: Reader<io::Empty>,
    progress: Progress,
    /// A hash of every record so far.
    history: u64,
    /// How often each event has come, since a file may rightly say one thing twice.
    repeats: HashMap<u64, u64>,
}

impl Live {
    pub fn new(name: &str) -> Self {
        Self {
            items: VecDeque::new(),
            reader: Reader::new(io::empty(), name),
            progress: Progress::default(),
            history: 0,
            repeats: HashMap::new(),
        }
    }

    pub fn at(self, file: &std::path::Path) -> Self {
        Self { reader: self.reader.at(file), ..self }
    }

    /// Reads a whole file as `Reader` does, and gives its events the ids that they get when it is followed.
    pub fn whole_file<'a>(self, input: impl BufRead + 'a) -> Items<'a> {
        Box::new(WithIds { records: Records::new(input), live: self })
    }

    /// A hash of what stays the same in an event from one release to the next.
    pub fn likeness(event: &Event) -> u64 {
        likeness(event, "")
    }

    /// What tells a call or a chunk from others. Stored keys are made of it.
    pub fn id_and_sizes(body: &Body) -> (Option<&str>, u64, u64) {
        match body {
            Body::LlmCall(call) => {
                (call.call_id.as_deref(), call.usage.input_tokens.0, call.usage.output_tokens.0)
            }
            Body::ToolCall(call) => (call.call_id.as_deref(), call.result_tokens.0, 0),
            Body::Chunk(chunk) => (Some(chunk.chunk_id.as_str()), chunk.tokens.0, 0),
            _ => (None, 0, 0),
        }
    }

    pub fn is_transcript(&self) -> bool {
        matches!(self.reader.kind, Kind::Transcript(_))
    }

    /// Reads the whole records in `bytes`. Returns how many bytes they took; the rest must come again.
    pub fn take(&mut self, bytes: &[u8]) -> usize {
        let (records, used) = self.progress.whole_records(bytes);
        records.into_iter().for_each(|record| self.take_record(record));
        if let Kind::Transcript(format) = &mut self.reader.kind {
            format.pause(&mut self.reader.transcript);
            self.gather(self.history);
        }
        used
    }

    pub fn take_record(&mut self, record: Record) {
        let text = hash_from(&record.bytes, 0);
        self.history = hash_from(&text.to_le_bytes(), self.history);
        Reader::take(&mut self.reader, record);
        self.gather(text);
    }

    /// Lets go of whatever was waiting for a later record.
    pub fn finish(&mut self) {
        match &mut self.reader.kind {
            Kind::Undecided(waiting) if !waiting.is_empty() => {
                let (line, text) = (waiting[0].line, FOREIGN.to_owned());
                self.items.push_back((0, Item::Note { line, text }));
            }
            Kind::Transcript(format) => format.finish(&mut self.reader.transcript),
            _ => {}
        }
        self.gather(self.history);
    }

    fn gather(&mut self, text: u64) {
        let is_transcript = self.is_transcript();
        for mut item in self.reader.transcript.items.drain(..) {
            let mut key = 0;
            if let Item::Event { event, .. } = &mut item {
                let likeness = match (&event.timestamp, &event.event_id) {
                    _ if is_transcript => likeness(event, &self.reader.transcript.part),
                    // Nothing but its place tells such a line from one like it in the next file.
                    (None, None) => self.history,
                    _ => text,
                };
                let repeats = self.repeats.entry(likeness).or_default();
                key = hash_from(&repeats.to_le_bytes(), likeness);
                *repeats += 1;
                if is_transcript || event.event_id.is_none() {
                    event.event_id = Some(format!("{key:016x}"));
                }
            }
            self.items.push_back((key, item));
        }
    }
}

struct WithIds<R> {
    records: Records<R>,
    live: Live,
}

impl<R: BufRead> Iterator for WithIds<R> {
    type Item = io::Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        let live = &mut self.live;
        while live.items.is_empty() && !live.reader.finished {
            match self.records.next() {
                Some(Ok(record)) => live.take_record(record),
                Some(Err(error)) => {
                    live.reader.finished = true;
                    return Some(Err(error));
                }
                None => {
                    live.reader.finish();
                    live.gather(live.history);
                }
            }
        }
        live.items.pop_front().map(|(_, item)| Ok(item))
    }
}

/// Leaves out sketches and places in the file, which an upgrade or a rewrite may change.
fn likeness(event: &Event, part: &str) -> u64 {
    let (id, size, output) = match &event.body {
        // In a run with no times, nothing else tells it from the one in the file before.
        Body::Compacted(_) => (Some(part), 0, 0),
        other => Live::id_and_sizes(other),
    };
    let (agent, session) = (&event.agent_id, event.session_id.as_deref().unwrap_or_default());
    let (at, cause, id) = (event.timestamp.unwrap_or_default().0, event.body.cause(), id.unwrap_or_default());
    hash(&format!("{agent}\n{session}\n{at}\n{cause}\n{id}\n{size}\n{output}"))
}
