//! What this process has done since it started.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use super::vitals::{Pulse, Vital};
use crate::clock;
use crate::engine::Applied;
use crate::report::Report;
use crate::units::{Timestamp, words};

words! {
    Counter {
        Events = "events",
        /// Resends and empty frames.
        Ignored = "ignored",
        Reports = "reports",
        Triggers = "triggers",
        DeadLetters = "dead_letters",
        /// Refused over HTTP.
        Rejected = "rejected",
        /// Sent on to the partition that their agent belongs to.
        Forwarded = "forwarded",
        Commits = "commits",
        Aborts = "aborts",
        /// Reports written to ClickHouse.
        Stored = "stored",
    }
}

/// Counts that take effect only if their transaction commits.
#[derive(Debug, Default)]
pub struct Tally([u64; Counter::ALL.len()]);

impl Tally {
    pub fn add(&mut self, counter: Counter) {
        self.0[counter as usize] += 1;
    }

    /// Counts an event that the engine took, and hands on its report.
    pub fn applied(&mut self, applied: Applied) -> Option<Report> {
        self.add(Counter::Events);
        match applied {
            Applied::Reported(report) => return Some(*report),
            Applied::Ignored => self.add(Counter::Ignored),
            Applied::Quietly => {}
        }
        None
    }

    pub fn report(&mut self, report: &Report) {
        self.add(Counter::Reports);
        report.triggers().for_each(|_| self.add(Counter::Triggers));
    }
}

pub struct Stats {
    started_at: Timestamp,
    counters: [AtomicU64; Counter::ALL.len()],
    pulses: Mutex<Vec<Arc<Pulse>>>,
}

/// The counters are cumulative, so a snapshot that is lost or written twice changes no total.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub started_at: Timestamp,
    pub timestamp: Timestamp,
    pub sessions: u64,
    pub lag: u64,
    pub counters: Vec<(&'static str, u64)>,
}

impl Stats {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { started_at: clock::now(), counters: Default::default(), pulses: Mutex::default() })
    }

    pub fn add(&self, counter: Counter, count: u64) {
        self.counters[counter as usize].fetch_add(count, Relaxed);
    }

    pub fn commit(&self, tally: Tally) {
        Counter::ALL.iter().zip(tally.0).for_each(|(counter, count)| self.add(*counter, count));
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    /// Registers one of the process's loops. Unless it is `essential`, its stall leaves us ready.
    pub fn pulse(&self, name: impl Into<String>, essential: bool) -> Arc<Pulse> {
        let pulse = Arc::new(Pulse::new(name.into(), essential));
        self.pulses.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::clone(&pulse));
        pulse
    }

    pub fn vitals(&self) -> Vec<Vital> {
        let pulses = self.pulses.lock().unwrap_or_else(PoisonError::into_inner);
        pulses.iter().map(|pulse| pulse.vital()).collect()
    }

    pub fn sessions(&self) -> u64 {
        self.vitals().iter().map(|vital| vital.sessions).sum()
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            started_at: self.started_at,
            timestamp: clock::now(),
            sessions: self.sessions(),
            lag: self.vitals().iter().map(|vital| vital.lag).sum(),
            counters: Counter::ALL.iter().map(|counter| (counter.as_str(), self.get(*counter))).collect(),
        }
    }
}
