//! What agents tell us. An event holds no text: `digest` has made it sizes, hashes and sketches.

use serde::{Serialize, Serializer};

use crate::domain::file_key::FileKey;
use crate::domain::labels::Labels;
use crate::domain::sketch::Sketch;
use crate::domain::string_enum;
use crate::domain::units::{TextHash, Timestamp, Tokens};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Event {
    #[serde(flatten)]
    pub body: Body,
    pub agent_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timestamp: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_agent_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// Whether it is history that the session took over from another, as a fork does.
    #[serde(skip_serializing_if = "is_default")]
    pub copied: bool,
}

impl Event {
    pub fn new(agent_id: impl Into<String>, body: Body) -> Self {
        Self {
            body,
            agent_id: agent_id.into(),
            session_id: None,
            timestamp: None,
            event_id: None,
            parent_agent_id: None,
            agent_name: None,
            trace_id: None,
            labels: Labels::default(),
            copied: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Body {
    LlmCall(LlmCall),
    ToolCall(ToolCall),
    Chunk(NewChunk),
    /// The model that the next call will go to.
    ModelChanged {
        model: String,
        context_window: Option<Tokens>,
    },
    /// `tokens_after` is the size that is left, if more went than the chunks, as in a rewind.
    ChunksRemoved {
        chunk_ids: Vec<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        tokens_after: Option<Tokens>,
    },
    ChunkFlagged {
        chunk_id: String,
    },
    TaskStarted(TaskStarted),
    Compacted(Compacted),
    RecommendationResult {
        recommendation_id: String,
        result: Verdict,
    },
    SessionEnded {
        outcome: Option<Outcome>,
    },
}

impl Body {
    pub fn cause(&self) -> Cause {
        match self {
            Self::LlmCall(_) => Cause::LlmCall,
            Self::ToolCall(_) => Cause::ToolCall,
            Self::Chunk(_) => Cause::Chunk,
            Self::ModelChanged { .. } => Cause::ModelChanged,
            Self::ChunksRemoved { .. } => Cause::ChunksRemoved,
            Self::ChunkFlagged { .. } => Cause::ChunkFlagged,
            Self::TaskStarted(_) => Cause::TaskStarted,
            Self::Compacted(_) => Cause::Compacted,
            Self::RecommendationResult { .. } => Cause::RecommendationResult,
            Self::SessionEnded { .. } => Cause::SessionEnded,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct LlmCall {
    pub model: Option<String>,
    pub call_id: Option<String>,
    #[serde(flatten)]
    pub usage: Usage,
    pub context_window: Option<Tokens>,
    /// The kind of error, and none of the provider's words.
    #[serde(serialize_with = "bare")]
    pub error: Option<String>,
    /// The output that was reserved for the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_output_tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish_reason: Option<FinishReason>,
    /// What the call cost, if the sender knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<f64>,
    /// The limit that a refusal names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_tokens: Option<Tokens>,
    /// Whether the sender says that it doesn't carry the conversation, and so counts only in the totals.
    #[serde(skip_serializing_if = "is_default")]
    pub side_call: bool,
}

/// In Avro, `error` is a union of three types, which an `Option` isn't allowed to fill.
fn bare<S: Serializer>(error: &Option<String>, serializer: S) -> Result<S::Ok, S::Error> {
    match error {
        Some(error) => serializer.serialize_str(error),
        None => serializer.serialize_unit(),
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl LlmCall {
    pub const OVERFLOW: &str = "context_overflow";

    /// Gateways and agents emit all-zero frames for calls that never reached a model.
    pub fn is_empty(&self) -> bool {
        self.error.is_none() && self.usage == Usage::default() && self.cost_usd.unwrap_or(0.0) == 0.0
    }

    pub fn gives_size(&self) -> bool {
        self.error.is_none() && !self.side_call && self.usage.input_tokens > Tokens::ZERO
    }

    pub fn overflowed(&self) -> bool {
        self.error.as_deref() == Some(Self::OVERFLOW)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Usage {
    /// The whole prompt, cached part included.
    pub input_tokens: Tokens,
    pub cache_read_tokens: Tokens,
    pub cache_write_tokens: Tokens,
    /// The part of `cache_write_tokens` that is kept for an hour.
    pub cache_write_1h_tokens: Tokens,
    /// Reasoning included.
    pub output_tokens: Tokens,
    pub reasoning_tokens: Tokens,
    /// Searches and the like that the server ran within the call. The counts then add up all its passes.
    #[serde(skip_serializing_if = "is_default")]
    pub server_tool_calls: u32,
    /// The context's size, where it is known and `input_tokens` counts more than the context.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_tokens: Option<Tokens>,
}

impl Usage {
    /// The context's size, unless the counts add up a server's passes and don't say which is the last.
    pub fn stated_size(self) -> Option<Tokens> {
        self.context_tokens.or((self.server_tool_calls == 0).then_some(self.input_tokens))
    }

    /// A part can't exceed its whole, so a prompt that is smaller than its cached part was counted without it.
    pub fn made_whole(mut self) -> Self {
        self.cache_write_tokens = self.cache_write_tokens.max(self.cache_write_1h_tokens);
        let cached = self.cache_read_tokens + self.cache_write_tokens;
        if self.input_tokens < cached {
            self.input_tokens += cached;
        }
        self
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct ToolCall {
    pub tool: String,
    pub call_id: Option<String>,
    pub error: bool,
    pub result_tokens: Tokens,
    pub arguments_hash: Option<TextHash>,
    pub result_hash: Option<TextHash>,
    /// Of the result without its timings and random ids, if it has any.
    pub outcome_hash: Option<TextHash>,
    /// The file, or the part of one, that the result is a copy of.
    pub source: Option<TextHash>,
    pub sketch: Option<Sketch>,
    #[serde(skip_serializing_if = "is_default")]
    pub argument_tokens: Tokens,
    /// Whether the result is a skill or a rules file.
    #[serde(skip_serializing_if = "is_default")]
    pub instructions: bool,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "FileKey::spell")]
    pub files_read: Vec<FileKey>,
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "FileKey::spell")]
    pub files_written: Vec<FileKey>,
    /// Whether the call waits for something that is still running.
    #[serde(skip_serializing_if = "is_default")]
    pub waiting: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct NewChunk {
    pub chunk_id: String,
    pub tokens: Tokens,
    pub kind: Kind,
    pub relevance: Option<f64>,
    pub task_id: Option<String>,
    pub stage_id: Option<String>,
    pub gated: bool,
    pub modified_at: Option<Timestamp>,
    pub importance: Option<f64>,
    pub source: Option<TextHash>,
    pub version: Option<TextHash>,
    pub derived_from: Vec<String>,
    pub text_hash: Option<TextHash>,
    pub sketch: Option<Sketch>,
    /// Whether a prompt leans on the conversation before it, and so begins no new task.
    #[serde(skip_serializing_if = "is_default")]
    pub follows_up: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct TaskStarted {
    pub task_id: String,
    pub stage_id: Option<String>,
    pub lifetime_seconds: Option<u32>,
    /// Of the description.
    pub sketch: Option<Sketch>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Compacted {
    pub tokens_after: Option<Tokens>,
    pub kept_chunk_ids: Option<Vec<String>>,
    pub recommendation_id: Option<String>,
    /// Whether the agent had reached its own limit, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forced: Option<bool>,
}

string_enum! {
    #[derive(Default)]
    pub enum Kind {
        System,
        Task,
        Message,
        Reply,
        ToolResult,
        #[default]
        Document,
        Summary,
        Tools,
        Reasoning,
        Other,
    }
}

impl Kind {
    /// Never advised away, and by default kept through a compaction.
    pub fn is_pinned(self) -> bool {
        self.is_fixed() || self == Self::Task
    }

    /// Sent with every call, whatever the conversation.
    pub fn is_fixed(self) -> bool {
        matches!(self, Self::System | Self::Tools)
    }

    /// Written by the model, and so already counted in a call's output.
    pub fn is_output(self) -> bool {
        matches!(self, Self::Reply | Self::Reasoning)
    }
}

string_enum! {
    /// Why a reply ended. `Stop` ends the agent's turn, and `ToolCalls` carries it on.
    pub enum FinishReason { Stop, ToolCalls, Length, ContentFilter }
}

impl FinishReason {
    /// Takes our word or a provider's. Providers keep adding words, so an unknown one is no error.
    pub fn from_provider(word: &str) -> Option<Self> {
        Some(match word.to_ascii_lowercase().replace(['_', '-', ' '], "").as_str() {
            "stop" | "endturn" | "stopsequence" | "complete" | "eos" | "eostoken" => Self::Stop,
            "toolcalls" | "toolcall" | "tooluse" | "functioncall" | "pauseturn" => Self::ToolCalls,
            "length" | "maxtokens" | "maxoutputtokens" | "modellength" | "modelcontextwindowexceeded" => {
                Self::Length
            }
            "contentfilter"
            | "contentfiltered"
            | "refusal"
            | "safety"
            | "recitation"
            | "blocklist"
            | "prohibitedcontent"
            | "guardrailintervened" => Self::ContentFilter,
            _ => return None,
        })
    }
}

string_enum! {
    /// What became of a recommendation.
    pub enum Verdict { Applied, Skipped, Failed }
}

string_enum! {
    pub enum Outcome { Success, Failure }
}

string_enum! {
    /// Why a report was written: an event's type, or expiry.
    pub enum Cause {
        LlmCall,
        ToolCall,
        Chunk,
        ChunksRemoved,
        ChunkFlagged,
        TaskStarted,
        Compacted,
        RecommendationResult,
        SessionEnded,
        Expired,
        ModelChanged,
    }
}
