//! `GET /metrics`, which every role answers.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;

use crate::observe::{Stats, prometheus};

/// This process's metrics, for Prometheus.
#[utoipa::path(
    get, path = "/metrics", operation_id = "getMetrics", security(("read_token" = []), ()),
    responses((status = 200, description = "Prometheus's text format.", content_type = "text/plain")),
)]
pub async fn scrape(State(stats): State<Arc<Stats>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::CONTENT_TYPE)], prometheus::page(&stats))
}
