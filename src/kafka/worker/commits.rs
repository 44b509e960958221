//! Sealing what has been gathered into a transaction, and acting on how that ends.

use anyhow::Result;

use super::Worker;
use crate::kafka::partition::Receipt;
use crate::kafka::transport::{Ended, Outcome, Transaction, Transport};
use crate::observe::Counter;

impl<L: Transport> Worker<L> {
    pub(super) fn is_committing(&self) -> bool {
        self.spare.is_none()
    }

    /// There is no poll in here, so no partition can leave between sealing and beginning.
    pub(super) fn begin_commit(&mut self) -> Result<()> {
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

    pub(super) fn settle(&mut self, Ended { transaction, outcome, took }: Ended) -> Result<()> {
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

    pub(super) fn count(&mut self, outcome: Outcome) {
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
}
