//! Where reports and service stats are kept: ClickHouse beside Kafka, or SQLite standalone.

mod calls;
mod clickhouse;
mod connection;
mod ddl;
mod export;
mod file_kind;
mod fleet;
mod forget;
mod identity;
mod queries;
mod report_log;
mod scratch;
mod selection;
mod sessions;
mod sql;
pub mod sqlite;
mod sqlite_reader;
pub mod summary;
mod totals;

use std::time::Duration;

pub use calls::{Call, CallLog};
pub use clickhouse::ClickHouse;
pub use ddl::Ddl;
pub use file_kind::FileKind;
pub use forget::{Found, Target};
pub use identity::Identity;
pub use queries::StoredReport;
pub use report_log::{LogCursor, ReportLog, ReportPage};
pub use scratch::Scratch;
pub use selection::{BadSelection, Grouping, NoSuchAgent, Selection};
pub use sql::Store;
pub use sqlite_reader::SqliteReader;

pub const STATS_INTERVAL: Duration = Duration::from_secs(10);

/// A store was last used by a later release.
#[derive(Debug, thiserror::Error)]
#[error("{store} has schema version {found}, but this rotwatch knows only up to {known}: upgrade rotwatch")]
pub struct NewerSchema {
    store: String,
    found: usize,
    known: usize,
}
