//! Tells tasks apart where no producer tags them: from a person's prompt, and what the agent touches next.
//!
//! A wrong change of task interrupts a working agent, so with any doubt the task carries on.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::{Chunk, Context, Origin};
use crate::domain::event::{Kind, NewChunk};
use crate::domain::sketch::{PLAIN_WORD, Topic};
use crate::scoring::settings::{Inference, Scoring};

/// A prompt is looked for among this many chunks for each result that is to follow it.
const CHUNKS_PER_RESULT: usize = 8;
/// The share of a single identifier is all or nothing, which says little.
const LEAST_PER_CHUNK: usize = 2;
/// A mean over fewer chunks would rest on one or two results.
const LEAST_CHUNKS: usize = 3;
/// Going back to a task takes this many times the overlap below which a task is left.
const RETURN_FACTOR: f64 = 2.0;

type Identifiers = HashSet<u32>;

impl Context {
    pub fn infers_tasks(&self) -> bool {
        self.identity.inferred_task.is_some()
    }

    /// Takes a chunk before it is added. The first prompt starts inference, and any tag ends it.
    pub(super) fn heed_tags(&mut self, new: &NewChunk, scoring: &Scoring) {
        if !new.kind.is_fixed() && (new.task_id.is_some() || new.stage_id.is_some()) {
            self.forget_inferred_tasks(scoring);
        } else if new.kind == Kind::Task && new.sketch.is_some() && self.origin().is_none() {
            self.identity.edit().inferred_task = Some(self.unused_task_number());
        }
    }

    pub(super) fn forget_inferred_tasks(&mut self, scoring: &Scoring) {
        if self.infers_tasks() {
            self.identity.edit().inferred_task = None;
            self.chunks.rewrite(|chunk| {
                chunk.origin.map(|_| Chunk { origin: None, reused: false, ..chunk.clone() })
            });
            self.chunks.reindex(scoring);
        }
    }

    /// Takes a chunk's arrival. It walks the chunks at most once for each prompt.
    pub(super) fn infer_task(&mut self, scoring: &Scoring) {
        let Some(current) = self.identity.inferred_task else { return };
        let Some(prompt) = self.prompt_to_judge(&scoring.inference) else { return };
        if !self.answers_a_reply(prompt, scoring)
            && let Some(task) = self.task_after(prompt, current, &scoring.inference)
        {
            self.change_task(prompt, task, scoring);
        }
    }

    /// The position of a prompt that could state a task, if the newest chunk completes the work to judge it by.
    fn prompt_to_judge(&self, rules: &Inference) -> Option<usize> {
        self.chunks.iter().next_back().filter(|newest| is_fetched(newest))?;
        let (mut results, mut after_later_prompts) = (0, 0);
        for (position, chunk) in self.chunks.iter().enumerate().rev().take(rules.results * CHUNKS_PER_RESULT)
        {
            results += usize::from(is_fetched(chunk));
            if results > rules.results {
                break;
            } else if chunk.kind != Kind::Task {
                continue;
            } else if results < rules.results {
                after_later_prompts = results;
                continue;
            }
            // In a discussion, the work that follows comes of the whole exchange and not of one prompt.
            let led_to_the_work = 2 * after_later_prompts < results;
            let says_enough = chunk.gist.topic.len() >= rules.prompt_words;
            return (led_to_the_work && says_enough && !chunk.follows_up).then_some(position);
        }
        None
    }

    /// Whether a prompt takes up the key words of the reply before it, and so answers that reply.
    fn answers_a_reply(&self, prompt: usize, scoring: &Scoring) -> bool {
        let before = self.chunks.iter().take(prompt).rev().take_while(|chunk| !is_fetched(chunk));
        let similarity = |reply: &Chunk| reply.gist.topic.similarity(&self.chunks.at(prompt).gist.topic);
        before
            .filter(|chunk| chunk.kind == Kind::Reply)
            .any(|reply| similarity(reply) > *scoring.quality.similarity)
    }

    /// The task that the work from `prompt` on belongs to, if it isn't the current one.
    fn task_after(&self, prompt: usize, current: u64, rules: &Inference) -> Option<u64> {
        let (before, after) = (self.chunks.iter().take(prompt), self.chunks.iter().skip(prompt));
        let background = background(before.clone());
        let telling = |chunk| identifiers(chunk).filter(|term| !background.contains(term));
        let mut known = BTreeMap::<u64, Identifiers>::new();
        for (origin, chunk) in before.filter_map(|chunk| Some((chunk.origin?, chunk))) {
            known.entry(origin.task).or_default().extend(telling(chunk));
        }
        let work = Work::of(after.map(|chunk| telling(chunk).collect()), rules)?;
        let left = known.remove(&current).filter(|left| left.len() >= rules.earlier_identifiers)?;
        if work.mean_overlap(&left) >= *rules.mean_overlap || share(&work.all, &left) >= *rules.overlap {
            return None;
        }
        let earlier = known.iter().map(|(task, known)| (*task, work.mean_overlap(known)));
        let resumed = earlier.filter(|(_, overlap)| *overlap >= RETURN_FACTOR * *rules.mean_overlap);
        let closest = resumed.max_by(|a, b| a.1.total_cmp(&b.1));
        Some(closest.map_or(self.unused_task_number(), |(task, _)| task))
    }

    fn change_task(&mut self, prompt: usize, task: u64, scoring: &Scoring) {
        let identity = self.identity.edit();
        identity.inferred_task = Some(task);
        identity.topic = Topic::of_words(self.chunks.at(prompt).gist.topic.clone());
        let mut positions = 0..;
        self.chunks.rewrite(|chunk| {
            let is_new = positions.next() >= Some(prompt);
            let origin = chunk.origin.map(|old| if is_new { Origin { task, stage: None } } else { old });
            // What the last task used again, this one may have no use for.
            (origin != chunk.origin || chunk.reused).then(|| Chunk { origin, reused: false, ..chunk.clone() })
        });
        self.rejudge(false, scoring);
        self.review_use(scoring);
    }

    /// Small, since every chunk stores it. Zero stands for a stage that names no task.
    fn unused_task_number(&self) -> u64 {
        u64::from(self.chunks.meta.next_slot) + 1
    }
}

/// The identifiers in a prompt and in what followed it.
struct Work {
    by_chunk: Vec<Identifiers>,
    all: Identifiers,
}

impl Work {
    /// None if there is too little to judge by.
    fn of(chunks: impl Iterator<Item = Identifiers>, rules: &Inference) -> Option<Self> {
        let mut by_chunk = Vec::from_iter(chunks);
        let all = Identifiers::from_iter(by_chunk.iter().flatten().copied());
        by_chunk.retain(|identifiers| identifiers.len() >= LEAST_PER_CHUNK);
        (all.len() >= rules.later_identifiers && by_chunk.len() >= LEAST_CHUNKS)
            .then_some(Self { by_chunk, all })
    }

    /// Each chunk counts the same, so that one long listing can't outweigh several edits to known code.
    fn mean_overlap(&self, known: &Identifiers) -> f64 {
        self.by_chunk.iter().map(|chunk| share(chunk, known)).sum::<f64>() / self.by_chunk.len() as f64
    }
}

fn share(of: &Identifiers, known: &Identifiers) -> f64 {
    of.intersection(known).count() as f64 / of.len().max(1) as f64
}

/// What would turn up in any task: the words of prompts and instructions, and what most calls say, such as a folder.
fn background<'a>(chunks: impl Iterator<Item = &'a Chunk>) -> Identifiers {
    let (mut background, mut said, mut results) =
        (Identifiers::default(), HashMap::<u32, usize>::default(), 0);
    for chunk in chunks {
        if chunk.kind.is_pinned() || chunk.kind == Kind::Message {
            background.extend(identifiers(chunk));
        }
        results += usize::from(is_fetched(chunk));
        chunk.gist.said.iter().for_each(|term| *said.entry(term).or_default() += 1);
    }
    background.extend(said.into_iter().filter(|(_, calls)| 2 * calls > results).map(|(term, _)| term));
    background
}

fn identifiers(chunk: &Chunk) -> impl Iterator<Item = u32> {
    chunk.gist.said.iter().chain(chunk.gist.held.iter()).filter(|term| term & PLAIN_WORD == 0)
}

fn is_fetched(chunk: &Chunk) -> bool {
    matches!(chunk.kind, Kind::ToolResult | Kind::Document)
}
