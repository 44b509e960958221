//! Finds the parts of a log that were rotated away before they could be sent.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::rotation::{self, Age};
use super::tail::WITNESS_BYTES;
use crate::formats::files;
use crate::runtime::sent_log::Position;

/// `parts` are the files that `log` has now, oldest first. Returns what to tell the user.
pub fn find(log: &Path, position: Position, parts: &[(Age, &Path)]) -> Option<String> {
    let name = log.display();
    // A file that can't be read is named when its turn comes.
    let Some(last_read) = parts.iter().rposition(|(_, path)| holds(path, position).unwrap_or(false)) else {
        return Some(format!(
            "gap in {name}: it was sent up to byte {}, and that part is no longer on disk; any lines from there \
             to the start of {} are lost",
            position.offset,
            parts.first()?.1.display()
        ));
    };
    let (older, newer) =
        parts[last_read..].iter().zip(&parts[last_read + 1..]).find(|pair| match (&pair.0.0, &pair.1.0) {
            (Age::Numbered(Reverse(older)), Age::Numbered(Reverse(newer))) => older - newer > 1,
            (Age::Numbered(Reverse(older)), Age::Live) => *older > 1,
            _ => false,
        })?;
    Some(format!(
        "gap in {name}: a rotated file is missing between {} and {}",
        older.1.display(),
        newer.1.display()
    ))
}

fn holds(path: &Path, Position { offset, hash }: Position) -> io::Result<bool> {
    let (mut file, start) = (File::open(path)?, offset.saturating_sub(WITNESS_BYTES as u64));
    let input: Box<dyn Read> = if rotation::is_compressed(path) {
        let mut input = files::decoded(file)?;
        io::copy(&mut input.by_ref().take(start), &mut io::sink())?;
        Box::new(input)
    } else {
        file.seek(SeekFrom::Start(start))?;
        Box::new(file)
    };
    let mut bytes = Vec::new();
    input.take(offset - start).read_to_end(&mut bytes)?;
    Ok(xxh3_64(&bytes) == hash)
}
