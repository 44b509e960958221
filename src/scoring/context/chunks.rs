//! The chunks of a context, in order.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{Chunk, Index};
use crate::domain::event::Kind;
use crate::domain::file_key::FileKey;
use crate::domain::limits;
use crate::domain::units::{Timestamp, Tokens, hash};
use crate::scoring::settings::Scoring;

/// Where a chunk is stored. Slots rise with arrival, so they also give the order.
pub type Slot = u32;

#[derive(Debug, Clone, Default)]
pub struct Chunks {
    /// Shared, so that trying advice out on a copy of the context is cheap.
    list: VecDeque<(Slot, Arc<Chunk>)>,
    pub meta: ChunkListMeta,
    /// Derived from the rest and never stored. It follows chunks that come and go singly, and is
    /// rebuilt after any other change.
    index: Option<Box<Index>>,
    changed: Vec<Slot>,
}

/// What is stored about the list itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ChunkListMeta {
    pub(super) next_slot: Slot,
    /// Rises with every change other than a new chunk.
    pub revision: u32,
    /// The oldest chunks, once there were too many to track one by one.
    folded: Vec<(Kind, Tokens)>,
}

impl ChunkListMeta {
    /// Rises with every change, and may wrap.
    pub(super) fn changes(&self) -> u32 {
        self.next_slot.wrapping_add(self.revision)
    }
}

impl Chunks {
    pub fn restore(meta: ChunkListMeta, chunks: impl IntoIterator<Item = (Slot, Chunk)>) -> Self {
        let list = chunks.into_iter().map(|(slot, chunk)| (slot, Arc::new(chunk)));
        Self { list: list.collect(), meta, ..Self::default() }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Chunk> + ExactSizeIterator + Clone {
        self.list.iter().map(|(_, chunk)| &**chunk)
    }

    /// The chunks in `first` and later slots, newest first.
    pub(super) fn since(&self, first: Slot) -> impl Iterator<Item = &Chunk> {
        self.list.iter().rev().take_while(move |(slot, _)| *slot >= first).map(|(_, chunk)| &**chunk)
    }

    pub fn at(&self, position: usize) -> &Chunk {
        &self.list[position].1
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn index(&self) -> &Index {
        static EMPTY: LazyLock<Index> = LazyLock::new(Index::default);
        debug_assert!(self.index.is_some() || self.list.is_empty(), "read before `settle`");
        self.index.as_deref().unwrap_or(&EMPTY)
    }

    /// The tokens that chunks account for, folded ones included.
    pub fn tokens(&self) -> Tokens {
        self.by_kind().map(|(_, tokens)| tokens).sum()
    }

    pub fn by_kind(&self) -> impl Iterator<Item = (Kind, Tokens)> {
        let listed = self.index.iter().flat_map(|index| index.by_kind());
        listed.chain(self.meta.folded.iter().copied())
    }

    pub fn find(&self, id: &str) -> Option<&Chunk> {
        self.find_hashed(hash(id))
    }

    fn find_hashed(&self, id: u64) -> Option<&Chunk> {
        Some(&self.list[self.position(self.index().slot(id)?)?].1)
    }

    fn position(&self, slot: Slot) -> Option<usize> {
        // Most slots that are asked for are new, and so have no gaps after them.
        let guess = self.list.len().checked_sub(self.meta.next_slot.wrapping_sub(slot) as usize);
        let guess = guess.filter(|guess| self.list.get(*guess).is_some_and(|(found, _)| *found == slot));
        guess.or_else(|| self.list.binary_search_by_key(&slot, |(slot, _)| *slot).ok())
    }

    pub(super) fn is_poisoned(&self, id: u64) -> bool {
        self.find_hashed(id).is_some_and(|chunk| chunk.poisoned)
    }

    /// A test for being one of `ids`.
    pub fn named(ids: &[String]) -> impl Fn(&Chunk) -> bool {
        let ids: HashSet<&str> = ids.iter().map(String::as_str).collect();
        move |chunk| ids.contains(chunk.id.as_str())
    }

    /// Puts a chunk at the end, in place of any with its id.
    pub(super) fn push(&mut self, chunk: Chunk, scoring: &Scoring) {
        if let Some(position) = self.index().slot(hash(&chunk.id)).and_then(|slot| self.position(slot)) {
            self.take(position, scoring);
        } else if self.list.len() >= limits::CHUNKS {
            self.fold();
        }
        if let Some(index) = &mut self.index {
            index.add(self.meta.next_slot, &chunk, scoring);
        }
        self.append(Arc::new(chunk));
    }

    /// Does nothing if another chunk has the new id.
    pub(super) fn rename(&mut self, id: &str, new_id: String) {
        let position = self.index().slot(hash(id)).and_then(|slot| self.position(slot));
        let Some(position) = position.filter(|_| self.find(&new_id).is_none()) else { return };
        let (slot, chunk) = &mut self.list[position];
        if let Some(index) = &mut self.index {
            index.rename(*slot, id, &new_id);
        }
        Arc::make_mut(chunk).id = new_id;
        self.changed.push(*slot);
        self.meta.revision = self.meta.revision.wrapping_add(1);
    }

    fn append(&mut self, chunk: Arc<Chunk>) {
        self.list.push_back((self.meta.next_slot, chunk));
        self.changed.push(self.meta.next_slot);
        self.meta.next_slot += 1;
    }

    /// Folds an eighth at a time, so that the index is seldom rebuilt.
    fn fold(&mut self) {
        let mut oldest = Vec::from_iter(self.iter());
        oldest.sort_by_key(|chunk| chunk.kind.is_pinned());
        oldest.truncate(limits::CHUNKS / 8);
        let mut folded = std::collections::BTreeMap::from_iter(self.meta.folded.iter().copied());
        for chunk in &oldest {
            *folded.entry(chunk.kind).or_default() += chunk.tokens;
        }
        let ids = Vec::from_iter(oldest.iter().map(|chunk| chunk.id.clone()));
        self.meta.folded = folded.into_iter().collect();
        self.remove(Self::named(&ids));
    }

    /// Removes those of `ids` that pass `goes`. Returns the tokens removed.
    pub fn remove_named(
        &mut self,
        ids: &[String],
        goes: impl Fn(&Chunk) -> bool,
        scoring: &Scoring,
    ) -> Tokens {
        // Past this it is quicker to index what is left.
        if ids.len() > 4 + self.list.len() / 4 {
            let named = Self::named(ids);
            return self.remove(|chunk| named(chunk) && goes(chunk));
        }
        let mut slots = Vec::from_iter(ids.iter().filter_map(|id| self.index().slot(hash(id))));
        slots.sort_unstable();
        let gone = Vec::from_iter(slots.into_iter().filter_map(|slot| {
            let position = self.position(slot).filter(|position| goes(&self.list[*position].1))?;
            self.take(position, scoring)
        }));
        self.hand_down_parents(&gone);
        gone.iter().map(|chunk| chunk.tokens).sum()
    }

    fn take(&mut self, position: usize, scoring: &Scoring) -> Option<Arc<Chunk>> {
        let (slot, chunk) = self.list.remove(position)?;
        if let Some(index) = &mut self.index {
            let [before, after] = [self.list.range(..position), self.list.range(position..)];
            index.remove(
                slot,
                &chunk,
                before.rev().map(|(_, chunk)| &**chunk),
                after.map(|(_, chunk)| &**chunk),
                scoring,
            );
        }
        self.changed.push(slot);
        self.meta.revision = self.meta.revision.wrapping_add(1);
        Some(chunk)
    }

    /// Returns the tokens removed.
    pub fn remove(&mut self, goes: impl Fn(&Chunk) -> bool) -> Tokens {
        self.remove_slots(|_, chunk| goes(chunk))
    }

    pub(super) fn remove_slots(&mut self, goes: impl Fn(Slot, &Chunk) -> bool) -> Tokens {
        let gone = self.extract(goes);
        self.hand_down_parents(&gone);
        gone.iter().map(|chunk| chunk.tokens).sum()
    }

    fn extract(&mut self, goes: impl Fn(Slot, &Chunk) -> bool) -> Vec<Arc<Chunk>> {
        let mut list = Vec::from(std::mem::take(&mut self.list));
        let (slots, gone): (Vec<_>, Vec<_>) = list.extract_if(.., |(slot, chunk)| goes(*slot, chunk)).unzip();
        self.list = list.into();
        if !gone.is_empty() {
            self.changed.extend(slots);
            self.outdate();
        }
        gone
    }

    /// A summary of a summary still descends from the original when the one between has gone.
    fn hand_down_parents(&mut self, gone: &[Arc<Chunk>]) {
        let mut ancestors = HashMap::<u64, Vec<u64>>::default();
        let with_ancestors = |ancestors: &HashMap<u64, Vec<u64>>, parents: &[u64]| {
            let mut seen = HashSet::default();
            let older = parents.iter().filter_map(|id| ancestors.get(id)).flatten();
            let all = parents.iter().chain(older).copied().filter(|id| seen.insert(*id));
            Vec::from_iter(all.take(limits::PARENTS))
        };
        for chunk in gone.iter().filter(|chunk| !chunk.parents.is_empty()) {
            ancestors.insert(hash(&chunk.id), with_ancestors(&ancestors, &chunk.parents));
        }
        if ancestors.is_empty() {
            return;
        }
        // The index knows nothing of parents, so it stands.
        for (slot, chunk) in &mut self.list {
            if chunk.parents.iter().any(|parent| ancestors.contains_key(parent)) {
                Arc::make_mut(chunk).parents = with_ancestors(&ancestors, &chunk.parents);
                self.changed.push(*slot);
            }
        }
    }

    /// Replaces each chunk for which `change` gives another.
    pub fn rewrite(&mut self, mut change: impl FnMut(&Chunk) -> Option<Chunk>) {
        let before = self.changed.len();
        for (slot, chunk) in &mut self.list {
            if let Some(new) = change(chunk) {
                *chunk = Arc::new(new);
                self.changed.push(*slot);
            }
        }
        if self.changed.len() > before {
            self.outdate();
        }
    }

    /// Marks what was read from a file before it was written, `at` some time.
    pub(super) fn overwrite(&mut self, file: FileKey, at: Timestamp, scoring: &Scoring) {
        for slot in self.index().reads.of(file) {
            let Some((position, index)) = self.position(slot).zip(self.index.as_mut()) else { continue };
            let chunk = &mut self.list[position].1;
            if chunk.at <= at {
                index.reads.remove(slot, chunk, scoring);
                *chunk = Arc::new(Chunk { files: Vec::new(), overwritten: true, ..Chunk::clone(chunk) });
                index.reads.add(slot, chunk, scoring);
                self.changed.push(slot);
                self.meta.revision = self.meta.revision.wrapping_add(1);
            }
        }
    }

    /// Moves chunks to the end of a context of `size` tokens.
    pub fn restate(&mut self, moves: impl Fn(&Chunk) -> bool, size: Tokens) {
        let unlisted_before = size - self.tokens();
        for chunk in self.extract(|_, chunk| moves(chunk)) {
            self.append(Arc::new(Chunk { unlisted_before, ..Arc::unwrap_or_clone(chunk) }));
        }
    }

    /// Marks a chunk and all that descends from it. Returns their hashed ids, its own last.
    pub(super) fn poison(&mut self, flagged: u64) -> Vec<u64> {
        let mut children = HashMap::<u64, Vec<u64>>::default();
        for chunk in self.iter() {
            for parent in &chunk.parents {
                children.entry(*parent).or_default().push(hash(&chunk.id));
            }
        }
        let (mut found, mut tainted) = (vec![flagged], HashSet::from_iter([flagged]));
        let mut next = 0;
        while let Some(id) = found.get(next) {
            let heirs = children.remove(id).unwrap_or_default();
            found.extend(heirs.into_iter().filter(|heir| tainted.insert(*heir)));
            next += 1;
        }
        self.rewrite(|chunk| {
            let news = !chunk.poisoned && tainted.contains(&hash(&chunk.id));
            news.then(|| Chunk { poisoned: true, ..chunk.clone() })
        });
        found.reverse();
        found
    }

    /// After a compaction, what was kept lies together at the start.
    pub(super) fn close_gaps(&mut self) {
        self.meta.folded.clear();
        self.outdate();
        self.rewrite(|chunk| {
            let moved = || Chunk { unlisted_before: Tokens::ZERO, ..chunk.clone() };
            (chunk.unlisted_before > Tokens::ZERO).then(moved)
        });
    }

    pub fn clear(&mut self) {
        self.changed.extend(std::mem::take(&mut self.list).iter().map(|(slot, _)| *slot));
        self.close_gaps();
    }

    fn outdate(&mut self) {
        self.meta.revision = self.meta.revision.wrapping_add(1);
        self.index = None;
    }

    /// Chunks modified before `horizon` are wholly stale.
    pub(super) fn settle(&mut self, horizon: Timestamp) {
        if let Some(index) = &mut self.index {
            index.ages.move_horizon(horizon);
            index.reads.ages.move_horizon(horizon);
            index.positions.settle();
        }
    }

    pub(super) fn reindex(&mut self, scoring: &Scoring) {
        if self.index.is_none() && !self.list.is_empty() {
            let folded = self.meta.folded.iter().map(|(_, tokens)| *tokens).sum();
            let mut index = Index::after_folding(folded);
            self.list.iter().for_each(|(slot, chunk)| index.add(*slot, chunk, scoring));
            self.index = Some(Box::new(index));
        }
    }

    pub fn unstored(&self) -> usize {
        self.changed.len()
    }

    /// Each slot that changed since this was last called, and what it now holds.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Slot, Option<&Chunk>)> {
        let mut slots = std::mem::take(&mut self.changed);
        slots.sort_unstable();
        slots.dedup();
        slots.into_iter().map(|slot| (slot, self.position(slot).map(|position| &*self.list[position].1)))
    }
}
