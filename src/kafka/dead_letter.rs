//! A record that can't be used. Its headers give the cause, and the place where it can be read again.

use xxhash_rust::xxh3::xxh3_64;

use super::transport::{Incoming, Outgoing, RecordRef, Topic};

pub const CAUSE: &str = "rotwatch-cause";
pub const TOPIC: &str = "rotwatch-origin-topic";
pub const PARTITION: &str = "rotwatch-origin-partition";
pub const OFFSET: &str = "rotwatch-origin-offset";
/// Tells the record from another at the same offset of a topic that was made anew.
pub const HASH: &str = "rotwatch-origin-hash";
/// The positions of the entries that were left out of an OTLP record whose others were taken.
pub const ENTRIES: &str = "rotwatch-entries";
/// The value's true length, where it had to be cut.
pub const CUT_FROM: &str = "rotwatch-cut-from";
/// The value's true length, where it was left out.
pub const TEXT_LEFT_OUT: &str = "rotwatch-text-left-out";
/// Marks a record that is no letter. Its value selects the earlier letters that must not be resent.
pub const FORGOTTEN: &str = "rotwatch-forgotten";

/// A compressed record can unpack to more than a broker would take back.
pub(super) const VALUE_BYTES: usize = 900_000;
const KEY_BYTES: usize = 4096;
const CAUSE_CHARS: usize = 2000;

pub(super) fn of(record: Incoming, origin: &str, cause: &dyn std::fmt::Display) -> Outgoing {
    let Incoming { mut key, mut value, .. } = record;
    let mut headers = vec![
        (CAUSE, cause.to_string().chars().take(CAUSE_CHARS).collect()),
        (TOPIC, origin.to_owned()),
        (PARTITION, record.partition.to_string()),
        (OFFSET, record.offset.to_string()),
        (HASH, hash(value.as_deref()).to_string()),
    ];
    key.iter_mut().for_each(|key| key.truncate(KEY_BYTES));
    if let Some(value) = value.as_mut().filter(|value| value.len() > VALUE_BYTES) {
        headers.push((CUT_FROM, value.len().to_string()));
        value.truncate(VALUE_BYTES);
    }
    Outgoing { topic: Topic::DeadLetters, partition: None, key, value, timestamp: None, headers }
}

pub(super) fn hash(value: Option<&[u8]>) -> u64 {
    xxh3_64(value.unwrap_or_default())
}

/// Every role's letters come this way as they are committed, unless `kafka.dead_letter_text` allows text.
pub(super) fn without_text(letter: RecordRef) -> Outgoing {
    let (mut length, mut headers) = (letter.value.map(|value| value.len().to_string()), Vec::new());
    for (name, text) in letter.headers {
        match *name {
            CUT_FROM => length = Some(text.clone()),
            CAUSE => headers.push((CAUSE, without_quotation(text))),
            _ => headers.push((*name, text.clone())),
        }
    }
    headers.extend(length.map(|length| (TEXT_LEFT_OUT, length)));
    Outgoing {
        key: letter.key.map(Vec::from),
        headers,
        ..Outgoing::new(letter.topic, None, Vec::new(), None)
    }
}

/// A cause may quote the value that it found.
pub(super) fn without_quotation(cause: &str) -> String {
    match cause.split_once('"') {
        Some((before, _)) => format!("{before}(text left out)"),
        None => cause.to_owned(),
    }
}
