//! Deleting from the standalone daemon's file, so that no trace stays in it.

use anyhow::{Context as _, Result, ensure};

use super::{Found, Table};
use crate::formats::codec::json;
use crate::scoring::engine::StateRecord;
use crate::store::sqlite::{Database, write_state};

impl Found {
    /// The condition for the table's rows, and the value to bind. None if it has no rows about agents.
    pub(super) fn in_sqlite(&self, table: &Table) -> Option<(&'static str, String)> {
        if table.has("session_id") {
            let condition = "(agent_id, session_id) IN (SELECT value ->> 0, value ->> 1 FROM json_each(?))";
            return Some((condition, json::print(&self.sessions)));
        }
        table
            .has("agent_id")
            .then(|| ("agent_id IN (SELECT value FROM json_each(?))", json::print(&self.agents)))
    }
}

impl Database {
    /// Deletes history in the transaction that stores `state`.
    pub fn forget(&mut self, state: &[StateRecord], found: &Found) -> Result<()> {
        self.keep_scratch_pages_in("FILE")?;
        let transaction = self.connection.transaction()?;
        write_state(&transaction, state)?;
        for table in &found.tables {
            let Some((condition, list)) = found.in_sqlite(table) else { continue };
            transaction.execute(&format!("DELETE FROM {} WHERE {condition}", table.name), [list])?;
        }
        Ok(transaction.commit()?)
    }

    /// Writes the file anew and empties its log. `secure_delete` would miss the copies that earlier
    /// updates have left in free space.
    pub fn scrub(&self) -> Result<()> {
        let scrub = || {
            self.keep_scratch_pages_in("FILE")?;
            self.connection.execute_batch("VACUUM")?;
            self.keep_scratch_pages_in("MEMORY")?;
            let is_busy: bool =
                self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
            ensure!(!is_busy, "a long query is still reading it");
            Ok(())
        };
        scrub().context("the rows are deleted, but their bytes may still be in the file; forget them again")
    }
}
