//! Kafka in memory: transactions, the last stable offset, compaction and a cooperative group.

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
    transactions: Vec<Transaction>,
    offsets: BTreeMap<PartitionId, Offset>,
    members: Vec<Member>,
    /// The group's view. An evicted member still believes in its own.
    owners: BTreeMap<PartitionId, usize>,
}

struct Entry {
    record: Incoming,
    transaction: Option<usize>,
}

struct Transaction {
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
        }
    }

    fn unlucky(&mut self, one_in: u8) -> bool {
        self.faults && self.rng.u8(..one_in) == 0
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
            let Transaction { committed, deadline, may_commit, .. } = self.transactions[id];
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
}

impl Connection {
    pub fn join(cluster: &Rc<RefCell<Cluster>>) -> Self {
        let members = &mut cluster.borrow_mut().members;
        members.push(Member { in_group: true, ..Member::default() });
        Self {
            cluster: Rc::clone(cluster),
            member: members.len() - 1,
            inputs: BTreeMap::new(),
            states: BTreeMap::new(),
        }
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

    fn commit<'a>(
        &mut self,
        records: impl Iterator<Item = RecordRef<'a>>,
        offsets: &[(PartitionId, Offset)],
    ) -> Result<Outcome> {
        let records = Vec::from_iter(records);
        let cluster = &mut *self.cluster.borrow_mut();
        let (id, deadline) = (cluster.transactions.len(), cluster.now.plus_seconds(TRANSACTION_SECONDS));
        let open = Transaction {
            committed: None,
            deadline,
            may_commit: false,
            offsets: Vec::new(),
            touched: BTreeSet::new(),
        };
        cluster.transactions.push(open);
        let cut_short = cluster.unlucky(8).then(|| cluster.rng.usize(..=records.len()));
        records
            .iter()
            .take(cut_short.unwrap_or(usize::MAX))
            .for_each(|record| cluster.append(*record, Some(id)));
        if cut_short.is_some() && cluster.rng.bool() {
            return Err(Killed.into());
        }

        // As on a real broker, the generation is checked and ownership isn't.
        let member = &mut cluster.members[self.member];
        let fenced = !offsets.is_empty() && (!member.in_group || std::mem::take(&mut member.behind));
        if cut_short.is_some() || fenced {
            cluster.end(id, false);
            let dropped = cluster.sabotage == Some(Sabotage::AbortedOutputIsDropped);
            return Ok(if dropped { Outcome::Committed } else { Outcome::Aborted("aborted".into()) });
        }
        (cluster.transactions[id].offsets, cluster.transactions[id].may_commit) = (offsets.to_vec(), true);
        let unanswered = cluster.unlucky(8);
        if !unanswered || cluster.rng.bool() {
            cluster.end(id, true);
        }
        match cluster.sabotage {
            _ if !unanswered => Ok(Outcome::Committed),
            _ if cluster.rng.bool() => Err(Killed.into()),
            Some(Sabotage::UnknownIsTakenForAborted) => Ok(Outcome::Aborted("no answer".into())),
            _ => Ok(Outcome::Unknown("no answer".into())),
        }
    }

    fn input_bounds(&mut self, partition: PartitionId) -> Answer<InputBounds> {
        let topic_id = self.events_id()?;
        let mut cluster = self.cluster.borrow_mut();
        if cluster.unanswering == Some(partition) {
            cluster.pass(2000);
            return Err("its leader doesn't answer".into());
        }
        let mut open = cluster.transactions.iter().filter(|transaction| transaction.committed.is_none());
        let unstable = open.any(|transaction| transaction.offsets.iter().any(|(id, _)| *id == partition));
        let end = cluster.logs.get(&(Topic::Events, partition)).map_or(0, Vec::len) as Offset;
        let bounds =
            InputBounds { topic_id, committed: cluster.offsets.get(&partition).copied(), earliest: 0, end };
        (!unstable && !cluster.unlucky(4)).then_some(bounds).ok_or("no answer".into())
    }

    fn events_id(&mut self) -> Answer<Option<TopicId>> {
        let mut cluster = self.cluster.borrow_mut();
        if cluster.unlucky(20) { Err("no answer".into()) } else { Ok(Some(cluster.events_id)) }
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
