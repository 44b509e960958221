//! Kafka in memory: transactions, the last stable offset, compaction and a cooperative group.

mod commit;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroU128;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;

use super::Sabotage;
use crate::domain::units::Timestamp;
use crate::kafka::TopicId;
use crate::kafka::transport::*;
use commit::Commit;

pub const PARTITIONS: i32 = 3;
const TRANSACTION_SECONDS: u32 = 2;

#[derive(Debug, thiserror::Error)]
#[error("killed")]
pub struct Killed;

pub struct Cluster {
    pub rng: Rng,
    pub now: Timestamp,
    pub faults: bool,
    /// Of the events topic.
    pub partitions: i32,
    /// An events partition whose leader never answers, though the brokers still list it.
    pub unanswering: Option<PartitionId>,
    events_id: TopicId,
    sabotage: Option<Sabotage>,
    /// A slot with no record is a transaction's marker, or was compacted away.
    logs: BTreeMap<(Topic, PartitionId), Vec<Option<Entry>>>,
    transactions: Vec<TransactionState>,
    offsets: BTreeMap<PartitionId, Offset>,
    members: Vec<Member>,
    /// The group's view. An evicted member still believes in its own.
    owners: BTreeMap<PartitionId, usize>,
    generation: u32,
}

struct Entry {
    record: Incoming,
    transaction: Option<usize>,
}

struct TransactionState {
    /// None while it is open.
    committed: Option<bool>,
    deadline: Timestamp,
    /// Whether its commit is on the way to the coordinator.
    may_commit: bool,
    offsets: Vec<(PartitionId, Offset)>,
    touched: BTreeSet<(Topic, PartitionId)>,
}

#[derive(Default)]
struct Member {
    in_group: bool,
    /// It has missed a generation, so its next offsets will be refused.
    behind: bool,
    news: VecDeque<Polled>,
}

impl Cluster {
    pub fn new(seed: u64, now: Timestamp, sabotage: Option<Sabotage>) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            now,
            faults: true,
            partitions: PARTITIONS,
            unanswering: None,
            events_id: TopicId(NonZeroU128::MIN),
            sabotage,
            logs: BTreeMap::new(),
            transactions: Vec::new(),
            offsets: BTreeMap::new(),
            members: Vec::new(),
            owners: BTreeMap::new(),
            generation: 0,
        }
    }

    fn unlucky(&mut self, one_in: u8) -> bool {
        self.faults && self.rng.u8(..one_in) == 0
    }

    fn events_id(&mut self) -> Answer<Option<TopicId>> {
        if self.unlucky(20) { Err("no answer".into()) } else { Ok(Some(self.events_id)) }
    }

    pub fn append(&mut self, record: RecordRef, transaction: Option<usize>) {
        let place = (record.topic, record.partition.unwrap_or(0));
        let transport = self.logs.entry(place).or_default();
        let record = Incoming {
            partition: place.1,
            offset: transport.len() as Offset,
            topic: Default::default(),
            appended_at: Some(self.now),
            timestamp: Some(self.now),
            key: record.key.map(Vec::from),
            value: record.value.map(Vec::from),
            ask: None,
            forwarded: record.headers.iter().any(|(name, _)| *name == FORWARDED),
            first_arrival: record
                .headers
                .iter()
                .find(|(name, _)| *name == FIRST_ARRIVAL)
                .map(|(_, at)| Timestamp(at.parse().unwrap())),
        };
        transport.push(Some(Entry { record, transaction }));
        transaction.into_iter().for_each(|id| _ = self.transactions[id].touched.insert(place));
    }

    fn end(&mut self, id: usize, commit: bool) {
        let transaction = &mut self.transactions[id];
        transaction.committed = Some(commit);
        transaction.touched.iter().for_each(|place| self.logs.entry(*place).or_default().push(None));
        self.offsets.extend(transaction.offsets.iter().copied().filter(|_| commit));
    }

    pub fn pass(&mut self, millis: i64) {
        self.now.0 += millis;
        for id in 0..self.transactions.len() {
            let TransactionState { committed, deadline, may_commit, .. } = self.transactions[id];
            if committed.is_none() && deadline <= self.now {
                let commit = may_commit && self.rng.bool();
                self.end(id, commit);
            }
        }
    }

    /// The next committed record from `position` on, short of any open transaction.
    fn read(&self, place: (Topic, PartitionId), position: &mut Offset) -> Option<Incoming> {
        let lax = |sabotage| place.0 == Topic::State && self.sabotage == Some(sabotage);
        while let Some(slot) = self.logs.get(&place)?.get(*position as usize) {
            let transaction = slot.as_ref().and_then(|entry| entry.transaction);
            let visible = match transaction.map_or(Some(true), |id| self.transactions[id].committed) {
                None if lax(Sabotage::RestoreSkipsOpenTransactions) => false,
                None => return None,
                Some(committed) => committed || lax(Sabotage::RestoreReadsAbortedState),
            };
            *position += 1;
            if let Some(entry) = slot.as_ref().filter(|_| visible) {
                return Some(entry.record.clone());
            }
        }
        None
    }

    pub fn committed(&self, topic: Topic, partition: PartitionId) -> Vec<Incoming> {
        let mut position = 0;
        std::iter::from_fn(|| self.read((topic, partition), &mut position)).collect()
    }

    pub fn compact(&mut self) {
        for partition in 0..self.partitions {
            let mut latest = BTreeMap::new();
            for record in self.committed(Topic::State, partition) {
                if let Some(older) = latest.insert(record.key, record.offset) {
                    self.logs.entry((Topic::State, partition)).or_default()[older as usize] = None;
                }
            }
        }
    }

    /// Deletes the events topic and makes it again. As in librdkafka, consumers keep their positions.
    pub fn replace_events(&mut self) {
        self.logs.retain(|(topic, _), _| *topic != Topic::Events);
        self.offsets.clear();
        self.events_id = TopicId(self.events_id.0.saturating_add(1));
    }

    pub fn is_drained(&self) -> bool {
        let unread = |partition| {
            let mut position = self.offsets.get(&partition).copied().unwrap_or(0);
            self.read((Topic::Events, partition), &mut position).is_some()
        };
        !(0..self.partitions).any(unread)
            && self.transactions.iter().all(|transaction| transaction.committed.is_some())
    }

    /// As when a session times out: its partitions move on at once, and it isn't told.
    pub fn evict(&mut self, member: usize) {
        self.members[member].in_group = false;
        self.owners.retain(|_, owner| *owner != member);
    }

    /// Asks a partition's owner to give it up.
    pub fn revoke(&mut self) {
        let partition = self.rng.i32(0..self.partitions);
        if let Some(owner) = self.owners.get(&partition) {
            self.members[*owner].news.push_back(Polled::Revoked(vec![partition]));
        }
    }

    pub fn assign(&mut self) {
        let present = Vec::from_iter((0..self.members.len()).filter(|member| self.members[*member].in_group));
        for partition in 0..self.partitions {
            if !self.owners.contains_key(&partition)
                && let Some(&member) = self.rng.choice(&present)
            {
                self.owners.insert(partition, member);
                self.generation += 1;
                self.members[member].news.push_back(Polled::Assigned(vec![partition]));
                present.iter().for_each(|member| self.members[*member].behind = self.rng.bool());
            }
        }
    }
}

/// One process's clients.
pub struct Connection {
    cluster: Rc<RefCell<Cluster>>,
    pub member: usize,
    /// Each with its position, and whether its end has been announced.
    inputs: BTreeMap<PartitionId, (Offset, bool)>,
    states: BTreeMap<PartitionId, Offset>,
    commit: Option<Commit>,
    batch_bytes: usize,
    /// Aborted output that a sabotage keeps back.
    withheld: Outbox,
}

impl Connection {
    pub fn join(cluster: &Rc<RefCell<Cluster>>) -> Self {
        let Cluster { members, rng, .. } = &mut *cluster.borrow_mut();
        members.push(Member { in_group: true, ..Member::default() });
        Self {
            cluster: Rc::clone(cluster),
            member: members.len() - 1,
            inputs: BTreeMap::new(),
            states: BTreeMap::new(),
            commit: None,
            // From a report or two up to more than there ever is.
            batch_bytes: 1 << rng.u8(12..20),
            withheld: Outbox::default(),
        }
    }

    fn advance(&mut self) {
        self.commit.iter_mut().for_each(|commit| commit.advance(&mut self.cluster.borrow_mut()));
    }

    fn rebalance(&mut self) -> Option<Polled> {
        let mut cluster = self.cluster.borrow_mut();
        if cluster.unlucky(2) {
            return None;
        }
        if !cluster.members[self.member].in_group {
            // A zombie goes on for a good while before it notices.
            if cluster.faults && cluster.rng.u8(..8) > 0 {
                return None;
            }
            cluster.members[self.member] = Member { in_group: true, ..Member::default() };
            self.inputs.clear();
            return Some(Polled::Lost);
        }
        let news = cluster.members[self.member].news.pop_front()?;
        match &news {
            Polled::Assigned(ids) => {
                let end = cluster.logs.get(&(Topic::Events, ids[0])).map_or(0, Vec::len);
                self.inputs.insert(ids[0], (end as Offset, false));
            }
            Polled::Revoked(ids) if self.inputs.remove(&ids[0]).is_some() => {
                cluster.owners.remove(&ids[0]);
                if cluster.sabotage == Some(Sabotage::RevocationIsIgnored) {
                    return None;
                }
            }
            _ => return None,
        }
        Some(news)
    }
}

impl Transport for Connection {
    fn now(&self) -> Timestamp {
        self.cluster.borrow().now
    }

    fn poll(&mut self, wait: Duration) -> Result<Polled> {
        if let Some(news) = self.rebalance() {
            return Ok(news);
        }
        let mut cluster = self.cluster.borrow_mut();
        let millis = cluster.rng.i64(1..=wait.as_millis().max(1) as i64);
        cluster.pass(millis);
        let chosen = cluster.rng.usize(..self.inputs.len().max(1));
        let Some((&partition, (position, announced))) = self.inputs.iter_mut().nth(chosen) else {
            return Ok(Polled::Nothing);
        };
        let record = cluster.read((Topic::Events, partition), position);
        Ok(match (std::mem::replace(announced, record.is_none()), record) {
            (_, Some(record)) => Polled::Record(record),
            (false, None) => Polled::CaughtUp(partition, Some(*position)),
            (true, None) => Polled::Nothing,
        })
    }

    fn seek(&mut self, partition: PartitionId, to: Position) -> Answer<()> {
        let mut cluster = self.cluster.borrow_mut();
        let position = match to {
            _ if cluster.unlucky(10) => return Err("no answer".into()),
            Position::Beginning => 0,
            Position::At(offset) => offset,
            Position::End => cluster.logs.get(&(Topic::Events, partition)).map_or(0, Vec::len) as Offset,
        };
        self.inputs.get_mut(&partition).map(|input| *input = (position, false)).ok_or("not assigned".into())
    }

    fn begin_commit(&mut self, mut transaction: Transaction) {
        assert!(self.commit.is_none(), "a producer has one transaction at a time");
        if !transaction.offsets.is_empty() {
            transaction.outbox.append(&mut self.withheld);
        }
        self.commit = Some(Commit::begin(&mut self.cluster.borrow_mut(), self.member, transaction));
        let stages = self.cluster.borrow_mut().rng.u8(..4);
        (0..stages).for_each(|_| self.advance());
    }

    fn try_end_commit(&mut self) -> Result<Option<Ended>> {
        if self.commit.is_some() && self.cluster.borrow_mut().rng.bool() {
            self.advance();
        }
        let Some(commit) = self.commit.take_if(|commit| commit.has_ended()) else { return Ok(None) };
        let mut ended = commit.end()?;
        let reorders = self.cluster.borrow().sabotage == Some(Sabotage::AbortedOutputGoesAfterLaterOutput);
        if reorders && matches!(ended.outcome, Outcome::Aborted(_)) {
            self.withheld.append(&mut ended.transaction.outbox);
        }
        Ok(Some(ended))
    }

    fn end_commit(&mut self) -> Result<Ended> {
        assert!(self.commit.is_some(), "it would wait for ever");
        loop {
            if let Some(ended) = self.try_end_commit()? {
                return Ok(ended);
            }
        }
    }

    fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    fn input_bounds(&mut self, partition: PartitionId) -> Answer<InputBounds> {
        let mut cluster = self.cluster.borrow_mut();
        let topic_id = cluster.events_id()?;
        if cluster.unanswering == Some(partition) {
            cluster.pass(2000);
            return Err("its leader doesn't answer".into());
        }
        let mut open = cluster.transactions.iter().filter(|transaction| transaction.committed.is_none());
        let unstable = open.any(|transaction| transaction.offsets.iter().any(|(id, _)| *id == partition));
        let end = cluster.logs.get(&(Topic::Events, partition)).map_or(0, Vec::len) as Offset;
        let committed = cluster.offsets.get(&partition).copied();
        let bounds = InputBounds { topic_id, committed, committed_by_scorer: true, earliest: 0, end };
        (!unstable && !cluster.unlucky(4)).then_some(bounds).ok_or("no answer".into())
    }

    fn is_offline(&self, _: PartitionId) -> bool {
        self.cluster.borrow_mut().unlucky(20)
    }

    fn open_state(&mut self, partition: PartitionId) -> Result<()> {
        anyhow::ensure!(self.states.insert(partition, 0).is_none(), "librdkafka refuses a second assignment");
        Ok(())
    }

    fn close_state(&mut self, partition: PartitionId) -> Result<()> {
        anyhow::ensure!(self.states.remove(&partition).is_some(), "librdkafka refuses to unassign it twice");
        Ok(())
    }

    fn poll_state(&mut self, wait: Duration) -> Result<Option<Incoming>> {
        let mut cluster = self.cluster.borrow_mut();
        let record =
            self.states.iter_mut().find_map(|(id, position)| cluster.read((Topic::State, *id), position));
        if record.is_none() || cluster.unlucky(20) {
            cluster.pass(wait.as_millis() as i64);
        }
        Ok(record)
    }
}
