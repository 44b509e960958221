//! The statements that make a ClickHouse database, for the daemon to run or a person to review.

use crate::config;

/// Append only: one that has been released never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("../../schemas/clickhouse/0001_history.sql"),
    concat!(
        include_str!("../../schemas/clickhouse/0002_upgrade.sql"),
        include_str!("../../schemas/clickhouse/0002_usage.sql")
    ),
];

const REPORT_TABLES: &[&str] = &["report_log", "agent_log", "mcp_log"];
const SUMMARY_TABLES: &[&str] = &[
    "trigger_log",
    "result_log",
    "compaction_log",
    "session_log",
    "tool_log",
    "usage_log",
    "stats_log",
    "forgotten_log",
];

/// How the tables come to be on every replica.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Replication {
    None,
    /// A database with the `Replicated` engine passes each statement on by itself.
    ByDatabase,
    /// In any other database, each statement must name the cluster.
    OnCluster,
}

#[derive(Clone)]
pub struct Ddl {
    pub(super) database: String,
    pub(super) cluster: Option<String>,
    pub(super) replication: Replication,
}

impl Ddl {
    pub const VERSION: usize = MIGRATIONS.len();

    pub fn new(settings: &config::ClickHouse) -> Self {
        let replication =
            if settings.cluster.is_some() { Replication::ByDatabase } else { Replication::None };
        Self { database: settings.database.clone(), cluster: settings.cluster.clone(), replication }
    }

    /// All that a new database needs, in order.
    pub fn script(&self, retention: config::History) -> Vec<String> {
        let start =
            [self.create_database(), format!("USE {}", quoted(&self.database, '`')), self.create_ledger()];
        let migrations = (1..=Self::VERSION).flat_map(|version| self.migration(version));
        let lifetimes = Self::lifetimes(retention).map(|(table, ttl)| self.set_lifetime(table, &ttl));
        start.into_iter().chain(migrations).chain(lifetimes).collect()
    }

    pub(super) fn create_database(&self) -> String {
        let replication = self.cluster.as_ref().map(|cluster| {
            let path = quoted(&format!("/clickhouse/databases/{}", self.database), '\'');
            format!(
                " ON CLUSTER {} ENGINE = Replicated({path}, '{{shard}}', '{{replica}}')",
                quoted(cluster, '`')
            )
        });
        format!(
            "CREATE DATABASE IF NOT EXISTS {}{}",
            quoted(&self.database, '`'),
            replication.unwrap_or_default()
        )
    }

    pub(super) fn create_ledger(&self) -> String {
        self.replicated(
            "CREATE TABLE IF NOT EXISTS schema_migrations (version UInt32, applied_at DateTime DEFAULT now()) \
             ENGINE = ReplacingMergeTree ORDER BY version",
        )
    }

    /// Versions count from 1. The last statement records that the others have run.
    pub(super) fn migration(&self, version: usize) -> Vec<String> {
        let statements = MIGRATIONS[version - 1].split(";\n").map(str::trim).filter(|text| !text.is_empty());
        let record = format!("INSERT INTO schema_migrations (version) SELECT {version}");
        statements.flat_map(populating).map(|statement| self.replicated(&statement)).chain([record]).collect()
    }

    pub(super) fn tables() -> impl Iterator<Item = &'static str> {
        REPORT_TABLES.iter().chain(SUMMARY_TABLES).copied().chain(["status_log"])
    }

    /// Each table's TTL clause, spelled as ClickHouse prints it.
    pub(super) fn lifetimes(retention: config::History) -> impl Iterator<Item = (&'static str, String)> {
        let (short, long) = (retention.retention_days, retention.summary_retention_days);
        let reports = REPORT_TABLES.iter().map(move |table| (*table, short.to_string()));
        let summaries = SUMMARY_TABLES.iter().map(move |table| (*table, long.to_string()));
        let statuses = ("status_log", format!("if(seconds = 60, {short}, {long})"));
        let all = reports.chain(summaries).chain([statuses]);
        all.map(|(table, days)| (table, format!("TTL toDateTime(recorded_at) + toIntervalDay({days})")))
    }

    pub(super) fn set_lifetime(&self, table: &str, ttl: &str) -> String {
        self.replicated(&format!("ALTER TABLE {table} MODIFY {ttl}"))
    }

    fn replicated(&self, statement: &str) -> String {
        if self.replication == Replication::None {
            return statement.to_owned();
        }
        let mut statement = statement.replace("ENGINE = ", "ENGINE = Replicated");
        if let (Replication::OnCluster, Some(cluster), Some(at)) =
            (self.replication, &self.cluster, end_of_name(&statement))
        {
            statement.insert_str(at, &format!(" ON CLUSTER {}", quoted(cluster, '`')));
        }
        statement
    }
}

/// ClickHouse refuses `POPULATE` on a view that writes `TO` a table, so it becomes an insert of its own.
fn populating(statement: &str) -> Vec<String> {
    let Some((view, query)) = statement.split_once(" POPULATE AS") else { return vec![statement.into()] };
    let table = view.rsplit(' ').next().unwrap_or_default();
    vec![format!("{view} AS{query}"), format!("INSERT INTO {table}{query}")]
}

/// Where the name of the table or view ends, in a statement that makes, changes or drops one.
fn end_of_name(statement: &str) -> Option<usize> {
    let mut words = statement.lines().filter(|line| !line.starts_with("--")).flat_map(str::split_whitespace);
    words.find(|word| ["TABLE", "VIEW"].contains(word))?;
    let name = words.find(|word| !["IF", "NOT", "EXISTS"].contains(word))?;
    Some(name.as_ptr().addr() - statement.as_ptr().addr() + name.len())
}

fn quoted(text: &str, quote: char) -> String {
    format!("{quote}{}{quote}", text.replace('\\', "\\\\").replace(quote, &format!("\\{quote}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_an_ordinary_database_every_definition_names_the_cluster_after_its_table() {
        let ddl =
            Ddl { database: "d".into(), cluster: Some("main".into()), replication: Replication::OnCluster };
        assert!(ddl.create_ledger().contains("EXISTS schema_migrations ON CLUSTER `main` (version"));
        assert_eq!(ddl.set_lifetime("t", "TTL x"), "ALTER TABLE t ON CLUSTER `main` MODIFY TTL x");
        assert!(ddl.migration(1)[1].contains("VIEW IF NOT EXISTS reports ON CLUSTER `main` AS"));
        for statement in (1..=Ddl::VERSION).flat_map(|version| ddl.migration(version)) {
            assert_ne!(statement.contains("INSERT INTO"), statement.contains(" ON CLUSTER "), "{statement}");
        }
    }
}
