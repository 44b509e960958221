//! Many sessions' reports, each session's in the order that they were made.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::{Bound, Order, Sql};
use super::{Selection, Store, StoredReport};
use crate::domain::units::Timestamp;

#[derive(Serialize, JsonSchema)]
pub struct Export {
    /// Session by session, the oldest first.
    reports: Vec<StoredReport>,
    next_cursor: Option<String>,
}

#[derive(Deserialize)]
struct Row {
    agent_id: String,
    session_id: Option<String>,
    timestamp: Timestamp,
    sequence: u32,
    report: StoredReport,
}

impl Store {
    pub async fn export(&self, which: &Selection) -> Result<Export> {
        let after = which.after()?.map(|(agent, session, time, sequence)| {
            [Bound::Text(agent), Bound::Text(session), Bound::Time(time), Bound::Integer(sequence)]
        });
        // A report's id starts with a hash of its session, in hex.
        let sampled_below = which.sample.filter(|share| *share < 1.0);
        let sampled_below = sampled_below.map(|share| format!("{:016x}", (share * u64::MAX as f64) as u64));
        let keys = ["agent_id", "session_id", "timestamp", "sequence"];
        let sql = which
            .by_event_time(Sql::select(&format!("{}, report", keys.join(", ")), "reports"), self)
            .and("report_id < ?", &sampled_below)
            .then(self.of_recent_sessions())
            .page(keys, Order::Rising, after, which.page_size());
        let mut rows = self.select::<Row>(sql).await?;
        let next_cursor = which.cut(&mut rows, |last| {
            (
                last.agent_id.clone(),
                last.session_id.clone().unwrap_or_default(),
                last.timestamp,
                last.sequence,
            )
        });
        Ok(Export { reports: rows.into_iter().map(|row| row.report).collect(), next_cursor })
    }

    /// SQLite keeps a few of an older session's reports for the views, and they would pass for all of it.
    fn of_recent_sessions(&self) -> &'static str {
        match self {
            Self::Sqlite(_) => {
                "AND EXISTS (SELECT 1 FROM agent_log WHERE agent_id = reports.agent_id AND session_id = reports.session_id)"
            }
            _ => "",
        }
    }
}
