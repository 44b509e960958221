//! Which files under a path have changed. It polls, since notices don't cross network mounts.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::tail::stamp;
use crate::formats::files;

/// The time between two sweeps of the whole folder, in sweeps. So they take 2% of a core.
const REST: u32 = 50;
/// However large the folder, a new session is noticed this soon.
const LONGEST_REST: Duration = Duration::from_secs(3);

pub struct Watch {
    root: PathBuf,
    stamps: HashMap<PathBuf, u64>,
    next_sweep: Instant,
}

impl Watch {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), stamps: HashMap::new(), next_sweep: Instant::now() }
    }

    /// The files that are new, changed or gone, oldest first, with their stamps.
    /// Those that are `busy` are looked at every time, and the others when a sweep is due.
    pub fn changes<'a>(
        &mut self,
        busy: impl Iterator<Item = &'a PathBuf>,
        mut complain: impl FnMut(&Path, io::Error),
    ) -> Vec<(PathBuf, u64)> {
        let started = Instant::now();
        let (sweeps, mut paths) = (started >= self.next_sweep, Vec::from_iter(busy.cloned()));
        if sweeps {
            let listed = files::list(&self.root, files::PLAIN).into_iter();
            paths.extend(listed.filter_map(|found| match found {
                Err((path, error)) if error.kind() != ErrorKind::NotFound => {
                    complain(&path, error);
                    None
                }
                found => found.ok(),
            }));
        }
        let mut changed = Vec::new();
        let mut present = HashMap::new();
        for path in paths {
            let file = fs::metadata(&path).ok().filter(fs::Metadata::is_file);
            let now = file.as_ref().map_or(0, |file| stamp(&path, file));
            if self.stamps.get(&path).copied().unwrap_or(0) != now && !present.contains_key(&path) {
                changed.push((file.and_then(|file| file.modified().ok()), path.clone(), now));
            }
            present.entry(path).or_insert(now);
        }
        if sweeps {
            self.stamps = present;
            self.next_sweep = Instant::now() + LONGEST_REST.min(started.elapsed() * REST);
        } else {
            self.stamps.extend(present);
        }
        changed.sort_by_cached_key(|(modified, path, _)| (*modified, path.clone()));
        changed.into_iter().map(|(_, path, stamp)| (path, stamp)).collect()
    }

    /// Has the next sweep find a file again, changed or not.
    pub fn forget(&mut self, path: &Path) {
        self.stamps.remove(path);
    }
}

#[cfg(test)]
impl Watch {
    pub fn hurry(&mut self) {
        self.next_sweep = Instant::now();
    }
}
