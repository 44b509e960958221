//! Distinctive tokens: what an agent would have to look up again if their chunk were dropped.

use xxhash_rust::xxh3::xxh3_64;

use crate::sketch::{PLAIN_WORD, Terms};

const SHORTEST: usize = 4;
/// A shorter plain word is too common to tell chunks apart, unless it has a digit.
const SHORTEST_WORD: usize = 6;

/// The `most` lowest terms: identifiers first, then by hash, so every chunk samples the same ones.
pub fn first(text: &str, most: usize) -> Terms {
    let in_token = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
    let tokens = text.as_bytes().split(|byte| !in_token(byte));
    let mut lowest = Vec::with_capacity(most + 1);
    for term in tokens.filter(|token| token.len() >= SHORTEST).filter_map(term) {
        let full = lowest.len() == most && lowest.last().is_none_or(|highest| term >= *highest);
        if !full && let Err(place) = lowest.binary_search(&term) {
            lowest.insert(place, term);
            lowest.truncate(most);
        }
    }
    lowest.into_iter().collect()
}

fn term(token: &[u8]) -> Option<u32> {
    let hash = || xxh3_64(token) as u32 % PLAIN_WORD;
    if is_identifier(token) {
        Some(hash())
    } else {
        (token.len() >= SHORTEST_WORD || token.iter().any(u8::is_ascii_digit)).then(|| hash() | PLAIN_WORD)
    }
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
    use super::*;

    #[test]
    fn identifiers_are_kept_before_plain_words() {
        let text = "another sentence about parse_header and readFrame, __init__ included";
        assert_eq!(first(text, 2), first("readFrame parse_header", 40));
        assert_eq!(first(text, 40).len(), 6);
    }
}
