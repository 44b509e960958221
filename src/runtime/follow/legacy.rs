//! The file that the first release of `send --follow` kept for each pair of a path and an address.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::Connection;

use crate::domain::event::Event;
use crate::domain::units::hash;
use crate::formats::{codec, files};
use crate::runtime::sent_log::SentLog;
use crate::store::FileKind;

const FILE: FileKind = FileKind {
    application_id: *b"rotF",
    migrations: &["
        CREATE TABLE taken (key INTEGER PRIMARY KEY) STRICT;
        CREATE TABLE outbox (position INTEGER PRIMARY KEY, event TEXT NOT NULL) STRICT;
    "],
    known_tables: &[],
    refusal: "it isn't a file of `rotwatch send --follow`; move it away",
};

pub struct LegacyFile {
    path: PathBuf,
    connection: Connection,
}

impl LegacyFile {
    pub fn find(root: &Path, address: &str) -> Result<Option<Self>> {
        let name = format!("{:016x}.db", hash(&format!("{address}\n{}", root.display())));
        let path = files::state_folder("follow")?.join(name);
        path.exists().then(|| Self::open(path)).transpose()
    }

    pub(super) fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { connection: FILE.open_exclusive(&path, "stop the earlier release's follower")?, path })
    }

    /// These count as taken, but were never confirmed. Send them before `move_into`.
    pub fn unconfirmed(&self) -> Result<Vec<Event>> {
        let mut select = self.connection.prepare("SELECT event FROM outbox ORDER BY position")?;
        let texts = select.query_map([], |row| row.get::<_, String>(0))?;
        texts.map(|text| Ok(codec::decode_event(text?.as_bytes())?)).collect()
    }

    pub fn move_into(self, log: &SentLog) -> Result<()> {
        let Self { path, connection } = self;
        let keys = connection
            .prepare("SELECT key FROM taken")?
            .query_map([], |row| row.get(0).map(i64::cast_unsigned))?
            .collect::<Result<Vec<_>, _>>()?;
        log.record(keys, &[])?;
        drop(connection);
        Ok(std::fs::remove_file(path)?)
    }
}
