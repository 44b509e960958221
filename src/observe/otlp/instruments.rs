//! Shows each metric to the SDK, which reads counters and gauges on its own thread just before it exports.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrumentBuilder, Meter};

use crate::observe::Stats;
use crate::observe::histogram::BOUNDS;
use crate::observe::metrics::{self, Kind, Metric, Reader};

pub fn register(meter: &Meter, stats: &Arc<Stats>) {
    for Metric { name, help, kind } in metrics::all() {
        let (name, stats) = (format!("rotwatch.{name}"), Arc::clone(stats));
        match kind {
            Kind::Counter(read) => _ = reading(meter.u64_observable_counter(name), help, stats, read).build(),
            Kind::Dollars(read) => _ = reading(meter.f64_observable_counter(name), help, stats, read).build(),
            Kind::Gauge(read) => _ = reading(meter.u64_observable_gauge(name), help, stats, read).build(),
            Kind::Age(read) => {
                reading(meter.f64_observable_gauge(name), help, stats, read).with_unit("s").build();
            }
            Kind::Durations(pick) => {
                let histogram = meter.f64_histogram(name).with_description(help).with_unit("s");
                pick(&stats).otlp.get_or_init(|| histogram.with_boundaries(BOUNDS.into()).build());
            }
        }
    }
}

fn reading<'a, I, T: 'static>(
    instrument: AsyncInstrumentBuilder<'a, I, T>,
    help: &'static str,
    stats: Arc<Stats>,
    read: Reader<T>,
) -> AsyncInstrumentBuilder<'a, I, T> {
    instrument.with_description(help).with_callback(move |instrument| {
        for (labels, value) in read(&stats) {
            let attributes = labels.into_iter().map(|(name, value)| KeyValue::new(name, value));
            instrument.observe(value, &Vec::from_iter(attributes));
        }
    })
}
