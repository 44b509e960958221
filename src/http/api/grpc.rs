//! OTLP over gRPC. These are routes like the others, so they have the same port, tokens and bounds.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::post;
use prost::Message as _;
use prost::bytes::{Buf as _, BufMut as _};
use tonic::Status;
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::BoxFuture;
use tonic::server::{Grpc, UnaryService};
use utoipa_axum::router::OpenApiRouter;

use super::otlp::{SIGNALS, Signal, rpc_code};
use super::{ApiError, Intake, body};
use crate::domain::limits::REQUEST_BYTES;
use crate::formats::otlp::Encoding;

pub fn routes() -> OpenApiRouter<Arc<Intake>> {
    SIGNALS.iter().fold(OpenApiRouter::new(), |router, signal| {
        router.route(signal.grpc_path, post(move |intake, request| receive(signal, intake, request)))
    })
}

async fn receive(
    signal: &'static Signal,
    State(intake): State<Arc<Intake>>,
    request: Request,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let frame = body::read(&intake.budget, Request::from_parts(head.clone(), body)).await?;
    let size = message_size(&frame);
    if size > REQUEST_BYTES {
        return Err(body::too_large());
    }
    // tonic copies the frame, and unpacks it into a buffer that grows by doubling.
    let _charge = intake.budget.decoding.charge(frame.len() + 2 * size)?;
    let mut grpc =
        Grpc::new(RawCodec).accept_compressed(CompressionEncoding::Gzip).max_decoding_message_size(size);
    Ok(grpc.unary(Export(signal, intake), Request::from_parts(head, Body::from(frame))).await.map(Body::new))
}

struct Export(&'static Signal, Arc<Intake>);

impl UnaryService<Bytes> for Export {
    type Response = Vec<u8>;
    type Future = BoxFuture<tonic::Response<Vec<u8>>, Status>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let (signal, intake) = (self.0, Arc::clone(&self.1));
        Box::pin(async move {
            let response = signal.export(&intake, Encoding::Protobuf, request.get_ref()).await?;
            Ok(tonic::Response::new(response.encode_to_vec()))
        })
    }
}

/// The most bytes that a frame's message takes. A first byte of 1 marks gzip, whose last four bytes
/// state its unpacked size. tonic is held to this, so a false size gains nothing.
fn message_size(frame: &[u8]) -> usize {
    let unpacked = frame.last_chunk().filter(|_| frame[0] == 1).map_or(0, |size| u32::from_le_bytes(*size));
    frame.len().max(unpacked as usize)
}

impl From<ApiError> for Status {
    fn from(ApiError(status, message): ApiError) -> Self {
        Self::new(rpc_code(status), message)
    }
}

/// Rewrites every error for a gRPC client, including those of the guards around these routes.
pub async fn errors_as_status(request: Request, next: Next) -> Response {
    let kind = request.headers().get(CONTENT_TYPE);
    let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    let mut response = next.run(request).await;
    match response.extensions_mut().remove::<ApiError>() {
        Some(error) if is_grpc => Status::from(error).into_http(),
        _ => response,
    }
}

/// Leaves messages as bytes, so that the cost of decoding one is charged before it is decoded.
struct RawCodec;

impl Codec for RawCodec {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for RawCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, to: &mut EncodeBuf<'_>) -> Result<(), Status> {
        to.put_slice(&message);
        Ok(())
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(from.copy_to_bytes(from.remaining())))
    }
}
