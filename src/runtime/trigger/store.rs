//! The file in which `trigger` remembers what it has done and has yet to do.

use std::path::Path;

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension};

use super::notify::Notifier;
use super::scheduler::{Memory, Scheduler};
use crate::formats::codec::json;
use crate::store::FileKind;

const FILE: FileKind = FileKind {
    application_id: *b"rotT",
    migrations: &[
        "
    CREATE TABLE sessions (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
    CREATE TABLE progress (id INTEGER PRIMARY KEY CHECK (id = 1), cursor TEXT, calls TEXT NOT NULL) STRICT;
",
        "CREATE TABLE notifications (route TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT",
    ],
    known_tables: &[],
    refusal: "it isn't a file of `rotwatch trigger`; name another with --db",
};

pub struct Store(Connection);

impl Store {
    /// With no `path`, nothing outlives the process.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let path = path.unwrap_or(Path::new(":memory:"));
        FILE.open_exclusive(path, "stop that one, or give this one its own --name").map(Self)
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

    pub fn restore(&self, notifier: &mut Notifier) -> Result<()> {
        let select = "SELECT record FROM notifications WHERE route = ?";
        if let Some(record) =
            self.0.query_row(select, [notifier.name()], |row| row.get::<_, String>(0)).optional()?
        {
            notifier.queue = json::parse(record.as_bytes())?;
        }
        Ok(())
    }

    /// Does nothing if nothing has changed: reports that are read again then change nothing either.
    pub fn save(
        &mut self,
        scheduler: &mut Scheduler,
        notifiers: &mut [Notifier],
        cursor: Option<&str>,
    ) -> Result<()> {
        if scheduler.changed.is_empty() && !notifiers.iter().any(|notifier| notifier.changed) {
            return Ok(());
        }
        let transaction = self.0.transaction()?;
        for name in std::mem::take(&mut scheduler.changed) {
            match scheduler.memory.sessions.get(&name).map(json::print) {
                Some(record) => transaction.execute("REPLACE INTO sessions VALUES (?, ?)", (name, record))?,
                None => transaction.execute("DELETE FROM sessions WHERE name = ?", [name])?,
            };
        }
        for notifier in notifiers.iter_mut().filter(|notifier| notifier.changed) {
            let row = (notifier.name(), json::print(&notifier.queue));
            transaction.execute("REPLACE INTO notifications VALUES (?, ?)", row)?;
            notifier.changed = false;
        }
        let progress = (cursor, json::print(&scheduler.memory.calls));
        transaction.execute("REPLACE INTO progress VALUES (1, ?, ?)", progress)?;
        Ok(transaction.commit()?)
    }
}
