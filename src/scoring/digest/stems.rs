//! A sentence's words, each as a hash of its stem.
//!
//! The stemmer is our own because its hashes are in stored sketches, and in those that producers make.
//! They must never change with a library's release, and its few rules are easy to write in another language.

use std::sync::LazyLock;

use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64;

use super::scan;

const SHORTEST: usize = 3;
/// Cutting words to this many letters is a crude stemmer, and enough for counting matches.
const STEM_LETTERS: usize = 6;
/// The first that leaves a long enough root is taken off.
const ENDINGS: [&str; 5] = ["ing", "ed", "es", "e", "s"];

/// Words so common that their inverse document frequency is nil.
const COMMON: &str = "about after all also and any are because been before being both but can could \
    did does each for from had has have her here him his how into its just like may more most must \
    need not now off once one only other our out over please same shall she should some such than \
    that the their them then there these they this those through too under until use very was were \
    what when where which while who why will with would you your";

/// A word's first eight bytes. They tell the common words apart, since those are shorter.
fn head(word: &str) -> u64 {
    u64::from_le_bytes(scan::padded(word.as_bytes(), 0))
}

static SKIPPED: LazyLock<HashSet<u64>> = LazyLock::new(|| COMMON.split(' ').map(head).collect());

#[derive(Default)]
pub struct Reader {
    /// The sentence and then zeros, so that a block can be read from anywhere in it.
    padded: Vec<u8>,
}

impl Reader {
    /// Adds the first `most` stems to `found`.
    pub fn read(&mut self, sentence: &str, most: usize, found: &mut Vec<u16>) {
        let limit = found.len() + most;
        match sentence.is_ascii() {
            true => self.read_ascii(sentence, limit, found),
            false => read_any(sentence, limit, found),
        }
        found.truncate(limit);
    }

    /// The same as `read_any`, a block at a time.
    fn read_ascii(&mut self, sentence: &str, limit: usize, found: &mut Vec<u16>) {
        // The rest of a block is only there to show how long its last words are.
        const STEP: usize = 48;
        self.padded.clear();
        self.padded.extend_from_slice(sentence.as_bytes());
        self.padded.extend([0; 64]);
        let (skipped, mut lower_before, mut upper_before) = (&*SKIPPED, 0, 0);
        for at in (0..sentence.len()).step_by(STEP) {
            let block = scan::padded::<64>(&self.padded, at);
            let lower = scan::bits(&block, |bytes| bytes.within(b'a'..=b'z'));
            let upper = scan::bits(&block, |bytes| bytes.within(b'A'..=b'Z'));
            let (after_lower, after_upper) = (lower << 1 | lower_before, upper << 1 | upper_before);
            (lower_before, upper_before) = (lower >> (STEP - 1) & 1, upper >> (STEP - 1) & 1);
            let goes_on = lower & (after_lower | after_upper) | upper & after_upper;
            let starts = (lower | upper) & !goes_on & goes_on >> 1 & goes_on >> 2;
            for start in scan::places(starts % (1 << STEP)) {
                let length = (goes_on >> (start + 1)).trailing_ones() as usize + 1;
                let lowered = u64::from_le_bytes(scan::padded(&block, start)) | u64::from_le_bytes([0x20; 8]);
                let head = lowered & u64::MAX >> (64 - 8 * length.min(8));
                if !skipped.contains(&head) {
                    found.push(xxh3_64(&head.to_le_bytes()[..stem_length(head, length)]) as u16);
                }
            }
            if found.len() >= limit {
                break;
            }
        }
    }
}

/// A word that is longer than its head has a whole stem, whatever its ending.
fn stem_length(word: u64, length: usize) -> usize {
    let tail = word << (64 - 8 * length.min(8));
    let cut = ENDINGS.iter().rfold(0, |cut, ending| {
        let ends = tail >> (64 - 8 * ending.len()) == head(ending);
        std::hint::select_unpredictable(ends & (length >= SHORTEST + ending.len()), ending.len(), cut)
    });
    (length - cut).min(STEM_LETTERS)
}

fn read_any(sentence: &str, limit: usize, found: &mut Vec<u16>) {
    let (mut word, mut previous) = (String::with_capacity(32), ' ');
    for letter in sentence.chars().chain([' ']) {
        // Scripts from here up have no spaces, so each character is a word.
        let stands_alone = previous >= '\u{2e80}';
        let new_part = previous.is_lowercase() && letter.is_uppercase();
        if !word.is_empty() && (!letter.is_alphabetic() || new_part || stands_alone) {
            if word.len() >= SHORTEST && !SKIPPED.contains(&head(&word)) {
                found.push(xxh3_64(stem(&word).as_bytes()) as u16);
            }
            if found.len() == limit {
                break;
            }
            word.clear();
        }
        if letter.is_ascii_alphabetic() {
            word.push(letter.to_ascii_lowercase());
        } else if letter.is_alphabetic() {
            word.extend(letter.to_lowercase());
        }
        previous = letter;
    }
}

fn stem(word: &str) -> &str {
    let mut roots = ENDINGS.iter().filter_map(|ending| word.strip_suffix(ending));
    let root = roots.find(|root| root.len() >= SHORTEST).unwrap_or(word);
    root.char_indices().nth(STEM_LETTERS).map_or(root, |(end, _)| &root[..end])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn words(sentence: &str) -> Vec<u16> {
        let mut found = Vec::new();
        Reader::default().read(sentence, 24, &mut found);
        found
    }

    #[test]
    fn forms_of_a_word_match_in_prose_and_in_code() {
        assert_eq!(words("The parsed tables"), words("parse_table"));
        assert_eq!(words("authenticating users"), words("authenticateUser"));
        assert_ne!(words("table"), words("tablet"));
    }

    proptest! {
        #[test]
        fn a_sentence_has_the_same_words_whether_or_not_it_is_all_ascii(
            sentence in "([a-zA-Z]{0,3}|[a-z]{4,9}|[a-z]{60}|ing|[eE][dsS]?|The|because|[ _1@`{\\[]{1,2}){0,90}",
        ) {
            assert_eq!(words(&sentence), words(&format!("{sentence}…")));
        }
    }
}
