//! An agent's own reports, which go by event time, and the triggers among all reports.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

use super::selection::TriggerSort;
use super::sessions::HEARD_LAST;
use super::sql::{Bound, Order, Sql};
use super::{NoSuchAgent, Selection, Store};
use crate::domain::units::Timestamp;

/// A report as it was written, so that fields from a later release pass through.
#[derive(Debug, Serialize)]
pub struct StoredReport(Box<RawValue>);

impl<'de> Deserialize<'de> for StoredReport {
    fn deserialize<D: Deserializer<'de>>(column: D) -> Result<Self, D::Error> {
        RawValue::from_string(String::deserialize(column)?).map(Self).map_err(de::Error::custom)
    }
}

#[derive(Serialize, JsonSchema)]
pub struct History {
    /// The newest first.
    reports: Vec<StoredReport>,
    next_cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Triggers {
    /// The latest first.
    triggers: Vec<Trigger>,
    next_cursor: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Trigger {
    recommendation_id: String,
    attempt: u32,
    action: String,
    signal: String,
    priority: String,
    reason: String,
    mode: String,
    agent_id: String,
    session_id: Option<String>,
    health_score: f64,
    timestamp: Timestamp,
    /// When the event arrived.
    recorded_at: Timestamp,
}

impl Store {
    /// The latest report of the session that was heard from last.
    pub async fn latest(&self, which: &Selection) -> Result<StoredReport> {
        #[derive(Deserialize)]
        struct Row {
            report: StoredReport,
        }
        let sql = which.narrow(Sql::select("report", "agents"), self).then(HEARD_LAST);
        Ok(self.select::<Row>(sql).await?.pop().ok_or_else(|| NoSuchAgent::of(which))?.report)
    }

    pub async fn history(&self, which: &Selection) -> Result<History> {
        #[derive(Deserialize)]
        struct Row {
            timestamp: Timestamp,
            sequence: u32,
            report_id: String,
            report: StoredReport,
        }
        let after = which
            .after()?
            .map(|(time, sequence, id)| [Bound::Time(time), Bound::Integer(sequence), Bound::Text(id)]);
        let sql = which
            .narrow(Sql::select("timestamp, sequence, report_id, report", "reports"), self)
            .and("timestamp >= ?", which.since)
            .and("timestamp < ?", which.until)
            .page(["timestamp", "sequence", "report_id"], Order::Falling, after, which.page_size());
        let mut rows = self.select::<Row>(sql).await?;
        if rows.is_empty() {
            // Tells an empty range from an agent that doesn't exist.
            self.latest(which).await?;
        }
        let next_cursor =
            which.cut(&mut rows, |last| (last.timestamp, last.sequence, last.report_id.clone()));
        Ok(History { reports: rows.into_iter().map(|row| row.report).collect(), next_cursor })
    }

    pub async fn triggers(&self, which: &Selection) -> Result<Triggers> {
        let columns = "recommendation_id, attempt, action, signal, priority, reason, mode, agent_id, session_id, \
                       health_score, timestamp, recorded_at";
        let by_arrival = which.trigger_sort == TriggerSort::RecordedAt;
        let [first, second] =
            if by_arrival { ["recorded_at", "timestamp"] } else { ["timestamp", "recorded_at"] };
        let after = which.after()?.map(|(first, second, id, attempt)| {
            [Bound::Time(first), Bound::Time(second), Bound::Text(id), Bound::Integer(attempt)]
        });
        let sql = which
            .narrow(Sql::select(columns, "triggers"), self)
            .and("recorded_at >= ?", which.since)
            .and("recorded_at < ?", which.until)
            .page([first, second, "recommendation_id", "attempt"], Order::Falling, after, which.page_size());
        let mut triggers = self.select::<Trigger>(sql).await?;
        let next_cursor = which.cut(&mut triggers, |last| {
            let (first, second) = if by_arrival {
                (last.recorded_at, last.timestamp)
            } else {
                (last.timestamp, last.recorded_at)
            };
            (first, second, last.recommendation_id.clone(), last.attempt)
        });
        Ok(Triggers { triggers, next_cursor })
    }
}
