//! Committed reports, in batches, for a consumer group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::Message;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};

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

/// Where a group with no offsets begins.
#[derive(Clone, Copy)]
pub enum Start {
    Earliest,
    Latest,
}

pub struct ReportFeed {
    consumer: BaseConsumer<Quiet>,
    topic: String,
    /// Records that aren't reports, until `commit` has set them aside.
    unreadable: Vec<Outgoing>,
    transactions: Transactions,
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
            Start::Earliest => "earliest",
            Start::Latest => "latest",
        };
        let settings = [("auto.offset.reset", reset), ("statistics.interval.ms", "5000")];
        let consumer = cluster.consumer(group, Quiet::reporting_to(pulse), &settings)?;
        let topic = cluster.topic(Topic::Reports);
        consumer.subscribe(&[&topic])?;
        let transactions = Transactions::new(cluster.clone(), cluster.name(&format!("{group}.{instance}")));
        Ok(Self { consumer, topic, unreadable: Vec::new(), transactions })
    }

    /// Blocks for `span`, or until the batch is full. Each report comes with its event's arrival.
    pub fn gather(&mut self, span: Duration) -> Result<Vec<(Timestamp, Report)>> {
        let (deadline, mut bytes, mut reports) = (Instant::now() + span, 0, Vec::new());
        while let Some(wait) = deadline.checked_duration_since(Instant::now()).filter(|_| bytes < BATCH_BYTES)
        {
            let message = match self.consumer.poll(wait) {
                Some(Ok(message)) => message,
                Some(Err(error)) => {
                    survive(error, &self.topic)?;
                    continue;
                }
                None => continue,
            };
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
