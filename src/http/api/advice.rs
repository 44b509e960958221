//! `POST /v1/advice`: takes one session's events, and answers once they have been scored.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;

use super::events::Reader;
use super::{ApiError, Intake, body};
use crate::domain::event::Event;
use crate::scoring::engine::Advice;

const DEFAULT_SECONDS: f64 = 5.0;
const MOST_SECONDS: f64 = 60.0;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct AdviceQuery {
    /// Seconds to wait for the report: 5 by default, and at most 60.
    timeout: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
pub struct Timeout {
    error: String,
    /// The events that are known to be safe: all of them, or none.
    accepted: usize,
}

/// Takes one session's events, and answers with the report that takes them all into account.
#[utoipa::path(
    post, path = "/v1/advice", operation_id = "getAdvice", security(("ingest_token" = []), ()),
    params(AdviceQuery),
    request_body(content(
        (ref("#/components/schemas/Events") = "application/json"), (String = "application/x-ndjson"),
    )),
    responses(
        (status = 200, description = "The session now.", body = ref("#/components/schemas/Report")),
        (status = 504, description = "Send it again.", body = ref("#/components/schemas/Timeout")),
    ),
)]
pub async fn ask(
    State(intake): State<Arc<Intake>>,
    query: Result<Query<AdviceQuery>, QueryRejection>,
    request: Request,
) -> Result<Response, ApiError> {
    let body = body::read(&intake.budget, request).await?;
    let seconds =
        query.map_err(|why| ApiError::bad_request(why.body_text()))?.timeout.unwrap_or(DEFAULT_SECONDS);
    if !(seconds > 0.0 && seconds <= MOST_SECONDS) {
        return Err(ApiError::bad_request(format!(
            "timeout: expected seconds, above 0 and at most {MOST_SECONDS}"
        )));
    }
    let deadline = Instant::now() + Duration::from_secs_f64(seconds);
    let timed_out = |accepted, stage: &str| {
        let error = format!("timed out after {seconds} seconds, {stage}; send the same request again");
        Ok((StatusCode::GATEWAY_TIMEOUT, Json(Timeout { error, accepted })).into_response())
    };

    // All in one batch, since none may be taken if the last is of another session.
    let (mut reader, charge) = Reader::new(&intake.budget, &body, usize::MAX).await?;
    let events = intake.budget.compute(|| reader.next_batch()).await;
    check_one_session(&events)?;
    if reader.has_rejected() {
        reader.send(&intake, events).await?;
        return Ok(reader.finish(&intake).into_response());
    }
    if events.is_empty() {
        return Err(ApiError::bad_request("send at least one event, to name the session"));
    }

    let Ok(ready) = timeout_at(deadline, intake.ingest.prepare_to_ask()).await else {
        return timed_out(0, "while connecting to Kafka, and no event was taken");
    };
    ready.map_err(ApiError::unavailable)?;
    let (count, ingest) = (events.len(), intake.ingest.clone());
    // In a task, so that events that are queued stay charged after a timeout.
    let storing = tokio::spawn(async move {
        let _charge = charge;
        ingest.ask(events).await
    });
    let Ok(stored) = timeout_at(deadline, storing).await else {
        return timed_out(0, "before the events were known to be stored");
    };
    let (refused, advice) =
        stored.unwrap_or_else(|crash| Err(crash.into())).map_err(ApiError::unavailable)?;
    if !refused.is_empty() {
        reader.record(refused);
        return Ok(reader.finish(&intake).into_response());
    }
    drop(reader);
    drop(body);
    match timeout_at(deadline, advice).await {
        Ok(Ok(Advice::Report(report))) => Ok(Json(report).into_response()),
        Ok(Ok(Advice::Refused(cause))) => Err(ApiError::bad_request(cause)),
        Ok(Ok(Advice::NoSession)) => Err(ApiError(
            StatusCode::NOT_FOUND,
            "there is no such session, and an empty call or a recommendation_result doesn't open one".into(),
        )),
        Ok(Ok(Advice::Selected(..)) | Err(_)) | Err(_) => {
            timed_out(count, "with the events stored but no answer from a scorer")
        }
    }
}

fn check_one_session(events: &[Event]) -> Result<(), ApiError> {
    let session = |event: &Event| (event.agent_id.clone(), event.session_id.clone().unwrap_or_default());
    match events.windows(2).position(|pair| session(&pair[0]) != session(&pair[1])) {
        None => Ok(()),
        Some(at) => Err(ApiError::bad_request(format!(
            "every event must have the same agent_id and session_id, but {:?} is followed by {:?}; none was taken",
            session(&events[at]),
            session(&events[at + 1]),
        ))),
    }
}
