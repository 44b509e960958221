//! Reads a request's body, once it is decompressed, within the bounds on its size, memory and time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody as _};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_ENCODING;
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt as _;
use tokio::time::timeout;

use super::budget::Budget;
use super::discard::discard;
use super::{ApiError, cost};
use crate::domain::limits::REQUEST_BYTES;

const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_UPLOAD: Duration = Duration::from_secs(120);
/// A request's headers, its task and its decompressor.
const OVERHEAD_BYTES: usize = 64 << 10;

/// The bytes are charged to the budget until they are dropped.
pub async fn read(budget: &Budget, request: Request) -> Result<Bytes, ApiError> {
    let (head, mut body) = request.into_parts();
    // The decompression layer removes the header of an encoding that it knows.
    let read = match head.headers.get(CONTENT_ENCODING).map(|encoding| encoding.as_bytes()) {
        None | Some(b"" | b"identity" | b"none") => timeout(LONGEST_UPLOAD, collect(budget, &mut body))
            .await
            .unwrap_or_else(|_| Err(too_slow("take", LONGEST_UPLOAD))),
        Some(_) => Err(ApiError(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "Content-Encoding must be gzip, or left out".into(),
        )),
    };
    if read
        .as_ref()
        .is_err_and(|error| ![StatusCode::REQUEST_TIMEOUT, StatusCode::BAD_REQUEST].contains(&error.0))
    {
        discard(body).await;
    }
    read
}

/// Memory is charged as bytes arrive, so a client that only announces a large body holds none.
async fn collect(budget: &Budget, body: &mut Body) -> Result<Bytes, ApiError> {
    let announced = body.size_hint().exact().map(|size| size as usize);
    let (mut bytes, mut charge) = (Vec::new(), budget.bodies.charge(OVERHEAD_BYTES)?);
    while let Some(frame) =
        timeout(LONGEST_PAUSE, body.frame()).await.map_err(|_| too_slow("pause for", LONGEST_PAUSE))?
    {
        let broken =
            |error| ApiError::bad_request(format!("the body is cut short, or isn't valid gzip: {error}"));
        let Ok(data) = frame.map_err(broken)?.into_data() else { continue };
        let size = bytes.len() + data.len();
        if size.max(announced.unwrap_or(0)) > REQUEST_BYTES {
            return Err(too_large());
        }
        if size > bytes.capacity() {
            let capacity = size.next_power_of_two().min(announced.unwrap_or(REQUEST_BYTES)).max(size);
            charge.raise_to(OVERHEAD_BYTES + capacity)?;
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(&data);
    }
    Ok(charge.cover(bytes))
}

pub fn too_large() -> ApiError {
    let limit = format!("a request may have at most {REQUEST_BYTES} bytes, packed or unpacked");
    ApiError(StatusCode::PAYLOAD_TOO_LARGE, limit)
}

fn too_slow(verb: &str, limit: Duration) -> ApiError {
    ApiError(StatusCode::REQUEST_TIMEOUT, format!("a body may {verb} at most {} seconds", limit.as_secs()))
}

/// Bounds the JSON body of a service that reads it for itself.
pub async fn buffer_json(
    State(budget): State<Arc<Budget>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let bytes = read(&budget, Request::from_parts(head.clone(), body)).await?;
    let _charge = budget.decoding.charge(budget.compute(|| cost::of_json(&bytes)).await)?;
    Ok(next.run(Request::from_parts(head, bytes.into())).await)
}
