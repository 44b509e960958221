//! `GET /v1/reports`: a standalone daemon's committed reports, in order, as the topic has them on Kafka.

use std::path::{Path, PathBuf};

use axum::Json;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get};
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Problem;
use crate::domain::units::Timestamp;

const PAGE_REPORTS: usize = 1000;
const PAGE_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub struct Page<R> {
    pub reports: Vec<R>,
    /// The `after` of the next request.
    pub next: String,
    pub more: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    after: Option<String>,
    since: Option<String>,
}

/// A row's position and arrival. If the file no longer has that row, having been pruned or
/// replaced, the time says where to go on.
type Cursor = (i64, i64);

/// `file` is the daemon's own.
pub fn route<S: Clone + Send + Sync + 'static>(file: PathBuf) -> MethodRouter<S> {
    get(async move |wanted: Result<Query<Wanted>, QueryRejection>| {
        let cursor = wanted.map_err(|rejection| rejection.body_text()).and_then(|wanted| wanted.cursor());
        let cursor = cursor.map_err(|problem| Problem(StatusCode::BAD_REQUEST, problem))?;
        let page = tokio::task::block_in_place(|| read(&file, cursor));
        page.map(Json)
            .map_err(|error| Problem(StatusCode::SERVICE_UNAVAILABLE, format!("can't read reports: {error}")))
    })
}

impl Wanted {
    fn cursor(&self) -> Result<Cursor, String> {
        match (&self.after, &self.since) {
            (Some(_), Some(_)) => Err("give after or since, not both".into()),
            (Some(after), None) => after
                .split_once('-')
                .and_then(|(position, arrival)| position.parse().ok().zip(arrival.parse().ok()))
                .ok_or("after: expected the `next` of an earlier answer".into()),
            (None, Some(since)) => {
                since.parse().map(|Timestamp(since)| (0, since)).map_err(|error| format!("since: {error}"))
            }
            (None, None) => Ok((0, 0)),
        }
    }
}

fn read(file: &Path, mut cursor: Cursor) -> anyhow::Result<Page<Box<RawValue>>> {
    let connection = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let find = |sql, cursor: Cursor| connection.query_row(sql, cursor, |row| row.get::<_, i64>(0)).optional();
    let first = match find(
        "SELECT position + 1 FROM report_log WHERE position = ?1 AND recorded_at = ?2",
        cursor,
    )? {
        None => find(
            "SELECT position FROM report_log WHERE recorded_at >= ?2 ORDER BY recorded_at, position LIMIT 1",
            cursor,
        )?,
        found => found,
    };
    let mut select = connection.prepare(
        "SELECT position, recorded_at, report FROM report_log WHERE position >= ? ORDER BY position",
    )?;
    let (mut rows, mut reports, mut bytes) = (select.query([first])?, Vec::new(), 0);
    while reports.len() < PAGE_REPORTS
        && bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let report: String = row.get(2)?;
        (cursor, bytes) = ((row.get(0)?, row.get(1)?), bytes + report.len());
        reports.push(RawValue::from_string(report)?);
    }
    let more = reports.len() == PAGE_REPORTS || bytes >= PAGE_BYTES;
    Ok(Page { reports, next: format!("{}-{}", cursor.0, cursor.1), more })
}
