//! Making a summary. The store does the adding up, so no answer grows with the number of reports.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::Result;
use serde::Deserialize;

use super::{Figures, Group, KindShare, LowestPoint, MissCause, Session, Summary, Tool};
use crate::domain::limits::OTHER;
use crate::domain::units::{Timestamp, round};
use crate::store::selection::Grouping;
use crate::store::sql::Sql;
use crate::store::{Selection, Store};

/// The length of a list of sessions, tools or compactions.
const LISTED: usize = 10;
/// Past this many, the cheapest groups are taken as one, and the cheapest tools are left out.
const MOST_GROUPS: usize = 1000;

/// Dollars are rounded to the unit that they are billed in, so the order of adding makes no difference.
/// Columns name their view, or ClickHouse would take them for the sums of the same names.
const FIGURES: &str = "\
    count(DISTINCT CASE WHEN usage.llm_calls > 0 THEN agent_id || char(31) || session_id END) AS sessions, \
    round(sum(usage.cost_usd), 9) AS cost_usd, sum(usage.llm_calls) AS llm_calls, \
    sum(usage.unpriced_calls) AS unpriced_calls, sum(usage.cache_misses) AS cache_misses, \
    round(sum(usage.cache_miss_usd), 9) AS cache_miss_usd, sum(usage.input_tokens) AS input_tokens, \
    sum(usage.cache_read_tokens) AS cache_read_tokens, sum(usage.cache_write_tokens) AS cache_write_tokens, \
    sum(usage.output_tokens) AS output_tokens, sum(usage.compactions) AS compactions, \
    sum(usage.overflows) AS overflows, max(usage.peak_tokens) AS peak_tokens, \
    min(usage.lowest_score) AS lowest_score, min(usage.first_at) AS first_at, max(usage.last_at) AS last_at";
/// Leaves out a group in which nothing happened, such as the start of a session before its model is named.
const ACTIVE: &str =
    "HAVING (sum(usage.llm_calls) > 0 OR sum(usage.cost_usd) != 0 OR sum(usage.compactions) > 0)";
const COSTLIEST: &str = "ORDER BY cost_usd DESC NULLS LAST, input_tokens DESC";
const FORCED: &str = "AND mid_task AND (forced IS NULL OR forced)";

impl Store {
    /// The queries run in turn, so that other askers get theirs in between.
    pub async fn summary(&self, which: &Selection) -> Result<Summary> {
        let of = Summarizer { store: self, which: which.in_whole_hours() };
        let total = self.select(of.select(FIGURES, "usage").then(ACTIVE)).await?.pop();
        let (cache_miss_causes, tools) = (of.miss_causes().await?, of.tools().await?);
        let forced = |columns| of.select(columns, "compactions").then(FORCED);
        let latest = forced("timestamp, agent_id, session_id, labels, tokens_freed")
            .then(&format!("ORDER BY timestamp DESC, agent_id, session_id, report_id LIMIT {LISTED}"));
        Ok(Summary {
            total: total.unwrap_or_default(),
            by: of.breakdowns().await?,
            context: of.context().await?,
            costliest_sessions: of.sessions(COSTLIEST).await?,
            worst_sessions: of.sessions("AND min(usage.lowest_score) <= 80 ORDER BY lowest_score").await?,
            forced_compactions: self.count(forced("count(*) AS count")).await?.cast_signed(),
            latest_forced_compactions: self.select(latest).await?,
            mcp_servers: mcp_servers(&tools),
            tools: tools.into_iter().take(LISTED).collect(),
            cache_miss_causes,
        })
    }
}

struct Summarizer<'a> {
    store: &'a Store,
    which: Selection,
}

impl Summarizer<'_> {
    fn select(&self, columns: &str, view: &str) -> Sql {
        self.which.by_event_time(Sql::select(columns, view), self.store)
    }

    async fn breakdowns(&self) -> Result<BTreeMap<String, Vec<Group>>> {
        let days = self
            .select(&format!("day AS name, {FIGURES}"), "usage")
            .then(&format!("GROUP BY name {ACTIVE} ORDER BY name"));
        let mut by = BTreeMap::from([("day".to_owned(), self.store.select(days).await?)]);
        let label = |key: &str| Grouping::Label(key.into());
        for grouping in [Grouping::Model, label("project"), label("team"), self.which.by.clone()] {
            if let Entry::Vacant(groups) = by.entry(grouping.short_name()) {
                groups.insert(self.groups(&grouping).await?);
            }
        }
        Ok(by)
    }

    async fn groups(&self, grouping: &Grouping) -> Result<Vec<Group>> {
        let (name, key) = grouping.column(self.store);
        let sql = self.select(&format!("{name} AS name, {FIGURES}"), "usage");
        let order = format!("GROUP BY name {ACTIVE} {COSTLIEST}, name LIMIT {}", MOST_GROUPS + 1);
        let mut groups =
            self.store.select::<Group>(key.into_iter().fold(sql, Sql::bind_first).then(&order)).await?;
        if groups.len() > MOST_GROUPS {
            groups.pop();
            let listed = Vec::from_iter(groups.iter().map(|group| group.name.clone().unwrap_or_default()));
            let unlisted = format!("{name} NOT IN ({})", vec!["?"; listed.len()].join(", "));
            let rest = self
                .select(FIGURES, "usage")
                .and_with(&unlisted, key.into_iter().chain(&listed).map(Into::into));
            groups.push(Group { name: Some(OTHER.into()), figures: self.store.select_one(rest).await? });
        }
        Ok(groups)
    }

    async fn miss_causes(&self) -> Result<Vec<MissCause>> {
        let columns =
            "cache_miss AS cause, sum(cache_misses) AS calls, round(sum(cache_miss_usd), 9) AS cost_usd";
        let order = "AND cache_miss != '' GROUP BY cause ORDER BY 3 DESC NULLS LAST, cause";
        self.store.select(self.select(columns, "usage").then(order)).await
    }

    async fn context(&self) -> Result<Vec<KindShare>> {
        #[derive(Deserialize)]
        struct Row {
            kind: String,
            carried: f64,
        }
        let sql = self.select("kind, sum(tokens) AS carried", "usage_by_kind");
        let rows =
            self.store.select::<Row>(sql.then("AND tokens > 0 GROUP BY kind ORDER BY 2 DESC, kind")).await?;
        let all: f64 = rows.iter().map(|row| row.carried).sum();
        Ok(rows
            .into_iter()
            .map(|row| KindShare { kind: row.kind, share: round(row.carried / all, 4) })
            .collect())
    }

    async fn tools(&self) -> Result<Vec<Tool>> {
        let columns = "tool AS name, sum(used.tokens) AS tokens, round(sum(used.cost_usd), 9) AS cost_usd";
        let order =
            format!("GROUP BY name ORDER BY cost_usd DESC NULLS LAST, tokens DESC, name LIMIT {MOST_GROUPS}");
        self.store.select(self.select(columns, "usage_by_tool AS used").then(&order)).await
    }

    async fn sessions(&self, order: &str) -> Result<Vec<Session>> {
        #[derive(Deserialize)]
        struct Row {
            agent_id: String,
            session_id: Option<String>,
            #[serde(flatten)]
            figures: Figures,
        }
        let sql = self.select(&format!("agent_id, session_id, {FIGURES}"), "usage");
        let sql = sql.then(&format!(
            "GROUP BY agent_id, session_id {ACTIVE} {order}, agent_id, session_id LIMIT {LISTED}"
        ));
        let mut sessions = Vec::new();
        for Row { agent_id, session_id, figures } in self.store.select(sql).await? {
            let which = Selection {
                agent_id: Some(agent_id.clone()),
                session_id: Some(session_id.clone().unwrap_or_default()),
                since: figures.first_at,
                until: figures.last_at.map(|at| Timestamp(at.0 + 1)),
                ..self.which.clone()
            };
            let sql = Sql::select("lowest_at, limiting_signal, model, labels", "usage");
            let sql = which.in_whole_hours().by_event_time(sql, self.store);
            let lowest =
                self.store.select::<LowestPoint>(sql.then("ORDER BY lowest_score, lowest_at, model LIMIT 1"));
            // It may have been deleted in the meantime.
            let at_lowest = lowest.await?.pop().unwrap_or_default();
            sessions.push(Session { agent_id, session_id, figures, at_lowest });
        }
        Ok(sessions)
    }
}

/// A server's tools are named `mcp__<server>__<tool>`.
fn mcp_servers(tools: &[Tool]) -> Vec<Tool> {
    let mut servers = BTreeMap::new();
    for tool in tools {
        let Some((name, _)) = tool.name.strip_prefix("mcp__").and_then(|rest| rest.split_once("__")) else {
            continue;
        };
        let server =
            servers.entry(name).or_insert_with(|| Tool { name: name.into(), tokens: 0, cost_usd: None });
        server.tokens += tool.tokens;
        server.cost_usd = server.cost_usd.into_iter().chain(tool.cost_usd).reduce(|a, b| round(a + b, 9));
    }
    let mut servers = Vec::from_iter(servers.into_values());
    let usd = |server: &Tool| server.cost_usd.unwrap_or_default();
    servers.sort_by(|a, b| usd(b).total_cmp(&usd(a)).then(b.tokens.cmp(&a.tokens)));
    servers.truncate(LISTED);
    servers
}
