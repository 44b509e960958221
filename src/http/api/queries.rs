//! The routes that read history. Each is declared once, for both the router and the OpenAPI document.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::routing::get;
use axum::{Json, Router};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::Problem;
use super::openapi::Document;
use super::parameters::{self, FILTERS, IDS, PAGING, Parameter, RANGE, STANDING};
use crate::observe::Stats;
use crate::observe::clock;
use crate::store::{BadSelection, NoSuchAgent, Selection, Store};

/// Returns the routes, and the OpenAPI document.
pub fn routes(store: Store, instance: String, stats: Arc<Stats>) -> (Router, Value) {
    let Routes { router, document, .. } = Routes { store, router: Router::new(), document: Document::new() }
        .add(
            ("/v1/agents", "listAgents", "Sessions, the worst first. Times are of the latest arrival."),
            &[IDS, FILTERS, STANDING, RANGE, PAGING],
            |store, which| async move { store.agents(&which, clock::now()).await },
        )
        .add(
            ("/v1/agents/{id}", "getAgent", "An agent's latest report."),
            &[IDS],
            |store, which| async move { store.latest(&which).await },
        )
        .add(
            ("/v1/agents/{id}/history", "getHistory", "An agent's reports, the newest first, by event time."),
            &[IDS, RANGE, PAGING],
            |store, which| async move { store.history(&which).await },
        )
        .add(
            ("/v1/triggers", "listTriggers", "Triggers, the newest first, by arrival."),
            &[IDS, FILTERS, RANGE, PAGING],
            |store, which| async move { store.triggers(&which).await },
        )
        .add(
            (
                "/v1/fleet",
                "getFleet",
                "Sessions by status: now, and over a range (by default the last hour).",
            ),
            &[FILTERS, RANGE],
            |store, which| async move { store.fleet(&which, clock::now()).await },
        )
        .add(
            ("/v1/stats", "getStats", "Totals, lag and counters of the whole service."),
            &[],
            move |store, _| {
                let (instance, snapshot) = (instance.clone(), stats.snapshot());
                async move { store.totals(&instance, snapshot).await }
            },
        );
    (router, document.finish())
}

struct Routes {
    store: Store,
    router: Router,
    document: Document,
}

impl Routes {
    fn add<T: Serialize + JsonSchema + 'static, Answer: Future<Output = Result<T>> + Send>(
        mut self,
        (path, name, summary): (&str, &str, &str),
        parameters: &[&'static [Parameter]],
        answer: impl Fn(Store, Selection) -> Answer + Clone + Send + Sync + 'static,
    ) -> Self {
        let (known, store) = (Vec::from_iter(parameters.iter().copied().flatten()), self.store.clone());
        self.document.describe_query::<T>(path, name, summary, &known);
        let handler = move |id: Id, given: Given| async move {
            let which = selection(id, given, &known).map_err(|why| Problem(StatusCode::BAD_REQUEST, why))?;
            let found = answer(store, which).await.map_err(problem)?;
            Ok::<_, Problem>(([(CACHE_CONTROL, "no-store")], Json(found)))
        };
        Self { router: self.router.route(path, get(handler)), ..self }
    }
}

type Id = Result<Option<Path<String>>, PathRejection>;
type Given = Result<Query<Vec<(String, String)>>, QueryRejection>;

fn selection(id: Id, given: Given, known: &[&Parameter]) -> Result<Selection, String> {
    let Query(given) = given.map_err(|rejection| rejection.body_text())?;
    let id = id.map_err(|rejection| rejection.body_text())?.map(|Path(id)| id);
    let which = parameters::read(given, known)?;
    Ok(Selection { agent_id: which.agent_id.or(id), ..which })
}

fn problem(error: anyhow::Error) -> Problem {
    let status = if error.is::<BadSelection>() {
        StatusCode::BAD_REQUEST
    } else if error.is::<NoSuchAgent>() {
        StatusCode::NOT_FOUND
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    Problem(status, format!("{error:#}"))
}
