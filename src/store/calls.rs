//! Calls of the MCP tools, summed up in the shapes that context-rot-detection 0.1.3 gives them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::Store;
use super::sql::Sql;
use crate::domain::units::{Timestamp, round};

const QUEUED: usize = 10_000;
/// An agent gets its answer even while the store is away.
const PATIENCE: Duration = Duration::from_secs(2);

/// A row of `mcp_log`. Only a check has the fields from `health_score` on.
#[derive(Debug, Clone, Default, clickhouse::Row, Serialize)]
pub struct Call {
    pub recorded_at: i64,
    /// Orders the calls of one millisecond.
    pub position: i64,
    pub tool: &'static str,
    /// Empty for a caller that gave none.
    pub agent_id: String,
    pub model: String,
    pub duration_ms: f64,
    pub health_score: Option<u8>,
    pub status: &'static str,
    pub token_count: Option<u64>,
    pub token_percentage: Option<f64>,
    pub tool_calls_count: Option<u32>,
    pub session_duration_minutes: Option<u32>,
}

/// Writes the calls that wait together in one insert.
#[derive(Clone)]
pub struct CallLog(mpsc::Sender<(Call, oneshot::Sender<()>)>);

impl CallLog {
    pub fn start(store: Store) -> Self {
        let (sender, mut queue) = mpsc::channel::<(Call, oneshot::Sender<()>)>(QUEUED);
        tokio::spawn(async move {
            let (mut waiting, mut position) = (Vec::new(), 0);
            while queue.recv_many(&mut waiting, QUEUED).await > 0 {
                // Dropping `_callers` wakes them.
                let (mut calls, _callers): (Vec<_>, Vec<_>) = waiting.drain(..).unzip();
                for call in &mut calls {
                    position = (position + 1).max(call.recorded_at * 1000);
                    call.position = position;
                }
                if let Err(error) = store.store_calls(calls).await {
                    tracing::warn!("MCP calls were answered but not recorded: {error:#}");
                }
            }
        });
        Self(sender)
    }

    /// Returns once the caller's next query would find the call.
    pub async fn record(&self, call: Call) {
        let (caller, written) = oneshot::channel();
        match self.0.try_send((call, caller)) {
            Ok(()) => _ = tokio::time::timeout(PATIENCE, written).await,
            Err(_) => tracing::debug!("an MCP call wasn't recorded: the store is too far behind"),
        }
    }
}

#[derive(Serialize)]
pub struct CheckHistory {
    agent_id: String,
    stats: CheckStats,
    recent_checks: Vec<Check>,
}

#[derive(Serialize, Deserialize)]
struct CheckStats {
    total_checks: u64,
    avg_health_score: Option<f64>,
    min_health_score: Option<u8>,
    danger_count: u64,
}

#[derive(Serialize, Deserialize)]
struct Check {
    #[serde(rename(deserialize = "recorded_at"))]
    timestamp: PlainTime,
    health_score: u8,
    status: String,
    token_count: u64,
    token_percentage: f64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CallStats {
    total_calls: u64,
    unique_agents: u64,
    avg_duration_ms: Option<f64>,
    avg_health_score: Option<f64>,
    #[serde(rename(deserialize = "first_at"))]
    first_call: Option<PlainTime>,
    #[serde(rename(deserialize = "last_at"))]
    last_call: Option<PlainTime>,
    calls_last_hour: u64,
    calls_last_24h: u64,
    #[serde(default)]
    calls_by_tool: BTreeMap<String, u64>,
    #[serde(default)]
    calls_by_model: BTreeMap<String, u64>,
    #[serde(default)]
    calls_by_status: BTreeMap<String, u64>,
}

/// `YYYY-MM-DD HH:MM:SS`, in UTC.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(from = "Timestamp")]
struct PlainTime(String);

impl From<Timestamp> for PlainTime {
    fn from(time: Timestamp) -> Self {
        Self(time.to_string().replace('T', " ").chars().take_while(|letter| *letter != '.').collect())
    }
}

impl Store {
    pub async fn check_history(&self, agent_id: String, limit: u64) -> Result<CheckHistory> {
        let checks = |columns| {
            Sql::select(columns, "mcp_calls")
                .and("agent_id = ? AND agent_id != '' AND status != ''", [&agent_id])
        };
        let stats = checks(
            "count(*) AS total_checks, avg(health_score) AS avg_health_score, \
             min(health_score) AS min_health_score, \
             count(CASE WHEN status = 'danger' THEN 1 END) AS danger_count",
        );
        let recent = checks("recorded_at, health_score, status, token_count, token_percentage")
            .then(&format!("ORDER BY position DESC LIMIT {limit}"));
        let (mut stats, recent_checks) =
            tokio::try_join!(self.select_one::<CheckStats>(stats), self.select(recent))?;
        stats.avg_health_score = stats.avg_health_score.map(|score| round(score, 1));
        Ok(CheckHistory { agent_id, stats, recent_checks })
    }

    pub async fn call_stats(&self, now: Timestamp) -> Result<CallStats> {
        #[derive(Deserialize)]
        struct Group {
            tool: Option<String>,
            model: Option<String>,
            status: Option<String>,
            calls: u64,
        }
        let columns = "count(*) AS total_calls, count(DISTINCT agent_id) AS unique_agents, \
                       avg(duration_ms) AS avg_duration_ms, avg(health_score) AS avg_health_score, \
                       min(recorded_at) AS first_at, max(recorded_at) AS last_at, \
                       count(CASE WHEN recorded_at >= ? THEN 1 END) AS calls_last_hour, \
                       count(CASE WHEN recorded_at >= ? THEN 1 END) AS calls_last_24h";
        let values = [3600, 86_400].map(|seconds| now.minus_seconds(seconds).into()).into();
        let totals = Sql { values, ..Sql::select(columns, "mcp_calls") };
        let groups = Sql::select("tool, model, status, count(*) AS calls", "mcp_calls");
        let (totals, groups) = tokio::try_join!(
            self.select_one::<CallStats>(totals),
            self.select::<Group>(groups.then("GROUP BY tool, model, status"))
        )?;
        let by = |name: fn(&Group) -> &Option<String>| {
            add_up(groups.iter().filter_map(|group| Some((name(group).as_deref()?, group.calls))))
        };
        // With no rows, ClickHouse's min and max are 1970.
        let any = totals.total_calls > 0;
        Ok(CallStats {
            avg_duration_ms: totals.avg_duration_ms.map(|duration| round(duration, 1)),
            avg_health_score: totals.avg_health_score.map(|score| round(score, 1)),
            first_call: totals.first_call.filter(|_| any),
            last_call: totals.last_call.filter(|_| any),
            calls_by_tool: by(|group| &group.tool),
            calls_by_model: by(|group| &group.model),
            calls_by_status: by(|group| &group.status),
            ..totals
        })
    }
}

pub(super) fn add_up<'a>(counts: impl IntoIterator<Item = (&'a str, u64)>) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    for (name, count) in counts {
        *totals.entry(name.to_owned()).or_default() += count;
    }
    totals
}
