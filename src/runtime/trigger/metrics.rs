//! What `trigger` has done and has yet to do, for Prometheus.

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, get};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::delivery::DeliveryStatus;
use crate::observe::{Condition, Stats};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type ByOutcome = Family<[(&'static str, &'static str); 1], Counter>;

/// Clones share their figures.
#[derive(Clone, Default)]
pub struct Metrics {
    pub(super) outcomes: ByOutcome,
    pub(super) notifications: ByOutcome,
    pub(super) waiting: Gauge,
}

impl Metrics {
    pub fn route<S: Clone + Send + Sync + 'static>(&self, stats: Arc<Stats>) -> MethodRouter<S> {
        // Zeros are given too, or a rate would miss a series' first rise.
        for outcome in DeliveryStatus::ALL {
            drop(self.outcomes.get_or_create(&[("outcome", outcome.as_str())]));
        }
        for outcome in ["sent", "failed"] {
            drop(self.notifications.get_or_create(&[("outcome", outcome)]));
        }
        let metrics = self.clone();
        get(async move || ([(CONTENT_TYPE, OPEN_METRICS)], metrics.page(&stats)))
    }

    fn page(&self, stats: &Stats) -> String {
        let (stalled, lag) = (Family::<[(&str, String); 1], Gauge>::default(), <Gauge>::default());
        for part in stats.parts() {
            lag.inc_by(part.lag.cast_signed());
            stalled.get_or_create(&[("part", part.name)]).set((part.condition != Condition::Working).into());
        }
        let mut registry = Registry::with_prefix("rotwatch_trigger");
        registry.register("outcomes", "Lines of output, by outcome", self.outcomes.clone());
        registry.register("notifications", "Posts of a message, by outcome", self.notifications.clone());
        registry.register("waiting", "Triggers that wait for a call", self.waiting.clone());
        registry.register("stalled", "1 for a part that isn't working", stalled);
        registry.register("lag_records", "Reports on Kafka that are yet to be read", lag);
        let mut page = String::new();
        encode(&mut page, &registry).expect("a string takes any text");
        page
    }
}
