//! `POST /v1/traces` and `/v1/logs`: OTLP over HTTP, which answers in the encoding that it was asked in.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use flate2::read::MultiGzDecoder;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{Cause, Ingest, Problem, events};
use crate::domain::limits;
use crate::formats::otlp::{self, Encoding, Mapped, Settings};
use crate::observe::{Counter, Stats};

pub struct Signal {
    pub path: &'static str,
    pub name: &'static str,
    /// The field of a partial success that counts what was refused.
    pub rejected: &'static str,
}

pub const SIGNALS: [Signal; 2] = [
    Signal { path: "/v1/traces", name: "Traces", rejected: "rejectedSpans" },
    Signal { path: "/v1/logs", name: "Logs", rejected: "rejectedLogRecords" },
];
pub const PROTOBUF: &str = "application/x-protobuf";

/// Past this many requests at once, exporters are told to come back.
const IN_FLIGHT: usize = 256;
/// A small request can unpack to a large one, so few are unpacked at once.
const UNPACKING: usize = 8;
const RETRY_SECONDS: HeaderValue = HeaderValue::from_static("2");

struct Receiver {
    ingest: Ingest,
    stats: Arc<Stats>,
    settings: Settings,
    in_flight: Semaphore,
    unpacking: Semaphore,
}

pub fn routes(ingest: Ingest, stats: Arc<Stats>, settings: Settings) -> Router {
    let (in_flight, unpacking) = (Semaphore::new(IN_FLIGHT), Semaphore::new(UNPACKING));
    let receiver = Arc::new(Receiver { ingest, stats, settings, in_flight, unpacking });
    let router = SIGNALS.iter().fold(Router::new(), |router, signal| {
        router.route(signal.path, post(move |state, headers, body| receive(signal, state, headers, body)))
    });
    router.with_state(receiver)
}

async fn receive(
    signal: &Signal,
    State(receiver): State<Arc<Receiver>>,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Problem> {
    let Receiver { ingest, stats, settings, in_flight, unpacking } = &*receiver;
    let body = events::whole(body)?;
    let busy = || Problem(StatusCode::TOO_MANY_REQUESTS, "too many requests are waiting".into());
    let _place = in_flight.try_acquire().map_err(|_| busy())?;
    let turn = unpacking.acquire().await.map_err(|_| busy())?;
    let (encoding, mapped) = tokio::task::block_in_place(|| read(&headers, &body, settings))?;
    drop(turn);

    let events = Vec::from_iter(mapped.events.into_iter().map(|(_, event)| event));
    let spans = Vec::from_iter(mapped.spans.into_iter().map(|(_, span)| span));
    let is_empty = events.is_empty() && spans.is_empty();
    let sent = if is_empty { Ok(Vec::new()) } else { ingest.send_with_spans(events, spans).await };
    let refused = sent.map_err(|error| Problem(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")))?;
    let rejected = mapped.rejected.len() + refused.len();
    stats.add(Counter::Rejected, rejected as u64);
    stats.add(Counter::Unrelated, mapped.unrelated as u64);

    let first = mapped.rejected.first().map(|(_, why)| why.to_string());
    let first = first.or(refused.into_iter().next().map(|(_, cause)| cause));
    let as_json = first.as_ref().map_or(
        json!({}),
        |first| json!({"partialSuccess": {signal.rejected: rejected.to_string(), "errorMessage": first}}),
    );
    // The answer about logs has the same fields under the same numbers.
    let partial_success = first
        .map(|error_message| ExportTracePartialSuccess { rejected_spans: rejected as i64, error_message });
    Ok(answer(encoding, &ExportTraceServiceResponse { partial_success }, &as_json))
}

fn read(headers: &HeaderMap, body: &[u8], settings: &Settings) -> Result<(Encoding, Mapped), Problem> {
    let declared = declared(headers)?;
    let body = unpacked(headers, body)?;
    let encoding = declared.unwrap_or_else(|| Encoding::of(&body));
    let entries = encoding.decode(&body).map_err(|why| Problem(StatusCode::BAD_REQUEST, why.to_string()))?;
    Ok((encoding, otlp::map(&entries, settings)))
}

/// None where the client has said nothing, or is `curl` with its default.
fn declared(headers: &HeaderMap) -> Result<Option<Encoding>, Problem> {
    match &*header(headers, CONTENT_TYPE) {
        PROTOBUF | "application/protobuf" => Ok(Some(Encoding::Protobuf)),
        "application/json" => Ok(Some(Encoding::Json)),
        "" | "application/x-www-form-urlencoded" => Ok(None),
        _ => Err(unsupported(format!("Content-Type must be {PROTOBUF} or application/json"))),
    }
}

fn unpacked<'a>(headers: &HeaderMap, body: &'a [u8]) -> Result<Cow<'a, [u8]>, Problem> {
    match &*header(headers, CONTENT_ENCODING) {
        "" | "identity" | "none" => return Ok(body.into()),
        "gzip" | "x-gzip" => {}
        _ => return Err(unsupported("Content-Encoding must be gzip, or left out".into())),
    }
    let (mut bytes, limit) = (Vec::new(), limits::REQUEST_BYTES);
    match MultiGzDecoder::new(body).take(limit as u64 + 1).read_to_end(&mut bytes) {
        Ok(size) if size <= limit => Ok(bytes.into()),
        Ok(_) => Err(Problem(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a request may unpack to at most {limit} bytes"),
        )),
        Err(error) => Err(Problem(StatusCode::BAD_REQUEST, format!("the body isn't valid gzip: {error}"))),
    }
}

fn unsupported(message: String) -> Problem {
    Problem(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)
}

/// Without its parameters.
fn header(headers: &HeaderMap, name: HeaderName) -> String {
    let value = headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes())).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_lowercase()
}

fn answer(encoding: Encoding, message: &impl Message, as_json: &Value) -> Response {
    match encoding {
        Encoding::Protobuf => ([(CONTENT_TYPE, PROTOBUF)], message.encode_to_vec()).into_response(),
        Encoding::Json => axum::Json(as_json).into_response(),
    }
}

/// `google.rpc.Status`.
#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

/// Rewrites every error on these routes as OTLP has it, including those of the guards around them.
pub async fn errors_as_status(request: Request, next: Next) -> Response {
    if !SIGNALS.iter().any(|signal| signal.path == request.uri().path()) {
        return next.run(request).await;
    }
    let encoding = declared(request.headers()).ok().flatten().unwrap_or(Encoding::Json);
    let mut response = next.run(request).await;
    let Some(Cause(message)) = response.extensions_mut().remove() else { return response };
    let (mut parts, _) = response.into_parts();
    if matches!(parts.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        parts.headers.insert(RETRY_AFTER, RETRY_SECONDS);
    }
    // As `google.rpc.Code` numbers them.
    let code = match parts.status {
        StatusCode::FORBIDDEN => 7,
        StatusCode::PAYLOAD_TOO_LARGE | StatusCode::TOO_MANY_REQUESTS => 8,
        StatusCode::SERVICE_UNAVAILABLE => 14,
        StatusCode::UNAUTHORIZED => 16,
        _ => 3,
    };
    let as_json = json!({"code": code, "message": message});
    let (own, body) = answer(encoding, &Status { code, message }, &as_json).into_parts();
    parts.headers.remove(CONTENT_LENGTH);
    parts.headers.extend(own.headers);
    Response::from_parts(parts, body)
}
