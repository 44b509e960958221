//! The metrics in Prometheus's text format, which every scraper reads.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::{Registry, Unit};

use super::Stats;
use super::histogram::{BOUNDS, Totals};
use super::metrics::{self, Kind, Metric};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn page(stats: &Arc<Stats>) -> String {
    let (mut registry, mut page) = (Registry::with_prefix("rotwatch"), String::new());
    registry.register_collector(Box::new(AllMetrics(Arc::clone(stats))));
    prometheus_text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

struct AllMetrics(Arc<Stats>);

impl fmt::Debug for AllMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AllMetrics")
    }
}

impl Collector for AllMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Metric { name, help, kind } in metrics::all() {
            let (unit, metric_type) = match kind {
                Kind::Counter(_) | Kind::Dollars(_) => (None, MetricType::Counter),
                Kind::Gauge(_) => (None, MetricType::Gauge),
                Kind::Age(_) => (Some(&Unit::Seconds), MetricType::Gauge),
                Kind::Durations(_) => (Some(&Unit::Seconds), MetricType::Histogram),
            };
            let mut metric = encoder.encode_descriptor(name, help, unit, metric_type)?;
            match kind {
                Kind::Counter(read) => read(&self.0).iter().try_for_each(|(labels, value)| {
                    metric.encode_family(labels)?.encode_counter::<NoLabelSet, _, u64>(value, None)
                }),
                Kind::Dollars(read) => read(&self.0).iter().try_for_each(|(labels, value)| {
                    metric.encode_family(labels)?.encode_counter::<NoLabelSet, _, u64>(value, None)
                }),
                Kind::Gauge(read) => read(&self.0)
                    .iter()
                    .try_for_each(|(labels, value)| metric.encode_family(labels)?.encode_gauge(value)),
                Kind::Age(read) => read(&self.0)
                    .iter()
                    .try_for_each(|(labels, value)| metric.encode_family(labels)?.encode_gauge(value)),
                Kind::Durations(pick) => {
                    let Totals { sum, counts } = pick(&self.0).totals();
                    let buckets = Vec::from_iter(BOUNDS.into_iter().chain([f64::INFINITY]).zip(counts));
                    metric.encode_histogram::<NoLabelSet>(sum, counts.iter().sum(), &buckets, None)
                }
            }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::Progress;

    fn assert_lines(stats: &Arc<Stats>, expected: &[&str]) {
        let page = page(stats);
        for line in expected {
            assert!(page.lines().any(|found| found == *line), "expected {line} in: {page}");
        }
    }

    #[test]
    fn a_bucket_holds_all_up_to_and_including_its_bound() {
        let stats = Stats::new();
        stats.event_latency.record([(0.25, 2), (0.375, 1), (7200.0, 1)]);
        assert_lines(
            &stats,
            &[
                r#"rotwatch_event_latency_seconds_bucket{le="0.15"} 0"#,
                r#"rotwatch_event_latency_seconds_bucket{le="0.25"} 2"#,
                r#"rotwatch_event_latency_seconds_bucket{le="3600"} 3"#,
                r#"rotwatch_event_latency_seconds_bucket{le="+Inf"} 4"#,
                "rotwatch_event_latency_seconds_sum 7200.875",
                "rotwatch_event_latency_seconds_count 4",
            ],
        );
    }

    #[test]
    fn a_worker_shows_its_lag_and_what_its_restores_have_left() {
        let stats = Stats::new();
        let restores = [(10, Some(100)), (7, Some(5)), (3, None)].map(|(next, end)| Progress { next, end });
        let heartbeat = stats.heartbeat("score.0", true);
        heartbeat.set_partitions(2, restores.into_iter());
        heartbeat.set_lag(41);
        assert_lines(
            &stats,
            &[
                r#"rotwatch_lag_records{part="score.0"} 41"#,
                r#"rotwatch_running_partitions{part="score.0"} 2"#,
                r#"rotwatch_restoring_partitions{part="score.0"} 3"#,
                r#"rotwatch_restore_remaining_records{part="score.0"} 90"#,
            ],
        );
    }
}
