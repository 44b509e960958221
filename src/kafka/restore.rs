//! Reads a partition's state back, and checks that it belongs with the input.
//!
//! Neither watermarks nor end-of-partition can say when that is done: a zombie's open transaction
//! hides committed state behind it, and markers take up offsets. So we commit a barrier record and
//! read until it appears. Whatever an earlier owner can still commit was written before it.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};

use super::WorkerConfig;
use super::partition::{Checkpoint, Partition};
use super::transport::{Incoming, InputBounds, Outgoing, PartitionId, Position, Topic};
use crate::domain::units::Timestamp;
use crate::formats::otlp::Linker;
use crate::observe::Progress;
use crate::scoring::engine::{Engine, Restore, state};

/// Longer than a zombie's transaction can stay open.
const BARRIER_PATIENCE_SECONDS: u32 = 30;

const START_AFRESH: &str = "to start afresh, give kafka.prefix and kafka.topics.state new names";

pub struct Restoration {
    id: PartitionId,
    barrier: Vec<u8>,
    /// When the barrier was committed, or the latest record was read after that.
    heard_at: Option<Timestamp>,
    records: Restore,
    checkpoint: Option<Checkpoint>,
    pub complete: bool,
    pub progress: Progress,
    /// The disagreement that the last attempt found.
    pub suspicion: Option<String>,
}

impl Restoration {
    pub fn new(id: PartitionId, nonce: u64) -> Self {
        Self {
            id,
            barrier: format!("barrier {nonce:016x}").into_bytes(),
            heard_at: None,
            records: Restore::default(),
            checkpoint: None,
            complete: false,
            progress: Progress::default(),
            suspicion: None,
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
            _ => self.records.take(key, value),
        };
        self.complete |= key == self.barrier;
        taken
            .with_context(|| format!("can't restore state partition {} at offset {}", self.id, record.offset))
    }

    /// Names what is wrong if the group's offset isn't the one that the state was stored with.
    pub fn disagreement(&self, input: InputBounds, config: &WorkerConfig) -> Option<String> {
        let (id, group) = (self.id, &config.group);
        match (self.checkpoint, input.committed?) {
            (None, committed) => Some(format!(
                "group {group} is at offset {committed} of partition {id}, but the state topic has no checkpoint \
                 for it, so the state was deleted. Restore that topic from a copy, or delete the group to score \
                 all retained events again, which repeats their reports"
            )),
            (Some(Checkpoint { next_offset, .. }), committed) if next_offset != committed => Some(format!(
                "group {group} is at offset {committed} of partition {id}, but the state was stored at offset \
                 {next_offset}, so the group's offsets were moved. Delete the group to go on from the state"
            )),
            _ => None,
        }
    }

    /// Where to read the input from.
    pub fn position(&self, input: InputBounds, config: &WorkerConfig) -> Result<Position> {
        let (id, topic) = (self.id, &config.events_topic);
        let Some(Checkpoint { next_offset, partitions, .. }) = self.checkpoint else {
            return Ok(Position::Beginning);
        };
        ensure!(
            partitions == config.partitions,
            "{topic} has {} partitions, but its state was stored for {partitions}, so agents have moved; \
             {START_AFRESH}",
            config.partitions
        );
        ensure!(
            next_offset <= input.end,
            "partition {id} of {topic} ends at offset {}, before the state's {next_offset}, so the topic was \
             made anew; {START_AFRESH}",
            input.end
        );
        if next_offset < input.earliest {
            let gone = format!("offsets {next_offset} to {} of {topic} partition {id}", input.earliest - 1);
            if !config.skip_expired_events {
                bail!(
                    "{gone} were deleted before they were scored; to go on without them, set kafka.skip_expired_events"
                );
            }
            tracing::warn!("skipping {gone}, which were deleted before they were scored");
        }
        Ok(Position::At(next_offset.max(input.earliest)))
    }

    pub fn finish(mut self, config: &WorkerConfig) -> Result<Partition> {
        let (id, checkpoint) = (self.id, self.checkpoint.unwrap_or_default());
        let failed = || format!("can't restore state partition {id}");
        let linker = Linker::restore(std::mem::take(&mut self.records.otlp)).with_context(failed)?;
        let engine = Engine::restore(Arc::clone(&config.rules), self.records).with_context(failed)?;
        let (found, expected) = (engine.session_count(), checkpoint.sessions);
        ensure!(
            found == expected,
            "state partition {id} has {found} sessions, but its checkpoint counts {expected}, so records were \
             deleted; {START_AFRESH}"
        );
        tracing::info!(partition = id, sessions = found, offset = checkpoint.next_offset, "restored");
        Ok(Partition::new(id, engine, linker, checkpoint))
    }
}
