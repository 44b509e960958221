//! The runtime with no servers: the same engine, with a SQLite transaction in place of Kafka's.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::domain::report::Report;
use crate::formats::otlp::Linker;
use crate::http::ingest::{Batch, Inbox, Refusals, Request};
use crate::observe::clock;
use crate::observe::{Condition, Counter, Heartbeat, PendingCounts, Stats};
use crate::scoring::engine::{Engine, Rules, StateRecord};
use crate::store::STATS_INTERVAL;
use crate::store::sqlite::Database;

const TICK: Duration = Duration::from_millis(200);
/// Requests that wait together share a transaction, and its flush to disk.
const REQUESTS_AT_ONCE: usize = 256;
const EXPIRED_AT_ONCE: usize = 20_000;

pub struct Standalone {
    config: Config,
    rules: Arc<Rules>,
    engine: Engine,
    linker: Linker,
    database: Database,
    requests: Receiver<Request>,
    committed: broadcast::Sender<Arc<Report>>,
    stats: Arc<Stats>,
    heartbeat: Arc<Heartbeat>,
}

impl Standalone {
    pub fn open(
        config: &Config,
        rules: Arc<Rules>,
        stats: Arc<Stats>,
        committed: broadcast::Sender<Arc<Report>>,
    ) -> Result<(Self, Inbox)> {
        let path = &config.standalone.path;
        let database = Database::open(path)?;
        let (engine, linker) =
            restore(&database, &rules).with_context(|| format!("can't restore from {}", path.display()))?;
        tracing::info!(file = %path.display(), sessions = engine.session_count(), "running standalone");
        let (inbox, requests) = mpsc::channel();
        let heartbeat = stats.heartbeat("standalone", true);
        heartbeat.beat(Condition::Working);
        Ok((
            Self {
                config: config.clone(),
                rules,
                engine,
                linker,
                database,
                requests,
                committed,
                stats,
                heartbeat,
            },
            Inbox(inbox),
        ))
    }

    /// Blocks until stopped.
    pub fn run(mut self, instance: &str, stop: &CancellationToken) -> Result<()> {
        let (mut pruned_at, mut failure) = (Instant::now(), None);
        self.prune_and_store_stats(instance);
        while !stop.is_cancelled() {
            let first = match self.requests.recv_timeout(TICK) {
                Err(RecvTimeoutError::Disconnected) => break,
                first => first.ok(),
            };
            let waiting = first.into_iter().chain(self.requests.try_iter()).take(REQUESTS_AT_ONCE);
            let (batches, replies): (Vec<_>, Vec<_>) = waiting.unzip();
            match self.score(batches) {
                Ok(refusals) => {
                    failure = failure.filter(|_| replies.is_empty());
                    replies
                        .into_iter()
                        .zip(refusals)
                        .for_each(|(reply, refused)| _ = reply.send(Ok(refused)));
                }
                Err(error) => {
                    let cause = format!(
                        "can't write to {} (is its disk full?): {error}",
                        self.config.standalone.path.display()
                    );
                    replies.into_iter().for_each(|reply| _ = reply.send(Err(cause.clone())));
                    failure = Some(cause);
                    self.stats.add(Counter::Aborts, 1);
                    // Memory has run ahead of the file, and the events will be sent again.
                    (self.engine, self.linker) = restore(&self.database, &self.rules)?;
                }
            }
            self.heartbeat.set_sessions(self.engine.session_count());
            if pruned_at.elapsed() >= STATS_INTERVAL {
                pruned_at = Instant::now();
                // With no traffic, as behind a readiness probe, this is the write that shows recovery.
                let written = self.prune_and_store_stats(instance);
                failure = failure.filter(|_| !written);
            }
            match &failure {
                Some(cause) => self.heartbeat.stall(cause),
                None => self.heartbeat.beat(Condition::Working),
            }
        }
        self.prune_and_store_stats(instance);
        Ok(())
    }

    /// One transaction. Returns each batch's refusals.
    fn score(&mut self, batches: Vec<Batch>) -> Result<Vec<Refusals>> {
        let (now, mut counts) = (clock::now(), PendingCounts::default());
        let mut reports = self.engine.expire(now, EXPIRED_AT_ONCE);
        let mut refusals = vec![Vec::new(); batches.len()];
        let mut answers = Vec::new();
        self.linker.expire(now.minus_seconds(self.rules.scoring.idle_seconds), EXPIRED_AT_ONCE);
        for (Batch { events, spans, since, mut ask }, refused) in batches.into_iter().zip(&mut refusals) {
            let count = events.len();
            let linked = spans.into_iter().flat_map(|span| self.linker.link(span, now));
            for (position, event) in events.into_iter().chain(linked).enumerate() {
                let room = self.engine.session_count() < self.config.limits.agents.get();
                let applied = self.engine.apply(&event, now, room);
                if let Some((fingerprint, caller)) = ask.take_if(|_| position + 1 == count) {
                    answers.push((caller, self.engine.advise(&event, &applied, fingerprint)));
                }
                match applied {
                    Ok(applied) => reports.extend(counts.applied(applied, since)),
                    Err(refusal) => refused.push((position, refusal.to_string())),
                }
            }
        }
        let mut changes = self.engine.take_changes();
        self.linker.store_changes(|key, value| changes.push(StateRecord::new(key, value)));
        if !changes.is_empty() {
            let _span = tracing::info_span!("commit", records = changes.len() + reports.len()).entered();
            self.stats.time_commit(|| self.database.commit(&changes, &reports, now))?;
            counts.add(Counter::Commits);
        }
        for report in reports {
            counts.report(&report);
            _ = self.committed.send(report.into());
        }
        self.stats.commit(counts);
        self.engine.fleet_metrics.publish();
        answers.into_iter().for_each(|(caller, advice)| _ = caller.send(advice));
        Ok(refusals)
    }

    /// Returns whether the file could be written.
    fn prune_and_store_stats(&self, instance: &str) -> bool {
        let pruned = self.database.prune(clock::now(), self.config.history);
        let written = pruned.and_then(|()| self.database.store_stats(instance, self.stats.snapshot()));
        written.inspect_err(|error| tracing::warn!("can't prune history or store stats: {error}")).is_ok()
    }
}

fn restore(database: &Database, rules: &Arc<Rules>) -> Result<(Engine, Linker)> {
    let mut records = database.state()?;
    let linker = Linker::restore(std::mem::take(&mut records.otlp))?;
    let mut engine = Engine::restore(Arc::clone(rules), records)?;
    engine.fleet_metrics.publish();
    Ok((engine, linker))
}
