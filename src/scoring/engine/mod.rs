//! Events in; reports and state changes out. Every runtime drives this one loop.
//!
//! Nothing from here up does I/O or reads a clock: time is an argument.

mod admission;
mod ask;
mod ask_state;
mod forget;
mod judge;
mod key;
mod reload;
mod report;
mod resends;
mod rules;
mod seen;
mod session;
mod sessions;
pub mod state;
#[cfg(test)]
pub mod tests;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

pub use admission::{Load, Room};
pub use ask::Advice;
pub use forget::{Names, Selected, Selector};
pub use rules::Rules;
pub use state::{Restore, StateError, StateRecord};

use crate::domain::event::{Body, Event};
use crate::domain::limits;
use crate::domain::report::Report;
use crate::domain::units::Timestamp;
use crate::scoring::context::Context;
use crate::scoring::fleet_metrics::FleetMetrics;
pub use key::SessionKey;
use session::Session;
use sessions::Sessions;
use state::Writer;

pub struct Engine {
    pub fleet_metrics: FleetMetrics,
    rules: Arc<Rules>,
    sessions: Sessions,
    /// One entry for each session, at or before its latest arrival.
    idle_since: BinaryHeap<Reverse<(Timestamp, SessionKey)>>,
    changed: Vec<SessionKey>,
    erased: Vec<StateRecord>,
    unstored: usize,
}

pub enum Applied {
    Reported(Box<Report>),
    Quietly,
    /// A resend, an empty frame, or news for a session that is over.
    Ignored,
}

/// An event that is well formed, but can't be applied.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("labels: the session would have more than {} labels", limits::LABELS)]
    Labels,
    #[error("this instance has no room for another session: raise limits.agents, or add instances")]
    Full,
    #[error(
        "this instance's sessions fill their memory: raise its memory limit or limits.memory_mb, or add instances"
    )]
    Memory,
    #[error("a bug in rotwatch stopped this event from being scored, and its session is as it was: {0}")]
    Panicked(String),
}

impl Engine {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self {
            fleet_metrics: FleetMetrics::new(Arc::clone(&rules.label_sets)),
            rules,
            sessions: Sessions::default(),
            idle_since: BinaryHeap::new(),
            changed: Vec::new(),
            erased: Vec::new(),
            unstored: 0,
        }
    }

    pub fn restore(rules: Arc<Rules>, records: Restore) -> Result<Self, StateError> {
        let mut engine = Self::new(Arc::clone(&rules));
        for session in records.sessions(&rules.scoring) {
            let mut session = session?;
            engine.fleet_metrics.count(session.status_for_metrics());
            engine.idle_since.push(Reverse((session.reporting.arrived_at, session.key)));
            let key = engine.sessions.insert(session).key;
            engine.sessions.pack(key);
        }
        Ok(engine)
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    pub fn context(&mut self, agent_id: &str, session_id: Option<&str>) -> Option<&Context> {
        Some(&self.sessions.get(SessionKey::of(agent_id, session_id))?.context)
    }

    /// `arrival` times an event whose timestamp is missing or in the future, and starts the count to expiry.
    /// Without `room`, an event that would open a session is refused.
    pub fn apply(&mut self, event: &Event, arrival: Timestamp, room: bool) -> Result<Applied, Refusal> {
        self.follow_rules();
        let key = SessionKey::of(&event.agent_id, event.session_id.as_deref());
        let known = self.sessions.get(key);
        match (&event.body, &known) {
            (Body::LlmCall(call), _) if call.is_empty() => return Ok(Applied::Ignored),
            (Body::RecommendationResult { .. }, None) => return Ok(Applied::Ignored),
            (_, None) if !room => return Err(Refusal::Full),
            (_, Some(session)) if !session.context.identity.has_room_for(&event.labels) => {
                return Err(Refusal::Labels);
            }
            _ => {}
        }
        let session = match known {
            Some(session) => session,
            None => {
                self.idle_since.push(Reverse((arrival, key)));
                self.sessions.insert(Session::new(key, event, arrival))
            }
        };
        let before = session.context.chunks.unstored();
        let applied = session.apply(event, arrival, &self.rules);
        #[cfg(test)]
        assert!(event.trace_id.as_deref() != Some(tests::PANIC), "an injected panic");
        if let Applied::Reported(report) = &applied {
            session.reporting.asks.note(report);
            self.fleet_metrics.count_report(report, session.status_for_metrics());
        }
        self.unstored += session.context.chunks.unstored() - before;
        if !std::mem::replace(&mut session.unstored, true) {
            self.changed.push(key);
        }
        Ok(applied)
    }

    /// Closes sessions that have been idle too long at `now`, stopping early once their erasure
    /// comes to `most_records`, so that a mass expiry is spread over several transactions.
    pub fn expire(&mut self, now: Timestamp, most_records: usize) -> Vec<Report> {
        self.follow_rules();
        let cutoff = now.minus_seconds(self.rules.scoring.idle_seconds);
        let mut reports = Vec::new();
        while self.erased.len() < most_records
            && let Some(&Reverse((since, key))) = self.idle_since.peek()
            && since <= cutoff
        {
            self.idle_since.pop();
            if let Some(arrived_at) = self.sessions.arrived_at(key).filter(|at| *at > since) {
                self.idle_since.push(Reverse((arrived_at, key)));
            } else if let Some(mut session) = self.sessions.remove(key) {
                if let Some(report) = session.expire(&self.rules) {
                    self.fleet_metrics.count_report(&report, session.status_for_metrics());
                    reports.push(report);
                }
                self.fleet_metrics.forget(session.slot);
                session.erase(&mut Writer::new(|key, value| self.erased.push(StateRecord::new(key, value))));
            }
        }
        reports
    }

    /// About how many records `take_changes` would give.
    pub fn unstored(&self) -> usize {
        self.unstored + self.changed.len() + self.erased.len()
    }

    /// The records that bring stored state up to date. They must be written in this order.
    pub fn take_changes(&mut self) -> Vec<StateRecord> {
        let mut records = Vec::new();
        self.store_changes(|key, value| records.push(StateRecord::new(key, value)));
        records
    }

    /// `take_changes`, with each key and value lent to `sink`.
    pub fn store_changes(&mut self, mut sink: impl FnMut(&[u8], Option<&[u8]>)) {
        self.unstored = 0;
        for StateRecord { key, value } in std::mem::take(&mut self.erased) {
            sink(&key, value.as_deref());
        }
        let mut records = Writer::new(sink);
        for key in self.changed.drain(..) {
            self.sessions.store(key, |session| {
                self.fleet_metrics.count(session.status_for_metrics());
                session.store(&mut records);
            });
        }
        self.fleet_metrics.seal();
    }
}
