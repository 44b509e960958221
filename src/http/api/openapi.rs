//! The OpenAPI document. Each route describes itself, and refers to the schemas here by name.
//!
//! The schemas come from `schemars`, which also makes the published ones and those of the MCP tools.

use std::borrow::Cow;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, get};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};
use utoipa::OpenApi as _;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, Response, ResponseBuilder};

use super::Receipt;
use super::advice::Timeout;
use super::error::ErrorBody;
use crate::store::{ReportPage, StoredReport};

#[derive(utoipa::OpenApi)]
#[openapi(info(title = "rotwatch"), paths(dashboard, document))]
struct Pages;

/// The dashboard.
#[utoipa::path(get, path = "/", operation_id = "getDashboard", responses((status = 200, description = "The page.", content_type = "text/html")))]
#[expect(dead_code, reason = "it describes a route of static files")]
fn dashboard() {}

/// This document.
#[utoipa::path(get, path = "/openapi.json", operation_id = "getOpenApi", responses((status = 200, description = "OpenAPI 3.1.", body = Object)))]
#[expect(dead_code, reason = "it describes a route of static files")]
fn document() {}

/// The Model Context Protocol, over streamable HTTP.
#[utoipa::path(
    post, path = "/mcp", operation_id = "callMcp", security(("read_token" = []), ()),
    request_body(description = "A JSON-RPC message.", content = Object),
    responses(
        (status = 200, description = "A JSON-RPC response.", body = Object),
        (status = 202, description = "The notification was taken."),
    ),
)]
pub fn mcp() -> OpenApi {
    #[derive(utoipa::OpenApi)]
    #[openapi(paths(mcp))]
    struct Mcp;
    Mcp::openapi()
}

pub struct Schemas(SchemaGenerator);

impl Schemas {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12().for_serialize();
        let settings = settings.with(|settings| settings.definitions_path = "/components/schemas".into());
        let mut generator = settings.into_generator();
        generator.subschema_for::<(Receipt, Timeout, ReportPage<StoredReport>)>();
        Self(generator)
    }

    pub fn response<T: JsonSchema>(&mut self, description: &str) -> Response {
        let schema = self.0.subschema_for::<T>();
        let target = schema.get("$ref").and_then(Value::as_str).expect("an answer's type has a name");
        let content = Content::new(Some(Ref::new(target)));
        ResponseBuilder::new().description(description).content("application/json", content).build()
    }
}

pub fn route(routes: OpenApi, mut schemas: Schemas) -> MethodRouter {
    let mut document = Pages::openapi().merge_from(routes);
    let failure = schemas.response::<ErrorBody>("What went wrong.");
    for item in document.paths.paths.values_mut() {
        for operation in [&mut item.get, &mut item.post, &mut item.delete].into_iter().flatten() {
            operation.responses.responses.entry("default".into()).or_insert_with(|| failure.clone().into());
        }
    }
    let bearer = || SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let tokens = [("read_token", bearer()), ("ingest_token", bearer()), ("admin_token", bearer())];
    document.components.get_or_insert_default().add_security_schemes_from_iter(tokens);

    let (mut document, mut all) = (json!(document), schemas.0.take_definitions(true));
    let event = json!({"$ref": "#/components/schemas/Event"});
    all.insert("Events".into(), json!({"oneOf": [event, {"type": "array", "items": event}]}));
    all.insert("Event".into(), published("Event", include_str!("../../../schemas/json/event.schema.json")));
    document["components"]["schemas"] = all.into();
    get(([(CONTENT_TYPE, "application/json")], Bytes::from(document.to_string())))
}

/// A schema from `schemas/json`, with its references moved to where it lies in the document.
fn published(name: &str, schema: &str) -> Value {
    let moved = schema.replace("\"#/", &format!("\"#/components/schemas/{name}/"));
    let mut schema: Map<String, Value> = serde_json::from_str(&moved).expect("the schemas are JSON");
    schema.remove("$schema");
    schema.into()
}

impl JsonSchema for StoredReport {
    fn schema_name() -> Cow<'static, str> {
        "Report".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let schema = published("Report", include_str!("../../../schemas/json/report.schema.json"));
        schema.try_into().expect("the schema is an object")
    }
}
