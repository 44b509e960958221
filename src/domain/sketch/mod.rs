//! What stands in for a text: a few hashes of its words. `docs/events.md` has the format.

mod hashes;
mod term_set;

use std::sync::LazyLock;

use base64::Engine as _;
use base64::engine::general_purpose::{PAD, STANDARD};
use serde::{Deserialize, Serialize, Serializer};
use serde_bytes::ByteBuf;

pub use hashes::{Hashes, Sentences};
pub use term_set::TermSet;

pub const TOPIC_WORDS: usize = 12;
/// `said` and `held` together. With this many, 200 chunks fit in 64 KiB of state.
pub const TERMS: usize = 40;
/// How many of those our own digest gives to a tool call's arguments.
pub const ARGUMENT_TERMS: usize = 10;
pub const SENTENCES: usize = 32;
pub const SENTENCE_WORDS: usize = 24;
pub const DIMENSIONS: usize = 1024;

const PREFIX: &str = "v1:";

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static DECODER: LazyLock<base64::engine::Simd> = LazyLock::new(|| base64::engine::Simd::standard(PAD));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static DECODER: LazyLock<base64::engine::GeneralPurpose> =
    LazyLock::new(|| base64::engine::GeneralPurpose::new(&base64::alphabet::STANDARD, PAD));

/// Stems of ordinary words, for relevance.
pub type Words = Hashes<2, TOPIC_WORDS>;
/// Distinctive tokens as they are spelled, for eviction.
pub type Terms<const USUAL: usize = TERMS> = Hashes<3, USUAL>;

/// Set in a term that is a plain word. Code identifiers lack it, so they sort first.
pub const PLAIN_WORD: u32 = 1 << 23;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sketch {
    pub gist: Gist,
    /// All the sentences, or an even sample. Used once and not stored.
    pub sentences: Sentences,
    /// With an embedding model: one for each of `sentences`, or for a task one for the whole.
    pub meanings: Vec<Meaning>,
}

/// What relevance is judged against.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Topic {
    pub words: Words,
    meaning: Option<Meaning>,
}

impl Topic {
    pub fn of_words(words: Words) -> Self {
        Self { words, meaning: None }
    }
}

/// An embedding, scaled to signed bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Meaning(ByteBuf);

impl Meaning {
    pub fn of(embedding: &[f32]) -> Self {
        let largest = embedding.iter().fold(f32::MIN_POSITIVE, |largest, x| largest.max(x.abs()));
        Self(Vec::from_iter(embedding.iter().map(|x| (x / largest * 127.0).round() as i8 as u8)).into())
    }

    fn cosine(&self, other: &Self) -> f64 {
        let dot = |a: &Self, b: &Self| {
            let products = a.0.iter().zip(b.0.iter()).map(|(a, b)| i32::from(*a as i8) * i32::from(*b as i8));
            f64::from(products.sum::<i32>())
        };
        dot(self, other) / (dot(self, self) * dot(other, other)).sqrt().max(1.0)
    }
}

/// The part of a sketch that is stored with its chunk.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Gist {
    pub topic: Words,
    /// From a tool call's arguments, which stay in the context when its result goes.
    pub said: Terms<ARGUMENT_TERMS>,
    pub held: Terms,
}

impl Sketch {
    pub fn topic(&self) -> Topic {
        Topic { words: self.gist.topic.clone(), meaning: self.meanings.first().cloned() }
    }

    /// The share of the text in sentences that are close to `topic`, in words or in meaning.
    pub fn relevant_share(&self, topic: &Topic, least_overlap: f64, least_cosine: f64) -> Option<f64> {
        let (mut relevant, mut total, similarity) = (0, 0, topic.words.compared());
        for (number, (weight, words)) in self.sentences.iter().enumerate() {
            let meanings = self.meanings.get(number).zip(topic.meaning.as_ref());
            let close = meanings.is_some_and(|(a, b)| a.cosine(b) > least_cosine)
                | (similarity(words) > least_overlap);
            total += u64::from(weight);
            relevant += u64::from(weight) * u64::from(close);
        }
        (total > 0).then(|| relevant as f64 / total as f64)
    }

    /// A short cut for what we write ourselves. None for anything else.
    fn read_usual(mut bytes: &[u8]) -> Option<Self> {
        let (rest, mut sketch) = (&mut bytes, Self::default());
        rest.split_off(..2).filter(|start| *start == [0x93, 0x93])?;
        sketch.gist.topic = Hashes::from_bytes(short_bin(rest)?)?;
        sketch.gist.said = Hashes::from_bytes(short_bin(rest)?)?;
        sketch.gist.held = Hashes::from_bytes(short_bin(rest)?)?;
        let count = rmp::decode::read_array_len(rest).ok()? as usize;
        sketch.sentences = Sentences::with_room(count.min(SENTENCES), rest.len() / 2);
        for _ in 0..count {
            rest.split_off_first().filter(|start| **start == 0x92)?;
            let weight = match **rest {
                [small @ ..0x80, ..] => rest.split_off_first().map(|_| small.into())?,
                _ => rmp::decode::read_int(rest).ok()?,
            };
            let (words, []) = short_bin(rest)?.as_chunks() else { return None };
            sketch.sentences.push(weight, words.iter().copied());
        }
        (*rest == [0x90]).then_some(sketch)
    }

    fn read_any(bytes: &[u8]) -> Option<Self> {
        let (gist, sentences, meanings) = rmp_serde::from_slice(bytes).ok()?;
        Some(Self { gist, sentences, meanings })
    }
}

/// MessagePack's `bin 8`.
fn short_bin<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [0xc4, length, rest @ ..] = *bytes else { return None };
    *bytes = rest;
    bytes.split_off(..usize::from(*length))
}

impl std::str::FromStr for Sketch {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let encoded = text.strip_prefix(PREFIX).ok_or("expected a sketch of version 1, starting with v1:")?;
        let bytes = DECODER.decode(encoded).or(Err("expected base64 after v1:"))?;
        let read = Self::read_usual(&bytes).or_else(|| Self::read_any(&bytes));
        let sketch = read.ok_or("expected a sketch, but this one is damaged")?;
        let Self { gist, sentences, meanings } = &sketch;
        let fits = gist.topic.len() <= TOPIC_WORDS
            && gist.said.len() + gist.held.len() <= TERMS
            && sentences.iter().len().max(meanings.len()) <= SENTENCES
            && meanings.iter().all(|meaning| meaning.0.len() <= DIMENSIONS)
            && sentences.iter().all(|(_, words)| words.len() <= SENTENCE_WORDS);
        fits.then_some(sketch).ok_or("expected a sketch within the format's limits")
    }
}

impl Serialize for Sketch {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = rmp_serde::to_vec(&(&self.gist, &self.sentences, &self.meanings))
            .map_err(serde::ser::Error::custom)?;
        serializer.serialize_str(&(PREFIX.to_owned() + &STANDARD.encode(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    /// As a producer might write it, with hashes repeated and out of order.
    fn written() -> impl Strategy<Value = Vec<u8>> {
        let hashes = |size| vec(vec(0..3_u8, size), 0..12).prop_map(|all| ByteBuf::from(all.concat()));
        let weight = prop_oneof![0..300_u32, any::<u32>()];
        ((hashes(2), hashes(3), hashes(3)), vec((weight, hashes(2)), 0..20))
            .prop_map(|(gist, sentences)| rmp_serde::to_vec(&(gist, sentences, [0; 0])).unwrap())
    }

    #[test]
    fn hashes_are_read_as_a_sorted_set() {
        let words = Words::from_bytes(&[1, 0, 0, 2, 1, 0, 0, 1]).unwrap();
        assert_eq!(Vec::from_iter(words.iter()), [1, 2, 256]);
    }

    proptest! {
        #[test]
        fn the_short_cut_reads_what_serde_does(bytes in written()) {
            assert_eq!(Sketch::read_usual(&bytes).unwrap(), Sketch::read_any(&bytes).unwrap());
        }

        #[test]
        fn the_short_cut_lets_no_damage_through(mut bytes in written(), damage in vec(any::<(Index, u8)>(), 1..3)) {
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
            if let Some(sketch) = Sketch::read_usual(&bytes) {
                assert_eq!(Some(sketch), Sketch::read_any(&bytes));
            }
        }
    }
}
