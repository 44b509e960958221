//! ClickHouse: its migrations, its retention, and the rows that we write.

use std::time::Duration;

use anyhow::{Context as _, Result};
use clickhouse::sql::Identifier;
use clickhouse::{Client, Row, RowOwned, RowWrite};
use serde::Serialize;

use super::NewerSchema;
use crate::codec::json;
use crate::config;
use crate::observe::Snapshot;
use crate::report::Report;
use crate::units::Timestamp;

/// Append only: one that has been released never changes.
const MIGRATIONS: &[&str] = &[include_str!("../../schemas/clickhouse/0001_history.sql")];

const REPORT_TABLES: &[&str] = &["report_log"];
const SUMMARY_TABLES: &[&str] = &["trigger_log", "compaction_log", "session_log", "stats_log"];

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct ClickHouse {
    /// For the one statement that runs before the database exists.
    server: Client,
    client: Client,
    database: String,
}

impl ClickHouse {
    pub fn new(settings: &config::ClickHouse) -> Option<Self> {
        let mut server = Client::default().with_url(settings.url.as_ref()?);
        if let Some(user) = &settings.user {
            server = server.with_user(user);
        }
        if let Some(password) = &settings.password {
            server = server.with_password(&password.0);
        }
        let client = server
            .clone()
            .with_database(&settings.database)
            // An insert that has returned must be on disk, since its offsets are committed next.
            .with_setting("async_insert", "0")
            // A long backlog spans many days.
            .with_setting("max_partitions_per_insert_block", "0");
        Some(Self { server, client, database: settings.database.clone() })
    }

    /// Needs no lock: every statement is idempotent, and a version is recorded after all of its own.
    pub async fn migrate(&self, retention: config::History) -> Result<()> {
        within_time(async {
            let exists = self.server.query("SELECT count() FROM system.databases WHERE name = ?");
            if exists.bind(&self.database).fetch_one::<u64>().await? == 0 {
                self.server.query("CREATE DATABASE IF NOT EXISTS ?").bind(Identifier(&self.database)).execute().await?;
            }
            let ledger = "CREATE TABLE IF NOT EXISTS schema_migrations (version UInt32, applied_at DateTime DEFAULT now()) \
                          ENGINE = ReplacingMergeTree ORDER BY version";
            self.client.query(ledger).execute().await?;
            let found = self.client.query("SELECT max(version) FROM schema_migrations").fetch_one::<u32>().await? as usize;
            if found > MIGRATIONS.len() {
                let store = format!("the ClickHouse database {}", self.database);
                return Err(NewerSchema { store, found, known: MIGRATIONS.len() }.into());
            }
            for (version, migration) in (1_u32..).zip(MIGRATIONS).skip(found) {
                for statement in migration.split(";\n").filter(|statement| !statement.trim().is_empty()) {
                    self.client.query_raw(statement).execute().await.with_context(|| format!("migration {version}"))?;
                }
                self.client.query("INSERT INTO schema_migrations (version) SELECT ?").bind(version).execute().await?;
                tracing::info!(database = self.database, version, "migrated ClickHouse");
            }
            self.retain(REPORT_TABLES, retention.retention_days.get()).await?;
            self.retain(SUMMARY_TABLES, retention.summary_retention_days.get()).await
        })
        .await
    }

    /// Changing a TTL reads every part, so it is left alone when it is right.
    async fn retain(&self, tables: &[&str], days: u32) -> Result<()> {
        let ttl = format!("TTL toDateTime(recorded_at) + toIntervalDay({days})");
        for table in tables {
            let query =
                self.client.query("SELECT engine_full FROM system.tables WHERE database = ? AND name = ?");
            if !query.bind(&self.database).bind(table).fetch_one::<String>().await?.contains(&ttl) {
                let alter = self.client.query(&format!("ALTER TABLE {table} MODIFY {ttl}"));
                alter.with_setting("alter_sync", "0").execute().await?;
            }
        }
        Ok(())
    }

    /// Safe to repeat, in whole or in part.
    #[tracing::instrument(name = "store", skip_all, fields(reports = reports.len()))]
    pub async fn store(&self, reports: &[(Timestamp, Report)]) -> Result<()> {
        self.insert("report_log", reports.iter().map(|(arrival, report)| ReportRow::new(*arrival, report)))
            .await
    }

    pub async fn store_stats(&self, instance: &str, stats: Snapshot) -> Result<()> {
        let row = StatsRow {
            recorded_at: stats.timestamp.0,
            instance: instance.to_owned(),
            started_at: stats.started_at.0,
            sessions: stats.sessions,
            lag: stats.lag,
            counters: stats.counters,
        };
        self.insert("stats_log", [row]).await
    }

    async fn insert<T: RowOwned + RowWrite>(
        &self,
        table: &str,
        rows: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        within_time(async {
            let mut insert = self.client.insert::<T>(table).await?;
            for row in rows {
                insert.write(&row).await?;
            }
            Ok(insert.end().await?)
        })
        .await
    }
}

async fn within_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, work).await.context("no answer in time")?
}

#[derive(Row, Serialize)]
struct StatsRow {
    recorded_at: i64,
    instance: String,
    started_at: i64,
    sessions: u64,
    lag: u64,
    counters: Vec<(&'static str, u64)>,
}

#[derive(Row, Serialize)]
struct ReportRow {
    recorded_at: i64,
    timestamp: i64,
    report_id: String,
    sequence: u32,
    cause: &'static str,
    agent_id: String,
    session_id: String,
    agent_name: String,
    parent_agent_id: String,
    labels: Vec<(String, String)>,
    policy: String,
    mode: &'static str,
    revision: String,
    health_score: f64,
    status: &'static str,
    limiting_signal: &'static str,
    model: String,
    context_window: u64,
    tokens: u64,
    projected_tokens: u64,
    generation: u32,
    triggers: u8,
    compacted: bool,
    closed: bool,
    report: String,
}

impl ReportRow {
    fn new(arrival: Timestamp, report: &Report) -> Self {
        let or_empty = |text: &Option<String>| text.clone().unwrap_or_default();
        Self {
            recorded_at: arrival.0,
            timestamp: report.timestamp.0,
            report_id: report.report_id.clone(),
            sequence: report.sequence,
            cause: report.cause.as_str(),
            agent_id: report.agent_id.clone(),
            session_id: or_empty(&report.session_id),
            agent_name: or_empty(&report.agent_name),
            parent_agent_id: or_empty(&report.parent_agent_id),
            labels: report.labels.clone().into_iter().collect(),
            policy: report.policy.name.clone(),
            mode: report.policy.mode.as_str(),
            revision: report.policy.revision.clone(),
            health_score: report.health_score,
            status: report.status.as_str(),
            limiting_signal: report.limiting_signal.map_or("", |signal| signal.as_str()),
            model: or_empty(&report.model.name),
            context_window: report.model.context_window.0,
            tokens: report.context.tokens.0,
            projected_tokens: report.context.projected_tokens.0,
            generation: report.context.generation,
            triggers: report.triggers().count() as u8,
            compacted: report.compaction.is_some(),
            closed: report.session.is_some(),
            report: json::print(report),
        }
    }
}
