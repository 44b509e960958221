//! Where reports and service stats are kept: ClickHouse beside Kafka, or SQLite standalone.

mod clickhouse;
pub mod role;
pub mod sqlite;

use std::time::Duration;

pub use clickhouse::ClickHouse;

pub const STATS_INTERVAL: Duration = Duration::from_secs(10);

/// A store was last used by a later release.
#[derive(Debug, thiserror::Error)]
#[error("{store} has schema version {found}, but this rotwatch knows only up to {known}: upgrade rotwatch")]
pub struct NewerSchema {
    store: String,
    found: usize,
    known: usize,
}
