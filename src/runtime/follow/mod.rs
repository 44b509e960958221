//! Following a file or a folder, with each event counted once.
//!
//! An event is known by a key, and not by its place, so a file can always be read again.

mod gaps;
mod legacy;
mod rotation;
mod tail;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

pub use legacy::LegacyFile;

use super::sent_log::{BATCH_EVENTS, Position, SentLog, Unconfirmed};
use crate::domain::event::Event;
use crate::domain::units::hash;
use crate::formats::files;
use crate::formats::item::Item;
use tail::Tail;
use watch::Watch;

/// Well inside macOS's limit of 256 open files.
const HELD_FILES: usize = 64;
/// After this long without a look, as in an outage, a log may have been rotated unseen.
const LONG_ABSENCE: Duration = Duration::from_secs(10);

pub struct Follower {
    root: PathBuf,
    sent: SentLog,
    watch: Watch,
    tails: HashMap<PathBuf, Tail>,
    /// Files that have changed since the start. Transcripts among them go before the backlog.
    fresh: VecDeque<PathBuf>,
    backlog: VecDeque<PathBuf>,
    last_look: Option<Instant>,
    /// Hashes of the problems that have been told, which a second reading finds again.
    told: HashSet<u64>,
    batch: Batch,
}

#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    /// Each event's file and line.
    pub places: Vec<(PathBuf, usize)>,
    pub problems: Vec<String>,
    /// The keys of the events, and the stamps of the files that have been read to their end.
    keys: Unconfirmed,
    positions: Vec<(PathBuf, Position)>,
}

impl Follower {
    pub fn new(root: &Path, sent: SentLog) -> Self {
        Self {
            root: root.to_owned(),
            sent,
            watch: Watch::new(root),
            tails: HashMap::new(),
            fresh: VecDeque::new(),
            backlog: VecDeque::new(),
            last_look: None,
            told: HashSet::new(),
            batch: Batch::default(),
        }
    }

    /// Says that the destination has the latest batch, but for the events at `refused`.
    pub fn confirm(&self, mut batch: Batch, refused: impl IntoIterator<Item = usize>) -> Result<()> {
        for event in refused.into_iter().filter_map(|position| batch.events.get(position)) {
            batch.keys.leave_out(event);
        }
        self.sent.record(batch.keys.0, &batch.positions)
    }

    /// None if there is nothing to read for now. A batch may be empty, with more to come.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        self.look()?;
        if self.fresh.is_empty() && self.backlog.is_empty() && self.batch.problems.is_empty() {
            return Ok(None);
        }
        self.fill()?;
        Ok(Some(std::mem::take(&mut self.batch)))
    }

    fn look(&mut self) -> Result<()> {
        let was_away = self.last_look.is_none_or(|at| at.elapsed() > LONG_ABSENCE);
        let mut unreadable = Vec::new();
        let held = self.tails.iter().filter(|(_, tail)| tail.is_held()).map(|(path, _)| path);
        let changes = self.watch.changes(held, |path, error| unreadable.push((path.to_owned(), error)));
        unreadable.into_iter().for_each(|(path, error)| self.cannot_read(&path, &error));
        let queue = if self.last_look.is_some() { &mut self.fresh } else { &mut self.backlog };
        for (path, stamp) in changes {
            if !self.sent.has(stamp)? {
                queue.push_back(path);
            }
        }
        if was_away {
            self.name_gaps()?;
        }
        self.last_look = Some(Instant::now());
        if self.fresh.is_empty() && self.backlog.is_empty() {
            let quiet = self.tails.iter().filter(|(_, tail)| tail.is_quiet());
            self.backlog.extend(quiet.map(|(path, _)| path.clone()));
        }
        Ok(())
    }

    fn name_gaps(&mut self) -> Result<()> {
        let positions = self.sent.positions()?;
        let parts = self.watch.parts(&positions.iter().map(|(log, _)| &**log).collect());
        let gaps = positions.iter().filter_map(|(log, position)| gaps::find(log, *position, parts.get(log)?));
        Vec::from_iter(gaps).into_iter().for_each(|gap| self.tell(gap));
        Ok(())
    }

    /// Reads a batch's worth of items, new or not, so that the files are soon looked at again.
    fn fill(&mut self) -> Result<()> {
        for _ in 0..BATCH_EVENTS {
            let Some((path, legacy_key, item)) = self.next_item()? else { break };
            match item {
                Item::Event { line, mut event } => {
                    // One that is known only by its old key gets the new one, which a plain `send` looks for.
                    if self.batch.keys.take(&mut event, &self.sent)? && !self.sent.has(legacy_key)? {
                        self.batch.events.push(*event);
                        self.batch.places.push((path, line));
                    }
                }
                Item::Bad { line, why } => self.tell(format!("{}, line {line}: {why}", path.display())),
                Item::Note { line, text } => {
                    self.tell(format!("{}, line {line}: warning: {text}", path.display()))
                }
            }
        }
        Ok(())
    }

    fn next_item(&mut self) -> Result<Option<(PathBuf, u64, Item)>> {
        loop {
            let is_fresh = !self.fresh.is_empty();
            let jumps = is_fresh && !self.backlog.is_empty();
            let queue = if is_fresh { &mut self.fresh } else { &mut self.backlog };
            let Some(path) = queue.pop_front() else { return Ok(None) };
            let tail = match self.tails.entry(path.clone()) {
                Entry::Occupied(known) => Ok(known.into_mut()),
                Entry::Vacant(new) => match Tail::new(&path, &agent_name(&self.root, &path)) {
                    Ok(tail)
                        if self.batch.keys.0.contains(&tail.stamp()) || self.sent.has(tail.stamp())? =>
                    {
                        continue;
                    }
                    tail => tail.map(|tail| new.insert(tail)),
                },
            };
            match tail.and_then(|tail| Ok((tail.peek()?.is_some(), tail))) {
                // An agent's event lines may run on from an older file, so they keep their turn.
                Ok((true, tail)) if jumps && !tail.is_transcript() => {
                    self.set_aside(&path, is_fresh);
                    self.backlog.push_back(path);
                }
                Ok((true, tail)) => {
                    queue.push_front(path.clone());
                    return Ok(tail.pop().map(|(key, item)| (path, key, item)));
                }
                // It may have been rotated. A sweep puts it back in the queue, behind its older parts.
                Ok((false, tail)) if tail.is_replaced() => {
                    self.tails.remove(&path);
                    self.fresh.retain(|queued| *queued != path);
                    self.backlog.retain(|queued| *queued != path);
                    self.watch.forget(&path);
                    self.watch.hurry();
                }
                Ok((false, tail)) => {
                    self.batch.positions.extend(tail.position().map(|position| (path.clone(), position)));
                    if tail.is_finished() {
                        self.batch.keys.0.insert(tail.stamp());
                        self.tails.remove(&path);
                        // It may have changed, and lost its turn to this reading, since it was finished.
                        self.watch.forget(&path);
                    } else {
                        self.set_aside(&path, is_fresh);
                    }
                }
                Err(error) => {
                    self.tails.remove(&path);
                    // A damaged archive would be unpacked at every sweep, so it waits until it changes.
                    if !rotation::is_compressed(&path) || error.raw_os_error().is_some() {
                        self.watch.forget(&path);
                    }
                    self.cannot_read(&path, &error);
                }
            }
        }
    }

    /// Keeps a file open if there is room. Half of the room is for files that have been seen to change.
    fn set_aside(&mut self, path: &Path, is_fresh: bool) {
        let room = if is_fresh { HELD_FILES } else { HELD_FILES / 2 };
        let is_crowded = self.tails.values().filter(|tail| tail.is_held()).nth(room).is_some();
        if let Some(tail) = self.tails.get_mut(path).filter(|_| is_crowded) {
            tail.release();
        }
    }

    fn cannot_read(&mut self, path: &Path, error: &io::Error) {
        if error.kind() != ErrorKind::NotFound {
            self.tell(format!("can't read {}: {error}", path.display()));
        }
    }

    fn tell(&mut self, problem: String) {
        if self.told.insert(hash(&problem)) {
            self.batch.problems.push(problem);
        }
    }
}

/// For a transcript that doesn't name its agent. A file in a sub-folder may have a namesake one day.
fn agent_name(root: &Path, file: &Path) -> String {
    let (file, _) = &rotation::original(file);
    match file.parent().and_then(|folder| folder.strip_prefix(root).ok()).filter(|folder| *folder != "") {
        Some(folder) => format!("{}-{:08x}", files::stem(file), hash(&folder.to_string_lossy()) >> 32),
        None => files::stem(file),
    }
}
