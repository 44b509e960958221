//! A worker's output since its last commit, in one buffer that is used again and again.
//!
//! It is kept through an abort and sent again, so the engine never has to undo anything.

use std::collections::BTreeMap;
use std::ops::Range;

use super::record::{Outgoing, PartitionId, RecordRef};

/// What a record costs besides its key and value, here and in librdkafka.
const RECORD_BYTES: usize = 200;
/// Somewhat less than librdkafka puts in one request for a partition.
const REQUEST_BYTES: usize = 950_000;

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

    /// The records in rounds, each of which fits in one request for a partition. What an input partition
    /// gave one topic stays in order. librdkafka sends a second request only once the first is
    /// answered, and if it has the records sooner it spins for all that time.
    pub fn rounds(&self) -> Vec<Vec<RecordRef<'_>>> {
        let (mut rounds, mut totals) = (Vec::new(), BTreeMap::<_, usize>::new());
        for (from, record) in &self.records {
            let record = record.lend_by(|span| &self.bytes[span.clone()]);
            let total = totals.entry((from, record.topic)).or_default();
            *total += record.bytes() + RECORD_BYTES;
            let round = *total / REQUEST_BYTES;
            rounds.resize_with(rounds.len().max(round + 1), Vec::new);
            rounds[round].push(record);
        }
        rounds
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::Topic;

    #[test]
    fn partitions_share_rounds_and_each_keeps_its_order() {
        let mut outbox = Outbox::default();
        for (from, topic, keys) in
            [(0, Topic::Reports, "abcde"), (0, Topic::State, "fgh"), (1, Topic::Reports, "ijk")]
        {
            for key in keys.bytes() {
                outbox.push_copy(from, Outgoing::new(topic, None, vec![key], Some(vec![0; 400_000])));
            }
        }
        let keys =
            |round: &Vec<RecordRef>| String::from_iter(round.iter().map(|it| it.key.unwrap()[0] as char));
        assert_eq!(Vec::from_iter(outbox.rounds().iter().map(keys)), ["abfgij", "cdhk", "e"]);
    }
}
