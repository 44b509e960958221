//! Whose context each act belongs to.
//!
//! An agent's id is its session, and `session/name` for one that stands apart from others in it. A parent
//! span ends last and often comes in a later request, so a name that only a parent gives changes the id
//! only where there plainly are several agents.

use std::collections::{HashMap, HashSet};

use super::conventions::{Act, AgentRef, Product};
use super::tree::{Claim, Tree, agree};
use crate::domain::event::Cause;

/// How far back among its siblings a tool looks for the call that asked for it.
const SIBLINGS: usize = 16;

#[derive(Debug, Clone)]
pub struct Owner {
    pub agent_id: String,
    pub session_id: String,
    pub agent_name: Option<String>,
    pub parent_agent_id: Option<String>,
}

/// One for each of `acts`, which are in order of time. None where nothing names a session.
pub fn of(acts: &[Act], tree: &Tree) -> Vec<Option<Owner>> {
    let tools = acts.iter().filter(|act| act.kind == Cause::ToolCall).flat_map(Act::positions).collect();
    let standings = Vec::from_iter(acts.iter().map(|act| Standing::of(act, &tools, tree)));
    let apart = apart(&standings);
    let mut owners = Vec::from_iter(acts.iter().zip(&standings).map(|(act, standing)| match &act.product {
        Some(product) => standing.in_product(product),
        None => standing.in_library(&apart),
    }));

    // Few instrumentations say as much on a tool's span as on a call's.
    let place = |at: usize| (&tree.entries[at].trace_id, &tree.entries[at].parent_id);
    let mut calls = HashMap::<_, Vec<usize>>::new();
    for (index, act) in acts.iter().enumerate().filter(|(_, act)| act.product.is_none()) {
        if act.kind == Cause::LlmCall {
            act.positions().for_each(|at| calls.entry(place(at)).or_default().push(index));
            continue;
        }
        let siblings = act.positions().filter_map(|at| calls.get(&place(at)));
        let mut callers = siblings.flat_map(|calls| calls.iter().rev().take(SIBLINGS));
        if let Some(caller) = callers.find(|call| standings[**call].may_own(&standings[index])) {
            owners[index] = owners[*caller].clone();
        }
    }
    owners
}

struct Standing {
    /// From the act's own spans, and else from those around them.
    claim: Claim,
    /// The conversation, or failing that the trace.
    session: Option<String>,
    is_call: bool,
    /// Its own spans name its agent.
    is_named: bool,
    /// Its agent runs inside a tool or another agent.
    is_nested: bool,
    outer_agent: Option<AgentRef>,
}

/// Sessions, each with the key of an agent that stands apart in it.
type Apart<'a> = HashSet<(&'a str, &'a str)>;

fn apart(standings: &[Standing]) -> Apart<'_> {
    let (mut apart, mut outermost) = (Apart::new(), HashMap::<_, HashSet<_>>::new());
    let calls = standings.iter().filter(|standing| standing.is_call);
    let callers: Apart =
        calls.filter_map(|call| Some((call.session.as_deref()?, &*call.claim.agent.as_ref()?.key))).collect();
    for standing in standings {
        let (Some(session), Some(agent)) = (&standing.session, &standing.claim.agent) else { continue };
        // Where calls are here to decide, a name on a tool's span doesn't.
        let decides = standing.is_call || !callers.contains(&(session.as_str(), agent.key.as_str()));
        if (standing.is_named && decides) || standing.is_nested {
            apart.insert((session, &agent.key));
        }
        if !standing.is_nested {
            outermost.entry(session.as_str()).or_default().insert(agent.key.as_str());
        }
    }
    for (session, peers) in outermost.into_iter().filter(|(_, peers)| peers.len() > 1) {
        apart.extend(peers.into_iter().map(|key| (session, key)));
    }
    apart
}

impl Standing {
    fn of(act: &Act, tools: &HashSet<usize>, tree: &Tree) -> Self {
        let lineage = Vec::from_iter(act.positions().flat_map(|at| tree.lineage(at)));
        let claim = tree.claim(act.positions().chain(lineage.iter().copied()));
        let agent_at = |at: &usize| tree.claims[*at].agent.as_ref();
        let is_ours = |agent: &AgentRef| claim.agent.as_ref().is_some_and(|ours| ours.is(agent));
        let lineage = Vec::from_iter(tree.lineage(act.position));
        let outside = lineage.iter().rposition(|at| agent_at(at).is_some_and(is_ours));
        let outside = outside.map_or(&[][..], |last| &lineage[last + 1..]);
        let outer_agent = outside.iter().find_map(agent_at).cloned();
        let trace_id = Some(&tree.entries[act.position].trace_id).filter(|id| !id.is_empty());
        Self {
            session: claim.session.as_ref().or(trace_id).or(claim.agent_id.as_ref()).cloned(),
            is_call: act.kind == Cause::LlmCall,
            is_named: act.positions().any(|at| agent_at(&at).is_some()),
            is_nested: outer_agent.is_some() || outside.iter().any(|at| tools.contains(at)),
            outer_agent,
            claim,
        }
    }

    fn may_own(&self, tool: &Self) -> bool {
        let agents = self.claim.agent.as_ref().zip(tool.claim.agent.as_ref());
        agree(self.claim.agent_id.as_ref(), tool.claim.agent_id.as_ref())
            && agree(self.claim.session.as_ref(), tool.claim.session.as_ref())
            && agents.is_none_or(|(ours, theirs)| ours.is(theirs))
    }

    fn in_library(&self, apart: &Apart) -> Option<Owner> {
        let session = self.session.as_deref()?;
        let id = |agent: &Option<AgentRef>| match agent {
            Some(agent) if apart.contains(&(session, agent.key.as_str())) => {
                format!("{session}/{}", agent.key)
            }
            _ => session.to_owned(),
        };
        let Claim { agent_id, agent, .. } = &self.claim;
        Some(Owner {
            agent_id: agent_id.clone().unwrap_or_else(|| id(agent)),
            session_id: session.to_owned(),
            agent_name: agent.as_ref().and_then(|agent| agent.name.clone()),
            parent_agent_id: (self.is_nested && agent_id.is_none()).then(|| id(&self.outer_agent)),
        })
    }

    fn in_product(&self, product: &Product) -> Option<Owner> {
        let session = self.session.as_ref()?;
        let main = self.claim.agent_id.as_ref().unwrap_or(session);
        let id = |sub: &Option<String>| sub.as_ref().map_or(main.clone(), |sub| format!("{main}/{sub}"));
        let name = self.claim.agent.as_ref().and_then(|agent| agent.name.clone());
        Some(Owner {
            agent_id: id(&product.sub_agent),
            session_id: session.clone(),
            agent_name: name.or(Some(product.name.into())),
            parent_agent_id: product.sub_agent.is_some().then(|| id(&product.spawned_by)),
        })
    }
}
