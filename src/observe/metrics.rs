//! Every metric, defined once for Prometheus and for OTLP. `docs/monitoring.md` lists them.

use super::histogram::Histogram;
use super::parts::Partitions;
use super::{Condition, Counter, Stats};
use crate::domain::cost::{CacheMiss, Usd};
use crate::domain::report::{Signal, Status};
use crate::observe::clock;
use crate::scoring::fleet_metrics::{LabelSet, Spend};

pub struct Metric {
    /// Without the prefix `rotwatch`, and without the suffixes that Prometheus wants.
    pub name: &'static str,
    pub help: &'static str,
    pub kind: Kind,
}

pub enum Kind {
    Counter(Reader<u64>),
    /// A counter of dollars.
    Dollars(Reader<f64>),
    Gauge(Reader<u64>),
    /// A gauge in seconds.
    Age(Reader<f64>),
    /// A histogram in seconds.
    Durations(fn(&Stats) -> &Histogram),
}

pub type Labels = Vec<(String, String)>;
pub type Reader<T> = Box<dyn Fn(&Stats) -> Vec<(Labels, T)> + Send + Sync>;

pub fn all() -> impl Iterator<Item = Metric> {
    let counters = Counter::ALL.iter().map(|&counter| Metric {
        name: counter.as_str(),
        help: counter.help(),
        kind: Kind::Counter(Box::new(move |stats| vec![(Labels::new(), stats.get(counter))])),
    });
    counters.chain(process_metrics()).chain(fleet_metrics()).chain(spend_metrics())
}

fn process_metrics() -> [Metric; 8] {
    [
        Metric {
            name: "event_latency",
            help: "From an event's arrival to the commit of its effects.",
            kind: Kind::Durations(|stats| &stats.event_latency),
        },
        Metric {
            name: "commit_duration",
            help: "The time that a scoring transaction took, whether or not it committed.",
            kind: Kind::Durations(|stats| &stats.commit_duration),
        },
        Metric {
            name: "condition",
            help: "1 for the condition that a part of the process is in, and 0 for the others.",
            kind: Kind::Gauge(Box::new(conditions)),
        },
        Metric {
            name: "lag_records",
            help: "Kafka records waiting in a part's input.",
            kind: Kind::Gauge(Box::new(|stats| {
                stats.parts().iter().map(|part| (vec![label("part", &part.name)], part.lag)).collect()
            })),
        },
        Metric {
            name: "running_partitions",
            help: "Partitions that are being scored.",
            kind: Kind::Gauge(by_worker(|partitions| partitions.running)),
        },
        Metric {
            name: "restoring_partitions",
            help: "Partitions whose state is being read back.",
            kind: Kind::Gauge(by_worker(|partitions| partitions.restoring)),
        },
        Metric {
            name: "restore_remaining_records",
            help: "Offsets of the state topic that restores have yet to read.",
            kind: Kind::Gauge(by_worker(|partitions| partitions.unread)),
        },
        Metric {
            name: "sessions",
            help: "Sessions in memory, with those that have ended and not yet expired.",
            kind: Kind::Gauge(Box::new(|stats| vec![(Labels::new(), stats.sessions())])),
        },
    ]
}

fn fleet_metrics() -> [Metric; 3] {
    [
        Metric {
            name: "live_agents",
            help: "Sessions that have neither ended nor expired, by their latest status.",
            kind: Kind::Gauge(by_label_set("status", Status::ALL, |set| set.live)),
        },
        Metric {
            name: "source_triggers",
            help: "Triggers in committed reports, by source and signal.",
            kind: Kind::Counter(by_label_set("signal", Signal::ALL, |set| set.triggers)),
        },
        Metric {
            name: "last_event_age",
            help: "The time since the arrival of a source's latest scored event.",
            kind: Kind::Age(Box::new(|stats| {
                let age = |set: LabelSet| Some(clock::now().seconds_since(set.heard_at?).max(0.0));
                label_sets(stats).filter_map(|(labels, set)| Some((labels, age(set)?))).collect()
            })),
        },
    ]
}

fn spend_metrics() -> [Metric; 8] {
    let counter = |name, help, figure| Metric { name, help, kind: Kind::Counter(of_spend(figure)) };
    [
        Metric {
            name: "cost_usd",
            help: "What a source's model calls cost, where the price is known.",
            kind: Kind::Dollars(of_spend(|spend| spend.usd.dollars())),
        },
        counter("llm_calls", "A source's model calls.", |spend| spend.calls),
        counter("unpriced_calls", "Model calls whose price is unknown.", |spend| spend.unpriced_calls as u64),
        counter("overflows", "Model calls that were refused as too long.", |spend| spend.overflows),
        counter("prompt_tokens", "Tokens sent to models, cached ones included.", |spend| spend.prompt_tokens),
        counter("cache_read_tokens", "Prompt tokens that were read from a cache.", |spend| {
            spend.cache_read_tokens
        }),
        Metric {
            name: "cache_misses",
            help: "Model calls that missed the cache, by likely cause.",
            kind: Kind::Counter(by_label_set("cause", CacheMiss::ALL, |set| set.spend.misses)),
        },
        Metric {
            name: "cache_miss_usd",
            help: "What those calls cost beyond what a hit would have.",
            kind: Kind::Dollars(by_label_set("cause", CacheMiss::ALL, |set| {
                set.spend.miss_usd.map(Usd::dollars)
            })),
        },
    ]
}

fn of_spend<T: 'static>(figure: fn(&Spend) -> T) -> Reader<T> {
    Box::new(move |stats| label_sets(stats).map(|(labels, set)| (labels, figure(&set.spend))).collect())
}

fn conditions(stats: &Stats) -> Vec<(Labels, u64)> {
    let mut series = Vec::new();
    for part in stats.parts() {
        for condition in Condition::ALL {
            let labels = vec![label("part", &part.name), label("condition", condition)];
            series.push((labels, u64::from(part.condition == *condition)));
        }
    }
    series
}

fn by_worker(figure: fn(Partitions) -> u64) -> Reader<u64> {
    Box::new(move |stats| {
        let parts = stats.parts().into_iter();
        parts.filter_map(|part| Some((vec![label("part", part.name)], figure(part.partitions?)))).collect()
    })
}

/// Zeros are given too, or a rate would miss a series' first rise.
fn by_label_set<W: ToString + Sync, T: 'static, const N: usize>(
    name: &'static str,
    values: &'static [W],
    figures: fn(&LabelSet) -> [T; N],
) -> Reader<T> {
    Box::new(move |stats| {
        let mut series = Vec::new();
        for (labels, set) in label_sets(stats) {
            for (value, figure) in values.iter().zip(figures(&set)) {
                series.push(([&labels[..], &[(name.to_owned(), value.to_string())]].concat(), figure));
            }
        }
        series
    })
}

fn label_sets(stats: &Stats) -> impl Iterator<Item = (Labels, LabelSet)> {
    let (names, heard) =
        stats.label_sets.get().map(|table| (table.names(), table.heard())).unwrap_or_default();
    heard.into_iter().map(move |set| (names.iter().cloned().zip(set.values.clone()).collect(), set))
}

fn label(name: &str, value: impl ToString) -> (String, String) {
    (name.to_owned(), value.to_string())
}
