//! Windows that are found outside the core, such as on a model hub.
//!
//! Scoring never waits for one. It notes the name, and uses the window once someone has put it here.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::REMEMBERED_NAMES;
use crate::domain::units::Tokens;

#[derive(Default)]
pub struct Lookups(Mutex<Table>);

#[derive(Default)]
struct Table {
    found: HashMap<String, Tokens>,
    wanted: BTreeSet<String>,
}

impl Lookups {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn window(&self, name: &str) -> Option<Tokens> {
        let Table { found, wanted } = &mut *self.table();
        let window = found.get(name).copied();
        if window.is_none() && wanted.len() < REMEMBERED_NAMES && !wanted.contains(name) {
            wanted.insert(name.to_owned());
        }
        window
    }

    /// The names that scoring has had no window for since the last call.
    pub fn take_wanted(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.table().wanted)
    }

    pub fn copy_from(&self, other: &Self) {
        self.table().found.clone_from(&other.table().found);
    }

    pub fn insert(&self, name: &str, window: Tokens) {
        let found = &mut self.table().found;
        if found.len() >= REMEMBERED_NAMES {
            found.clear();
        }
        found.insert(name.to_owned(), window);
    }
}
