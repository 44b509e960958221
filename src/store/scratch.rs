//! A history that lasts for one command, so that files are summed up by the queries that a daemon runs.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::Result;

use super::sqlite::Database;
use super::{SqliteReader, Store};
use crate::config;
use crate::domain::report::Report;
use crate::domain::units::Timestamp;

const BATCH: usize = 1000;

pub struct Scratch {
    database: Database,
    store: Store,
    waiting: Vec<Report>,
}

impl Scratch {
    pub fn create(path: &Path) -> Result<Self> {
        let database = Database::open(path)?;
        Ok(Self { database, store: Store::Sqlite(SqliteReader::beside_daemon(path)?), waiting: Vec::new() })
    }

    pub fn add(&mut self, report: Report) -> Result<()> {
        self.waiting.push(report);
        if self.waiting.len() == BATCH { self.write() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Store> {
        self.write()?;
        Ok(self.store)
    }

    /// Stores the batch as if it were two days old, so that only its summaries outlast the pruning.
    fn write(&mut self) -> Result<()> {
        let (arrival, day) = (Timestamp(0), NonZeroU32::MIN);
        let retention =
            config::History { retention_days: day, summary_retention_days: day.saturating_add(2) };
        self.database.commit(&[], &std::mem::take(&mut self.waiting), arrival)?;
        self.database.prune(arrival.plus_seconds(2 * 86_400), retention)
    }
}
