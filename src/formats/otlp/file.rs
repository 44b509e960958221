//! Files of OTLP. Spans are written as they end, so a file is read whole and then put in order.

use std::io::{self, BufRead, Cursor, Read};

use super::values::NANOS_PER_MS;
use super::{Encoding, Entry, Linker, Settings, map, protobuf};
use crate::domain::event::Body;
use crate::domain::units::Timestamp;
use crate::formats::codec::json_stream::{RECORD_BYTES, Records, too_long};
use crate::formats::codec::{BadRecord, json};
use crate::formats::item::{Item, Items};

/// How JSON begins, in lower case and without spaces, underscores and square brackets.
const OPENINGS: &[&str] = &[
    r#"{"resourcespans""#,
    r#"{"resourcelogs""#,
    r#"{"resourcemetrics""#,
    r#"{"batches":{"resource""#,
    r#"{"batches":{"scopespans""#,
    r#"{"batches":{"instrumentationlibraryspans""#,
    r#"{"batches":{"schemaurl""#,
    r#"{"trace":{"resourcespans""#,
];
/// Past this much blank space, a file is taken to be something else.
const MOST_PEEKED: usize = 4096;

/// The items of `input`, which goes to `otherwise` if it isn't OTLP.
pub fn read_or<'a, I: Iterator<Item = io::Result<Item>> + 'a>(
    input: impl BufRead + 'a,
    settings: &Settings,
    otherwise: impl FnOnce(Box<dyn BufRead + 'a>) -> I,
) -> Items<'a> {
    let items = detect(input).and_then(|(layout, input)| match layout {
        Some(layout) => Ok(Box::new(layout.read(input, settings)?.into_iter().map(Ok)) as Items),
        None => Ok(Box::new(otherwise(Box::new(input)))),
    });
    items.unwrap_or_else(|error| Box::new([Err(error)].into_iter()))
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Framing {
    Json,
    Protobuf,
    /// The Collector's file exporter puts a length of four bytes before each request.
    Framed,
}

/// The layout of `input` if it is OTLP, and all of `input`. It waits for no more bytes than it needs.
fn detect(mut input: impl BufRead) -> io::Result<(Option<Framing>, impl BufRead)> {
    let mut start = Vec::new();
    let layout = loop {
        let more = input.fill_buf()?;
        let count = more.len().min(MOST_PEEKED);
        start.extend(&more[..count]);
        input.consume(count);
        match Framing::of(&start) {
            Err(TooEarly) if count > 0 && start.len() < MOST_PEEKED => {}
            layout => break layout.unwrap_or(None),
        }
    };
    Ok((layout, Cursor::new(start).chain(input)))
}

pub fn begins(start: &[u8]) -> bool {
    matches!(Framing::of(&start[..start.len().min(MOST_PEEKED)]), Ok(Some(_)))
}

struct TooEarly;

impl Framing {
    fn of(start: &[u8]) -> Result<Option<Self>, TooEarly> {
        if protobuf::may_begin(start) {
            return Ok(Some(Self::Protobuf));
        }
        let text = json::as_utf8(start);
        let letters = text.iter().filter(|byte| !byte.is_ascii_whitespace() && !b"_[".contains(byte));
        let letters = Vec::from_iter(letters.map(u8::to_ascii_lowercase));
        match start {
            [0..=8, _, _, _, protobuf::FIRST_FIELD, ..] => Ok(Some(Self::Framed)),
            _ if OPENINGS.iter().any(|opening| letters.starts_with(opening.as_bytes())) => {
                Ok(Some(Self::Json))
            }
            _ if OPENINGS.iter().any(|opening| opening.as_bytes().starts_with(&letters)) => Err(TooEarly),
            [protobuf::FIRST_FIELD, ..]
                if start.len() < protobuf::TELLING_BYTES && !start.ends_with(b"}\n") =>
            {
                Err(TooEarly)
            }
            _ if start.len() < 5 => Err(TooEarly),
            _ => Ok(None),
        }
    }

    /// In protobuf, an item's `line` is the number of its request.
    fn read(self, input: impl BufRead, settings: &Settings) -> io::Result<Vec<Item>> {
        let mut found = Found::default();
        match self {
            Self::Json => {
                for record in Records::new(input) {
                    let record = record?;
                    match record.checked().and_then(|bytes| Encoding::Json.decode(bytes)) {
                        Err(_) if record.cut_short && !found.entries.is_empty() => {
                            found.unfinished(record.line)
                        }
                        request => found.add(record.line, request),
                    }
                }
            }
            Self::Protobuf => {
                let bytes = read_up_to(input, RECORD_BYTES + 1)?;
                found.add(
                    1,
                    if bytes.len() > RECORD_BYTES { Err(too_long()) } else { protobuf::decode(&bytes) },
                );
            }
            Self::Framed => found.add_framed(input)?,
        }
        Ok(found.into_items(settings))
    }
}

fn read_up_to(input: impl Read, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(most as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[derive(Default)]
struct Found {
    entries: Vec<Entry>,
    /// One for each entry.
    lines: Vec<usize>,
    items: Vec<Item>,
}

impl Found {
    fn add(&mut self, line: usize, request: Result<Vec<Entry>, BadRecord>) {
        match request {
            Ok(entries) => self.entries.extend(entries),
            Err(why) => self.items.push(Item::Bad { line, why }),
        }
        self.lines.resize(self.entries.len(), line);
    }

    fn add_framed(&mut self, mut input: impl BufRead) -> io::Result<()> {
        let mut number = 0;
        while !input.fill_buf()?.is_empty() {
            number += 1;
            let length =
                read_up_to(&mut input, 4)?.try_into().map(|bytes| u32::from_be_bytes(bytes) as usize);
            match length {
                Ok(length) if length > RECORD_BYTES => {
                    self.add(number, Err(too_long()));
                    io::copy(&mut input.by_ref().take(length as u64), &mut io::sink())?;
                }
                Ok(length) => match read_up_to(&mut input, length)? {
                    request if request.len() == length => self.add(number, protobuf::decode(&request)),
                    _ => self.unfinished(number),
                },
                Err(_) => self.unfinished(number),
            }
        }
        Ok(())
    }

    fn unfinished(&mut self, line: usize) {
        self.items.push(Item::Note { line, text: "the last request is unfinished, and was left out".into() });
    }

    fn into_items(self, settings: &Settings) -> Vec<Item> {
        let Self { entries, lines, mut items } = self;
        let mut mapped = map(&entries, settings);
        let mut linker = Linker::default();
        for (at, span) in std::mem::take(&mut mapped.spans) {
            let now = Timestamp((span.end / NANOS_PER_MS) as i64);
            mapped.events.extend(linker.link(span, now).into_iter().map(|event| (at, event)));
        }
        let mut note = |text: String| items.push(Item::Note { line: 1, text });
        if mapped.unrelated > 0 {
            let (unrelated, all) = (mapped.unrelated, entries.len());
            note(format!("{unrelated} of {all} spans and log records are unrelated or repeat another"));
        }
        if !mapped.events.iter().any(|(_, event)| matches!(event.body, Body::LlmCall(_))) {
            note("this telemetry has no model call with token counts".into());
        }
        let bad = mapped.rejected.into_iter().map(|(at, why)| Item::Bad { line: lines[at], why });
        let events =
            mapped.events.into_iter().map(|(at, event)| Item::Event { line: lines[at], event: event.into() });
        items.into_iter().chain(bad).chain(events).collect()
    }
}
