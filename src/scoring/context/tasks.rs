//! Starting a task, and judging the chunks' relevance to it.

use super::chunk::Relevance;
use super::{Chunk, Context};
use crate::domain::event::TaskStarted;
use crate::domain::sketch::Sketch;
use crate::domain::units::Timestamp;
use crate::scoring::settings::Scoring;

impl Context {
    pub(super) fn start_task(&mut self, started: &TaskStarted, at: Timestamp, scoring: &Scoring) {
        let previous = self.identity.task.as_ref();
        if previous.is_some_and(|task| at < task.started_at) {
            return;
        }
        let another = previous.is_some_and(|task| task.id != started.task_id);
        self.forget_inferred_tasks(scoring);
        let identity = self.identity.edit();
        identity.start_task(started, at);
        let topic = started.sketch.as_ref().map(Sketch::topic);
        if another || topic.as_ref().is_some_and(|topic| *topic != identity.topic) {
            identity.topic = topic.unwrap_or_default();
            self.rejudge(another, scoring);
        }
    }

    pub(super) fn rejudge(&mut self, another_task: bool, scoring: &Scoring) {
        let topic = &self.identity.topic;
        self.chunks.rewrite(|chunk| {
            let relevance = Relevance::rejudged(chunk, topic, another_task, scoring);
            (relevance != chunk.relevance).then(|| Chunk { relevance, ..chunk.clone() })
        });
        self.chunks.reindex(scoring);
    }
}
