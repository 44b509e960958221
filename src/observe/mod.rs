//! rotwatch's own logs, traces, metrics and health.

pub mod clock;
pub mod finding;
mod histogram;
mod metrics;
mod otlp;
mod parts;
pub mod prometheus;
mod stats;

use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use opentelemetry::trace::TracerProvider as _;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

pub use parts::{Condition, Heartbeat, PartStatus, Progress};
pub use stats::{Counter, PendingCounts, Snapshot, Stats};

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
        let traces = stats.map_or(Ok(None), |_| otlp::traces())?;
        let spans = traces.as_ref().map(|provider| {
            let ours = Targets::new().with_target("rotwatch", LevelFilter::INFO);
            tracing_opentelemetry::layer().with_tracer(provider.tracer("rotwatch")).with_filter(ours)
        });
        tracing_subscriber::registry().with(lines.with_filter(filter)).with(spans).try_init()?;
        // Only now, since exports begin at once and only the first failure is logged.
        let metrics = stats.map_or(Ok(None), otlp::metrics)?;
        stats.iter().flat_map(|_| otlp::refusals()).for_each(|refusal| tracing::warn!("{refusal:#}"));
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
