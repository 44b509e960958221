//! Following a file or a folder, with each event counted once.
//!
//! An event is known by a key, and not by its place, so a file can always be read again. A batch and its
//! keys are stored together before it is sent, and it is sent until it is confirmed. It is small enough
//! for the engine to know every event of it that comes twice.

mod store;
mod tail;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use crate::domain::event::Event;
use crate::domain::limits;
use crate::domain::units::hash;
use crate::formats::files;
use crate::formats::item::Item;
use store::Store;
use tail::Tail;
use watch::Watch;

/// The other half of the horizon is left for events that others send to the session meanwhile.
const SESSION_EVENTS: usize = limits::RESEND_HORIZON / 2;
/// Items read for one batch, new or not, before the files are looked at again.
const BATCH_ITEMS: usize = 1000;
/// Well inside macOS's limit of 256 open files.
const HELD_FILES: usize = 64;
const CANNOT_REMEMBER: &str = "can't record what has been sent (is the disk full?)";

pub struct Follower {
    root: PathBuf,
    store: Store,
    watch: Watch,
    tails: HashMap<PathBuf, Tail>,
    /// Files that have changed since the start. Transcripts among them go before the backlog.
    fresh: VecDeque<PathBuf>,
    backlog: VecDeque<PathBuf>,
    has_begun: bool,
    /// Hashes of the problems that have been told, which a second reading finds again.
    told: HashSet<u64>,
    batch: Batch,
}

#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    /// Each event's file and line, unless the batch is from before a restart.
    pub places: Vec<(PathBuf, usize)>,
    pub problems: Vec<String>,
}

impl Follower {
    /// `memory` is the file in which to remember what has been taken from `root`.
    pub fn open(root: &Path, memory: &Path) -> Result<Self> {
        Ok(Self {
            root: root.to_owned(),
            store: Store::open(memory)?,
            watch: Watch::new(root),
            tails: HashMap::new(),
            fresh: VecDeque::new(),
            backlog: VecDeque::new(),
            has_begun: false,
            told: HashSet::new(),
            batch: Batch::default(),
        })
    }

    /// The batch that an earlier process never confirmed. It must be sent before any other.
    pub fn unconfirmed(&self) -> Result<Batch> {
        Ok(Batch { events: self.store.outbox()?, ..Batch::default() })
    }

    /// Says that the destination has the latest batch.
    pub fn confirm(&self) -> Result<()> {
        self.store.clear_outbox().context(CANNOT_REMEMBER)
    }

    /// None if there is nothing to read for now. A batch may be empty, with more to come.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        self.look()?;
        if self.fresh.is_empty() && self.backlog.is_empty() && self.batch.problems.is_empty() {
            return Ok(None);
        }
        self.fill().context(CANNOT_REMEMBER)?;
        Ok(Some(std::mem::take(&mut self.batch)))
    }

    fn look(&mut self) -> Result<()> {
        let mut unreadable = Vec::new();
        let held = self.tails.iter().filter(|(_, tail)| tail.is_held()).map(|(path, _)| path);
        let changes = self.watch.changes(held, |path, error| unreadable.push((path.to_owned(), error)));
        unreadable.into_iter().for_each(|(path, error)| self.cannot_read(&path, &error));
        let queue = if self.has_begun { &mut self.fresh } else { &mut self.backlog };
        for (path, stamp) in changes {
            if !self.store.has(stamp)? {
                queue.push_back(path);
            }
        }
        self.has_begun = true;
        if self.fresh.is_empty() && self.backlog.is_empty() {
            let quiet = self.tails.iter().filter(|(_, tail)| tail.is_quiet());
            self.backlog.extend(quiet.map(|(path, _)| path.clone()));
        }
        Ok(())
    }

    fn fill(&mut self) -> Result<()> {
        self.store.begin()?;
        let mut counts = HashMap::<_, usize>::new();
        for _ in 0..BATCH_ITEMS {
            let Some((path, key, item)) = self.next_item()? else { break };
            match item {
                Item::Event { line, event } if self.store.take(key)? => {
                    let count = counts.entry((event.agent_id.clone(), event.session_id.clone())).or_default();
                    *count += 1;
                    self.batch.events.push(*event);
                    self.batch.places.push((path, line));
                    if *count == SESSION_EVENTS {
                        break;
                    }
                }
                Item::Event { .. } => {}
                Item::Bad { line, why } => self.tell(format!("{}, line {line}: {why}", path.display())),
                Item::Note { line, text } => {
                    self.tell(format!("{}, line {line}: warning: {text}", path.display()))
                }
            }
        }
        self.store.commit(&self.batch.events)
    }

    fn next_item(&mut self) -> Result<Option<(PathBuf, u64, Item)>> {
        loop {
            let is_fresh = !self.fresh.is_empty();
            let jumps = is_fresh && !self.backlog.is_empty();
            let queue = if is_fresh { &mut self.fresh } else { &mut self.backlog };
            let Some(path) = queue.pop_front() else { return Ok(None) };
            let tail = match self.tails.entry(path.clone()) {
                Entry::Occupied(known) => Ok(known.into_mut()),
                Entry::Vacant(new) => match Tail::new(&path, agent_name(&self.root, &path)) {
                    Ok(tail) if self.store.has(tail.stamp())? => continue,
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
                Ok((false, tail)) if tail.is_finished() => {
                    self.store.take(tail.stamp())?;
                    self.tails.remove(&path);
                    // It may have changed, and lost its turn to this reading, since it was finished.
                    self.watch.forget(&path);
                }
                Ok((false, _)) => self.set_aside(&path, is_fresh),
                Err(error) => {
                    self.tails.remove(&path);
                    self.watch.forget(&path);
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
    match file.parent().and_then(|folder| folder.strip_prefix(root).ok()).filter(|folder| *folder != "") {
        Some(folder) => format!("{}-{:08x}", files::stem(file), hash(&folder.to_string_lossy()) >> 32),
        None => files::stem(file),
    }
}
