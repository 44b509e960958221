//! Remembers what the registry has said, and asks on other threads so that no reader hangs with it.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Schemas;
use crate::formats::codec::{BadRecord, SchemaId, WriterSchema};

/// A healthy registry answers within this, which saves reading records twice.
const PATIENCE: Duration = Duration::from_millis(250);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A schema never changes, but one that is missing may yet be registered.
const MISSING_FOR: Duration = Duration::from_secs(5);
const ENTRIES: usize = 4096;

pub enum Found {
    Schema(WriterSchema),
    Missing(BadRecord),
}

struct Entry {
    answer: Result<Arc<WriterSchema>, String>,
    /// None if the answer is final, or the next is on its way.
    ask_again_at: Option<Instant>,
}

pub struct Cache(Arc<Shared>);

struct Shared {
    look_up: Box<dyn Fn(SchemaId) -> Result<Found> + Send + Sync>,
    entries: Mutex<HashMap<SchemaId, Entry>>,
    answered: Condvar,
}

impl Cache {
    pub fn new(look_up: impl Fn(SchemaId) -> Result<Found> + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared {
            look_up: Box::new(look_up),
            entries: Mutex::default(),
            answered: Condvar::new(),
        }))
    }
}

impl Schemas for Cache {
    fn find(&self, id: SchemaId) -> Result<Arc<WriterSchema>, String> {
        let mut entries = self.0.lock();
        let last_failure = match entries.get(&id) {
            Some(entry) if entry.ask_again_at.is_none_or(|at| Instant::now() < at) => {
                return entry.answer.clone();
            }
            known => known.and_then(|entry| entry.answer.clone().err()),
        };
        let patience = if last_failure.is_some() { Duration::ZERO } else { PATIENCE };
        let meanwhile =
            last_failure.unwrap_or_else(|| format!("the schema registry is slow to give schema {id}"));
        if entries.len() >= ENTRIES {
            entries.clear();
        }
        entries.insert(id, Entry { answer: Err(meanwhile.clone()), ask_again_at: None });
        let shared = Arc::clone(&self.0);
        std::thread::spawn(move || shared.ask(id));

        let unanswered = |entries: &mut HashMap<SchemaId, Entry>| {
            entries.get(&id).is_some_and(|entry| entry.answer.is_err() && entry.ask_again_at.is_none())
        };
        let waited = self.0.answered.wait_timeout_while(entries, patience, unanswered);
        let (entries, _) = waited.unwrap_or_else(PoisonError::into_inner);
        entries.get(&id).map_or(Err(meanwhile), |entry| entry.answer.clone())
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, HashMap<SchemaId, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask(&self, id: SchemaId) {
        let found = match (self.look_up)(id) {
            // A replica of the registry may not yet have a schema that was registered a moment ago.
            Ok(Found::Missing(_)) => {
                std::thread::sleep(RETRY_AFTER);
                (self.look_up)(id)
            }
            found => found,
        };
        let (answer, lifetime) = match found {
            Ok(Found::Schema(schema)) => (Ok(schema.into()), None),
            Ok(Found::Missing(why)) => (Ok(WriterSchema::Unusable(why).into()), Some(MISSING_FOR)),
            Err(error) => (Err(format!("{error:#}")), Some(RETRY_AFTER)),
        };
        let ask_again_at = lifetime.map(|lifetime| Instant::now() + lifetime);
        self.lock().insert(id, Entry { answer, ask_again_at });
        self.answered.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    fn a_schema_is_missing_only_if_the_registry_says_so_twice() {
        let asked = AtomicBool::new(false);
        let cache = Cache::new(move |_| match asked.swap(true, Ordering::Relaxed) {
            false => Ok(Found::Missing(BadRecord::new("no such id"))),
            true => Ok(Found::Schema(WriterSchema::Json)),
        });
        let found = std::iter::repeat_with(|| cache.find(SchemaId::Number(1))).find_map(Result::ok);
        assert!(matches!(found.as_deref(), Some(WriterSchema::Json)));
    }
}
