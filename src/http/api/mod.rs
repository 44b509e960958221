//! The HTTP routes, and the guards around them.

mod access;
mod advice;
mod body;
mod budget;
mod cost;
mod destination;
mod discard;
mod error;
mod events;
mod feed;
mod forget;
mod grpc;
mod metrics;
mod openapi;
mod otlp;
pub mod parameters;
mod probes;
mod queries;

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use tower_http::decompression::RequestDecompressionLayer;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use access::{Access, Token};
pub use budget::Budget;
pub use destination::DestinationId;
pub use events::Receipt;

use super::dashboard;
use super::forget::Forgetter;
use super::ingest::Ingest;
use crate::formats::otlp::Settings;
use crate::http::mcp::Tools;
use crate::observe::Stats;
use crate::store::{Identity, ReportLog, Store};
use budget::QueryQueue;
use error::ApiError;
use openapi::Schemas;

pub struct Services {
    pub instance: String,
    pub stats: Arc<Stats>,
    /// None without the `api` role, when only the probes and metrics answer.
    pub ingest: Option<Ingest>,
    /// None without the `api` role.
    pub forgetter: Option<Forgetter>,
    /// A standalone daemon's.
    pub log: Option<ReportLog>,
    pub identity: Identity,
    pub store: Store,
    pub tools: Tools,
    pub access: Access,
    pub budget: Arc<Budget>,
    pub otlp: Settings,
}

/// What the routes that take events share.
struct Intake {
    ingest: Ingest,
    stats: Arc<Stats>,
    budget: Arc<Budget>,
    otlp: Settings,
}

/// The routes that every process answers.
pub fn monitoring(stats: &Arc<Stats>, access: &Access, metrics: OpenApiRouter) -> OpenApiRouter {
    let probes = OpenApiRouter::new().routes(routes!(probes::alive)).routes(routes!(probes::ready));
    probes.with_state(Arc::clone(stats)).merge(access.guard_metrics(metrics))
}

pub fn router(services: Services) -> Router {
    let Services { instance, stats, ingest, forgetter, log, identity, store, tools, access, budget, otlp } =
        services;
    // Each group has its own, so that a slow query keeps no trigger or scrape waiting.
    let queue = || from_fn_with_state(QueryQueue::new(&budget), QueryQueue::run);
    let admit = from_fn_with_state(Arc::clone(&budget), budget::admit);

    let metrics = OpenApiRouter::new().routes(routes!(metrics::scrape)).route_layer(queue());
    let monitoring = monitoring(&stats, &access, metrics.with_state(Arc::clone(&stats)));
    let Some((ingest, forgetter)) = ingest.zip(forgetter) else { return with_fallbacks(monitoring.into()) };

    let mut schemas = Schemas::new();
    let mcp = OpenApiRouter::with_openapi(openapi::mcp()).route_service("/mcp", tools.over_http());
    let mcp =
        mcp.route_layer(queue()).route_layer(from_fn_with_state(Arc::clone(&budget), body::buffer_json));
    let queries = queries::routes(store, instance, Arc::clone(&stats), &mut schemas);
    let mut reading = queries.route_layer(queue()).merge(mcp);
    if let Some(log) = log {
        let feed = OpenApiRouter::new().routes(routes!(feed::page)).route_layer(queue());
        reading = reading.merge(feed.with_state(log));
    }

    let ingesting = OpenApiRouter::new()
        .routes(routes!(destination::id))
        .with_state(identity)
        .routes(routes!(events::receive))
        .routes(routes!(advice::ask))
        .merge(otlp::routes())
        .merge(grpc::routes())
        .with_state(Arc::new(Intake { ingest, stats, budget, otlp }))
        // `body::read` refuses other encodings, with an error that names them.
        .route_layer(RequestDecompressionLayer::new().pass_through_unaccepted(true));

    let deleting = access.guard_admin(forget::routes(forgetter).route_layer(admit.clone()));
    let guarded = access.guard_tokens(reading.route_layer(admit.clone()), ingesting.route_layer(admit));
    let guarded = guarded.merge(deleting);
    let (router, document) = monitoring.merge(access.guard_site(guarded)).split_for_parts();
    let pages = dashboard::routes().route("/openapi.json", openapi::route(document, schemas));
    with_fallbacks(router.merge(access.guard_site(pages.into())))
}

fn with_fallbacks(router: Router) -> Router {
    router
        .fallback(async |uri: Uri| {
            let hint = if uri.path().starts_with("/v1/agents/") { "; write a / in an id as %2F" } else { "" };
            ApiError(StatusCode::NOT_FOUND, format!("there is no such route{hint}"))
        })
        .method_not_allowed_fallback(async || {
            ApiError(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method".into())
        })
        .layer(from_fn(otlp::errors_as_status))
        .layer(from_fn(grpc::errors_as_status))
        .with_state(())
}
