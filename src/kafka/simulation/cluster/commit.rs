//! One transaction in stages, between which the worker and the rest of the cluster go on.

use super::*;

pub struct Commit {
    transaction: Transaction,
    id: usize,
    /// None if the member's place in the group was already out of date.
    generation: Option<u32>,
    member: usize,
    stage: Stage,
}

enum Stage {
    /// With how many records have been written.
    Writing(usize),
    Committing,
    Ended(Outcome),
    Killed,
}

impl Commit {
    pub fn begin(cluster: &mut Cluster, member: usize, transaction: Transaction) -> Self {
        let id = cluster.transactions.len();
        cluster.transactions.push(TransactionState {
            committed: None,
            deadline: cluster.now.plus_seconds(TRANSACTION_SECONDS),
            may_commit: false,
            offsets: Vec::new(),
            touched: BTreeSet::new(),
        });
        let (mut generation, mut stage) = (None, Stage::Writing(0));
        if !transaction.offsets.is_empty() {
            let Member { in_group, behind, .. } = &mut cluster.members[member];
            generation = (*in_group && !std::mem::take(behind)).then_some(cluster.generation);
            if let Err(outcome) = transaction.check_topic(cluster.events_id()) {
                cluster.end(id, false);
                stage = Stage::Ended(outcome);
            }
        }
        Self { transaction, id, generation, member, stage }
    }

    pub fn advance(&mut self, cluster: &mut Cluster) {
        let timed_out = cluster.transactions[self.id].committed.is_some();
        self.stage = match self.stage {
            Stage::Writing(_) if timed_out => aborted(cluster),
            Stage::Writing(written) => self.write(cluster, written),
            Stage::Committing if timed_out => unanswered(cluster),
            Stage::Committing => {
                let answered = !cluster.unlucky(8);
                if answered || cluster.rng.bool() {
                    cluster.end(self.id, true);
                }
                if answered { Stage::Ended(Outcome::Committed) } else { unanswered(cluster) }
            }
            Stage::Ended(_) | Stage::Killed => return,
        };
    }

    /// Writes some of the records. After the last, it sends the offsets.
    fn write(&self, cluster: &mut Cluster, written: usize) -> Stage {
        let (records, offsets) = (self.transaction.rounds().concat(), &self.transaction.offsets);
        let failed = cluster.unlucky(12);
        let until = match failed || cluster.rng.u8(..3) == 0 {
            true => cluster.rng.usize(written..=records.len()),
            false => records.len(),
        };
        records[written..until].iter().for_each(|record| cluster.append(*record, Some(self.id)));
        if failed && cluster.rng.bool() {
            return Stage::Killed;
        }
        if !failed && until < records.len() {
            return Stage::Writing(until);
        }
        // As on a real broker, the generation is checked and ownership isn't.
        let current = cluster.members[self.member].in_group && self.generation == Some(cluster.generation);
        let checked = !offsets.is_empty() && cluster.sabotage != Some(Sabotage::GenerationIsNotChecked);
        if failed || (checked && !current) {
            cluster.end(self.id, false);
            return aborted(cluster);
        }
        let state = &mut cluster.transactions[self.id];
        (state.offsets, state.may_commit) = (offsets.clone(), true);
        Stage::Committing
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_) | Stage::Killed)
    }

    pub fn end(self) -> Result<Ended> {
        let Stage::Ended(outcome) = self.stage else { return Err(Killed.into()) };
        Ok(Ended { transaction: self.transaction, outcome, took: Duration::ZERO })
    }
}

fn aborted(cluster: &Cluster) -> Stage {
    let dropped = cluster.sabotage == Some(Sabotage::AbortedOutputIsDropped);
    Stage::Ended(if dropped { Outcome::Committed } else { Outcome::Aborted("aborted".into()) })
}

fn unanswered(cluster: &mut Cluster) -> Stage {
    match cluster.sabotage {
        _ if cluster.rng.bool() => Stage::Killed,
        Some(Sabotage::UnknownIsTakenForAborted) => Stage::Ended(Outcome::Aborted("no answer".into())),
        _ => Stage::Ended(Outcome::Unknown("no answer".into())),
    }
}
