//! Removing sessions on request, with no closing report.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::state::Writer;
use super::{Engine, StateRecord};
use crate::domain::event::Event;
use crate::domain::labels::Labels;
use crate::scoring::context::Identity;

/// Hashes of agents, sessions and labels, any of which selects a session. It is stored, and so holds no name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Selector(pub BTreeSet<u64>);

/// What a session is selected by.
#[derive(Clone, Copy, Default)]
pub struct Names<'a> {
    pub agent_id: &'a str,
    pub session_id: Option<&'a str>,
    pub parent_agent_id: Option<&'a str>,
    pub labels: Option<&'a Labels>,
}

impl Selector {
    /// Selects the agent's sessions, and those of its own sub-agents.
    pub fn agent(agent_id: &str) -> u64 {
        key(&["agent", agent_id])
    }

    pub fn session(agent_id: &str, session_id: &str) -> u64 {
        key(&["session", agent_id, session_id])
    }

    /// `label` is `key=value`.
    pub fn label(label: &str) -> u64 {
        key(&["label", label])
    }

    pub fn has_label(&self, key: &str, value: &str) -> bool {
        self.0.contains(&Self::label(&format!("{key}={value}")))
    }

    pub fn selects(&self, Names { agent_id, session_id, parent_agent_id, labels }: Names) -> bool {
        let agents = [agent_id].into_iter().chain(parent_agent_id).map(Self::agent);
        agents
            .chain([Self::session(agent_id, session_id.unwrap_or_default())])
            .any(|key| self.0.contains(&key))
            || labels.into_iter().flat_map(Labels::iter).any(|(key, value)| self.has_label(key, value))
    }
}

/// No UTF-8 has the byte between the parts, so no two lists run together.
fn key(parts: &[&str]) -> u64 {
    xxh3_64(&Vec::from_iter(parts.iter().map(|part| part.as_bytes())).join(&0xff))
}

macro_rules! names_from {
    ($($source:ty),+) => {$(
        impl<'a> From<&'a $source> for Names<'a> {
            fn from(who: &'a $source) -> Self {
                Self {
                    agent_id: &who.agent_id,
                    session_id: who.session_id.as_deref(),
                    parent_agent_id: who.parent_agent_id.as_deref(),
                    labels: Some(&who.labels),
                }
            }
        }
    )+};
}
names_from!(Event, Identity);

/// The sessions that an engine has selected.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Selected {
    pub sessions: usize,
    /// Others are left for another call.
    pub more: bool,
}

impl Engine {
    /// It visits every session.
    pub fn select(&self, selector: &Selector) -> Selected {
        Selected { sessions: self.sessions.keys_where(|who| selector.selects(who.into())).len(), more: false }
    }

    /// Removes what `select` counts, stopping early once the erasure comes to `most_records`.
    pub fn forget(&mut self, selector: &Selector, most_records: usize) -> Selected {
        let (keys, erased) =
            (self.sessions.keys_where(|who| selector.selects(who.into())), self.erased.len());
        let mut sessions = 0;
        while self.erased.len() - erased < most_records
            && let Some(session) = keys.get(sessions).and_then(|key| self.sessions.remove(*key))
        {
            sessions += 1;
            self.fleet_metrics.erase(session.slot);
            session.erase(&mut Writer::new(|key, value| self.erased.push(StateRecord::new(key, value))));
        }
        self.idle_since.retain(|entry| self.sessions.contains(entry.0.1));
        self.rules.label_sets.forget(|key, value| selector.has_label(key, value));
        Selected { sessions, more: sessions < keys.len() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::scoring::engine::Restore;
    use crate::scoring::engine::tests::{Run, With, call, chunk, event};

    #[test]
    fn open_and_packed_sessions_go_in_bounded_steps_and_leave_no_record_or_series() {
        let of = |agent: &str, team: &str| json!({"agent_id": agent, "labels": {"team": team}});
        let mut run = Run::under("# Metrics of its own.").then([
            chunk("c", 100).with(of("open", "gone")),
            event("session_ended").with(of("packed", "gone")),
            call(1000).with(of("other", "stays")),
        ]);
        let (mut stored, rules) = (Restore::default(), Arc::clone(&run.engine.rules));
        let mut commit = |engine: &mut Engine| {
            engine.store_changes(|key, value| stored.take(key, value).unwrap());
            engine.fleet_metrics.publish();
        };
        commit(&mut run.engine);
        let selector = Selector([Selector::label("team=gone")].into());
        assert_eq!(run.engine.select(&selector).sessions, 2);
        assert_eq!([(); 2].map(|()| run.engine.forget(&selector, 1).more), [true, false]);
        commit(&mut run.engine);
        assert_eq!(Vec::from_iter(rules.label_sets.heard().iter().map(|set| &set.values[0])), ["stays"]);
        assert_eq!(Engine::restore(rules, stored).unwrap().session_count(), 1);
    }
}
