//! The metrics in Prometheus's text format, which every scraper reads.

use std::fmt::{self, Display, Formatter};

use super::Stats;
use super::histogram::{BOUNDS, Buckets};
use super::metrics::{self, Kind, Labels, Metric, label};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct Page<'a>(pub &'a Stats);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for Metric { name, help, kind } in metrics::all() {
            let (suffix, word) = match kind {
                Kind::Counter(_) => ("_total", "counter"),
                Kind::Gauge(_) => ("", "gauge"),
                Kind::Age(_) => ("_seconds", "gauge"),
                Kind::Durations(_) => ("_seconds", "histogram"),
            };
            let name = format!("rotwatch_{name}{suffix}");
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} {word}")?;
            match kind {
                Kind::Counter(read) | Kind::Gauge(read) => samples(f, &name, read(self.0))?,
                Kind::Age(read) => samples(f, &name, read(self.0))?,
                Kind::Durations(pick) => histogram(f, &name, pick(self.0).buckets())?,
            }
        }
        Ok(())
    }
}

fn samples(f: &mut Formatter<'_>, name: &str, series: Vec<(Labels, impl Display)>) -> fmt::Result {
    let pair = |(name, value): (String, String)| {
        format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
    };
    series.into_iter().try_for_each(|(labels, value)| match labels.is_empty() {
        true => writeln!(f, "{name} {value}"),
        false => writeln!(f, "{name}{{{}}} {value}", Vec::from_iter(labels.into_iter().map(pair)).join(",")),
    })
}

fn histogram(f: &mut Formatter<'_>, name: &str, buckets: Buckets) -> fmt::Result {
    let (bounds, mut count) = (BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]), 0);
    let cumulative = bounds.zip(buckets).map(|(bound, bucket)| {
        count += bucket.count;
        (vec![label("le", bound)], count)
    });
    samples(f, &format!("{name}_bucket"), cumulative.collect())?;
    let sum: f64 = buckets.iter().map(|bucket| bucket.sum).sum();
    writeln!(f, "{name}_sum {sum}\n{name}_count {count}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::Progress;

    fn assert_lines(stats: &Stats, expected: &[&str]) {
        let page = Page(stats).to_string();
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
