//! The sessions in memory. Most of a large fleet is between turns or has ended, and is kept packed.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::key::SessionKey;
use super::seen::Pages;
use super::session::Session;
use crate::domain::units::Timestamp;
use crate::scoring::context::Identity;

/// A session is packed once this many others have been stored after it.
pub const QUIET_STORES: usize = 4096;
/// A chunk with a full sketch, and its part of the index.
pub const CHUNK_MEMORY: usize = 1024;
/// An open session's short lists.
const LISTS_MEMORY: usize = 1024;

#[derive(Default)]
pub struct Sessions {
    open: HashMap<SessionKey, Open>,
    packed: HashMap<SessionKey, Packed>,
    /// Oldest first.
    stored: VecDeque<SessionKey>,
    /// The sum of each session's.
    memory: usize,
}

struct Open {
    session: Box<Session>,
    /// How many times it is in `stored`.
    stores: u16,
    /// As of when it was opened or last stored.
    memory: usize,
    /// The part of that which its identity and remedies take. They seldom change, and are slow to measure.
    names: usize,
}

struct Packed {
    arrived_at: Timestamp,
    bytes: Box<[u8]>,
    /// Kept as they are, so that unpacking takes no longer for a long session.
    pages: Option<Box<Pages>>,
}

impl Open {
    fn new(session: Session) -> Self {
        let mut open = Self { session: session.into(), stores: 0, memory: 0, names: 0 };
        open.measure(true);
        open
    }

    fn measure(&mut self, has_new_names: bool) {
        let Session { context, remedies, reporting, .. } = &*self.session;
        if has_new_names {
            let bytes = postcard::experimental::serialized_size(&(&*context.identity, &**remedies));
            // Each string also has a header, and is rounded up.
            self.names = 2 * bytes.expect("state types serialize");
        }
        let pages = reporting.seen.pages.as_deref().map_or(0, Pages::memory);
        let chunks = context.chunks.iter().len() * CHUNK_MEMORY;
        self.memory = size_of::<Session>() + LISTS_MEMORY + self.names + pages + chunks;
    }
}

impl Packed {
    fn memory(&self) -> usize {
        // A hash table that has just grown is half empty.
        2 * size_of::<(SessionKey, Self)>()
            + self.bytes.len()
            + self.pages.as_deref().map_or(0, Pages::memory)
    }
}

impl Sessions {
    pub fn len(&self) -> usize {
        self.open.len() + self.packed.len()
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    pub fn contains(&self, key: SessionKey) -> bool {
        self.is_open(key) || self.packed.contains_key(&key)
    }

    pub fn is_open(&self, key: SessionKey) -> bool {
        self.open.contains_key(&key)
    }

    pub fn get(&mut self, key: SessionKey) -> Option<&mut Session> {
        let open = match self.open.entry(key) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => {
                let packed = self.packed.remove(&key)?;
                self.memory -= packed.memory();
                let mut session = Session::unpack(key, &packed.bytes);
                session.reporting.seen.pages = packed.pages;
                let open = place.insert(Open::new(session));
                self.memory += open.memory;
                open
            }
        };
        Some(&mut open.session)
    }

    /// Leaves those that are packed as they are.
    pub fn keys_where(&self, wanted: impl Fn(&Identity) -> bool) -> Vec<SessionKey> {
        let open = self.open.iter().filter(|(_, open)| wanted(&open.session.context.identity));
        let packed = self
            .packed
            .iter()
            .filter(|(key, it)| wanted(&Session::unpack(**key, &it.bytes).context.identity));
        open.map(|(key, _)| *key).chain(packed.map(|(key, _)| *key)).collect()
    }

    pub fn open_mut(&mut self) -> impl Iterator<Item = &mut Session> {
        self.open.values_mut().map(|open| &mut *open.session)
    }

    /// Takes a session that isn't here yet.
    pub fn insert(&mut self, session: Session) -> &mut Session {
        let open = self.open.entry(session.key).insert_entry(Open::new(session)).into_mut();
        self.memory += open.memory;
        &mut open.session
    }

    pub fn remove(&mut self, key: SessionKey) -> Option<Box<Session>> {
        self.get(key)?;
        let open = self.open.remove(&key)?;
        self.memory -= open.memory;
        Some(open.session)
    }

    pub fn arrived_at(&self, key: SessionKey) -> Option<Timestamp> {
        let open = self.open.get(&key).map(|open| open.session.reporting.arrived_at);
        open.or_else(|| Some(self.packed.get(&key)?.arrived_at))
    }

    /// Has a session's changes taken by `take`. Then packs it if it has ended, and otherwise the one that
    /// has been quiet longest.
    pub fn store(&mut self, key: SessionKey, take: impl FnOnce(&mut Session)) {
        let Some(open) = self.open.get_mut(&key) else { return };
        let has_new_names =
            open.session.context.identity.has_changed() || open.session.remedies.has_changed();
        take(&mut open.session);
        if open.session.reporting.ended {
            return self.pack(key);
        }
        self.memory -= open.memory;
        open.measure(has_new_names);
        self.memory += open.memory;
        open.stores += 1;
        self.stored.push_back(key);
        if self.stored.len() >= QUIET_STORES
            && let Some(oldest) = self.stored.pop_front()
            && let Some(open) = self.open.get_mut(&oldest)
        {
            open.stores = open.stores.saturating_sub(1);
            if open.stores == 0 {
                self.pack(oldest);
            }
        }
    }

    /// Packing keeps no note of changes, and unpacking chunks would take longer the more there are.
    /// So a session with either stays open.
    pub fn pack(&mut self, key: SessionKey) {
        let can_pack = |open: &Open| !open.session.unstored && open.session.context.chunks.is_empty();
        if self.open.get(&key).is_some_and(can_pack)
            && let Some(mut session) = self.remove(key)
        {
            let mut pages = session.reporting.seen.pages.take();
            if session.reporting.ended {
                pages.iter_mut().for_each(|pages| pages.shrink());
            }
            let packed = Packed { arrived_at: session.reporting.arrived_at, bytes: session.pack(), pages };
            self.memory += packed.memory();
            self.packed.insert(key, packed);
        }
    }
}
