//! Which sessions have their advice enforced, and under what budget.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::labels::Labels;
use crate::domain::report::Mode;
use crate::domain::units::{Tokens, hash};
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
