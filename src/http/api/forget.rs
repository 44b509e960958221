//! `DELETE /v1/agents/{id}`, and `DELETE /v1/agents` for a label or several agents.

use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::ApiError;
use crate::http::forget::{Forgetter, Forgotten};
use crate::store::Target;

type Pairs = Result<Query<Vec<(String, String)>>, QueryRejection>;

pub fn routes(forgetter: Forgetter) -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(agent)).routes(routes!(agents)).with_state(forgetter)
}

/// Removes the state and history of an agent and its sub-agents.
#[utoipa::path(
    delete, path = "/v1/agents/{id}", operation_id = "forgetAgent", security(("admin_token" = []), ()),
    params(
        ("id" = String, Path, description = "The agent's id, percent-encoded."),
        ("dry_run" = Option<bool>, Query, description = "Only say what would be removed."),
    ),
    responses((status = 200, description = "What was removed.", body = inline(Forgotten))),
)]
async fn agent(
    State(forgetter): State<Forgetter>,
    id: Result<Path<String>, PathRejection>,
    given: Pairs,
) -> Result<Json<Forgotten>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    forget(forgetter, Some(id), given).await
}

/// Removes the state and history of the sessions that have had a label, or of several agents.
#[utoipa::path(
    delete, path = "/v1/agents", operation_id = "forgetAgents", security(("admin_token" = []), ()),
    params(
        ("label" = Option<String>, Query, description = "`key=value`. Give either this or `agent_id`."),
        ("agent_id" = Option<Vec<String>>, Query, description = "It may be repeated."),
        ("dry_run" = Option<bool>, Query, description = "Only say what would be removed."),
    ),
    responses((status = 200, description = "What was removed.", body = inline(Forgotten))),
)]
async fn agents(State(forgetter): State<Forgetter>, given: Pairs) -> Result<Json<Forgotten>, ApiError> {
    forget(forgetter, None, given).await
}

async fn forget(forgetter: Forgetter, id: Option<String>, given: Pairs) -> Result<Json<Forgotten>, ApiError> {
    let Query(given) = given.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    let (mut agents, mut labels, mut dry_run) = (Vec::new(), Vec::new(), false);
    for (name, value) in given {
        match (name.as_str(), value.as_str()) {
            ("agent_id", _) => agents.push(value),
            ("label", _) => labels.push(value),
            ("dry_run", "true" | "false") => dry_run |= value == "true",
            // A filter that was passed over would delete more than was meant.
            _ => {
                let known = "agent_id, label, and dry_run=true or false";
                return Err(ApiError::bad_request(format!(
                    "can't forget by {name}={value}: this route takes {known}"
                )));
            }
        }
    }
    // As in a query, the parameter overrides the path.
    agents.extend(id.filter(|_| agents.is_empty()));
    let target = Target::new(agents, labels).map_err(ApiError::bad_request)?;
    let not_found = ApiError(StatusCode::NOT_FOUND, target.not_found());
    let outcome = forgetter.forget(target, dry_run).await;
    let forgotten = outcome
        .inspect_err(|error| tracing::warn!("can't forget: {error:#}"))
        .map_err(ApiError::unavailable)?;
    if forgotten.is_empty() { Err(not_found) } else { Ok(Json(forgotten)) }
}
