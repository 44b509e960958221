//! OTLP over HTTP, which answers in the encoding that it was asked in.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use serde_json::{Value, json};
use tonic::Code;
use utoipa::openapi::path::OperationBuilder;
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::{Content, HttpMethod, Object, PathItem, PathsBuilder, Required, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use super::{ApiError, Intake, access, body, cost};
use crate::formats::otlp::{self, Encoding, Mapped};
use crate::observe::Counter;

pub struct Signal {
    name: &'static str,
    path: &'static str,
    pub grpc_path: &'static str,
    /// The field of a partial success that counts what was refused. None for a signal that is dropped.
    rejected: Option<&'static str>,
}

pub const SIGNALS: &[Signal] = &[
    Signal {
        name: "Traces",
        path: "/v1/traces",
        grpc_path: "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
        rejected: Some("rejectedSpans"),
    },
    Signal {
        name: "Logs",
        path: "/v1/logs",
        grpc_path: "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
        rejected: Some("rejectedLogRecords"),
    },
    // An SDK sends all three to one endpoint, and would log an error for each refusal.
    Signal {
        name: "Metrics",
        path: "/v1/metrics",
        grpc_path: "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
        rejected: None,
    },
];
const PROTOBUF: &str = "application/x-protobuf";

pub fn routes() -> OpenApiRouter<Arc<Intake>> {
    SIGNALS.iter().fold(OpenApiRouter::new(), |router, signal| {
        let paths = PathsBuilder::new().path(signal.path, signal.describe()).build();
        router.routes((Vec::new(), paths, post(move |intake, request| receive(signal, intake, request))))
    })
}

async fn receive(
    signal: &Signal,
    State(intake): State<Arc<Intake>>,
    request: Request,
) -> Result<Response, ApiError> {
    let declared = declared(request.headers());
    let body = body::read(&intake.budget, request).await?;
    let encoding = declared?.unwrap_or_else(|| Encoding::of(&body));
    let response = signal.export(&intake, encoding, &body).await?;
    let as_json =
        response.partial_success.as_ref().zip(signal.rejected).map_or(json!({}), |(partial, key)| {
            let (count, first) = (partial.rejected_spans.to_string(), &partial.error_message);
            json!({"partialSuccess": {key: count, "errorMessage": first}})
        });
    Ok(answer(encoding, &response, &as_json))
}

impl Signal {
    /// Every signal's response has the same fields under the same numbers.
    pub(super) async fn export(
        &self,
        intake: &Intake,
        encoding: Encoding,
        bytes: &[u8],
    ) -> Result<ExportTraceServiceResponse, ApiError> {
        if self.rejected.is_none() {
            return Ok(ExportTraceServiceResponse::default());
        }
        let Intake { ingest, stats, budget, otlp: settings } = intake;
        let decode = || {
            let charge = budget.decoding.charge(match encoding {
                Encoding::Json => cost::of_json(bytes),
                Encoding::Protobuf => cost::of_protobuf(bytes),
            })?;
            let entries = encoding.decode(bytes).map_err(ApiError::bad_request)?;
            Ok::<(Mapped, _), ApiError>((otlp::map(&entries, settings), charge))
        };
        let (mapped, _charge) = budget.compute(decode).await?;

        let events = Vec::from_iter(mapped.events.into_iter().map(|(_, event)| event));
        let spans = Vec::from_iter(mapped.spans.into_iter().map(|(_, span)| span));
        let is_empty = events.is_empty() && spans.is_empty();
        let sent = if is_empty { Ok(Vec::new()) } else { ingest.send_with_spans(events, spans).await };
        let refused = sent.map_err(ApiError::unavailable)?;
        let rejected = mapped.rejected.len() + refused.len();
        stats.add(Counter::Rejected, rejected as u64);
        stats.add(Counter::Unrelated, mapped.unrelated as u64);

        let first = mapped.rejected.first().map(|(_, why)| why.to_string());
        let first = first.or(refused.into_iter().next().map(|(_, cause)| cause));
        let partial_success = first.map(|error_message| ExportTracePartialSuccess {
            rejected_spans: rejected as i64,
            error_message,
        });
        Ok(ExportTraceServiceResponse { partial_success })
    }

    fn describe(&self) -> PathItem {
        let (binary, object) = (Content::default, || Content::new(Some(Object::new())));
        let response = |description: &str| {
            let response = ResponseBuilder::new().description(description);
            response.content(PROTOBUF, binary()).content("application/json", object())
        };
        let body =
            RequestBodyBuilder::new().content(PROTOBUF, binary()).content("application/json", object());
        let fate = if self.rejected.is_some() { "" } else { ", and drops them" };
        let operation = OperationBuilder::new()
            .operation_id(Some(format!("export{}", self.name)))
            .summary(Some(format!("Takes OTLP {}{fate}.", self.name.to_lowercase())))
            .securities(Some(access::requirement("ingest_token")))
            .request_body(Some(body.required(Some(Required::True)).build()))
            .response("200", response("All is safe, but for what `partialSuccess` counts."))
            .response("429", response("Send it again after `Retry-After`."))
            .response("503", response("Send it again after `Retry-After`."))
            .response("default", response("What went wrong, as a google.rpc.Status."));
        PathItem::new(HttpMethod::Post, operation)
    }
}

/// None where the client has said nothing, or is `curl` with its default.
fn declared(headers: &HeaderMap) -> Result<Option<Encoding>, ApiError> {
    let value = headers.get(CONTENT_TYPE).map(|value| String::from_utf8_lossy(value.as_bytes()));
    match &*value.unwrap_or_default().split(';').next().unwrap_or_default().trim().to_lowercase() {
        PROTOBUF | "application/protobuf" => Ok(Some(Encoding::Protobuf)),
        "application/json" => Ok(Some(Encoding::Json)),
        "" | "application/x-www-form-urlencoded" => Ok(None),
        _ => Err(ApiError(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            format!("Content-Type must be {PROTOBUF} or application/json"),
        )),
    }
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

pub fn rpc_code(status: StatusCode) -> Code {
    match status {
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::NOT_FOUND => Code::Unimplemented,
        StatusCode::REQUEST_TIMEOUT => Code::DeadlineExceeded,
        StatusCode::PAYLOAD_TOO_LARGE => Code::ResourceExhausted,
        // Every gRPC exporter retries this code. They take `ResourceExhausted` as final.
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
        StatusCode::INTERNAL_SERVER_ERROR => Code::Internal,
        _ => Code::InvalidArgument,
    }
}

/// Rewrites every error on these routes as OTLP has it, including those of the guards around them.
pub async fn errors_as_status(request: Request, next: Next) -> Response {
    if !SIGNALS.iter().any(|signal| signal.path == request.uri().path()) {
        return next.run(request).await;
    }
    let encoding = declared(request.headers()).ok().flatten().unwrap_or(Encoding::Json);
    let mut response = next.run(request).await;
    let Some(ApiError(status, message)) = response.extensions_mut().remove() else { return response };
    let (code, (mut parts, _)) = (rpc_code(status).into(), response.into_parts());
    let as_json = json!({"code": code, "message": message});
    let (own, body) = answer(encoding, &Status { code, message }, &as_json).into_parts();
    parts.headers.remove(CONTENT_LENGTH);
    parts.headers.extend(own.headers);
    Response::from_parts(parts, body)
}
