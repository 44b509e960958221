//! Live sessions, triggers, spend and the latest event, by source. They are kept up as sessions change, so
//! reading them visits no session.

mod label_sets;
mod spend;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use label_sets::{LabelSet, LabelSets, Metrics};
pub use spend::Spend;

use crate::domain::report::{Report, Status};
use crate::domain::units::Timestamp;
use crate::scoring::context::{Identity, Tracked};
use label_sets::{BySignal, ByStatus};

/// How a session was last counted. It isn't stored: a restored session is counted afresh.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct MetricSlot {
    place: Option<u16>,
    status: Option<Status>,
}

/// What the metrics need to know of a session.
pub struct SessionStatus<'a> {
    pub slot: &'a mut MetricSlot,
    pub identity: &'a Tracked<Identity>,
    /// None once it has ended.
    pub status: Option<Status>,
    pub arrived_at: Timestamp,
}

/// One engine's counts. They show in `LabelSets` from `publish` until this is dropped.
pub struct FleetMetrics {
    label_sets: Arc<LabelSets>,
    /// In the order of the table of sources.
    rows: Vec<Option<Row>>,
}

#[derive(Default)]
struct Row {
    sessions: usize,
    live: ByStatus,
    published: ByStatus,
    /// None if nothing has been reported since the last seal.
    new: Option<Counts>,
    sealed: Counts,
    heard_at: Option<Timestamp>,
    /// A session has been erased, and no `publish` has yet found others.
    has_erased: bool,
}

#[derive(Default)]
struct Counts {
    triggers: BySignal,
    spend: Spend,
}

impl FleetMetrics {
    pub fn new(label_sets: Arc<LabelSets>) -> Self {
        Self { label_sets, rows: Vec::new() }
    }

    /// Call it before the session's changes are taken. It locks only if the identity is among them.
    pub fn count(&mut self, SessionStatus { slot, identity, status, arrived_at }: SessionStatus) {
        self.forget(*slot);
        let known = slot.place.filter(|_| !identity.has_changed());
        *slot = MetricSlot { place: known.or_else(|| Some(self.hold(identity))), status };
        if let Some(row) = self.row(*slot) {
            row.sessions += 1;
            status.into_iter().for_each(|status| row.live[status as usize] += 1);
            row.heard_at = row.heard_at.max(Some(arrived_at));
        }
    }

    pub fn count_report(&mut self, report: &Report, status_for_metrics: SessionStatus) {
        if report.cost.charges.is_empty() && report.triggers().next().is_none() {
            return;
        }
        self.count(SessionStatus { slot: status_for_metrics.slot, ..status_for_metrics });
        if let Some(row) = self.row(*status_for_metrics.slot) {
            let new = row.new.get_or_insert_default();
            report.triggers().for_each(|advice| new.triggers[advice.signal as usize] += 1);
            new.spend.count(report);
        }
    }

    pub fn forget(&mut self, slot: MetricSlot) {
        if let Some(row) = self.row(slot) {
            row.sessions -= 1;
            slot.status.into_iter().for_each(|status| row.live[status as usize] -= 1);
        }
    }

    /// As `forget`, and the source's series go too if this was its last session.
    pub fn erase(&mut self, slot: MetricSlot) {
        self.forget(slot);
        self.row(slot).into_iter().for_each(|row| row.has_erased = true);
    }

    /// Marks the end of a batch. A counter can't fall, so what comes later waits for a commit of its own.
    pub fn seal(&mut self) {
        for Row { new, sealed, .. } in self.rows.iter_mut().flatten() {
            let Some(new) = new.take() else { continue };
            sealed.triggers.iter_mut().zip(new.triggers).for_each(|(count, more)| *count += more);
            sealed.spend += new.spend;
        }
    }

    /// Call it when all that was sealed has been committed.
    pub fn publish(&mut self) {
        for (held, source) in self.rows.iter_mut().zip(self.label_sets.lock().iter_mut()) {
            let Some(row) = held else { continue };
            for (total, (now, before)) in source.live.iter_mut().zip(row.live.iter().zip(row.published)) {
                *total = *total + now - before;
            }
            row.published = row.live;
            for (total, new) in source.triggers.iter_mut().zip(std::mem::take(&mut row.sealed.triggers)) {
                *total += new;
            }
            source.spend += row.sealed.spend.take_rises();
            source.heard_at = source.heard_at.max(row.heard_at);
            if row.sessions == 0 && row.new.is_none() {
                source.holders -= 1;
                if row.has_erased {
                    source.clear_if_unused();
                }
                *held = None;
            } else if row.sessions > 0 {
                row.has_erased = false;
            }
        }
    }

    fn row(&mut self, slot: MetricSlot) -> Option<&mut Row> {
        self.rows[usize::from(slot.place?)].as_mut()
    }

    /// Finds the source of `who`, and keeps its place from being given to another.
    fn hold(&mut self, who: &Identity) -> u16 {
        let mut table = self.label_sets.lock();
        let place = self.label_sets.place(&mut table, who);
        self.rows.resize_with(table.len(), || None);
        self.rows[place].get_or_insert_with(|| {
            table[place].holders += 1;
            Row::default()
        });
        place as u16
    }
}

/// A partition that leaves takes its sessions with it, and whatever it hadn't committed.
impl Drop for FleetMetrics {
    fn drop(&mut self) {
        for row in self.rows.iter_mut().flatten() {
            *row = Row { published: row.published, ..Row::default() };
        }
        self.publish();
    }
}
