//! Telling our SQLite files from others, and bringing them up to date.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior};

use super::NewerSchema;

pub struct FileKind {
    /// In the file's header.
    pub application_id: [u8; 4],
    /// Append only: one that has been released never changes.
    pub migrations: &'static [&'static str],
    /// A file with no id in its header is of this kind, at the given version, if it has such a table.
    pub known_tables: &'static [(&'static str, usize)],
    /// What to say of any other file.
    pub refusal: &'static str,
}

impl FileKind {
    /// Fails for a file that isn't ours, or is a later release's.
    pub fn version(&self, connection: &Connection) -> Result<usize> {
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        let id = pragma("application_id")?;
        for (table, version) in self.known_tables {
            if id == 0 && connection.table_exists(None, *table)? {
                return Ok(*version);
            }
        }
        let is_empty = pragma("schema_version")? == 0;
        ensure!(id.to_be_bytes() == self.application_id || is_empty, self.refusal);
        let (found, known) = (pragma("user_version")? as usize, self.migrations.len());
        ensure!(found <= known, NewerSchema { store: "the file".into(), found, known });
        Ok(found)
    }

    /// Migrates a file that any number of processes may open at once.
    /// `fill` is called in the same transaction if our tables are new.
    pub fn migrate(
        &self,
        connection: &mut Connection,
        fill: impl FnOnce(&Transaction) -> Result<()>,
    ) -> Result<()> {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let found = self.version(&transaction)?;
        self.migrations[found..].iter().try_for_each(|migration| transaction.execute_batch(migration))?;
        if found == 0 {
            fill(&transaction)?;
        }
        transaction.pragma_update(None, "application_id", i32::from_be_bytes(self.application_id))?;
        transaction.pragma_update(None, "user_version", self.migrations.len() as i32)?;
        Ok(transaction.commit()?)
    }

    /// Opens and migrates a file that one process writes to often.
    pub fn open(&self, path: &Path) -> Result<Connection> {
        let mut connection = Connection::open(path)?;
        // Another program's file must be refused before its journal mode is changed.
        self.version(&connection)?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
        // What was acknowledged must survive a power cut.
        connection.pragma_update(None, "synchronous", "FULL")?;
        self.migrate(&mut connection, |_| Ok(()))?;
        Ok(connection)
    }

    /// As `open`, and keeps every other process out. `if_busy` says what to do if one has the file.
    pub fn open_exclusive(&self, path: &Path, if_busy: &str) -> Result<Connection> {
        let locked = self.open(path).and_then(|connection| {
            // In this mode, the lock that a write takes is kept.
            connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")?;
            Ok(connection)
        });
        let locked =
            locked.or_else(|error| match error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
                Some(ErrorCode::DatabaseBusy) => bail!("another rotwatch has it open; {if_busy}"),
                _ => Err(error),
            });
        locked.with_context(|| format!("can't use {}", path.display()))
    }
}
