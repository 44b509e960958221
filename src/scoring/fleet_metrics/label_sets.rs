//! A source is one combination of the labels that metrics may carry. This table bounds their number.

use std::sync::{Mutex, MutexGuard, PoisonError};

use schemars::JsonSchema;
use serde::Deserialize;

use super::Spend;
use crate::domain::limits::OTHER;
use crate::domain::report::{Signal, Status};
use crate::domain::units::Timestamp;
use crate::scoring::context::Identity;
use crate::scoring::settings::names;

/// The table is searched from end to end when a session starts.
const MOST_SOURCES: usize = 1000;
const ONE_FOR_EACH_AGENT: &[&str] = &["agent_id", "session_id", "parent_agent_id", "task_id", "trace_id"];
/// Labels that our metrics have already, or that Prometheus keeps for histograms and summaries.
const TAKEN: &[&str] = &["status", "signal", "cause", "le", "quantile"];

pub type ByStatus = [u64; Status::ALL.len()];
pub type BySignal = [u64; Signal::ALL.len()];

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    #[serde(deserialize_with = "names")]
    pub labels: Vec<String>,
    pub max_sources: usize,
}

#[derive(Debug, Clone, Default)]
pub struct LabelSet {
    pub values: Vec<String>,
    pub live: ByStatus,
    pub triggers: BySignal,
    pub spend: Spend,
    /// The arrival of its latest committed event.
    pub heard_at: Option<Timestamp>,
    /// The censuses that have sessions of it.
    pub(super) holders: usize,
}

/// Shared by all of a process's engines.
pub struct LabelSets {
    settings: Metrics,
    /// The first is `OTHER`.
    table: Mutex<Vec<LabelSet>>,
}

impl LabelSet {
    pub(super) fn clear_if_unused(&mut self) {
        if self.holders == 0 && self.values.iter().any(|value| value != OTHER) {
            *self = Self::default();
        }
    }
}

impl LabelSets {
    pub fn new(settings: &Metrics) -> Result<Self, String> {
        if !(1..=MOST_SOURCES).contains(&settings.max_sources) {
            return Err(format!("metrics.max_sources must be from 1 to {MOST_SOURCES}"));
        }
        let names = Vec::from_iter(settings.labels.iter().map(|label| spelling(label)));
        for (at, (label, name)) in settings.labels.iter().zip(&names).enumerate() {
            let fault = match name.as_str() {
                name if !name.starts_with(char::is_alphabetic) => "must start with a letter from a to z",
                name if ONE_FOR_EACH_AGENT.contains(&name) => "would make a series for each agent",
                name if TAKEN.contains(&name) => "is a name that the metrics use themselves",
                _ if names[..at].contains(name) => "has the same name as an earlier label",
                _ => continue,
            };
            return Err(format!("metrics.labels: {label:?} {fault}"));
        }
        let other = LabelSet { values: vec![OTHER.into(); names.len()], ..LabelSet::default() };
        Ok(Self { settings: settings.clone(), table: vec![other].into() })
    }

    /// The labels as metrics spell them, in the order of each source's values.
    pub fn names(&self) -> Vec<String> {
        self.settings.labels.iter().map(|label| spelling(label)).collect()
    }

    /// Those with a committed event.
    pub fn heard(&self) -> Vec<LabelSet> {
        self.lock().iter().filter(|source| source.heard_at.is_some()).cloned().collect()
    }

    /// Drops the sources that have no session left, and a label whose key and value are `forgotten`.
    pub fn forget(&self, forgotten: impl Fn(&str, &str) -> bool) {
        for source in self.lock().iter_mut() {
            if self.settings.labels.iter().zip(&source.values).any(|(key, value)| forgotten(key, value)) {
                source.clear_if_unused();
            }
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Vec<LabelSet>> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where `who` belongs in the table. A source that has gone silent is kept until its place is needed.
    pub(super) fn place(&self, table: &mut Vec<LabelSet>, who: &Identity) -> usize {
        let values = Vec::from_iter(self.settings.labels.iter().map(|label| value(label, who)));
        if let Some(known) = table.iter().position(|source| source.values == values) {
            return known;
        }
        if table.len() <= self.settings.max_sources {
            table.push(LabelSet::default());
        }
        let unused = (1..table.len()).filter(|at| table[*at].holders == 0);
        let Some(place) = unused.min_by_key(|at| table[*at].heard_at) else { return 0 };
        table[place] =
            LabelSet { values: values.into_iter().map(str::to_owned).collect(), ..LabelSet::default() };
        place
    }
}

fn value<'a>(label: &str, who: &'a Identity) -> &'a str {
    let field = match label {
        "model" => who.model.name.as_deref(),
        "agent_name" => who.agent_name.as_deref(),
        _ => None,
    };
    field.or_else(|| who.labels.get(label)).unwrap_or_default()
}

/// Prometheus allows only letters, digits and underscores in a label's name.
fn spelling(label: &str) -> String {
    label.replace(|it: char| !it.is_ascii_alphanumeric(), "_")
}
