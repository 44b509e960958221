//! All that the scoring worker needs of Kafka, so that it can also run in a simulation.

mod outbox;
mod record;

use std::time::Duration;

use anyhow::Result;

pub use outbox::Outbox;
pub use record::*;

use super::TopicId;
use crate::domain::units::Timestamp;
use crate::scoring::engine::Advice;

pub enum Polled {
    Record(Incoming),
    /// There is nothing more for now. The offset is past any transaction markers.
    CaughtUp(PartitionId, Option<Offset>),
    Assigned(Vec<PartitionId>),
    Revoked(Vec<PartitionId>),
    /// The group has gone on without us.
    Lost,
    Nothing,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Position {
    Beginning,
    At(Offset),
    End,
}

#[derive(Default)]
pub struct Transaction {
    pub outbox: Outbox,
    /// Written after the outbox.
    pub records: Vec<Outgoing>,
    /// It is fenced against other owners only if it has offsets.
    pub offsets: Vec<(PartitionId, Offset)>,
    /// Of the events topic that the offsets are in, as each partition knows it.
    pub topic_ids: Vec<TopicId>,
}

impl Transaction {
    pub fn rounds(&self) -> Vec<Vec<RecordRef<'_>>> {
        let mut rounds = self.outbox.rounds();
        let mut last = rounds.pop().unwrap_or_default();
        last.extend(self.records.iter().map(Outgoing::lend));
        rounds.push(last);
        rounds
    }

    /// Takes the id that the events topic has now, if the brokers give ids. When a topic is made anew,
    /// librdkafka reads on from its offsets in the old one and says nothing.
    pub fn check_topic(&self, events_id: Answer<Option<TopicId>>) -> Result<(), Outcome> {
        let now = events_id.map_err(Outcome::Aborted)?;
        if self.topic_ids.iter().any(|then| TopicId::is_replaced(Some(*then), now)) {
            return Err(Outcome::Unknown("the events topic was made anew".into()));
        }
        Ok(())
    }
}

pub struct Ended {
    pub transaction: Transaction,
    pub outcome: Outcome,
    pub took: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Committed,
    /// Certainly not committed, which is routine in a rebalance.
    Aborted(String),
    /// It may have committed, or its offsets are in a topic that is gone. Only a restore can tell.
    Unknown(String),
}

/// An `Err` says why the brokers can't answer yet. Ask again later.
pub type Answer<T> = Result<T, String>;

/// Any other `Err` is fatal. Every call blocks, for seconds at most.
pub trait Transport {
    fn now(&self) -> Timestamp;

    /// The only call in which partitions come and go. New ones are read from their end, until `seek`.
    fn poll(&mut self, wait: Duration) -> Result<Polled>;

    fn seek(&mut self, partition: PartitionId, to: Position) -> Answer<()>;

    /// Starts a transaction, and doesn't block. The last one must have ended. Its offsets are fenced by
    /// our place in the group at this moment, when they are still ours.
    fn begin_commit(&mut self, transaction: Transaction);
    /// Gives the transaction back if it has ended. Its end also cuts a `poll` short.
    fn try_end_commit(&mut self) -> Result<Option<Ended>>;
    fn end_commit(&mut self) -> Result<Ended>;

    fn commit(&mut self, transaction: Transaction) -> Result<Ended> {
        self.begin_commit(transaction);
        self.end_commit()
    }

    /// The size that a transaction should keep to. It doesn't block.
    fn batch_bytes(&self) -> usize;

    fn input_bounds(&mut self, partition: PartitionId) -> Answer<InputBounds>;
    /// Whether its events or its state had no leader a moment ago. It doesn't block.
    fn is_offline(&self, partition: PartitionId) -> bool;

    /// Answers a request for advice, once its events are committed. It may be lost, and doesn't block.
    fn send_advice(&mut self, _request: u64, _advice: &Advice) {}

    fn open_state(&mut self, partition: PartitionId) -> Result<()>;
    fn close_state(&mut self, partition: PartitionId) -> Result<()>;
    /// The next committed record of any open state partition.
    fn poll_state(&mut self, wait: Duration) -> Result<Option<Incoming>>;
    /// Only to show progress: it can't say when a restore is done.
    fn state_end(&mut self, _partition: PartitionId) -> Option<Offset> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct InputBounds {
    pub topic_id: Option<TopicId>,
    pub committed: Option<Offset>,
    /// Whether a scorer's transaction committed that offset, rather than someone's tool.
    pub committed_by_scorer: bool,
    pub earliest: Offset,
    pub end: Offset,
}
