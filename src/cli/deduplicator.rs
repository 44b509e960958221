//! Tells which events of regular files are new. A pipe gives only what is new anyway.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::input::{is_regular, unreadable};
use crate::domain::event::Event;
use crate::formats::files;
use crate::formats::reader::Live;
use crate::runtime::sent_log::{SentLog, Unconfirmed};

pub struct Deduplicator<'a> {
    log: SentLog,
    files: HashMap<&'a Path, FileState>,
    unconfirmed: Unconfirmed,
    numbering: Numbering<'a>,
}

struct FileState {
    /// Of its name and bytes. A transcript that doesn't name its agent is named after its place among
    /// the other files, so its events' keys wouldn't show that it has only moved.
    key: u64,
    was_sent: bool,
    /// None until it gives an event.
    is_accepted: Option<bool>,
}

impl<'a> Deduplicator<'a> {
    pub fn new(log: SentLog, paths: &'a [PathBuf]) -> Result<Self> {
        let mut files = HashMap::new();
        for path in paths.iter().filter(|path| is_regular(path)) {
            let key = file_key(path).map_err(|error| unreadable(path, error))?;
            files.insert(&**path, FileState { key, was_sent: log.has(key)?, is_accepted: None });
        }
        Ok(Self { log, files, unconfirmed: Unconfirmed::default(), numbering: Numbering::default() })
    }

    pub fn is_new(&mut self, event: &mut Event, path: &'a Path) -> Result<bool> {
        let Some(file) = self.files.get_mut(path) else { return Ok(true) };
        file.is_accepted.get_or_insert(true);
        self.numbering.give_id(event, path);
        Ok(!file.was_sent && self.unconfirmed.take(event, &self.log)?)
    }

    /// Has the next `send` try a refused event again.
    pub fn leave_out(&mut self, event: &Event, path: &Path) {
        self.unconfirmed.leave_out(event);
        if let Some(file) = self.files.get_mut(path) {
            file.is_accepted = Some(false);
        }
    }

    pub fn unconfirmed(&self) -> usize {
        self.unconfirmed.0.len()
    }

    pub fn confirm(&mut self) -> Result<()> {
        self.log.record(self.unconfirmed.0.drain(), &[])
    }

    pub fn record_whole_files(self) -> Result<()> {
        let whole = self.files.values().filter(|file| file.is_accepted == Some(true));
        self.log.record(whole.map(|file| file.key), &[])
    }
}

fn file_key(path: &Path) -> io::Result<u64> {
    let (mut file, mut hasher, mut block) = (File::open(path)?, Xxh3::new(), vec![0; 1 << 16]);
    hasher.update(files::stem(path).as_bytes());
    loop {
        match io::Read::read(&mut file, &mut block)? {
            0 => return Ok(hasher.digest()),
            length => hasher.update(&block[..length]),
        }
    }
}

/// Gives ids to the events that their reader gave none, as in an Avro file.
#[derive(Default)]
struct Numbering<'a> {
    file: Option<&'a Path>,
    /// A hash of the file's events so far, which is the same at every reading.
    history: u64,
}

impl<'a> Numbering<'a> {
    fn give_id(&mut self, event: &mut Event, file: &'a Path) {
        if self.file.replace(file) != Some(file) {
            self.history = 0;
        }
        if event.event_id.is_none() {
            self.history = xxh3_64_with_seed(&Live::likeness(event).to_le_bytes(), self.history);
            event.event_id = Some(format!("{:016x}", self.history));
        }
    }
}
