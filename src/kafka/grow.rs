//! Gives the events and state topics more partitions, and moves each session to its agent's new one.
//!
//! It joins the scorers' group and must own every partition, so that the brokers refuse its writes if
//! a scorer turns up. Every transaction leaves each checkpoint true, and marked as growing until the
//! last. So no scorer starts on a half-done job, and a second run finishes it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use rdkafka::consumer::Consumer as _;
use serde::Serialize;
use tokio::runtime::Handle;

use super::carried::CarriedEvent;
use super::checkpoint::{Checkpoint, Input};
use super::metadata::TIMEOUT;
use super::registry::{Admission, Registry, SchemaWait};
use super::restore::barrier_key;
use super::transport::{
    Answer, Offset, Outcome, Outgoing, PartitionId, Polled, Position, Topic, Transaction, Transport,
};
use super::{Broker, Cluster, dead_letter, key_hash};
use crate::domain::units::Timestamp;
use crate::formats::otlp::Linker;
use crate::observe::Stats;
use crate::scoring::engine::state;

/// These keep a transaction far inside its timeout.
const BATCH_RECORDS: usize = 10_000;
const BATCH_BYTES: usize = 4 << 20;
const POLL: Duration = Duration::from_millis(100);
/// How long to wait for the brokers before giving up.
const PATIENCE_SECONDS: u32 = 60;
/// Longer than a scorer that was killed stays in its group.
const DEPARTURE_SECONDS: u32 = 15;
/// Twice the time in which our own producers learn of new partitions.
const PRODUCERS_SECONDS: u32 = 6;
const STOP_SCORERS: &str = "stop every scorer first";

#[derive(Debug, Default, Serialize)]
pub struct Grown {
    pub partitions: i32,
    pub sessions: usize,
    pub sessions_moved: usize,
    /// Those that were waiting to be scored.
    pub events_carried: usize,
    pub dead_letters: usize,
}

/// With no `wanted`, it goes to as many partitions as either topic has. It blocks.
pub fn grow(
    cluster: &Cluster,
    registry: Option<&Registry>,
    wanted: Option<i32>,
    runtime: &Handle,
) -> Result<Grown> {
    let count = |topic| {
        cluster
            .partitions(topic)?
            .with_context(|| format!("there is no topic {}: check kafka.prefix", cluster.topic(topic)))
    };
    let (events, state) = (count(Topic::Events)?, count(Topic::State)?);
    let wanted = wanted.unwrap_or(events.max(state));
    ensure!(
        wanted >= events.max(state),
        "there are {} partitions, and Kafka can't take any away",
        events.max(state)
    );
    await_empty_group(cluster)?;
    let broker = Broker::connect(cluster, "grow", Stats::new().heartbeat("grow", false))?;
    Growth::new(
        broker,
        Input::of(cluster),
        SchemaWait::new(Registry::schemas(registry)),
        wanted,
        fastrand::u64(..),
    )
    .run(events, state, |topic| Ok(runtime.block_on(cluster.widen(topic, wanted))?))
}

/// Joining would take partitions from scorers that are still at work.
fn await_empty_group(cluster: &Cluster) -> Result<()> {
    let (client, group) = (cluster.consumer(Input::GROUP, &[])?, cluster.name(Input::GROUP));
    for _ in 0..DEPARTURE_SECONDS {
        let listed = client
            .fetch_group_list(Some(&group), TIMEOUT)
            .with_context(|| format!("can't look up the group {group}"))?;
        if listed.groups().iter().all(|group| group.members().is_empty()) {
            return Ok(());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    bail!("the group {group} has members: {STOP_SCORERS}")
}

/// The latest value of each key in one state partition.
type State = BTreeMap<Vec<u8>, Vec<u8>>;

/// Records that must stay together, and the hash of the key that places them.
struct Unit {
    key_hash: i32,
    keys: Vec<Vec<u8>>,
    is_session: bool,
}

pub(super) struct Growth<T> {
    transport: T,
    input: Input,
    schema_wait: SchemaWait,
    nonces: fastrand::Rng,
    owned: BTreeSet<PartitionId>,
    checkpoints: BTreeMap<PartitionId, Checkpoint>,
    batch: Vec<Outgoing>,
    batch_bytes: usize,
    grown: Grown,
}

impl<T: Transport> Growth<T> {
    pub fn new(transport: T, input: Input, schema_wait: SchemaWait, partitions: i32, seed: u64) -> Self {
        Self {
            transport,
            input,
            schema_wait,
            nonces: fastrand::Rng::with_seed(seed),
            owned: BTreeSet::new(),
            checkpoints: BTreeMap::new(),
            batch: Vec::new(),
            batch_bytes: 0,
            grown: Grown { partitions, ..Grown::default() },
        }
    }

    /// `events` and `state` are the topics' partitions now, and `widen` adds the rest to one.
    pub fn run(
        mut self,
        events: i32,
        state: i32,
        mut widen: impl FnMut(Topic) -> Result<()>,
    ) -> Result<Grown> {
        let partitions = self.grown.partitions;
        self.own(events)?;
        for id in 0..state {
            let stored = self.read_state(id)?;
            let checkpoint =
                stored.get(Checkpoint::KEY).map(|bytes| state::decode::<Checkpoint>(bytes)).transpose()?;
            let sessions = units(&stored)?.iter().filter(|unit| unit.is_session).count();
            checkpoint.unwrap_or_default().check_sessions(id, sessions)?;
            self.checkpoints.extend(checkpoint.map(|checkpoint| (id, checkpoint)));
        }
        (0..events).try_for_each(|id| self.check_input(id))?;

        // No scorer starts while the topics' counts differ, and by the time that they don't, all is marked.
        widen(Topic::State)?;
        for id in 0..partitions {
            self.checkpoints.entry(id).or_default().growing = true;
        }
        self.commit()?;
        widen(Topic::Events)?;
        let producers_know_at = self.transport.now().plus_seconds(PRODUCERS_SECONDS);
        self.own(partitions)?;
        (events..partitions).try_for_each(|id| self.check_input(id))?;
        (0..partitions).try_for_each(|id| self.move_state(id))?;

        while self.transport.now() < producers_know_at {
            self.poll(POLL)?;
        }
        let ends = (0..partitions).map(|id| Ok(self.ask(|transport| transport.input_bounds(id))?.end));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        (0..).zip(ends).try_for_each(|(id, end)| self.carry_events(id, end))?;

        for checkpoint in self.checkpoints.values_mut() {
            // A partition's clock may be ahead of the events that it has been given, and would expire their sessions.
            *checkpoint =
                Checkpoint { partitions, growing: false, clock: Timestamp::default(), ..*checkpoint };
            self.grown.sessions += checkpoint.sessions;
        }
        self.commit().map(|()| self.grown)
    }

    fn own(&mut self, partitions: i32) -> Result<()> {
        let deadline = self.deadline();
        while !(0..partitions).all(|id| self.owned.contains(&id)) {
            ensure!(
                self.transport.now() < deadline,
                "the group {} doesn't give us every partition: {STOP_SCORERS}",
                self.input.group
            );
            self.poll(POLL)?;
        }
        Ok(())
    }

    /// Refuses what a scorer would refuse, and notes where the partition's unscored events begin.
    fn check_input(&mut self, id: PartitionId) -> Result<()> {
        let (bounds, stored) =
            (self.ask(|transport| transport.input_bounds(id))?, self.checkpoints.get(&id).copied());
        if let Some(found) = self.input.disagreement(id, stored, bounds) {
            bail!(found);
        }
        let next_offset =
            stored.map_or(Ok(bounds.earliest), |stored| self.input.next_offset(id, stored, bounds))?;
        self.checkpoints
            .insert(id, Checkpoint { next_offset, topic_id: bounds.topic_id, ..stored.unwrap_or_default() });
        Ok(())
    }

    /// Reads up to a barrier, as a restore does.
    fn read_state(&mut self, id: PartitionId) -> Result<State> {
        let (barrier, mut state) = (barrier_key(self.nonces.u64(..)), State::new());
        self.transact(vec![Outgoing::new(Topic::State, Some(id), barrier.clone(), None)], Vec::new())?;
        self.transport.open_state(id)?;
        let (mut deadline, mut polled_at) = (self.deadline(), self.transport.now());
        loop {
            let (record, now) = (self.transport.poll_state(POLL)?, self.transport.now());
            if let Some(record) = record.filter(|record| record.partition == id) {
                deadline = self.deadline();
                match (record.key.unwrap_or_default(), record.value) {
                    (key, _) if key == barrier => return self.transport.close_state(id).map(|()| state),
                    (key, Some(value)) => state.insert(key, value),
                    (key, None) => state.remove(&key),
                };
            }
            ensure!(now < deadline, "can't read state partition {id}: no answer in time");
            // A member that doesn't poll loses its place.
            if now > polled_at.plus_seconds(1) {
                self.poll(Duration::ZERO)?;
                polled_at = now;
            }
        }
    }

    fn move_state(&mut self, id: PartitionId) -> Result<()> {
        let mut state = self.read_state(id)?;
        for unit in units(&state)? {
            let home = unit.key_hash % self.grown.partitions;
            if home == id {
                continue;
            }
            for key in unit.keys {
                self.push(Outgoing::new(Topic::State, Some(home), key.clone(), state.remove(&key)));
                self.push(Outgoing::new(Topic::State, Some(id), key, None));
            }
            if unit.is_session {
                self.checkpoint(id).sessions -= 1;
                self.checkpoint(home).sessions += 1;
                self.grown.sessions_moved += 1;
            }
            self.commit_if_full()?;
        }
        self.commit()
    }

    /// Takes the partition's unscored events up to `end` off the events topic's account, into the state.
    fn carry_events(&mut self, id: PartitionId, end: Offset) -> Result<()> {
        let mut next = self.checkpoint(id).next_offset;
        self.ask(|transport| transport.seek(id, Position::At(next)))?;
        let (mut deadline, mut time) = (self.deadline(), Timestamp::default());
        while next < end {
            if self.transport.now() > deadline {
                let silence = format!("can't read {} partition {id}: no answer in time", self.input.topic);
                bail!(self.schema_wait.obstacle(&self.input.topic).unwrap_or(silence));
            }
            self.schema_wait.reopen(|id, offset| self.transport.seek(id, Position::At(offset)).is_ok());
            match self.poll(POLL)? {
                Polled::Record(record) if record.partition == id && (next..end).contains(&record.offset) => {
                    let value = record.value.as_deref().unwrap_or_default();
                    let Admission::Admitted(schema) = self.schema_wait.admit(id, record.offset, value) else {
                        continue;
                    };
                    // A partition's own order holds, even where its times go back.
                    time = time.max(record.timestamp.unwrap_or_default());
                    (next, deadline) = (record.offset + 1, self.deadline());
                    let carried = match CarriedEvent::new(&record, schema.as_deref()) {
                        Ok(event) => {
                            self.grown.events_carried += 1;
                            let home = event.key_hash % self.grown.partitions;
                            Outgoing::new(
                                Topic::State,
                                Some(home),
                                CarriedEvent::state_key(&record, time),
                                Some(state::encode(&event)),
                            )
                        }
                        Err(cause) => {
                            self.grown.dead_letters += 1;
                            dead_letter::of(record, &self.input.topic, &cause)
                        }
                    };
                    self.push(carried);
                }
                _ if self.schema_wait.holds(id) => {}
                Polled::Record(record) if record.partition == id && record.offset >= end => next = end,
                Polled::CaughtUp(partition, Some(position)) if partition == id => {
                    next = position.clamp(next, end)
                }
                _ => {}
            }
            self.checkpoint(id).next_offset = next;
            self.commit_if_full()?;
        }
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Polled> {
        let polled = self.transport.poll(wait)?;
        match &polled {
            Polled::Assigned(ids) => self.owned.extend(ids),
            Polled::Revoked(_) | Polled::Lost => {
                bail!("the group {} has taken partitions from us: {STOP_SCORERS}", self.input.group)
            }
            _ => {}
        }
        Ok(polled)
    }

    fn ask<A>(&mut self, mut question: impl FnMut(&mut T) -> Answer<A>) -> Result<A> {
        let deadline = self.deadline();
        loop {
            match question(&mut self.transport) {
                Ok(answer) => return Ok(answer),
                Err(cause) if self.transport.now() > deadline => {
                    bail!("can't use {}: {cause}", self.input.topic)
                }
                Err(_) => _ = self.poll(POLL)?,
            }
        }
    }

    fn push(&mut self, record: Outgoing) {
        self.batch_bytes += record.bytes();
        self.batch.push(record);
    }

    fn commit_if_full(&mut self) -> Result<()> {
        if self.batch.len() < BATCH_RECORDS && self.batch_bytes < BATCH_BYTES {
            Ok(())
        } else {
            self.commit()
        }
    }

    fn commit(&mut self) -> Result<()> {
        let mut records = std::mem::take(&mut self.batch);
        self.batch_bytes = 0;
        records.extend(self.checkpoints.iter().map(|(id, checkpoint)| checkpoint.record(*id)));
        let ours = self.checkpoints.iter().filter(|(id, _)| self.owned.contains(id));
        let offsets = Vec::from_iter(ours.map(|(id, checkpoint)| (*id, checkpoint.next_offset)));
        self.transact(records, offsets)
    }

    /// An abort is routine while the producer has yet to hear of the new partitions.
    fn transact(&mut self, records: Vec<Outgoing>, offsets: Vec<(PartitionId, Offset)>) -> Result<()> {
        let mut transaction = Transaction { records, offsets, ..Transaction::default() };
        let deadline = self.transport.now().plus_seconds(DEPARTURE_SECONDS);
        loop {
            let ended = self.transport.commit(transaction)?;
            transaction = ended.transaction;
            match ended.outcome {
                Outcome::Committed => return Ok(()),
                // No state partition is open, so this only waits, where a poll for events would lose some.
                Outcome::Aborted(_) if self.transport.now() < deadline => {
                    _ = self.transport.poll_state(POLL)?
                }
                Outcome::Aborted(cause) | Outcome::Unknown(cause) => bail!(cause),
            }
        }
    }

    fn checkpoint(&mut self, id: PartitionId) -> &mut Checkpoint {
        self.checkpoints.entry(id).or_default()
    }

    fn deadline(&self) -> Timestamp {
        self.transport.now().plus_seconds(PATIENCE_SECONDS)
    }
}

/// All that is in a state partition but its checkpoint, in an order in which it is safe to move.
fn units(state: &State) -> Result<Vec<Unit>> {
    let single = |key_hash, key: &[u8]| Unit { key_hash, keys: vec![key.to_vec()], is_session: false };
    let (mut units, mut records) = (Vec::new(), Vec::new());
    for (key, value) in state.iter().filter(|(key, _)| *key != Checkpoint::KEY) {
        match key.starts_with(CarriedEvent::PREFIX) {
            true => units.push(single(state::decode::<CarriedEvent>(value)?.key_hash, key)),
            false => records.push((key.as_slice(), value.as_slice())),
        }
    }
    let state::Owners { sessions, otlp } = state::Owners::of(records)?;
    units.extend(sessions.into_iter().map(|(agent_id, keys)| Unit {
        key_hash: key_hash(agent_id.as_bytes()),
        keys,
        is_session: true,
    }));
    units.extend(
        Linker::placement(&otlp)?
            .into_iter()
            .map(|(key, topic_key)| single(key_hash(topic_key.as_bytes()), &key)),
    );
    Ok(units)
}
