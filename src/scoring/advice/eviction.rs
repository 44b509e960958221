//! What to drop from a context, safest first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use foldhash::{HashMap, HashMapExt};

use crate::domain::event::Kind;
use crate::domain::sketch::PLAIN_WORD;
use crate::domain::units::Tokens;
use crate::scoring::context::{Chunk, Context, Fault};
use crate::scoring::settings::{Eviction, Scoring};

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
    /// They govern the rest of the work, and the agent won't know to load them again.
    Instructions,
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
            Self::Instructions => "a skill or a rules file, so last to go",
        })
    }
}

/// Enough chunks to free `to_free` tokens, or else all that may be dropped.
pub fn plan<'a>(context: &'a Context, to_free: Tokens, scoring: &Scoring) -> Vec<Step<'a>> {
    let newest = context.chunks.iter().rposition(|chunk| chunk.kind == Kind::ToolResult);
    let placed = context.chunks.iter().zip(context.chunks.index().faults.each()).enumerate();
    let droppable = placed.filter(|(_, (chunk, _))| !chunk.kind.is_pinned());
    let mut steps = Vec::from_iter(droppable.map(|(position, (chunk, fault))| {
        let reason = match (fault, chunk.kind) {
            _ if chunk.poisoned => Reason::Poisoned,
            (Some(Fault::Outdated), _) => Reason::Outdated,
            (Some(Fault::Duplicate), _) => Reason::Duplicate,
            _ if chunk.instructions => Reason::Instructions,
            // An inferred change of task may be wrong, so it doesn't overrule the ranking.
            _ if context.is_foreign(chunk) && !context.infers_tasks() => Reason::Foreign,
            (Some(Fault::Irrelevant), _) => Reason::Irrelevant,
            _ if chunk.is_important(scoring) => Reason::Important,
            _ if Some(position) == newest => Reason::Newest,
            (_, Kind::Reply | Kind::Reasoning) => Reason::Reply,
            (_, Kind::Message | Kind::Summary) => Reason::Conversation,
            _ => Reason::Spare(None),
        };
        Step { chunk, reason }
    }));
    steps.sort_by_key(|step| step.reason);

    let start = steps.partition_point(|step| step.reason < Reason::Spare(None));
    let end = steps.partition_point(|step| step.reason <= Reason::Spare(None));
    let spare = Vec::from_iter(steps[start..end].iter().map(|step| step.chunk));
    let newest = steps.iter().rfind(|step| step.reason == Reason::Newest).map(|step| step.chunk);
    // Not worked out if the faulty chunks are enough.
    let ranked = std::iter::once_with(|| Ranking::new(context, spare, newest, scoring)).flatten();

    let later = steps.split_off(end);
    steps.truncate(start);
    let (mut all, mut plan, mut freed) =
        (steps.into_iter().chain(ranked).chain(later), Vec::new(), Tokens::ZERO);
    while freed < to_free
        && let Some(step) = all.next()
    {
        freed += step.chunk.tokens;
        plan.push(step);
    }
    plan
}

/// Drops the chunk that loses least for its size, again and again. A chunk loses the terms that only
/// it still holds, so each drop makes the last holders of its terms dearer.
struct Ranking<'a> {
    chunks: Vec<&'a Chunk>,
    terms: Vec<Term>,
    /// Each chunk has a span of `held`, which has numbers of `terms`.
    spans: Vec<Range<usize>>,
    held: Vec<usize>,
    /// For each chunk: what dropping it would lose, and how many terms that is.
    losses: Vec<(f64, u32)>,
    /// For each chunk, what its loss is divided by.
    sizes: Vec<f64>,
    /// Costs are positive, so their bits sort as they do. They only rise, so stale ones are low.
    cheapest: BinaryHeap<Reverse<(u64, usize)>>,
}

#[derive(Default)]
struct Term {
    value: f64,
    holders: u32,
    /// The XOR of the holders' numbers, which is the holder once there is only one.
    last_holder: u16,
    plain: bool,
    /// The agent's own words have it, so it is never lost.
    said: bool,
}

impl Term {
    fn weight(&self, rules: &Eviction) -> f64 {
        if self.plain { *rules.word_weight } else { 1.0 }
    }

    fn charge_if_alone(&self, losses: &mut [(f64, u32)]) {
        if self.holders == 1 && !self.said {
            let loss = &mut losses[usize::from(self.last_holder)];
            *loss = (loss.0 + self.value, loss.1 + 1);
        }
    }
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
        let count = chunks.iter().map(|chunk| chunk.gist.held.len()).sum();
        let (mut numbers, mut terms) = (HashMap::<u32, u32>::with_capacity(count), Vec::new());
        let (mut spans, mut held) = (Vec::new(), Vec::with_capacity(count));
        for chunk in &chunks {
            spans.push(held.len()..held.len() + chunk.gist.held.len());
            held.extend(chunk.gist.held.iter().map(|hash| {
                *numbers.entry(hash).or_insert_with(|| {
                    terms.push(Term { plain: hash & PLAIN_WORD != 0, ..Term::default() });
                    terms.len() as u32 - 1
                }) as usize
            }));
        }
        own_words(context)
            .filter_map(|hash| numbers.get(&hash))
            .for_each(|term| terms[*term as usize].said = true);

        let mut losses = Vec::new();
        for (number, (chunk, span)) in chunks.iter().zip(&spans).enumerate() {
            let (age, own) = ((chunks.len() - 1 - number) as f64, &held[span.clone()]);
            let worth = worth(chunk, age, own.iter().map(|term| &terms[*term]), scoring);
            losses.push((rules.least_loss * worth, 0));
            let was_sought = chunk.gist.said.iter().any(|term| term & PLAIN_WORD == 0);
            let worth = if was_sought { worth * rules.sought } else { worth };
            for term in own {
                let term = &mut terms[*term];
                term.value += term.weight(rules) * worth;
                term.holders += 1;
                term.last_holder ^= number as u16;
            }
        }
        // What turns up in many results is central to the work.
        terms.iter_mut().for_each(|term| term.value *= f64::from(term.holders).sqrt());
        held.iter().for_each(|term| terms[*term].charge_if_alone(&mut losses));
        let sizes =
            chunks.iter().map(|chunk| chunk.tokens.get().max(1.0).powf(*rules.size_exponent)).collect();
        let mut ranking = Self { chunks, terms, spans, held, losses, sizes, cheapest: BinaryHeap::new() };
        ranking.cheapest = (0..droppable).map(|number| Reverse((ranking.cost(number), number))).collect();
        ranking
    }

    fn cost(&self, number: usize) -> u64 {
        (self.losses[number].0 / self.sizes[number]).to_bits()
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
        for term in &self.held[self.spans[number].clone()] {
            let term = &mut self.terms[*term];
            term.holders -= 1;
            term.last_holder ^= number as u16;
            term.charge_if_alone(&mut self.losses);
        }
        let lost = (!chunk.gist.held.is_empty()).then_some(self.losses[number].1);
        Some(Step { chunk, reason: Reason::Spare(lost) })
    }
}

/// Terms in prompts, replies and arguments. They outlast the results, and show what the agent uses.
fn own_words(context: &Context) -> impl Iterator<Item = u32> {
    context.chunks.iter().flat_map(|chunk| {
        let spoken = !matches!(chunk.kind, Kind::ToolResult | Kind::Document);
        chunk.gist.said.iter().chain(chunk.gist.held.iter().take(if spoken { usize::MAX } else { 0 }))
    })
}

/// More for a chunk that is recent, that the agent's own words echo, or that its producer values.
fn worth<'a>(chunk: &Chunk, age: f64, terms: impl Iterator<Item = &'a Term>, scoring: &Scoring) -> f64 {
    let rules = &scoring.eviction;
    let (mut echoed, mut held) = (0.0, rules.echo_damping);
    for term in terms {
        held += term.weight(rules);
        echoed += if term.said { term.weight(rules) } else { 0.0 };
    }
    let relevance = chunk.relevance.filter(|relevance| relevance.stated);
    let stated = relevance.map_or(1.0, |relevance| f64::from(relevance.share.0) / 1000.0);
    let importance = f64::from(chunk.importance(scoring).0) / 1000.0;
    stated * importance * (1.0 + rules.echo * echoed / held) / (age + 2.0).sqrt()
}
