//! Distinctive tokens: what an agent would have to look up again if their chunk were dropped.

use xxhash_rust::xxh3::xxh3_64;

use super::scan::{self, Sixteen};
use crate::domain::sketch::{Hashes, PLAIN_WORD};

/// A shorter plain word is too common to tell chunks apart, unless it has a digit.
const SHORTEST_WORD: usize = 6;
/// Tokens are hashed in batches of this many, and each batch lowers the bar for the next.
const BATCH: usize = 256;
/// By a token's length: too short, up to 8 bytes, up to 16, and longer.
const SIZES: [u8; 18] = [0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 3];
/// Above every term. It stands for a token that is none.
const NO_TERM: u32 = 2 * PLAIN_WORD;

/// The `most` lowest terms: identifiers first, then by hash, so every chunk samples the same ones.
pub fn first<const USUAL: usize>(text: &str, most: usize) -> Hashes<3, USUAL> {
    let in_token = |bytes: Sixteen| {
        let letters = bytes.within(b'a'..=b'z') | bytes.within(b'A'..=b'Z') | bytes.within(0x80..=0xff);
        letters | bytes.within(b'0'..=b'9') | bytes.is(b'_')
    };
    let (text, mut lowest) = (text.as_bytes(), Lowest::new(most));
    let mut sorted = [[0_u8; BATCH]; 4];
    for batch in scan::edges(text, in_token).as_chunks().0.chunks(BATCH) {
        // The hash takes another path for each size, so it is quicker on tokens of one size at a time.
        let mut counts = [0; 4];
        for (number, [start, end]) in batch.iter().enumerate() {
            let size = usize::from(SIZES[(end - start).min(SIZES.len() - 1)]);
            sorted[size][counts[size]] = number as u8;
            counts[size] += 1;
        }
        let of_size =
            |size: usize| sorted[size][..counts[size]].iter().map(|number| batch[usize::from(*number)]);
        of_size(1).for_each(|token| lowest.consider::<16>(text, token));
        of_size(2).for_each(|token| lowest.consider::<16>(text, token));
        of_size(3).for_each(|token| lowest.consider::<32>(text, token));
        lowest.settle();
    }
    lowest.terms.sort_unstable();
    lowest.terms.dedup();
    lowest.terms.into_iter().take(most).collect()
}

/// Finds the lowest terms without sorting the rest. Once `most` bands have a term, the higher ones are of no use.
struct Lowest {
    most: usize,
    bar: u32,
    terms: Vec<u32>,
    /// Each band's latest term, which stops most repeats.
    latest: [u32; Self::BANDS + 1],
    /// A bit for each band that has a term.
    taken: [u64; Self::BANDS / 64 + 1],
}

impl Lowest {
    const BANDS: usize = 512;
    const BAND_WIDTH: u32 = NO_TERM / Self::BANDS as u32;

    fn new(most: usize) -> Self {
        let (terms, latest) = (Vec::with_capacity(BATCH), [NO_TERM; _]);
        Self { most, bar: NO_TERM, terms, latest, taken: [0; _] }
    }

    #[inline(always)]
    fn consider<const BLOCK: usize>(&mut self, text: &[u8], [start, end]: [usize; 2]) {
        let hash = xxh3_64(&text[start..end]) as u32 % PLAIN_WORD;
        if hash >= self.bar {
            return;
        }
        let term = hash | kind::<BLOCK>(&text[start..], end - start);
        let band = (term.min(NO_TERM) / Self::BAND_WIDTH) as usize;
        let repeats = std::mem::replace(&mut self.latest[band], term) == term;
        self.taken[band / 64] |= 1 << (band % 64);
        // Pushing and taking back is quicker than a branch.
        self.terms.push(term);
        self.terms.truncate(self.terms.len() - usize::from(repeats | (term >= self.bar)));
    }

    fn settle(&mut self) {
        let mut wanted = self.most;
        for (first, bands) in (0..).step_by(64).zip(self.taken) {
            if let Some(left) = wanted.checked_sub(bands.count_ones() as usize) {
                wanted = left;
            } else if let Some(needless) = scan::places(bands).nth(wanted) {
                self.bar = (first + needless as u32) * Self::BAND_WIDTH;
                return self.terms.retain(|term| *term < self.bar);
            }
        }
    }
}

/// What to add to a token's hash: nothing for an identifier, `PLAIN_WORD` or `NO_TERM`.
#[inline(always)]
fn kind<const BLOCK: usize>(from_token: &[u8], length: usize) -> u32 {
    if length > BLOCK {
        return if is_identifier(&from_token[..length]) { 0 } else { PLAIN_WORD };
    }
    let (block, inside) = (scan::padded::<BLOCK>(from_token, 0), (1 << length) - 1);
    let within = |first, last| scan::bits(&block, |bytes| bytes.within(first..=last)) & inside;
    let solid = !scan::bits(&block, |bytes| bytes.is(b'_')) & inside;
    // Adding its lowest bit clears the first run of bits, and leaves any that an underscore parts from it.
    let snake = (solid + (solid & solid.wrapping_neg())) & solid;
    let identifier = snake | (within(b'a', b'z') << 1 & within(b'A', b'Z')) != 0;
    let distinctive = (length >= SHORTEST_WORD) | (within(b'0', b'9') != 0);
    [NO_TERM, PLAIN_WORD, 0, 0][usize::from(identifier) * 2 + usize::from(distinctive)]
}

/// In snake_case or camelCase.
fn is_identifier(token: &[u8]) -> bool {
    let start = token.iter().position(|byte| *byte != b'_').unwrap_or(token.len());
    token[start..].windows(2).any(|pair| match *pair {
        [b'_', next] => next != b'_',
        [first, next] => first.is_ascii_lowercase() && next.is_ascii_uppercase(),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const SHORTEST: usize = 4;

    fn terms(text: &str, most: usize) -> Vec<u32> {
        first::<40>(text, most).iter().collect()
    }

    #[test]
    fn identifiers_are_kept_before_plain_words() {
        let text = "another sentence about parse_header and readFrame, __init__ included";
        assert_eq!(terms(text, 2), terms("readFrame parse_header", 40));
        assert_eq!(terms(text, 40).len(), 6);
    }

    #[test]
    fn a_capital_anywhere_after_the_first_letter_makes_an_identifier() {
        for (length, capital) in (SHORTEST..40).flat_map(|length| (1..length).map(move |at| (length, at))) {
            let token = String::from_iter((0..length).map(|at| if at == capital { 'X' } else { 'x' }));
            assert!(terms(&token, 1)[0] < PLAIN_WORD, "{token}");
        }
    }

    proptest! {
        #[test]
        fn the_terms_are_the_lowest_that_a_plain_reading_finds(
            text in "(([a-cA_1é]{0,7}|[a-z]{0,40}_{0,2}[aZ]?)[ .`{@\\[/:]){0,900}",
            most in 0..=40_usize,
        ) {
            let tokens = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').map(str::as_bytes);
            let all = tokens.filter(|token| token.len() >= SHORTEST).filter_map(|token| {
                let hash = xxh3_64(token) as u32 % PLAIN_WORD;
                let distinctive = token.len() >= SHORTEST_WORD || token.iter().any(u8::is_ascii_digit);
                if is_identifier(token) { Some(hash) } else { distinctive.then_some(hash | PLAIN_WORD) }
            });
            assert!(BTreeSet::from_iter(all).into_iter().take(most).eq(terms(&text, most)));
        }
    }
}
