//! How each of the process's loops is doing, for `/readyz` and `/healthz`.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::domain::string_enum;

/// Every blocking call has a shorter deadline, so a loop this quiet is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(120);

string_enum! {
    /// From best to worst.
    pub enum Condition {
        Working,
        Restoring,
        Starting,
        /// Waiting for a server or a disk. It recovers by itself, and a restart wouldn't help.
        Stalled,
        /// The loop has stopped turning.
        Stuck,
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct PartStatus {
    pub name: String,
    pub condition: Condition,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    pub sessions: u64,
    /// Records waiting in its input.
    pub lag: u64,
    #[serde(skip)]
    pub essential: bool,
    /// Only a scoring worker on Kafka has any.
    #[serde(skip)]
    pub partitions: Option<Partitions>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Partitions {
    pub running: u64,
    pub restoring: u64,
    /// Offsets of the state topic that the restoring ones have yet to read.
    pub unread: u64,
}

/// How far a restore has come in its state partition.
#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    pub next: i64,
    pub end: Option<i64>,
}

pub struct Heartbeat {
    latest: Mutex<(PartStatus, Instant)>,
    obstacle: Mutex<Option<String>>,
}

impl Heartbeat {
    pub(super) fn new(name: String, essential: bool) -> Self {
        let part = PartStatus {
            name,
            condition: Condition::Starting,
            cause: None,
            sessions: 0,
            lag: 0,
            essential,
            partitions: None,
        };
        Self { latest: Mutex::new((part, Instant::now())), obstacle: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, (PartStatus, Instant)> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn beat(&self, condition: Condition) {
        let (part, at) = &mut *self.lock();
        if part.condition == Condition::Stalled && condition == Condition::Working {
            tracing::info!(part = part.name, "working again");
        }
        (part.condition, part.cause, *at) = (condition, None, Instant::now());
    }

    /// As `beat`, for a condition that passes by itself but holds work up meanwhile.
    pub fn explain(&self, condition: Condition, cause: String) {
        let (part, at) = &mut *self.lock();
        (part.condition, part.cause, *at) = (condition, Some(cause), Instant::now());
    }

    /// For a trouble that is seen from outside the loop. While it lasts, the part counts as stalled.
    pub fn set_obstacle(&self, obstacle: Option<String>) {
        let part = self.lock().0.name.clone();
        let mut known = self.obstacle.lock().unwrap_or_else(PoisonError::into_inner);
        match (&*known, &obstacle) {
            (_, Some(cause)) if *known != obstacle => tracing::warn!(part, "waiting: {cause}"),
            (Some(cause), None) => tracing::info!(part, "no longer so: {cause}"),
            _ => {}
        }
        *known = obstacle;
    }

    /// Logs the cause when it is new, so that a long outage doesn't flood the log.
    pub fn stall(&self, cause: impl Into<String>) {
        let ((part, at), cause) = (&mut *self.lock(), cause.into());
        if part.cause.as_ref() != Some(&cause) {
            tracing::warn!(part = part.name, "waiting: {cause}");
        }
        (part.condition, part.cause, *at) = (Condition::Stalled, Some(cause), Instant::now());
    }

    pub fn set_sessions(&self, sessions: usize) {
        self.lock().0.sessions = sessions as u64;
    }

    pub fn set_partitions(&self, running: usize, restores: impl ExactSizeIterator<Item = Progress>) {
        let restoring = restores.len() as u64;
        let unread = restores.map(|it| it.end.map_or(0, |end| (end - it.next).max(0) as u64)).sum();
        self.lock().0.partitions = Some(Partitions { running: running as u64, restoring, unread });
    }

    pub fn set_lag(&self, lag: u64) {
        self.lock().0.lag = lag;
    }

    pub(super) fn part(&self) -> PartStatus {
        let obstacle = self.obstacle.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let (part, at) = &*self.lock();
        let condition = match obstacle {
            _ if at.elapsed() > STUCK_AFTER => Condition::Stuck,
            Some(_) => Condition::Stalled,
            None => part.condition,
        };
        PartStatus { condition, cause: obstacle.or(part.cause.clone()), ..part.clone() }
    }
}
