//! Committed reports, in batches, for a consumer group.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::clients::{QUERY_TIMEOUT, list, offset, survive};
use super::consumer::{GroupConsumer, ReadFrom};
use super::registry::{Admission, Registry, SchemaWait};
use super::transactions::Transactions;
use super::transport::{Outcome, Outgoing, Polled, Topic};
use super::{Cluster, dead_letter};
use crate::domain::units::Timestamp;
use crate::formats::codec;
use crate::observe::clock;
use crate::observe::{Condition, Heartbeat};

const BATCH_BYTES: usize = 32 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Where a group with no offsets begins.
#[derive(Clone, Copy)]
pub enum Start {
    Earliest,
    Latest,
    /// With the reports of events that arrived then or later.
    Since(Timestamp),
}

/// How far a partition has been read.
#[derive(Default)]
struct Progress {
    next: i64,
    at_end: bool,
    /// Where it ended when we last asked. A busy partition may never be seen at its end.
    goal: Option<i64>,
    /// The consumer has gone past `next`, and must come back to it.
    overrun: bool,
}

pub struct ReportFeed {
    consumer: GroupConsumer,
    topic: String,
    schema_wait: SchemaWait,
    heartbeat: Arc<Heartbeat>,
    /// Records that aren't reports, until `commit` has set them aside.
    unreadable: Vec<Outgoing>,
    transactions: Transactions,
    progress: HashMap<i32, Progress>,
    /// `is_caught_up` has said no since the last `gather`, so its goals are still wanted.
    chasing: bool,
}

impl ReportFeed {
    pub fn join(
        cluster: &Cluster,
        registry: Option<&Registry>,
        group: &str,
        instance: &str,
        start: Start,
        heartbeat: Arc<Heartbeat>,
    ) -> Result<Self> {
        let from = match start {
            Start::Earliest | Start::Since(_) => ReadFrom::CommittedOrEarliest,
            Start::Latest => ReadFrom::CommittedOrLatest,
        };
        let mut consumer = GroupConsumer::new(cluster, group, from, Arc::clone(&heartbeat))?;
        let topic = cluster.topic(Topic::Reports);
        if let Start::Since(time) = start
            && let Err(error) = skip_to(time, &consumer, &topic)
        {
            tracing::warn!(
                "reading {topic} from its start, since its recent reports can't be found: {error}"
            );
        }
        consumer.subscribe(std::slice::from_ref(&topic))?;
        let transactions = Transactions::new(cluster.clone(), cluster.name(&format!("{group}.{instance}")));
        Ok(Self {
            consumer,
            topic,
            schema_wait: SchemaWait::new(Registry::schemas(registry)),
            heartbeat,
            unreadable: Vec::new(),
            transactions,
            progress: HashMap::new(),
            chasing: false,
        })
    }

    /// Blocks for `span`, or until the batch is full. Each report comes with its event's arrival.
    pub fn gather(&mut self, span: Duration) -> Result<Vec<(Timestamp, codec::ReceivedReport)>> {
        if !std::mem::take(&mut self.chasing) {
            self.progress.values_mut().for_each(|progress| progress.goal = None);
        }
        self.reopen();
        let (deadline, mut bytes, mut reports) = (Instant::now() + span, 0, Vec::new());
        while let Some(wait) = deadline.checked_duration_since(Instant::now()).filter(|_| bytes < BATCH_BYTES)
        {
            let record = match self.consumer.poll(wait)? {
                Polled::Record(record) => record,
                Polled::CaughtUp(partition, _) => {
                    self.progress.entry(partition).or_default().at_end = !self.schema_wait.holds(partition);
                    continue;
                }
                _ => continue,
            };
            let (partition, value) = (record.partition, record.value.as_deref().unwrap_or_default());
            let progress = self.progress.entry(partition).or_default();
            progress.at_end = false;
            let schema = match self.schema_wait.admit(partition, record.offset, value) {
                Admission::Admitted(schema) => schema,
                Admission::HeldAt(offset) => {
                    (progress.next, progress.overrun) = (offset, true);
                    continue;
                }
            };
            (progress.next, progress.overrun) = (record.offset + 1, false);
            bytes += value.len();
            match codec::receive_report(value, schema.as_deref()) {
                Ok(report) => reports.push((record.timestamp.unwrap_or_else(clock::now), report)),
                Err(cause) => self.unreadable.push(dead_letter::of(record, &self.topic, &cause)),
            }
        }
        Ok(reports)
    }

    /// Goes back for the reports that waited for their schema, and says whether any still do.
    fn reopen(&mut self) {
        if self.progress.values().any(|progress| progress.overrun) {
            self.forget_lost_partitions();
        }
        let seek = |partition, at| self.consumer.seek(&self.topic, partition, Offset::Offset(at));
        self.schema_wait.reopen(|partition, at| seek(partition, at).is_ok());
        match self.schema_wait.obstacle(&self.topic) {
            Some(cause) => self.heartbeat.stall(cause),
            None => self.heartbeat.beat(Condition::Working),
        }
    }

    /// Returns those that are ours.
    fn forget_lost_partitions(&mut self) -> Vec<i32> {
        let Ok(assignment) = self.consumer.assignment() else { return Vec::new() };
        let ours = Vec::from_iter(assignment.into_iter().map(|(_, partition)| partition));
        self.progress.retain(|partition, _| ours.contains(partition));
        self.schema_wait.retain(|partition| ours.contains(&partition));
        ours
    }

    /// Whether we have partitions, and have read each as far as it went when the asking began.
    /// Ask after every `gather` until it is true.
    pub fn is_caught_up(&mut self) -> bool {
        let ours = self.forget_lost_partitions();
        let mut caught_up = !ours.is_empty();
        for partition in ours {
            let progress = self.progress.entry(partition).or_default();
            if !progress.at_end && progress.goal.is_none() {
                match self.consumer.client.fetch_watermarks(&self.topic, partition, QUERY_TIMEOUT) {
                    Ok((_, end)) => progress.goal = Some(end),
                    // If this lasts, the consumer's watch names the cause.
                    Err(error) => {
                        tracing::debug!(
                            "can't find the end of {} partition {partition}: {error}",
                            self.topic
                        );
                        return false;
                    }
                }
            }
            caught_up &= progress.at_end || progress.goal.is_some_and(|goal| progress.next >= goal);
        }
        self.chasing = !caught_up;
        caught_up
    }

    /// As `commit`, for a reader that leaves dead letters to the history role.
    pub fn commit_offsets(&mut self) -> Result<()> {
        match std::mem::take(&mut self.unreadable).len() {
            0 => {}
            count => tracing::warn!(count, "passed over records of {} that aren't reports", self.topic),
        }
        self.commit().map(drop)
    }

    /// Marks all that was gathered as done. If that fails, a later call or owner covers it again.
    /// Returns the number of dead letters written.
    pub fn commit(&mut self) -> Result<usize> {
        let letters = &self.unreadable;
        if !letters.is_empty()
            && self.transactions.commit([letters.iter().map(Outgoing::lend)], None)? != Outcome::Committed
        {
            return Ok(0);
        }
        let committed = match self.progress.values().any(|progress| progress.overrun) {
            true => self.consumer.client.commit(&self.handed_over()?, CommitMode::Sync),
            false => self.consumer.client.commit_consumer_state(CommitMode::Sync),
        };
        committed.or_else(|error| survive(error, &self.topic))?;
        Ok(std::mem::take(&mut self.unreadable).len())
    }

    /// The consumer's positions, short of the records that wait for a schema.
    fn handed_over(&self) -> Result<TopicPartitionList> {
        let positions = self.consumer.client.position()?;
        let ours = positions.elements().into_iter().map(|element| element.partition());
        let offsets = ours.filter_map(|partition| {
            let held = self.progress.get(&partition).filter(|progress| progress.overrun);
            let next = held.map(|progress| progress.next).or(offset(&positions, &self.topic, partition))?;
            Some((partition, Offset::Offset(next)))
        });
        list(&self.topic, offsets)
    }
}

/// Gives the group an offset at `time` in each partition where it has none.
fn skip_to(time: Timestamp, consumer: &GroupConsumer, topic: &str) -> KafkaResult<()> {
    let consumer = &consumer.client;
    let (mut all, mut new) = (TopicPartitionList::new(), TopicPartitionList::new());
    let metadata = consumer.fetch_metadata(Some(topic), TIMEOUT)?;
    for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
        all.add_partition(topic, partition.id());
    }
    // The ends come first, so that a report that is written meanwhile isn't passed over.
    let mut ends = HashMap::new();
    for known in consumer.committed_offsets(all, TIMEOUT)?.elements() {
        if known.error().is_ok() && known.offset() == Offset::Invalid {
            ends.insert(known.partition(), consumer.fetch_watermarks(topic, known.partition(), TIMEOUT)?.1);
            new.add_partition_offset(topic, known.partition(), Offset::Offset(time.0))?;
        }
    }
    if ends.is_empty() {
        return Ok(());
    }
    let mut starts = TopicPartitionList::new();
    for found in consumer.offsets_for_times(new, TIMEOUT)?.elements() {
        found.error()?;
        let start = match found.offset() {
            Offset::End => Offset::Offset(ends[&found.partition()]),
            start => start,
        };
        starts.add_partition_offset(topic, found.partition(), start)?;
    }
    consumer.commit(&starts, CommitMode::Sync)
}
