//! Every error is `{"error": "…"}`, unless its route rewrites it.

use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;

const RETRY_SECONDS: HeaderValue = HeaderValue::from_static("2");

/// It is also an extension of its response, for routes that write errors in another form.
#[derive(Debug, Clone)]
pub struct ApiError(pub StatusCode, pub String);

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorBody {
    error: String,
}

impl ApiError {
    pub fn bad_request(cause: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, cause.to_string())
    }

    pub fn unavailable(cause: anyhow::Error) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("{cause:#}"))
    }

    /// Only for a request that has had no effect.
    pub fn busy(limit: String) -> Self {
        Self(StatusCode::TOO_MANY_REQUESTS, format!("{limit}; nothing was taken, so try again"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let passes = matches!(self.0, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let body = Json(ErrorBody { error: self.1.clone() });
        (self.0, passes.then_some([(RETRY_AFTER, RETRY_SECONDS)]), Extension(self), body).into_response()
    }
}
