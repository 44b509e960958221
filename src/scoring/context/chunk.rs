//! What is kept of one piece of the context.

use serde::{Deserialize, Serialize};

use super::Identity;
use super::tool_ids::CallMark;
use crate::domain::event::{Kind, NewChunk, ToolCall};
use crate::domain::file_key::FileKey;
use crate::domain::sketch::{Gist, Sketch, Topic};
use crate::domain::units::{Timestamp, Tokens, hash, nearest};
use crate::scoring::settings::Scoring;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub id: String,
    pub kind: Kind,
    pub tokens: Tokens,
    pub at: Timestamp,
    /// Tokens ahead of this chunk that no chunk accounts for, such as tool definitions.
    pub unlisted_before: Tokens,
    pub tool: Option<u8>,
    pub origin: Option<Origin>,
    pub gated: bool,
    pub relevance: Option<Relevance>,
    pub importance: Option<Permille>,
    pub modified_at: Option<Timestamp>,
    pub content: Option<u64>,
    pub source: Option<u64>,
    pub version: Option<u64>,
    /// Hashed ids of the chunks that this one was derived from.
    pub parents: Vec<u64>,
    pub poisoned: bool,
    pub gist: Gist,
    /// A skill or a rules file.
    #[serde(default)]
    pub instructions: bool,
    #[serde(default)]
    pub call: Option<CallMark>,
    /// The files that it was read from, until one of them is written.
    #[serde(default)]
    pub files: Vec<FileKey>,
    #[serde(default)]
    pub overwritten: bool,
    /// It came from an earlier inferred task, and the one in hand has used it.
    #[serde(default)]
    pub reused: bool,
    #[serde(default)]
    pub follows_up: bool,
}

/// Hashes of a task's id and a stage's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub task: u64,
    pub stage: Option<u64>,
}

impl Origin {
    /// An origin with no stage stands for the whole task.
    pub fn is_foreign_to(self, current: Self) -> bool {
        self.task != current.task || self.stage.zip(current.stage).is_some_and(|(a, b)| a != b)
    }
}

/// A share in thousandths. Totals of whole numbers are the same in any order, as a restore needs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Permille(pub u16);

impl Permille {
    pub const WHOLE: Self = Self(1000);

    pub fn of(share: f64) -> Self {
        Self(nearest(share * 1000.0) as u16)
    }

    pub fn get(self) -> f64 {
        f64::from(self.0) / 1000.0
    }
}

/// The share of a chunk that bears on the task.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Relevance {
    pub share: Permille,
    /// The producer said so. Otherwise it was inferred from text.
    pub stated: bool,
}

impl Relevance {
    fn inferred(share: f64) -> Self {
        Self { share: Permille::of(share), stated: false }
    }

    fn judged(kind: Kind, sketch: Option<&Sketch>, topic: &Topic, scoring: &Scoring) -> Option<Self> {
        let sketch = sketch.filter(|_| !kind.is_fixed() && !topic.words.is_empty())?;
        let share = match kind {
            Kind::Task => 1.0,
            _ => sketch.relevant_share(
                topic,
                *scoring.quality.similarity,
                *scoring.quality.embedding_similarity,
            )?,
        };
        Some(Self::inferred(share))
    }

    /// Its sentences are gone by now, so a chunk is judged as a whole, by its key words.
    pub(super) fn rejudged(
        chunk: &Chunk,
        topic: &Topic,
        another_task: bool,
        scoring: &Scoring,
    ) -> Option<Self> {
        let stated = chunk.relevance.filter(|relevance| relevance.stated);
        if chunk.gist.topic.is_empty() || chunk.kind.is_fixed() {
            chunk.relevance
        } else if topic.words.is_empty() || (stated.is_some() && !another_task) {
            stated
        } else {
            let similar = chunk.gist.topic.similarity(&topic.words) > *scoring.quality.similarity;
            Some(Self::inferred(f64::from(u8::from(similar))))
        }
    }
}

impl Chunk {
    pub(super) fn of(new: &NewChunk, at: Timestamp, session: &Identity, scoring: &Scoring) -> Self {
        let current = session.origin_of(new.sketch.as_ref());
        let stage = new.stage_id.as_deref().map(hash);
        let origin = match &new.task_id {
            _ if new.kind.is_fixed() => None,
            Some(task) => Some(Origin { task: hash(task), stage }),
            None if stage.is_some() => Some(Origin { task: current.map_or(0, |now| now.task), stage }),
            // The task's own prompt serves all of its stages.
            None if new.kind == Kind::Task => current.map(|now| Origin { stage: None, ..now }),
            None => current,
        };
        let stated = new.relevance.map(|share| Relevance { share: Permille::of(share), stated: true });
        let judged = || Relevance::judged(new.kind, new.sketch.as_ref(), &session.topic, scoring);
        Self {
            id: new.chunk_id.clone(),
            kind: new.kind,
            tokens: new.tokens,
            at,
            origin,
            gated: new.gated,
            follows_up: new.follows_up,
            relevance: stated.or_else(judged),
            importance: new.importance.map(Permille::of),
            modified_at: new.modified_at,
            content: new.text_hash.map(|hash| hash.0),
            source: new.source.map(|hash| hash.0),
            version: new.source.and(new.version).map(|hash| hash.0),
            parents: new.derived_from.iter().map(|id| hash(id)).collect(),
            gist: new.sketch.as_ref().map(|sketch| sketch.gist.clone()).unwrap_or_default(),
            ..Self::default()
        }
    }

    pub(super) fn of_result(
        id: String,
        call: &ToolCall,
        tool: u8,
        at: Timestamp,
        session: &Identity,
        scoring: &Scoring,
    ) -> Self {
        let (kind, sketch) = (Kind::ToolResult, call.sketch.as_ref());
        Self {
            id,
            kind,
            tokens: call.result_tokens,
            at,
            tool: Some(tool),
            // Rules serve every task.
            origin: session.origin_of(sketch).filter(|_| !call.instructions),
            instructions: call.instructions,
            files: if call.error { Vec::new() } else { call.files_read.clone() },
            relevance: Relevance::judged(kind, sketch, &session.topic, scoring),
            content: call.result_hash.map(|hash| hash.0),
            source: call.source.filter(|_| !call.error).map(|hash| hash.0),
            gist: sketch.map(|sketch| sketch.gist.clone()).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// The source and which edition of it this is: the stated version, or what a file read gave.
    pub fn edition(&self) -> Option<(u64, u64)> {
        self.source.zip(self.version.or(self.tool.and(self.content)))
    }

    /// A gate cuts a chunk's tie to where it came from.
    pub fn ungated_origin(&self) -> Option<Origin> {
        self.origin.filter(|_| !self.gated && !self.reused)
    }

    /// Nothing is fresher than its own arrival, whatever its clock says.
    pub fn dated(&self) -> Option<Timestamp> {
        Some(self.modified_at?.min(self.at))
    }

    /// Whether a tool took it from files, which may have changed since.
    pub fn is_a_read(&self) -> bool {
        self.overwritten || !self.files.is_empty() || (self.tool.is_some() && self.source.is_some())
    }

    pub fn is_copy_of(&self, other: &Self) -> bool {
        self.content.is_some() && self.content == other.content
    }

    pub fn importance(&self, scoring: &Scoring) -> Permille {
        self.importance.unwrap_or(match self.kind {
            Kind::Task => Permille::WHOLE,
            _ => Permille::of(*scoring.quality.default_importance),
        })
    }

    /// Whether it matters where in the context this lies.
    pub fn is_important(&self, scoring: &Scoring) -> bool {
        !self.kind.is_fixed() && self.importance(scoring) >= Permille::of(*scoring.patterns.important)
    }
}
