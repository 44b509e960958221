//! OpenTelemetry spans and log records into events.
//!
//! `map` reads one request, keeps nothing, and digests all text. A coding agent's telemetry says whose each
//! call is, and becomes events at once. A framework's becomes spans, which a `Linker` gives to their agents.

mod conventions;
mod copies;
mod entry;
mod envelope;
mod file;
mod json;
mod link;
mod mapping;
mod messages;
mod protobuf;
mod settings;
pub mod span;
#[cfg(test)]
mod tests;
mod tree;
mod values;

pub use entry::Entry;
pub use file::{begins, read_or};
pub use link::Linker;
pub use mapping::{Mapped, map};
pub use settings::Settings;
pub use span::Span;

use crate::formats::codec::{self, BadRecord};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    Protobuf,
    Json,
}

impl Encoding {
    /// Protobuf starts with a newline, and its next byte may be a bracket.
    pub fn of(bytes: &[u8]) -> Self {
        let text = codec::json::as_utf8(bytes);
        let is_json = matches!(text.trim_ascii_start(), [b'{' | b'[', ..]) && !protobuf::may_begin(bytes);
        if is_json { Self::Json } else { Self::Protobuf }
    }

    /// Reads one export request, of traces or of logs.
    pub fn decode(self, bytes: &[u8]) -> Result<Vec<Entry>, BadRecord> {
        match self {
            Self::Protobuf => protobuf::decode(bytes),
            Self::Json => json::decode(bytes),
        }
    }
}
