//! One way to ask either store. Their views match, so each query is written once, in SQL that both read.

use anyhow::{Context as _, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Call, ClickHouse, SqliteReader};
use crate::config::Config;
use crate::domain::units::Timestamp;

/// One row, as ClickHouse prints it in JSON.
pub(super) type Columns = serde_json::Map<String, Value>;

#[derive(Clone)]
pub enum Store {
    ClickHouse(Box<ClickHouse>),
    Sqlite(SqliteReader),
    /// On Kafka without ClickHouse.
    Absent,
}

impl Store {
    /// Standalone, the daemon must have opened its file first.
    pub fn of(config: &Config) -> Result<Self> {
        if config.kafka.brokers().is_none() {
            return SqliteReader::beside_daemon(&config.standalone.path).map(Self::Sqlite);
        }
        Ok(ClickHouse::new(&config.clickhouse)?.map_or(Self::Absent, |store| Self::ClickHouse(store.into())))
    }

    pub(super) async fn select<T: DeserializeOwned>(&self, sql: Sql) -> Result<Vec<T>> {
        let rows = match self {
            Self::ClickHouse(store) => store.select(sql).await.context("can't read from ClickHouse")?,
            Self::Sqlite(store) => store.select(sql).await.context("can't read from SQLite")?,
            Self::Absent => bail!("no history is kept: set clickhouse.url"),
        };
        let typed = |mut row: Columns| {
            // The stores keep a missing name as empty text.
            row.values_mut().filter(|value| *value == "").for_each(|value| *value = Value::Null);
            Ok(serde_json::from_value(row.into())?)
        };
        rows.into_iter().map(typed).collect()
    }

    /// For an aggregate, which always has a row.
    pub(super) async fn select_one<T: DeserializeOwned>(&self, sql: Sql) -> Result<T> {
        self.select(sql).await?.pop().context("the store gave no answer")
    }

    pub(super) async fn store_calls(&self, calls: Vec<Call>) -> Result<()> {
        match self {
            Self::ClickHouse(store) => store.store_calls(calls).await,
            Self::Sqlite(store) => store.store_calls(calls).await,
            Self::Absent => Ok(()),
        }
    }

    /// Each report's arrival, once. A repeat has the same arrival, so no two days need merging.
    pub(super) fn arrivals(&self) -> &'static str {
        match self {
            Self::Sqlite(_) => "report_log",
            _ => {
                "(SELECT recorded_at FROM report_log FINAL SETTINGS do_not_merge_across_partitions_select_final = 1)"
            }
        }
    }

    /// A condition that takes `key=value`, with no spaces around either.
    pub(super) fn has_label(&self) -> &'static str {
        match self {
            Self::Sqlite(_) => {
                "EXISTS (SELECT 1 FROM json_each(labels) WHERE trim(key) || '=' || trim(value) = ?)"
            }
            _ => "mapExists((key, value) -> trim(key) || '=' || trim(value) = ?, labels)",
        }
    }

    /// The value of the label whose key is the SQL expression `key`, or empty text.
    pub(super) fn value_of_label(&self, key: &str) -> String {
        match self {
            Self::Sqlite(_) => format!("ifnull((SELECT value FROM json_each(labels) WHERE key = {key}), '')"),
            _ => format!("labels[{key}]"),
        }
    }
}

/// A statement. Users' text reaches it only as a bound value.
#[derive(Debug, Clone)]
pub(super) struct Sql {
    pub text: String,
    pub values: Vec<Bound>,
}

#[derive(Debug, Clone)]
pub(super) enum Bound {
    Text(String),
    Integer(i64),
    Real(f64),
    Time(Timestamp),
}

impl From<&String> for Bound {
    fn from(text: &String) -> Self {
        Self::Text(text.clone())
    }
}

impl From<Timestamp> for Bound {
    fn from(time: Timestamp) -> Self {
        Self::Time(time)
    }
}

impl Sql {
    /// `SELECT … FROM …`, ready for conditions.
    pub fn select(columns: &str, source: &str) -> Self {
        Self { text: format!("SELECT {columns} FROM {source} WHERE 1"), values: Vec::new() }
    }

    pub fn then(mut self, clause: &str) -> Self {
        self.text = format!("{} {clause}", self.text);
        self
    }

    /// Gives a value to a `?` that comes before all those that have one.
    pub fn bind_first(mut self, value: impl Into<Bound>) -> Self {
        self.values.insert(0, value.into());
        self
    }

    /// Adds `condition`, with a value for each of its `?`s in turn.
    pub fn and_with(mut self, condition: &str, values: impl IntoIterator<Item = Bound>) -> Self {
        self.values.extend(values);
        self.then(&format!("AND ({condition})"))
    }

    /// Adds `condition` once for each of `values`, which stands for every `?` in it.
    pub fn and(mut self, condition: &str, values: impl IntoIterator<Item = impl Into<Bound>>) -> Self {
        for value in values {
            self =
                self.and_with(condition, std::iter::repeat_n(value.into(), condition.matches('?').count()));
        }
        self
    }

    /// Orders by `keys`, and goes on from the row whose keys are `after`. It asks for one row more
    /// than `limit`, to learn whether there is another page.
    pub fn page<const N: usize>(
        mut self,
        keys: [&str; N],
        order: Order,
        after: Option<[Bound; N]>,
        limit: usize,
    ) -> Self {
        let (beyond, direction) = match order {
            Order::Rising => ('>', "ASC"),
            Order::Falling => ('<', "DESC"),
        };
        if let Some(after) = after {
            // The first key's bound stands alone, where an index can serve it.
            let is_beyond = keys.iter().rev().fold("0".to_owned(), |rest, key| {
                format!("{key} {beyond}= ? AND ({key} {beyond} ? OR {rest})")
            });
            self = self.and_with(&is_beyond, after.into_iter().flat_map(|value| [value.clone(), value]));
        }
        let keys = keys.map(|key| format!("{key} {direction}")).join(", ");
        self.then(&format!("ORDER BY {keys} LIMIT {}", limit + 1))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Order {
    Rising,
    Falling,
}
