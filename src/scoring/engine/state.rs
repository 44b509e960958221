//! Sessions as key-value records, for the state topic and for SQLite. `docs/storage.md` has the layout.
//!
//! Values are MessagePack arrays, so a struct may gain a last field that has `#[serde(default)]`.
//! Any other change to a stored type, or any to the items of a `Recent` list, needs a new `VERSION`
//! and a reader for the old one.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::{ByteBuf, Bytes};

use super::key::SessionKey;
use super::seen::Pages;
use super::session::{ReportingState, Session};
use crate::scoring::advice::Remedy;
use crate::scoring::context::{Activity, Chunk, ChunkListMeta, Chunks, Context, Identity, Slot, Tracked};
use crate::scoring::fleet_metrics::MetricSlot;
use crate::scoring::settings::Scoring;

const VERSION: u8 = 3;
/// The first that was released. It kept the older event ids at the start of the archive, and had no pages.
const OLDEST_VERSION: u8 = 2;
/// The archive is written again when the head's lists have more items than this.
const HEAD_ITEMS: usize = 12;

const HEAD: u8 = b'h';
const ARCHIVE: u8 = b'a';
const IDENTITY: u8 = b'i';
const REMEDIES: u8 = b'r';
const CHUNK: u8 = b'c';
const SEEN: u8 = b's';
const OTLP: u8 = b'o';

/// A record with no value deletes its key.
#[derive(Debug, Clone, PartialEq)]
pub struct StateRecord {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

impl StateRecord {
    pub fn new(key: &[u8], value: Option<&[u8]>) -> Self {
        Self { key: key.into(), value: value.map(Vec::from) }
    }
}

/// Hands each record's key and value to `sink`, from one buffer.
pub(super) struct Writer<F> {
    buffer: Vec<u8>,
    sink: F,
}

impl<F: FnMut(&[u8], Option<&[u8]>)> Writer<F> {
    pub fn new(sink: F) -> Self {
        Self { buffer: Vec::new(), sink }
    }

    fn put(&mut self, kind: u8, session: SessionKey, suffix: &[u8], value: Option<&impl Serialize>) {
        self.buffer.clear();
        self.buffer.push(kind);
        self.buffer.extend_from_slice(&session.0);
        self.buffer.extend_from_slice(suffix);
        let key_bytes = self.buffer.len();
        value.inspect(|value| append(value, &mut self.buffer));
        let (key, bytes) = self.buffer.split_at(key_bytes);
        (self.sink)(key, value.map(|_| bytes));
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("the state has format {0}, but this rotwatch reads only up to {VERSION}: upgrade rotwatch")]
    Newer(u8),
    #[error("a state record is damaged: {0}")]
    Damaged(String),
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(value, &mut bytes);
    bytes
}

fn append(value: &impl Serialize, bytes: &mut Vec<u8>) {
    bytes.push(VERSION);
    rmp_serde::encode::write(bytes, value).expect("state types serialize");
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StateError> {
    match bytes {
        [OLDEST_VERSION..=VERSION, body @ ..] => rmp_serde::from_slice(body).map_err(damaged),
        [version, ..] if *version > VERSION => Err(StateError::Newer(*version)),
        _ => Err(damaged("it has no known format version")),
    }
}

fn damaged(cause: impl ToString) -> StateError {
    StateError::Damaged(cause.to_string())
}

type Head = (Activity, ChunkListMeta, ReportingState);
/// Two empty lists.
const NO_ARCHIVE: &[u8] = &[0; 2];

impl Session {
    fn head(&self) -> impl Serialize {
        (&self.context.activity, &self.context.chunks.meta, &self.reporting)
    }

    /// The older items of the head's calls and window buckets.
    fn archive(&self) -> ByteBuf {
        let (Activity { ledger, window, .. }, mut archive) =
            (&self.context.activity, Vec::with_capacity(2048));
        ledger.recent.write_archive(&mut archive);
        window.buckets.write_archive(&mut archive);
        archive.into()
    }

    fn from_parts(
        key: SessionKey,
        (mut activity, meta, reporting): Head,
        mut archive: &[u8],
        identity: Identity,
        remedies: Vec<Remedy>,
        chunks: Vec<(Slot, Chunk)>,
    ) -> Option<Self> {
        activity.ledger.recent.rejoin(&mut archive)?;
        activity.window.buckets.rejoin(&mut archive)?;
        activity.window.settle();
        let chunks = Chunks::restore(meta, chunks);
        let context = Context { identity: Tracked::stored(identity), activity, chunks };
        let remedies = Tracked::stored(remedies);
        Some(Self { key, context, reporting, remedies, unstored: false, slot: MetricSlot::default() })
    }

    /// All but the chunks and the pages of ids, in the fewest bytes. These are never stored, so they have no version.
    pub(super) fn pack(&self) -> Box<[u8]> {
        let parts = (self.head(), self.archive(), &*self.context.identity, &*self.remedies, self.slot);
        postcard::to_extend(&parts, Vec::with_capacity(2048)).expect("state types serialize")[..].into()
    }

    pub(super) fn unpack(key: SessionKey, bytes: &[u8]) -> Self {
        let parts = postcard::from_bytes::<(_, &Bytes, _, _, _)>(bytes).ok();
        let session = parts.and_then(|(head, archive, identity, remedies, slot)| {
            Some(Self { slot, ..Self::from_parts(key, head, archive, identity, remedies, Vec::new())? })
        });
        session.expect("what was packed unpacks")
    }

    /// The head, and whatever else has changed since the last call.
    pub(super) fn store(&mut self, records: &mut Writer<impl FnMut(&[u8], Option<&[u8]>)>) {
        let key = self.key;
        let Activity { ledger, window, .. } = &mut self.context.activity;
        if ledger.recent.unarchived() + window.buckets.unarchived() > HEAD_ITEMS {
            ledger.recent.archive();
            window.buckets.archive();
            records.put(ARCHIVE, key, &[], Some(&self.archive()));
        }
        self.unstored = false;
        records.put(HEAD, key, &[], Some(&self.head()));
        if let Some(identity) = self.context.identity.take_change() {
            records.put(IDENTITY, key, &[], Some(identity));
        }
        if let Some(remedies) = self.remedies.take_change() {
            records.put(REMEDIES, key, &[], (!remedies.is_empty()).then_some(remedies));
        }
        if let Some(pages) = &mut self.reporting.seen.pages {
            pages.store(|number, ids| records.put(SEEN, key, &number.to_be_bytes(), ids.as_ref()));
        }
        self.store_chunks(records);
    }

    pub(super) fn erase(mut self, records: &mut Writer<impl FnMut(&[u8], Option<&[u8]>)>) {
        self.context.chunks.clear();
        self.store_chunks(records);
        for number in self.reporting.seen.pages.iter().flat_map(|pages| pages.stored()) {
            records.put(SEEN, self.key, &number.to_be_bytes(), None::<&()>);
        }
        for kind in [REMEDIES, IDENTITY, ARCHIVE, HEAD] {
            records.put(kind, self.key, &[], None::<&()>);
        }
    }

    fn store_chunks(&mut self, records: &mut Writer<impl FnMut(&[u8], Option<&[u8]>)>) {
        for (slot, chunk) in self.context.chunks.take_changes() {
            records.put(CHUNK, self.key, &slot.to_be_bytes(), chunk);
        }
    }
}

/// One session's values, by their kind and number.
type Parts = BTreeMap<(u8, u32), Vec<u8>>;

/// Whose the records of some state are, so that it can be divided in another way.
pub struct Owners<'a> {
    /// Each session's `agent_id`, and the keys of its records.
    pub sessions: Vec<(String, Vec<Vec<u8>>)>,
    pub otlp: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Owners<'a> {
    /// From the latest value of each key.
    pub fn of(records: Vec<(&'a [u8], &'a [u8])>) -> Result<Self, StateError> {
        let (otlp, others): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|(key, _)| key.first() == Some(&OTLP));
        let mut sessions = BTreeMap::<&[u8], (Option<String>, Vec<Vec<u8>>)>::new();
        for (key, value) in others {
            let session =
                key.get(1..=size_of::<SessionKey>()).ok_or_else(|| damaged("its key isn't one of ours"))?;
            let (agent_id, keys) = sessions.entry(session).or_default();
            if key[0] == IDENTITY {
                *agent_id = Some(decode::<Identity>(value)?.agent_id);
            }
            keys.push(key.to_vec());
        }
        let sessions = sessions.into_values().map(|(agent_id, keys)| Some((agent_id?, keys)));
        Ok(Self {
            sessions: sessions
                .collect::<Option<_>>()
                .ok_or_else(|| damaged("part of a session is missing"))?,
            otlp,
        })
    }
}

/// Gathers records, oldest first. Only the last value of each key is ever decoded.
#[derive(Default)]
pub struct Restore {
    sessions: HashMap<SessionKey, Parts>,
    /// The records of the OTLP linker, which are no session's.
    pub otlp: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Restore {
    pub fn take(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), StateError> {
        if key.first() == Some(&OTLP) {
            match value {
                Some(value) => self.otlp.insert(key.to_vec(), value.to_vec()),
                None => self.otlp.remove(key),
            };
            return Ok(());
        }
        let parts = key.split_first().and_then(|(kind, rest)| Some((*kind, rest.split_first_chunk()?)));
        let (session, part) = match parts {
            Some((kind @ (HEAD | ARCHIVE | IDENTITY | REMEDIES), (session, []))) => (session, (kind, 0)),
            Some((kind @ (CHUNK | SEEN), (session, &[a, b, c, d]))) => {
                (session, (kind, u32::from_be_bytes([a, b, c, d])))
            }
            _ if value.is_none() => return Ok(()),
            _ => {
                let newer = decode::<serde::de::IgnoredAny>(value.unwrap_or_default()).err();
                return Err(newer.unwrap_or(damaged("its key isn't one of ours")));
            }
        };
        let session = SessionKey(*session);
        let parts = self.sessions.entry(session).or_default();
        match value {
            Some(value) => parts.insert(part, value.to_vec()),
            None => parts.remove(&part),
        };
        if parts.is_empty() {
            self.sessions.remove(&session);
        }
        Ok(())
    }

    pub(super) fn sessions(self, scoring: &Scoring) -> impl Iterator<Item = Result<Session, StateError>> {
        self.sessions.into_iter().map(|(key, parts)| {
            let part = |kind| parts.get(&(kind, 0));
            let missing = || damaged("part of a session is missing");
            let mut head: Head = decode(part(HEAD).ok_or_else(missing)?)?;
            let stored_archive =
                part(ARCHIVE).map_or(Ok(ByteBuf::from(NO_ARCHIVE)), |bytes| decode(bytes))?;
            let (seen, mut archive) = (&mut head.2.seen, &stored_archive[..]);
            if part(ARCHIVE).is_some_and(|bytes| bytes[0] == OLDEST_VERSION) {
                seen.newest.rejoin(&mut archive).ok_or_else(missing)?;
                // Collected anew, so that the next head holds them all and needs no archive.
                seen.newest = seen.newest.iter().collect();
            }
            let pages = numbered(&parts, SEEN)?;
            if !pages.is_empty() {
                seen.pages = Some(Pages::restore(pages).ok_or_else(missing)?.into());
            }
            let identity = decode(part(IDENTITY).ok_or_else(missing)?)?;
            let remedies = part(REMEDIES).map_or(Ok(Vec::new()), |bytes| decode(bytes))?;
            let chunks = numbered(&parts, CHUNK)?;
            let mut session =
                Session::from_parts(key, head, archive, identity, remedies, chunks).ok_or_else(missing)?;
            session.context.settle(scoring);
            Ok(session)
        })
    }
}

fn numbered<T: DeserializeOwned>(parts: &Parts, kind: u8) -> Result<Vec<(u32, T)>, StateError> {
    let stored = parts.range((kind, 0)..=(kind, u32::MAX));
    stored.map(|((_, number), bytes)| Ok((*number, decode(bytes)?))).collect()
}
