//! ClickHouse: its migrations, its retention, and the rows that we write and read.

use std::time::Duration;

use anyhow::{Context as _, Result};
use clickhouse::{Client, Row, RowOwned, RowWrite};
use serde::Serialize;

use super::ddl::Replication;
use super::sql::{Bound, Columns, Sql};
use super::{Call, Ddl, NewerSchema, connection};
use crate::config;
use crate::domain::units::Timestamp;
use crate::formats::codec::ReceivedReport;
use crate::observe::Snapshot;

const TIMEOUT: Duration = Duration::from_secs(60);
/// A migration may read every report that is kept.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct ClickHouse {
    /// The server's address, without credentials.
    pub origin: String,
    /// For the statements that run before the database exists.
    server: Client,
    pub(super) client: Client,
    ddl: Ddl,
}

impl ClickHouse {
    /// None without `clickhouse.url`.
    pub fn new(settings: &config::ClickHouse) -> Result<Option<Self>> {
        let Some(url) = &settings.url else { return Ok(None) };
        let (server, origin) = connection::client(url, settings)?;
        let client = server
            .clone()
            .with_database(&settings.database)
            // An insert that has returned must be on disk, since its offsets are committed next.
            .with_setting("async_insert", "0")
            // On most replicas too. Tables that aren't replicated take no notice.
            .with_setting("insert_quorum", "auto")
            // A long backlog spans many days.
            .with_setting("max_partitions_per_insert_block", "0");
        Ok(Some(Self { origin, server, client, ddl: Ddl::new(settings) }))
    }

    /// The server's own version.
    pub async fn release(&self) -> Result<String> {
        Ok(self.server.query("SELECT version()").fetch_one().await?)
    }

    /// The free bytes on the server's default disk.
    pub async fn free_space(&self) -> Result<u64> {
        Ok(self.server.query("SELECT filesystemAvailable()").fetch_one().await?)
    }

    /// The last migration that has run, or 0. It fails if a later release has been here.
    pub async fn version(&self) -> Result<usize> {
        let Ddl { database, .. } = &self.ddl;
        let ledgers = "SELECT count() FROM system.tables WHERE database = ? AND name = 'schema_migrations'";
        if self.server.query(ledgers).bind(database).fetch_one::<u64>().await? == 0 {
            return Ok(0);
        }
        let found = self.client.query("SELECT max(version) FROM schema_migrations");
        let found = found.fetch_one::<u32>().await? as usize;
        if found > Ddl::VERSION {
            let store = format!("the ClickHouse database {database}");
            return Err(NewerSchema { store, found, known: Ddl::VERSION }.into());
        }
        Ok(found)
    }

    /// Needs no lock: every statement is idempotent, and a version is recorded after all of its own.
    /// With a schema that is current it only reads, so it needs no right to create.
    pub async fn migrate(&self, retention: config::History) -> Result<()> {
        let Ddl { database, .. } = &self.ddl;
        let (ddl, found) = within(TIMEOUT, async {
            let exists = self.server.query("SELECT count() FROM system.databases WHERE name = ?");
            if exists.bind(database).fetch_one::<u64>().await? == 0 {
                self.server.query_raw(&self.ddl.create_database()).execute().await?;
            }
            let found = self.version().await?;
            let ddl = Ddl { replication: self.replication().await?, ..self.ddl.clone() };
            if found == 0 {
                self.client.query_raw(&ddl.create_ledger()).execute().await?;
            }
            Ok((ddl, found))
        })
        .await?;
        for version in found + 1..=Ddl::VERSION {
            for statement in ddl.migration(version) {
                let run = async { Ok(self.client.query_raw(&statement).execute().await?) };
                within(MIGRATION_TIMEOUT, run).await.with_context(|| format!("migration {version}"))?;
            }
            tracing::info!(database, version, "migrated ClickHouse");
        }
        within(TIMEOUT, self.retain(&ddl, retention)).await
    }

    /// What the database allows, since an administrator may have made it with any engine.
    async fn replication(&self) -> Result<Replication> {
        let Ddl { database, cluster: Some(cluster), .. } = &self.ddl else { return Ok(Replication::None) };
        let engine = async |query| self.server.query(query).bind(database).fetch_optional::<String>().await;
        if engine("SELECT engine FROM system.databases WHERE name = ?").await?.as_deref()
            == Some("Replicated")
        {
            return Ok(Replication::ByDatabase);
        }
        let ledger = "SELECT engine FROM system.tables WHERE database = ? AND name = 'schema_migrations'";
        let obstacle = match engine(ledger).await? {
            Some(engine) if engine.starts_with("Replicated") => return Ok(Replication::OnCluster),
            Some(_) => "its tables were made without clickhouse.cluster",
            None => {
                let hosts = self.server.query("SELECT count() FROM system.clusters WHERE cluster = ?");
                if hosts.bind(cluster).fetch_one::<u64>().await? > 1 {
                    return Ok(Replication::OnCluster);
                }
                "the server knows no other host in clickhouse.cluster"
            }
        };
        tracing::warn!(database, cluster, "history isn't replicated: {obstacle}");
        Ok(Replication::None)
    }

    /// Changing a TTL reads every part, so it is left alone when it is right.
    async fn retain(&self, ddl: &Ddl, retention: config::History) -> Result<()> {
        for (table, ttl) in Ddl::lifetimes(retention) {
            let query =
                self.client.query("SELECT engine_full FROM system.tables WHERE database = ? AND name = ?");
            if !query.bind(&self.ddl.database).bind(table).fetch_one::<String>().await?.contains(&ttl) {
                let alter = self.client.query(&ddl.set_lifetime(table, &ttl));
                alter.with_setting("alter_sync", "0").execute().await?;
            }
        }
        Ok(())
    }

    pub(super) async fn select(&self, sql: Sql) -> Result<Vec<Columns>> {
        let mut query = self
            .client
            .query(&sql.text)
            .with_setting("date_time_output_format", "iso")
            .with_setting("output_format_json_quote_64bit_integers", "0");
        for value in sql.values {
            query = match value {
                Bound::Text(text) => query.bind(text),
                Bound::Integer(number) => query.bind(number),
                Bound::Real(number) => query.bind(number),
                // Text is read in the zone of the column that it is compared with, which is UTC.
                Bound::Time(time) => query.bind(time.to_string().replace('T', " ").replace('Z', "")),
            };
        }
        let rows = within(TIMEOUT, async { Ok(query.fetch_bytes("JSONEachRow")?.collect().await?) }).await?;
        Ok(serde_json::Deserializer::from_slice(&rows).into_iter().collect::<Result<_, _>>()?)
    }

    pub(super) async fn store_calls(&self, calls: Vec<Call>) -> Result<()> {
        self.insert("mcp_log", calls).await
    }

    /// Safe to repeat, in whole or in part, even after its sessions have been forgotten.
    #[tracing::instrument(name = "store", skip_all, fields(reports = reports.len()))]
    pub async fn store(&self, reports: &[(Timestamp, ReceivedReport)]) -> Result<()> {
        let reports = within(TIMEOUT, self.remembered(reports)).await?;
        self.insert("report_log", reports.map(|(arrival, report)| ReportRow::new(*arrival, report))).await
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

    pub(super) async fn insert<T: RowOwned + RowWrite>(
        &self,
        table: &str,
        rows: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        within(TIMEOUT, async {
            let mut insert = self.client.insert::<T>(table).await?;
            for row in rows {
                insert.write(&row).await?;
            }
            Ok(insert.end().await?)
        })
        .await
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await.context("no answer in time")?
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
    cause: String,
    agent_id: String,
    session_id: String,
    agent_name: String,
    parent_agent_id: String,
    labels: Vec<(String, String)>,
    policy: String,
    mode: String,
    revision: String,
    health_score: f64,
    status: String,
    limiting_signal: String,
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
    fn new(arrival: Timestamp, report: &ReceivedReport) -> Self {
        let or_empty = |text: &Option<String>| text.clone().unwrap_or_default();
        Self {
            recorded_at: arrival.0,
            timestamp: report.timestamp.0,
            report_id: report.report_id.clone(),
            sequence: report.sequence,
            cause: report.cause.clone(),
            agent_id: report.agent_id.clone(),
            session_id: or_empty(&report.session_id),
            agent_name: or_empty(&report.agent_name),
            parent_agent_id: or_empty(&report.parent_agent_id),
            labels: report.labels.iter().map(|(key, value)| (key.into(), value.into())).collect(),
            policy: report.policy.name.clone(),
            mode: report.policy.mode.clone(),
            revision: report.policy.revision.clone(),
            health_score: report.health_score,
            status: report.status.clone(),
            limiting_signal: or_empty(&report.limiting_signal),
            model: or_empty(&report.model.name),
            context_window: report.model.context_window.0,
            tokens: report.context.tokens.0,
            projected_tokens: report.context.projected_tokens.0,
            generation: report.context.generation,
            triggers: report.triggers().count() as u8,
            compacted: report.compaction.is_some(),
            closed: report.session.is_some(),
            report: report.json().to_owned(),
        }
    }
}
