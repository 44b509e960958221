//! The live sessions. Most of a large fleet is between turns, and is kept packed.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::seen::Pages;
use super::session::Session;
use super::state::SessionKey;
use crate::domain::units::Timestamp;

/// A session is packed once this many others have been stored after it.
pub const QUIET_STORES: usize = 4096;

#[derive(Default)]
pub struct Sessions {
    /// With the number of times that each is in `stored`.
    open: HashMap<SessionKey, (Box<Session>, u16)>,
    packed: HashMap<SessionKey, Packed>,
    /// Oldest first.
    stored: VecDeque<SessionKey>,
}

struct Packed {
    arrived_at: Timestamp,
    bytes: Box<[u8]>,
    /// Kept as they are, so that unpacking takes no longer for a long session.
    pages: Option<Box<Pages>>,
}

impl Sessions {
    pub fn len(&self) -> usize {
        self.open.len() + self.packed.len()
    }

    #[cfg(test)]
    pub fn is_open(&self, key: SessionKey) -> bool {
        self.open.contains_key(&key)
    }

    pub fn get(&mut self, key: SessionKey) -> Option<&mut Session> {
        let (session, _) = match self.open.entry(key) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => {
                let packed = self.packed.remove(&key)?;
                let mut session = Session::unpack(key, &packed.bytes);
                session.reporting.seen.pages = packed.pages;
                place.insert((session.into(), 0))
            }
        };
        Some(session)
    }

    pub fn insert(&mut self, session: Session) -> &mut Session {
        &mut self.open.entry(session.key).insert_entry((session.into(), 0)).into_mut().0
    }

    pub fn remove(&mut self, key: SessionKey) -> Option<Box<Session>> {
        self.get(key)?;
        Some(self.open.remove(&key)?.0)
    }

    pub fn arrived_at(&self, key: SessionKey) -> Option<Timestamp> {
        let open = self.open.get(&key).map(|(session, _)| session.reporting.arrived_at);
        open.or_else(|| Some(self.packed.get(&key)?.arrived_at))
    }

    /// Notes that a session's changes have been taken, and packs the one that has been quiet longest.
    pub fn note_stored(&mut self, key: SessionKey) {
        self.open.entry(key).and_modify(|(_, times)| *times += 1);
        self.stored.push_back(key);
        if self.stored.len() >= QUIET_STORES
            && let Some(oldest) = self.stored.pop_front()
            && let Some((_, times)) = self.open.get_mut(&oldest)
        {
            *times = times.saturating_sub(1);
            if *times == 0 {
                self.pack(oldest);
            }
        }
    }

    /// Packing keeps no note of changes, and unpacking chunks would take longer the more there are.
    /// So a session with either stays open.
    pub fn pack(&mut self, key: SessionKey) {
        let Some((session, _)) = self.open.get_mut(&key) else { return };
        if !session.unstored && session.context.chunks.is_empty() {
            let (arrived_at, pages) = (session.reporting.arrived_at, session.reporting.seen.pages.take());
            self.packed.insert(key, Packed { arrived_at, bytes: session.pack(), pages });
            self.open.remove(&key);
        }
    }
}
