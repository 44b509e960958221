//! What we tell users. Names and order match `schemas/avro/report.avsc`, and the JSON schema is
//! generated from these types.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::domain::cost::Cost;
use crate::domain::event::{Cause, Kind, Outcome, Verdict};
use crate::domain::labels::Labels;
use crate::domain::string_enum;
use crate::domain::units::{Timestamp, Tokens};

pub const SCHEMA_VERSION: i32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(title = "rotwatch report")]
#[schemars(description = "Later versions may add fields and words. See docs/reports.md.")]
pub struct Report {
    pub schema_version: i32,
    pub report_id: String,
    pub sequence: u32,
    pub timestamp: Timestamp,
    pub cause: Cause,
    pub agent_id: String,
    pub session_id: Option<String>,
    pub agent_name: Option<String>,
    pub parent_agent_id: Option<String>,
    pub task_id: Option<String>,
    pub trace_id: Option<String>,
    pub labels: Labels,
    pub policy: AppliedPolicy,
    pub health_score: f64,
    #[schemars(extend("enum" = Status::ALL))]
    pub status: Status,
    pub limiting_signal: Option<Signal>,
    /// The session's first event time. Null, as `lowest_score` is, in reports of earlier releases.
    #[serde(default)]
    pub started_at: Option<Timestamp>,
    /// The session's lowest score so far.
    #[serde(default)]
    pub lowest_score: Option<f64>,
    pub model: ModelSummary,
    pub context: ContextSummary,
    pub window: WindowSummary,
    pub capacity: Capacity,
    pub quality: Quality,
    pub patterns: Patterns,
    pub recommendations: Vec<Recommendation>,
    #[serde(default)]
    pub cost: Cost,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compaction: Option<Compaction>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<RecommendationResult>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<SessionSummary>,
}

impl Report {
    pub fn triggers(&self) -> impl Iterator<Item = &Recommendation> {
        self.recommendations.iter().filter(|advice| advice.trigger)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AppliedPolicy {
    pub name: String,
    #[schemars(extend("enum" = Mode::ALL))]
    pub mode: Mode,
    pub revision: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ModelSummary {
    pub name: Option<String>,
    pub profile: Option<String>,
    pub context_window: Tokens,
    pub window_source: WindowSource,
    pub onset: Tokens,
    pub danger_zone: Tokens,
    /// The size that the agent can really reach, and why. Null where that is the window.
    #[serde(default)]
    pub limit_tokens: Option<Tokens>,
    #[serde(default)]
    pub limit_source: Option<LimitSource>,
}

impl ModelSummary {
    pub fn limit(&self) -> Tokens {
        self.limit_tokens.unwrap_or(self.context_window)
    }

    pub fn limit_is_a_guess(&self) -> bool {
        LimitSource::is_a_guess(self.limit_source, self.window_source)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ContextSummary {
    pub tokens: Tokens,
    pub projected_tokens: Tokens,
    pub utilization: f64,
    pub calls_until_full: Option<u32>,
    pub generation: u32,
    pub last_call_id: Option<String>,
    pub tokens_by_kind: BTreeMap<Kind, Tokens>,
    /// Whether the agent is in the middle of a turn. Null if its events don't say.
    pub mid_task: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WindowSummary {
    pub llm_calls: u32,
    pub tool_calls: u32,
    pub tool_errors: u32,
    pub tokens_added: Tokens,
    pub tokens_by_tool: BTreeMap<String, Tokens>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Capacity {
    pub score: u8,
    pub retrieval_accuracy: Accuracy,
    pub middle_content_risk: Level,
    pub hallucination_risk: Level,
    pub tool_call_burden: Level,
    pub session_length_risk: Level,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quality {
    pub score: Option<f64>,
    pub density: Option<f64>,
    pub contamination_score: Option<f64>,
    pub freshness: Option<f64>,
    pub insufficient_context: bool,
    pub coverage: Option<f64>,
    /// Null if no measure is inferred.
    #[serde(default)]
    pub inferred: Option<Inferred>,
}

/// Which measures rest on inference, and not on a producer's tags.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Inferred {
    pub density: bool,
    pub contamination_score: bool,
    pub freshness: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Patterns {
    pub score: f64,
    pub lost_in_middle: Option<f64>,
    pub poisoning: Option<f64>,
    pub distraction: Option<f64>,
    pub confusion: Option<f64>,
    pub clash: Option<f64>,
    #[serde(rename = "loop")]
    pub looping: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recommendation {
    pub id: String,
    pub action: Action,
    pub signal: Signal,
    #[schemars(extend("enum" = Priority::ALL))]
    pub priority: Priority,
    #[schemars(extend("enum" = Bucket::ALL))]
    pub bucket: Bucket,
    pub trigger: bool,
    pub attempt: u32,
    pub expires_at: Timestamp,
    pub reason: String,
    pub estimated_quality_gain: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_tokens: Option<Tokens>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evict: Option<Arc<[String]>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunk_ids: Option<Arc<[String]>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    /// How many more ids `evict` or `chunk_ids` would have if this were a trigger.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunks_left_out: Option<u32>,
    /// Whether it rests on inference. Such advice is never above `medium`.
    #[serde(default)]
    pub inferred: bool,
    /// What acting on cost advice is expected to save.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_saving_usd: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Compaction {
    pub inferred: bool,
    /// The trigger before it, and the two figures that only a trigger has.
    pub recommendation_id: Option<String>,
    pub delay_seconds: Option<f64>,
    pub predicted_gain: Option<f64>,
    pub tokens_freed: Tokens,
    pub actual_gain: f64,
    /// Whether the agent had reached its own limit, and whether it was in the middle of a turn. Null if unknown.
    pub forced: Option<bool>,
    pub mid_task: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RecommendationResult {
    pub recommendation_id: String,
    pub result: Verdict,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SessionSummary {
    pub started_at: Timestamp,
    pub outcome: Option<Outcome>,
    pub llm_calls: u32,
    pub tool_calls: u32,
    pub input_tokens: Tokens,
    pub cache_read_tokens: Tokens,
    pub cache_write_tokens: Tokens,
    pub output_tokens: Tokens,
    pub peak_tokens: Tokens,
    pub lowest_score: f64,
    pub compactions: u32,
    pub overflows: u32,
    /// What each tool, and each MCP server's tools, returned over the whole session.
    #[serde(default)]
    pub tokens_by_tool: BTreeMap<String, Tokens>,
    #[serde(default)]
    pub tokens_by_mcp_server: BTreeMap<String, Tokens>,
}

string_enum! {
    #[derive(Default)]
    pub enum Status {
        #[default]
        Healthy,
        Warning,
        Degraded,
        Critical,
    }
}

impl Status {
    pub fn of(score: f64) -> Self {
        match score {
            ..=40.0 => Self::Critical,
            ..=60.0 => Self::Degraded,
            ..=80.0 => Self::Warning,
            _ => Self::Healthy,
        }
    }
}

string_enum! {
    pub enum Signal {
        Overflow,
        Degradation,
        Fatigue,
        Thrash,
        Loop,
        Contamination,
        Staleness,
        LostInMiddle,
        Poisoning,
        Distraction,
        Confusion,
        Clash,
        Cost,
    }
}

string_enum! {
    pub enum Action {
        PlanCompaction,
        CompactContext,
        ImmediateContextReset,
        TruncateContext,
        OffloadToMemory,
        BreakIntoSubtasks,
        SessionCheckpoint,
        VerifyOutputs,
        EvictChunks,
        RefreshChunks,
        RestateAtEnd,
        LimitToolOutput,
        BreakLoop,
    }
}

impl Action {
    pub fn bucket(self) -> Bucket {
        use Action::*;
        match self {
            OffloadToMemory | SessionCheckpoint | RestateAtEnd => Bucket::Write,
            EvictChunks | RefreshChunks | TruncateContext | VerifyOutputs | LimitToolOutput => Bucket::Select,
            PlanCompaction | CompactContext => Bucket::Compress,
            ImmediateContextReset | BreakIntoSubtasks | BreakLoop => Bucket::Isolate,
        }
    }
}

string_enum! {
    pub enum Priority { Low, Medium, High, Critical }
}

string_enum! {
    pub enum Bucket { Write, Select, Compress, Isolate }
}

string_enum! {
    pub enum Level { Low, Moderate, High, Critical }
}

string_enum! {
    pub enum Accuracy { Excellent, Good, Degrading, Poor }
}

string_enum! {
    #[derive(Default)]
    pub enum Mode {
        #[default]
        Enforce,
        Observe,
    }
}

string_enum! {
    pub enum WindowSource {
        Policy,
        Flag,
        Event,
        Config,
        Refusal,
        Harness,
        Catalog,
        Hub,
        Assumed,
    }
}

impl WindowSource {
    pub fn is_a_guess(self) -> bool {
        self == Self::Assumed
    }
}

string_enum! {
    /// Why an agent can't use all of its window.
    pub enum LimitSource { ReservedOutput, Harness, Compaction, Refusal, Truncation }
}

impl LimitSource {
    /// A limit that was seen is no guess. One that was worked out from the window is as sure as the window.
    pub fn is_a_guess(limit: Option<Self>, window: WindowSource) -> bool {
        window.is_a_guess() && !matches!(limit, Some(Self::Compaction | Self::Refusal | Self::Truncation))
    }
}
