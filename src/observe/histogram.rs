//! A metric of durations, for Prometheus and for OTLP.

use std::sync::{Mutex, OnceLock, PoisonError};

/// In seconds, from one flush to disk to a backlog of an hour.
pub const BOUNDS: [f64; 16] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 3600.0];

#[derive(Default)]
pub struct Histogram {
    /// Both libraries' histograms take a lock for each value. This takes one for a whole transaction.
    totals: Mutex<Totals>,
    /// Set only if metrics are exported over OTLP.
    pub otlp: OnceLock<opentelemetry::metrics::Histogram<f64>>,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub sum: f64,
    /// One for each bound, and a last for all that is longer.
    pub counts: [u64; BOUNDS.len() + 1],
}

impl Histogram {
    /// Takes durations, each with the number of times that it occurred.
    pub fn record(&self, durations: impl IntoIterator<Item = (f64, u64)>) {
        let mut totals = self.totals.lock().unwrap_or_else(PoisonError::into_inner);
        for (seconds, times) in durations {
            totals.counts[BOUNDS.partition_point(|bound| *bound < seconds)] += times;
            totals.sum += seconds * times as f64;
            if let Some(otlp) = self.otlp.get() {
                (0..times).for_each(|_| otlp.record(seconds, &[]));
            }
        }
    }

    pub fn totals(&self) -> Totals {
        *self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
