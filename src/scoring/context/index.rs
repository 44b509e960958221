//! Running totals over a context's chunks, so that scoring never walks them.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::ages::Ages;
use super::faults::{Fault, Faults};
use super::positions::Positions;
use super::reads::Reads;
use super::{Chunk, Origin, Slot};
use crate::domain::event::Kind;
use crate::domain::units::{Tokens, hash};
use crate::scoring::settings::Scoring;

/// It depends only on the chunks that are there, not on how they came and went. That is why a
/// restored context scores the same.
#[derive(Debug, Clone, Default)]
pub struct Index {
    pub tokens: Tokens,
    /// Relevance as producers stated it, and as inferred from text.
    pub stated: Judged,
    pub inferred: Judged,
    /// Tokens whose origin is known, or that came through a gate.
    pub tagged: Tokens,
    /// Ungated tokens by where they came from.
    pub origins: BTreeMap<Origin, Held>,
    pub latest_origin: Option<Origin>,
    /// How often the context goes back to a task that it had left.
    pub task_returns: u32,
    pub poisoned: Held,
    /// Tokens in chunks that could be told to be copies of others.
    pub comparable: Tokens,
    pub editions: u64,
    /// Of the chunks that producers dated.
    pub ages: Ages,
    pub reads: Reads,
    pub important_tokens: Tokens,
    pub positions: Positions,
    pub faults: Faults,
    /// By the tool's number.
    pub by_tool: Vec<Tokens>,
    by_kind: [Tokens; Kind::ALL.len()],
    slots: HashMap<u64, Slot>,
}

/// Tokens in all, and those of them that may be dropped.
#[derive(Debug, Clone, Copy, Default)]
pub struct Held {
    pub tokens: Tokens,
    pub droppable: Tokens,
    chunks: u64,
}

impl std::iter::Sum for Held {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, held| Self {
            tokens: total.tokens + held.tokens,
            droppable: total.droppable + held.droppable,
            chunks: total.chunks + held.chunks,
        })
    }
}

impl Held {
    fn count(&mut self, chunk: &Chunk, sign: i64) {
        shift(&mut self.chunks, 1, sign);
        shift(&mut self.tokens.0, chunk.tokens.0, sign);
        if !chunk.kind.is_pinned() {
            shift(&mut self.droppable.0, chunk.tokens.0, sign);
        }
    }
}

/// The limits on chunks and on tokens keep every total far from overflow.
fn shift(total: &mut u64, by: u64, sign: i64) {
    *total = total.wrapping_add_signed(by as i64 * sign);
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Judged {
    pub tokens: Tokens,
    relevant_thousandths: u64,
}

impl Judged {
    pub fn relevant(self) -> f64 {
        self.relevant_thousandths as f64 / 1000.0
    }

    pub fn irrelevant_share(self) -> Option<f64> {
        (self.tokens > Tokens::ZERO).then(|| 1.0 - self.relevant() / self.tokens.get())
    }
}

impl Index {
    pub(super) fn after_folding(folded: Tokens) -> Self {
        Self { positions: Positions::after_folding(folded), ..Self::default() }
    }

    pub(super) fn slot(&self, id: u64) -> Option<Slot> {
        self.slots.get(&id).copied()
    }

    pub fn faulty(&self, fault: Fault) -> Tokens {
        self.faults.tokens(fault)
    }

    pub fn of_kind(&self, kind: Kind) -> Tokens {
        self.by_kind[kind as usize]
    }

    pub(super) fn by_kind(&self) -> impl Iterator<Item = (Kind, Tokens)> {
        let kinds = Kind::ALL.iter().copied().zip(self.by_kind);
        kinds.filter(|(_, tokens)| *tokens > Tokens::ZERO)
    }

    /// Takes a chunk at the end.
    pub(super) fn add(&mut self, slot: Slot, chunk: &Chunk, scoring: &Scoring) {
        self.slots.insert(hash(&chunk.id), slot);
        self.positions.add(chunk, scoring);
        self.faults.add(slot, chunk);
        self.reads.add(slot, chunk, scoring);
        self.count(chunk, 1, scoring);
        if let Some(origin) = chunk.ungated_origin() {
            let switched = self.latest_origin.is_some_and(|last| last.task != origin.task);
            self.task_returns += u32::from(switched && self.has_task(origin.task));
            self.origins.entry(origin).or_default().count(chunk, 1);
            self.latest_origin = Some(origin);
        }
    }

    /// `before` and `after` are the other chunks, nearest first.
    pub(super) fn remove<'a>(
        &mut self,
        slot: Slot,
        chunk: &Chunk,
        mut before: impl ExactSizeIterator<Item = &'a Chunk>,
        mut after: impl Iterator<Item = &'a Chunk>,
        scoring: &Scoring,
    ) {
        self.slots.remove(&hash(&chunk.id));
        self.positions.remove(before.len());
        self.faults.remove(before.len(), chunk);
        self.reads.remove(slot, chunk, scoring);
        self.count(chunk, -1, scoring);
        let Some(origin) = chunk.ungated_origin() else { return };
        let held = self.origins.entry(origin).or_default();
        held.count(chunk, -1);
        if held.chunks == 0 {
            self.origins.remove(&origin);
        }
        let neighbours = [before.find_map(Chunk::ungated_origin), after.find_map(Chunk::ungated_origin)];
        if let [previous, None] = neighbours {
            self.latest_origin = previous;
        }
        // Returns are the runs of one task, less the number of tasks.
        let [previous, next] = neighbours.map(|origin| origin.map(|origin| origin.task));
        if ![previous, next].contains(&Some(origin.task)) {
            let runs_join = previous.is_some() && previous == next;
            self.task_returns -= u32::from(self.has_task(origin.task)) + u32::from(runs_join);
        }
    }

    pub(super) fn rename(&mut self, slot: Slot, id: &str, new_id: &str) {
        self.slots.remove(&hash(id));
        self.slots.insert(hash(new_id), slot);
    }

    fn has_task(&self, task: u64) -> bool {
        let next = self.origins.range(Origin { task, stage: None }..).next();
        next.is_some_and(|(known, _)| known.task == task)
    }

    /// The totals that don't depend on a chunk's neighbours. `sign` is 1 or -1.
    fn count(&mut self, chunk: &Chunk, sign: i64, scoring: &Scoring) {
        let count = |total: &mut Tokens| shift(&mut total.0, chunk.tokens.0, sign);
        count(&mut self.tokens);
        count(&mut self.by_kind[chunk.kind as usize]);
        if let Some(tool) = chunk.tool.map(usize::from) {
            self.by_tool.resize(self.by_tool.len().max(tool + 1), Tokens::ZERO);
            count(&mut self.by_tool[tool]);
        }
        shift(&mut self.editions, chunk.edition().is_some().into(), sign);
        if chunk.content.is_some() || chunk.edition().is_some() {
            count(&mut self.comparable);
        }
        if chunk.origin.is_some() || (chunk.gated && !chunk.kind.is_fixed()) {
            count(&mut self.tagged);
        }
        if chunk.is_important(scoring) {
            count(&mut self.important_tokens);
        }
        if chunk.poisoned {
            self.poisoned.count(chunk, sign);
        }
        if let Some(modified_at) = chunk.dated() {
            self.ages.add(modified_at, i64::from(chunk.importance(scoring).0) * sign);
        }
        if let Some(relevance) = chunk.relevance {
            let judged = if relevance.stated { &mut self.stated } else { &mut self.inferred };
            count(&mut judged.tokens);
            shift(&mut judged.relevant_thousandths, chunk.tokens.0 * u64::from(relevance.share.0), sign);
        }
    }
}
