//! Telling our SQLite files from others, and bringing them up to date.

use anyhow::{Result, ensure};
use rusqlite::Connection;

use super::NewerSchema;

pub struct FileKind<'a> {
    /// In the file's header.
    pub application_id: i32,
    /// Append only: one that has been released never changes.
    pub migrations: &'static [&'static str],
    /// What to say of any other file.
    pub refusal: &'a str,
}

impl FileKind<'_> {
    /// Fails for a file that isn't ours, or is a later release's.
    pub fn version(&self, connection: &Connection) -> Result<usize> {
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        ensure!(
            pragma("application_id")? == self.application_id || pragma("schema_version")? == 0,
            self.refusal.to_owned()
        );
        let (found, known) = (pragma("user_version")? as usize, self.migrations.len());
        ensure!(found <= known, NewerSchema { store: "the file".into(), found, known });
        Ok(found)
    }

    pub fn prepare(&self, connection: &mut Connection) -> Result<()> {
        let found = self.version(connection)?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
        // What was acknowledged must survive a power cut.
        connection.pragma_update(None, "synchronous", "FULL")?;
        for (version, migration) in (1..).zip(self.migrations).skip(found) {
            let transaction = connection.transaction()?;
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "application_id", self.application_id)?;
            transaction.pragma_update(None, "user_version", version)?;
            transaction.commit()?;
        }
        Ok(())
    }
}
