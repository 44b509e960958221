//! The runtime with no servers: the same engine, with a SQLite transaction in place of Kafka's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use tokio::runtime::Handle;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::domain::report::Report;
use crate::domain::units::Timestamp;
use crate::formats::otlp::Linker;
use crate::http::forget::{ForgetRequest, Forgetter, Forgotten};
use crate::http::ingest::{Batch, Inbox, Refusals, Request};
use crate::observe::clock;
use crate::observe::{Condition, Counter, Heartbeat, PendingCounts, Stats};
use crate::scoring::engine::{Advice, Engine, Load, Refusal, Room, Rules, StateRecord};
use crate::store::sqlite::Database;
use crate::store::{STATS_INTERVAL, Store, Target};

const TICK: Duration = Duration::from_millis(200);
/// Requests that wait together share a transaction, and its flush to disk.
const REQUESTS_AT_ONCE: usize = 256;
const EXPIRED_AT_ONCE: usize = 20_000;

/// By the number of the batch, and the event's position in it.
type Panics = BTreeMap<(usize, usize), Refusal>;

struct Scored {
    reports: Vec<Report>,
    refusals: Vec<Refusals>,
    /// One for each batch that asked for advice.
    answers: Vec<Advice>,
    counts: PendingCounts,
}

pub struct Standalone {
    limit: Load,
    config: Config,
    rules: Arc<Rules>,
    engine: Engine,
    linker: Linker,
    database: Database,
    requests: Receiver<Request>,
    to_forget: Receiver<ForgetRequest>,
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
    ) -> Result<(Self, Inbox, Forgetter)> {
        let path = &config.standalone.path;
        let database = Database::open(path)?;
        let (engine, linker) =
            restore(&database, &rules).with_context(|| format!("can't restore from {}", path.display()))?;
        tracing::info!(file = %path.display(), sessions = engine.session_count(), "running standalone");
        let (inbox, requests) = mpsc::channel();
        let (forgetter, to_forget) = mpsc::channel();
        let heartbeat = stats.heartbeat("standalone", true);
        heartbeat.beat(Condition::Working);
        Ok((
            Self {
                limit: super::memory::session_limit(&config.limits),
                config: config.clone(),
                rules,
                engine,
                linker,
                database,
                requests,
                to_forget,
                committed,
                stats,
                heartbeat,
            },
            Inbox(inbox),
            Forgetter::Standalone(forgetter),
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
            if let Ok(ForgetRequest { target, dry_run, reply }) = self.to_forget.try_recv() {
                let outcome = self.forget(&target, dry_run);
                if outcome.is_err() {
                    (self.engine, self.linker) = restore(&self.database, &self.rules)?;
                }
                _ = reply.send(outcome);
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
    fn score(&mut self, mut batches: Vec<Batch>) -> Result<Vec<Refusals>> {
        let now = clock::now();
        self.linker.expire(now.minus_seconds(self.rules.scoring.idle_seconds), EXPIRED_AT_ONCE);
        for Batch { events, spans, .. } in &mut batches {
            events.extend(spans.drain(..).flat_map(|span| self.linker.link(span, now)));
        }
        let mut panics = Panics::new();
        let Scored { reports, refusals, answers, mut counts } = loop {
            match self.apply(&batches, now, &mut panics) {
                Some(scored) => break scored,
                // The linker keeps its changes, since its events are already in the batches.
                None => self.engine = restore(&self.database, &self.rules)?.0,
            }
        };
        let changes = self.take_changes();
        if !changes.is_empty() {
            let _span = tracing::info_span!("commit", records = changes.len() + reports.len()).entered();
            let began = Instant::now();
            self.database.commit(&changes, &reports, now)?;
            self.stats.note_commit(began.elapsed());
            counts.add(Counter::Commits);
        }
        for report in reports {
            counts.report(&report);
            _ = self.committed.send(report.into());
        }
        self.stats.commit(counts);
        self.engine.fleet_metrics.publish();
        let callers =
            batches.into_iter().filter_map(|batch| Some(batch.ask?.1).filter(|_| !batch.events.is_empty()));
        callers.zip(answers).for_each(|(caller, advice)| _ = caller.send(advice));
        Ok(refusals)
    }

    fn take_changes(&mut self) -> Vec<StateRecord> {
        let mut changes = self.engine.take_changes();
        self.linker.store_changes(|key, value| changes.push(StateRecord::new(key, value)));
        changes
    }

    /// It blocks. After an error, memory may be ahead of the file.
    pub fn forget(&mut self, target: &Target, dry_run: bool) -> Result<Forgotten> {
        let (runtime, store) = (Handle::current(), Store::of(&self.config)?);
        let found = runtime.block_on(store.find(target))?;
        let selector = found.selector();
        let in_state = self.engine.select(&selector).sessions;
        let forgotten = runtime.block_on(Forgotten::count(&store, &found, in_state, dry_run))?;
        if !dry_run {
            self.engine.forget(&selector, usize::MAX);
            self.linker.forget(&selector);
            let changes = self.take_changes();
            self.database.forget(&changes, &found)?;
            self.engine.fleet_metrics.publish();
            // Even if nothing was found, since an earlier try may have failed here.
            self.database.scrub()?;
        }
        Ok(forgotten)
    }

    /// None if an event panicked the engine, which must then be restored. The next try refuses that event.
    fn apply(&mut self, batches: &[Batch], now: Timestamp, panics: &mut Panics) -> Option<Scored> {
        let (mut reports, mut counts) = (self.engine.expire(now, EXPIRED_AT_ONCE), PendingCounts::default());
        let (mut refusals, mut answers) = (vec![Vec::new(); batches.len()], Vec::new());
        for (number, (batch, refused)) in batches.iter().zip(&mut refusals).enumerate() {
            for (position, event) in batch.events.iter().enumerate() {
                let room = Room { used: self.engine.load(), limit: self.limit };
                let applied = match panics.get(&(number, position)) {
                    Some(panic) => Err(panic.clone()),
                    None => match self.engine.admit(event, now, room) {
                        Err(panic @ Refusal::Panicked(_)) => {
                            tracing::error!(agent_id = event.agent_id, "{panic}");
                            panics.insert((number, position), panic);
                            return None;
                        }
                        applied => applied,
                    },
                };
                if let Some((fingerprint, _)) =
                    batch.ask.as_ref().filter(|_| position + 1 == batch.events.len())
                {
                    answers.push(self.engine.advise(event, &applied, *fingerprint));
                }
                match applied {
                    Ok(applied) => reports.extend(counts.applied(applied, batch.since).map(|report| *report)),
                    Err(refusal) => refused.push((position, refusal.to_string())),
                }
            }
        }
        Some(Scored { reports, refusals, answers, counts })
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::formats::codec::decode_event;
    use crate::scoring::engine::tests::{PANIC, Run, With, at, call, chunk, event, rules};

    #[test]
    fn an_event_that_panics_the_engine_is_refused_and_leaves_no_trace() {
        let (home, mut config) = (tempfile::tempdir().unwrap(), Config::with("").unwrap());
        config.standalone.path = home.path().join("rotwatch.db");
        let (committed, mut feed) = broadcast::channel(16);
        let (mut standalone, ..) = Standalone::open(&config, rules(""), Stats::new(), committed).unwrap();
        let mut score = |events: &[Value]| {
            let decoded = |event: &Value| decode_event(event.to_string().as_bytes()).unwrap();
            let events = events.iter().map(decoded).collect();
            standalone
                .score(vec![Batch { events, spans: Vec::new(), since: clock::now(), ask: None }])
                .unwrap()
                .remove(0)
        };
        let harmful = event("compacted").with(json!({"trace_id": PANIC}));
        let [first, second, harmful, third] = [call(9000), chunk("c", 500), harmful, call(9500)]
            .map(|event| event.with(at(0)).with(json!({"agent_id": "a"})));

        assert_eq!(score(std::slice::from_ref(&first)), []);
        let [(1, cause)] = &score(&[second.clone(), harmful, third.clone()])[..] else {
            panic!("one refusal")
        };
        assert!(cause.ends_with("an injected panic"), "{cause}");
        let reports = std::iter::from_fn(|| feed.try_recv().ok()).map(Arc::unwrap_or_clone);
        assert_eq!(Vec::from_iter(reports), Run::of([first, second, third]).reports);
    }
}
