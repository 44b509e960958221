//! Sessions as key-value records, for the state topic and for SQLite. `docs/storage.md` has the layout.
//!
//! Values are MessagePack arrays, so a struct may gain a last field that has `#[serde(default)]`.
//! Any other change to a stored type needs a new `VERSION` and a reader for the old one.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3Default;

use super::session::{Course, Session};
use crate::advice::Remedy;
use crate::context::{Activity, Chunk, Chunks, Context, Identity, Shelf, Slot, Tracked};
use crate::settings::Scoring;

const VERSION: u8 = 1;

const HEAD: u8 = b'h';
const IDENTITY: u8 = b'i';
const REMEDIES: u8 = b'r';
const CHUNK: u8 = b'c';

/// Stands for the pair (`agent_id`, `session_id`).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey([u8; 16]);

impl SessionKey {
    pub fn of(agent_id: &str, session_id: Option<&str>) -> Self {
        let mut hasher = Xxh3Default::new();
        hasher.update(agent_id.as_bytes());
        // No UTF-8 has this byte, so no two pairs run together.
        hasher.update(&[0xff]);
        hasher.update(session_id.unwrap_or_default().as_bytes());
        Self(hasher.digest128().to_be_bytes())
    }

    pub fn short(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }

    fn record(self, kind: u8, suffix: &[u8], value: Option<Vec<u8>>) -> StateRecord {
        StateRecord { key: [&[kind], &self.0[..], suffix].concat(), value }
    }
}

/// A record with no value deletes its key.
#[derive(Debug, Clone, PartialEq)]
pub struct StateRecord {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("the state has format {0}, but this rotwatch reads only up to {VERSION}: upgrade rotwatch")]
    Newer(u8),
    #[error("a state record is damaged: {0}")]
    Damaged(String),
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    bytes.push(VERSION);
    rmp_serde::encode::write(&mut bytes, value).expect("state types serialize");
    bytes
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StateError> {
    match bytes {
        [VERSION, body @ ..] => {
            rmp_serde::from_slice(body).map_err(|error| StateError::Damaged(error.to_string()))
        }
        [version, ..] if *version > VERSION => Err(StateError::Newer(*version)),
        _ => Err(StateError::Damaged("it has no format version".into())),
    }
}

impl Session {
    /// The head, and whatever else has changed since the last call.
    pub(super) fn store(&mut self, records: &mut Vec<StateRecord>) {
        let (key, context) = (self.key, &mut self.context);
        let head = (&context.activity, &context.chunks.shelf, &self.course);
        records.push(key.record(HEAD, &[], Some(encode(&head))));
        if let Some(identity) = context.identity.take_change() {
            records.push(key.record(IDENTITY, &[], Some(encode(identity))));
        }
        if let Some(remedies) = self.remedies.take_change() {
            records.push(key.record(REMEDIES, &[], (!remedies.is_empty()).then(|| encode(remedies))));
        }
        self.store_chunks(records);
    }

    pub(super) fn erase(mut self, records: &mut Vec<StateRecord>) {
        self.context.chunks.clear();
        self.store_chunks(records);
        records.extend([REMEDIES, IDENTITY, HEAD].map(|kind| self.key.record(kind, &[], None)));
    }

    fn store_chunks(&mut self, records: &mut Vec<StateRecord>) {
        for (slot, chunk) in self.context.chunks.take_changes() {
            records.push(self.key.record(CHUNK, &slot.to_be_bytes(), chunk.map(encode)));
        }
    }
}

/// Gathers records, oldest first. Only the last value of each key is ever decoded.
#[derive(Default)]
pub struct Restore(HashMap<SessionKey, BTreeMap<(u8, Slot), Vec<u8>>>);

impl Restore {
    pub fn take(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), StateError> {
        let parts = key.split_first().and_then(|(kind, rest)| Some((*kind, rest.split_first_chunk()?)));
        let (session, part) = match parts {
            Some((kind @ (HEAD | IDENTITY | REMEDIES), (session, []))) => (session, (kind, 0)),
            Some((CHUNK, (session, &[a, b, c, d]))) => (session, (CHUNK, Slot::from_be_bytes([a, b, c, d]))),
            _ if value.is_none() => return Ok(()),
            _ => {
                let newer = decode::<serde::de::IgnoredAny>(value.unwrap_or_default()).err();
                return Err(newer.unwrap_or(StateError::Damaged("its key isn't one of ours".into())));
            }
        };
        let session = SessionKey(*session);
        let parts = self.0.entry(session).or_default();
        match value {
            Some(value) => parts.insert(part, value.to_vec()),
            None => parts.remove(&part),
        };
        if parts.is_empty() {
            self.0.remove(&session);
        }
        Ok(())
    }

    pub(super) fn sessions(self, scoring: &Scoring) -> impl Iterator<Item = Result<Session, StateError>> {
        self.0.into_iter().map(|(key, parts)| {
            let part = |kind| parts.get(&(kind, 0));
            let needed =
                |kind| part(kind).ok_or_else(|| StateError::Damaged("part of a session is missing".into()));
            let (activity, shelf, course): (Activity, Shelf, Course) = decode(needed(HEAD)?)?;
            let identity: Identity = decode(needed(IDENTITY)?)?;
            let remedies: Vec<Remedy> = part(REMEDIES).map_or(Ok(Vec::new()), |bytes| decode(bytes))?;
            let stored = parts.range((CHUNK, 0)..=(CHUNK, Slot::MAX));
            let chunks = stored.map(|((_, slot), bytes)| Ok((*slot, decode::<Chunk>(bytes)?)));
            let chunks = Chunks::restore(shelf, chunks.collect::<Result<Vec<_>, _>>()?);
            let mut context = Context { identity: Tracked::stored(identity), activity, chunks };
            context.settle(scoring);
            Ok(Session { key, context, course, remedies: Tracked::stored(remedies) })
        })
    }
}
