//! Our traces and metrics over OTLP, as the standard `OTEL_*` variables ask.

mod instruments;
mod logging_exporter;

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use opentelemetry::metrics::MeterProvider as _;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{Instrument, SdkMeterProvider, Stream};
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::trace::SdkTracerProvider;

use super::Stats;
use logging_exporter::LoggingExporter;

/// More than `metrics.max_sources` can come to. The SDK's own limit of 2,000 is less.
const SERIES_IN_A_METRIC: usize = 20_000;

pub fn traces() -> Result<Option<SdkTracerProvider>> {
    if !exports("TRACES", variable).unwrap_or(false) {
        return Ok(None);
    }
    let exporter = SpanExporter::builder().with_http().build().context("can't export traces")?;
    let provider = SdkTracerProvider::builder().with_resource(resource());
    Ok(Some(provider.with_batch_exporter(LoggingExporter::new("traces", exporter)).build()))
}

pub fn metrics(stats: &Arc<Stats>) -> Result<Option<SdkMeterProvider>> {
    if !exports("METRICS", variable).unwrap_or(false) {
        return Ok(None);
    }
    let exporter = MetricExporter::builder().with_http().build().context("can't export metrics")?;
    let provider = SdkMeterProvider::builder()
        .with_resource(resource())
        .with_view(|_: &Instrument| Stream::builder().with_cardinality_limit(SERIES_IN_A_METRIC).build().ok())
        .with_periodic_exporter(LoggingExporter::new("metrics", exporter))
        .build();
    instruments::register(&provider.meter("rotwatch"), stats);
    Ok(Some(provider))
}

/// What was asked for and won't be exported. These variables are often set for a whole cluster, so
/// that is no reason not to run.
pub fn refusals() -> impl Iterator<Item = anyhow::Error> {
    ["TRACES", "METRICS"].into_iter().filter_map(|signal| {
        Some(exports(signal, variable).err()?.context(format!("{} won't be exported", signal.to_lowercase())))
    })
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

fn exports(signal: &str, variable: impl Fn(&str) -> Option<String>) -> Result<bool> {
    let setting = |key: &str| {
        let names = [format!("OTEL_EXPORTER_OTLP_{signal}_{key}"), format!("OTEL_EXPORTER_OTLP_{key}")];
        names.into_iter().find_map(|name| Some((variable(&name)?, name)))
    };
    let wanted = match variable(&format!("OTEL_{signal}_EXPORTER")) {
        Some(exporters) => exporters.split(',').any(|exporter| exporter.trim() == "otlp"),
        None => setting("ENDPOINT").is_some(),
    };
    if !wanted || variable("OTEL_SDK_DISABLED").is_some_and(|flag| flag == "true") {
        return Ok(false);
    }
    // The exporter would send HTTP to a gRPC port without a word.
    if let Some((protocol, name)) = setting("PROTOCOL") {
        ensure!(
            protocol == "http/protobuf",
            "{name} is {protocol:?}, but rotwatch exports only http/protobuf: set that, and use the \
             receiver's HTTP port, which is usually 4318"
        );
    }
    Ok(true)
}

fn resource() -> Resource {
    let given = EnvResourceDetector::new().detect();
    let ours = [
        ("service.name", variable("OTEL_SERVICE_NAME").is_none().then(|| "rotwatch".to_owned())),
        ("service.version", Some(env!("CARGO_PKG_VERSION").to_owned())),
        // Without it, a receiver would take all instances' counters for one.
        (
            "service.instance.id",
            Some(format!("{}-{}", gethostname::gethostname().display(), std::process::id())),
        ),
    ];
    let missing = ours.into_iter().filter(|(key, _)| given.get(&Key::new(*key)).is_none());
    Resource::builder()
        .with_attributes(missing.filter_map(|(key, value)| Some(KeyValue::new(key, value?))))
        .build()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exports_traces(variables: &str) -> Result<bool> {
        let pairs = || variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        exports("TRACES", |name| Some(pairs().find(|pair| format!("OTEL_{}", pair.0) == name)?.1.to_owned()))
    }

    #[test]
    fn a_signal_is_exported_only_when_it_is_asked_for() {
        for (variables, expected) in [
            ("", false),
            ("EXPORTER_OTLP_PROTOCOL=grpc", false),
            ("EXPORTER_OTLP_METRICS_ENDPOINT=u", false),
            ("EXPORTER_OTLP_ENDPOINT=u TRACES_EXPORTER=none", false),
            ("EXPORTER_OTLP_ENDPOINT=u SDK_DISABLED=true EXPORTER_OTLP_PROTOCOL=grpc", false),
            ("EXPORTER_OTLP_ENDPOINT=u", true),
            ("EXPORTER_OTLP_TRACES_ENDPOINT=u", true),
            ("TRACES_EXPORTER=console,otlp", true),
            (
                "TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=grpc EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf",
                true,
            ),
        ] {
            assert_eq!(exports_traces(variables).unwrap(), expected, "{variables}");
        }
    }
}
