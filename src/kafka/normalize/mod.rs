//! The `normalize` role: the Collector's topics into the events topic, keyed by agent, exactly once.
//!
//! It has no state, so one remedy serves for an abort, a commit with no answer and a rebalance alike:
//! drop the batch, and read again from the group's committed offsets.

mod batch;
mod input;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::Cluster;
use super::transactions::Transactions;
use super::transport::{Incoming, Outcome, Outgoing, Polled, Topic};
use crate::formats::otlp::Settings;
use crate::observe::{Condition, Counter, Heartbeat, Stats};
use batch::Batch;
use input::Input;

const GROUP: &str = "normalize";
/// How often the brokers are asked for topics that weren't there.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// The wait after a refusal that only an operator can mend.
const RETRY_AFTER: Duration = Duration::from_secs(30);
const IDLE_STEP: Duration = Duration::from_millis(100);

pub struct Normalizer {
    cluster: Cluster,
    settings: Settings,
    transactional_id: String,
    stats: Arc<Stats>,
    heartbeat: Arc<Heartbeat>,
}

impl Normalizer {
    /// The role runs by default, on clusters that may have no Collector or keep its topics from us. So
    /// its troubles never stop the process, and count against readiness only if it is the `only_role`.
    pub fn new(
        cluster: Cluster,
        settings: Settings,
        instance: &str,
        stats: Arc<Stats>,
        only_role: bool,
    ) -> Result<Self> {
        for own in
            [Topic::Events, Topic::Reports, Topic::State, Topic::DeadLetters].map(|own| cluster.topic(own))
        {
            ensure!(!settings.topics.contains(&own), "otlp.topics has {own}, which is one of rotwatch's own");
        }
        let (transactional_id, heartbeat) =
            (cluster.name(&format!("{GROUP}.{instance}")), stats.heartbeat(GROUP, only_role));
        heartbeat.beat(if only_role { Condition::Starting } else { Condition::Working });
        Ok(Self { cluster, settings, transactional_id, stats, heartbeat })
    }

    /// Blocks until stopped.
    pub fn run(&self, stop: &CancellationToken) {
        while let Err(error) = self.work(stop) {
            self.heartbeat.stall(format!("{error:#}"));
            pause(stop, RETRY_AFTER);
        }
    }

    fn work(&self, stop: &CancellationToken) -> Result<()> {
        // Dropped in the reverse order, so that no transaction outlives our place in the group.
        let mut input = Input::new(&self.cluster, &self.settings.topics, Arc::clone(&self.heartbeat))?;
        let mut transactions = Transactions::new(self.cluster.clone(), self.transactional_id.clone());
        let (mut next_look, mut outage, mut failures) = (Instant::now(), None, (0, String::new()));
        while !stop.is_cancelled() {
            if Instant::now() >= next_look {
                outage = self.subscribe(&mut input)?;
                next_look = Instant::now() + LOOK_EVERY;
            }
            match self.step(&mut input, &mut transactions)? {
                Some(Outcome::Aborted(cause) | Outcome::Unknown(cause)) => failures = (failures.0 + 1, cause),
                Some(Outcome::Committed) => failures.0 = 0,
                None if input.has_nothing() => failures.0 = 0,
                None => {}
            }
            // One abort is routine in a rebalance.
            match outage.as_ref().or((failures.0 > 2).then_some(&failures.1)) {
                Some(cause) => self.heartbeat.stall(cause),
                None => self.heartbeat.beat(Condition::Working),
            }
        }
        Ok(())
    }

    /// Takes up the topics that have appeared. Returns the cause of an outage.
    fn subscribe(&self, input: &mut Input) -> Result<Option<String>> {
        let appeared = match input.appeared() {
            Ok(appeared) if appeared.is_empty() => return Ok(None),
            Ok(appeared) => appeared,
            Err(_) => return Ok(Some(format!("can't reach Kafka at {}", self.cluster.brokers))),
        };
        let prepared =
            async { self.cluster.prepare_events().await.and(self.cluster.prepare_reports().await) };
        match Handle::current().block_on(prepared) {
            Ok(()) => input.add(appeared).map(|()| None),
            Err(super::SetupError::Unreachable(cause)) => Ok(Some(cause)),
            Err(super::SetupError::Refused(error)) => Err(error),
        }
    }

    /// Gathers a batch and commits it. None if there was nothing to commit.
    fn step(&self, input: &mut Input, transactions: &mut Transactions) -> Result<Option<Outcome>> {
        input.rewind();
        let (mut batch, span) =
            (Batch::default(), Duration::from_millis(self.cluster.settings.commit_ms.into()));
        let mut until = Instant::now() + IDLE_STEP;
        loop {
            match input.poll(until.saturating_duration_since(Instant::now()))? {
                // The broker checks our generation, not what we own.
                Polled::Revoked(_) | Polled::Lost => {
                    input.abandon(std::mem::take(&mut batch).offsets.into_keys())
                }
                Polled::Record(record) if input.is_in_step(&record) => {
                    if batch.offsets.is_empty() {
                        until = Instant::now() + span;
                    }
                    batch.take(record.topic.to_string(), record, &self.settings);
                }
                _ => {}
            }
            if Instant::now() >= until || batch.is_full() {
                break;
            }
        }
        if batch.offsets.is_empty() {
            return Ok(None);
        }
        // There is no poll from here on, so no partition can leave before the commit.
        let outcome = match input.group() {
            Some(group) => {
                let offsets = batch.offset_list()?;
                transactions.commit([batch.records()], Some((offsets, group)))?
            }
            None => Outcome::Aborted("the consumer group has gone on without this process".into()),
        };
        if outcome == Outcome::Committed {
            batch.count(&self.stats);
        } else {
            self.stats.add(Counter::Aborts, 1);
            input.abandon(batch.offsets.into_keys());
        }
        Ok(Some(outcome))
    }
}

/// What a dead letter's record gives now. If the letter lists `entries`, the others were taken before.
pub(super) fn again(record: Incoming, entries: Option<&String>, settings: &Settings) -> Vec<Outgoing> {
    let listed = entries.map(|list| BTreeSet::from_iter(list.split(',').flat_map(str::parse::<usize>)));
    let mut batch = Batch::default();
    let wanted = |position| listed.as_ref().is_none_or(|listed| listed.contains(&position));
    batch.take_entries(record.topic.to_string(), record, settings, wanted);
    batch.records().map(|record| record.into_owned()).collect()
}

fn pause(stop: &CancellationToken, span: Duration) {
    Handle::current().block_on(stop.run_until_cancelled(async { tokio::time::sleep(span).await }));
}
