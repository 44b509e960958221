//! One call is often recorded twice: by a framework, and by the client library under it.

use std::collections::HashMap;

use super::Entry;
use super::conventions::{Operation, fill};
use super::tree::{Tree, agree};
use crate::domain::event::Cause;
use crate::domain::units::hash;

const SECOND: u64 = 1_000_000_000;

/// Leaves one operation for each call. The others become its `copies`.
pub fn merge(mut operations: Vec<Operation>, tree: &Tree) -> Vec<Operation> {
    unwrap(&mut operations, tree);
    operations.sort_by_key(|operation| (operation.kind != Cause::LlmCall, operation.counts, operation.at));
    operations.dedup_by(|later, earlier| {
        let same = are_twins(earlier, later, tree);
        if same {
            fill(&mut earlier.fields, &later.fields);
            earlier.copies.extend(later.positions());
        }
        same
    });
    operations.sort_by_key(|operation| operation.position);
    operations
}

/// A span around another of its kind is a copy of it, or a sum over several.
fn unwrap(operations: &mut Vec<Operation>, tree: &Tree) {
    let by_position: HashMap<_, _> =
        operations.iter().enumerate().map(|(index, operation)| (operation.position, index)).collect();
    let mut is_wrapper = vec![false; operations.len()];
    for inner in 0..operations.len() {
        if operations[inner].harness.is_some() {
            continue;
        }
        let around =
            tree.lineage(operations[inner].position).skip(1).filter_map(|at| by_position.get(&at).copied());
        for outer in around.take_while(|outer| *outer != inner) {
            let Ok([operation, wrapper]) = operations.get_disjoint_mut([inner, outer]) else { break };
            // A call inside a tool is a sub-agent's. One that failed inside one that didn't was retried.
            let wraps = wrapper.kind == operation.kind
                && wrapper.harness.is_none()
                && (operation.kind == Cause::LlmCall || is_same_tool(operation, wrapper, tree))
                && (operation.counts.is_some() || wrapper.counts.is_none());
            if !wraps {
                break;
            }
            if operation.counts == wrapper.counts {
                fill(&mut operation.fields, &wrapper.fields);
            }
            operation.copies.push(wrapper.position);
            is_wrapper[outer] = true;
        }
    }
    let mut is_wrapper = is_wrapper.into_iter();
    operations.retain(|_| is_wrapper.next() == Some(false));
}

/// Further down, a tool of the same name is a sub-agent's.
fn is_same_tool(inner: &Operation, outer: &Operation, tree: &Tree) -> bool {
    tree.lineage(inner.position).nth(1) == Some(outer.position)
        && inner.fields["tool"] == outer.fields["tool"]
        && agree(inner.fields["call_id"].as_str(), outer.fields["call_id"].as_str())
}

/// Instrumentations that don't know of each other write their spans side by side, or in two traces.
fn are_twins(earlier: &Operation, later: &Operation, tree: &Tree) -> bool {
    let (operations, is_call) = ([earlier, later], |operation: &Operation| {
        operation.kind == Cause::LlmCall && operation.harness.is_none()
    });
    let [first, second] = operations.map(|operation| &tree.entries[operation.position]);
    if !operations.into_iter().all(is_call) || first.scope == second.scope || second.start >= first.end {
        return false;
    }
    let [one, other] = operations.map(|operation| tree.ids(operation.positions()));
    // Failures have no counts, so only a trace shows that two are one.
    let related =
        first.trace_id == second.trace_id || (first.resource == second.resource && earlier.counts.is_some());
    related
        && earlier.counts == later.counts
        && agree(earlier.fields["call_id"].as_str(), later.fields["call_id"].as_str())
        && agree(one.agent_id, other.agent_id)
        && agree(one.session, other.session)
        && agree(one.key, other.key)
}

/// Copies that come in different requests may share no id, but they share their counts and their start.
/// After a call of a second or more, no next call can start in the same second.
pub fn event_id(operation: &Operation, entry: &Entry) -> String {
    match operation.counts.filter(|_| entry.end - entry.start >= SECOND && operation.harness.is_none()) {
        Some((input, output)) => {
            let likeness = format!("{}.{}.{}.{}", entry.trace_id, entry.start / SECOND, input.0, output.0);
            format!("{:016x}", hash(&likeness))
        }
        None => entry.id(),
    }
}
