//! What `send` has given to one destination, with or without `--follow`.
//!
//! A key is recorded only once the destination has confirmed its event, so nothing is lost. What a
//! crash, or a second process, then sends again is at most one batch, whose ids the engine still knows.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use rusqlite::{Connection, Transaction, TransactionBehavior};

use crate::domain::event::{Body, Event};
use crate::domain::labels::FROM_TRANSCRIPT;
use crate::domain::units::hash;
use crate::formats::files;
use crate::formats::reader::Live;
use crate::formats::transcripts::FIXED_TIME;
use crate::store::FileKind;

/// No more than a receipt lists rejections, and well inside the ids that the engine remembers of a session.
pub const BATCH_EVENTS: usize = 1000;
/// An id of this length is a provider's or a UUID, and no counter that other sessions also use.
const UNIQUE_ID_BYTES: usize = 20;
/// How long another `send` may hold the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

const FILE: FileKind = FileKind {
    application_id: *b"rotS",
    migrations: &["
        CREATE TABLE sent (key INTEGER PRIMARY KEY) STRICT;
        CREATE TABLE positions (path TEXT PRIMARY KEY, offset INTEGER NOT NULL, hash INTEGER NOT NULL) STRICT;
    "],
    known_tables: &[],
    refusal: "it isn't a file of `rotwatch send`; move it away",
};

pub struct SentLog {
    pub path: PathBuf,
    connection: Connection,
}

/// How far a followed log has been sent, and a hash of the bytes just before that.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Position {
    pub offset: u64,
    pub hash: u64,
}

/// What an event that has its id is known by in its session. Keys are stored, so the way to them must not change.
fn key(event: &Event) -> u64 {
    // People's own ids may start again with each run, so the id alone won't do.
    hash(&format!("{:x} {}", Live::likeness(event), event.event_id.as_deref().unwrap_or_default()))
}

/// What a transcript's event is known by in any session. One that is forked or resumed may copy another's history.
/// None for an event that is already marked as a copy, since that key is the original's.
fn shared_key(event: &Event) -> Option<u64> {
    let has_one = !event.copied && event.labels.iter().any(|label| label == FROM_TRANSCRIPT);
    let at = event.timestamp.filter(|at| has_one && *at != FIXED_TIME)?;
    let key = |id: &str, size: u64, output: u64| hash(&format!("{id} {} {size} {output}", at.0));
    let (id, size, output) = match &event.body {
        Body::Compacted(compacted) => {
            return Some(key("compacted", compacted.tokens_after.unwrap_or_default().0, 0));
        }
        Body::ChunksRemoved { chunk_ids, .. } => {
            (chunk_ids.first().map(String::as_str), 0, chunk_ids.len() as u64)
        }
        other => Live::id_and_sizes(other),
    };
    id.filter(|id| id.len() >= UNIQUE_ID_BYTES).map(|id| key(id, size, output))
}

/// The keys of a batch that its destination has yet to confirm.
#[derive(Default)]
pub struct Unconfirmed(pub HashSet<u64>);

impl Unconfirmed {
    /// Takes `event` into the batch, unless it has been sent. Another session's event is marked as a copy, since
    /// it is in this context too. A copied model call adds nothing, and is left out.
    pub fn take(&mut self, event: &mut Event, sent: &SentLog) -> Result<bool> {
        let mut is_new = |key| anyhow::Ok(!sent.has(key)? && self.0.insert(key));
        if !is_new(key(event))? {
            return Ok(false);
        }
        if let Some(shared) = shared_key(event)
            && !is_new(shared)?
        {
            event.copied = true;
            return Ok(!matches!(event.body, Body::LlmCall(_)));
        }
        Ok(true)
    }

    /// Has a refused event tried again.
    pub fn leave_out(&mut self, event: &Event) {
        for key in shared_key(event).into_iter().chain([key(event)]) {
            self.0.remove(&key);
        }
    }
}

impl SentLog {
    pub fn of(destination_id: &str) -> Result<Self> {
        let folder = files::state_folder("sent")?;
        fs::create_dir_all(&folder)
            .with_context(|| format!("can't write to {}; set XDG_STATE_HOME", folder.display()))?;
        Self::open(&folder.join(format!("{:016x}.db", hash(destination_id))))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            connection.busy_timeout(BUSY_TIMEOUT)?;
            FILE.migrate(&mut connection, |_| Ok(()))?;
            anyhow::Ok(Self { path: path.to_owned(), connection })
        };
        open().with_context(|| format!("can't use {}", path.display()))
    }

    /// `key` is an event's, or stands for a whole file.
    pub fn has(&self, key: u64) -> Result<bool> {
        Ok(self.connection.prepare_cached("SELECT 1 FROM sent WHERE key = ?")?.exists([key.cast_signed()])?)
    }

    pub fn positions(&self) -> Result<Vec<(PathBuf, Position)>> {
        let mut select = self.connection.prepare("SELECT path, offset, hash FROM positions")?;
        let rows = select.query_map([], |row| {
            let (path, offset, hash): (String, i64, i64) = row.try_into()?;
            Ok((path.into(), Position { offset: offset.cast_unsigned(), hash: hash.cast_unsigned() }))
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    pub fn record(
        &self,
        keys: impl IntoIterator<Item = u64>,
        positions: &[(PathBuf, Position)],
    ) -> Result<()> {
        let write = || {
            let transaction = Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?;
            for key in keys {
                transaction
                    .prepare_cached("INSERT OR IGNORE INTO sent VALUES (?)")?
                    .execute([key.cast_signed()])?;
            }
            for (path, Position { offset, hash }) in positions {
                let row = (path.to_string_lossy(), offset.cast_signed(), hash.cast_signed());
                transaction.prepare_cached("REPLACE INTO positions VALUES (?, ?, ?)")?.execute(row)?;
            }
            transaction.commit()
        };
        write().with_context(|| format!("can't record what has been sent in {}", self.path.display()))
    }
}
