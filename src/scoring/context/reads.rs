//! The reads of files that a context holds: how old they are, and which a write would make stale.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::ages::Ages;
use super::{Chunk, Slot};
use crate::domain::file_key::FileKey;
use crate::scoring::settings::Scoring;

#[derive(Debug, Clone, Default)]
pub struct Reads {
    pub ages: Ages,
    /// The reads that are not yet stale, by the file's name.
    current: HashMap<u32, SmallVec<[(Slot, FileKey); 1]>>,
}

impl Reads {
    pub(super) fn add(&mut self, slot: Slot, chunk: &Chunk, scoring: &Scoring) {
        self.weigh(chunk, 1, scoring);
        for file in &chunk.files {
            self.current.entry(file.name()).or_default().push((slot, *file));
        }
    }

    pub(super) fn remove(&mut self, slot: Slot, chunk: &Chunk, scoring: &Scoring) {
        self.weigh(chunk, -1, scoring);
        for name in chunk.files.iter().map(|file| file.name()) {
            let reads = self.current.entry(name).or_default();
            reads.retain(|(read, _)| *read != slot);
            if reads.is_empty() {
                self.current.remove(&name);
            }
        }
    }

    pub(super) fn of(&self, file: FileKey) -> Vec<Slot> {
        let namesakes = self.current.get(&file.name()).into_iter().flatten();
        namesakes.filter(|(_, read)| read.matches(file)).map(|(slot, _)| *slot).collect()
    }

    fn weigh(&mut self, chunk: &Chunk, sign: i64, scoring: &Scoring) {
        let weight = || i64::from(chunk.importance(scoring).0) * sign;
        if chunk.overwritten {
            self.ages.add_stale(weight());
        } else if chunk.is_a_read() {
            self.ages.add(chunk.at, weight());
        }
    }
}
