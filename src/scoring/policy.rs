//! Which sessions have their advice enforced, and under what budget.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::labels::Labels;
use crate::domain::report::{Mode, Signal};
use crate::domain::units::{Timestamp, Tokens, hash};
use crate::scoring::models;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub name: String,
    #[serde(default, rename = "match")]
    pub scope: Scope,
    #[serde(default)]
    pub mode: Mode,
    /// The share of sessions that are enforced. The rest are the control group.
    pub percent: Option<f64>,
    /// Stands in for the model's window where it is smaller.
    pub budget_tokens: Option<Tokens>,
    pub lead_calls: Option<f64>,
    /// Whether advice to compact because it pays triggers. Otherwise it is only listed.
    #[serde(default)]
    pub cost_advice: bool,
    #[serde(default)]
    pub mute: Vec<Mute>,
}

/// A signal whose advice doesn't trigger.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
pub struct Mute {
    signal: Signal,
    until: Option<Timestamp>,
}

impl TryFrom<Value> for Mute {
    type Error = String;

    /// From a signal's name, or a table.
    fn try_from(given: Value) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a signal, or a table with `signal` and `until`")]
        struct Table {
            signal: Signal,
            until: Option<Value>,
        }
        if let Value::String(name) = given {
            return Ok(Self { signal: name.try_into()?, until: None });
        }
        let Table { signal, until } = Table::deserialize(given).map_err(|why| why.to_string())?;
        let until = until.map(|time| {
            // TOML hands over a time that isn't in quotes as a table of one string.
            let time = time.as_object().and_then(|table| table.values().next()).unwrap_or(&time);
            let text = time.as_str().map_or_else(|| time.to_string(), str::to_owned);
            text.parse().map_err(|why| format!("until: {why}"))
        });
        Ok(Self { signal, until: until.transpose()? })
    }
}

/// Every part that is given must fit.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    #[serde(default)]
    pub labels: Labels,
    pub agent_name: Option<String>,
    pub model: Option<String>,
}

impl Scope {
    pub fn covers(&self, labels: &Labels, agent_name: Option<&str>, model: Option<&str>) -> bool {
        let labelled = |(key, value)| labels.get(key) == Some(value);
        let named = |wanted: &str| agent_name == Some(wanted);
        let running = |wanted: &str| model.is_some_and(|model| models::same(wanted, model));
        self.labels.iter().all(labelled)
            && self.agent_name.as_deref().is_none_or(named)
            && self.model.as_deref().is_none_or(running)
    }
}

impl Policy {
    /// A session's draw never changes, so raising `percent` only adds sessions.
    pub fn mode_for(&self, session: u64) -> Mode {
        let Some(percent) = self.percent else {
            return self.mode;
        };
        let draw = (hash(&self.name) ^ session) % 10_000;
        if (draw as f64) < percent * 100.0 { self.mode } else { Mode::Observe }
    }

    pub fn mutes(&self, signal: Signal, now: Timestamp) -> bool {
        self.mute.iter().any(|mute| mute.signal == signal && mute.until.is_none_or(|until| now < until))
    }

    pub fn check(&self) -> Result<(), String> {
        let problem = if self.percent.is_some_and(|p| !(0.0..=100.0).contains(&p)) {
            "percent must be from 0 to 100"
        } else if self.budget_tokens == Some(Tokens::ZERO) {
            "budget_tokens must be above 0"
        } else if self.lead_calls.is_some_and(|n| !(n.is_finite() && n > 0.0)) {
            "lead_calls must be above 0"
        } else {
            return Ok(());
        };
        Err(format!("policy {:?}: {problem}", self.name))
    }
}
