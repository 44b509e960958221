//! `/healthz` says whether a restart would help, and `/readyz` whether to send traffic here.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;

use crate::observe::{Condition, PartStatus, Stats};

#[derive(Serialize)]
pub struct Probe {
    /// The worst of the parts'.
    status: Condition,
    parts: Vec<PartStatus>,
}

/// Fails if a restart would help.
#[utoipa::path(
    get, path = "/healthz", operation_id = "getLiveness",
    responses((status = 200, description = "It passes."), (status = 503, description = "It fails.")),
)]
pub async fn alive(State(stats): State<Arc<Stats>>) -> (StatusCode, Json<Probe>) {
    probe(&stats, |part| part.condition != Condition::Stuck)
}

/// Fails while traffic should go elsewhere.
#[utoipa::path(
    get, path = "/readyz", operation_id = "getReadiness",
    responses((status = 200, description = "It passes."), (status = 503, description = "It fails.")),
)]
pub async fn ready(State(stats): State<Arc<Stats>>) -> (StatusCode, Json<Probe>) {
    probe(&stats, |part| part.condition == Condition::Working || !part.essential)
}

fn probe(stats: &Stats, passes: impl Fn(&PartStatus) -> bool) -> (StatusCode, Json<Probe>) {
    let parts = stats.parts();
    let status = parts.iter().map(|part| part.condition).max().unwrap_or(Condition::Working);
    let code = if parts.iter().all(passes) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (code, Json(Probe { status, parts }))
}
