//! What stays the same when a tool call is repeated, so that a loop shows through what doesn't.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::domain::units::TextHash;

/// Arguments in which a model explains a call to the user.
const REMARKS: &[&str] = &["explanation", "justification", "rationale", "reasoning", "thought"];
/// These are remarks too beside something to run. Elsewhere they may be the point of the call.
const CAPTIONS: &[&str] = &["description", "reason", "summary", "title"];
const SCRIPTS: &[&str] = &["command", "cmd", "script", "code"];

const TIME_UNITS: &[&str] =
    &["ns", "us", "ms", "msec", "millis", "milliseconds", "s", "sec", "secs", "second", "seconds"];
/// A number is a timing or a process's id if the word before it starts or ends with one of these.
const FLEETING_NAMES: &[&str] =
    &["pid", "duration", "elapsed", "latency", "took", "time", "timestamp", "seconds", "millis"];
/// A shorter word with digits is more likely a name than a random id.
const SHORTEST_ID: usize = 12;
/// A result with more ids than this is a list of them, and they are its news.
const MOST_IDS: usize = 4;
/// A loop's results are seldom longer, and reading long ones again would be slow.
const LONGEST_RESULT: usize = 32 << 10;

/// Leaves out remarks, which a model words afresh each time.
pub fn arguments_hash(arguments: &Value) -> TextHash {
    let fields = match arguments {
        Value::String(text) => return TextHash::of(text),
        Value::Object(fields) => fields,
        other => return TextHash::of(&other.to_string()),
    };
    let runs_something = SCRIPTS.iter().any(|key| fields.contains_key(*key));
    let is_remark = |key: &str| REMARKS.contains(&key) || (runs_something && CAPTIONS.contains(&key));
    // A tool for thinking aloud has nothing else to say, whatever flags and counts come with it.
    let says_more =
        fields.iter().any(|(key, value)| !is_remark(key) && (value.is_string() || value.is_array()));
    let kept = fields.iter().filter(|(key, _)| !(says_more && is_remark(key)));
    // Keys are printed in order, so their order in the event doesn't matter.
    let kept = std::collections::BTreeMap::from_iter(kept);
    TextHash::of(&serde_json::to_string(&kept).expect("JSON values serialize"))
}

/// The hash of a result without its timings and random ids. None if it has none.
pub fn outcome_hash(result: &str) -> Option<TextHash> {
    let text = Some(result.as_bytes()).filter(|text| text.len() <= LONGEST_RESULT)?;
    let (mut kept, mut copied, mut ids) = (Vec::new(), 0, 0);
    let (mut at, mut previous) = (0, &text[..0]);
    while let Some(gap) = text[at..].iter().position(u8::is_ascii_alphanumeric) {
        let rest = &text[at + gap..];
        let word = &rest[..run(rest, u8::is_ascii_alphanumeric)];
        let id = random_id(word, rest);
        ids += usize::from(id.is_some());
        let fleeting = id.or_else(|| timing(previous, word, rest));
        if let Some(length) = fleeting {
            kept.extend_from_slice(&text[copied..at + gap]);
            copied = at + gap + length;
        }
        (at, previous) = (at + gap + fleeting.unwrap_or(word.len()), word);
    }
    // A result that is only an id or a time is there to give it.
    let has_words = kept.iter().chain(&text[copied..]).any(u8::is_ascii_alphabetic);
    (copied > 0 && ids <= MOST_IDS && has_words)
        .then(|| TextHash(xxh3_64(&[&kept, &text[copied..]].concat())))
}

fn run(text: &[u8], test: impl Fn(&u8) -> bool) -> usize {
    text.iter().take_while(|byte| test(byte)).count()
}

/// Whether `text` starts in the form of `pattern`, where `x` is any byte that passes `test`.
fn fits(text: &[u8], pattern: &[u8], test: fn(&u8) -> bool) -> bool {
    text.len() >= pattern.len()
        && pattern
            .iter()
            .zip(text)
            .all(|(wanted, byte)| if *wanted == b'x' { test(byte) } else { wanted == byte })
}

/// The length of the UUID, hash or token that `rest` starts with. `word` is its first word.
fn random_id(word: &[u8], rest: &[u8]) -> Option<usize> {
    const UUID: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
    if word.len() == 8 && fits(rest, UUID, u8::is_ascii_hexdigit) {
        return Some(UUID.len());
    }
    let turns =
        || word.windows(2).filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit()).count();
    (word.len() >= SHORTEST_ID && turns() >= 3).then_some(word.len())
}

/// The length of the time of day, duration or process id that `rest` starts with.
fn timing(previous: &[u8], word: &[u8], rest: &[u8]) -> Option<usize> {
    if !word[0].is_ascii_digit() {
        return None;
    }
    let figure = |text| run(text, |byte| byte.is_ascii_digit() || b".:".contains(byte));
    if fits(&rest[word.len()..], b":xx:xx", u8::is_ascii_digit) {
        return Some(word.len() + figure(&rest[word.len()..]));
    }
    let after = &rest[figure(rest)..];
    let after = after.strip_prefix(b" ").unwrap_or(after);
    let unit = &after[..run(after, u8::is_ascii_alphabetic)];
    let is =
        |part: Option<&[u8]>, name: &str| part.is_some_and(|part| part.eq_ignore_ascii_case(name.as_bytes()));
    let is_named =
        |name: &&str| is(previous.get(..name.len()), name) || is(previous.rchunks(name.len()).next(), name);
    let is_timing = TIME_UNITS.iter().any(|name| is(Some(unit), name))
        || is(Some(previous), "ms")
        || previous.ends_with(b"Ms")
        || FLEETING_NAMES.iter().any(is_named);
    is_timing.then(|| figure(rest))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn same_outcome([a, b]: [&str; 2]) -> bool {
        outcome_hash(a).is_some() && outcome_hash(a) == outcome_hash(b)
    }

    #[test]
    fn timings_and_random_ids_are_no_part_of_an_outcome() {
        for pair in [
            ["1 failed in 0.53s", "1 failed in 12.4s"],
            ["done in 811 ms", "done in 1003 ms"],
            [
                r#"{"durationMs": 40, "pid": 5100, "wall_ms": 3}"#,
                r#"{"durationMs": 7, "pid": 5103, "wall_ms": 14}"#,
            ],
            ["2026-03-01T09:00:05.120Z refused", "2026-03-01T10:14:59.003Z refused"],
            [
                "job-6f1c2a9e-0b7d-4c1e-9a55-3d2f8e7b6c10 lost",
                "job-a03b77d1-52ce-4f08-8d3a-91c4e5f60b27 lost",
            ],
            ["denied (req_011CVb7xk2Lq9)", "denied (req_7Hh20aZp4mW1c)"],
        ] {
            assert!(same_outcome(pair), "{pair:?}");
        }
    }

    #[test]
    fn counts_progress_and_lists_of_ids_are() {
        let page =
            |n: u64| Vec::from_iter((n..n + 9).map(|row| format!("row 3fa9c1e7b2d4{row:04x}"))).join("\n");
        for pair in [
            ["3 failed in 0.53s", "2 failed in 0.53s"],
            ["41% after 10 s", "58% after 20 s"],
            ["error at a.py:12:7 (5 ms)", "error at a.py:31:7 (5 ms)"],
            ["items: 5, 1 ms", "items: 6, 1 ms"],
            ["3fa9c1e7b2d4aa01", "77b0d2e1c9f3bb02"],
            [&page(0), &page(9)],
        ] {
            assert!(!same_outcome(pair), "{pair:?}");
        }
    }

    #[test]
    fn a_remark_is_no_part_of_the_arguments_unless_it_is_the_point() {
        let differ = |key: &str, mut arguments: Value| {
            let before = arguments_hash(&arguments);
            arguments[key] = "reworded".into();
            before != arguments_hash(&arguments)
        };
        assert!(!differ("description", json!({"command": "make", "description": "Build"})));
        assert!(!differ("explanation", json!({"query": "total", "explanation": "Find it"})));
        assert!(differ("description", json!({"project": "shop", "description": "A bug"})));
        assert!(differ("thought", json!({"thought": "First", "more": true})));
    }
}
