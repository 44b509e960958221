//! Running totals over a context's chunks, so that scoring never walks them.

use std::collections::{BTreeMap, HashMap};

use super::ages::Ages;
use super::{Chunk, Origin, Permille};
use crate::event::Kind;
use crate::settings::Scoring;
use crate::units::{Timestamp, Tokens, hash};

/// Below this share a chunk is irrelevant as a whole.
const IRRELEVANT: Permille = Permille(300);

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
    pub has_editions: bool,
    pub ages: Ages,
    pub important: Moments,
    pub important_tokens: Tokens,
    /// Where the last chunk ends.
    pub end: Tokens,
    by_kind: [Tokens; Kind::ALL.len()],
    by_fault: [Tokens; 3],
    entries: Vec<Entry>,
    positions: HashMap<u64, usize>,
    /// The latest chunk with each content, and the latest edition of each source.
    contents: HashMap<u64, usize>,
    editions: HashMap<u64, Edition>,
    folded: Tokens,
    past_pinned: bool,
}

#[derive(Debug, Clone)]
struct Edition {
    version: u64,
    modified_at: Option<Timestamp>,
    parts: Vec<usize>,
}

/// A reason why a chunk would be better gone. Each chunk has at most one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Its producer says that it doesn't bear on the task.
    Irrelevant,
    /// A later chunk is the same.
    Duplicate,
    /// A later chunk is another version of the same source.
    Outdated,
}

#[derive(Debug, Clone, Copy)]
pub struct Entry {
    pub fault: Option<Fault>,
    /// The token position of the chunk's middle.
    pub middle: Tokens,
    /// None for a pinned chunk.
    droppable: Option<Tokens>,
}

/// Tokens in all, and those of them that may be dropped.
#[derive(Debug, Clone, Copy, Default)]
pub struct Held {
    pub tokens: Tokens,
    pub droppable: Tokens,
}

impl Held {
    fn add(&mut self, chunk: &Chunk) {
        self.tokens += chunk.tokens;
        if !chunk.kind.is_pinned() {
            self.droppable += chunk.tokens;
        }
    }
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

/// Sums of weight, weight × position and weight × position²: enough for the mean of a parabola.
#[derive(Debug, Clone, Copy, Default)]
pub struct Moments(pub [u128; 3]);

impl Index {
    pub(super) fn after_folding(folded: Tokens) -> Self {
        Self { folded, ..Self::default() }
    }

    pub(super) fn position(&self, id: u64) -> Option<usize> {
        self.positions.get(&id).copied()
    }

    /// One for each chunk, in order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn faulty(&self, fault: Fault) -> Tokens {
        self.by_fault[fault as usize]
    }

    pub fn of_kind(&self, kind: Kind) -> Tokens {
        self.by_kind[kind as usize]
    }

    pub(super) fn by_kind(&self) -> impl Iterator<Item = (Kind, Tokens)> {
        let kinds = Kind::ALL.iter().copied().zip(self.by_kind);
        kinds.filter(|(_, tokens)| *tokens > Tokens::ZERO)
    }

    pub(super) fn add(&mut self, chunk: &Chunk, scoring: &Scoring) {
        let position = self.entries.len();
        self.positions.insert(hash(&chunk.id), position);
        self.place(chunk, scoring);
        self.compare(chunk, position);
        self.tokens += chunk.tokens;
        self.by_kind[chunk.kind as usize] += chunk.tokens;
        if chunk.poisoned {
            self.poisoned.add(chunk);
        }
        if let Some(modified_at) = chunk.dated() {
            self.ages.add(modified_at, chunk.importance(scoring).0.into());
        }
        if chunk.origin.is_some() || (chunk.gated && chunk.kind != Kind::System) {
            self.tagged += chunk.tokens;
        }
        if let Some(origin) = chunk.origin.filter(|_| !chunk.gated) {
            let switched = self.latest_origin.is_some_and(|last| last.task != origin.task);
            let first_stage = Origin { stage: None, ..origin };
            let next = self.origins.range(first_stage..).next();
            let seen = next.is_some_and(|(known, _)| known.task == origin.task);
            self.task_returns += u32::from(switched && seen);
            self.origins.entry(origin).or_default().add(chunk);
            self.latest_origin = Some(origin);
        }
        if let Some(relevance) = chunk.relevance {
            let judged = if relevance.stated { &mut self.stated } else { &mut self.inferred };
            judged.tokens += chunk.tokens;
            judged.relevant_thousandths += chunk.tokens.0 * u64::from(relevance.share.0);
            if relevance.stated && relevance.share < IRRELEVANT {
                self.blame(position, Fault::Irrelevant);
            }
        }
    }

    fn place(&mut self, chunk: &Chunk, scoring: &Scoring) {
        // Folded chunks were the oldest that aren't pinned.
        self.past_pinned |= !chunk.kind.is_pinned();
        let folded = if self.past_pinned { self.folded } else { Tokens::ZERO };
        let start = self.tokens + folded + chunk.unlisted_before;
        // The system prompt and the task that follows it are the beginning, however long they are.
        let opens = !self.past_pinned && chunk.unlisted_before == Tokens::ZERO && chunk.importance.is_none();
        let middle = if opens { Tokens::ZERO } else { start + Tokens(chunk.tokens.0 / 2) };
        self.end = self.end.max(start + chunk.tokens);
        let droppable = (!chunk.kind.is_pinned()).then_some(chunk.tokens);
        self.entries.push(Entry { fault: None, middle, droppable });
        if chunk.is_important(scoring) {
            self.important_tokens += chunk.tokens;
            let (weight, x) = (u128::from(chunk.importance(scoring).0), u128::from(middle.0));
            for (sum, term) in self.important.0.iter_mut().zip([1, x, x * x]) {
                *sum = sum.saturating_add(term.saturating_mul(weight));
            }
        }
    }

    /// Blames the earlier chunks that this one repeats or replaces.
    fn compare(&mut self, chunk: &Chunk, position: usize) {
        if chunk.content.is_some() || chunk.edition().is_some() {
            self.comparable += chunk.tokens;
        }
        self.has_editions |= chunk.edition().is_some();
        // What is wrong, and about to go, must not take a sound copy with it.
        if chunk.poisoned {
            return;
        }
        if let Some(content) = chunk.content
            && let Some(earlier) = self.contents.insert(content, position)
        {
            self.blame(earlier, Fault::Duplicate);
        }
        if let Some((source, version)) = chunk.edition() {
            let own = Edition { version, modified_at: chunk.modified_at, parts: vec![position] };
            let newest = match self.editions.remove(&source) {
                Some(known) => self.reconcile(known, own, chunk),
                None => own,
            };
            self.editions.insert(source, newest);
        }
    }

    /// Returns the edition that stands: the one modified last, or else the one that came last.
    fn reconcile(&mut self, mut known: Edition, own: Edition, chunk: &Chunk) -> Edition {
        if known.version == own.version {
            // Passages of one document share its version. With no text to go by, size tells them apart.
            let previous = known.parts[known.parts.len() - 1];
            if chunk.content.is_none() && self.entries[previous].droppable == Some(chunk.tokens) {
                self.blame(previous, Fault::Duplicate);
            }
            known.parts.extend(own.parts);
            return known;
        }
        let is_older = own.modified_at.zip(known.modified_at).is_some_and(|(own, known)| own < known);
        let (older, newer) = if is_older { (own, known) } else { (known, own) };
        older.parts.into_iter().for_each(|position| self.blame(position, Fault::Outdated));
        newer
    }

    fn blame(&mut self, position: usize, fault: Fault) {
        let entry = &mut self.entries[position];
        if let Some(tokens) = entry.droppable.filter(|_| entry.fault < Some(fault)) {
            if let Some(lesser) = entry.fault.replace(fault) {
                self.by_fault[lesser as usize] = self.by_fault[lesser as usize] - tokens;
            }
            self.by_fault[fault as usize] += tokens;
        }
    }
}
