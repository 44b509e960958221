//! Taking partitions from their assignment to work, a slice at a time so that the others go on.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{SLICE_MS, Worker};
use crate::kafka::restore::Restoration;
use crate::kafka::transport::{Answer, Ended, Outcome, PartitionId, Position, Transaction, Transport};

/// How long a step may go on putting restored partitions to work, while others are running.
const RESUMING_MS: i64 = 1000;

impl<L: Transport> Worker<L> {
    pub(super) fn begin_restore(&mut self, id: PartitionId, suspicion: Option<String>) -> Result<()> {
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

    pub(super) fn restore(&mut self) -> Result<()> {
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
            partition.start_at(next_offset.unwrap_or(input.earliest), input);
            partition.panics = self.panics.remove(&id).unwrap_or_default();
            self.running.insert(id, partition);
        }
        Ok(Ok(()))
    }
}
