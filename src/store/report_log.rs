//! A standalone daemon's committed reports, in order, as the reports topic has them on Kafka.

use std::path::Path;

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::SqliteReader;
use crate::domain::units::Timestamp;

const PAGE_REPORTS: usize = 1000;
const PAGE_BYTES: usize = 8 << 20;

/// It has a connection of its own, so that triggers never wait behind a slow query.
#[derive(Clone)]
pub struct ReportLog(SqliteReader);

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReportFeedPage")]
pub struct ReportPage<R> {
    pub reports: Vec<R>,
    /// When each report's event arrived.
    #[serde(default)]
    pub arrivals: Vec<Timestamp>,
    /// The `after` of the next request.
    pub next: String,
    pub more: bool,
}

/// A row's position and arrival. If the file no longer has that row, having been pruned or
/// replaced, the time says where to go on.
#[derive(Clone, Copy, Default)]
pub struct LogCursor {
    position: i64,
    arrival: i64,
}

impl LogCursor {
    pub fn since(Timestamp(arrival): Timestamp) -> Self {
        Self { position: 0, arrival }
    }

    /// Reads the `next` of a page.
    pub fn parse(text: &str) -> Option<Self> {
        let (position, arrival) = text.split_once('-')?;
        Some(Self { position: position.parse().ok()?, arrival: arrival.parse().ok()? })
    }
}

impl ReportLog {
    /// The daemon must have opened its file first.
    pub fn open(path: &Path) -> Result<Self> {
        SqliteReader::beside_daemon(path).map(Self)
    }

    /// Random, and made with the file.
    pub async fn file_id(&self) -> Result<String> {
        self.0
            .with_connection(|file| Ok(file.query_row("SELECT id FROM identity", [], |row| row.get(0))?))
            .await
    }

    pub async fn after(&self, cursor: LogCursor) -> Result<ReportPage<Box<RawValue>>> {
        self.0.with_connection(move |connection| read(connection, cursor)).await
    }
}

fn read(connection: &Connection, mut cursor: LogCursor) -> Result<ReportPage<Box<RawValue>>> {
    let keys = (cursor.position, cursor.arrival);
    let find = |sql| connection.query_row(sql, keys, |row| row.get::<_, i64>(0)).optional();
    let first = match find("SELECT position + 1 FROM report_log WHERE position = ?1 AND recorded_at = ?2")? {
        None => find(
            "SELECT position FROM report_log WHERE recorded_at >= ?2 ORDER BY recorded_at, position LIMIT 1",
        )?,
        found => found,
    };
    let mut select = connection.prepare_cached(
        "SELECT position, recorded_at, report FROM report_log WHERE position >= ? ORDER BY position",
    )?;
    let (mut rows, mut reports, mut bytes) = (select.query([first])?, Vec::new(), 0);
    let mut arrivals = Vec::new();
    while reports.len() < PAGE_REPORTS
        && bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let report: String = row.get(2)?;
        cursor = LogCursor { position: row.get(0)?, arrival: row.get(1)? };
        bytes += report.len();
        arrivals.push(Timestamp(cursor.arrival));
        reports.push(RawValue::from_string(report)?);
    }
    let more = reports.len() == PAGE_REPORTS || bytes >= PAGE_BYTES;
    Ok(ReportPage { reports, arrivals, next: format!("{}-{}", cursor.position, cursor.arrival), more })
}
