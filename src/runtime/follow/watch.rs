//! Which files under a path have changed. It polls, since notices don't cross network mounts.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::rotation::{self, Age};
use super::tail::stamp;
use crate::formats::files;

/// The time between two sweeps of the whole folder, in sweeps. So they take 2% of a core.
const REST: u32 = 50;
/// However large the folder, a new session is noticed this soon.
const LONGEST_REST: Duration = Duration::from_secs(3);

pub struct Watch {
    root: PathBuf,
    /// The root was a folder at the start. Otherwise it is a log, which may be missing for a while.
    is_folder: bool,
    stamps: HashMap<PathBuf, u64>,
    next_sweep: Instant,
}

impl Watch {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            is_folder: root.is_dir(),
            stamps: HashMap::new(),
            next_sweep: Instant::now(),
        }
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
            paths.extend(self.list().into_iter().filter_map(|found| match found {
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
        // Compressing a part may give it a later time than newer parts have, so among them names decide.
        let changed =
            changed.into_iter().map(|(modified, path, stamp)| (modified, self.part_of(&path), path, stamp));
        let (mut changed, mut latest) = (Vec::from_iter(changed), HashMap::<_, Option<_>>::new());
        for (modified, (log, _), ..) in &changed {
            let latest = latest.entry(log.clone()).or_default();
            *latest = (*latest).max(*modified);
        }
        changed.sort_by_cached_key(|(_, part, path, _)| (latest[&part.0], part.clone(), path.clone()));
        changed.into_iter().map(|(.., path, stamp)| (path, stamp)).collect()
    }

    /// The files that are followed, with the rotated parts of each.
    fn list(&self) -> Vec<Result<PathBuf, (PathBuf, io::Error)>> {
        if self.is_folder {
            let is_followed = |name: &str| {
                let (original, _) = rotation::original(Path::new(name));
                original.extension().is_some_and(|ending| files::PLAIN.iter().any(|known| ending == *known))
            };
            return files::list_where(&self.root, &is_followed);
        }
        let folder = self.root.with_file_name("");
        let is_part = |path: &PathBuf| *path != self.root && self.part_of(path).0 == self.root;
        let parts = match fs::read_dir(&folder) {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).filter(is_part).map(Ok).collect(),
            Err(error) => vec![Err((folder, error))],
        };
        parts.into_iter().chain([Ok(self.root.clone())]).collect()
    }

    fn part_of(&self, path: &Path) -> (PathBuf, Age) {
        if path == self.root {
            return (path.to_owned(), Age::Live);
        }
        rotation::part_of(path, |log| log == self.root || self.stamps.contains_key(log))
    }

    /// The files that each of `logs` had at the last sweep, oldest first.
    pub fn parts(&self, logs: &HashSet<&Path>) -> HashMap<PathBuf, Vec<(Age, &Path)>> {
        let mut parts = HashMap::<_, Vec<_>>::new();
        for path in self.stamps.iter().filter(|(_, stamp)| **stamp != 0).map(|(path, _)| path) {
            let (log, age) = self.part_of(path);
            if logs.contains(&*log) {
                parts.entry(log).or_default().push((age, &**path));
            }
        }
        parts.values_mut().for_each(|parts| parts.sort());
        parts
    }

    /// Has the next sweep find a file again, changed or not.
    pub fn forget(&mut self, path: &Path) {
        self.stamps.remove(path);
    }

    /// Has the next look be a sweep.
    pub fn hurry(&mut self) {
        self.next_sweep = Instant::now();
    }
}
