//! The statements that make a ClickHouse database, for the daemon to run or a person to review.

use crate::config;

/// Append only: one that has been released never changes.
const MIGRATIONS: &[&str] = &[include_str!("../../schemas/clickhouse/0001_history.sql")];

const REPORT_TABLES: &[&str] = &["report_log", "agent_log", "mcp_log"];
const SUMMARY_TABLES: &[&str] =
    &["trigger_log", "result_log", "compaction_log", "session_log", "tool_log", "stats_log"];

#[derive(Clone)]
pub struct Ddl {
    pub(super) database: String,
    cluster: Option<String>,
}

impl Ddl {
    pub const VERSION: usize = MIGRATIONS.len();

    pub fn new(settings: &config::ClickHouse) -> Self {
        Self { database: settings.database.clone(), cluster: settings.cluster.clone() }
    }

    /// All that a new database needs, in order.
    pub fn script(&self, retention: config::History) -> Vec<String> {
        let start =
            [self.create_database(), format!("USE {}", quoted(&self.database, '`')), self.create_ledger()];
        let migrations = (1..=Self::VERSION).flat_map(|version| self.migration(version));
        let lifetimes =
            Self::lifetimes(retention).map(|(table, ttl)| format!("ALTER TABLE {table} MODIFY {ttl}"));
        start.into_iter().chain(migrations).chain(lifetimes).collect()
    }

    /// A replicated database passes later statements on to its replicas by itself.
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
        self.with_engine(
            "CREATE TABLE IF NOT EXISTS schema_migrations (version UInt32, applied_at DateTime DEFAULT now()) \
             ENGINE = ReplacingMergeTree ORDER BY version",
        )
    }

    /// Versions count from 1. The last statement records that the others have run.
    pub(super) fn migration(&self, version: usize) -> Vec<String> {
        let statements = MIGRATIONS[version - 1].split(";\n").map(str::trim).filter(|text| !text.is_empty());
        let record = format!("INSERT INTO schema_migrations (version) SELECT {version}");
        statements.map(|statement| self.with_engine(statement)).chain([record]).collect()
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

    fn with_engine(&self, statement: &str) -> String {
        match self.cluster {
            Some(_) => statement.replace("ENGINE = ", "ENGINE = Replicated"),
            None => statement.to_owned(),
        }
    }
}

fn quoted(text: &str, quote: char) -> String {
    format!("{quote}{}{quote}", text.replace('\\', "\\\\").replace(quote, &format!("\\{quote}")))
}
