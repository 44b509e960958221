//! `GET /v1/reports`: a standalone daemon's committed reports, in order, as the topic has them on Kafka.

use axum::Json;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, get};
use serde::Deserialize;

use super::Problem;
use crate::store::{LogCursor, ReportLog};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FeedQuery {
    after: Option<String>,
    since: Option<String>,
}

pub fn route<S: Clone + Send + Sync + 'static>(log: ReportLog) -> MethodRouter<S> {
    get(async move |query: Result<Query<FeedQuery>, QueryRejection>| {
        let cursor = query.map_err(|rejection| rejection.body_text()).and_then(|query| query.cursor());
        let cursor = cursor.map_err(|problem| Problem(StatusCode::BAD_REQUEST, problem))?;
        let page = log.after(cursor).await;
        page.map(Json)
            .map_err(|error| Problem(StatusCode::SERVICE_UNAVAILABLE, format!("can't read reports: {error}")))
    })
}

impl FeedQuery {
    fn cursor(&self) -> Result<LogCursor, String> {
        match (&self.after, &self.since) {
            (Some(_), Some(_)) => Err("give after or since, not both".into()),
            (Some(after), None) => {
                LogCursor::parse(after).ok_or("after: expected the `next` of an earlier answer".into())
            }
            (None, Some(since)) => since.parse().map(LogCursor::since).map_err(|why| format!("since: {why}")),
            (None, None) => Ok(LogCursor::default()),
        }
    }
}
