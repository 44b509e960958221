//! The values that spans and log records are made of.

use serde_json::{Map, Value};

pub type Attributes = Map<String, Value>;
/// Since the epoch. Zero is no time.
pub type Nanos = u64;

pub const NANOS_PER_MS: u64 = 1_000_000;

/// Something that a span noted while it ran.
pub struct SpanEvent {
    pub name: String,
    pub attributes: Attributes,
}
