//! The routes that read history. Each is declared once, for both the router and the OpenAPI document.

use std::sync::Arc;

use anyhow::Result;
use axum::Json;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::routing::get;
use schemars::JsonSchema;
use serde::Serialize;
use utoipa::openapi::path::{OperationBuilder, ParameterBuilder, ParameterIn};
use utoipa::openapi::{HttpMethod, Object, PathItem, PathsBuilder, Required, Type};
use utoipa_axum::router::OpenApiRouter;

use super::openapi::Schemas;
use super::parameters::{
    self, FILTERS, GROUP_LIMIT, GROUPING, IDS, PAGING, PARENT, Parameter, RANKING, SAMPLING, STATE,
    TIME_RANGE, TRIGGER_ORDER,
};
use super::{ApiError, access};
use crate::observe::Stats;
use crate::observe::clock;
use crate::store::{BadSelection, NoSuchAgent, Selection, Store};

pub fn routes(store: Store, instance: String, stats: Arc<Stats>, schemas: &mut Schemas) -> OpenApiRouter {
    Routes { store, router: OpenApiRouter::new(), schemas }
        .add(
            ("/v1/agents", "listAgents", "Sessions, the worst first. Times are of the latest arrival."),
            &[IDS, FILTERS, PARENT, STATE, RANKING, TIME_RANGE, PAGING],
            |store, which| async move { store.agents(&which, clock::now()).await },
        )
        .add(
            ("/v1/agents/{id}", "getAgent", "An agent's latest report."),
            &[IDS],
            |store, which| async move { store.latest(&which).await },
        )
        .add(
            ("/v1/agents/{id}/history", "getHistory", "An agent's reports, the newest first, by event time."),
            &[IDS, TIME_RANGE, PAGING],
            |store, which| async move { store.history(&which).await },
        )
        .add(
            ("/v1/agents/{id}/parent", "getParent", "The session that a sub-agent belongs to, if any."),
            &[IDS],
            |store, which| async move { store.parent(&which, clock::now()).await },
        )
        .add(
            ("/v1/groups", "listGroups", "Sessions' health and cost, by model, kind of agent or label."),
            &[FILTERS, STATE, RANKING, TIME_RANGE, GROUPING, GROUP_LIMIT],
            |store, which| async move { store.groups(&which, clock::now()).await },
        )
        .add(
            ("/v1/triggers", "listTriggers", "Triggers, the newest first. The range is of arrivals."),
            &[IDS, FILTERS, TRIGGER_ORDER, TIME_RANGE, PAGING],
            |store, which| async move { store.triggers(&which).await },
        )
        .add(
            (
                "/v1/fleet",
                "getFleet",
                "Sessions by status: now, and over a range (by default the last hour).",
            ),
            &[FILTERS, STATE, TIME_RANGE],
            |store, which| async move { store.fleet(&which, clock::now()).await },
        )
        .add(
            (
                "/v1/summary",
                "getSummary",
                "What the fleet cost and how it fared, in whole hours of event time.",
            ),
            &[FILTERS, TIME_RANGE, GROUPING],
            |store, which| async move { store.summary(&which).await },
        )
        .add(
            (
                "/v1/export",
                "exportReports",
                "Many sessions' reports, each session's oldest first, by event time.",
            ),
            &[FILTERS, SAMPLING, TIME_RANGE, PAGING],
            |store, which| async move { store.export(&which).await },
        )
        .add(
            ("/v1/stats", "getStats", "Totals, lag and counters of the whole service."),
            &[],
            move |store, _| {
                let (instance, snapshot) = (instance.clone(), stats.snapshot());
                async move { store.totals(&instance, snapshot).await }
            },
        )
        .router
}

struct Routes<'a> {
    store: Store,
    router: OpenApiRouter,
    schemas: &'a mut Schemas,
}

impl Routes<'_> {
    fn add<T: Serialize + JsonSchema + 'static, Answer: Future<Output = Result<T>> + Send>(
        self,
        (path, name, summary): (&str, &str, &str),
        parameters: &[&'static [Parameter]],
        answer: impl Fn(Store, Selection) -> Answer + Clone + Send + Sync + 'static,
    ) -> Self {
        let (known, store) = (Vec::from_iter(parameters.iter().copied().flatten()), self.store.clone());
        let id = ParameterBuilder::new().name("id").parameter_in(ParameterIn::Path).required(Required::True);
        let id = id
            .description(Some("The agent's id, percent-encoded."))
            .schema(Some(Object::with_type(Type::String)));
        let described = known.iter().map(|parameter| parameter.describe());
        let operation = OperationBuilder::new()
            .operation_id(Some(name))
            .summary(Some(summary))
            .securities(Some(access::requirement("read_token")))
            .parameters(Some(path.contains("{id}").then(|| id.build()).into_iter().chain(described)))
            .response("200", self.schemas.response::<T>("The answer."));
        let paths = PathsBuilder::new().path(path, PathItem::new(HttpMethod::Get, operation)).build();
        let handler = move |id: Id, given: Pairs| async move {
            let which = selection(id, given, &known).map_err(ApiError::bad_request)?;
            let found = answer(store, which).await.map_err(api_error)?;
            Ok::<_, ApiError>(([(CACHE_CONTROL, "no-store")], Json(found)))
        };
        Self { router: self.router.routes((Vec::new(), paths, get(handler))), ..self }
    }
}

type Id = Result<Option<Path<String>>, PathRejection>;
type Pairs = Result<Query<Vec<(String, String)>>, QueryRejection>;

fn selection(id: Id, given: Pairs, known: &[&Parameter]) -> Result<Selection, String> {
    let Query(given) = given.map_err(|rejection| rejection.body_text())?;
    let id = id.map_err(|rejection| rejection.body_text())?.map(|Path(id)| id);
    let which = parameters::read(given, known)?;
    Ok(Selection { agent_id: which.agent_id.or(id), ..which })
}

fn api_error(error: anyhow::Error) -> ApiError {
    let status = if error.is::<BadSelection>() {
        StatusCode::BAD_REQUEST
    } else if error.is::<NoSuchAgent>() {
        StatusCode::NOT_FOUND
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    ApiError(status, format!("{error:#}"))
}
