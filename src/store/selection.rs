//! Which rows a query is about, and which page of them.

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;
use super::sql::Sql;
use crate::domain::report::Status;
use crate::domain::string_enum;
use crate::domain::units::Timestamp;
use crate::formats::codec::json;

const PAGE: usize = 100;
const HOUR_MILLIS: i64 = 3_600_000;

#[derive(Debug, Clone, Default)]
pub struct Selection {
    pub agent_id: Option<String>,
    /// Empty text is the session of events that name none.
    pub session_id: Option<String>,
    pub parent_agent_id: Option<String>,
    pub parent_session_id: Option<String>,
    pub agent_name: Option<String>,
    pub model: Option<String>,
    /// Each is `key=value`, and all must match.
    pub labels: Vec<String>,
    pub search: Option<String>,
    /// Any may match.
    pub statuses: Vec<Status>,
    pub state: State,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub sort: Sort,
    pub trigger_sort: TriggerSort,
    pub by: Grouping,
    /// A share of the sessions, above 0 and at most 1.
    pub sample: Option<f64>,
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

string_enum! {
    #[derive(Default)]
    pub enum State {
        #[default]
        Live,
        Idle,
        Ended,
        All,
    }
}

string_enum! {
    /// What sessions, or groups of them, are ranked by. The worst, the dearest or the latest comes first.
    #[derive(Default)]
    pub enum Sort {
        #[default]
        HealthScore,
        LowestScore,
        CostUsd,
        CacheMissUsd,
        SeenAt,
    }
}

string_enum! {
    #[derive(Default)]
    pub enum TriggerSort {
        #[default]
        RecordedAt,
        Timestamp,
    }
}

#[derive(Debug, Clone, Default)]
pub enum Grouping {
    #[default]
    Model,
    AgentName,
    /// By the value of the label with this key.
    Label(String),
}

impl Grouping {
    /// What a summary calls it.
    pub fn short_name(&self) -> String {
        match self {
            Self::Label(key) if key == "team" || key == "project" => key.clone(),
            other => other.to_string(),
        }
    }

    /// The SQL for a row's group, and the value of its `?` if it has one.
    pub(super) fn column(&self, store: &Store) -> (String, Option<&String>) {
        match self {
            Self::Label(key) => (store.value_of_label("?"), Some(key)),
            column => (column.to_string(), None),
        }
    }
}

impl std::fmt::Display for Grouping {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Model => f.write_str("model"),
            Self::AgentName => f.write_str("agent_name"),
            Self::Label(key) => write!(f, "label:{key}"),
        }
    }
}

impl std::str::FromStr for Grouping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("label:")) {
            ("model", _) => Ok(Self::Model),
            ("agent_name", _) => Ok(Self::AgentName),
            (_, Some(key)) => Ok(Self::Label(key.to_owned())),
            _ => Err("expected model, agent_name or label:KEY, such as label:team".into()),
        }
    }
}

/// The asker's mistake, where any other error is the store's.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadSelection(pub String);

#[derive(Debug, thiserror::Error)]
#[error("there is no report for {0}")]
pub struct NoSuchAgent(String);

impl NoSuchAgent {
    pub(super) fn of(which: &Selection) -> Self {
        let session = which.session_id.as_ref().map(|id| format!(" in session {id:?}")).unwrap_or_default();
        Self(format!("agent {:?}{session}", which.agent_id.as_deref().unwrap_or_default()))
    }
}

impl Selection {
    /// Adds the conditions on who an agent is.
    pub(super) fn narrow(&self, sql: Sql, store: &Store) -> Sql {
        let found = ["agent_id", "session_id", "agent_name"]
            .map(|name| format!("instr(lower({name}), lower(?)) > 0"));
        sql.and("agent_id = ?", &self.agent_id)
            .and("session_id = ?", &self.session_id)
            .and("parent_agent_id = ?", &self.parent_agent_id)
            .and("agent_name = ?", &self.agent_name)
            .and("model = ?", &self.model)
            .and(store.has_label(), &self.labels)
            .and(&found.join(" OR "), &self.search)
    }

    /// As `narrow`, and takes the range as one of event times.
    pub(super) fn by_event_time(&self, sql: Sql, store: &Store) -> Sql {
        self.narrow(sql, store).and("timestamp >= ?", self.since).and("timestamp < ?", self.until)
    }

    /// Widens the range, since usage is kept by the hour.
    pub fn in_whole_hours(&self) -> Self {
        let start_of_hour = |millis: i64| Timestamp(millis - millis % HOUR_MILLIS);
        Self {
            since: self.since.map(|since| start_of_hour(since.0)),
            until: self.until.map(|until| start_of_hour(until.0 + HOUR_MILLIS - 1)),
            ..self.clone()
        }
    }

    pub(super) fn page_size(&self) -> usize {
        self.limit.unwrap_or(PAGE)
    }

    /// The keys of the last row of the page before.
    pub(super) fn after<Keys: DeserializeOwned>(&self) -> Result<Option<Keys>, BadSelection> {
        let read = |cursor| serde_json::from_slice(&URL_SAFE_NO_PAD.decode(cursor).ok()?).ok();
        let bad = || BadSelection("cursor: expected a next_cursor from this route".into());
        self.cursor.as_ref().map(|cursor| read(cursor).ok_or_else(bad)).transpose()
    }

    /// Cuts `rows` down to a page. Returns the cursor of the next, if there is one.
    pub(super) fn cut<T, Keys: Serialize>(
        &self,
        rows: &mut Vec<T>,
        keys: impl Fn(&T) -> Keys,
    ) -> Option<String> {
        let more = rows.len() > self.page_size();
        rows.truncate(self.page_size());
        rows.last().filter(|_| more).map(|last| URL_SAFE_NO_PAD.encode(json::print(&keys(last))))
    }
}
