//! An exporter that logs when it starts to fail, which the SDK keeps to itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

#[derive(Debug)]
pub struct LoggingExporter<E> {
    signal: &'static str,
    exporter: E,
    failing: AtomicBool,
}

impl<E> LoggingExporter<E> {
    pub fn new(signal: &'static str, exporter: E) -> Self {
        Self { signal, exporter, failing: false.into() }
    }

    fn tell(&self, outcome: OTelSdkResult) -> OTelSdkResult {
        let signal = self.signal;
        match (&outcome, self.failing.swap(outcome.is_err(), Relaxed)) {
            (Err(error), false) => tracing::warn!("can't export {signal} over OTLP: {error}"),
            (Ok(()), true) => tracing::info!("exporting {signal} again"),
            _ => {}
        }
        outcome
    }
}

impl<E: SpanExporter> SpanExporter for LoggingExporter<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.tell(self.exporter.export(batch).await)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

impl<E: PushMetricExporter> PushMetricExporter for LoggingExporter<E> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.tell(self.exporter.export(metrics).await)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.exporter.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.exporter.temporality()
    }
}
