//! The part of a session that seldom changes, and so is stored apart.

use serde::{Deserialize, Serialize};

use super::tool_totals::ToolTotals;
use super::{Origin, Tracked};
use crate::domain::event::{Event, TaskStarted};
use crate::domain::labels::Labels;
use crate::domain::limits;
use crate::domain::sketch::{Sketch, Topic};
use crate::domain::units::{Timestamp, hash};
use crate::scoring::models::ModelClues;

/// How many wrong chunks are remembered after they have left the context.
const WRONG_CHUNKS: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub agent_id: String,
    pub session_id: Option<String>,
    pub started_at: Timestamp,
    pub agent_name: Option<String>,
    pub parent_agent_id: Option<String>,
    pub labels: Labels,
    pub model: ModelClues,
    pub task: Option<Task>,
    pub topic: Topic,
    /// Hashed ids, so that what is derived from a wrong chunk later is still known to be wrong.
    pub wrong: Vec<u64>,
    tools: Vec<String>,
    /// All but the latest, which are in the activity.
    #[serde(default)]
    pub(super) tool_totals: ToolTotals,
    /// The number of the task in hand, while no producer has named one.
    #[serde(default)]
    pub(super) inferred_task: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub id: String,
    pub origin: Origin,
    pub started_at: Timestamp,
    pub lifetime_seconds: Option<u32>,
    /// Whether this is still the first stage of the session's first task.
    pub first: bool,
}

impl Identity {
    pub(super) fn new(first: &Event, started_at: Timestamp) -> Self {
        Self {
            agent_id: first.agent_id.clone(),
            session_id: first.session_id.clone(),
            started_at,
            labels: first.labels.clone(),
            ..Self::default()
        }
    }

    pub fn origin(&self) -> Option<Origin> {
        let inferred = self.inferred_task.map(|task| Origin { task, stage: None });
        self.task.as_ref().map(|task| task.origin).or(inferred)
    }

    /// The origin of an untagged chunk. Without its contents, nothing ties it to an inferred task.
    pub(super) fn origin_of(&self, contents: Option<&Sketch>) -> Option<Origin> {
        self.origin().filter(|_| self.task.is_some() || contents.is_some())
    }

    pub fn has_room_for(&self, labels: &Labels) -> bool {
        let new = labels.iter().filter(|(key, _)| self.labels.get(key).is_none());
        let room = limits::LABELS.saturating_sub(self.labels.len());
        labels.len() <= room || new.count() <= room
    }

    /// Takes the names and labels that `event` carries. A late event only fills gaps.
    pub(super) fn merge(this: &mut Tracked<Self>, event: &Event, late: bool) {
        let is_news =
            |old: Option<&str>, new: Option<&str>| new.is_some() && old != new && (old.is_none() || !late);
        if is_news(this.agent_name.as_deref(), event.agent_name.as_deref()) {
            this.edit().agent_name.clone_from(&event.agent_name);
        }
        if is_news(this.parent_agent_id.as_deref(), event.parent_agent_id.as_deref()) {
            this.edit().parent_agent_id.clone_from(&event.parent_agent_id);
        }
        if this.labels == event.labels {
            return;
        }
        for (key, value) in event.labels.iter() {
            if is_news(this.labels.get(key), Some(value)) {
                this.edit().labels.insert(key, value);
            }
        }
    }

    pub(super) fn start_task(&mut self, started: &TaskStarted, at: Timestamp) {
        let origin = Origin { task: hash(&started.task_id), stage: started.stage_id.as_deref().map(hash) };
        let previous = self.task.as_ref();
        let same_task = previous.filter(|task| task.id == started.task_id);
        let lifetime = same_task.and_then(|task| task.lifetime_seconds);
        self.task = Some(Task {
            id: started.task_id.clone(),
            origin,
            started_at: at,
            lifetime_seconds: started.lifetime_seconds.or(lifetime),
            first: previous.is_none_or(|task| task.first && task.origin == origin),
        });
    }

    pub(super) fn mark(this: &mut Tracked<Self>, chunk: u64, wrong: bool) {
        match this.wrong.iter().position(|id| *id == chunk) {
            Some(at) if !wrong => _ = this.edit().wrong.remove(at),
            None if wrong => {
                let known = &mut this.edit().wrong;
                known.drain(..known.len().saturating_sub(WRONG_CHUNKS - 1));
                known.push(chunk);
            }
            _ => {}
        }
    }

    /// A small number for a tool's name, so that chunks and buckets needn't repeat the name.
    pub(super) fn tool_number(this: &mut Tracked<Self>, name: &str) -> u8 {
        let known = this.tools.iter().position(|tool| tool == name);
        let number = known.unwrap_or(this.tools.len());
        if known.is_none() && number < limits::TOOLS {
            this.edit().tools.push(name.to_owned());
        }
        number as u8
    }

    pub fn tool_name(&self, number: u8) -> &str {
        self.tools.get(usize::from(number)).map_or(limits::OTHER, String::as_str)
    }
}
