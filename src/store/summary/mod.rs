//! What a fleet cost and how it fared over a span of event time. `rotwatch report` shows this.

mod queries;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::units::Timestamp;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    #[serde(flatten)]
    pub total: Figures,
    /// By `day`, the oldest first. By `model`, `project`, `team` and whatever was asked for, the costliest first.
    /// A session counts in each group that it has a part in.
    pub by: BTreeMap<String, Vec<Group>>,
    pub cache_miss_causes: Vec<MissCause>,
    /// What the calls' prompts held, the largest part first.
    pub context: Vec<KindShare>,
    /// The costliest first.
    pub tools: Vec<Tool>,
    pub mcp_servers: Vec<Tool>,
    pub costliest_sessions: Vec<Session>,
    /// Of those that stopped being healthy, the lowest score first.
    pub worst_sessions: Vec<Session>,
    /// The compactions that were forced in mid-task, and the latest of them.
    pub forced_compactions: i64,
    pub latest_forced_compactions: Vec<ForcedCompaction>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    /// Those that called a model.
    pub sessions: i64,
    /// Of the calls that have a price. Null if none has.
    pub cost_usd: Option<f64>,
    pub llm_calls: i64,
    pub unpriced_calls: i64,
    pub cache_misses: i64,
    /// The part of `cost_usd` that hits would have saved.
    pub cache_miss_usd: Option<f64>,
    /// Whole prompts, cached parts included.
    pub input_tokens: i64,
    pub cache_read_tokens: i64,
    pub cache_write_tokens: i64,
    pub output_tokens: i64,
    pub compactions: i64,
    pub overflows: i64,
    pub peak_tokens: Option<i64>,
    pub lowest_score: Option<f64>,
    pub first_at: Option<Timestamp>,
    pub last_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "SummaryGroup")]
pub struct Group {
    /// Null for the sessions that have none.
    pub name: Option<String>,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MissCause {
    pub cause: String,
    pub calls: i64,
    pub cost_usd: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct KindShare {
    pub kind: String,
    /// From 0 to 1.
    pub share: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Tool {
    pub name: String,
    /// What it returned.
    pub tokens: i64,
    /// Of carrying that, in every call that did. Null if no priced call did.
    pub cost_usd: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "SummarySession")]
pub struct Session {
    pub agent_id: String,
    pub session_id: Option<String>,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub at_lowest: LowestPoint,
}

/// A session as it was when it first had its lowest score.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct LowestPoint {
    pub lowest_at: Timestamp,
    pub limiting_signal: Option<String>,
    pub model: Option<String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ForcedCompaction {
    pub timestamp: Timestamp,
    pub agent_id: String,
    pub session_id: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub tokens_freed: i64,
}
