//! Sessions counted together: by status, over time, and in groups.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::selection::{Sort, State};
use super::sql::{Bound, Sql};
use super::{BadSelection, Selection, Store};
use crate::domain::units::Timestamp;

const MINUTE: u32 = 60;
const HOUR: u32 = 3600;
/// A longer timeline is counted by the hour.
const MOST_MINUTES: u32 = 180;
const MOST_HOURS: u32 = 24 * 366;

const STATUS_COUNTS: &str = "count(CASE WHEN status = 'healthy' THEN 1 END) AS healthy, \
                             count(CASE WHEN status = 'warning' THEN 1 END) AS warning, \
                             count(CASE WHEN status = 'degraded' THEN 1 END) AS degraded, \
                             count(CASE WHEN status = 'critical' THEN 1 END) AS critical";

#[derive(Serialize, JsonSchema)]
pub struct Fleet {
    /// Live sessions, by their latest status.
    live: StatusCounts,
    /// The same for the sessions in the `state` that was asked for.
    sessions: StatusCounts,
    bucket_seconds: u32,
    /// The sessions that reported in each bucket, by their worst status in it. The oldest first.
    timeline: Vec<Bucket>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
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

#[derive(Serialize, JsonSchema)]
pub struct Groups {
    groups: Vec<Group>,
    /// Whether `limit` left any out.
    more: bool,
}

/// The totals of the rows that `/v1/agents` has for one model, kind of agent or value of a label.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "SessionGroup")]
struct Group {
    /// Null for the sessions that have none.
    name: Option<String>,
    sessions: u64,
    #[serde(flatten)]
    counts: StatusCounts,
    lowest_score: f64,
    /// Of the calls that have a price. Null if none has.
    cost_usd: Option<f64>,
    unpriced_calls: u64,
    cache_misses: u64,
    cache_miss_usd: f64,
    seen_at: Timestamp,
}

impl Store {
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
        let in_state = async |state| {
            let which = Selection { state, since: None, until: None, ..which.clone() };
            self.select_one::<StatusCounts>(self.sessions(STATUS_COUNTS, &which, now)).await
        };
        let (counted, live) = tokio::try_join!(self.select::<Bucket>(counted), in_state(State::Live))?;
        let sessions = if which.state == State::Live { live } else { in_state(which.state).await? };

        let mut counted = counted.into_iter().peekable();
        let timeline = (first.0..until.0).step_by(step as usize).map(Timestamp).map(|start| {
            let empty = Bucket { start, counts: StatusCounts::default() };
            counted.next_if(|bucket| bucket.start == start).unwrap_or(empty)
        });
        Ok(Fleet { live, sessions, bucket_seconds, timeline: timeline.collect() })
    }

    pub async fn groups(&self, which: &Selection, now: Timestamp) -> Result<Groups> {
        let (name, key) = which.by.column(self);
        let columns = format!(
            "{name} AS name, count(*) AS sessions, {STATUS_COUNTS}, min(lowest_score) AS lowest_score, \
             round(sum(cost_usd), 6) AS cost_usd, sum(unpriced_calls) AS unpriced_calls, \
             sum(cache_misses) AS cache_misses, round(sum(cache_miss_usd), 6) AS cache_miss_usd, \
             max(seen_at) AS seen_at"
        );
        let order = match which.sort {
            Sort::HealthScore => "critical DESC, degraded DESC, warning DESC, lowest_score",
            Sort::LowestScore => "lowest_score",
            Sort::CostUsd => "cost_usd DESC",
            Sort::CacheMissUsd => "cache_miss_usd DESC",
            Sort::SeenAt => "seen_at DESC",
        };
        let sql = key.into_iter().fold(self.sessions(&columns, which, now), Sql::bind_first);
        let sql = sql.then(&format!("GROUP BY name ORDER BY {order}, name LIMIT {}", which.page_size() + 1));
        let mut groups = self.select::<Group>(sql).await?;
        let more = groups.len() > which.page_size();
        groups.truncate(which.page_size());
        Ok(Groups { groups, more })
    }
}
