//! The one member of a consumer group, for scoring, normalizing and reading reports alike.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::consumer::{BaseConsumer, Consumer as _, ConsumerContext, ConsumerGroupMetadata};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{Message as _, Offset as At, TopicPartitionList};

use super::Cluster;
use super::clients::{Context, QUERY_TIMEOUT, Settings, incoming, offset, survive};
use super::distance::Distance;
use super::transport::{PartitionId, Polled};
use super::watch::Watch;
use crate::observe::Heartbeat;

/// The longer a partition is served at once, the more events one write of a session's state covers.
const TURN: Duration = Duration::from_millis(50);

/// Users' `kafka.properties` override these and the sizes below.
const TURN_DEFAULTS: Settings = &[
    ("fetch.queue.backoff.ms", "2"),
    // Live events come in a few large fetches, and not in one for each producer's batch.
    ("fetch.min.bytes", "32768"),
    // A partition that is behind waits this long for a fetch from those that aren't.
    ("fetch.wait.max.ms", "10"),
];
/// For each partition, with brokers that are near.
const TURN_SIZES: [(&str, usize); 3] = [
    ("queued.min.messages", 500),
    ("queued.max.messages.kbytes", 512),
    ("max.partition.fetch.bytes", 65_536),
];

/// A topic and one of its partitions.
pub type TopicPartition = (String, PartitionId);

/// Where a partition is read from when it is assigned.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadFrom {
    CommittedOrEarliest,
    CommittedOrLatest,
    /// From its end, until `seek` says otherwise. This is for one topic, whose partitions take turns:
    /// left to itself, librdkafka fills one queue in a fixed order, and in a backlog the last ones starve.
    Seek(Distance),
}

impl ReadFrom {
    fn seeks(self) -> bool {
        matches!(self, Self::Seek(_))
    }
}

pub struct GroupConsumer {
    pub(super) watch: Watch,
    /// Empty unless partitions take turns. The first is having its turn.
    queues: VecDeque<(PartitionId, PartitionQueue<Context<Member>>)>,
    turn_ends: Instant,
    pub(super) client: Arc<BaseConsumer<Context<Member>>>,
    topics: Vec<Arc<str>>,
}

impl GroupConsumer {
    /// Call it on the thread that will poll. `heartbeat` is told its lag, and what is wrong with its topics.
    pub fn new(cluster: &Cluster, group: &str, from: ReadFrom, heartbeat: Arc<Heartbeat>) -> Result<Self> {
        let sizes;
        let (reset, defaults) = match from {
            ReadFrom::CommittedOrEarliest => ("earliest", Vec::new()),
            ReadFrom::CommittedOrLatest => ("latest", Vec::new()),
            ReadFrom::Seek(distance) => {
                sizes = TURN_SIZES.map(|(name, near)| (name, distance.scale(near).to_string()));
                let sizes = sizes.iter().map(|(name, size)| (*name, size.as_str()));
                ("error", sizes.chain(TURN_DEFAULTS.iter().copied()).collect())
            }
        };
        let musts = [
            ("auto.offset.reset", reset),
            ("allow.auto.create.topics", "false"),
            ("enable.partition.eof", "true"),
        ];
        let context = Context::with(Member { from, change: Mutex::default() });
        let client = cluster.tuned_consumer(group, context, &defaults, &musts, |client| {
            if from.seeks() {
                client.set_nonempty_callback(waker());
            }
        })?;
        let watch = Watch::start(cluster, group, Arc::clone(&client), heartbeat);
        Ok(Self { watch, queues: VecDeque::new(), turn_ends: Instant::now(), client, topics: Vec::new() })
    }

    /// Adds to the topics that it reads.
    pub fn subscribe(&mut self, topics: &[String]) -> Result<()> {
        topics.iter().for_each(|topic| self.watch.add(topic));
        self.topics.extend(topics.iter().map(|topic| topic.as_str().into()));
        let all = Vec::from_iter(self.topics.iter().map(AsRef::as_ref));
        self.client.subscribe(&all).with_context(|| format!("can't subscribe to {}", all.join(" and ")))
    }

    /// The only call in which partitions come and go. With several topics, only a record names its
    /// topic, and `assignment` says what is left after a rebalance.
    pub fn poll(&mut self, wait: Duration) -> Result<Polled> {
        if !self.client.context().role.from.seeks() {
            return Ok(self.poll_group(wait)?.unwrap_or(Polled::Nothing));
        }
        let now = Instant::now();
        if now < self.turn_ends
            && let Some(polled) = self.poll_first()
        {
            return polled;
        }
        if let Some(polled) = self.poll_group(Duration::ZERO)? {
            self.follow(&polled);
            return Ok(polled);
        }
        // A line of log may have more behind it, which wouldn't wake us.
        if self.client.context().has_logged() {
            return Ok(Polled::Nothing);
        }
        for _ in 0..self.queues.len() {
            self.queues.rotate_left(1);
            if let Some(polled) = self.poll_first() {
                self.turn_ends = now + TURN;
                return polled;
            }
        }
        thread::park_timeout(wait);
        Ok(Polled::Nothing)
    }

    pub fn assignment(&self) -> Result<Vec<TopicPartition>> {
        let held = self.client.assignment().context("can't list this consumer's partitions")?;
        Ok(held.elements().iter().map(|it| (it.topic().to_owned(), it.partition())).collect())
    }

    pub fn seek(&self, topic: &str, partition: PartitionId, to: At) -> KafkaResult<()> {
        self.client.seek(topic, partition, to, QUERY_TIMEOUT)
    }

    /// None for a member that has lost its place: it may hold an empty generation, which brokers don't check.
    pub fn membership(&self) -> Option<ConsumerGroupMetadata> {
        self.client.group_metadata().filter(|_| !self.client.assignment_lost())
    }

    fn poll_group(&self, wait: Duration) -> Result<Option<Polled>> {
        match self.client.poll(wait) {
            Some(polled) => self.read(polled).map(Some),
            None => Ok(self.client.context().role.take_change().transpose()?),
        }
    }

    fn poll_first(&self) -> Option<Result<Polled>> {
        Some(self.read(self.queues.front()?.1.poll(Duration::ZERO)?))
    }

    fn read(&self, polled: KafkaResult<BorrowedMessage>) -> Result<Polled> {
        match (polled, self.topics.as_slice()) {
            (Ok(message), [topic]) => Ok(Polled::Record(incoming(&message, Arc::clone(topic)))),
            (Ok(message), _) => Ok(Polled::Record(incoming(&message, message.topic().into()))),
            (Err(KafkaError::PartitionEOF(id)), [topic]) => {
                Ok(Polled::CaughtUp(id, offset(&self.client.position()?, topic, id)))
            }
            // With nothing to read, it is no matter that the group is closed to us.
            (Err(KafkaError::PartitionEOF(_)), _) | (Err(_), []) => Ok(Polled::Nothing),
            (Err(KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset)), [topic])
                if self.client.context().role.from.seeks() =>
            {
                bail!(
                    "events in {topic} were deleted before they were scored, or the topic was made anew. A restart says which, and the way on"
                )
            }
            (Err(error), topics) => survive(error, &topics.join(" and ")).map(|()| Polled::Nothing),
        }
    }

    /// A new partition's records may reach the group's queue first. The seek that it waits for voids them.
    fn follow(&mut self, change: &Polled) {
        match change {
            Polled::Assigned(ids) => self.queues.extend(ids.iter().filter_map(|id| {
                let mut queue = self.client.split_partition_queue(self.topics.first()?, *id)?;
                queue.set_nonempty_callback(waker());
                Some((*id, queue))
            })),
            Polled::Revoked(ids) => self.leave(|id| ids.contains(&id)),
            Polled::Lost => self.leave(|_| true),
            _ => {}
        }
    }

    fn leave(&mut self, goes: impl Fn(PartitionId) -> bool) {
        // Only a poll frees the records that were fetched ahead.
        for (_, queue) in self.queues.iter().filter(|(id, _)| goes(*id)) {
            while queue.poll(Duration::ZERO).is_some() {}
        }
        self.queues.retain(|(id, _)| !goes(*id));
    }
}

fn waker() -> impl Fn() + Send + Sync {
    let poller = thread::current();
    move || poller.unpark()
}

/// Notes each rebalance for the poller to act on. Nothing slow may happen inside the callback.
pub(super) struct Member {
    from: ReadFrom,
    change: Mutex<Option<KafkaResult<Polled>>>,
}

impl Member {
    /// A poll returns straight after a rebalance, so there is never more than one.
    fn take_change(&self) -> Option<KafkaResult<Polled>> {
        self.change.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl ConsumerContext for Context<Member> {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        kind: RDKafkaRespErr,
        partitions: &mut TopicPartitionList,
    ) {
        let ids = Vec::from_iter(partitions.elements().iter().map(|element| element.partition()));
        let change = if kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            // Starting at the end needs no pause, which would outlive the assignment, and no
            // committed offset, which may be missing.
            let at_end = self.role.from.seeks() && !ids.is_empty();
            let placed = if at_end { partitions.set_all_offsets(At::End) } else { Ok(()) };
            placed.and_then(|()| consumer.incremental_assign(partitions)).map(|()| Polled::Assigned(ids))
        } else {
            let change = if consumer.assignment_lost() { Polled::Lost } else { Polled::Revoked(ids) };
            consumer.incremental_unassign(partitions).map(|()| change)
        };
        *self.role.change.lock().unwrap_or_else(PoisonError::into_inner) = Some(change);
    }
}
