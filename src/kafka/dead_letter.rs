//! A record that can't be used, byte for byte, with its origin and the cause in its headers.

use super::transport::{Incoming, Outgoing, RecordRef, Topic};
use crate::formats::codec::{self, Encoding};

pub const CAUSE: &str = "rotwatch-cause";
pub const TOPIC: &str = "rotwatch-origin-topic";
pub const PARTITION: &str = "rotwatch-origin-partition";
pub const OFFSET: &str = "rotwatch-origin-offset";
/// The value's true length, where it had to be cut.
pub const CUT_FROM: &str = "rotwatch-cut-from";
/// The value's true length, where it was dropped or replaced so that no text is kept.
pub const TEXT_LEFT_OUT: &str = "rotwatch-text-left-out";

/// A compressed record can unpack to more than a broker would take back.
const VALUE_BYTES: usize = 900_000;
const KEY_BYTES: usize = 4096;
const CAUSE_CHARS: usize = 2000;

pub(super) fn of(record: Incoming, origin: &str, cause: &dyn std::fmt::Display) -> Outgoing {
    let Incoming { mut key, mut value, .. } = record;
    let mut headers = vec![
        (CAUSE, cause.to_string().chars().take(CAUSE_CHARS).collect()),
        (TOPIC, origin.to_owned()),
        (PARTITION, record.partition.to_string()),
        (OFFSET, record.offset.to_string()),
    ];
    key.iter_mut().for_each(|key| key.truncate(KEY_BYTES));
    if let Some(value) = value.as_mut().filter(|value| value.len() > VALUE_BYTES) {
        headers.push((CUT_FROM, value.len().to_string()));
        value.truncate(VALUE_BYTES);
    }
    Outgoing { topic: Topic::DeadLetters, partition: None, key, value, timestamp: None, headers }
}

/// The dead letter with no text in it, or None for any other record. Every role's letters come
/// this way as they are committed, unless `kafka.dead_letter_text` allows text.
pub(super) fn without_text(letter: RecordRef) -> Option<Outgoing> {
    let value = letter.value.filter(|value| letter.topic == Topic::DeadLetters && !value.is_empty())?;
    let (mut length, mut headers) = (value.len().to_string(), Vec::new());
    for (name, text) in letter.headers {
        match *name {
            CUT_FROM => length.clone_from(text),
            CAUSE => headers.push((CAUSE, without_quotation(text))),
            _ => headers.push((*name, text.clone())),
        }
    }
    headers.push((TEXT_LEFT_OUT, length));
    // An event that was only refused scores the same without its text, so it can still be resent.
    // In anything else there is no telling which part is text.
    let event = codec::decode_event(value).ok().map(|event| Encoding::Json.event(&event));
    let value = event.filter(|event| event.len() <= VALUE_BYTES);
    Some(Outgoing {
        key: letter.key.map(Vec::from),
        headers,
        ..Outgoing::new(letter.topic, None, Vec::new(), value)
    })
}

/// A cause may quote the value that it found.
fn without_quotation(cause: &str) -> String {
    match cause.split_once('"') {
        Some((before, _)) => format!("{before}(text left out)"),
        None => cause.to_owned(),
    }
}
