//! The file in which `trigger` remembers what it has done and has yet to do.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use rusqlite::{Connection, ErrorCode, OptionalExtension};

use super::desk::{Desk, Memory};
use crate::codec::json;

/// Append only: one that has been released never changes.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE sessions (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE progress (id INTEGER PRIMARY KEY CHECK (id = 1), cursor TEXT, calls TEXT NOT NULL) STRICT;
"];
/// "rotT", in the file's header.
const APPLICATION_ID: i32 = 0x726f_7454;

pub struct Store(Connection);

impl Store {
    /// With no `path`, nothing outlives the process.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let path = path.unwrap_or(Path::new(":memory:"));
        let opened = Self::lock_and_migrate(path).or_else(|error| {
            match error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
                Some(ErrorCode::DatabaseBusy) => {
                    bail!("another rotwatch has it open; stop that one, or give this one its own --name")
                }
                _ => Err(error),
            }
        });
        opened.with_context(|| format!("can't use {}", path.display()))
    }

    fn lock_and_migrate(path: &Path) -> Result<Self> {
        let mut connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(1))?;
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        let ours = pragma("application_id")? == APPLICATION_ID || pragma("schema_version")? == 0;
        ensure!(ours, "it isn't a file of `rotwatch trigger`; name another with --db");
        let (found, known) = (pragma("user_version")? as usize, MIGRATIONS.len());
        ensure!(
            found <= known,
            "it has schema version {found}, but this rotwatch knows only up to {known}: upgrade rotwatch"
        );
        // The lock that the first write takes is kept, since two processes would each make every call.
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
        connection.pragma_update(None, "synchronous", "FULL")?;
        let transaction = connection.transaction()?;
        MIGRATIONS[found..].iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", known as i32)?;
        transaction.commit()?;
        Ok(Self(connection))
    }

    /// Also gives the place reached in a standalone daemon's reports.
    pub fn load(&self) -> Result<(Memory, Option<String>)> {
        let mut memory = Memory::default();
        let mut select = self.0.prepare("SELECT name, record FROM sessions")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            memory.sessions.insert(row.get(0)?, json::parse(row.get_ref(1)?.as_bytes()?)?);
        }
        let progress = self.0.query_row("SELECT cursor, calls FROM progress", [], |row| row.try_into());
        let (cursor, calls): (Option<String>, String) = progress.optional()?.unwrap_or((None, "[]".into()));
        memory.calls = json::parse(calls.as_bytes())?;
        Ok((memory, cursor))
    }

    /// Does nothing if no session has changed: reports that are read again then change none either.
    pub fn save(&mut self, desk: &mut Desk, cursor: Option<&str>) -> Result<()> {
        if desk.changed.is_empty() {
            return Ok(());
        }
        let transaction = self.0.transaction()?;
        for name in std::mem::take(&mut desk.changed) {
            match desk.memory.sessions.get(&name).map(json::print) {
                Some(record) => transaction.execute("REPLACE INTO sessions VALUES (?, ?)", (name, record))?,
                None => transaction.execute("DELETE FROM sessions WHERE name = ?", [name])?,
            };
        }
        let progress = (cursor, json::print(&desk.memory.calls));
        transaction.execute("REPLACE INTO progress VALUES (1, ?, ?)", progress)?;
        Ok(transaction.commit()?)
    }
}
