//! The transcripts that agents write, each read into events.

#[cfg(test)]
mod agents_tests;
mod atif;
mod claude_code;
pub mod codex;
mod codex_exec;
mod gemini_cli;
#[cfg(test)]
mod harness_tests;
mod held;
mod messages;
mod opencode;
mod pi;
pub mod transcript;
mod turns;

use serde_json::Value;

pub use atif::continued;
pub use transcript::{FIXED_TIME, Format, Transcript};

/// Gives a reader if a record is in its format.
type Detector = fn(&Value) -> Option<Box<dyn Format>>;

/// To add a transcript format, write its reader and list it here. The last two take the most, so they come last.
const FORMATS: &[Detector] = &[
    atif::detect,
    codex::detect,
    codex_exec::detect,
    gemini_cli::detect,
    opencode::detect,
    pi::detect,
    messages::detect,
    claude_code::detect,
];

/// A reader for the format that `record` is in.
pub fn detect(record: &Value) -> Option<Box<dyn Format>> {
    FORMATS.iter().find_map(|detect| detect(record))
}
