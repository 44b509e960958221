//! The worker's `Transport`, on a real cluster.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rdkafka::Offset as At;
use rdkafka::consumer::{BaseConsumer, Consumer};

use super::Cluster;
use super::clients::{Context, incoming, list, offset, survive};
use super::consumer::{GroupConsumer, QUERY_TIMEOUT, ReadFrom};
use super::transactions::Transactions;
use super::transport::{
    Incoming, InputBounds, Offset, Outcome, PartitionId, Polled, Position, RecordRef, Topic, Transport,
};
use crate::domain::units::Timestamp;
use crate::observe::Heartbeat;
use crate::observe::clock;

pub struct Broker {
    // Dropped in this order, so that no transaction outlives our place in the group.
    transactions: Transactions,
    input: GroupConsumer,
    events_topic: String,
    state: BaseConsumer<Context>,
    state_topic: Arc<str>,
}

impl Broker {
    pub const GROUP: &str = "score";

    /// Call it on the worker's own thread. `worker` must be unique, and is best the same after a restart.
    pub fn connect(cluster: &Cluster, worker: &str, heartbeat: Arc<Heartbeat>) -> Result<Self> {
        let mut input = GroupConsumer::new(cluster, Self::GROUP, ReadFrom::Seek, heartbeat)?;
        input.subscribe(&[cluster.events_topic()])?;
        Ok(Self {
            transactions: Transactions::new(
                cluster.clone(),
                cluster.name(&format!("{}.{worker}", Self::GROUP)),
            ),
            input,
            events_topic: cluster.events_topic(),
            state: cluster.consumer(
                "restore",
                Context::with(()),
                &[("auto.offset.reset", "earliest"), ("fetch.wait.max.ms", "10")],
            )?,
            state_topic: cluster.topic(Topic::State).into(),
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
        self.input.seek(&self.events_topic, partition, to).is_ok()
    }

    fn commit<'a>(
        &mut self,
        records: impl Iterator<Item = RecordRef<'a>>,
        offsets: &[(PartitionId, Offset)],
    ) -> Result<Outcome> {
        if offsets.is_empty() {
            return self.transactions.commit(records, None);
        }
        let Some(group) = self.input.membership() else {
            return Ok(Outcome::Aborted("the consumer group has gone on without this worker".into()));
        };
        let offsets = list(
            &self.events_topic,
            offsets.iter().map(|&(partition, offset)| (partition, At::Offset(offset))),
        )?;
        self.transactions.commit(records, Some((offsets, group)))
    }

    fn input_bounds(&mut self, partition: PartitionId) -> Option<InputBounds> {
        let asked = list(&self.events_topic, [(partition, At::Invalid)]).ok()?;
        let answer = self.input.client.committed_offsets(asked, QUERY_TIMEOUT).ok()?;
        answer.find_partition(&self.events_topic, partition)?.error().ok()?;
        // On the state reader's connection, where no fetch for events is waiting ahead of it.
        let (earliest, end) =
            self.state.fetch_watermarks(&self.events_topic, partition, QUERY_TIMEOUT).ok()?;
        Some(InputBounds { committed: offset(&answer, &self.events_topic, partition), earliest, end })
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
            Ok(message) => {
                Ok(message.as_ref().map(|message| incoming(message, Arc::clone(&self.state_topic))))
            }
            Err(error) => survive(error, &self.state_topic).map(|()| None),
        }
    }
}
