//! `GET /v1/destination`: the id under which `send` remembers what it has sent here.

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ApiError;
use crate::store::Identity;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DestinationId {
    pub id: String,
}

/// An id that changes when the SQLite file, or the events topic, is replaced.
#[utoipa::path(
    get, path = "/v1/destination", operation_id = "getDestination", security(("ingest_token" = []), ()),
    responses((status = 200, description = "The answer.", body = inline(DestinationId))),
)]
pub async fn id(State(identity): State<Identity>) -> Result<Json<DestinationId>, ApiError> {
    let id = identity.id().await.map_err(|error| ApiError::unavailable(error.into()))?;
    Ok(Json(DestinationId { id }))
}
