//! The HTTP routes.

mod access;
mod events;
mod feed;
mod metrics;
mod openapi;
mod otlp;
mod parameters;
mod probes;
mod queries;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, Uri};
use axum::middleware::from_fn;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};

pub use access::{Access, Token};
pub use events::Receipt;

use super::dashboard;
use super::ingest::Ingest;
use crate::domain::limits;
use crate::formats::otlp::Settings;
use crate::http::mcp::Tools;
use crate::observe::Stats;
use crate::store::{ReportLog, Store};

#[derive(Clone)]
pub struct Services {
    pub instance: String,
    pub stats: Arc<Stats>,
    /// None without the `api` role, when only the probes answer.
    pub ingest: Option<Ingest>,
    /// A standalone daemon's.
    pub log: Option<ReportLog>,
    pub store: Store,
    pub tools: Tools,
    pub access: Access,
    pub otlp: Settings,
}

pub fn router(Services { instance, stats, ingest, log, store, tools, access, otlp }: Services) -> Router {
    let mut router = Router::new()
        .route("/healthz", get(probes::alive))
        .route("/readyz", get(probes::ready))
        .route("/metrics", access.guard_metrics(get(metrics::scrape)))
        .with_state(Arc::clone(&stats));
    if let Some(ingest) = ingest {
        let (queries, document) = queries::routes(store, instance, Arc::clone(&stats));
        let mut reading = queries.route_service("/mcp", tools.over_http());
        if let Some(log) = log {
            reading = reading.route("/v1/reports", feed::route(log));
        }
        let ingesting = otlp::routes(ingest.clone(), Arc::clone(&stats), otlp)
            .route("/v1/events", post(events::receive).with_state((ingest, stats)));
        let pages = dashboard::routes().route("/openapi.json", get(Json(document)));
        router = router.merge(access.guard(reading, ingesting, pages));
    }
    router
        .fallback(async |uri: Uri| {
            let hint = if uri.path().starts_with("/v1/agents/") { "; write a / in an id as %2F" } else { "" };
            Problem(StatusCode::NOT_FOUND, format!("there is no such route{hint}"))
        })
        .method_not_allowed_fallback(async || {
            Problem(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method".into())
        })
        .layer(DefaultBodyLimit::max(limits::REQUEST_BYTES))
        .layer(from_fn(otlp::errors_as_status))
}

/// Every error is `{"error": "…"}`.
struct Problem(StatusCode, String);

/// A problem's message, kept with its response for routes that write errors in another form.
#[derive(Clone)]
struct Cause(String);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = Json(serde_json::json!({ "error": self.1 }));
        (self.0, Extension(Cause(self.1)), body).into_response()
    }
}
