//! `GET /v1/reports`: a standalone daemon's committed reports, in order, as the topic has them on Kafka.

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::IntoParams;

use super::{ApiError, parameters};
use crate::store::{LogCursor, ReportLog, ReportPage};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct FeedQuery {
    /// The `next` of the page before.
    after: Option<String>,
    /// From this arrival: RFC 3339, epoch seconds or milliseconds, or an age such as `15m`.
    since: Option<String>,
}

/// A standalone daemon's reports, in the order of their commit.
#[utoipa::path(
    get, path = "/v1/reports", operation_id = "getReports", security(("read_token" = []), ()),
    params(FeedQuery),
    responses((status = 200, description = "The answer.", body = ref("#/components/schemas/ReportFeedPage"))),
)]
pub async fn page(
    State(log): State<ReportLog>,
    query: Result<Query<FeedQuery>, QueryRejection>,
) -> Result<Json<ReportPage<Box<RawValue>>>, ApiError> {
    let cursor = query.map_err(|rejection| rejection.body_text()).and_then(|query| query.cursor());
    let page = log.after(cursor.map_err(ApiError::bad_request)?).await;
    page.map(Json).map_err(|error| ApiError::unavailable(error.context("can't read reports")))
}

impl FeedQuery {
    fn cursor(&self) -> Result<LogCursor, String> {
        match (&self.after, &self.since) {
            (Some(_), Some(_)) => Err("give after or since, not both".into()),
            (Some(after), None) => {
                LogCursor::parse(after).ok_or("after: expected the `next` of an earlier answer".into())
            }
            (None, Some(since)) => {
                parameters::time(since).map(LogCursor::since).map_err(|why| format!("since: {why}"))
            }
            (None, None) => Ok(LogCursor::default()),
        }
    }
}
