//! Questions about agents. An agent's own history goes by event time, and all else by arrival.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

use super::selection::State;
use super::sql::{Bound, Order, Sql};
use super::{BadSelection, NoSuchAgent, Selection, Store};
use crate::domain::units::Timestamp;

/// A session that hasn't ended is live for this long after a report.
const LIVE_SECONDS: u32 = 15 * 60;
const MINUTE: u32 = 60;
const HOUR: u32 = 3600;
/// A longer timeline is counted by the hour.
const MOST_MINUTES: u32 = 180;
const MOST_HOURS: u32 = 24 * 366;

const STATUS_COUNTS: &str = "count(CASE WHEN status = 'healthy' THEN 1 END) AS healthy, \
                             count(CASE WHEN status = 'warning' THEN 1 END) AS warning, \
                             count(CASE WHEN status = 'degraded' THEN 1 END) AS degraded, \
                             count(CASE WHEN status = 'critical' THEN 1 END) AS critical";

/// A report as it was written, so that fields from a later release pass through.
#[derive(Debug, Serialize)]
pub struct StoredReport(Box<RawValue>);

impl<'de> Deserialize<'de> for StoredReport {
    fn deserialize<D: Deserializer<'de>>(column: D) -> Result<Self, D::Error> {
        RawValue::from_string(String::deserialize(column)?).map(Self).map_err(de::Error::custom)
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Agents {
    /// The lowest score first.
    agents: Vec<SessionRow>,
    next_cursor: Option<String>,
}

/// One session, as of its latest report.
#[derive(Serialize, Deserialize, JsonSchema)]
struct SessionRow {
    agent_id: String,
    session_id: Option<String>,
    agent_name: Option<String>,
    parent_agent_id: Option<String>,
    labels: BTreeMap<String, String>,
    model: Option<String>,
    health_score: f64,
    status: String,
    limiting_signal: Option<String>,
    /// That of the first recommendation.
    action: Option<String>,
    tokens: u64,
    context_window: u64,
    /// Whether the session has ended or expired.
    closed: bool,
    timestamp: Timestamp,
    /// When the event arrived.
    recorded_at: Timestamp,
}

#[derive(Serialize, JsonSchema)]
pub struct History {
    /// The newest first.
    reports: Vec<StoredReport>,
    next_cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Triggers {
    /// The latest to arrive first.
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

#[derive(Serialize, JsonSchema)]
pub struct Fleet {
    /// Live sessions, by their latest status.
    live: StatusCounts,
    bucket_seconds: u32,
    /// The sessions that reported in each bucket, by their worst status in it. The oldest first.
    timeline: Vec<Bucket>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct StatusCounts {
    healthy: u64,
    warning: u64,
    degraded: u64,
    critical: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Bucket {
    #[serde(rename(deserialize = "recorded_at"))]
    start: Timestamp,
    #[serde(flatten)]
    counts: StatusCounts,
}

impl Store {
    pub async fn agents(&self, which: &Selection, now: Timestamp) -> Result<Agents> {
        let columns = "agent_id, session_id, agent_name, parent_agent_id, labels, model, health_score, status, \
                       limiting_signal, action, tokens, context_window, closed, timestamp, recorded_at";
        let after = which
            .after()?
            .map(|(score, agent, session)| [Bound::Real(score), Bound::Text(agent), Bound::Text(session)]);
        let keys = ["health_score", "agent_id", "session_id"];
        let sql = self.sessions(columns, which, now).page(keys, Order::Rising, after, which.page_size());
        let mut agents = self.select::<SessionRow>(sql).await?;
        let next_cursor = which.cut(&mut agents, |last| {
            (last.health_score, last.agent_id.clone(), last.session_id.clone().unwrap_or_default())
        });
        Ok(Agents { agents, next_cursor })
    }

    fn sessions(&self, columns: &str, which: &Selection, now: Timestamp) -> Sql {
        let (state, since) = match which.state {
            State::Live => ("AND NOT closed", which.since.or(Some(now.minus_seconds(LIVE_SECONDS)))),
            State::Ended => ("AND closed", which.since),
            State::All => ("", which.since),
        };
        let sql = which.narrow(Sql::select(columns, "agents"), self).then(state);
        let sql = sql.and("recorded_at >= ?", since).and("recorded_at < ?", which.until);
        let statuses = Vec::from_iter(which.statuses.iter().map(|status| format!("'{status}'")));
        if statuses.is_empty() { sql } else { sql.then(&format!("AND status IN ({})", statuses.join(", "))) }
    }

    /// The latest report of the session that was heard from last.
    pub async fn latest(&self, which: &Selection) -> Result<StoredReport> {
        #[derive(Deserialize)]
        struct Row {
            report: StoredReport,
        }
        let sql = which.narrow(Sql::select("report", "agents"), self);
        let sql = sql.then("ORDER BY recorded_at DESC, timestamp DESC, closed, session_id LIMIT 1");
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
        let after = which
            .after()?
            .map(|(time, id, attempt)| [Bound::Time(time), Bound::Text(id), Bound::Integer(attempt)]);
        let sql = which
            .narrow(Sql::select(columns, "triggers"), self)
            .and("recorded_at >= ?", which.since)
            .and("recorded_at < ?", which.until)
            .page(["recorded_at", "recommendation_id", "attempt"], Order::Falling, after, which.page_size());
        let mut triggers = self.select::<Trigger>(sql).await?;
        let next_cursor =
            which.cut(&mut triggers, |last| (last.recorded_at, last.recommendation_id.clone(), last.attempt));
        Ok(Triggers { triggers, next_cursor })
    }

    /// `since` and `until` bound the timeline alone.
    pub async fn fleet(&self, which: &Selection, now: Timestamp) -> Result<Fleet> {
        let until = which.until.unwrap_or(Timestamp(now.0 + 1));
        let since = which.since.unwrap_or(until.minus_seconds(HOUR));
        let span = until.seconds_since(since).floor();
        ensure!(span <= (MOST_HOURS * HOUR).into(), BadSelection("since: ask for at most 366 days".into()));
        let bucket_seconds = if span <= (MOST_MINUTES * MINUTE).into() { MINUTE } else { HOUR };
        let step = i64::from(bucket_seconds) * 1000;
        let first = Timestamp(since.0 - since.0.rem_euclid(step));

        let counted = which
            .narrow(Sql::select(&format!("recorded_at, {STATUS_COUNTS}"), "statuses"), self)
            .and("seconds = ?", [Bound::Integer(bucket_seconds.into())])
            .and("recorded_at >= ?", [first])
            .and("recorded_at < ?", [until])
            .then("GROUP BY recorded_at ORDER BY recorded_at");
        let live =
            self.sessions(STATUS_COUNTS, &Selection { since: None, until: None, ..which.clone() }, now);
        let (counted, live) = tokio::try_join!(self.select::<Bucket>(counted), self.select_one(live))?;

        let mut counted = counted.into_iter().peekable();
        let timeline = (first.0..until.0).step_by(step as usize).map(Timestamp).map(|start| {
            let empty = Bucket { start, counts: StatusCounts::default() };
            counted.next_if(|bucket| bucket.start == start).unwrap_or(empty)
        });
        Ok(Fleet { live, bucket_seconds, timeline: timeline.collect() })
    }
}
