//! The scoring loop: gather events, and commit their reports, state and offsets as one while gathering more.

mod commits;
mod restores;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::checkpoint::Input;
use super::partition::{Panics, Partition};
use super::registry::{SchemaWait, Schemas};
use super::restore::Restoration;
use super::transport::{Outbox, Outcome, PartitionId, Polled, Position, Transport};
use crate::domain::units::Timestamp;
use crate::formats::codec::Encoding;
use crate::observe::{Condition, Heartbeat, Stats};
use crate::scoring::engine::{Load, Room, Rules};

/// The most records of expired sessions in one transaction.
const EXPIRY_RECORDS: usize = 10_000;
/// How long a step waits when there is nothing to do, and how long it reads state when restoring.
const SLICE_MS: i64 = 100;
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
}
