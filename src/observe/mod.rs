//! rotwatch's own logs, traces, metrics and health.

mod stats;
mod vitals;

use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use opentelemetry::metrics::MeterProvider as _;
use opentelemetry::trace::TracerProvider as _;
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

pub use stats::{Counter, Snapshot, Stats, Tally};
pub use vitals::{Condition, Pulse, Vital};

use crate::config::{Log, LogFormat};

/// Flushes what is left to export when it is dropped.
pub struct Telemetry {
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
}

impl Telemetry {
    /// Logs to standard error. With `stats`, also exports over OTLP if `OTEL_*` variables ask for it.
    pub fn start(log: &Log, stats: Option<&Arc<Stats>>) -> Result<Self> {
        let level: LevelFilter = log.level.parse().context("bad setting log.level")?;
        // The MCP library logs three lines for every request.
        let usual = format!("{level},rmcp={}", level.min(LevelFilter::WARN));
        let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(usual));
        let lines = fmt::layer().with_writer(std::io::stderr);
        let lines = match log.format {
            LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).with_target(false).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        let traces = stats.filter(|_| exports("TRACES")).map(|_| traces()).transpose()?;
        let metrics = stats.filter(|_| exports("METRICS")).map(metrics).transpose()?;
        let spans = traces.as_ref().map(|provider| {
            let ours = Targets::new().with_target("rotwatch", LevelFilter::INFO);
            tracing_opentelemetry::layer().with_tracer(provider.tracer("rotwatch")).with_filter(ours)
        });
        tracing_subscriber::registry().with(lines.with_filter(filter)).with(spans).try_init()?;
        Ok(Self { traces, metrics })
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        let traces = self.traces.as_ref().map(SdkTracerProvider::shutdown);
        let metrics = self.metrics.as_ref().map(SdkMeterProvider::shutdown);
        for error in [traces, metrics].into_iter().flatten().filter_map(Result::err) {
            tracing::warn!("the last OTLP export failed: {error}");
        }
    }
}

fn exports(signal: &str) -> bool {
    let variable = |name: &str| std::env::var(name).unwrap_or_default().to_lowercase();
    let endpoints =
        variable("OTEL_EXPORTER_OTLP_ENDPOINT") + &variable(&format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"));
    !endpoints.is_empty()
        && variable("OTEL_SDK_DISABLED") != "true"
        && variable(&format!("OTEL_{signal}_EXPORTER")) != "none"
}

fn resource() -> Resource {
    let resource = Resource::builder();
    let is_named = std::env::var_os("OTEL_SERVICE_NAME").is_some()
        || std::env::var("OTEL_RESOURCE_ATTRIBUTES")
            .is_ok_and(|attributes| attributes.contains("service.name="));
    if is_named { resource } else { resource.with_service_name("rotwatch") }.build()
}

fn traces() -> Result<SdkTracerProvider> {
    let exporter = SpanExporter::builder().with_http().build().context("can't export traces")?;
    Ok(SdkTracerProvider::builder().with_resource(resource()).with_batch_exporter(exporter).build())
}

fn metrics(stats: &Arc<Stats>) -> Result<SdkMeterProvider> {
    let exporter = MetricExporter::builder().with_http().build().context("can't export metrics")?;
    let provider =
        SdkMeterProvider::builder().with_resource(resource()).with_periodic_exporter(exporter).build();
    let meter = provider.meter("rotwatch");
    for &counter in Counter::ALL {
        let stats = Arc::clone(stats);
        let instrument = meter.u64_observable_counter(format!("rotwatch.{counter}"));
        instrument.with_callback(move |metric| metric.observe(stats.get(counter), &[])).build();
    }
    let stats = Arc::clone(stats);
    let sessions = meter.u64_observable_gauge("rotwatch.sessions");
    sessions.with_callback(move |metric| metric.observe(stats.sessions(), &[])).build();
    Ok(provider)
}
