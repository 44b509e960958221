//! Records as they are read and written, and the headers that we give them.

use std::sync::Arc;

use crate::domain::units::Timestamp;

pub type PartitionId = i32;
pub type Offset = i64;

#[derive(Debug, Clone, Default)]
pub struct Incoming {
    pub topic: Arc<str>,
    pub partition: PartitionId,
    pub offset: Offset,
    /// When the broker appended it, if the topic records that.
    pub appended_at: Option<Timestamp>,
    /// Its time, whether the broker or its producer gave it.
    pub timestamp: Option<Timestamp>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub forwarded: bool,
    /// Set on the last event of a request for advice.
    pub ask: Option<Ask>,
    /// For one that was forwarded, when it reached the partition that it came from.
    pub first_arrival: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Events,
    Reports,
    State,
    DeadLetters,
    /// Never written in a transaction.
    Answers,
}

pub type Header = (&'static str, String);

#[derive(Debug, Clone, Copy)]
pub struct Outgoing<Bytes = Vec<u8>, Headers = Vec<Header>> {
    pub topic: Topic,
    /// None leaves it to the key.
    pub partition: Option<PartitionId>,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub timestamp: Option<Timestamp>,
    pub headers: Headers,
}

/// A record as a transaction takes it.
pub type RecordRef<'a> = Outgoing<&'a [u8], &'a [Header]>;

/// Marks an event that has been sent on to its agent's partition.
pub const FORWARDED: &str = "rotwatch-forwarded";
/// Goes with `FORWARDED`, and gives the first arrival in milliseconds.
pub const FIRST_ARRIVAL: &str = "rotwatch-first-arrival";
/// Marks a report that holds a trigger.
pub const TRIGGER: &str = "trigger";

impl<Bytes> Outgoing<Bytes> {
    pub fn new(topic: Topic, partition: Option<PartitionId>, key: Bytes, value: Option<Bytes>) -> Self {
        Self { topic, partition, key: Some(key), value, timestamp: None, headers: Vec::new() }
    }

    pub fn lend_by<'a>(&'a self, find: impl Fn(&'a Bytes) -> &'a [u8]) -> RecordRef<'a> {
        let Self { topic, partition, ref key, ref value, timestamp, ref headers } = *self;
        let [key, value] = [key, value].map(|part| part.as_ref().map(&find));
        RecordRef { topic, partition, key, value, timestamp, headers }
    }
}

impl<Bytes: AsRef<[u8]>, Headers> Outgoing<Bytes, Headers> {
    pub fn bytes(&self) -> usize {
        [&self.key, &self.value].into_iter().flatten().map(|part| part.as_ref().len()).sum()
    }
}

impl RecordRef<'_> {
    pub fn into_owned(self) -> Outgoing {
        let Self { topic, partition, key, value, timestamp, headers } = self;
        let [key, value] = [key, value].map(|part| part.map(Vec::from));
        Outgoing { topic, partition, key, value, timestamp, headers: headers.to_vec() }
    }
}

impl Outgoing {
    pub fn lend(&self) -> RecordRef<'_> {
        self.lend_by(Vec::as_slice)
    }
}

/// A header that asks for advice once its event has been scored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ask {
    /// The key of the answer.
    pub id: u64,
    pub fingerprint: u64,
}

impl Ask {
    pub const HEADER: &str = "rotwatch-ask";

    pub fn encode(self) -> String {
        format!("{}:{}", self.id, self.fingerprint)
    }

    pub fn decode(header: &[u8]) -> Option<Self> {
        let (id, fingerprint) = str::from_utf8(header).ok()?.split_once(':')?;
        Some(Self { id: id.parse().ok()?, fingerprint: fingerprint.parse().ok()? })
    }
}
