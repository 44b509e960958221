//! The names that rotation gives to a log's older parts, and their order.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

/// Those that we can't unpack are listed too, so that they are named and not passed over.
const COMPRESSED: &[&str] = &["gz", "zst", "xz", "bz2", "zip"];
/// A mark with this many digits is a date or a time, and one with fewer is a count.
const DATE_DIGITS: usize = 6;

/// Sorts the oldest first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Age {
    Numbered(Reverse<u32>),
    Dated(String),
    Live,
}

pub fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|ending| COMPRESSED.iter().any(|known| ending == *known))
}

/// The name that a file had before rotation added to its end, as in `a.jsonl.2.gz` or `a.jsonl-20260301`.
pub fn original(path: &Path) -> (PathBuf, Age) {
    let unpacked = if is_compressed(path) { path.with_extension("") } else { path.to_owned() };
    match unpacked.file_name().and_then(|name| split_mark(name.to_str()?)) {
        Some((name, age)) => (path.with_file_name(name), age),
        None if is_compressed(path) => (unpacked, Age::Dated(String::new())),
        None => (unpacked, Age::Live),
    }
}

/// The log that a file is a part of. A name such as `a.1.jsonl` or `a-2026-03-01.jsonl` may be any
/// file's own, so it is a part of `a.jsonl` only if that `is_log`.
pub fn part_of(path: &Path, is_log: impl Fn(&Path) -> bool) -> (PathBuf, Age) {
    let (name, age) = original(path);
    let marked_inside = || {
        let (stem, age) = split_mark(name.file_stem()?.to_str()?)?;
        let log = name.with_file_name(format!("{stem}.{}", name.extension()?.to_str()?));
        is_log(&log).then_some((log, age))
    };
    marked_inside().unwrap_or((name, age))
}

/// Cuts a last `.3`, or a date, off a name.
fn split_mark(name: &str) -> Option<(&str, Age)> {
    let tail =
        name.trim_end_matches(|letter: char| letter.is_ascii_digit() || ".-_:TZ".contains(letter)).len();
    let marks = || name.match_indices(['.', '-', '_']).map(|(at, _)| at).filter(|at| *at >= tail.max(1));
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let begins_date = |at: &usize| {
        let mark = &name[at + 1..];
        digits(mark) >= 4 && mark.bytes().filter(u8::is_ascii_digit).count() >= DATE_DIGITS
    };
    if let Some(at) = marks().find(begins_date) {
        return Some((&name[..at], Age::Dated(name[at + 1..].to_owned())));
    }
    let at = marks().next_back()?;
    Some((&name[..at], Age::Numbered(Reverse(name[at..].strip_prefix('.')?.parse().ok()?))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_known_by_name_and_sort_oldest_first() {
        let part = |name: &&str| part_of(Path::new(name), |log| log == "w-1.jsonl");
        for names in [
            &["w-1.jsonl.10.gz", "w-1.jsonl.2.gz", "w-1.jsonl.1", "w-1.jsonl.0", "w-1.jsonl"][..],
            &["w-1.jsonl-20260301.gz", "w-1.jsonl-20260302"],
            &["w-1.jsonl.2026-03-01_09", "w-1.jsonl.2026-03-01_10"],
            &["w-1-2026-03-01T09-30-00.000.jsonl.gz", "w-1-2026-03-01T10-30-00.000.jsonl"],
            &["w-1.2.jsonl.gz", "w-1.1.jsonl"],
        ] {
            let parts = Vec::from_iter(names.iter().map(part));
            assert!(
                parts.iter().all(|(log, _)| log == "w-1.jsonl") && parts.is_sorted_by(|a, b| a < b),
                "{parts:?}"
            );
        }
        for name in ["w-1-2.jsonl", "other.1.jsonl", "w-1.jsonl.tmp"] {
            assert_eq!(part(&name), (name.into(), Age::Live));
        }
    }
}
