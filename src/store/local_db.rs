//! A SQLite file in which one process of one command remembers its work.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rusqlite::{Connection, ErrorCode};

use crate::store::FileKind;

pub struct Layout {
    pub command: &'static str,
    /// Goes in the file's header.
    pub application_id: i32,
    /// Append only: one that has been released never changes.
    pub migrations: &'static [&'static str],
    /// What to tell the user if the file is something else's, or is open in another process.
    pub if_foreign: &'static str,
    pub if_busy: &'static str,
}

impl Layout {
    pub fn open(&self, path: &Path) -> Result<Connection> {
        let opened = self.lock_and_migrate(path).or_else(|error| {
            match error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
                Some(ErrorCode::DatabaseBusy) => bail!("another rotwatch has it open; {}", self.if_busy),
                _ => Err(error),
            }
        });
        opened.with_context(|| format!("can't use {}", path.display()))
    }

    fn lock_and_migrate(&self, path: &Path) -> Result<Connection> {
        let mut connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(1))?;
        let refusal = &format!("it isn't a file of `{}`; {}", self.command, self.if_foreign);
        let Self { application_id, migrations, .. } = *self;
        FileKind { application_id, migrations, refusal }.prepare(&mut connection)?;
        // The lock that a write now takes is kept, since two processes would each do all the work.
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        connection.pragma_update(None, "application_id", application_id)?;
        Ok(connection)
    }
}
