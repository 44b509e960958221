//! What the harness reads of a report.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context as _, Result};
use rdkafka::Message;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Report<'a> {
    pub agent_id: &'a str,
    session_id: &'a str,
    sequence: u32,
    cause: &'a str,
}

impl<'a> Report<'a> {
    pub fn read(record: &'a impl Message) -> Result<Self> {
        parse(record)
    }

    /// The same for every scorer's report on one event.
    pub fn id(&self) -> u64 {
        hash((self.agent_id, self.session_id, self.sequence))
    }

    pub fn is_of_a_call(&self) -> bool {
        self.cause == "llm_call"
    }
}

pub fn parse<'a, T: Deserialize<'a>>(record: &'a impl Message) -> Result<T> {
    serde_json::from_slice(record.payload().unwrap_or_default()).context("expected a report in JSON")
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
