//! What one transaction of the `normalize` role writes.

use std::collections::BTreeMap;

use anyhow::Result;
use rdkafka::{Offset as At, TopicPartitionList};

use crate::domain::units::Timestamp;
use crate::formats::codec::{self, BadRecord};
use crate::formats::otlp::{self, Encoding, Settings, Span, span};
use crate::kafka::consumer::TopicPartition;
use crate::kafka::dead_letter;
use crate::kafka::transport::{Incoming, Offset, Outgoing, RecordRef, Topic};
use crate::observe::{Counter, Stats};

/// These keep a transaction far inside its timeout.
const MOST_RECORDS: usize = 10_000;
const MOST_BYTES: usize = 16 << 20;
/// Entries that a dead letter names. With more left out, it stands for the whole record.
const MOST_LISTED: usize = 10_000;

#[derive(Default)]
pub struct Batch {
    /// Where to go on reading.
    pub offsets: BTreeMap<TopicPartition, Offset>,
    output: Vec<(Option<Timestamp>, Outgoing)>,
    spans: Vec<Span>,
    bytes: usize,
    unrelated: usize,
    /// Where each dead letter came from, and why.
    causes: Vec<String>,
}

impl Batch {
    /// A record with a bad span becomes a dead letter, and its other spans go on.
    pub fn take(&mut self, topic: String, record: Incoming, settings: &Settings) {
        self.take_entries(topic, record, settings, |_| true);
    }

    /// As `take`, for the entries at the positions that are `wanted`.
    pub fn take_entries(
        &mut self,
        topic: String,
        record: Incoming,
        settings: &Settings,
        wanted: impl Fn(usize) -> bool,
    ) {
        let source = (topic, record.partition);
        self.offsets.insert(source.clone(), record.offset + 1);
        let value = record.value.as_deref().unwrap_or_default();
        let mut left_out = Vec::new();
        let taken = Encoding::of(value).decode(value).and_then(|entries| {
            let mut mapped = otlp::map(&entries, settings);
            mapped.spans.retain(|(position, _)| wanted(*position));
            mapped.events.retain(|(position, _)| wanted(*position));
            mapped.rejected.retain(|(position, _)| wanted(*position));
            left_out.extend(mapped.rejected.iter().map(|(position, _)| position.to_string()));
            self.unrelated += mapped.unrelated;
            // Their own size is known only once they are sorted and encoded.
            self.bytes += if mapped.spans.is_empty() { 0 } else { value.len() };
            self.spans.extend(mapped.spans.into_iter().map(|(_, span)| span));
            for (_, event) in mapped.events {
                let value = codec::Encoding::Json.event(&event);
                self.push(
                    event.timestamp,
                    Outgoing::new(Topic::Events, None, event.agent_id.into(), Some(value)),
                );
            }
            let (rejected, all) = (mapped.rejected.len(), entries.len());
            mapped.rejected.first().map_or(Ok(()), |(_, first)| {
                Err(BadRecord::new(format!("{rejected} of its {all} entries were left out; {first}")))
            })
        });
        if let Err(cause) = taken {
            self.causes.push(format!(
                "{} partition {} offset {}: {}",
                source.0,
                source.1,
                record.offset,
                dead_letter::without_quotation(&cause.to_string())
            ));
            let mut letter = dead_letter::of(record, &source.0, &cause);
            if (1..=MOST_LISTED).contains(&left_out.len()) {
                letter.headers.push((dead_letter::ENTRIES, left_out.join(",")));
            }
            self.push(None, letter);
        }
    }

    fn push(&mut self, time: Option<Timestamp>, record: Outgoing) {
        self.bytes += record.bytes();
        self.output.push((time, record));
    }

    pub fn is_full(&self) -> bool {
        self.output.len() + self.spans.len() >= MOST_RECORDS || self.bytes >= MOST_BYTES
    }

    /// In order of time, since the Collector spreads one agent's spans over partitions.
    pub fn records(&mut self) -> impl Iterator<Item = RecordRef<'_>> {
        self.spans.sort_by_key(|span| span.end);
        for (key, value) in span::encode(&std::mem::take(&mut self.spans)) {
            self.push(None, Outgoing::new(Topic::Events, None, key.into(), Some(value)));
        }
        self.output.sort_by_key(|(time, _)| (time.is_none(), *time));
        self.output.iter().map(|(_, record)| record.lend())
    }

    pub fn offset_list(&self) -> Result<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for ((topic, partition), next) in &self.offsets {
            list.add_partition_offset(topic, *partition, At::Offset(*next))?;
        }
        Ok(list)
    }

    /// Call it once the batch is committed.
    pub fn count(&self, stats: &Stats) {
        stats.add(Counter::Commits, 1);
        stats.add(Counter::Unrelated, self.unrelated as u64);
        for cause in &self.causes {
            stats.add(Counter::DeadLetters, 1);
            // Ever more seldom, so that a flood of them doesn't become one in the log.
            let so_far = stats.get(Counter::DeadLetters);
            if so_far.is_power_of_two() {
                tracing::warn!(so_far, "dead letter: {cause}");
            }
        }
    }
}
