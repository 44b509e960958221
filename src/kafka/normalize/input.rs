//! The consumer of the Collector's topics. They are the Collector's, so it never creates them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rdkafka::consumer::{Consumer, ConsumerGroupMetadata};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset as At, TopicPartitionList};

use crate::kafka::Cluster;
use crate::kafka::consumer::{GroupConsumer, ReadFrom, TopicPartition};
use crate::kafka::transport::{Incoming, Polled};
use crate::observe::Heartbeat;

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Input {
    consumer: GroupConsumer,
    missing: Vec<String>,
    /// Topics that we have said we can't use.
    refused: BTreeSet<String>,
    /// Read past what is committed. Their records are skipped until they have been rewound.
    ahead: BTreeSet<TopicPartition>,
}

impl Input {
    pub fn new(cluster: &Cluster, topics: &[String], heartbeat: Arc<Heartbeat>) -> Result<Self> {
        Ok(Self {
            consumer: GroupConsumer::new(cluster, super::GROUP, ReadFrom::CommittedOrEarliest, heartbeat)?,
            missing: Vec::from_iter(BTreeSet::from_iter(topics.iter().cloned())),
            refused: BTreeSet::new(),
            ahead: BTreeSet::new(),
        })
    }

    /// The missing topics that are there now.
    pub fn appeared(&mut self) -> KafkaResult<Vec<String>> {
        let mut appeared = Vec::new();
        for name in &self.missing {
            let metadata = self.consumer.client.fetch_metadata(Some(name), TIMEOUT)?;
            let Some(topic) = metadata.topics().first() else { continue };
            match topic.error().map(RDKafkaErrorCode::from) {
                None if !topic.partitions().is_empty() => appeared.push(name.clone()),
                // Brokers with access lists give this for a topic that doesn't exist, too.
                Some(
                    code @ (RDKafkaErrorCode::TopicAuthorizationFailed | RDKafkaErrorCode::InvalidTopic),
                ) if self.refused.insert(name.clone()) => {
                    tracing::warn!("not reading {name} of otlp.topics: {code}");
                }
                _ => {}
            }
        }
        Ok(appeared)
    }

    pub fn add(&mut self, topics: Vec<String>) -> Result<()> {
        tracing::info!("reading OTLP from {}", topics.join(" and "));
        self.missing.retain(|name| !topics.contains(name));
        self.consumer.subscribe(&topics)
    }

    /// The only call in which partitions come and go.
    pub fn poll(&mut self, wait: Duration) -> Result<Polled> {
        self.consumer.poll(wait)
    }

    pub fn has_nothing(&self) -> bool {
        self.consumer.assignment().is_ok_and(|held| held.is_empty())
    }

    pub fn group(&self) -> Option<ConsumerGroupMetadata> {
        self.consumer.membership()
    }

    /// What was read from `sources` is not known to be committed.
    pub fn abandon(&mut self, sources: impl IntoIterator<Item = TopicPartition>) {
        self.ahead.extend(sources);
    }

    pub fn is_in_step(&self, record: &Incoming) -> bool {
        !self.ahead.iter().any(|(name, partition)| **name == *record.topic && *partition == record.partition)
    }

    /// Seeks abandoned partitions to their committed offsets, where the brokers are ready for that.
    /// They withhold an offset while a transaction that holds one is undecided.
    pub fn rewind(&mut self) {
        if self.ahead.is_empty() {
            return;
        }
        let Ok(held) = self.consumer.assignment() else { return };
        // One that comes back to us starts from its committed offset anyway.
        self.ahead.retain(|source| held.contains(source));
        let mut asked = TopicPartitionList::new();
        self.ahead.iter().for_each(|(topic, partition)| _ = asked.add_partition(topic, *partition));
        if asked.count() == 0 {
            return;
        }
        let Ok(committed) = self.consumer.client.committed_offsets(asked, TIMEOUT) else { return };
        for answer in committed.elements().iter().filter(|answer| answer.error().is_ok()) {
            let to = if answer.offset() == At::Invalid { At::Beginning } else { answer.offset() };
            if self.consumer.seek(answer.topic(), answer.partition(), to).is_ok() {
                self.ahead.remove(&(answer.topic().to_owned(), answer.partition()));
            }
        }
    }
}
