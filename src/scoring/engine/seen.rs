//! The ids that a session has had, by which a resend is known.
//!
//! The newest few are stored in the session's head. The rest are stored in numbered pages, of which
//! only the last ever changes, so an event costs the same however many came before it.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use crate::domain::limits::RESEND_HORIZON;
use crate::scoring::context::{Recent, ShortHash};

/// An event leaves two ids at most: its own, and its call's.
const KEPT_IDS: usize = 2 * RESEND_HORIZON;
const HEAD_IDS: usize = 16;
const PAGE_IDS: usize = 128;
const ID_BYTES: usize = 7;

type StoredId = [u8; ID_BYTES];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Seen {
    pub newest: Recent<ShortHash>,
    #[serde(skip)]
    pub pages: Option<Box<Pages>>,
}

#[derive(Debug, Clone, Default)]
pub struct Pages {
    /// Oldest first, from page `first`. All but the last are full.
    pages: VecDeque<Vec<StoredId>>,
    first: u32,
    filter: Filter,
    /// The pages that storage has, and the first that has changed since.
    stored: Range<u32>,
    changed_from: Option<u32>,
}

/// A Bloom filter, which spares all but about one new id in 100 a search. It is built when a search needs it.
#[derive(Debug, Clone, Default)]
struct Filter {
    words: Box<[u64]>,
    /// How many more ids it may be given. With none, it must be built again.
    room: usize,
}

impl Filter {
    /// Four ids to a word, and room for two more.
    fn of(pages: &VecDeque<Vec<StoredId>>) -> Self {
        let words = pages.len() * PAGE_IDS / 4 + 1;
        let mut filter = Self { words: vec![0; words].into(), room: 6 * words };
        for &[a, b, c, d, e, f, g] in pages.iter().flatten() {
            filter.add(u64::from_le_bytes([a, b, c, d, e, f, g, 0]));
        }
        filter
    }

    /// An id's word, and its four bits there.
    fn place(&self, id: u64) -> (usize, u64) {
        let bits = [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (id >> shift & 63));
        ((id >> 24) as usize % self.words.len(), bits)
    }

    fn add(&mut self, id: u64) {
        if self.room > 0 {
            let (word, bits) = self.place(id);
            self.words[word] |= bits;
            self.room -= 1;
        }
    }

    fn may_hold(&self, id: u64) -> bool {
        let (word, bits) = self.place(id);
        self.words[word] & bits == bits
    }
}

fn stored_form(id: u64) -> StoredId {
    let [bytes @ .., _] = id.to_le_bytes();
    bytes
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
            let fits = (1..=PAGE_IDS).contains(&ids.len()) && rest.is_empty();
            if number != pages.next_page() || pages.has_room() || !fits {
                return None;
            }
            pages.pages.push_back(ids.into());
        }
        Some(Self { stored: pages.first..pages.next_page(), ..pages })
    }

    fn next_page(&self) -> u32 {
        self.first + self.pages.len() as u32
    }

    fn has_room(&self) -> bool {
        self.pages.back().is_some_and(|last| last.len() < PAGE_IDS)
    }

    fn contains(&mut self, id: u64) -> bool {
        if self.filter.room == 0 {
            self.filter = Filter::of(&self.pages);
        }
        self.filter.may_hold(id) && self.pages.iter().rev().any(|page| page.contains(&stored_form(id)))
    }

    fn push(&mut self, id: u64) {
        if !self.has_room() {
            self.pages.push_back(Vec::new());
        }
        self.changed_from.get_or_insert(self.next_page() - 1);
        let last = self.pages.back_mut().expect("there is a page with room");
        // Doubling would leave more of it unused.
        last.reserve_exact(HEAD_IDS - last.len() % HEAD_IDS);
        last.push(stored_form(id));
        self.filter.add(id);
        if !self.has_room() && self.pages.len() > KEPT_IDS.div_ceil(PAGE_IDS) {
            self.pages.pop_front();
            self.first += 1;
        }
    }

    /// Gives back the memory that only a session at work needs.
    pub fn shrink(&mut self) {
        self.filter = Filter::default();
    }

    pub fn memory(&self) -> usize {
        let ids = self.pages.len().saturating_sub(1) * PAGE_IDS + self.pages.back().map_or(0, Vec::capacity);
        let lists = self.pages.capacity() * size_of::<Vec<StoredId>>();
        size_of::<Self>() + lists + ids * ID_BYTES + size_of_val(&*self.filter.words)
    }

    pub fn stored(&self) -> Range<u32> {
        self.stored.clone()
    }

    /// Hands `put` each page that has changed since the last call. One with no bytes is to be deleted.
    pub fn store(&mut self, mut put: impl FnMut(u32, Option<&Bytes>)) {
        let Some(changed_from) = self.changed_from.take() else { return };
        (self.stored.start..self.stored.end.min(self.first)).for_each(|number| put(number, None));
        self.stored = self.first..self.next_page();
        let pages = self.stored.clone().zip(&self.pages);
        for (number, ids) in pages.skip(changed_from.saturating_sub(self.first) as usize) {
            put(number, Some(Bytes::new(ids.as_flattened())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_within_the_horizon_is_known_and_few_new_ones_take_a_search() {
        let (mut seen, id) = (Seen::default(), |number: usize| ShortHash::of(&number.to_string()));
        let (ids, mut searches) = (3 * KEPT_IDS, 0);
        for number in 0..ids {
            let filter = seen.pages.as_ref().map(|pages| &pages.filter).filter(|filter| filter.room > 0);
            searches += usize::from(filter.is_some_and(|filter| filter.may_hold(id(number).into())));
            assert!(seen.insert(id(number)));
            if number % 97 == 0 {
                let earlier = [0, 20, 200, KEPT_IDS - 1].map(|back| id(number.saturating_sub(back)));
                assert!(earlier.iter().all(|earlier| !seen.insert(*earlier)), "at {number}");
            }
        }
        assert!(searches < ids / 50, "{searches} searches");
    }
}
