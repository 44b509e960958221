//! Committed reports, in batches, for a consumer group.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::broker::survive;
use super::clients::{Quiet, incoming};
use super::log::{Outcome, Outgoing, Topic};
use super::transactions::Transactions;
use super::{Cluster, dead_letter};
use crate::observe::Pulse;
use crate::report::Report;
use crate::units::Timestamp;
use crate::{clock, codec};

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
}

pub struct ReportFeed {
    consumer: BaseConsumer<Quiet>,
    topic: String,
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
        group: &str,
        instance: &str,
        start: Start,
        pulse: Arc<Pulse>,
    ) -> Result<Self> {
        let reset = match start {
            Start::Earliest | Start::Since(_) => "earliest",
            Start::Latest => "latest",
        };
        let settings = [
            ("auto.offset.reset", reset),
            ("statistics.interval.ms", "5000"),
            ("enable.partition.eof", "true"),
        ];
        let consumer = cluster.consumer(group, Quiet::reporting_to(pulse), &settings)?;
        let topic = cluster.topic(Topic::Reports);
        if let Start::Since(time) = start
            && let Err(error) = skip_to(time, &consumer, &topic)
        {
            tracing::debug!("reading {topic} from its start: {error}");
        }
        consumer.subscribe(&[&topic])?;
        let transactions = Transactions::new(cluster.clone(), cluster.name(&format!("{group}.{instance}")));
        Ok(Self {
            consumer,
            topic,
            unreadable: Vec::new(),
            transactions,
            progress: HashMap::new(),
            chasing: false,
        })
    }

    /// Blocks for `span`, or until the batch is full. Each report comes with its event's arrival.
    pub fn gather(&mut self, span: Duration) -> Result<Vec<(Timestamp, Report)>> {
        if !std::mem::take(&mut self.chasing) {
            self.progress.values_mut().for_each(|progress| progress.goal = None);
        }
        let (deadline, mut bytes, mut reports) = (Instant::now() + span, 0, Vec::new());
        while let Some(wait) = deadline.checked_duration_since(Instant::now()).filter(|_| bytes < BATCH_BYTES)
        {
            let message = match self.consumer.poll(wait) {
                Some(Ok(message)) => message,
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    self.progress.entry(partition).or_default().at_end = true;
                    continue;
                }
                Some(Err(error)) => {
                    survive(error, &self.topic)?;
                    continue;
                }
                None => continue,
            };
            let progress = self.progress.entry(message.partition()).or_default();
            (progress.next, progress.at_end) = (message.offset() + 1, false);
            bytes += message.payload_len();
            match codec::decode_report(message.payload().unwrap_or_default()) {
                Ok(report) => {
                    reports.push((message.timestamp().to_millis().map_or_else(clock::now, Timestamp), report))
                }
                Err(cause) => self.unreadable.push(dead_letter::of(incoming(&message), &self.topic, &cause)),
            }
        }
        Ok(reports)
    }

    /// Whether we have partitions, and have read each as far as it went when the asking began.
    /// Ask after every `gather` until it is true.
    pub fn is_caught_up(&mut self) -> bool {
        let assignment = self.consumer.assignment().unwrap_or_default();
        let ours = Vec::from_iter(assignment.elements().iter().map(|element| element.partition()));
        self.progress.retain(|partition, _| ours.contains(partition));
        let mut caught_up = !ours.is_empty();
        for partition in ours {
            let progress = self.progress.entry(partition).or_default();
            if !progress.at_end && progress.goal.is_none() {
                let Ok((_, end)) = self.consumer.fetch_watermarks(&self.topic, partition, TIMEOUT) else {
                    return false;
                };
                progress.goal = Some(end);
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
        let letters = Vec::from_iter(&self.unreadable);
        if !letters.is_empty() && self.transactions.commit(&letters, None)? != Outcome::Committed {
            return Ok(0);
        }
        if let Err(error) = self.consumer.commit_consumer_state(CommitMode::Sync) {
            survive(error, &self.topic)?;
        }
        Ok(std::mem::take(&mut self.unreadable).len())
    }
}

/// Gives the group an offset at `time` in each partition where it has none.
fn skip_to(time: Timestamp, consumer: &BaseConsumer<Quiet>, topic: &str) -> KafkaResult<()> {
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
