//! The entries of one request or file, with what their parents say about them.

use std::collections::HashMap;

use super::conventions::{self, AgentRef};
use super::{Entry, Settings};

/// Bad ids can make a cycle.
const DEEPEST: usize = 100;

/// Each list has an item for each entry.
pub struct Tree<'a> {
    pub entries: &'a [Entry],
    parents: Vec<Option<usize>>,
    pub claims: Vec<Claim>,
}

/// What an entry's own attributes say of whose it is.
#[derive(Debug, Clone, Default)]
pub struct Claim {
    pub agent_id: Option<String>,
    pub session: Option<String>,
    pub agent: Option<AgentRef>,
}

impl<'a> Tree<'a> {
    pub fn new(entries: &'a [Entry], settings: &Settings) -> Self {
        let spans = entries.iter().enumerate().filter(|(_, entry)| !entry.span_id.is_empty());
        let spans: HashMap<_, _> = spans.map(|(at, span)| ((&span.trace_id, &span.span_id), at)).collect();
        let parent = |entry: &Entry| spans.get(&(&entry.trace_id, &entry.parent_id)).copied();
        let claim = |entry: &Entry| Claim {
            agent_id: entry.text(&settings.agent_id),
            session: entry.text(&settings.session_id).or_else(|| conventions::session(entry)),
            agent: entry
                .text(&settings.agent_name)
                .map(AgentRef::named)
                .or_else(|| conventions::agent(entry)),
        };
        Self {
            entries,
            parents: entries.iter().map(parent).collect(),
            claims: entries.iter().map(claim).collect(),
        }
    }

    /// An entry and then its ancestors, as far as they are here.
    pub fn lineage(&self, position: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(position), |at| self.parents[*at]).take(DEEPEST)
    }

    /// The claim of the first of `positions`, with its gaps filled from the rest.
    pub fn claim(&self, positions: impl IntoIterator<Item = usize>) -> Claim {
        positions.into_iter().map(|at| &self.claims[at]).fold(Claim::default(), |near, far| Claim {
            agent_id: near.agent_id.or_else(|| far.agent_id.clone()),
            session: near.session.or_else(|| far.session.clone()),
            agent: near.agent.or_else(|| far.agent.clone()),
        })
    }
}

/// Whether two things that may be unknown could be the same.
pub fn agree<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
    one.zip(other).is_none_or(|(one, other)| one == other)
}
