//! Where in the context each chunk lies.

use std::collections::VecDeque;

use super::Chunk;
use crate::domain::units::Tokens;
use crate::scoring::settings::Scoring;

#[derive(Debug, Clone, Default)]
pub struct Positions {
    /// Small, because a removal moves all that follows it, and they are walked again.
    extents: VecDeque<Extent>,
    folded: Tokens,
    walk: Walk,
    moved: bool,
}

#[derive(Debug, Clone, Copy)]
struct Extent {
    unlisted_before: Tokens,
    tokens: u32,
    /// In thousandths, and 0 unless it matters where the chunk lies.
    importance: u16,
    pinned: bool,
    /// The system prompt and the task that follows it are the beginning, however long they are.
    may_open: bool,
}

/// What is known from the start of the context to some chunk.
#[derive(Debug, Clone, Copy, Default)]
struct Walk {
    listed: u64,
    past_pinned: bool,
    end: u64,
    important: [u128; 3],
}

impl Walk {
    /// Returns the position of the chunk's middle.
    #[inline]
    fn pass(&mut self, extent: &Extent, folded: Tokens) -> Tokens {
        // Folded chunks were the oldest that aren't pinned.
        if !extent.pinned && !std::mem::replace(&mut self.past_pinned, true) {
            self.listed += folded.0;
        }
        let (start, tokens) = (self.listed + extent.unlisted_before.0, u64::from(extent.tokens));
        self.listed += tokens;
        self.end = self.end.max(start + tokens);
        let middle = if extent.may_open && !self.past_pinned { 0 } else { start + tokens / 2 };
        if extent.importance > 0 {
            let x = u128::from(middle);
            for (sum, term) in self.important.iter_mut().zip([1, x, x * x]) {
                *sum = sum.saturating_add(term.saturating_mul(extent.importance.into()));
            }
        }
        Tokens(middle)
    }
}

impl Positions {
    pub(super) fn after_folding(folded: Tokens) -> Self {
        Self { folded, ..Self::default() }
    }

    /// Where the last chunk ends.
    pub fn end(&self) -> Tokens {
        Tokens(self.walk.end)
    }

    /// Over important chunks, the sums of weight, weight × position and weight × position²: enough
    /// for the mean of a parabola.
    pub fn moments(&self) -> [u128; 3] {
        self.walk.important
    }

    /// Each important chunk's place in the list, and the position of its middle.
    pub fn important(&self) -> Vec<(usize, Tokens)> {
        let (mut walk, mut found) = (Walk::default(), Vec::new());
        self.extents.iter().enumerate().for_each(|(place, extent)| {
            let middle = walk.pass(extent, self.folded);
            found.extend((extent.importance > 0).then_some((place, middle)));
        });
        found
    }

    pub(super) fn add(&mut self, chunk: &Chunk, scoring: &Scoring) {
        let extent = Extent {
            unlisted_before: chunk.unlisted_before,
            tokens: chunk.tokens.0.try_into().unwrap_or(u32::MAX),
            importance: if chunk.is_important(scoring) { chunk.importance(scoring).0 } else { 0 },
            pinned: chunk.kind.is_pinned(),
            may_open: chunk.unlisted_before == Tokens::ZERO && chunk.importance.is_none(),
        };
        self.walk.pass(&extent, self.folded);
        self.extents.push_back(extent);
    }

    pub(super) fn remove(&mut self, position: usize) {
        self.extents.remove(position);
        self.moved = true;
    }

    pub(super) fn settle(&mut self) {
        if std::mem::take(&mut self.moved) {
            let mut walk = Walk::default();
            self.extents.iter().for_each(|extent| _ = walk.pass(extent, self.folded));
            self.walk = walk;
        }
    }
}
