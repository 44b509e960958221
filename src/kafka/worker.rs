//! The scoring loop: gather events, and commit their reports, state and offsets as one while gathering more.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};

use super::checkpoint::Input;
use super::partition::{Panics, Partition, Receipt};
use super::registry::{SchemaWait, Schemas};
use super::restore::Restoration;
use super::transport::{
    Answer, Ended, Outbox, Outcome, PartitionId, Polled, Position, Transaction, Transport,
};
use crate::domain::units::Timestamp;
use crate::formats::codec::Encoding;
use crate::observe::{Condition, Counter, Heartbeat, Stats};
use crate::scoring::engine::{Load, Room, Rules};

/// The most records of expired sessions in one transaction.
const EXPIRY_RECORDS: usize = 10_000;
/// How long a step waits when there is nothing to do, and how long it reads state when restoring.
const SLICE_MS: i64 = 100;
/// How long a step may go on putting restored partitions to work, while others are running.
const RESUMING_MS: i64 = 1000;
/// Failures that end sooner than this are routine in a rebalance or a change of leader.
const ROUTINE_SECONDS: u32 = 5;

/// What all workers share.
pub struct WorkerConfig {
    pub rules: Arc<Rules>,
    pub stats: Arc<Stats>,
    pub encoding: Encoding,
    pub schemas: Option<Arc<dyn Schemas>>,
    pub input: Input,
    pub partitions: i32,
    pub commit_ms: u16,
    pub limit_per_worker: Load,
}

pub struct Worker<L> {
    transport: L,
    schema_wait: SchemaWait,
    config: Arc<WorkerConfig>,
    heartbeat: Arc<Heartbeat>,
    running: BTreeMap<PartitionId, Partition>,
    restoring: BTreeMap<PartitionId, Restoration>,
    /// Assigned partitions that the events topic has gained since the state was laid out. They wait.
    added: BTreeSet<PartitionId>,
    /// Of the partitions that are being restored after a panic.
    panics: BTreeMap<PartitionId, Panics>,
    outbox: Outbox,
    /// An empty outbox to take the other's place. None while a transaction has it.
    spare: Option<Outbox>,
    nonces: fastrand::Rng,
    /// None until the group has first answered.
    in_group: Option<bool>,
    /// Since when transactions have been failing, and why the last one did.
    failing: Option<(Timestamp, String)>,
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
            added: BTreeSet::new(),
            panics: BTreeMap::new(),
            outbox: Outbox::default(),
            spare: Some(Outbox::default()),
            nonces: fastrand::Rng::with_seed(seed),
            in_group: None,
            failing: None,
            gathered_at: Timestamp::default(),
        }
    }

    /// One turn of the loop. All that it has scored is in a transaction, which may still be open.
    pub fn step(&mut self) -> Result<()> {
        self.schema_wait.reopen(|id, offset| self.transport.seek(id, Position::At(offset)).is_ok());
        self.score_carried()?;
        self.gather()?;
        self.end_commit()?;
        self.expire();
        self.begin_commit()?;
        self.restore()?;
        self.heartbeat.set_sessions(self.load().sessions);
        self.heartbeat.set_partitions(self.running.len(), self.restoring.values().map(|it| it.progress));
        self.show_condition();
        Ok(())
    }

    fn show_condition(&self) {
        let Input { topic, group, .. } = &self.config.input;
        let lasts = |since: Timestamp| self.transport.now() > since.plus_seconds(ROUTINE_SECONDS);
        let held_up = self.restoring.iter().find_map(|(id, restoration)| {
            let (_, cause) = restoration.held_up.as_ref().filter(|(since, _)| lasts(*since))?;
            Some(format!("can't resume {topic} partition {id}: {cause}"))
        });
        let stall = (self.in_group == Some(false))
            .then(|| format!("{topic} isn't being read, since the group {group} can't be reached"))
            .or((!self.added.is_empty()).then(|| {
                format!("{topic} has gained partitions, which nothing scores: stop every scorer, and run `rotwatch grow`")
            }))
            .or(self.failing.clone().filter(|(since, _)| lasts(*since)).map(|(_, cause)| format!("{topic} isn't being scored: {cause}")))
            .or(held_up)
            .or(self.schema_wait.obstacle(topic));
        let carrying = self.running.values().filter(|partition| partition.carrying);
        match (stall, self.restoring.len() + carrying.count()) {
            (Some(cause), _) => self.heartbeat.stall(cause),
            _ if self.in_group.is_none() => self
                .heartbeat
                .explain(Condition::Starting, format!("joining the group {group} to read {topic}")),
            (None, 0) => self.heartbeat.beat(Condition::Working),
            (None, count) => self.heartbeat.explain(
                Condition::Restoring,
                format!("reading back the state of {count} of the partitions of {topic}"),
            ),
        }
    }

    fn load(&self) -> Load {
        self.running.values().map(|partition| partition.engine.load()).sum()
    }

    fn unstored(&self) -> usize {
        self.running.values().map(|partition| partition.engine.unstored()).sum()
    }

    fn is_full(&self, unstored: usize) -> bool {
        self.outbox.bytes_with(unstored) >= self.transport.batch_bytes()
    }

    /// A partition takes nothing from the events topic until it has scored what `rotwatch grow` left it.
    fn score_carried(&mut self) -> Result<()> {
        let now = self.transport.now();
        while !self.is_full(self.unstored()) {
            let room = Room { used: self.load(), limit: self.config.limit_per_worker };
            let Some((&id, partition)) = self.running.iter_mut().find(|(_, partition)| partition.carrying)
            else {
                break;
            };
            if !partition.take_carried(now, room, &self.config, &mut self.outbox) {
                // What came from the topic meanwhile was dropped.
                if self.transport.seek(id, Position::At(partition.next_offset)).is_err() {
                    break;
                }
                partition.carrying = false;
            } else if partition.has_panicked {
                self.begin_restore(id, None)?;
            }
        }
        Ok(())
    }

    fn gather(&mut self) -> Result<()> {
        let mut now = self.transport.now();
        let only_restoring = self.running.is_empty() && !self.restoring.is_empty();
        let interval = i64::from(self.config.commit_ms);
        // The rest of the last step counts towards the interval, up to half of it.
        let left = interval - (now.0 - self.gathered_at.0).clamp(0, interval / 2);
        let span = if only_restoring { 1 } else { left.max(1) };
        let during = now.0..now.0 + span;
        // Kept up as records come, since a worker may have too many partitions to ask each time.
        let (mut load, mut unstored) = (self.load(), self.unstored());
        // Polls at least once, even with a full batch, or a rebalance could never end.
        loop {
            let wait = if during.contains(&now.0) { during.end - now.0 } else { SLICE_MS };
            let polled = self.transport.poll(Duration::from_millis(wait as u64))?;
            now = self.transport.now();
            let mut regrouped = matches!(polled, Polled::Assigned(_) | Polled::Revoked(_) | Polled::Lost);
            if regrouped {
                self.end_commit()?;
            }
            match polled {
                Polled::Record(record) => {
                    let id = record.partition;
                    let room = Room { used: load, limit: self.config.limit_per_worker };
                    if let Some(partition) = self.running.get_mut(&id) {
                        load = load - partition.engine.load();
                        unstored -= partition.engine.unstored();
                        partition.take(
                            record,
                            &mut self.schema_wait,
                            now,
                            room,
                            &self.config,
                            &mut self.outbox,
                        );
                        load = load + partition.engine.load();
                        unstored += partition.engine.unstored();
                        if partition.has_panicked {
                            self.begin_restore(id, None)?;
                            (load, unstored) = (self.load(), self.unstored());
                        }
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
                    let ids = Vec::from_iter(
                        self.running.keys().chain(self.restoring.keys()).chain(&self.added).copied(),
                    );
                    ids.into_iter().try_for_each(|id| self.release(id))?;
                }
                Polled::Nothing => {}
            }
            if let Some(ended) = self.transport.try_end_commit()? {
                regrouped |= ended.outcome != Outcome::Committed;
                self.settle(ended)?;
            }
            if regrouped {
                (load, unstored) = (self.load(), self.unstored());
            }
            if self.is_full(unstored) || !(during.contains(&now.0) || self.is_committing()) {
                break;
            }
        }
        self.gathered_at = now;
        Ok(())
    }

    fn expire(&mut self) {
        // A full batch takes some too, or nothing would expire in a backlog. A failing one must not grow.
        let room = if self.failing.is_none() { EXPIRY_RECORDS } else { 0 };
        let share = room.div_ceil(self.running.len().max(1));
        for partition in self.running.values_mut() {
            partition.expire(self.gathered_at, share, &self.config, &mut self.outbox);
        }
    }

    /// The broker checks our generation, not what we own, so a partition's output must go with it.
    /// No transaction may be open, since an abort would bring some of that output back.
    fn release(&mut self, id: PartitionId) -> Result<()> {
        self.running.remove(&id);
        self.added.remove(&id);
        self.outbox.forget(id);
        self.schema_wait.retain(|held| held != id);
        match self.restoring.remove(&id) {
            Some(_) => self.transport.close_state(id),
            None => Ok(()),
        }
    }

    fn is_committing(&self) -> bool {
        self.spare.is_none()
    }

    /// There is no poll in here, so no partition can leave between sealing and beginning.
    fn begin_commit(&mut self) -> Result<()> {
        let mut transaction = Transaction::default();
        for (id, partition) in self.running.iter_mut().filter(|(_, partition)| partition.has_work()) {
            transaction.records.push(partition.seal(&self.config, &mut self.outbox));
            transaction.offsets.push((*id, partition.next_offset));
            transaction.topic_ids.extend(partition.topic_id);
        }
        if transaction.offsets.is_empty() {
            self.failing.take_if(|_| self.restoring.is_empty());
            return Ok(());
        }
        transaction.outbox = std::mem::replace(&mut self.outbox, self.spare.take().unwrap_or_default());
        self.transport.begin_commit(transaction);
        // Gathering beside a transaction that keeps failing would add a batch to it each time.
        if self.failing.is_some() { self.end_commit() } else { Ok(()) }
    }

    /// Waits for the transaction that is open, if one is.
    pub fn end_commit(&mut self) -> Result<()> {
        if self.is_committing() {
            let ended = self.transport.end_commit()?;
            self.settle(ended)?;
        }
        Ok(())
    }

    fn settle(&mut self, Ended { transaction, outcome, took }: Ended) -> Result<()> {
        let Transaction { mut outbox, offsets, .. } = transaction;
        if matches!(outcome, Outcome::Aborted(_)) {
            outbox.append(&mut self.outbox);
            std::mem::swap(&mut outbox, &mut self.outbox);
        }
        outbox.clear();
        self.spare = Some(outbox);
        for (id, _) in offsets {
            match (&outcome, self.running.get_mut(&id)) {
                (Outcome::Committed, Some(partition)) => {
                    let Receipt { counts, answers } = partition.committed();
                    self.config.stats.commit(counts);
                    answers.iter().for_each(|(request, advice)| self.transport.send_advice(*request, advice));
                }
                (Outcome::Unknown(_), _) => self.begin_restore(id, None)?,
                _ => {}
            }
        }
        self.config.stats.note_commit(took);
        self.count(outcome);
        Ok(())
    }

    fn count(&mut self, outcome: Outcome) {
        let (Outcome::Aborted(cause) | Outcome::Unknown(cause)) = outcome else {
            self.failing = None;
            return self.config.stats.add(Counter::Commits, 1);
        };
        if self.failing.is_none() {
            tracing::info!("a transaction failed, and its work will be done again: {cause}");
        }
        self.failing = Some((self.failing.as_ref().map_or(self.transport.now(), |(since, _)| *since), cause));
        self.config.stats.add(Counter::Aborts, 1);
    }

    fn begin_restore(&mut self, id: PartitionId, suspicion: Option<String>) -> Result<()> {
        if id >= self.config.partitions {
            self.added.insert(id);
            return Ok(());
        }
        self.end_commit()?;
        if let Some(partition) = self.running.get_mut(&id) {
            self.panics.insert(id, std::mem::take(&mut partition.panics));
            // Only to save reading a backlog that would be thrown away.
            _ = self.transport.seek(id, Position::End);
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
        // One that has no leader would fail the transaction for all.
        let online = self.restoring.iter().filter(|(id, _)| !self.transport.is_offline(**id));
        let barriers = Vec::from_iter(online.filter_map(|(_, restoration)| restoration.barrier(now)));
        if !barriers.is_empty() {
            self.end_commit()?;
            let Ended { transaction, outcome, .. } =
                self.transport.commit(Transaction { records: barriers, ..Transaction::default() })?;
            let written = transaction.records.iter().filter(|_| outcome == Outcome::Committed);
            for id in written.filter_map(|barrier| barrier.partition) {
                self.restoring.entry(id).and_modify(|restoration| restoration.barrier_committed(now));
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
        self.resume_complete()
    }

    /// Those that have waited longest for a try go first, so that one that fails holds up no other.
    fn resume_complete(&mut self) -> Result<()> {
        let complete =
            self.restoring.iter().filter(|(id, it)| it.complete && !self.transport.is_offline(**id));
        let mut turns = Vec::from_iter(complete.map(|(id, it)| (it.tried_at, *id)));
        turns.sort_unstable();
        let began = self.transport.now();
        for (_, id) in turns {
            let (resumed, now) = (self.resume(id)?, self.transport.now());
            if let (Err(cause), Some(restoration)) = (resumed, self.restoring.get_mut(&id)) {
                restoration.hold_up(cause, now);
            }
            if now.0 - began.0 > RESUMING_MS {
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

    /// Puts a restored partition to work, if the brokers are ready for that.
    fn resume(&mut self, id: PartitionId) -> Result<Answer<()>> {
        let input = match self.transport.input_bounds(id) {
            Ok(input) => input,
            Err(cause) => return Ok(Err(cause)),
        };
        let restoration = &self.restoring[&id];
        let next_offset = match self.config.input.disagreement(id, restoration.checkpoint, input) {
            Some(found) if restoration.suspicion.as_ref() == Some(&found) => bail!(found),
            // We may have lost the partition unawares, and be looking at its next owner's progress.
            Some(found) => return self.begin_restore(id, Some(found)).map(Ok),
            None => restoration.next_offset(input, &self.config)?,
        };
        if let Err(cause) = self.transport.seek(id, next_offset.map_or(Position::Beginning, Position::At)) {
            return Ok(Err(cause));
        }
        self.transport.close_state(id)?;
        if let Some(restoration) = self.restoring.remove(&id) {
            let mut partition = restoration.finish(&self.config)?;
            partition.start_at(next_offset.unwrap_or(input.earliest), input.topic_id);
            partition.panics = self.panics.remove(&id).unwrap_or_default();
            self.running.insert(id, partition);
        }
        Ok(Ok(()))
    }
}
