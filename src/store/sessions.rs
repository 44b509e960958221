//! The list of sessions: which are live, their order, and which started which.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::selection::{Sort, State};
use super::sql::{Bound, Order, Sql};
use super::{BadSelection, NoSuchAgent, Selection, Store};
use crate::domain::labels::FROM_TRANSCRIPT;
use crate::domain::limits::LIVE_SECONDS;
use crate::domain::units::Timestamp;

/// Picks the session that was heard from last. An expiry arrives hours after anything was heard.
pub(super) const HEARD_LAST: &str = "ORDER BY CASE WHEN expired THEN timestamp ELSE recorded_at END DESC, \
                                     timestamp DESC, closed, session_id LIMIT 1";

const COLUMNS: &str = "agent_id, session_id, agent_name, parent_agent_id, labels, model, health_score, status, \
                       limiting_signal, action, tokens, context_window, closed, timestamp, recorded_at, state, \
                       started_at, seen_at, outcome, lowest_score, window_source, limit_tokens, limit_source, \
                       cost_usd, unpriced_calls, cache_misses, cache_miss_usd";

/// Ranks a session of unknown cost below a free one.
const UNPRICED: f64 = -1.0;

#[derive(Serialize, JsonSchema)]
pub struct Agents {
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
    /// Whether the session has had its closing report.
    closed: bool,
    timestamp: Timestamp,
    /// When the event arrived, or the session expired.
    recorded_at: Timestamp,
    /// `live`, `idle` or `ended`.
    state: String,
    started_at: Timestamp,
    /// When it was last active: `timestamp` if it is closed or from a transcript, and otherwise `recorded_at`.
    seen_at: Timestamp,
    outcome: Option<String>,
    lowest_score: f64,
    window_source: String,
    /// The size that the agent can really reach, and why. Null where that is the window.
    limit_tokens: Option<u64>,
    limit_source: Option<String>,
    /// Of the calls that have a price. Null if none has.
    cost_usd: Option<f64>,
    unpriced_calls: u64,
    cache_misses: u64,
    /// What cache hits would have saved.
    cache_miss_usd: f64,
}

/// A row's value in the column that it is sorted by.
#[derive(Serialize)]
#[serde(untagged)]
enum SortKey {
    Number(f64),
    Time(Timestamp),
}

impl SessionRow {
    fn key(&self, sort: Sort) -> SortKey {
        match sort {
            Sort::HealthScore => SortKey::Number(self.health_score),
            Sort::LowestScore => SortKey::Number(self.lowest_score),
            Sort::CostUsd => SortKey::Number(self.cost_usd.unwrap_or(UNPRICED)),
            Sort::CacheMissUsd => SortKey::Number(self.cache_miss_usd),
            Sort::SeenAt => SortKey::Time(self.seen_at),
        }
    }
}

impl Store {
    pub async fn agents(&self, which: &Selection, now: Timestamp) -> Result<Agents> {
        let (key, order) = match which.sort {
            Sort::HealthScore | Sort::LowestScore => (which.sort.to_string(), Order::Rising),
            Sort::CostUsd => (format!("coalesce(cost_usd, {UNPRICED})"), Order::Falling),
            Sort::CacheMissUsd | Sort::SeenAt => (which.sort.to_string(), Order::Falling),
        };
        let after = match which.sort {
            Sort::SeenAt => which.after()?.map(|(time, agent, session)| (Bound::Time(time), agent, session)),
            _ => which.after()?.map(|(number, agent, session)| (Bound::Real(number), agent, session)),
        };
        let after = after.map(|(key, agent, session)| [key, Bound::Text(agent), Bound::Text(session)]);
        let mut sql = self.sessions(COLUMNS, which, now);
        if let Some(session) = &which.parent_session_id {
            let alone = || BadSelection("parent_session_id: give parent_agent_id too".into());
            sql = self.sub_agents_of(sql, which.parent_agent_id.as_ref().ok_or_else(alone)?, session).await?;
        }
        let sql = sql.page([&key, "agent_id", "session_id"], order, after, which.page_size());
        let mut agents = self.select::<SessionRow>(sql).await?;
        let next_cursor = which.cut(&mut agents, |last| {
            (last.key(which.sort), last.agent_id.clone(), last.session_id.clone().unwrap_or_default())
        });
        Ok(Agents { agents, next_cursor })
    }

    /// Selects from the `agents` view and each session's `state`.
    pub(super) fn sessions(&self, columns: &str, which: &Selection, now: Timestamp) -> Sql {
        let is_live = which.state == State::Live;
        let live_since = which.since.filter(|_| is_live).unwrap_or(now.minus_seconds(LIVE_SECONDS));
        // A transcript records no end, so its silence is all that there is to go by.
        let (key, transcript) = FROM_TRANSCRIPT;
        let source = format!(
            "(SELECT *, CASE WHEN closed THEN 'ended' WHEN seen_at >= ? THEN 'live' \
             WHEN {} = '{transcript}' THEN 'ended' ELSE 'idle' END AS state FROM agents)",
            self.value_of_label(&format!("'{key}'"))
        );
        let state = (which.state != State::All).then(|| Bound::Text(which.state.to_string()));
        let sql = which
            .narrow(Sql::select(columns, &source).bind_first(live_since), self)
            .and("recorded_at >= ?", if is_live { Some(live_since) } else { which.since })
            .and("recorded_at < ?", which.until)
            .and("state = ?", state);
        let statuses = Vec::from_iter(which.statuses.iter().map(|status| format!("'{status}'")));
        if statuses.is_empty() { sql } else { sql.then(&format!("AND status IN ({})", statuses.join(", "))) }
    }

    /// The session that a sub-agent's belongs to, in a list of one or none.
    ///
    /// Events name only the parent's agent. Its session is the one with the same id, or else the last to
    /// start before the sub-agent's did, or else its first.
    pub async fn parent(&self, which: &Selection, now: Timestamp) -> Result<Agents> {
        let all = Selection { state: State::All, ..which.clone() };
        let own = self.select::<SessionRow>(self.sessions(COLUMNS, &all, now).then(HEARD_LAST)).await?;
        let own = own.into_iter().next().ok_or_else(|| NoSuchAgent::of(which))?;
        let mut agents = Vec::new();
        if own.parent_agent_id.is_some() {
            let parent = Selection { agent_id: own.parent_agent_id, session_id: None, ..all };
            let sessions = || self.sessions(COLUMNS, &parent, now);
            for sql in [
                sessions().and("session_id = ?", [&own.session_id.unwrap_or_default()]),
                sessions().and("started_at <= ?", [own.started_at]).then("ORDER BY started_at DESC LIMIT 1"),
                sessions().then("ORDER BY started_at LIMIT 1"),
            ] {
                if agents.is_empty() {
                    agents = self.select(sql).await?;
                }
            }
        }
        Ok(Agents { agents, next_cursor: None })
    }

    /// Narrows `sql` to the sessions whose `parent` is this one.
    async fn sub_agents_of(&self, mut sql: Sql, agent: &String, session: &String) -> Result<Sql> {
        #[derive(Deserialize)]
        struct Row {
            started_at: Timestamp,
        }
        let earliest = async |condition, value: Bound| {
            let starts =
                Sql::select("started_at", "agents").and("agent_id = ?", [agent]).and(condition, [value]);
            let found = self.select::<Row>(starts.then("ORDER BY started_at LIMIT 1")).await?;
            anyhow::Ok(found.first().map(|row| row.started_at))
        };
        let parent = Selection {
            agent_id: Some(agent.clone()),
            session_id: Some(session.clone()),
            ..Selection::default()
        };
        let start =
            earliest("session_id = ?", session.into()).await?.ok_or_else(|| NoSuchAgent::of(&parent))?;
        let (earlier, next) = tokio::try_join!(
            earliest("started_at < ?", start.into()),
            earliest("started_at > ?", start.into())
        )?;
        let has_its_own_id = "session_id NOT IN (SELECT session_id FROM agents WHERE agent_id = ?)";
        for (condition, value) in [
            (has_its_own_id, Some(Bound::from(agent))),
            ("started_at >= ?", earlier.map(|_| start.into())),
            ("started_at < ?", next.map(Bound::from)),
        ] {
            if let Some(value) = value {
                sql = sql.and_with(&format!("session_id = ? OR {condition}"), [session.into(), value]);
            }
        }
        Ok(sql)
    }
}
