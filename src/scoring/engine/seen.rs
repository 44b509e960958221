//! The ids that a session has had, by which a resend is known.
//!
//! The newest few are stored in the session's head. The rest are stored in numbered pages, of which
//! only the last ever changes, so an event costs the same however many came before it.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::domain::limits::RESEND_HORIZON;
use crate::scoring::context::{Recent, ShortHash};

/// An event leaves two ids at most: its own, and its call's.
const KEPT_IDS: usize = 2 * RESEND_HORIZON;
const HEAD_IDS: usize = 16;
const PAGE_IDS: usize = 128;
const ID_BYTES: usize = 7;
/// Up to this many ids are searched in turn, which takes less memory than an index.
const UNINDEXED_IDS: usize = 256;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Seen {
    pub newest: Recent<ShortHash>,
    #[serde(skip)]
    pub pages: Option<Box<Pages>>,
}

#[derive(Debug, Clone, Default)]
pub struct Pages {
    /// Oldest first, from the start of page `first`.
    ids: VecDeque<u64>,
    first: u32,
    /// Empty until a search needs it.
    index: HashSet<u64>,
    /// The pages that storage has, and the first that has changed since.
    stored: Range<u32>,
    changed_from: Option<u32>,
}

impl Seen {
    /// Returns whether `id` is new.
    pub fn insert(&mut self, id: ShortHash) -> bool {
        let is_recent = self.newest.may_hold(id) && self.newest.iter().any(|known| known == id);
        if is_recent || self.pages.as_mut().is_some_and(|pages| pages.contains(id.into())) {
            return false;
        }
        self.newest.push(&id);
        if self.newest.len() >= HEAD_IDS {
            let pages = self.pages.get_or_insert_default();
            self.newest.iter().for_each(|id| pages.push(id.into()));
            self.newest.clear();
        }
        true
    }
}

impl Pages {
    /// From stored pages, in order. None if one is missing or cut short.
    pub fn restore(stored: Vec<(u32, ByteBuf)>) -> Option<Self> {
        let mut pages = Self { first: stored.first()?.0, ..Self::default() };
        for (number, bytes) in stored {
            let (ids, rest) = bytes.as_chunks::<ID_BYTES>();
            if number != pages.next_page() || !pages.ids.len().is_multiple_of(PAGE_IDS) || !rest.is_empty() {
                return None;
            }
            let id = |&[a, b, c, d, e, f, g]: &[u8; ID_BYTES]| u64::from_le_bytes([a, b, c, d, e, f, g, 0]);
            pages.ids.extend(ids.iter().map(id));
        }
        Some(Self { stored: pages.first..pages.next_page(), ..pages })
    }

    fn next_page(&self) -> u32 {
        self.first + self.ids.len().div_ceil(PAGE_IDS) as u32
    }

    fn contains(&mut self, id: u64) -> bool {
        if self.ids.len() <= UNINDEXED_IDS {
            return self.ids.contains(&id);
        }
        if self.index.is_empty() {
            self.index.extend(&self.ids);
        }
        self.index.contains(&id)
    }

    fn push(&mut self, id: u64) {
        self.changed_from.get_or_insert(self.first + (self.ids.len() / PAGE_IDS) as u32);
        self.ids.push_back(id);
        if !self.index.is_empty() {
            self.index.insert(id);
        }
        if self.ids.len() >= KEPT_IDS + PAGE_IDS {
            self.ids.drain(..PAGE_IDS).for_each(|id| _ = self.index.remove(&id));
            self.first += 1;
        }
    }

    /// Gives back the memory that only a session at work needs.
    pub fn shrink(&mut self) {
        self.index = HashSet::default();
        self.ids.shrink_to_fit();
    }

    pub fn memory(&self) -> usize {
        // A hash table has a byte beside each id, and leaves an eighth of its room empty.
        size_of::<Self>() + self.ids.capacity() * size_of::<u64>() + self.index.capacity() * 11
    }

    pub fn stored(&self) -> Range<u32> {
        self.stored.clone()
    }

    /// Hands `put` each page that has changed since the last call. One with no bytes is to be deleted.
    pub fn store(&mut self, mut put: impl FnMut(u32, Option<ByteBuf>)) {
        let Some(changed_from) = self.changed_from.take() else { return };
        (self.stored.start..self.stored.end.min(self.first)).for_each(|number| put(number, None));
        self.stored = self.first..self.next_page();
        for number in changed_from.max(self.first)..self.stored.end {
            let ids = self.ids.range((number - self.first) as usize * PAGE_IDS..).take(PAGE_IDS);
            let ids = Vec::from_iter(ids.map(|id| {
                let [bytes @ .., _] = id.to_le_bytes();
                bytes
            }));
            put(number, Some(ids.into_flattened().into()));
        }
    }
}
