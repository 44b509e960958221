//! The consumer of the Collector's topics. They are the Collector's, so it never creates them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context as _, Result};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, ConsumerGroupMetadata, Rebalance};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use rdkafka::{Message, Offset as At, TopicPartitionList};

use crate::kafka::Cluster;
use crate::kafka::broker::survive;
use crate::kafka::clients::{self, incoming, membership};
use crate::kafka::transport::{Incoming, PartitionId};
use crate::observe::Heartbeat;

const TIMEOUT: Duration = Duration::from_secs(2);

/// A topic and one of its partitions.
pub type TopicPartition = (String, PartitionId);

pub struct Input {
    consumer: BaseConsumer<Member>,
    missing: Vec<String>,
    subscribed: Vec<String>,
    /// Topics that we have said we can't use.
    refused: BTreeSet<String>,
    /// Read past what is committed. Their records are skipped until they have been rewound.
    ahead: BTreeSet<TopicPartition>,
}

impl Input {
    pub fn new(cluster: &Cluster, topics: &[String], heartbeat: Arc<Heartbeat>) -> Result<Self> {
        let settings = [
            ("allow.auto.create.topics", "false"),
            ("auto.offset.reset", "earliest"),
            ("statistics.interval.ms", "5000"),
        ];
        Ok(Self {
            consumer: cluster.consumer(super::GROUP, Member::new(heartbeat), &settings)?,
            missing: Vec::from_iter(BTreeSet::from_iter(topics.iter().cloned())),
            subscribed: Vec::new(),
            refused: BTreeSet::new(),
            ahead: BTreeSet::new(),
        })
    }

    /// The missing topics that are there now.
    pub fn appeared(&mut self) -> KafkaResult<Vec<String>> {
        let mut appeared = Vec::new();
        for name in &self.missing {
            let metadata = self.consumer.fetch_metadata(Some(name), TIMEOUT)?;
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
        self.subscribed.extend(topics);
        let all = Vec::from_iter(self.subscribed.iter().map(String::as_str));
        self.consumer.subscribe(&all).context("can't subscribe to otlp.topics")
    }

    /// The only call in which partitions come and go.
    pub fn poll(&self, wait: Duration) -> Result<Option<(String, Incoming)>> {
        match self.consumer.poll(wait).transpose() {
            Ok(message) => Ok(message.map(|message| (message.topic().to_owned(), incoming(&message)))),
            // With nothing to read, it is no matter that the group is closed to us.
            Err(_) if self.subscribed.is_empty() => Ok(None),
            Err(error) => survive(error, &self.subscribed.join(" and ")).map(|()| None),
        }
    }

    pub fn take_revocation(&self) -> bool {
        self.consumer.context().change.swap(false, Relaxed)
    }

    pub fn has_nothing(&self) -> bool {
        self.consumer.assignment().is_ok_and(|held| held.count() == 0)
    }

    pub fn group(&self) -> Option<ConsumerGroupMetadata> {
        membership(&self.consumer)
    }

    /// What was read from `sources` is not known to be committed.
    pub fn abandon(&mut self, sources: impl IntoIterator<Item = TopicPartition>) {
        self.ahead.extend(sources);
    }

    pub fn is_in_step(&self, topic: &str, record: &Incoming) -> bool {
        !self.ahead.iter().any(|(name, partition)| name == topic && *partition == record.partition)
    }

    /// Seeks abandoned partitions to their committed offsets, where the brokers are ready for that.
    /// They withhold an offset while a transaction that holds one is undecided.
    pub fn rewind(&mut self) {
        if self.ahead.is_empty() {
            return;
        }
        let Ok(held) = self.consumer.assignment() else { return };
        // One that comes back to us starts from its committed offset anyway.
        self.ahead.retain(|(topic, partition)| held.find_partition(topic, *partition).is_some());
        let mut asked = TopicPartitionList::new();
        self.ahead.iter().for_each(|(topic, partition)| _ = asked.add_partition(topic, *partition));
        if asked.count() == 0 {
            return;
        }
        let Ok(committed) = self.consumer.committed_offsets(asked, TIMEOUT) else { return };
        for answer in committed.elements().iter().filter(|answer| answer.error().is_ok()) {
            let to = if answer.offset() == At::Invalid { At::Beginning } else { answer.offset() };
            if self.consumer.seek(answer.topic(), answer.partition(), to, TIMEOUT).is_ok() {
                self.ahead.remove(&(answer.topic().to_owned(), answer.partition()));
            }
        }
    }
}

/// Notes whether any partition has been revoked.
type Member = clients::Member<AtomicBool>;

impl ConsumerContext for Member {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, change: &Rebalance) {
        if !matches!(change, Rebalance::Assign(_)) {
            self.change.store(true, Relaxed);
        }
    }
}
