//! All the configuration that scoring depends on.

use std::sync::Arc;

use anyhow::{Context as _, bail};
use figment::providers::Serialized;
use serde::Deserialize;

use super::reload::Replacement;
use crate::domain::report::{AppliedPolicy, Mode, Signal};
use crate::domain::units::{Timestamp, hash};
use crate::scoring::context::Context;
use crate::scoring::fleet_metrics::{LabelSets, Metrics};
use crate::scoring::health::ScoringParams;
use crate::scoring::models::{CustomModel, Models};
use crate::scoring::policy::Policy;
use crate::scoring::settings::{Scoring, document};

/// Raise this with any change to the code that changes scores or advice.
const ENGINE_REVISION: u32 = 3;

pub struct Rules {
    pub scoring: Scoring,
    pub models: Models,
    pub label_sets: Arc<LabelSets>,
    pub(super) replacement: Replacement,
    /// Each with its revision. The last matches everything.
    policies: Vec<(Policy, String)>,
}

/// The parts of a configuration file that scoring reads.
#[derive(Deserialize)]
struct Sections {
    scoring: Scoring,
    metrics: Metrics,
    #[serde(default)]
    model: Vec<CustomModel>,
    #[serde(default)]
    policy: Vec<Policy>,
}

impl Rules {
    /// From the text of a configuration file. The daemon's sections are allowed, and left unread.
    pub fn from_toml(text: &str) -> anyhow::Result<Self> {
        const WITHOUT_DEFAULTS: [&str; 3] = ["instance", "model", "policy"];
        let (defaults, given) = (document::defaults(), document::parse(text).context("bad configuration")?);
        let is_known = |key: &str| defaults.contains(key) || WITHOUT_DEFAULTS.contains(&key);
        if let Some(key) = given.keys().find(|key| !is_known(key)) {
            bail!("bad setting {key}: there is no such section");
        }
        let merged = defaults.merge(Serialized::defaults(given));
        let Sections { scoring, metrics, model, policy } =
            merged.extract_lossy().map_err(document::describe)?;
        Self::new(scoring, &metrics, model, policy).map_err(anyhow::Error::msg)
    }

    pub fn new(
        scoring: Scoring,
        metrics: &Metrics,
        models: Vec<CustomModel>,
        policies: Vec<Policy>,
    ) -> Result<Self, String> {
        scoring.check()?;
        policies.iter().try_for_each(Policy::check)?;
        let revised = |policy: Policy| {
            let inputs = serde_json::json!([
                ENGINE_REVISION,
                scoring,
                models,
                policy.budget_tokens,
                policy.lead_calls,
                policy.cost_advice
            ]);
            let revision = format!("{:08x}", hash(&inputs.to_string()) >> 32);
            (policy, revision)
        };
        // Whoever lists a policy has chosen whom to act on, and the rest weren't chosen.
        let mode = if policies.is_empty() { Mode::Enforce } else { Mode::Observe };
        let fallback = Policy { name: "default".into(), mode, ..Policy::default() };
        let policies = policies.into_iter().chain([fallback]).map(revised).collect();
        let models = Models::new(models, scoring.unknown_model.clone(), scoring.catalog.as_deref())?;
        let label_sets = LabelSets::new(metrics)?.into();
        Ok(Self { scoring, models, label_sets, replacement: Replacement::default(), policies })
    }

    fn policy(&self, context: &Context) -> &(Policy, String) {
        let who = &context.identity;
        let covers = |(policy, _): &&(Policy, String)| {
            policy.scope.covers(&who.labels, who.agent_name.as_deref(), who.model.name.as_deref())
        };
        self.policies.iter().find(covers).expect("the last policy matches everything")
    }

    pub(super) fn mutes(&self, context: &Context, signal: Signal, now: Timestamp) -> bool {
        self.policy(context).0.mutes(signal, now)
    }

    pub(super) fn params(&self, context: &Context) -> ScoringParams<'_> {
        let (policy, _) = self.policy(context);
        ScoringParams {
            scoring: &self.scoring,
            models: &self.models,
            cost_advice: policy.cost_advice,
            model: self.models.resolve(&context.identity.model, policy.budget_tokens),
            lead_calls: policy.lead_calls.unwrap_or(self.scoring.size.lead_calls),
        }
    }

    pub(super) fn applied_policy(&self, context: &Context, session: u64) -> AppliedPolicy {
        let (policy, revision) = self.policy(context);
        AppliedPolicy {
            name: policy.name.clone(),
            mode: policy.mode_for(session),
            revision: revision.clone(),
        }
    }
}
