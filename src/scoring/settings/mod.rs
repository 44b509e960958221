//! The figures that shape a score. `config/default.toml` has each one's value and origin.

pub mod document;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::units::Tokens;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scoring {
    pub window_seconds: u32,
    pub idle_seconds: u32,
    pub pause_seconds: u32,
    /// The text of a model catalog that is newer than the built-in one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub catalog: Option<String>,
    pub triggers: Triggers,
    pub size: Size,
    pub unknown_model: UnknownModel,
    pub capacity: Capacity,
    pub quality: Quality,
    pub inference: Inference,
    pub patterns: Patterns,
    pub headline: Headline,
    pub advice: Advice,
    pub eviction: Eviction,
    pub cost: Cost,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Triggers {
    pub expiry_seconds: u32,
    pub cooldown_seconds: u32,
    pub hysteresis: Share,
    pub quick_attempts: u32,
    pub least_gain: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Size {
    pub lead_calls: f64,
    pub least_step: Share,
    pub target: Share,
    pub fall: Share,
    pub least_fall_tokens: Tokens,
    pub refill_calls: u32,
    pub most_fixed_tokens: Tokens,
    pub export_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnknownModel {
    pub window: Tokens,
    pub onset: Tokens,
    pub danger_zone: Tokens,
    pub onset_share: Share,
    pub danger_share: Share,
    pub middle_loss: Share,
    pub base_accuracy: Share,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Capacity {
    pub utilization_weight: f64,
    pub retrieval_weight: f64,
    pub curve_exponent: f64,
    pub curve_depth: Share,
    pub least_retrieval: Share,
    pub tool_calls: [u32; 3],
    pub tool_points: [f64; 4],
    pub tool_penalties: [f64; 4],
    pub minutes: [f64; 3],
    pub minute_points: [f64; 4],
    pub middle_risk: [f64; 3],
    pub hallucination: [f64; 3],
    pub retrieval: [f64; 3],
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quality {
    pub density_weight: Share,
    pub contamination_weight: Share,
    pub freshness_weight: Share,
    pub similarity: Share,
    pub embedding_model: Option<String>,
    pub embedding_similarity: Share,
    pub least_tokens: Tokens,
    pub default_importance: Share,
    pub lifetime_seconds: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Inference {
    pub prompt_words: usize,
    pub results: usize,
    pub earlier_identifiers: usize,
    pub later_identifiers: usize,
    pub overlap: Share,
    pub mean_overlap: Share,
    pub working_steps: usize,
    pub new_steps: usize,
    pub used_identifiers: f64,
    pub word_weight: Share,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Patterns {
    pub utilization_threshold: Share,
    pub utilization_weight: Share,
    pub degradation_weight: Share,
    pub poisoning_weight: Share,
    pub important: Share,
    pub cycle_repeats: u32,
    pub poll_repeats: u32,
    pub wait_repeats: u32,
    pub wait_seconds: u32,
    pub persistent_errors: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Headline {
    pub length: Share,
    pub length_half_tokens: Tokens,
    pub onset: Share,
    pub danger_zone: Share,
    pub fatigue: Share,
    #[serde(rename = "loop")]
    pub looping: Share,
    pub poisoning: Share,
    pub contamination: Share,
    pub distraction: Share,
    pub inferred_distraction: Share,
    pub inferred_staleness: Share,
    pub most_inferred: Share,
    pub confusion: Share,
    pub clash: Share,
    pub staleness: Share,
    pub lost_in_middle: Share,
    pub material_tokens: Tokens,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Advice {
    pub contamination: Share,
    pub new_task: Share,
    pub distraction: Share,
    pub confusion: Share,
    pub staleness: Share,
    pub lost_in_middle: Share,
    pub least_tokens: Tokens,
    pub restate_share: Share,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Eviction {
    pub word_weight: Share,
    pub sought: f64,
    pub size_exponent: Share,
    pub echo: f64,
    pub echo_damping: f64,
    pub least_loss: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cost {
    pub cache_seconds: u32,
    pub least_miss_tokens: Tokens,
    pub summary_tokens: Tokens,
    pub restored_tokens: Tokens,
    pub reread_tokens: Tokens,
    pub payback: f64,
    pub mid_task_payback: f64,
}

impl Scoring {
    /// What a session's first compaction is expected to leave, given the session's first prompt.
    pub fn compacted_size(&self, first_prompt: Tokens) -> Tokens {
        first_prompt.min(self.size.most_fixed_tokens) + self.cost.restored_tokens
    }

    /// Names the first setting that would make scores meaningless.
    pub fn check(&self) -> Result<(), String> {
        let positive = [
            ("window_seconds", f64::from(self.window_seconds)),
            ("idle_seconds", f64::from(self.idle_seconds)),
            ("triggers.expiry_seconds", f64::from(self.triggers.expiry_seconds)),
            ("size.lead_calls", self.size.lead_calls),
            ("size.export_seconds", self.size.export_seconds),
            ("size.least_step", *self.size.least_step),
            ("unknown_model.window", self.unknown_model.window.get()),
            ("capacity.curve_exponent", self.capacity.curve_exponent),
            ("quality.lifetime_seconds", f64::from(self.quality.lifetime_seconds)),
            ("inference.results", self.inference.results as f64),
            ("inference.used_identifiers", self.inference.used_identifiers),
            ("patterns.persistent_errors", f64::from(self.patterns.persistent_errors)),
            ("headline.length_half_tokens", self.headline.length_half_tokens.get()),
            ("cost.least_miss_tokens", self.cost.least_miss_tokens.get()),
            ("cost.payback", self.cost.payback),
            ("cost.mid_task_payback", self.cost.mid_task_payback),
            ("eviction.sought", self.eviction.sought),
            ("eviction.echo", self.eviction.echo),
            ("eviction.echo_damping", self.eviction.echo_damping),
            ("eviction.least_loss", self.eviction.least_loss),
            ("headline.material_tokens", self.headline.material_tokens.get()),
        ];
        let usable = |value: f64| value.is_finite() && value > 0.0;
        if let Some((key, value)) = positive.iter().find(|(_, value)| !usable(*value)) {
            return Err(format!("scoring.{key} must be above 0, not {value}"));
        }
        if self.patterns.cycle_repeats.min(self.patterns.poll_repeats) < 2 {
            return Err("scoring.patterns: a loop needs at least 2 repeats".into());
        }
        let (onset, danger) = (*self.headline.onset, *self.headline.danger_zone);
        if onset > danger || !(0.2..0.6).contains(&danger) {
            return Err(format!(
                "scoring.headline.danger_zone ({danger}) must be from 0.2 to under 0.6, \
                 and no less than onset ({onset})"
            ));
        }
        Ok(())
    }
}

/// A number from 0 to 1.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
pub struct Share(f64);

impl TryFrom<f64> for Share {
    type Error = String;
    fn try_from(value: f64) -> Result<Self, String> {
        let share = (0.0..=1.0).contains(&value).then_some(Self(value));
        share.ok_or_else(|| format!("expected a number from 0 to 1, found {value}"))
    }
}

impl std::ops::Deref for Share {
    type Target = f64;
    fn deref(&self) -> &f64 {
        &self.0
    }
}

/// A variable can only hold text, so commas may stand in for a list.
pub fn names<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a list of names, or names with commas between")]
    enum Names {
        List(Vec<String>),
        Text(String),
    }
    Ok(match Names::deserialize(deserializer)? {
        Names::List(names) => names,
        Names::Text(text) => {
            let names = text.split(',').map(|name| name.trim_matches([' ', '[', ']', '"', '\'']));
            names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
        }
    })
}
