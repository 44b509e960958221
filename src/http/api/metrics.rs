//! `GET /metrics`, which every role answers.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;

use crate::observe::{Stats, prometheus};

pub async fn scrape(State(stats): State<Arc<Stats>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus::CONTENT_TYPE)], prometheus::Page(&stats).to_string())
}
