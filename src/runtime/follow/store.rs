//! The file in which `send --follow` remembers what it has taken, and the batch that is under way.

use std::path::Path;

use anyhow::Result;
use rusqlite::Connection;

use crate::domain::event::Event;
use crate::formats::codec::{self, json};
use crate::store::FileKind;

const FILE: FileKind = FileKind {
    application_id: *b"rotF",
    migrations: &["
        CREATE TABLE taken (key INTEGER PRIMARY KEY) STRICT;
        CREATE TABLE outbox (position INTEGER PRIMARY KEY, event TEXT NOT NULL) STRICT;
    "],
    known_tables: &[],
    refusal: "it isn't a file of `rotwatch send`; move it away",
};

pub struct Store(Connection);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        FILE.open_exclusive(path, "it is following the same path to the same place").map(Self)
    }

    /// Until `commit`, a crash undoes whatever is taken.
    pub fn begin(&self) -> Result<()> {
        Ok(self.0.execute_batch("BEGIN")?)
    }

    /// `key` is an event's, or the stamp of a file that has been read to its end.
    pub fn has(&self, key: u64) -> Result<bool> {
        Ok(self.0.prepare_cached("SELECT 1 FROM taken WHERE key = ?")?.exists([key.cast_signed()])?)
    }

    /// Returns whether the key is new.
    pub fn take(&self, key: u64) -> Result<bool> {
        Ok(self.0.prepare_cached("INSERT OR IGNORE INTO taken VALUES (?)")?.execute([key.cast_signed()])? > 0)
    }

    pub fn commit(&self, outbox: &[Event]) -> Result<()> {
        let mut insert = self.0.prepare_cached("INSERT INTO outbox (event) VALUES (?)")?;
        outbox.iter().try_for_each(|event| insert.execute([json::print(event)]).map(drop))?;
        Ok(self.0.execute_batch("COMMIT")?)
    }

    pub fn outbox(&self) -> Result<Vec<Event>> {
        let mut select = self.0.prepare("SELECT event FROM outbox ORDER BY position")?;
        let texts = select.query_map([], |row| row.get::<_, String>(0))?;
        texts.map(|text| Ok(codec::decode_json_event(text?.as_bytes())?)).collect()
    }

    pub fn clear_outbox(&self) -> Result<()> {
        Ok(self.0.execute_batch("DELETE FROM outbox")?)
    }
}
