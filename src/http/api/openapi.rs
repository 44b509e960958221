//! The OpenAPI document, from the routes' own types and the published event and report schemas.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::Receipt;
use super::otlp::{PROTOBUF, SIGNALS, Signal};
use super::parameters::{MOST_ROWS, Parameter, Shape};
use crate::store::StoredReport;

pub struct Document {
    paths: Map<String, Value>,
    schemas: SchemaGenerator,
}

impl Document {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12().for_serialize();
        let settings = settings.with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { paths: Map::new(), schemas: settings.into_generator() }
    }

    pub fn describe_query<T: JsonSchema>(
        &mut self,
        path: &str,
        name: &str,
        summary: &str,
        known: &[&Parameter],
    ) {
        let id = json!({
            "name": "id", "in": "path", "required": true, "schema": {"type": "string"},
            "description": "The agent's id, percent-encoded.",
        });
        let parameters = known.iter().map(|parameter| {
            let schema = match parameter.shape {
                Shape::Text => json!({"type": "string"}),
                Shape::List => json!({"type": "array", "items": {"type": "string"}}),
                Shape::Count => json!({"type": "integer", "minimum": 1, "maximum": MOST_ROWS}),
            };
            json!({"name": parameter.name, "in": "query", "description": parameter.about, "schema": schema})
        });
        let operation = json!({
            "operationId": name,
            "summary": summary,
            "security": [{"read_token": []}, {}],
            "parameters": Vec::from_iter(path.contains("{id}").then_some(id).into_iter().chain(parameters)),
            "responses": {"200": self.body::<T>("The answer."), "default": failure()},
        });
        self.paths.insert(path.into(), json!({ "get": operation }));
    }

    pub fn finish(mut self) -> Value {
        let event = json!({"$ref": "#/components/schemas/Event"});
        let ingest = json!({
            "operationId": "sendEvents",
            "summary": "Takes an event, an array of them, or one on each line.",
            "security": [{"ingest_token": []}, {}],
            "requestBody": {
                "required": true,
                "content": {
                    "application/json": {"schema": {"oneOf": [event, {"type": "array", "items": event}]}},
                    "application/x-ndjson": {"schema": {"type": "string"}},
                },
            },
            "responses": {"200": self.body::<Receipt>("Every event is safe."), "default": failure()},
        });
        self.paths.insert("/v1/events".into(), json!({ "post": ingest }));
        self.paths
            .extend(SIGNALS.iter().map(|signal| (signal.path.into(), json!({ "post": export(signal) }))));
        for (path, name, summary) in [
            ("/healthz", "getLiveness", "Fails if a restart would help."),
            ("/readyz", "getReadiness", "Fails while traffic should go elsewhere."),
        ] {
            let responses =
                json!({"200": {"description": "It passes."}, "503": {"description": "It fails."}});
            let operation = json!({"operationId": name, "summary": summary, "responses": responses});
            self.paths.insert(path.into(), json!({ "get": operation }));
        }

        let mut schemas = self.schemas.take_definitions(true);
        schemas.insert(
            "Event".into(),
            published("Event", include_str!("../../../schemas/json/event.schema.json")),
        );
        let bearer = json!({"type": "http", "scheme": "bearer"});
        json!({
            "openapi": "3.1.0",
            "info": {"title": "rotwatch", "version": env!("CARGO_PKG_VERSION")},
            "paths": self.paths,
            "components": {"schemas": schemas, "securitySchemes": {"read_token": bearer, "ingest_token": bearer}},
        })
    }

    fn body<T: JsonSchema>(&mut self, description: &str) -> Value {
        let schema = self.schemas.subschema_for::<T>();
        json!({"description": description, "content": {"application/json": {"schema": schema}}})
    }
}

fn export(signal: &Signal) -> Value {
    let content = |json: Value| json!({PROTOBUF: {}, "application/json": {"schema": json}});
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let partial = object(json!({signal.rejected: {"type": "string"}, "errorMessage": {"type": "string"}}));
    let status = content(object(json!({"code": {"type": "integer"}, "message": {"type": "string"}})));
    let retry = json!({
        "description": "Send it again.",
        "headers": {"Retry-After": {"schema": {"type": "integer"}}},
        "content": status,
    });
    json!({
        "operationId": format!("export{}", signal.name),
        "summary": format!("Takes OTLP {}, which may be gzipped.", signal.name.to_lowercase()),
        "security": [{"ingest_token": []}, {}],
        "requestBody": {"required": true, "content": content(json!({"type": "object"}))},
        "responses": {
            "200": {
                "description": "Every event is safe, but for those that `partialSuccess` counts.",
                "content": content(object(json!({"partialSuccess": partial}))),
            },
            "429": retry,
            "503": retry,
            "default": {"description": "What went wrong, as a google.rpc.Status.", "content": status},
        },
    })
}

fn failure() -> Value {
    let schema =
        json!({"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}});
    json!({"description": "What went wrong.", "content": {"application/json": {"schema": schema}}})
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
