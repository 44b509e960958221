//! Small sets of hashes, held as the big-endian bytes that are sent and stored.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_bytes::Bytes;
use smallvec::SmallVec;

use super::{TOPIC_WORDS, Words};

/// A sorted set of hashes of `BYTES` bytes each. Up to `USUAL` of them need no allocation.
#[derive(Debug, Default, PartialEq)]
pub struct Hashes<const BYTES: usize, const USUAL: usize>(SmallVec<[[u8; BYTES]; USUAL]>);

/// The derived one would copy them one by one.
impl<const BYTES: usize, const USUAL: usize> Clone for Hashes<BYTES, USUAL> {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

fn number<const BYTES: usize>(hash: &[u8; BYTES]) -> u32 {
    hash.iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

/// Sorts, and moves each distinct hash to the front. Returns how many there are.
fn make_set<const BYTES: usize>(hashes: &mut [[u8; BYTES]]) -> usize {
    if hashes.windows(2).fold(true, |rising, pair| rising & (number(&pair[0]) < number(&pair[1]))) {
        return hashes.len();
    }
    hashes.sort_unstable_by_key(number);
    let mut distinct = 1;
    for at in 1..hashes.len() {
        hashes[distinct] = hashes[at];
        distinct += usize::from(hashes[at] != hashes[distinct - 1]);
    }
    distinct
}

impl<const BYTES: usize, const USUAL: usize> Hashes<BYTES, USUAL> {
    /// None if the last hash is cut short.
    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (hashes, []) = bytes.as_chunks() else { return None };
        Some(Self::sorted(SmallVec::from_slice(hashes)))
    }

    fn sorted(mut hashes: SmallVec<[[u8; BYTES]; USUAL]>) -> Self {
        let distinct = make_set(&mut hashes);
        hashes.truncate(distinct);
        Self(hashes)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(number)
    }
}

pub type WordHash = [u8; 2];

impl Words {
    /// The overlap coefficient. A cosine would hold a short sentence's length against it.
    pub fn similarity(&self, other: &Self) -> f64 {
        self.compared()(&other.0)
    }

    /// `similarity`, for many others.
    pub(super) fn compared(&self) -> impl Fn(&[WordHash]) -> f64 {
        // A word is compared with all of these at once. The spare places repeat the last.
        let word_at =
            |at: usize| self.0.get(at).or(self.0.last()).map_or(0, |word| u16::from_ne_bytes(*word));
        let own: [u16; TOPIC_WORDS.next_power_of_two()] = std::array::from_fn(word_at);
        move |other| {
            let is_own = |word: u16| own.iter().fold(false, |found, own| found | (*own == word));
            let shared: u32 = other.iter().map(|word| u32::from(is_own(u16::from_ne_bytes(*word)))).sum();
            let fewer = self.len().min(other.len()) as u32;
            f64::from(shared.min(fewer)) / f64::from(fewer.max(1))
        }
    }
}

impl<const BYTES: usize, const USUAL: usize> FromIterator<u32> for Hashes<BYTES, USUAL> {
    fn from_iter<I: IntoIterator<Item = u32>>(hashes: I) -> Self {
        let low_bytes = |hash: u32| std::array::from_fn(|n| hash.to_be_bytes()[4 - BYTES + n]);
        Self::sorted(hashes.into_iter().map(low_bytes).collect())
    }
}

impl<const BYTES: usize, const USUAL: usize> Serialize for Hashes<BYTES, USUAL> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_flattened())
    }
}

impl<'de, const BYTES: usize, const USUAL: usize> Deserialize<'de> for Hashes<BYTES, USUAL> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes: Cow<Bytes> = serde_bytes::deserialize(deserializer)?;
        Self::from_bytes(&bytes).ok_or_else(|| de::Error::custom("a hash is cut short"))
    }
}

/// Each sentence's weight, and its set of words.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sentences {
    /// With the end of its span of `words`.
    weights: Vec<(u32, usize)>,
    words: Vec<WordHash>,
}

impl Sentences {
    pub fn with_room(sentences: usize, words: usize) -> Self {
        Self { weights: Vec::with_capacity(sentences), words: Vec::with_capacity(words) }
    }

    #[inline]
    pub fn push(&mut self, weight: u32, words: impl IntoIterator<Item = WordHash>) {
        let start = self.words.len();
        self.words.extend(words);
        let end = start + make_set(&mut self.words[start..]);
        self.words.truncate(end);
        self.weights.push((weight, end));
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u32, &[WordHash])> {
        let mut start = 0;
        self.weights
            .iter()
            .map(move |&(weight, end)| (weight, &self.words[std::mem::replace(&mut start, end)..end]))
    }
}

impl Serialize for Sentences {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(|(weight, words)| (weight, Bytes::new(words.as_flattened()))))
    }
}

impl<'de> Deserialize<'de> for Sentences {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut sentences = Self::default();
        for (weight, words) in Vec::<(u32, Words)>::deserialize(deserializer)? {
            sentences.push(weight, words.0);
        }
        Ok(sentences)
    }
}
