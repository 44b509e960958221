//! What `send` has given to one destination, with or without `--follow`.
//!
//! A key is recorded only once the destination has confirmed its event, so nothing is lost. What a
//! crash, or a second process, then sends again is at most one batch, whose ids the engine still knows.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use rusqlite::{Connection, Transaction, TransactionBehavior};

use crate::domain::event::{Body, Event, LlmCall};
use crate::domain::labels::FROM_TRANSCRIPT;
use crate::domain::units::hash;
use crate::formats::files;
use crate::formats::reader::Live;
use crate::formats::transcripts::FIXED_TIME;
use crate::store::FileKind;

/// No more than a receipt lists rejections, and well inside the ids that the engine remembers of a session.
pub const BATCH_EVENTS: usize = 1000;
/// A call's id of this length is a provider's or a UUID, and no counter that other sessions also use.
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

/// For an event that has its id. Keys are stored, so the way to them must not change.
pub fn key(event: &Event) -> u64 {
    // A session that is forked or resumed may copy the calls of another, which were paid for only once.
    if let (Body::LlmCall(LlmCall { call_id: Some(id), usage, .. }), Some(at)) =
        (&event.body, event.timestamp)
        && id.len() >= UNIQUE_ID_BYTES
        && at != FIXED_TIME
        && event.labels.iter().any(|label| label == FROM_TRANSCRIPT)
    {
        return hash(&format!("{id} {} {} {}", at.0, usage.input_tokens.0, usage.output_tokens.0));
    }
    // People's own ids may start again with each run, so the id alone won't do.
    hash(&format!("{:x} {}", Live::likeness(event), event.event_id.as_deref().unwrap_or_default()))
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
