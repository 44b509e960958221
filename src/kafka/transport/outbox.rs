//! A worker's output since its last commit, in one buffer that is used again and again.
//!
//! It is kept through an abort and sent again, so the engine never has to undo anything.

use std::ops::Range;

use super::record::{Outgoing, PartitionId, RecordRef};

/// What a record costs besides its key and value, here and in librdkafka.
const RECORD_BYTES: usize = 200;

#[derive(Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    /// Each with the input partition that it came from.
    records: Vec<(PartitionId, Outgoing<Range<usize>>)>,
}

impl Outbox {
    /// About how much memory it would take with `more` records.
    pub fn bytes_with(&self, more: usize) -> usize {
        self.bytes.len() + (self.records.len() + more) * RECORD_BYTES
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

    /// Moves `later`'s records to the end of these.
    pub fn append(&mut self, later: &mut Self) {
        let shift = self.bytes.len();
        self.bytes.append(&mut later.bytes);
        for (from, mut record) in later.records.drain(..) {
            for span in record.key.iter_mut().chain(&mut record.value) {
                *span = span.start + shift..span.end + shift;
            }
            self.records.push((from, record));
        }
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
