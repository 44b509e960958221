//! A SQLite connection for queries and MCP calls, so that neither waits in the engine's queue.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, Result};
use rusqlite::types::{Value as SqlValue, ValueRef};
use rusqlite::{Connection, params, params_from_iter};
use serde_json::Value;

use super::sql::{Bound, Columns, Sql};
use super::{Call, FileKind};
use crate::domain::units::Timestamp;

const CALLS_FILE: FileKind = FileKind {
    application_id: *b"rotM",
    migrations: &[include_str!("../../schemas/sqlite/0001_mcp.sql")],
    // Our first release's, and context-rot-detection's.
    known_tables: &[("mcp_log", 1), ("health_checks", 0)],
    refusal: "it isn't a file of `rotwatch mcp`; name another",
};

#[derive(Clone)]
pub struct SqliteReader(Arc<Mutex<Connection>>);

impl SqliteReader {
    pub(super) fn beside_daemon(path: &Path) -> Result<Self> {
        let connection = Connection::open(path).with_context(|| format!("can't read {}", path.display()))?;
        Ok(Self(Arc::new(connection.into())))
    }

    /// A file of MCP calls alone, which any number of processes may share.
    pub fn for_calls(path: &Path) -> Result<Self> {
        let mut connection = Connection::open(path)?;
        CALLS_FILE.migrate(&mut connection, |transaction| {
            if transaction.table_exists(None, "service_calls")? {
                transaction.execute_batch(include_str!("../../schemas/sqlite/import_health_history.sql"))?;
            }
            Ok(())
        })?;
        Ok(Self(Arc::new(connection.into())))
    }

    pub(super) async fn select(&self, sql: Sql) -> Result<Vec<Columns>> {
        self.with_connection(move |connection| {
            let mut statement = connection.prepare_cached(&sql.text)?;
            let names = Vec::from_iter(statement.column_names().map(str::to_owned));
            let values = sql.values.into_iter().map(|value| match value {
                Bound::Text(text) => SqlValue::Text(text),
                Bound::Integer(number) | Bound::Time(Timestamp(number)) => SqlValue::Integer(number),
                Bound::Real(number) => SqlValue::Real(number),
            });
            let rows = statement.query_and_then(params_from_iter(values), |row| {
                let column =
                    |(at, name): (usize, &String)| Ok((name.clone(), as_json(name, row.get_ref(at)?)?));
                names.iter().enumerate().map(column).collect::<Result<Columns>>()
            })?;
            rows.collect()
        })
        .await
    }

    pub(super) async fn store_calls(&self, calls: Vec<Call>) -> Result<()> {
        self.with_connection(move |connection| {
            let transaction = connection.transaction()?;
            for call in calls {
                transaction
                    .prepare_cached("INSERT INTO mcp_log VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
                    .execute(params![
                        call.recorded_at,
                        call.position,
                        call.tool,
                        call.agent_id,
                        call.model,
                        call.duration_ms,
                        call.health_score,
                        call.status,
                        call.token_count.map(|count| count as i64),
                        call.token_percentage,
                        call.tool_calls_count,
                        call.session_duration_minutes,
                    ])?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }

    pub(super) async fn with_connection<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = Arc::clone(&self.0);
        tokio::task::spawn_blocking(move || work(&mut shared.lock().unwrap_or_else(PoisonError::into_inner)))
            .await?
    }
}

/// SQLite has no times, maps or flags, so a column's name says which it holds.
fn as_json(name: &str, value: ValueRef) -> Result<Value> {
    Ok(match (name, value) {
        (_, ValueRef::Null) => Value::Null,
        ("labels" | "counters", _) => serde_json::from_str(value.as_str()?)?,
        ("closed", ValueRef::Integer(flag)) => (flag != 0).into(),
        (_, ValueRef::Integer(millis)) if name == "timestamp" || name.ends_with("_at") => {
            Timestamp(millis).to_string().into()
        }
        (_, ValueRef::Integer(number)) => number.into(),
        (_, ValueRef::Real(number)) => number.into(),
        _ => value.as_str()?.into(),
    })
}
