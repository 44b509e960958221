//! A set of terms that is built and thrown away with most events, where a general one takes twice as long.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

/// No term has this value, since a term has three bytes.
const EMPTY: u32 = u32::MAX;

/// An open-addressed table, which stays under half full.
pub struct TermSet {
    slots: Vec<u32>,
    /// Odd and random, so that no producer can choose terms that collide.
    multiplier: u64,
}

impl TermSet {
    /// It must be given no more than `most` terms.
    pub fn with_room(most: usize) -> Self {
        let slots = vec![EMPTY; (3 * most + 1).next_power_of_two()];
        Self { slots, multiplier: RandomState::default().hash_one(most) | 1 }
    }

    pub fn extend(&mut self, terms: impl Iterator<Item = u32>) {
        for term in terms {
            let place = self.place(term);
            self.slots[place] = term;
        }
    }

    pub fn contains(&self, term: u32) -> bool {
        self.slots[self.place(term)] == term
    }

    /// Where the term is, or else where it would go.
    #[inline(always)]
    fn place(&self, term: u32) -> usize {
        let mask = self.slots.len() - 1;
        let mut place = (u64::from(term).wrapping_mul(self.multiplier) >> 32) as usize & mask;
        while self.slots[place] != term && self.slots[place] != EMPTY {
            place = (place + 1) & mask;
        }
        place
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_holds_exactly_the_terms_that_it_was_given(terms in vec(0..200_u32, 0..100)) {
            let mut set = TermSet::with_room(terms.len());
            set.extend(terms.iter().copied());
            assert!((0..200).all(|term| set.contains(term) == terms.contains(&term)));
        }
    }
}
