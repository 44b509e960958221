//! What the Kafka client alone costs: a transactional loop that looks at nothing it reads.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseRecord, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::cluster::{self, Cluster, PARTITIONS, Settings, TIMEOUT, Writer};

const COMMIT_INTERVAL: Duration = Duration::from_millis(100);
/// Of each partition's real bytes, at least this many are kept. No record is larger.
const SAMPLE_BYTES: usize = 1 << 20;

// rotwatch's own, from `clients.rs` and `transactions.rs` in `src/kafka`. Its scorer makes smaller fetches, which cost more.
const CONSUMER: Settings = &[
    ("session.timeout.ms", "6000"),
    ("heartbeat.interval.ms", "1000"),
    ("fetch.queue.backoff.ms", "10"),
    ("fetch.wait.max.ms", "100"),
    ("queued.max.messages.kbytes", "16384"),
    ("isolation.level", "read_committed"),
    ("enable.auto.commit", "false"),
    ("group.protocol", "classic"),
    ("partition.assignment.strategy", "cooperative-sticky"),
];
const PRODUCER: Settings = &[
    ("queue.buffering.max.kbytes", "65536"),
    ("transaction.timeout.ms", "10000"),
    ("message.timeout.ms", "10000"),
    ("linger.ms", "500"),
    ("retry.backoff.ms", "5"),
];

#[derive(clap::Args)]
pub struct Floor {
    events: String,
    /// The prefix of the run to imitate
    like: String,
    /// The prefix of this run's topics and group
    prefix: String,
}

impl Floor {
    pub fn run(&self, cluster: &Cluster) -> Result<()> {
        let mut outputs = Vec::new();
        for kind in ["reports", "state"] {
            let mut scripts = Vec::from_iter((0..PARTITIONS).map(|_| Script::default()));
            cluster.read_all(&format!("{}.{kind}", self.like), |record| {
                scripts[record.partition() as usize].learn(record);
                Ok(())
            })?;
            outputs.push((format!("{}.{kind}", self.prefix), scripts));
        }

        let group = format!("{}.score", self.prefix);
        let writer = cluster.writer(&[PRODUCER, &[("transactional.id", &group)]].concat())?;
        writer.0.init_transactions(TIMEOUT)?;
        let own = [("group.id", group.as_str()), ("auto.offset.reset", "earliest")];
        let reader: BaseConsumer = cluster.config(&[CONSUMER, &own].concat()).create()?;
        let ends = cluster::ends(&reader, &self.events)?;
        reader.subscribe(&[&self.events])?;

        let mut next_offsets = vec![0; ends.len()];
        loop {
            let (before, deadline) = (next_offsets.clone(), Instant::now() + COMMIT_INTERVAL);
            let mut begun = false;
            while let Some(wait) = deadline.checked_duration_since(Instant::now()) {
                let Some(event) = reader.poll(wait).transpose()? else { continue };
                if !std::mem::replace(&mut begun, true) {
                    writer.0.begin_transaction()?;
                }
                let (partition, next) = (event.partition() as usize, event.offset() + 1);
                next_offsets[partition] = next;
                for (topic, scripts) in &mut outputs {
                    let script = &mut scripts[partition];
                    let due = script.sizes.len() * next as usize / ends[partition] as usize;
                    while script.played < due {
                        writer.send(script.play(topic).partition(event.partition()))?;
                    }
                }
            }
            if begun {
                self.commit(&writer, &reader, &before, &next_offsets)?;
            }
        }
    }

    fn commit(&self, writer: &Writer, reader: &BaseConsumer, before: &[i64], after: &[i64]) -> Result<()> {
        let mut offsets = TopicPartitionList::new();
        for (partition, (_, next)) in (0..).zip(before.iter().zip(after)).filter(|(_, (old, new))| old != new)
        {
            offsets.add_partition_offset(&self.events, partition, Offset::Offset(*next))?;
        }
        writer.flush()?;
        let group = reader.group_metadata().context("the consumer has no group")?;
        writer.0.send_offsets_to_transaction(&offsets, &group, TIMEOUT)?;
        Ok(writer.0.commit_transaction(TIMEOUT)?)
    }
}

/// One partition's output: every record's size, and real bytes to cut them from, so that they compress alike.
#[derive(Default)]
struct Script {
    /// Of the key, and of the value unless it is a tombstone.
    sizes: Vec<(u32, Option<u32>)>,
    sample: Vec<u8>,
    played: usize,
    cut_at: usize,
}

impl Script {
    fn learn(&mut self, record: &impl Message) {
        let (key, value) = (record.key().unwrap_or_default(), record.payload());
        self.sizes.push((key.len() as u32, value.map(|value| value.len() as u32)));
        self.sample.extend_from_slice(key);
        self.sample.extend_from_slice(value.unwrap_or_default());
        if self.sample.len() > 2 * SAMPLE_BYTES {
            self.sample.drain(..self.sample.len() - SAMPLE_BYTES);
        }
    }

    fn play<'a>(&'a mut self, topic: &'a str) -> BaseRecord<'a, [u8], [u8]> {
        let (key_bytes, value_bytes) = self.sizes[self.played];
        let length = (key_bytes + value_bytes.unwrap_or(0)) as usize;
        let start = if self.cut_at + length > self.sample.len() { 0 } else { self.cut_at };
        (self.played, self.cut_at) = (self.played + 1, start + length);
        let (key, value) = self.sample[start..self.cut_at].split_at(key_bytes as usize);
        BaseRecord { key: Some(key), payload: value_bytes.map(|_| value), ..BaseRecord::to(topic) }
    }
}
