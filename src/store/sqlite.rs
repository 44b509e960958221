//! The standalone daemon's file: state and history, written in one transaction.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use rusqlite::{Connection, OpenFlags, params};

use super::FileKind;
use crate::config;
use crate::domain::report::Report;
use crate::domain::units::Timestamp;
use crate::formats::codec::json;
use crate::observe::Snapshot;
use crate::scoring::engine::{Restore, StateRecord};

const FILE: FileKind = FileKind {
    application_id: *b"rotw",
    migrations: &[
        concat!(
            include_str!("../../schemas/sqlite/0001_history.sql"),
            include_str!("../../schemas/sqlite/0001_mcp.sql")
        ),
        concat!(
            include_str!("../../schemas/sqlite/0002_upgrade.sql"),
            include_str!("../../schemas/sqlite/0002_usage.sql")
        ),
    ],
    known_tables: &[],
    refusal: "it is another program's database; set standalone.path",
};
/// Rows pruned at a time, so that events never wait long.
const PRUNED_AT_ONCE: i64 = 20_000;

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub struct Database {
    pub(super) connection: Connection,
    /// Two daemons would each score from their own memory, and overwrite each other's state.
    _lock: File,
}

impl Database {
    pub fn open(path: &Path) -> Result<Self> {
        Self::lock_and_migrate(path).with_context(|| format!("can't use {}", path.display()))
    }

    fn lock_and_migrate(path: &Path) -> Result<Self> {
        let lock = File::create(beside(path, "-lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another rotwatch has it open; stop that one, or set standalone.path")
            }
            other => other?,
        }
        let database = Self { connection: FILE.open(path)?, _lock: lock };
        database.keep_scratch_pages_in("MEMORY").map(|()| database)
    }

    /// Each report's insert copies the pages that it changes, which in a file takes a third of its time.
    /// Only a statement that may copy the whole database needs a file.
    pub(super) fn keep_scratch_pages_in(&self, place: &str) -> Result<()> {
        Ok(self.connection.pragma_update(None, "temp_store", place)?)
    }

    /// The schema version of a file that `open` would take, or None if it would make one. Changes nothing.
    pub fn examine(path: &Path) -> Result<Option<usize>> {
        // SQLite makes files beside its own.
        let folder = std::path::absolute(path)?.parent().context("it isn't a file")?.to_owned();
        rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK)?;
        if !path.try_exists()? {
            return Ok(None);
        }
        File::options().write(true).open(path)?;
        // On closing, a writer would fold a log into the file, and a reader would leave a new one behind.
        let has_log = beside(path, "-wal").exists();
        let flags =
            if has_log { OpenFlags::SQLITE_OPEN_READ_ONLY } else { OpenFlags::SQLITE_OPEN_READ_WRITE };
        FILE.version(&Connection::open_with_flags(path, flags)?).map(Some)
    }

    /// The bytes that the file can grow by.
    pub fn free_space(path: &Path) -> Result<u64> {
        let folder = std::path::absolute(path)?.with_file_name("");
        let disk = rustix::fs::statvfs(if path.exists() { path } else { &folder })?;
        Ok(disk.f_bavail * disk.f_frsize)
    }

    /// Whether a daemon has the file.
    pub fn is_open(path: &Path) -> bool {
        File::open(beside(path, "-lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    pub fn state(&self) -> Result<Restore> {
        let mut restore = Restore::default();
        let mut select = self.connection.prepare("SELECT key, value FROM state")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            restore.take(row.get_ref(0)?.as_blob()?, Some(row.get_ref(1)?.as_blob()?))?;
        }
        Ok(restore)
    }

    pub fn commit(&mut self, state: &[StateRecord], reports: &[Report], arrival: Timestamp) -> Result<()> {
        let transaction = self.connection.transaction()?;
        write_state(&transaction, state)?;
        for report in reports {
            transaction
                .prepare_cached("INSERT INTO report_log VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(params![
                    arrival.0,
                    report.timestamp.0,
                    report.report_id,
                    report.agent_id,
                    report.session_id.as_deref().unwrap_or_default(),
                    report.triggers().count() as i64,
                    report.compaction.is_some(),
                    report.session.is_some(),
                    json::print(report),
                ])?;
        }
        Ok(transaction.commit()?)
    }

    pub fn store_stats(&self, instance: &str, stats: Snapshot) -> Result<()> {
        let counters = json::print(&BTreeMap::from_iter(stats.counters));
        let row = params![
            stats.timestamp.0,
            instance,
            stats.started_at.0,
            stats.sessions as i64,
            stats.lag as i64,
            counters
        ];
        Ok(self.connection.execute("INSERT INTO stats_log VALUES (?, ?, ?, ?, ?, ?)", row).map(drop)?)
    }

    pub fn prune(&self, now: Timestamp, retention: config::History) -> Result<()> {
        let before = |days: std::num::NonZeroU32| now.minus_seconds(days.get() * 86_400).0;
        let (reports, summaries) =
            (before(retention.retention_days), before(retention.summary_retention_days));
        for (cutoff, which) in
            [(reports, "AND NOT (triggers OR compacted OR closed)"), (reports.min(summaries), "")]
        {
            let old = format!(
                "SELECT position FROM report_log WHERE recorded_at < ? {which} LIMIT {PRUNED_AT_ONCE}"
            );
            self.connection
                .execute(&format!("DELETE FROM report_log WHERE position IN ({old})"), [cutoff])?;
        }
        for (rows, cutoff) in [
            ("agent_log WHERE", reports),
            ("status_log WHERE seconds = 60 AND", reports),
            ("status_log WHERE seconds = 3600 AND", summaries),
            ("usage_log WHERE", summaries),
            ("result_log WHERE", summaries),
            ("mcp_log WHERE", reports),
            ("stats_log WHERE", summaries),
        ] {
            self.connection.execute(&format!("DELETE FROM {rows} recorded_at < ?"), [cutoff])?;
        }
        Ok(())
    }
}

pub(super) fn write_state(transaction: &Connection, state: &[StateRecord]) -> Result<()> {
    for StateRecord { key, value } in state {
        match value {
            Some(value) => {
                transaction.prepare_cached("REPLACE INTO state VALUES (?, ?)")?.execute((key, value))?
            }
            None => transaction.prepare_cached("DELETE FROM state WHERE key = ?")?.execute([key])?,
        };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::formats::codec::decode_event;
    use crate::scoring::engine::{Applied, Engine};

    #[test]
    fn summaries_outlive_reports_and_then_go_too() {
        let (home, config) = (tempfile::tempdir().unwrap(), Config::with("").unwrap());
        let (mut engine, arrival) =
            (Engine::new(config.rules().unwrap().into()), Timestamp(1_772_357_400_000));
        let reports = [1000, 127_000].map(|tokens| {
            let event = format!(r#"{{"type": "llm_call", "agent_id": "a", "input_tokens": {tokens}}}"#);
            match engine.apply(&decode_event(event.as_bytes()).unwrap(), arrival, true).unwrap() {
                Applied::Reported(report) => *report,
                _ => panic!("a call gets a report"),
            }
        });
        let mut database = Database::open(&home.path().join("a.db")).unwrap();
        database.commit(&[], &reports, arrival).unwrap();
        for (days, left) in [(29, [2, 1, 2, 1]), (31, [1, 0, 1, 1]), (366, [0, 0, 0, 0])] {
            database.prune(arrival.plus_seconds(days * 86_400), config.history).unwrap();
            let count = |view| {
                let query = format!("SELECT count(*) FROM {view}");
                database.connection.query_row(&query, [], |row| row.get::<_, i64>(0)).unwrap()
            };
            assert_eq!(["reports", "agents", "statuses", "sessions"].map(count), left, "after {days} days");
        }
    }
}
