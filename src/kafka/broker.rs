//! The worker's `Transport`, on a real cluster.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rdkafka::Offset as At;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

use super::answers::AnswerWriter;
use super::clients::{Context, QUERY_TIMEOUT, incoming, list, offset, survive};
use super::committer::{self, Committer};
use super::consumer::{GroupConsumer, ReadFrom};
use super::distance::{BatchSize, Distance};
use super::transactions::Transactions;
use super::transport::{
    Answer, Ended, Incoming, InputBounds, Offset, Outcome, PartitionId, Polled, Position, Topic, Transaction,
    Transport,
};
use super::{Cluster, Input, TopicId, topic_id};
use crate::domain::units::Timestamp;
use crate::observe::Heartbeat;
use crate::observe::clock;
use crate::scoring::engine::Advice;

pub struct Broker {
    // Dropped in this order, so that no transaction outlives our place in the group.
    committer: Committer,
    input: GroupConsumer,
    events_topic: String,
    state: Arc<BaseConsumer<Context>>,
    state_topic: Arc<str>,
    answers: AnswerWriter,
    batch_size: BatchSize,
}

impl Broker {
    /// Call it on the worker's own thread. `worker` must be unique, and is best the same after a restart.
    pub fn connect(cluster: &Cluster, worker: &str, heartbeat: Arc<Heartbeat>) -> Result<Self> {
        let events_topic = cluster.events_topic();
        let state =
            cluster.consumer("restore", &[("auto.offset.reset", "earliest"), ("fetch.wait.max.ms", "10")])?;
        let distance = Distance::measure(&state, &events_topic);
        let mut input = GroupConsumer::new(cluster, Input::GROUP, ReadFrom::Seek(distance), heartbeat)?;
        input.subscribe(&[cluster.events_topic()])?;
        Topic::SCORING.iter().for_each(|topic| input.watch.add(&cluster.topic(*topic)));
        let transactions =
            Transactions::new(cluster.clone(), cluster.name(&format!("{}.{worker}", Input::GROUP)));
        let (client, topic) = (Arc::clone(&input.client), events_topic.clone());
        Ok(Self {
            committer: Committer::start(transactions, topic.clone(), move || events_id(&client, &topic)),
            input,
            events_topic,
            state,
            answers: AnswerWriter::new(cluster.clone()),
            state_topic: cluster.topic(Topic::State).into(),
            batch_size: BatchSize::new(distance),
        })
    }

    fn note(&mut self, ended: &Ended) {
        if ended.outcome == Outcome::Committed {
            self.batch_size.note_commit(ended.transaction.outbox.bytes_with(0), ended.took);
        }
    }
}

fn events_id(client: &BaseConsumer<impl ConsumerContext>, topic: &str) -> Answer<Option<TopicId>> {
    topic_id::fetch(client.client(), topic, QUERY_TIMEOUT)
        .map_err(|error| format!("can't look up {topic}: {error}"))
}

impl Transport for Broker {
    fn now(&self) -> Timestamp {
        clock::now()
    }

    fn poll(&mut self, wait: Duration) -> Result<Polled> {
        self.input.poll(wait)
    }

    fn seek(&mut self, partition: PartitionId, to: Position) -> Answer<()> {
        let to = match to {
            Position::Beginning => At::Beginning,
            Position::At(offset) => At::Offset(offset),
            Position::End => At::End,
        };
        self.input
            .seek(&self.events_topic, partition, to)
            .map_err(|error| format!("can't seek in it: {error}"))
    }

    fn begin_commit(&mut self, transaction: Transaction) {
        self.committer.begin(transaction, self.input.membership());
    }

    fn try_end_commit(&mut self) -> Result<Option<Ended>> {
        Ok(self.committer.try_end()?.inspect(|ended| self.note(ended)))
    }

    fn end_commit(&mut self) -> Result<Ended> {
        self.committer.end().inspect(|ended| self.note(ended))
    }

    fn batch_bytes(&self) -> usize {
        self.batch_size.bytes
    }

    fn input_bounds(&mut self, partition: PartitionId) -> Answer<InputBounds> {
        let (client, topic) = (&self.input.client, &self.events_topic);
        let topic_id = events_id(client, topic)?;
        let committed = || -> Result<_> {
            let answer = client.committed_offsets(list(topic, [(partition, At::Invalid)])?, QUERY_TIMEOUT)?;
            answer.elements().iter().try_for_each(|element| element.error())?;
            Ok((offset(&answer, topic, partition), answer.elements().iter().all(committer::has_mark)))
        };
        let (committed, committed_by_scorer) =
            committed().map_err(|error| format!("can't read the group's offset: {error}"))?;
        // Only the client that reads a topic keeps track of its leaders.
        let watermarks = client.fetch_watermarks(topic, partition, QUERY_TIMEOUT);
        let (earliest, end) = watermarks.map_err(|error| format!("its leader doesn't answer: {error}"))?;
        Ok(InputBounds { topic_id, committed, committed_by_scorer, earliest, end })
    }

    fn is_offline(&self, partition: PartitionId) -> bool {
        [self.events_topic.as_str(), &*self.state_topic]
            .iter()
            .any(|topic| self.input.watch.is_offline(topic, partition))
    }

    fn send_advice(&mut self, request: u64, advice: &Advice) {
        self.answers.send(request, advice);
    }

    fn open_state(&mut self, partition: PartitionId) -> Result<()> {
        Ok(self.state.incremental_assign(&list(&self.state_topic, [(partition, At::Beginning)])?)?)
    }

    fn close_state(&mut self, partition: PartitionId) -> Result<()> {
        Ok(self.state.incremental_unassign(&list(&self.state_topic, [(partition, At::Invalid)])?)?)
    }

    fn state_end(&mut self, partition: PartitionId) -> Option<Offset> {
        let watermarks = self.state.fetch_watermarks(&self.state_topic, partition, QUERY_TIMEOUT / 4);
        let (_, end) = watermarks
            .inspect_err(|error| tracing::debug!(partition, "can't measure a restore: {error}"))
            .ok()?;
        Some(end)
    }

    fn poll_state(&mut self, wait: Duration) -> Result<Option<Incoming>> {
        match self.state.poll(wait).transpose() {
            Ok(message) => {
                Ok(message.as_ref().map(|message| incoming(message, Arc::clone(&self.state_topic))))
            }
            Err(error) => survive(error, &self.state_topic).map(|()| None),
        }
    }
}
