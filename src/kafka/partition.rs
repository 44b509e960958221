//! One input partition at work: its engine, and the output that is still to be committed.

use std::collections::BTreeMap;

use super::carried::CarriedEvent;
use super::checkpoint::Checkpoint;
use super::registry::{Admission, SchemaWait};
use super::transport::{
    FIRST_ARRIVAL, FORWARDED, Incoming, InputBounds, Offset, Outbox, Outgoing, PartitionId, TRIGGER, Topic,
};
use super::{TopicId, WorkerConfig, dead_letter, forget, home_of};
use crate::domain::event::Event;
use crate::domain::report::Report;
use crate::domain::units::Timestamp;
use crate::formats::codec::{self, Encoding};
use crate::formats::embedding;
use crate::formats::otlp::{Linker, Span, span};
use crate::observe::{Counter, PendingCounts};
use crate::scoring::engine::{Advice, Engine, Refusal, Room};

/// Records that panicked the engine, by where they were first read. Read again, each becomes a dead letter.
pub type Panics = BTreeMap<(PartitionId, Offset), Refusal>;

/// What must not be told until its events are committed.
#[derive(Default)]
pub struct Receipt {
    pub counts: PendingCounts,
    /// For requests for advice, by their ids.
    pub answers: Vec<(u64, Advice)>,
}

pub struct Partition {
    id: PartitionId,
    pub engine: Engine,
    linker: Linker,
    pub next_offset: Offset,
    pub topic_id: Option<TopicId>,
    /// By their keys in the state, which are in the order to score them.
    carried: BTreeMap<Vec<u8>, CarriedEvent>,
    /// Until those are scored and the input is sought again, nothing else is taken.
    pub carrying: bool,
    clock: Timestamp,
    caught_up: bool,
    /// The offset in the last checkpoint that was sealed or restored.
    sealed_offset: Offset,
    /// Set by any change that only a seal would store.
    unsealed: bool,
    counts: PendingCounts,
    answers: Vec<(u64, Advice)>,
    /// Set from a seal until its commit.
    sealed: Option<Receipt>,
    dead_letters: u64,
    pub panics: Panics,
    /// The engine may be half changed, so the partition must be restored before anything is committed.
    pub has_panicked: bool,
}

impl Partition {
    pub fn new(
        id: PartitionId,
        mut engine: Engine,
        linker: Linker,
        carried: BTreeMap<Vec<u8>, CarriedEvent>,
        from: Checkpoint,
    ) -> Self {
        engine.fleet_metrics.publish();
        Self {
            id,
            engine,
            linker,
            next_offset: from.next_offset,
            topic_id: from.topic_id,
            carrying: !carried.is_empty(),
            carried,
            clock: from.clock,
            caught_up: false,
            sealed_offset: from.next_offset,
            unsealed: false,
            sealed: None,
            counts: PendingCounts::default(),
            dead_letters: 0,
            answers: Vec::new(),
            panics: Panics::new(),
            has_panicked: false,
        }
    }

    /// The next commit records any events that were skipped, an id that the checkpoint lacked, and an offset
    /// that the group lacked.
    pub fn start_at(&mut self, next_offset: Offset, input: InputBounds) {
        let is_recorded = self.topic_id == input.topic_id && input.committed == Some(next_offset);
        self.unsealed = self.sealed_offset > 0 && !is_recorded;
        (self.next_offset, self.topic_id) = (next_offset, input.topic_id);
    }

    /// Returns false if there are no more.
    pub fn take_carried(
        &mut self,
        now: Timestamp,
        room: Room,
        config: &WorkerConfig,
        outbox: &mut Outbox,
    ) -> bool {
        let Some((key, event)) = self.carried.pop_first() else { return false };
        let (hash, record) = (event.original_hash, event.into_record());
        let arrival = record.appended_at.unwrap_or(now);
        (self.clock, self.unsealed) = (self.clock.max(arrival), true);
        outbox.push_copy(self.id, Outgoing::new(Topic::State, Some(self.id), key, None));
        if let Err(cause) = self.score(&record, None, arrival, room, config, outbox) {
            let mut letter = self.set_aside(record, &cause, config);
            letter.headers.retain(|(name, _)| *name != dead_letter::HASH);
            letter.headers.push((dead_letter::HASH, hash.to_string()));
            outbox.push_copy(self.id, letter);
        }
        true
    }

    pub fn take(
        &mut self,
        record: Incoming,
        schema_wait: &mut SchemaWait,
        now: Timestamp,
        room: Room,
        config: &WorkerConfig,
        outbox: &mut Outbox,
    ) {
        if record.offset < self.next_offset || self.carrying {
            return;
        }
        let value = record.value.as_deref().unwrap_or_default();
        let Admission::Admitted(schema) = schema_wait.admit(self.id, record.offset, value) else {
            self.caught_up = false;
            return;
        };
        let arrival = record.appended_at.unwrap_or(now);
        (self.next_offset, self.caught_up) = (record.offset + 1, false);
        self.clock = self.clock.max(arrival);
        if let Err(cause) = self.score(&record, schema.as_deref(), arrival, room, config, outbox) {
            outbox.push_copy(self.id, self.set_aside(record, &cause, config));
        }
    }

    fn set_aside(&mut self, record: Incoming, cause: &anyhow::Error, config: &WorkerConfig) -> Outgoing {
        self.dead_letters += 1;
        // Ever more seldom, so that a flood of them doesn't become one in the log.
        if self.dead_letters.is_power_of_two() {
            let (partition, offset, so_far) = (record.partition, record.offset, self.dead_letters);
            tracing::warn!(
                partition,
                offset,
                so_far,
                "dead letter: {}",
                dead_letter::without_quotation(&cause.to_string())
            );
        }
        self.counts.add(Counter::DeadLetters);
        dead_letter::of(record, &config.input.topic, cause)
    }

    fn score(
        &mut self,
        record: &Incoming,
        schema: Option<&codec::WriterSchema>,
        arrival: Timestamp,
        room: Room,
        config: &WorkerConfig,
        outbox: &mut Outbox,
    ) -> anyhow::Result<()> {
        let value = record.value.as_deref().unwrap_or_default();
        if let Some(answer) = forget::answer(record, arrival, &mut self.engine, &mut self.linker) {
            self.answers.push(answer);
            return Ok(());
        }
        if let Some(spans) = span::decode(value) {
            self.link(spans?, arrival, outbox);
            return Ok(());
        }
        let event = codec::decode_event_with(value, schema, embedding::model())?;
        let home = home_of(&event, config.partitions);
        if home != self.id {
            anyhow::ensure!(!record.forwarded, "it was forwarded, but its agent belongs to partition {home}");
            return self.forward(event, home, arrival, outbox);
        }
        let place = (record.partition, record.offset);
        let applied = match self.panics.get(&place) {
            Some(panic) => Err(panic.clone()),
            None => match self.engine.admit(&event, arrival, room) {
                Err(panic @ Refusal::Panicked(_)) => {
                    tracing::error!(partition = record.partition, offset = record.offset, "{panic}");
                    self.panics.insert(place, panic);
                    self.has_panicked = true;
                    return Ok(());
                }
                applied => applied,
            },
        };
        if let Some(ask) = record.ask {
            self.answers.push((ask.id, self.engine.advise(&event, &applied, ask.fingerprint)));
        }
        if let Some(report) = self.counts.applied(applied?, arrival) {
            self.report(&report, arrival, config, outbox);
        }
        Ok(())
    }

    /// The events go by way of the topic to their agents' partitions, in the transaction that takes the spans.
    fn link(&mut self, spans: Vec<Span>, arrival: Timestamp, outbox: &mut Outbox) {
        for event in spans.into_iter().flat_map(|span| self.linker.link(span, arrival)) {
            let value = Encoding::Json.event(&event);
            outbox.push_copy(self.id, Outgoing::new(Topic::Events, None, event.agent_id.into(), Some(value)));
        }
    }

    /// Clients hash keys differently, and some send none. An agent's state must still be in one place.
    fn forward(
        &mut self,
        event: Event,
        home: PartitionId,
        arrival: Timestamp,
        outbox: &mut Outbox,
    ) -> anyhow::Result<()> {
        let event = Event { timestamp: event.timestamp.or(Some(arrival)), ..event };
        let value = Encoding::Json.event(&event);
        anyhow::ensure!(
            value.len() < 900_000,
            "it is in the wrong partition, and too large to forward: key it by agent_id"
        );
        let record = Outgoing::new(Topic::Events, Some(home), event.agent_id.into_bytes(), Some(value));
        self.counts.add(Counter::Forwarded);
        outbox.push_copy(
            self.id,
            Outgoing {
                headers: vec![(FORWARDED, self.id.to_string()), (FIRST_ARRIVAL, arrival.0.to_string())],
                ..record
            },
        );
        Ok(())
    }

    fn report(&mut self, report: &Report, arrival: Timestamp, config: &WorkerConfig, outbox: &mut Outbox) {
        self.counts.report(report);
        let key = outbox.copy(report.agent_id.as_bytes());
        let value = outbox.write(|bytes| config.encoding.append_report(report, bytes));
        let headers = report.triggers().take(1).map(|_| (TRIGGER, "true".into())).collect();
        let record = Outgoing::new(Topic::Reports, None, key, Some(value));
        outbox.push(self.id, Outgoing { timestamp: Some(arrival), headers, ..record });
    }

    pub fn catch_up(&mut self, position: Option<Offset>) {
        if self.carrying {
            return;
        }
        self.caught_up = true;
        self.next_offset = self.next_offset.max(position.unwrap_or(0));
    }

    /// In a backlog, an agent that seems idle by the wall clock may have events waiting.
    pub fn expire(
        &mut self,
        now: Timestamp,
        most_records: usize,
        config: &WorkerConfig,
        outbox: &mut Outbox,
    ) {
        let now = if self.caught_up { now } else { self.clock };
        self.linker.expire(now.minus_seconds(config.rules.scoring.idle_seconds), most_records);
        for report in self.engine.expire(now, most_records) {
            self.report(&report, now, config, outbox);
        }
    }

    /// Whatever puts a record in the outbox makes this true: it moves the offset or changes the state.
    pub fn has_work(&self) -> bool {
        self.unsealed
            || self.sealed.is_some()
            || self.engine.unstored() + self.linker.unstored() > 0
            || self.next_offset != self.sealed_offset
    }

    /// Moves the engine's changes to the outbox. Returns the checkpoint that must follow them.
    pub fn seal(&mut self, config: &WorkerConfig, outbox: &mut Outbox) -> Outgoing {
        (self.sealed_offset, self.unsealed) = (self.next_offset, false);
        let receipt = self.sealed.get_or_insert_default();
        receipt.counts.append(std::mem::take(&mut self.counts));
        receipt.answers.append(&mut self.answers);
        let mut store = |key: &[u8], value: Option<&[u8]>| {
            let (key, value) = (outbox.copy(key), value.map(|value| outbox.copy(value)));
            outbox.push(self.id, Outgoing::new(Topic::State, Some(self.id), key, value));
        };
        self.engine.store_changes(&mut store);
        self.linker.store_changes(store);
        let checkpoint = Checkpoint {
            next_offset: self.next_offset,
            clock: self.clock,
            partitions: config.partitions,
            sessions: self.engine.session_count(),
            topic_id: self.topic_id,
            growing: false,
        };
        checkpoint.record(self.id)
    }

    /// Notes that all up to the last seal is committed. Later events may have been taken meanwhile.
    pub fn committed(&mut self) -> Receipt {
        self.panics.retain(|&(id, offset), _| id != self.id || offset >= self.sealed_offset);
        self.engine.fleet_metrics.publish();
        self.sealed.take().unwrap_or_default()
    }
}
