//! The worker's `Transport`, on a real cluster.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Offset as At, TopicPartitionList};

use super::Cluster;
use super::clients::{LoggingContext, incoming, is_permanent, membership};
use super::input::Input;
use super::transactions::Transactions;
use super::transport::{
    Incoming, InputBounds, Offset, Outcome, PartitionId, Polled, Position, RecordRef, Topic, Transport,
};
use crate::domain::units::Timestamp;
use crate::observe::Heartbeat;
use crate::observe::clock;

/// Short, because partitions that are running wait meanwhile.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Broker {
    // Dropped in this order, so that no transaction outlives our place in the group.
    transactions: Transactions,
    input: Input,
    state: BaseConsumer<LoggingContext>,
    state_topic: String,
}

impl Broker {
    pub const GROUP: &str = "score";

    /// Call it on the worker's own thread. `worker` must be unique, and is best the same after a restart.
    pub fn connect(cluster: &Cluster, worker: &str, heartbeat: Arc<Heartbeat>) -> Result<Self> {
        Ok(Self {
            transactions: Transactions::new(
                cluster.clone(),
                cluster.name(&format!("{}.{worker}", Self::GROUP)),
            ),
            input: Input::join(cluster, Self::GROUP, heartbeat)?,
            state: cluster.consumer(
                "restore",
                LoggingContext::default(),
                &[("auto.offset.reset", "earliest"), ("fetch.wait.max.ms", "10")],
            )?,
            state_topic: cluster.topic(Topic::State),
        })
    }
}

impl Transport for Broker {
    fn now(&self) -> Timestamp {
        clock::now()
    }

    fn poll(&mut self, wait: Duration) -> Result<Polled> {
        self.input.poll(wait)
    }

    fn seek(&mut self, partition: PartitionId, to: Position) -> bool {
        let to = match to {
            Position::Beginning => At::Beginning,
            Position::At(offset) => At::Offset(offset),
            Position::End => At::End,
        };
        self.input.consumer.seek(&self.input.topic, partition, to, QUERY_TIMEOUT).is_ok()
    }

    fn commit<'a>(
        &mut self,
        records: impl Iterator<Item = RecordRef<'a>>,
        offsets: &[(PartitionId, Offset)],
    ) -> Result<Outcome> {
        if offsets.is_empty() {
            return self.transactions.commit(records, None);
        }
        let Some(group) = membership(&self.input.consumer) else {
            return Ok(Outcome::Aborted("the consumer group has gone on without this worker".into()));
        };
        let offsets = list(
            &self.input.topic,
            offsets.iter().map(|&(partition, offset)| (partition, At::Offset(offset))),
        )?;
        self.transactions.commit(records, Some((offsets, group)))
    }

    fn input_bounds(&mut self, partition: PartitionId) -> Option<InputBounds> {
        let asked = list(&self.input.topic, [(partition, At::Invalid)]).ok()?;
        let answer = self.input.consumer.committed_offsets(asked, QUERY_TIMEOUT).ok()?;
        answer.find_partition(&self.input.topic, partition)?.error().ok()?;
        // On the state reader's connection, where no fetch for events is waiting ahead of it.
        let (earliest, end) =
            self.state.fetch_watermarks(&self.input.topic, partition, QUERY_TIMEOUT).ok()?;
        Some(InputBounds { committed: offset(&answer, &self.input.topic, partition), earliest, end })
    }

    fn open_state(&mut self, partition: PartitionId) -> Result<()> {
        Ok(self.state.incremental_assign(&list(&self.state_topic, [(partition, At::Beginning)])?)?)
    }

    fn close_state(&mut self, partition: PartitionId) -> Result<()> {
        Ok(self.state.incremental_unassign(&list(&self.state_topic, [(partition, At::Invalid)])?)?)
    }

    fn state_end(&mut self, partition: PartitionId) -> Option<Offset> {
        Some(self.state.fetch_watermarks(&self.state_topic, partition, QUERY_TIMEOUT).ok()?.1)
    }

    fn poll_state(&mut self, wait: Duration) -> Result<Option<Incoming>> {
        match self.state.poll(wait).transpose() {
            Ok(message) => Ok(message.as_ref().map(incoming)),
            Err(error) => survive(error, &self.state_topic).map(|()| None),
        }
    }
}

/// librdkafka retries by itself whatever can be retried.
pub fn survive(error: KafkaError, topic: &str) -> Result<()> {
    if is_permanent(&error) {
        bail!("can't read {topic}: {error}");
    }
    tracing::debug!(topic, "{error}");
    Ok(())
}

pub fn list(topic: &str, offsets: impl IntoIterator<Item = (PartitionId, At)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    offsets
        .into_iter()
        .try_for_each(|(partition, offset)| list.add_partition_offset(topic, partition, offset))?;
    Ok(list)
}

pub fn offset(list: &TopicPartitionList, topic: &str, partition: PartitionId) -> Option<Offset> {
    match list.find_partition(topic, partition)?.offset() {
        At::Offset(offset) => Some(offset),
        _ => None,
    }
}
