//! A record that can't be used, byte for byte, with its origin and the cause in its headers.

use super::log::{Incoming, Outgoing, Topic};

pub const CAUSE: &str = "rotwatch-cause";
pub const TOPIC: &str = "rotwatch-origin-topic";
pub const PARTITION: &str = "rotwatch-origin-partition";
pub const OFFSET: &str = "rotwatch-origin-offset";
/// The value's true length, where it had to be cut.
pub const CUT_FROM: &str = "rotwatch-cut-from";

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
