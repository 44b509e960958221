//! Sentences and their words, for judging relevance.

use foldhash::{HashMap, HashMapExt};

use super::scan::{self, Sixteen};
use super::stems;
use crate::domain::sketch::{SENTENCE_WORDS, Sentences, TOPIC_WORDS, Words};

/// Each sentence or line, weighted by its length. Past `most`, an even sample by position.
pub fn sample(text: &str, most: usize) -> Vec<(u32, &str)> {
    let all = Vec::from_iter(split(text).filter(|sentence| !sentence.is_empty()));
    if all.len() <= most {
        return all.into_iter().map(|sentence| (sentence.len() as u32, sentence)).collect();
    }
    let total: usize = all.iter().map(|sentence| sentence.len()).sum();
    let marks_before = |position: usize| (position * most + total / 2) / total;
    let mut position = 0;
    let sampled = all.into_iter().filter_map(|sentence| {
        let marks = marks_before(position + sentence.len()) - marks_before(position);
        position += sentence.len();
        (marks > 0).then_some((marks as u32, sentence))
    });
    sampled.collect()
}

fn split(text: &str) -> impl Iterator<Item = &str> {
    let bytes = text.as_bytes();
    // 0x82 is the last byte of the ideographic full stop.
    let may_end =
        |bytes: Sixteen| bytes.is(b'\n') | bytes.is(b'.') | bytes.is(b'!') | bytes.is(b'?') | bytes.is(0x82);
    let ends = scan::positions(bytes, may_end).into_iter().filter(|&at| match bytes[at] {
        b'\n' => true,
        0x82 => bytes[..=at].ends_with("。".as_bytes()),
        _ => bytes.get(at + 1) == Some(&b' '),
    });
    let mut start = 0;
    ends.map(|at| at + 1)
        .chain([text.len()])
        .map(move |end| text[std::mem::replace(&mut start, end)..end].trim_ascii().trim())
}

/// Each sentence's words, and the top words of all by TF-IDF, with the sentences as the documents.
pub fn read(sentences: &[(u32, &str)]) -> (Sentences, Words) {
    struct Tally {
        word: u16,
        count: u32,
        sentences: usize,
        last_sentence: usize,
    }
    let (mut stems, mut all) = (stems::Reader::default(), Vec::with_capacity(256));
    let spans = Vec::from_iter(sentences.iter().map(|(_, sentence)| {
        let start = all.len();
        stems.read(sentence, SENTENCE_WORDS, &mut all);
        start..all.len()
    }));
    let mut sets = Sentences::with_room(sentences.len(), all.len());
    let (mut places, mut tallies) = (HashMap::with_capacity(all.len()), Vec::with_capacity(all.len()));
    for (number, ((weight, _), span)) in sentences.iter().zip(spans).enumerate() {
        sets.push(*weight, all[span.clone()].iter().map(|word| word.to_be_bytes()));
        for &word in &all[span] {
            let place = *places.entry(word).or_insert_with(|| {
                tallies.push(Tally { word, count: 0, sentences: 1, last_sentence: number });
                tallies.len() as u32 - 1
            });
            let tally = &mut tallies[place as usize];
            tally.count += 1;
            tally.sentences += usize::from(std::mem::replace(&mut tally.last_sentence, number) != number);
        }
    }
    let rarity = |found_in: usize| (1.0 + sentences.len() as f64 / found_in as f64).ln();
    let commonest = tallies.iter().map(|tally| tally.sentences).max().unwrap_or(0);
    let rarities = Vec::from_iter((1..=commonest).map(rarity));
    // Weights are positive, so their bits sort as they do.
    let weight = |tally: &Tally| (f64::from(tally.count) * rarities[tally.sentences - 1]).to_bits();
    // Ties go to the earlier word.
    let rank = |(first, tally)| u128::from(!weight(tally)) << 64 | first as u128;
    let mut ranked = Vec::from_iter(tallies.iter().enumerate().map(rank));
    if ranked.len() > TOPIC_WORDS {
        ranked.select_nth_unstable(TOPIC_WORDS);
    }
    let top = ranked.into_iter().take(TOPIC_WORDS).map(|rank| tallies[rank as usize].word.into());
    (sets, top.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_keeps_the_proportions_of_a_long_text() {
        let text = "alpha line\n".repeat(750) + &"omega line\n".repeat(250);
        let sample = sample(&text, 32);
        let alphas = sample.iter().filter(|(_, sentence)| *sentence == "alpha line");
        assert_eq!((alphas.count(), sample.len()), (24, 32));
    }
}
