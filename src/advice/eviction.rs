//! What to drop from a context, safest first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use crate::context::{Chunk, Context, Fault};
use crate::event::Kind;
use crate::settings::{Eviction, Scoring};
use crate::sketch::PLAIN_WORD;
use crate::units::Tokens;

pub struct Step<'a> {
    pub chunk: &'a Chunk,
    pub reason: Reason,
}

/// In the order that chunks go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Poisoned,
    Outdated,
    Duplicate,
    Foreign,
    Irrelevant,
    /// With the number of sampled terms that would go with it, if it has a sketch.
    Spare(Option<u32>),
    Reply,
    Important,
    Conversation,
    /// The agent may not have read it yet.
    Newest,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Poisoned => "flagged as wrong, or derived from what was",
            Self::Outdated => "a newer version is in the context",
            Self::Duplicate => "repeated later in the context",
            Self::Foreign => "from another task or stage, without a gate",
            Self::Irrelevant => "marked as irrelevant to the task",
            Self::Spare(None) => "old for its size; nothing is known of its contents",
            Self::Spare(Some(0)) => "its sampled terms all stay elsewhere in the context",
            Self::Spare(Some(terms)) => {
                return write!(
                    f,
                    "loses least for its size: {terms} of its sampled terms stand nowhere else"
                );
            }
            Self::Reply => "an earlier reply of the agent's own",
            Self::Important => "marked as important, so late to go",
            Self::Conversation => "a message or a summary, so late to go",
            Self::Newest => "the newest result, which the agent may not have read",
        })
    }
}

/// Enough chunks to free `to_free` tokens, or else all that may be dropped.
pub fn plan<'a>(context: &'a Context, to_free: Tokens, scoring: &Scoring) -> Vec<Step<'a>> {
    let newest = context.chunks.iter().rposition(|chunk| chunk.kind == Kind::ToolResult);
    let placed = context.chunks.iter().zip(context.chunks.index().entries()).enumerate();
    let droppable = placed.filter(|(_, (chunk, _))| !chunk.kind.is_pinned());
    let mut steps = Vec::from_iter(droppable.map(|(position, (chunk, entry))| {
        let reason = match (entry.fault, chunk.kind) {
            _ if chunk.poisoned => Reason::Poisoned,
            (Some(Fault::Outdated), _) => Reason::Outdated,
            (Some(Fault::Duplicate), _) => Reason::Duplicate,
            _ if context.is_foreign(chunk) => Reason::Foreign,
            (Some(Fault::Irrelevant), _) => Reason::Irrelevant,
            _ if chunk.is_important(scoring) => Reason::Important,
            _ if Some(position) == newest => Reason::Newest,
            (_, Kind::Reply) => Reason::Reply,
            (_, Kind::Message | Kind::Summary) => Reason::Conversation,
            _ => Reason::Spare(None),
        };
        Step { chunk, reason }
    }));
    steps.sort_by_key(|step| step.reason);

    let start = steps.partition_point(|step| step.reason < Reason::Spare(None));
    let end = steps.partition_point(|step| step.reason <= Reason::Spare(None));
    let spare = Vec::from_iter(steps[start..end].iter().map(|step| step.chunk));
    let newest = steps.last().filter(|step| step.reason == Reason::Newest).map(|step| step.chunk);
    let ranked = Ranking::new(context, spare, newest, scoring);

    let later = steps.split_off(end);
    steps.truncate(start);
    let mut freed = Tokens::ZERO;
    let is_needed = |step: &Step| {
        let short = freed < to_free;
        freed += step.chunk.tokens;
        short
    };
    steps.into_iter().chain(ranked).chain(later).take_while(is_needed).collect()
}

/// Drops the chunk that loses least per token, again and again. A chunk loses the terms that only
/// it still holds, so each drop makes the last holders of its terms dearer.
struct Ranking<'a> {
    chunks: Vec<&'a Chunk>,
    terms: HashMap<u32, Term>,
    /// For each chunk: what dropping it would lose, and how many terms that is.
    losses: Vec<(f64, u32)>,
    /// Costs are positive, so their bits sort as they do. They only rise, so stale ones are low.
    cheapest: BinaryHeap<Reverse<(u64, usize)>>,
}

#[derive(Default)]
struct Term {
    value: f64,
    holders: u32,
    /// The XOR of the holders' numbers, which is the holder once there is only one.
    last_holder: usize,
}

impl<'a> Ranking<'a> {
    fn new(
        context: &Context,
        mut chunks: Vec<&'a Chunk>,
        newest: Option<&'a Chunk>,
        scoring: &Scoring,
    ) -> Self {
        let (rules, droppable) = (&scoring.eviction, chunks.len());
        chunks.extend(newest);
        let said = own_words(context);
        let mut terms = HashMap::<u32, Term>::new();
        let mut losses = Vec::new();
        for (number, chunk) in chunks.iter().enumerate() {
            let age = (chunks.len() - 1 - number) as f64;
            let worth = worth(chunk, age, &said, scoring);
            losses.push((rules.least_loss * worth, 0));
            for term in chunk.gist.held.iter().filter(|term| !said.contains(term)) {
                let known = terms.entry(*term).or_default();
                known.value += weight(*term, rules) * worth;
                known.holders += 1;
                known.last_holder ^= number;
            }
        }
        // What turns up in many results is central to the work.
        terms.values_mut().for_each(|term| term.value *= f64::from(term.holders).sqrt());
        // In the chunks' order, not the map's, so that the sums are the same on every run.
        for (chunk, loss) in chunks.iter().zip(&mut losses) {
            let own =
                chunk.gist.held.iter().filter_map(|term| terms.get(term)).filter(|term| term.holders == 1);
            own.for_each(|term| *loss = (loss.0 + term.value, loss.1 + 1));
        }
        let mut ranking = Self { chunks, terms, losses, cheapest: BinaryHeap::new() };
        ranking.cheapest = (0..droppable).map(|number| Reverse((ranking.cost(number), number))).collect();
        ranking
    }

    fn cost(&self, number: usize) -> u64 {
        (self.losses[number].0 / self.chunks[number].tokens.get().max(1.0)).to_bits()
    }
}

impl<'a> Iterator for Ranking<'a> {
    type Item = Step<'a>;

    fn next(&mut self) -> Option<Step<'a>> {
        let number = loop {
            let Reverse((cost, number)) = self.cheapest.pop()?;
            match self.cost(number) {
                now if now > cost => self.cheapest.push(Reverse((now, number))),
                _ => break number,
            }
        };
        let chunk = self.chunks[number];
        for term in chunk.gist.held.iter() {
            let Some(term) = self.terms.get_mut(term) else { continue };
            term.holders -= 1;
            term.last_holder ^= number;
            if term.holders == 1 {
                let loss = &mut self.losses[term.last_holder];
                *loss = (loss.0 + term.value, loss.1 + 1);
            }
        }
        let lost = (!chunk.gist.held.is_empty()).then_some(self.losses[number].1);
        Some(Step { chunk, reason: Reason::Spare(lost) })
    }
}

/// Terms in prompts, replies and arguments. They outlast the results, and show what the agent uses.
fn own_words(context: &Context) -> HashSet<u32> {
    let spoken =
        context.chunks.iter().filter(|chunk| !matches!(chunk.kind, Kind::ToolResult | Kind::Document));
    let arguments = context.chunks.iter().flat_map(|chunk| chunk.gist.said.iter());
    spoken.flat_map(|chunk| chunk.gist.held.iter()).chain(arguments).copied().collect()
}

/// More for a chunk that is recent, that the agent's own words echo, or that its producer values.
fn worth(chunk: &Chunk, age: f64, said: &HashSet<u32>, scoring: &Scoring) -> f64 {
    let rules = &scoring.eviction;
    let (mut echoed, mut held) = (0.0, rules.echo_damping);
    for term in chunk.gist.held.iter() {
        held += weight(*term, rules);
        if said.contains(term) {
            echoed += weight(*term, rules);
        }
    }
    let relevance = chunk.relevance.filter(|relevance| relevance.stated);
    let stated = relevance.map_or(1.0, |relevance| f64::from(relevance.share.0) / 1000.0);
    let importance = f64::from(chunk.importance(scoring).0) / 1000.0;
    stated * importance * (1.0 + rules.echo * echoed / held) / (age + 2.0).sqrt()
}

fn weight(term: u32, rules: &Eviction) -> f64 {
    if term & PLAIN_WORD == 0 { 1.0 } else { *rules.word_weight }
}
