//! Finding all that history has of an agent or a label, and deleting it.
//!
//! A table's columns say how it is searched, so a new table needs nothing here.

mod clickhouse;
mod sqlite;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::sql::{Bound, Sql};
use super::{Ddl, Store};
use crate::domain::limits;
use crate::scoring::engine::Selector;

/// With ids at their longest, a query stays under ClickHouse's limit of 256 KiB.
const IDS_AT_ONCE: usize = 200;

/// What to forget. It can't be empty, so it never stands for everything.
#[derive(Debug, Clone)]
pub struct Target {
    agents: Vec<String>,
    label: Option<String>,
}

impl Target {
    pub fn new(agents: Vec<String>, labels: Vec<String>) -> Result<Self> {
        let label = match (&agents[..], &labels[..]) {
            ([_, ..], []) => None,
            ([], [label]) => Some(label.clone()),
            _ => bail!("name either agents or one label to forget"),
        };
        let fits = |id: &String| (1..=limits::ID_BYTES).contains(&id.len());
        ensure!(agents.iter().all(fits), "an agent's id must have from 1 to {} bytes", limits::ID_BYTES);
        let is_whole = |label: &str| {
            label
                .split_once('=')
                .is_some_and(|(key, value)| !key.trim().is_empty() && !value.trim().is_empty())
        };
        ensure!(label.as_deref().is_none_or(is_whole), "a label needs a key and a value, as in team=search");
        Ok(Self { agents, label })
    }

    pub fn selector(&self) -> Selector {
        let agents = self.agents.iter().map(|id| Selector::agent(id));
        Selector(agents.chain(self.label.as_deref().map(Selector::label)).collect())
    }

    /// For a target of which nothing is known.
    pub fn not_found(&self) -> String {
        let what = match &self.label {
            Some(label) => format!("the label {label:?}"),
            None => format!(
                "the agent {}",
                Vec::from_iter(self.agents.iter().map(|id| format!("{id:?}"))).join(" or ")
            ),
        };
        format!("nothing is stored about {what}; a name must match exactly")
    }
}

/// An `agent_id` and a `session_id`.
pub type SessionId = (String, String);

/// What history has of a target.
#[derive(Default)]
pub struct Found {
    pub sessions: BTreeSet<SessionId>,
    /// Those that were named, and those of the sessions. MCP calls have no session, and go by this.
    agents: BTreeSet<String>,
    /// In the order in which to delete: after a failure, what is left can still be found.
    tables: Vec<Table>,
    selector: Selector,
}

impl Found {
    /// Selects the target, and also its sessions that no longer have its label or are deeper sub-agents.
    pub fn selector(&self) -> Selector {
        let sessions = self.sessions.iter().map(|(agent, session)| Selector::session(agent, session));
        Selector(self.selector.0.iter().copied().chain(sessions).collect())
    }
}

struct Table {
    name: String,
    columns: Vec<String>,
}

impl Table {
    fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name == column)
    }
}

#[derive(Deserialize)]
struct Row {
    agent_id: String,
    session_id: Option<String>,
    parent_agent_id: Option<String>,
}

impl Row {
    fn id(self) -> SessionId {
        (self.agent_id, self.session_id.unwrap_or_default())
    }
}

impl Store {
    /// It reads every table.
    pub async fn find(&self, target: &Target) -> Result<Found> {
        let (tables, mut sessions) = (self.tables().await?, BTreeSet::new());
        for table in tables.iter().filter(|table| table.has("session_id")) {
            sessions.extend(
                self.rows_of(&table.name, "agent_id", &target.agents).await?.into_iter().map(Row::id),
            );
            // In SQLite, only this table's view has the labels.
            let is_reports = table.name == "report_log" && !table.has("labels");
            if target.label.is_some() && (table.has("labels") || is_reports) {
                let source = if is_reports { "reports" } else { &table.name };
                let sql =
                    Sql::select("DISTINCT agent_id, session_id", source).and(self.has_label(), &target.label);
                sessions.extend(self.select(sql).await?.into_iter().map(Row::id));
            }
        }
        self.add_sub_agents(&tables, &target.agents, &mut sessions).await?;
        let agents = sessions.iter().map(|(agent, _)| agent).chain(&target.agents).cloned().collect();
        Ok(Found { sessions, agents, tables, selector: target.selector() })
    }

    /// An id such as `researcher` may serve several parents, so a session goes only with its own: one with the
    /// same `session_id`, or one that has no session left.
    async fn add_sub_agents(
        &self,
        tables: &[Table],
        named: &[String],
        sessions: &mut BTreeSet<SessionId>,
    ) -> Result<()> {
        let mut parents = named.to_vec();
        while !parents.is_empty() {
            let (mut children, mut staying) = (Vec::new(), BTreeSet::new());
            for table in tables.iter().filter(|table| table.has("parent_agent_id") && table.has("session_id"))
            {
                children.extend(self.rows_of(&table.name, "parent_agent_id", &parents).await?);
                let own = self.rows_of(&table.name, "agent_id", &parents).await?.into_iter().map(Row::id);
                staying.extend(own.filter(|id| !sessions.contains(id)).map(|(agent, _)| agent));
            }
            let mut added = BTreeSet::new();
            for mut child in children {
                let (parent, id) = (child.parent_agent_id.take().unwrap_or_default(), child.id());
                let goes = !staying.contains(&parent) || sessions.contains(&(parent, id.1.clone()));
                if goes && sessions.insert(id.clone()) {
                    added.insert(id.0);
                }
            }
            parents = Vec::from_iter(added);
        }
        Ok(())
    }

    /// The sessions whose `column` is one of `ids`.
    async fn rows_of(&self, table: &str, column: &str, ids: &[String]) -> Result<Vec<Row>> {
        let parent = if column == "agent_id" { "" } else { ", parent_agent_id" };
        let mut rows = Vec::new();
        for ids in ids.chunks(IDS_AT_ONCE) {
            let sql = Sql::select(&format!("DISTINCT agent_id, session_id{parent}"), table)
                .then(&format!("AND {column} IN ({})", vec!["?"; ids.len()].join(", ")));
            rows.extend(self.select(Sql { values: ids.iter().map(Bound::from).collect(), ..sql }).await?);
        }
        Ok(rows)
    }

    async fn tables(&self) -> Result<Vec<Table>> {
        #[derive(Deserialize)]
        struct Column {
            owner: String,
            name: String,
        }
        let sql = match self {
            Self::Absent => return Ok(Vec::new()),
            Self::Sqlite(_) => {
                Sql::select("t.name AS owner, c.name AS name", "sqlite_schema t, pragma_table_info(t.name) c")
                    .then("AND t.type = 'table' AND t.name GLOB '*_log'")
            }
            // The database may also hold tables of the user's own.
            Self::ClickHouse(_) => Sql::select("table AS owner, name", "system.columns").then(&format!(
                "AND database = currentDatabase() AND table IN ('{}')",
                Vec::from_iter(Ddl::tables()).join("', '")
            )),
        };
        let mut columns = BTreeMap::<_, Vec<_>>::new();
        for Column { owner, name } in self.select(sql).await? {
            columns.entry(owner).or_default().push(name);
        }
        let mut tables = Vec::from_iter(columns.into_iter().map(|(name, columns)| Table { name, columns }));
        tables.sort_by_key(|table| {
            (table.name == "report_log", table.has("parent_agent_id"), table.has("labels"))
        });
        Ok(tables)
    }

    /// How many reports and MCP calls deleting would remove.
    pub async fn count_found(&self, found: &Found) -> Result<[u64; 2]> {
        #[derive(Deserialize)]
        struct Count {
            found: u64,
        }
        let mut counts = [0; 2];
        for (count, (table, view)) in
            counts.iter_mut().zip([("report_log", "reports"), ("mcp_log", "mcp_calls")])
        {
            let Some(table) = found.tables.iter().find(|known| known.name == table) else { continue };
            let all = || Sql::select("count(*) AS found", view);
            let queries = match self {
                Self::ClickHouse(_) => Vec::from_iter(
                    found.in_clickhouse(table).iter().map(|rows| all().then(&format!("AND {rows}"))),
                ),
                _ => Vec::from_iter(found.in_sqlite(table).map(|(rows, list)| all().and(rows, [&list]))),
            };
            for sql in queries {
                *count += self.select_one::<Count>(sql).await?.found;
            }
        }
        Ok(counts)
    }
}
