//! Deleting from ClickHouse, and keeping out what is read from the reports topic again.
//!
//! ClickHouse keeps the text of a deletion, so sessions are named by their hashes.

use std::collections::HashMap;

use anyhow::{Context as _, Result};
use clickhouse::Row;
use serde::{Deserialize, Serialize};

use super::{Found, Table};
use crate::domain::units::Timestamp;
use crate::formats::codec::ReceivedReport;
use crate::scoring::engine::{Selector, SessionKey};
use crate::store::ClickHouse;

/// A statement stays under ClickHouse's limit of 256 KiB.
const HASHES_AT_ONCE: usize = 10_000;

/// A row of `forgotten_log`: the session's reports that arrived until then are never stored again.
#[derive(Row, Serialize, Deserialize)]
struct Tombstone {
    recorded_at: i64,
    session: u64,
}

impl Found {
    /// Conditions that together cover the table's rows. The expressions spell the keys of `Selector`.
    pub(super) fn in_clickhouse(&self, table: &Table) -> Vec<String> {
        let sessions = self.sessions.iter();
        let (expression, hashes): (_, Vec<u64>) = if table.has("session_id") {
            let hashes = sessions.map(|(agent, session)| Selector::session(agent, session));
            (r"xxh3(concat('session\xff', agent_id, '\xff', session_id))", hashes.collect())
        } else if table.has("agent_id") {
            (
                r"xxh3(concat('agent\xff', agent_id))",
                self.agents.iter().map(|id| Selector::agent(id)).collect(),
            )
        } else if table.has("recommendation_id") {
            // The id begins with its session's key, in hex.
            let hashes = sessions.map(|(agent, session)| SessionKey::of(agent, Some(session)).short());
            ("reinterpretAsUInt64(reverse(unhex(left(recommendation_id, 16))))", hashes.collect())
        } else {
            return Vec::new();
        };
        let condition = |hashes: &[u64]| {
            let list = Vec::from_iter(hashes.iter().map(u64::to_string)).join(",");
            format!("{expression} IN ({list})")
        };
        hashes.chunks(HASHES_AT_ONCE).map(condition).collect()
    }
}

impl ClickHouse {
    /// All of the sessions' reports had arrived by `until`. It returns once every replica has rewritten its parts.
    pub async fn forget(&self, found: &Found, until: Timestamp) -> Result<()> {
        if !found.sessions.is_empty() {
            let sessions = found.sessions.iter().map(|(agent, session)| Selector::session(agent, session));
            let tombstones =
                Vec::from_iter(sessions.map(|session| Tombstone { recorded_at: until.0, session }));
            self.insert("forgotten_log", tombstones).await.context("can't write to forgotten_log")?;
        }
        for table in &found.tables {
            let (name, mut conditions) = (&table.name, found.in_clickhouse(table).into_iter().peekable());
            while let Some(rows) = conditions.next() {
                // A plain DELETE would only hide the rows. Mutations run in order, so the last waits for all.
                let delete = self.client.query_raw(&format!("ALTER TABLE {name} DELETE WHERE {rows}"));
                let delete = delete
                    .with_setting("mutations_sync", if conditions.peek().is_some() { "0" } else { "2" });
                delete.execute().await.with_context(|| format!("can't delete from {name}"))?;
            }
        }
        Ok(())
    }

    /// The reports that haven't been forgotten.
    pub(in crate::store) async fn remembered<'a>(
        &self,
        reports: &'a [(Timestamp, ReceivedReport)],
    ) -> Result<impl Iterator<Item = &'a (Timestamp, ReceivedReport)> + use<'a>> {
        let earliest = reports.iter().map(|(arrival, _)| arrival.0).min().unwrap_or_default();
        let select = "SELECT recorded_at, session FROM forgotten_log \
                      WHERE recorded_at >= fromUnixTimestamp64Milli(toInt64(?)) ORDER BY recorded_at";
        let tombstones = self.client.query(select).bind(earliest).fetch_all::<Tombstone>().await?;
        let until = HashMap::<_, _>::from_iter(tombstones.iter().map(|it| (it.session, it.recorded_at)));
        Ok(reports.iter().filter(move |(arrival, report)| {
            let session =
                || Selector::session(&report.agent_id, report.session_id.as_deref().unwrap_or_default());
            until.is_empty() || until.get(&session()).is_none_or(|until| arrival.0 > *until)
        }))
    }
}
