//! A worker's consumer of events, which gives each partition its turn.
//!
//! Left to itself, librdkafka fills one queue from the partitions in a fixed order, so in a backlog
//! the last ones starve unless it is large enough for all. With a queue each, they can be small.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;

use super::Cluster;
use super::broker::{offset, survive};
use super::clients::{Member, Settings, incoming};
use super::transport::{PartitionId, Polled};
use crate::observe::Heartbeat;

/// The longer a partition is served at once, the more events one write of a session's state covers.
const TURN: Duration = Duration::from_millis(50);

/// Users' `kafka.properties` override these. The limits are for each partition.
const DEFAULTS: Settings = &[
    ("queued.min.messages", "500"),
    ("queued.max.messages.kbytes", "512"),
    ("max.partition.fetch.bytes", "65536"),
    ("fetch.queue.backoff.ms", "2"),
    // Live events come in a few large fetches, and not in one for each producer's batch.
    ("fetch.min.bytes", "32768"),
    // A partition that is behind waits this long for a fetch from those that aren't.
    ("fetch.wait.max.ms", "10"),
];
const MUSTS: Settings =
    &[("auto.offset.reset", "error"), ("enable.partition.eof", "true"), ("statistics.interval.ms", "5000")];

pub struct Input {
    /// The first is having its turn.
    queues: VecDeque<(PartitionId, PartitionQueue<Member>)>,
    turn_ends: Instant,
    pub consumer: Arc<BaseConsumer<Member>>,
    pub topic: String,
}

impl Input {
    /// Call it on the thread that will poll.
    pub fn join(cluster: &Cluster, group: &str, heartbeat: Arc<Heartbeat>) -> Result<Self> {
        let topic = cluster.events_topic();
        let mut consumer = cluster.tuned_consumer(group, Member::new(heartbeat), DEFAULTS, MUSTS)?;
        consumer.set_nonempty_callback(waker());
        consumer.subscribe(&[&topic])?;
        Ok(Self { queues: VecDeque::new(), turn_ends: Instant::now(), consumer: consumer.into(), topic })
    }

    pub fn poll(&mut self, wait: Duration) -> Result<Polled> {
        let now = Instant::now();
        if now < self.turn_ends
            && let Some(polled) = self.poll_first()
        {
            return polled;
        }
        // Between turns, the group's own queue.
        if let Some(polled) = self.consumer.poll(Duration::ZERO) {
            return self.read(polled);
        }
        if let Some(change) = self.consumer.context().take_change().transpose()? {
            self.follow(&change);
            return Ok(change);
        }
        // A line of log may have more behind it, which wouldn't wake us.
        if self.consumer.context().quiet.has_logged() {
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

    fn poll_first(&self) -> Option<Result<Polled>> {
        Some(self.read(self.queues.front()?.1.poll(Duration::ZERO)?))
    }

    fn read(&self, polled: KafkaResult<BorrowedMessage>) -> Result<Polled> {
        match polled {
            Ok(message) => Ok(Polled::Record(incoming(&message))),
            Err(KafkaError::PartitionEOF(id)) => {
                let positions = self.consumer.position().ok();
                Ok(Polled::CaughtUp(id, positions.and_then(|all| offset(&all, &self.topic, id))))
            }
            Err(KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset)) => bail!(
                "events in {} were deleted before they were scored. A restart names them, and the way on",
                self.topic
            ),
            Err(error) => survive(error, &self.topic).map(|()| Polled::Nothing),
        }
    }

    /// A new partition's records may reach the group's queue first. The seek after its restore voids them.
    fn follow(&mut self, change: &Polled) {
        match change {
            Polled::Assigned(ids) => self.queues.extend(ids.iter().filter_map(|id| {
                let mut queue = self.consumer.split_partition_queue(&self.topic, *id)?;
                queue.set_nonempty_callback(waker());
                Some((*id, queue))
            })),
            Polled::Revoked(ids) => self.leave(|id| ids.contains(&id)),
            _ => self.leave(|_| true),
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
