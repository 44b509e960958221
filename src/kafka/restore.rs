//! Reads a partition's state back, and checks that it belongs with the input.
//!
//! Neither watermarks nor end-of-partition can say when that is done: a zombie's open transaction
//! hides committed state behind it, and markers take up offsets. So we commit a barrier record and
//! read until it appears. Whatever an earlier owner can still commit was written before it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};

use super::WorkerConfig;
use super::carried::CarriedEvent;
use super::checkpoint::Checkpoint;
use super::partition::Partition;
use super::transport::{Incoming, InputBounds, Offset, Outgoing, PartitionId, Topic};
use crate::domain::units::Timestamp;
use crate::formats::otlp::Linker;
use crate::observe::Progress;
use crate::scoring::engine::{Engine, Restore, state};

/// Longer than a zombie's transaction can stay open.
const BARRIER_PATIENCE_SECONDS: u32 = 30;

pub fn barrier_key(nonce: u64) -> Vec<u8> {
    format!("barrier {nonce:016x}").into_bytes()
}

pub struct Restoration {
    id: PartitionId,
    barrier: Vec<u8>,
    /// When the barrier was committed, or the latest record was read after that.
    heard_at: Option<Timestamp>,
    records: Restore,
    carried: BTreeMap<Vec<u8>, CarriedEvent>,
    pub checkpoint: Option<Checkpoint>,
    pub complete: bool,
    pub progress: Progress,
    /// The disagreement that the last attempt found.
    pub suspicion: Option<String>,
    /// When it was last tried in vain to put it to work.
    pub tried_at: Option<Timestamp>,
    /// Since when that has failed, and why.
    pub held_up: Option<(Timestamp, String)>,
}

impl Restoration {
    pub fn new(id: PartitionId, nonce: u64) -> Self {
        Self {
            id,
            barrier: barrier_key(nonce),
            heard_at: None,
            records: Restore::default(),
            carried: BTreeMap::new(),
            checkpoint: None,
            complete: false,
            progress: Progress::default(),
            suspicion: None,
            tried_at: None,
            held_up: None,
        }
    }

    /// The barrier, if it is due. As a tombstone with a key of its own, it cleans up after itself.
    pub fn barrier(&self, now: Timestamp) -> Option<Outgoing> {
        let due = self.heard_at.is_none_or(|at| now > at.plus_seconds(BARRIER_PATIENCE_SECONDS));
        (due && !self.complete)
            .then(|| Outgoing::new(Topic::State, Some(self.id), self.barrier.clone(), None))
    }

    pub fn barrier_committed(&mut self, now: Timestamp) {
        self.heard_at = Some(now);
    }

    pub fn take(&mut self, record: &Incoming, now: Timestamp) -> Result<()> {
        self.heard_at = self.heard_at.map(|_| now);
        self.progress.next = record.offset + 1;
        let (key, value) = (record.key.as_deref().unwrap_or_default(), record.value.as_deref());
        let taken = match key {
            _ if self.complete => Ok(()),
            Checkpoint::KEY => {
                value.map(state::decode).transpose().map(|checkpoint| self.checkpoint = checkpoint)
            }
            _ if key.starts_with(CarriedEvent::PREFIX) => match value {
                Some(value) => state::decode(value).map(|event| _ = self.carried.insert(key.to_vec(), event)),
                None => {
                    self.carried.remove(key);
                    Ok(())
                }
            },
            _ => self.records.take(key, value),
        };
        self.complete |= key == self.barrier;
        taken
            .with_context(|| format!("can't restore state partition {} at offset {}", self.id, record.offset))
    }

    pub fn hold_up(&mut self, cause: String, now: Timestamp) {
        self.tried_at = Some(now);
        self.held_up = Some((self.held_up.take().map_or(now, |(since, _)| since), cause));
    }

    /// Where to read the input from. None for a partition that has never been read.
    pub fn next_offset(&self, bounds: InputBounds, config: &WorkerConfig) -> Result<Option<Offset>> {
        let Some(checkpoint) = self.checkpoint else { return Ok(None) };
        ensure!(!checkpoint.growing, "`rotwatch grow` hasn't finished: stop every scorer, and run it again");
        ensure!(
            checkpoint.partitions == config.partitions,
            "{} has {} partitions, but its state was stored for {}: stop every scorer, and run `rotwatch grow`",
            config.input.topic,
            config.partitions,
            checkpoint.partitions
        );
        config.input.next_offset(self.id, checkpoint, bounds).map(Some)
    }

    pub fn finish(mut self, config: &WorkerConfig) -> Result<Partition> {
        let (id, checkpoint) = (self.id, self.checkpoint.unwrap_or_default());
        let failed = || format!("can't restore state partition {id}");
        let linker = Linker::restore(std::mem::take(&mut self.records.otlp)).with_context(failed)?;
        let engine = Engine::restore(Arc::clone(&config.rules), self.records).with_context(failed)?;
        let found = engine.session_count();
        checkpoint.check_sessions(id, found)?;
        tracing::info!(partition = id, sessions = found, offset = checkpoint.next_offset, "restored");
        Ok(Partition::new(id, engine, linker, self.carried, checkpoint))
    }
}
