//! A worker's output since its last commit, in one buffer that is used again and again.
//!
//! It is kept through an abort and sent again, so the engine never has to undo anything.

use std::ops::Range;

use super::transport::{Outgoing, PartitionId, RecordRef};

#[derive(Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    /// Each with the input partition that it came from.
    records: Vec<(PartitionId, Outgoing<Range<usize>>)>,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Stores a key or a value, for a record that is yet to be pushed.
    pub fn write(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Range<usize> {
        let start = self.bytes.len();
        write(&mut self.bytes);
        start..self.bytes.len()
    }

    pub fn copy(&mut self, part: &[u8]) -> Range<usize> {
        self.write(|bytes| bytes.extend_from_slice(part))
    }

    pub fn push(&mut self, from: PartitionId, record: Outgoing<Range<usize>>) {
        self.records.push((from, record));
    }

    pub fn push_copy(&mut self, from: PartitionId, record: Outgoing) {
        let Outgoing { topic, partition, key, value, timestamp, headers } = record;
        let [key, value] = [key, value].map(|part| Some(self.copy(&part?)));
        self.push(from, Outgoing { topic, partition, key, value, timestamp, headers });
    }

    pub fn records(&self) -> impl Iterator<Item = RecordRef<'_>> {
        self.records.iter().map(|(_, record)| record.lend_by(|span| &self.bytes[span.clone()]))
    }

    pub fn forget(&mut self, partition: PartitionId) {
        self.records.retain(|(from, _)| *from != partition);
        if self.records.is_empty() {
            self.clear();
        }
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.records.clear();
    }
}
