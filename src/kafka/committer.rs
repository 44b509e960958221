//! Commits a worker's transactions on another thread, so that it can score meanwhile.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context as _, Result, bail};
use rdkafka::Offset as At;
use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::topic_partition_list::TopicPartitionListElem;

use super::TopicId;
use super::clients::list;
use super::transactions::Transactions;
use super::transport::{Answer, Ended, Outcome, Transaction};

const CRASHED: &str = "the thread that commits transactions has crashed";

/// A transaction, and the worker's place in its group when it began.
type Job = (Transaction, Option<ConsumerGroupMetadata>);

pub struct Committer {
    /// None stops the thread.
    jobs: Sender<Option<Job>>,
    ended: Receiver<Result<Ended>>,
    thread: Option<JoinHandle<()>>,
}

impl Committer {
    /// It unparks the calling thread whenever a transaction ends. `events_id` asks for the events topic's id.
    pub fn start(
        mut transactions: Transactions,
        events_topic: String,
        events_id: impl Fn() -> Answer<Option<TopicId>> + Send + 'static,
    ) -> Self {
        let ((jobs, waiting), (done, ended)) = (mpsc::channel::<Option<Job>>(), mpsc::channel());
        let worker = thread::current();
        let thread = thread::spawn(move || {
            while let Ok(Some((transaction, group))) = waiting.recv() {
                let began = Instant::now();
                let outcome = match transaction.offsets.is_empty() {
                    true => transactions.commit(transaction.rounds(), None),
                    false => commit(&mut transactions, &transaction, group, &events_topic, events_id()),
                };
                _ = done.send(outcome.map(|outcome| Ended { transaction, outcome, took: began.elapsed() }));
                worker.unpark();
            }
        });
        Self { jobs, ended, thread: Some(thread) }
    }

    pub fn begin(&self, transaction: Transaction, group: Option<ConsumerGroupMetadata>) {
        // If the thread is gone, asking for the end says so.
        _ = self.jobs.send(Some((transaction, group)));
    }

    pub fn try_end(&self) -> Result<Option<Ended>> {
        match self.ended.try_recv() {
            Ok(ended) => ended.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => bail!(CRASHED),
        }
    }

    pub fn end(&self) -> Result<Ended> {
        self.ended.recv().context(CRASHED)?
    }
}

impl Drop for Committer {
    /// Waits for the thread, so that no transaction outlives the worker's place in its group.
    fn drop(&mut self) {
        _ = self.jobs.send(None);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn commit(
    transactions: &mut Transactions,
    transaction: &Transaction,
    group: Option<ConsumerGroupMetadata>,
    events_topic: &str,
    events_id: Answer<Option<TopicId>>,
) -> Result<Outcome> {
    if let Err(outcome) = transaction.check_topic(events_id) {
        return Ok(outcome);
    }
    let Some(group) = group else {
        return Ok(Outcome::Aborted("the consumer group has gone on without this worker".into()));
    };
    let offsets = list(events_topic, transaction.offsets.iter().map(|&(id, at)| (id, At::Offset(at))))?;
    offsets.elements().iter_mut().for_each(|element| element.set_metadata(mark(element.offset())));
    let rounds = transaction.rounds();
    let (records, partitions) = (rounds.iter().map(Vec::len).sum::<usize>(), offsets.count());
    tracing::info_span!("commit", records, partitions)
        .in_scope(|| transactions.commit(rounds, Some((offsets, group))))
}

/// An offset's metadata. It names the offset, since a tool that moves one may keep its metadata.
fn mark(offset: At) -> String {
    format!("rotwatch {}", offset.to_raw().unwrap_or_default())
}

pub fn has_mark(committed: &TopicPartitionListElem) -> bool {
    committed.metadata() == mark(committed.offset())
}
