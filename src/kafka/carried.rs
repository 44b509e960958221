//! An event that was waiting when `rotwatch grow` gave its agent a new partition.
//!
//! Written to the events topic again, it would come after the agent's later events. So it waits in the
//! new partition's state, without its text, and is scored before anything else there.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::dead_letter::{self, VALUE_BYTES};
use super::key_hash;
use super::transport::{Incoming, Offset, PartitionId};
use crate::domain::units::Timestamp;
use crate::formats::codec::{self, Encoding, WriterSchema};
use crate::formats::embedding;
use crate::formats::otlp::span;

#[derive(Serialize, Deserialize)]
pub struct CarriedEvent {
    /// Of the key that places it, in case the partitions grow again.
    pub key_hash: i32,
    /// Where it is on the events topic, and what a dead letter would say of it.
    partition: PartitionId,
    offset: Offset,
    pub original_hash: u64,
    appended_at: Option<Timestamp>,
    #[serde(with = "serde_bytes")]
    key: Vec<u8>,
    #[serde(with = "serde_bytes")]
    value: Vec<u8>,
}

impl CarriedEvent {
    pub const PREFIX: &[u8] = b"event ";

    pub fn new(record: &Incoming, schema: Option<&WriterSchema>) -> Result<Self> {
        let original = record.value.as_deref().unwrap_or_default();
        let (key, value) = match span::decode(original) {
            Some(spans) => spans.map(|_| (record.key.clone().unwrap_or_default(), original.to_vec()))?,
            None => {
                let event = codec::decode_event_with(original, schema, embedding::model())?;
                (event.agent_id.clone().into_bytes(), Encoding::Json.event(&event))
            }
        };
        ensure!(
            key.len() + value.len() < VALUE_BYTES,
            "it was too large to move to its agent's new partition"
        );
        let Incoming { partition, offset, appended_at, .. } = *record;
        let original_hash = dead_letter::hash(Some(original));
        Ok(Self { key_hash: key_hash(&key), partition, offset, original_hash, appended_at, key, value })
    }

    /// Keys sort by arrival, which merges the events that one agent has in several partitions. One that
    /// was forwarded arrived before its place on the topic says, and before any that is yet to be forwarded.
    pub fn state_key(record: &Incoming, appended: Timestamp) -> Vec<u8> {
        let time = record.first_arrival.unwrap_or(appended).0.max(0).to_be_bytes();
        let (partition, offset) = (record.partition.to_be_bytes(), record.offset.to_be_bytes());
        [Self::PREFIX, &time, &[u8::from(!record.forwarded)], &partition, &offset].concat()
    }

    pub fn into_record(self) -> Incoming {
        let Self { partition, offset, appended_at, key, value, .. } = self;
        Incoming { partition, offset, appended_at, key: Some(key), value: Some(value), ..Incoming::default() }
    }
}
