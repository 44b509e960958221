//! Service stats: what the store holds, and how the processes that fill it are doing.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::calls::{CallStats, add_up};
use super::sql::Sql;
use super::{STATS_INTERVAL, Store};
use crate::domain::units::{Timestamp, round};
use crate::observe::Snapshot;

const DAY: u32 = 86_400;
/// An instance that has missed this many snapshots is taken to have stopped.
const MISSED: f64 = 3.0;

#[derive(Serialize, JsonSchema)]
pub struct Totals {
    total_reports: u64,
    reports_last_hour: u64,
    reports_last_24h: u64,
    unique_agents: u64,
    /// Of each session's latest report, as are the two counts that follow.
    avg_health_score: Option<f64>,
    sessions_by_model: BTreeMap<String, u64>,
    sessions_by_status: BTreeMap<String, u64>,
    /// Records that wait to be scored or stored.
    lag: u64,
    /// Added up over the processes that ran in the last 24 hours, each since its start.
    counters: BTreeMap<String, u64>,
    /// The processes that are running.
    instances: Vec<Instance>,
    /// What the MCP tool `get_service_stats` answers.
    mcp: CallStats,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Instance {
    instance: String,
    started_at: Timestamp,
    recorded_at: Timestamp,
    sessions: u64,
    lag: u64,
    counters: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Group {
    model: Option<String>,
    status: Option<String>,
    sessions: u64,
    scores: f64,
}

impl Store {
    /// The asking process passes its own `snapshot`, which is fresher than the one it last stored.
    pub async fn totals(&self, instance: &str, snapshot: Snapshot) -> Result<Totals> {
        let now = snapshot.timestamp;
        let reports = || Sql::select("count(*) AS count", self.arrivals());
        let reports_within = |seconds| reports().and("recorded_at >= ?", [now.minus_seconds(seconds)]);
        let groups =
            Sql::select("model, status, count(*) AS sessions, sum(health_score) AS scores", "agents");
        let (total_reports, reports_last_hour, reports_last_24h, unique_agents, groups, runs, mcp) = tokio::try_join!(
            self.count(reports()),
            self.count(reports_within(3600)),
            self.count(reports_within(DAY)),
            self.count(Sql::select("count(DISTINCT agent_id) AS count", "agent_log")),
            self.select::<Group>(groups.then("GROUP BY model, status")),
            self.runs(instance, snapshot),
            self.call_stats(now),
        )?;

        let by = |name: fn(&Group) -> &Option<String>| {
            add_up(groups.iter().map(|group| (name(group).as_deref().unwrap_or("unknown"), group.sessions)))
        };
        let sessions: u64 = groups.iter().map(|group| group.sessions).sum();
        let scores: f64 = groups.iter().map(|group| group.scores).sum();
        let counters = add_up(runs.iter().flat_map(|run| &run.counters).map(|(name, n)| (name.as_str(), *n)));
        let recent =
            |run: &Instance| now.seconds_since(run.recorded_at) < MISSED * STATS_INTERVAL.as_secs_f64();
        // A restart takes the place of the run before it.
        let running = runs.into_iter().filter(recent).map(|run| (run.instance.clone(), run));
        let instances = Vec::from_iter(BTreeMap::from_iter(running).into_values());
        Ok(Totals {
            total_reports,
            reports_last_hour,
            reports_last_24h,
            unique_agents,
            avg_health_score: (sessions > 0).then(|| round(scores / sessions as f64, 1)),
            sessions_by_model: by(|group| &group.model),
            sessions_by_status: by(|group| &group.status),
            lag: instances.iter().map(|instance| instance.lag).sum(),
            counters,
            instances,
            mcp,
        })
    }

    pub(super) async fn count(&self, sql: Sql) -> Result<u64> {
        #[derive(Deserialize)]
        struct Row {
            count: u64,
        }
        Ok(self.select_one::<Row>(sql).await?.count)
    }

    /// The last snapshot of each run of the last day. Of one instance's, the latest comes last.
    async fn runs(&self, instance: &str, own: Snapshot) -> Result<Vec<Instance>> {
        let is_last = "(recorded_at, instance, started_at) IN (SELECT max(recorded_at), instance, started_at \
                       FROM stats_log WHERE recorded_at >= ? GROUP BY instance, started_at)";
        let sql = Sql::select("*", "service_stats").and(is_last, [own.timestamp.minus_seconds(DAY)]);
        let mut runs = self.select::<Instance>(sql.then("ORDER BY started_at")).await?;
        runs.retain(|run| (run.instance.as_str(), run.started_at) != (instance, own.started_at));
        runs.push(Instance {
            instance: instance.to_owned(),
            started_at: own.started_at,
            recorded_at: own.timestamp,
            sessions: own.sessions,
            lag: own.lag,
            counters: add_up(own.counters),
        });
        Ok(runs)
    }
}
