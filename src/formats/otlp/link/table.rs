//! Stored values that expire when they have gone unused.

use std::collections::BTreeSet;

use foldhash::HashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::domain::units::Timestamp;
use crate::scoring::engine::{StateError, state};

pub type Key = u64;

pub struct Table<T> {
    /// Each with the time of its latest change.
    rows: HashMap<Key, (Timestamp, T)>,
    by_age: BTreeSet<(Timestamp, Key)>,
    changed: BTreeSet<Key>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: HashMap::default(), by_age: BTreeSet::new(), changed: BTreeSet::new() }
    }
}

impl<T: Serialize + DeserializeOwned> Table<T> {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn get(&self, key: Key) -> Option<&T> {
        self.rows.get(&key).map(|(_, value)| value)
    }

    pub fn keys_where(&self, wanted: impl Fn(&T) -> bool) -> BTreeSet<Key> {
        self.rows.iter().filter(|(_, (_, value))| wanted(value)).map(|(key, _)| *key).collect()
    }

    pub fn insert(&mut self, key: Key, value: T, now: Timestamp) {
        self.remove(key);
        self.by_age.insert((now, key));
        self.rows.insert(key, (now, value));
        self.changed.insert(key);
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        let (at, value) = self.rows.remove(&key)?;
        self.by_age.remove(&(at, key));
        self.changed.insert(key);
        Some(value)
    }

    /// The key that has gone unchanged longest, and since when.
    pub fn oldest(&self) -> Option<(Timestamp, Key)> {
        self.by_age.first().copied()
    }

    pub fn unstored(&self) -> usize {
        self.changed.len()
    }

    pub fn store_changes(&mut self, prefix: &[u8], sink: &mut impl FnMut(&[u8], Option<&[u8]>)) {
        for key in std::mem::take(&mut self.changed) {
            sink(&[prefix, &key.to_be_bytes()].concat(), self.rows.get(&key).map(state::encode).as_deref());
        }
    }

    pub fn restore(&mut self, key: Key, stored: &[u8]) -> Result<(), StateError> {
        let (at, value) = state::decode(stored)?;
        self.insert(key, value, at);
        self.changed.remove(&key);
        Ok(())
    }
}
