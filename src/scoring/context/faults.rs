//! Which chunks would be better gone: irrelevant ones, and those that others repeat or replace.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Chunk, Permille, Slot};
use crate::domain::units::{Timestamp, Tokens};

/// Below this share a chunk is irrelevant as a whole.
const IRRELEVANT: Permille = Permille(300);

/// A chunk has at most one: the last of these that applies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Its producer says that it doesn't bear on the task.
    Irrelevant,
    /// A later chunk is the same.
    Duplicate,
    /// A later chunk is another version of the same source.
    Outdated,
}

#[derive(Debug, Clone, Default)]
pub struct Faults {
    blame: Blame,
    /// The chunks with each content, and those of each source, in order.
    contents: HashMap<u64, SmallVec<[Slot; 4]>>,
    sources: HashMap<u64, FileCopies>,
}

#[derive(Debug, Clone, Default)]
struct Blame {
    /// One for each chunk, in order.
    charges: VecDeque<Charges>,
    tokens: [Tokens; 3],
    /// The part of `tokens` that tools returned.
    from_tools: [Tokens; 3],
}

/// Kept apart, since each can be dropped when another chunk goes.
#[derive(Debug, Clone, Copy, Default)]
struct Charges {
    slot: Slot,
    tokens: u32,
    pinned: bool,
    from_a_tool: bool,
    irrelevant: bool,
    repeated: bool,
    by_source: Option<Fault>,
    /// What they come to.
    fault: Option<Fault>,
}

impl Blame {
    fn change(&mut self, slot: Slot, change: impl FnOnce(&mut Charges)) {
        let position = self.charges.partition_point(|charges| charges.slot < slot);
        self.change_at(position, change);
    }

    fn change_at(&mut self, position: usize, change: impl FnOnce(&mut Charges)) {
        let charges = &mut self.charges[position];
        let tokens = Tokens(charges.tokens.into());
        let from_a_tool = if charges.from_a_tool { tokens } else { Tokens::ZERO };
        if let Some(fault) = charges.fault {
            self.tokens[fault as usize] -= tokens;
            self.from_tools[fault as usize] -= from_a_tool;
        }
        change(charges);
        let own =
            charges.repeated.then_some(Fault::Duplicate).or(charges.irrelevant.then_some(Fault::Irrelevant));
        charges.fault = own.max(charges.by_source).filter(|_| !charges.pinned);
        if let Some(fault) = charges.fault {
            self.tokens[fault as usize] += tokens;
            self.from_tools[fault as usize] += from_a_tool;
        }
    }
}

#[derive(Debug, Clone, Default)]
struct FileCopies {
    parts: SmallVec<[Part; 1]>,
    /// The parts of the edition that stands: the one modified last, or else the one that came last.
    standing: SmallVec<[u32; 4]>,
}

#[derive(Debug, Clone, Copy)]
struct Part {
    slot: Slot,
    version: u64,
    modified_at: Option<Timestamp>,
    tokens: Tokens,
    has_content: bool,
}

impl FileCopies {
    fn add(&mut self, own: Part, blame: &mut Blame) {
        let mut charge =
            |part: &Part, fault| blame.change(part.slot, |charges| charges.by_source = Some(fault));
        self.parts.push(own);
        let mut standing = self.standing.iter().map(|number| &self.parts[*number as usize]);
        match standing.clone().next() {
            None => {}
            // Passages of one document share its version. With no text to go by, size tells them apart.
            Some(first) if first.version == own.version => {
                let same = |previous: &&Part| !own.has_content && previous.tokens == own.tokens;
                standing.next_back().filter(same).inspect(|previous| charge(previous, Fault::Duplicate));
            }
            Some(first) if own.modified_at.zip(first.modified_at).is_some_and(|(own, first)| own < first) => {
                return charge(&own, Fault::Outdated);
            }
            Some(_) => {
                standing.for_each(|part| charge(part, Fault::Outdated));
                self.standing.clear();
            }
        }
        self.standing.push(self.parts.len() as u32 - 1);
    }
}

impl Faults {
    pub fn tokens(&self, fault: Fault) -> Tokens {
        self.blame.tokens[fault as usize]
    }

    pub fn tokens_from_tools(&self, fault: Fault) -> Tokens {
        self.blame.from_tools[fault as usize]
    }

    /// One for each chunk, in order.
    pub fn each(&self) -> impl Iterator<Item = Option<Fault>> {
        self.blame.charges.iter().map(|charges| charges.fault)
    }

    pub(super) fn add(&mut self, slot: Slot, chunk: &Chunk) {
        let Self { blame, contents, sources } = self;
        let (tokens, pinned) = (chunk.tokens.0.try_into().unwrap_or(u32::MAX), chunk.kind.is_pinned());
        let from_a_tool = chunk.tool.is_some();
        blame.charges.push_back(Charges { slot, tokens, pinned, from_a_tool, ..Charges::default() });
        if chunk.relevance.is_some_and(|relevance| relevance.stated && relevance.share < IRRELEVANT) {
            blame.change_at(blame.charges.len() - 1, |charges| charges.irrelevant = true);
        }
        // What is wrong, and about to go, must not take a sound copy with it.
        if chunk.poisoned {
            return;
        }
        if let Some(content) = chunk.content {
            let copies = contents.entry(content).or_default();
            copies.last().inspect(|earlier| blame.change(**earlier, |charges| charges.repeated = true));
            copies.push(slot);
        }
        if let Some((source, version)) = chunk.edition() {
            let Chunk { modified_at, tokens, .. } = *chunk;
            let part = Part { slot, version, modified_at, tokens, has_content: chunk.content.is_some() };
            sources.entry(source).or_default().add(part, blame);
        }
    }

    pub(super) fn remove(&mut self, position: usize, chunk: &Chunk) {
        let Self { blame, contents, sources } = self;
        let slot = blame.charges[position].slot;
        blame.change_at(position, |charges| *charges = Charges::default());
        blame.charges.remove(position);
        if chunk.poisoned {
            return;
        }
        if let Some(Entry::Occupied(mut copies)) = chunk.content.map(|content| contents.entry(content)) {
            copies.get_mut().retain(|copy| *copy != slot);
            match copies.get().last() {
                Some(latest) => blame.change(*latest, |charges| charges.repeated = false),
                None => _ = copies.remove(),
            }
        }
        // The parts that are left are compared afresh.
        if let Some((source, _)) = chunk.edition() {
            let parts = sources.remove(&source).unwrap_or_default().parts;
            for part in parts.into_iter().filter(|part| part.slot != slot) {
                blame.change(part.slot, |charges| charges.by_source = None);
                sources.entry(source).or_default().add(part, blame);
            }
        }
    }
}
