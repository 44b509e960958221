//! The scoring loop: gather events, then commit their reports, state and offsets as one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::outbox::Outbox;
use super::partition::Partition;
use super::registry::{SchemaWait, Schemas};
use super::restore::Restoration;
use super::transport::{Outcome, Outgoing, PartitionId, Polled, Position, Transport};
use crate::domain::units::Timestamp;
use crate::formats::codec::Encoding;
use crate::observe::{Condition, Counter, Heartbeat, Stats};
use crate::scoring::engine::Rules;

/// These keep a transaction far inside its timeout, and its buffers small.
const BATCH_RECORDS: usize = 20_000;
const BATCH_BYTES: usize = 4 << 20;
/// How long a step waits when there is nothing to do, and how long it reads state when restoring.
const SLICE_MS: i64 = 100;

/// What all workers share.
pub struct WorkerConfig {
    pub rules: Arc<Rules>,
    pub stats: Arc<Stats>,
    pub encoding: Encoding,
    pub schemas: Option<Arc<dyn Schemas>>,
    pub events_topic: String,
    pub group: String,
    pub partitions: i32,
    pub commit_ms: u16,
    pub sessions_per_worker: usize,
    pub skip_expired_events: bool,
}

pub struct Worker<L> {
    transport: L,
    schema_wait: SchemaWait,
    config: Arc<WorkerConfig>,
    heartbeat: Arc<Heartbeat>,
    running: BTreeMap<PartitionId, Partition>,
    restoring: BTreeMap<PartitionId, Restoration>,
    outbox: Outbox,
    nonces: fastrand::Rng,
    /// None until the group has first answered.
    in_group: Option<bool>,
    /// Transactions in a row that failed, and why the last one did.
    failures: (u32, String),
    /// When the last gathering ended. The time since counts towards the next commit.
    gathered_at: Timestamp,
}

impl<L: Transport> Worker<L> {
    /// `seed` must differ between all workers that ever run.
    pub fn new(transport: L, config: Arc<WorkerConfig>, heartbeat: Arc<Heartbeat>, seed: u64) -> Self {
        Self {
            transport,
            schema_wait: SchemaWait::new(config.schemas.clone()),
            config,
            heartbeat,
            running: BTreeMap::new(),
            restoring: BTreeMap::new(),
            outbox: Outbox::default(),
            nonces: fastrand::Rng::with_seed(seed),
            in_group: None,
            failures: (0, String::new()),
            gathered_at: Timestamp::default(),
        }
    }

    /// One turn of the loop. It leaves nothing uncommitted unless the commit fails.
    pub fn step(&mut self) -> Result<()> {
        self.schema_wait.reopen(|id, offset| self.transport.seek(id, Position::At(offset)));
        self.gather()?;
        self.commit()?;
        self.restore()?;
        self.heartbeat.set_sessions(self.sessions());
        self.heartbeat.set_partitions(self.running.len(), self.restoring.values().map(|it| it.progress));
        match self.in_group {
            Some(false) => self.heartbeat.stall("the consumer group can't be reached"),
            // One abort is routine in a rebalance.
            _ if self.failures.0 > 2 => self.heartbeat.stall(&self.failures.1),
            _ if self.schema_wait.obstacle().is_some() => {
                self.heartbeat.stall(self.schema_wait.obstacle().unwrap_or_default())
            }
            None => self.heartbeat.beat(Condition::Starting),
            _ if !self.restoring.is_empty() => self.heartbeat.beat(Condition::Restoring),
            _ => self.heartbeat.beat(Condition::Working),
        }
        Ok(())
    }

    fn sessions(&self) -> usize {
        self.running.values().map(|partition| partition.engine.session_count()).sum()
    }

    fn unstored(&self) -> usize {
        self.running.values().map(|partition| partition.engine.unstored()).sum()
    }

    fn gather(&mut self) -> Result<()> {
        let mut now = self.transport.now();
        let only_restoring = self.running.is_empty() && !self.restoring.is_empty();
        let interval = i64::from(self.config.commit_ms);
        // The last commit counts towards the interval, up to half of it.
        let left = interval - (now.0 - self.gathered_at.0).clamp(0, interval / 2);
        let span = if only_restoring { 1 } else { left.max(1) };
        let during = now.0..now.0 + span;
        // A worker that is behind gets the whole interval, or slow commits would keep it behind.
        let if_behind = now.0..now.0 + interval;
        // Kept up as records come, since a worker may have too many partitions to ask each time.
        let (mut sessions, mut unstored) = (self.sessions(), self.unstored());
        // Polls at least once, even with a full batch, or a rebalance could never end.
        loop {
            let polled = self.transport.poll(Duration::from_millis((during.end - now.0).max(0) as u64))?;
            now = self.transport.now();
            let limit = if matches!(polled, Polled::Nothing) { &during } else { &if_behind };
            let regrouped = matches!(polled, Polled::Assigned(_) | Polled::Revoked(_) | Polled::Lost);
            match polled {
                Polled::Record(record) => {
                    let room = sessions < self.config.sessions_per_worker;
                    if let Some(partition) = self.running.get_mut(&record.partition) {
                        sessions -= partition.engine.session_count();
                        unstored -= partition.engine.unstored();
                        partition.take(
                            record,
                            &mut self.schema_wait,
                            now,
                            room,
                            &self.config,
                            &mut self.outbox,
                        );
                        sessions += partition.engine.session_count();
                        unstored += partition.engine.unstored();
                    }
                }
                Polled::CaughtUp(id, _) if self.schema_wait.holds(id) => {}
                Polled::CaughtUp(id, position) => {
                    self.running.get_mut(&id).into_iter().for_each(|partition| partition.catch_up(position));
                }
                Polled::Assigned(ids) => {
                    self.in_group = Some(true);
                    ids.into_iter().try_for_each(|id| self.begin_restore(id, None))?;
                }
                Polled::Revoked(ids) => ids.into_iter().try_for_each(|id| self.release(id))?,
                Polled::Lost => {
                    self.in_group = Some(false);
                    let ids = Vec::from_iter(self.running.keys().chain(self.restoring.keys()).copied());
                    ids.into_iter().try_for_each(|id| self.release(id))?;
                }
                Polled::Nothing => {}
            }
            if regrouped {
                (sessions, unstored) = (self.sessions(), self.unstored());
            }
            let full = self.outbox.len() + unstored >= BATCH_RECORDS || self.outbox.bytes() >= BATCH_BYTES;
            if full || !limit.contains(&now.0) {
                break;
            }
        }
        self.gathered_at = now;
        // A full batch takes some too, or nothing would expire in a backlog. A failing one must not grow.
        let room = if self.failures.0 == 0 { BATCH_RECORDS / 2 } else { 0 };
        let share = room.div_ceil(self.running.len().max(1));
        for partition in self.running.values_mut() {
            partition.expire(now, share, &self.config, &mut self.outbox);
        }
        Ok(())
    }

    /// The broker checks our generation, not what we own, so a partition's output must go with it.
    fn release(&mut self, id: PartitionId) -> Result<()> {
        self.running.remove(&id);
        self.outbox.forget(id);
        self.schema_wait.retain(|held| held != id);
        match self.restoring.remove(&id) {
            Some(_) => self.transport.close_state(id),
            None => Ok(()),
        }
    }

    /// There is no poll in here, so no partition can leave between sealing and committing.
    fn commit(&mut self) -> Result<()> {
        let mut busy = Vec::from_iter(self.running.iter_mut().filter(|(_, partition)| partition.has_work()));
        if busy.is_empty() {
            self.failures.0 *= u32::from(!self.restoring.is_empty());
            return Ok(());
        }
        let checkpoints = Vec::from_iter(
            busy.iter_mut().map(|(_, partition)| partition.seal(&self.config, &mut self.outbox)),
        );
        let offsets = Vec::from_iter(busy.iter().map(|(id, partition)| (**id, partition.next_offset)));
        let (count, records) = (
            self.outbox.len() + checkpoints.len(),
            self.outbox.records().chain(checkpoints.iter().map(Outgoing::lend)),
        );
        let span = tracing::info_span!("commit", records = count, partitions = offsets.len());
        let outcome =
            span.in_scope(|| self.config.stats.time_commit(|| self.transport.commit(records, &offsets)))?;
        match outcome {
            Outcome::Committed => {
                self.outbox.clear();
                busy.iter_mut().for_each(|(_, partition)| self.config.stats.commit(partition.committed()));
            }
            Outcome::Aborted(_) => {}
            Outcome::Unknown(_) => offsets.iter().try_for_each(|(id, _)| self.begin_restore(*id, None))?,
        }
        self.count(outcome);
        Ok(())
    }

    fn count(&mut self, outcome: Outcome) {
        let (Outcome::Aborted(cause) | Outcome::Unknown(cause)) = outcome else {
            self.failures.0 = 0;
            return self.config.stats.add(Counter::Commits, 1);
        };
        if self.failures.0 == 0 {
            tracing::info!("a transaction failed, and its work will be done again: {cause}");
        }
        self.failures = (self.failures.0 + 1, cause);
        self.config.stats.add(Counter::Aborts, 1);
    }

    fn begin_restore(&mut self, id: PartitionId, suspicion: Option<String>) -> Result<()> {
        ensure!(
            id < self.config.partitions,
            "{} has gained partitions, so agents have moved. Start afresh with a new kafka.prefix",
            self.config.events_topic
        );
        if self.running.contains_key(&id) {
            // Only to save reading a backlog that would be thrown away.
            self.transport.seek(id, Position::End);
        }
        self.release(id)?;
        self.transport.open_state(id)?;
        let mut restoration = Restoration::new(id, self.nonces.u64(..));
        restoration.suspicion = suspicion;
        self.restoring.insert(id, restoration);
        Ok(())
    }

    fn restore(&mut self) -> Result<()> {
        let mut now = self.transport.now();
        let barriers =
            Vec::from_iter(self.restoring.values().filter_map(|restoration| restoration.barrier(now)));
        if !barriers.is_empty() {
            let outcome = self.transport.commit(barriers.iter().map(Outgoing::lend), &[])?;
            if outcome == Outcome::Committed {
                self.restoring.values_mut().for_each(|restoration| restoration.barrier_committed(now));
            }
            self.count(outcome);
        }

        now = self.transport.now();
        let during = now.0..now.0 + SLICE_MS;
        while during.contains(&now.0) && self.restoring.values().any(|restoration| !restoration.complete) {
            let record = self.transport.poll_state(Duration::from_millis((during.end - now.0) as u64))?;
            now = self.transport.now();
            if let Some(record) = record
                && let Some(restoration) = self.restoring.get_mut(&record.partition)
            {
                restoration.take(&record, now)?;
            }
        }

        self.measure_restores();
        let complete = self.restoring.iter().filter(|(_, restoration)| restoration.complete);
        for id in Vec::from_iter(complete.map(|(id, _)| *id)) {
            if !self.resume(id)? {
                break;
            }
        }
        Ok(())
    }

    /// Asks once where each long restore will end. It waits for a record, which shows that brokers answer.
    fn measure_restores(&mut self) {
        if !self.restoring.values().any(|it| !it.complete && it.progress.next > 0) {
            return;
        }
        for (id, it) in self.restoring.iter_mut().filter(|(_, it)| !it.complete && it.progress.end.is_none())
        {
            let end = self.transport.state_end(*id);
            it.progress.end = end.or(Some(0));
            if end.is_none() {
                break;
            }
        }
    }

    /// Puts a restored partition to work. Returns false if the brokers aren't ready for that.
    fn resume(&mut self, id: PartitionId) -> Result<bool> {
        let Some(input) = self.transport.input_bounds(id) else {
            return Ok(false);
        };
        let restoration = &self.restoring[&id];
        match restoration.disagreement(input, &self.config) {
            Some(found) if restoration.suspicion.as_ref() == Some(&found) => bail!(found),
            // We may have lost the partition unawares, and be looking at its next owner's progress.
            Some(found) => return self.begin_restore(id, Some(found)).map(|()| true),
            None if !self.transport.seek(id, restoration.position(input, &self.config)?) => return Ok(false),
            None => {}
        }
        self.transport.close_state(id)?;
        if let Some(restoration) = self.restoring.remove(&id) {
            let mut partition = restoration.finish(&self.config)?;
            // If expired events were skipped, the next commit records that.
            partition.next_offset = partition.next_offset.max(input.earliest);
            self.running.insert(id, partition);
        }
        Ok(true)
    }
}
