//! What this process has done since it started.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use super::histogram::Histogram;
use super::parts::{Heartbeat, PartStatus};
use crate::domain::report::Report;
use crate::domain::string_enum;
use crate::domain::units::Timestamp;
use crate::observe::clock;
use crate::scoring::engine::Applied;
use crate::scoring::fleet_metrics::LabelSets;

/// Declares the counters, each with the help text of its metric.
macro_rules! counters {
    ($($variant:ident: $help:literal,)+) => {
        string_enum! { pub enum Counter { $($variant),+ } }

        impl Counter {
            pub fn help(self) -> &'static str {
                match self { $(Self::$variant => $help),+ }
            }
        }
    };
}

counters! {
    Events: "Events scored.",
    Ignored: "Events that changed nothing, such as resends and empty frames.",
    Reports: "Reports committed.",
    Triggers: "Triggers in committed reports.",
    DeadLetters: "Records set aside as dead letters.",
    Rejected: "Events refused over HTTP.",
    Forwarded: "Events sent on to the partition that their agent belongs to.",
    Commits: "Transactions committed.",
    Aborts: "Transactions that failed, or whose outcome was unknown.",
    Stored: "Reports written to ClickHouse.",
    Unrelated: "Spans and log records that gave no event.",
}

/// Counts that take effect only if their transaction commits.
#[derive(Debug, Default)]
pub struct PendingCounts {
    counts: [u64; Counter::ALL.len()],
    /// When the events arrived, in runs of one millisecond.
    arrivals: Vec<(Timestamp, u64)>,
}

impl PendingCounts {
    pub fn add(&mut self, counter: Counter) {
        self.counts[counter as usize] += 1;
    }

    pub fn append(&mut self, mut later: Self) {
        self.counts.iter_mut().zip(later.counts).for_each(|(count, more)| *count += more);
        self.arrivals.append(&mut later.arrivals);
    }

    /// Counts an event that the engine took, and hands on its report.
    pub fn applied(&mut self, applied: Applied, arrival: Timestamp) -> Option<Box<Report>> {
        self.add(Counter::Events);
        match self.arrivals.last_mut() {
            Some((at, count)) if *at == arrival => *count += 1,
            _ => self.arrivals.push((arrival, 1)),
        }
        match applied {
            Applied::Reported(report) => return Some(report),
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
    heartbeats: Mutex<Vec<Arc<Heartbeat>>>,
    pub(super) event_latency: Histogram,
    pub(super) commit_duration: Histogram,
    pub(super) label_sets: OnceLock<Arc<LabelSets>>,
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
        Arc::new(Self {
            started_at: clock::now(),
            counters: Default::default(),
            heartbeats: Mutex::default(),
            event_latency: Histogram::default(),
            commit_duration: Histogram::default(),
            label_sets: OnceLock::new(),
        })
    }

    /// Names the table that this process's engines count their sessions in.
    pub fn set_label_sets(&self, label_sets: Arc<LabelSets>) {
        _ = self.label_sets.set(label_sets);
    }

    pub fn add(&self, counter: Counter, count: u64) {
        self.counters[counter as usize].fetch_add(count, Relaxed);
    }

    pub fn commit(&self, pending: PendingCounts) {
        Counter::ALL.iter().zip(pending.counts).for_each(|(counter, count)| self.add(*counter, count));
        let now = clock::now();
        // A broker's clock may be ahead of ours.
        let waits = pending.arrivals.into_iter().map(|(at, count)| (now.seconds_since(at).max(0.0), count));
        self.event_latency.record(waits);
    }

    pub fn note_commit(&self, took: Duration) {
        self.commit_duration.record([(took.as_secs_f64(), 1)]);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    /// Registers one of the process's loops. Unless it is `essential`, its stall leaves us ready.
    pub fn heartbeat(&self, name: impl Into<String>, essential: bool) -> Arc<Heartbeat> {
        let heartbeat = Arc::new(Heartbeat::new(name.into(), essential));
        self.heartbeats.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::clone(&heartbeat));
        heartbeat
    }

    pub fn parts(&self) -> Vec<PartStatus> {
        let heartbeats = self.heartbeats.lock().unwrap_or_else(PoisonError::into_inner);
        heartbeats.iter().map(|heartbeat| heartbeat.part()).collect()
    }

    pub fn sessions(&self) -> u64 {
        self.parts().iter().map(|part| part.sessions).sum()
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            started_at: self.started_at,
            timestamp: clock::now(),
            sessions: self.sessions(),
            lag: self.parts().iter().map(|part| part.lag).sum(),
            counters: Counter::ALL.iter().map(|counter| (counter.as_str(), self.get(*counter))).collect(),
        }
    }
}
