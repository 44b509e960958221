//! The HTTP routes.

mod events;
pub mod feed;
mod probes;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

pub use events::{Ingest, Receipt};

use crate::limits;
use crate::observe::Stats;

#[derive(Clone)]
pub struct Services {
    pub stats: Arc<Stats>,
    /// None without the `api` role, when only the probes answer.
    pub ingest: Option<Ingest>,
    /// A standalone daemon's.
    pub file: Option<std::path::PathBuf>,
}

pub fn router(Services { stats, ingest, file }: Services) -> Router {
    let mut router = Router::new()
        .route("/healthz", get(probes::alive))
        .route("/readyz", get(probes::ready))
        .with_state(Arc::clone(&stats));
    if let Some(ingest) = ingest {
        router = router.route("/v1/events", post(events::receive).with_state((ingest, stats)));
    }
    if let Some(file) = file {
        router = router.route("/v1/reports", feed::route(file));
    }
    router
        .fallback(async || Problem(StatusCode::NOT_FOUND, "there is no such route".into()))
        .method_not_allowed_fallback(async || {
            Problem(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method".into())
        })
        .layer(DefaultBodyLimit::max(limits::REQUEST_BYTES))
}

/// Every error is `{"error": "…"}`.
struct Problem(StatusCode, String);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({ "error": self.1 }))).into_response()
    }
}
