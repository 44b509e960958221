//! The weighted mean staleness of chunks, kept up as time passes without walking them all.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use crate::domain::units::Timestamp;

/// A chunk's freshness falls in a line from 1 now to 0 at the horizon, one task lifetime ago.
#[derive(Debug, Clone, Default)]
pub struct Ages {
    weights: BTreeMap<Timestamp, i64>,
    total_weight: i128,
    /// Of the chunks that are stale whatever their age.
    stale_weight: i128,
    horizon: Timestamp,
    /// Over chunks modified after the horizon: their weight, and their weight times their time.
    weight: i128,
    moment: i128,
}

impl Ages {
    /// A negative weight takes a chunk away.
    pub fn add(&mut self, modified_at: Timestamp, weight: i64) {
        let at_that_time = self.weights.entry(modified_at).or_default();
        *at_that_time += weight;
        if *at_that_time == 0 {
            self.weights.remove(&modified_at);
        }
        let weight = i128::from(weight);
        self.total_weight += weight;
        if modified_at > self.horizon {
            self.weight += weight;
            self.moment += weight * i128::from(modified_at.0);
        }
    }

    /// Takes a chunk that is stale whatever its age.
    pub fn add_stale(&mut self, weight: i64) {
        self.stale_weight += i128::from(weight);
    }

    pub fn move_horizon(&mut self, to: Timestamp) {
        let from = std::mem::replace(&mut self.horizon, to);
        if from == to || self.weights.is_empty() {
            return;
        }
        let sign = if to > from { -1 } else { 1 };
        for (at, weight) in self.weights.range((Excluded(from.min(to)), Included(from.max(to)))) {
            self.weight += i128::from(sign * weight);
            self.moment += i128::from(sign * weight) * i128::from(at.0);
        }
    }

    pub fn freshness(&self, now: Timestamp) -> Option<f64> {
        self.mean(now, self.total_weight + self.stale_weight)
    }

    /// Leaves out the chunks that are stale whatever their age.
    pub fn freshness_by_age(&self, now: Timestamp) -> Option<f64> {
        self.mean(now, self.total_weight)
    }

    fn mean(&self, now: Timestamp, total_weight: i128) -> Option<f64> {
        let lifetime = i128::from(now.0 - self.horizon.0);
        let remaining = self.moment - self.weight * i128::from(self.horizon.0);
        let whole = total_weight * lifetime;
        (whole > 0).then(|| remaining as f64 / whole as f64)
    }
}
