//! One file that may grow, shrink, or have another put in its place.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::rotation;
use crate::domain::units::hash;
use crate::formats::codec::json_stream::Records;
use crate::formats::files;
use crate::formats::item::Item;
use crate::formats::otlp;
use crate::formats::reader::Live;
use crate::runtime::sent_log::Position;

/// A file unchanged for this long is finished and let go. If it grows again, it is read from its start.
const QUIET: Duration = Duration::from_secs(120);
const READ_BYTES: u64 = 1 << 18;
/// If this much at each end of what was read is still there, so is the rest.
pub const WITNESS_BYTES: usize = 4096;

pub struct Tail {
    path: PathBuf,
    /// Held so that a file's last lines can be read after it has been renamed or deleted.
    file: Option<File>,
    /// A compressed file doesn't grow, so it is read straight through.
    unpacked: Option<Records<Box<dyn BufRead>>>,
    /// As it was before the latest read.
    metadata: Metadata,
    reader: Live,
    offset: u64,
    first_bytes: Vec<u8>,
    last_bytes: Vec<u8>,
    is_gone: bool,
    is_finished: bool,
    is_replaced: bool,
    has_events: bool,
}

/// Changes whenever the file does, but not when it is rotated.
pub fn stamp(path: &Path, file: &Metadata) -> u64 {
    let (inode, size, changed) = (file.ino(), file.len(), [file.mtime(), file.mtime_nsec()]);
    hash(&format!(
        "{}\n{inode}\n{size}\n{}\n{}",
        rotation::original(path).0.display(),
        changed[0],
        changed[1]
    ))
}

impl Tail {
    /// `name` stands in for the agent's id in a transcript that has none.
    pub fn new(path: &Path, name: &str) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        let unpack = || {
            let mut input = files::decoded(File::open(path)?)?;
            ensure_plain(input.fill_buf()?).map(|()| Records::new(input))
        };
        Ok(Self {
            path: path.to_owned(),
            file: None,
            unpacked: rotation::is_compressed(path).then(unpack).transpose()?,
            metadata,
            reader: Live::new(name).at(path),
            offset: 0,
            first_bytes: Vec::new(),
            last_bytes: Vec::new(),
            is_gone: false,
            is_finished: false,
            is_replaced: false,
            has_events: false,
        })
    }

    pub fn stamp(&self) -> u64 {
        stamp(&self.path, &self.metadata)
    }

    pub fn is_quiet(&self) -> bool {
        // A time far ahead is a wrong clock, and would keep the file for ever.
        let age = |at: std::time::SystemTime| at.elapsed().unwrap_or_else(|ahead| ahead.duration());
        self.is_gone || self.metadata.modified().is_ok_and(|at| age(at) > QUIET)
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// The path now has other text. What that shares with the old will come with the same keys.
    pub fn is_replaced(&self) -> bool {
        self.is_replaced
    }

    /// Only a log of events has one, since transcripts aren't rotated.
    pub fn position(&self) -> Option<Position> {
        let is_log = self.has_events && !self.is_transcript() && self.offset > 0;
        is_log.then(|| Position { offset: self.offset, hash: xxh3_64(&self.last_bytes) })
    }

    pub fn is_transcript(&self) -> bool {
        self.reader.is_transcript()
    }

    pub fn is_held(&self) -> bool {
        self.file.is_some()
    }

    pub fn release(&mut self) {
        self.file = None;
    }

    /// The next item and its key, or None if the file has no more for now.
    pub fn peek(&mut self) -> io::Result<Option<&(u64, Item)>> {
        while self.reader.items.is_empty() && !self.is_finished {
            if let Some(records) = &mut self.unpacked {
                match records.next().transpose()? {
                    Some(record) => self.reader.take_record(record),
                    None => self.finish(),
                }
            } else if !(self.read()? || self.reopen()?) {
                if self.is_quiet() {
                    self.finish();
                }
                break;
            }
        }
        Ok(self.reader.items.front())
    }

    pub fn pop(&mut self) -> Option<(u64, Item)> {
        let next = self.reader.items.pop_front();
        self.has_events |= matches!(next, Some((_, Item::Event { .. })));
        next
    }

    fn finish(&mut self) {
        self.reader.finish();
        self.is_finished = true;
    }

    /// Returns whether the path leads to another file than the one held.
    fn reopen(&mut self) -> io::Result<bool> {
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.is_gone = true;
                return Ok(false);
            }
            opened => opened?,
        };
        let is_another = self.file.is_none() || file.metadata()?.ino() != self.metadata.ino();
        self.file = Some(file);
        Ok(is_another)
    }

    /// Returns whether it got anywhere.
    fn read(&mut self) -> io::Result<bool> {
        let Some(file) = &self.file else { return Ok(false) };
        self.metadata = file.metadata()?;
        let mut wanted = READ_BYTES;
        loop {
            let overlap = self.last_bytes.len() as u64;
            // One read for the old bytes and the new, so that no rewrite can come between them.
            let bytes = read_at(file, self.offset - overlap, overlap + wanted)?;
            let has_its_start = read_at(file, 0, self.first_bytes.len() as u64)? == self.first_bytes;
            let Some(new) = bytes.strip_prefix(&self.last_bytes[..]).filter(|_| has_its_start) else {
                self.is_replaced = true;
                self.finish();
                return Ok(true);
            };
            if self.offset == 0 {
                ensure_plain(new)?;
            }
            let used = self.reader.take(new);
            if used > 0 || (new.len() as u64) < wanted {
                let (room, end) = (WITNESS_BYTES - self.first_bytes.len(), self.last_bytes.len() + used);
                self.first_bytes.extend(&new[..used.min(room)]);
                self.last_bytes = bytes[end.saturating_sub(WITNESS_BYTES)..end].to_vec();
                self.offset += used as u64;
                return Ok(used > 0);
            }
            wanted *= 4;
        }
    }
}

fn ensure_plain(start: &[u8]) -> io::Result<()> {
    if files::is_plain(start) && !otlp::begins(start) {
        return Ok(());
    }
    let problem = "only plain UTF-8 events and transcripts can be followed; send this file without --follow";
    Err(io::Error::new(ErrorKind::InvalidData, problem))
}

fn read_at(mut file: &File, offset: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(most as usize);
    file.seek(SeekFrom::Start(offset))?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}
