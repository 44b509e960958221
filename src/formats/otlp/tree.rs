//! The entries of one request or file, with what their ancestors in it say about them.

use std::collections::HashMap;

use super::span::Ids;
use super::{Entry, Settings, conventions};

/// Bad ids can make a cycle.
const DEEPEST: usize = 100;

/// Each list has an item for each entry.
pub struct Tree<'a> {
    pub entries: &'a [Entry],
    parents: Vec<Option<usize>>,
    ids: Vec<Ids>,
}

impl<'a> Tree<'a> {
    pub fn new(entries: &'a [Entry], settings: &Settings) -> Self {
        let spans = entries.iter().enumerate().filter(|(_, entry)| !entry.span_id.is_empty());
        // Of a span that is here twice, the first is the one that is read.
        let spans: HashMap<_, _> =
            spans.rev().map(|(at, span)| ((&span.trace_id, &span.span_id), at)).collect();
        let parent = |entry: &Entry| spans.get(&(&entry.trace_id, &entry.parent_id)).copied();
        let ids = |entry: &Entry| {
            let (agent_id, session) = (entry.text(&settings.agent_id), entry.text(&settings.session_id));
            Ids { agent_id, session, ..Ids::named(entry.text(&settings.agent_name)) }
                .or(conventions::ids(entry))
        };
        Self {
            entries,
            parents: entries.iter().map(parent).collect(),
            ids: entries.iter().map(ids).collect(),
        }
    }

    /// An entry and then its ancestors, as far as they are here.
    pub fn lineage(&self, position: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(position), |at| self.parents[*at]).take(DEEPEST)
    }

    /// The ids of the first of `positions`, with their gaps filled from the rest.
    pub fn ids(&self, positions: impl IntoIterator<Item = usize>) -> Ids {
        positions.into_iter().map(|at| self.ids[at].clone()).fold(Ids::default(), Ids::or)
    }
}

/// Whether two things that may be unknown could be the same.
pub fn agree<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
    one.zip(other).is_none_or(|(one, other)| one == other)
}
