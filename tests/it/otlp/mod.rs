//! OpenTelemetry over HTTP and from files, and with the Python SDK as the sender.

mod linking;
mod normalize;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, TracesData};
use prost::Message;
use reqwest::blocking::{Client, Response};
use serde_json::{Value, json};

use crate::site::*;
use crate::support::*;

const PROTOBUF: &str = "application/x-protobuf";
const JSON: &str = "application/json";

/// A model call's span. Its number gives its id and its time.
#[derive(Clone)]
struct Call {
    conversation: String,
    number: u64,
    tokens: i64,
}

fn call(conversation: &str, number: u64, tokens: i64) -> Call {
    Call { conversation: conversation.into(), number, tokens }
}

impl Call {
    fn start(&self) -> u64 {
        (1_772_355_600_000 + self.number) * 1_000_000
    }
}

/// Each request also has a span about something else.
fn as_protobuf(calls: &[Call]) -> Vec<u8> {
    let pair = |key: &str, value| KeyValue {
        key: key.into(),
        value: Some(AnyValue { value: Some(value) }),
        ..KeyValue::default()
    };
    let spans = calls.iter().map(|call| Span {
        trace_id: vec![0xab; 16],
        span_id: call.number.to_be_bytes().into(),
        start_time_unix_nano: call.start(),
        end_time_unix_nano: call.start() + 1,
        attributes: vec![
            pair("gen_ai.conversation.id", Any::StringValue(call.conversation.clone())),
            pair("gen_ai.usage.input_tokens", Any::IntValue(call.tokens)),
        ],
        ..Span::default()
    });
    let spans = spans.chain([Span { name: "GET /".into(), ..Span::default() }]).collect();
    let scope_spans = vec![ScopeSpans { spans, ..ScopeSpans::default() }];
    TracesData { resource_spans: vec![ResourceSpans { scope_spans, ..ResourceSpans::default() }] }
        .encode_to_vec()
}

fn as_json(calls: &[Call]) -> Vec<u8> {
    let spans = calls.iter().map(|call| {
        json!({
            "traceId": "ab".repeat(16),
            "spanId": format!("{:016x}", call.number),
            "startTimeUnixNano": call.start().to_string(),
            "endTimeUnixNano": (call.start() + 1).to_string(),
            "attributes": [
                {"key": "gen_ai.conversation.id", "value": {"stringValue": call.conversation}},
                {"key": "gen_ai.usage.input_tokens", "value": {"intValue": call.tokens.to_string()}},
            ],
        })
    });
    let spans = Value::from_iter(spans.chain([json!({"name": "GET /"})]));
    json!({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).to_string().into()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn export(daemon: &Daemon, kind: &str, packing: &str, body: Vec<u8>) -> Response {
    let request = Client::new().post(format!("{}/v1/traces", daemon.url)).bearer_auth(INGEST_TOKEN);
    request.header("content-type", kind).header("content-encoding", packing).body(body).send().unwrap()
}

/// The size and the error in each of an agent's reports, once there are `count`.
fn history(site: &Site, agent: &str, count: usize) -> Value {
    let mut reports = eventually(&format!("the reports of {agent}"), || {
        let answer = site.get(&format!("/v1/agents/{agent}/history"), &[]).1;
        answer["reports"].as_array().filter(|reports| reports.len() >= count).cloned()
    });
    reports.sort_by_key(|report| report["sequence"].as_u64());
    reports.iter().map(|report| json!([report["context"]["tokens"], report["error"]])).collect()
}

fn every_encoding_counts_once_and_a_bad_span_costs_only_itself(site: &Site) {
    let calls = [call("a", 1, 100), call("a", 2, 200)];
    let answer = export(site.writer(), PROTOBUF, "gzip", gzip(&as_protobuf(&calls)));
    assert_eq!(
        (answer.status().as_u16(), answer.headers()["content-type"].to_str().unwrap()),
        (200, PROTOBUF)
    );
    assert!(answer.bytes().unwrap().is_empty());
    let answer = export(site.writer(), "application/json; charset=utf-8", "identity", as_json(&calls));
    assert_eq!(answer.json::<Value>().unwrap(), json!({}));

    let mixed = [call("a", 3, -5), call("a", 4, 400)];
    let answer = export(site.writer(), JSON, "gzip", gzip(&as_json(&mixed)));
    assert_eq!(answer.status(), 200);
    let partial = &answer.json::<Value>().unwrap()["partialSuccess"];
    assert_eq!(partial["rejectedSpans"], "1");
    assert_contains(partial["errorMessage"].as_str().unwrap(), "span 0000000000000003");
    let answer = export(site.writer(), PROTOBUF, "identity", as_protobuf(&mixed)).bytes().unwrap();
    assert_eq!(
        ExportTraceServiceResponse::decode(answer).unwrap().partial_success.unwrap().rejected_spans,
        1
    );

    assert_eq!(history(site, "a", 3), json!([[100, null], [200, null], [400, null]]));
    let counters = &site.writer_stats()["counters"];
    assert_eq!([&counters["unrelated"], &counters["rejected"]], [4, 2]);
}

impl Site {
    fn writer_stats(&self) -> Value {
        let request = Client::new().get(format!("{}/v1/stats", self.writer().url)).bearer_auth(READ_TOKEN);
        request.send().unwrap().json().unwrap()
    }
}

#[test]
fn standalone_every_encoding_counts_once_and_a_bad_span_costs_only_itself() {
    every_encoding_counts_once_and_a_bad_span_costs_only_itself(&Site::on_sqlite());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn on_kafka_every_encoding_counts_once_and_a_bad_span_costs_only_itself() {
    every_encoding_counts_once_and_a_bad_span_costs_only_itself(&Site::on_clickhouse(&Deployment::new()));
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

#[test]
fn errors_are_statuses_in_the_encoding_of_the_request() {
    let (site, good) = (Site::on_sqlite(), as_protobuf(&[call("a", 1, 100)]));
    let bomb = gzip(&vec![b' '; 33 << 20]);
    for (kind, packing, body, status, cause) in [
        (PROTOBUF, "identity", good[..good.len() - 3].to_vec(), 400, "not OTLP"),
        (PROTOBUF, "gzip", good.clone(), 400, "isn't valid gzip"),
        (PROTOBUF, "zstd", good.clone(), 415, "Content-Encoding"),
        (JSON, "identity", b"{\"resourceSpans\": [".into(), 400, "not valid JSON"),
        (JSON, "identity", b"{\"type\": \"llm_call\"}".into(), 400, "resourceSpans"),
        (JSON, "gzip", bomb, 413, "packed or unpacked"),
        ("text/plain", "identity", good.clone(), 415, "Content-Type"),
    ] {
        let answer = export(site.writer(), kind, packing, body);
        assert_eq!(answer.status(), status, "{cause}");
        let message = match kind {
            PROTOBUF => Status::decode(answer.bytes().unwrap()).unwrap().message,
            _ => answer.json::<Value>().unwrap()["message"].to_string(),
        };
        assert_contains(&message, cause);
    }
    let document = site.writer().get("/openapi.json").1;
    for path in ["/v1/traces", "/v1/logs"] {
        let request = Client::new().post(format!("{}{path}", site.writer().url)).bearer_auth(READ_TOKEN);
        let answer = request.header("content-type", PROTOBUF).body(good.clone()).send().unwrap();
        assert_eq!(
            (answer.status().as_u16(), answer.headers().contains_key("www-authenticate")),
            (401, true)
        );
        assert_eq!(Status::decode(answer.bytes().unwrap()).unwrap().code, 16);
        assert!(document["paths"][path]["post"]["requestBody"]["content"][PROTOBUF].is_object());
    }
    assert_eq!(site.get("/v1/agents/a", &[]).0, 404);
}

#[test]
fn with_kafka_away_exporters_are_told_to_try_again() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut serve = with_args(rotwatch(), &["serve", "--roles", "api", "--brokers"]);
    serve.arg(silent.local_addr().unwrap().to_string());
    let daemon = Daemon::spawn(serve.env("ROTWATCH_KAFKA__PROPERTIES__MESSAGE_TIMEOUT_MS", "500"));
    let answer = export(&daemon, JSON, "identity", as_json(&[call("a", 1, 100)]));
    assert_eq!((answer.status().as_u16(), answer.headers()["retry-after"].to_str().unwrap()), (503, "2"));
    assert_eq!(answer.json::<Value>().unwrap()["code"], 14);
}

#[test]
fn replay_and_send_read_files_and_heed_the_settings() {
    let (site, home) = (Site::on_sqlite(), tempfile::tempdir().unwrap());
    let calls = [call("a", 2, 200), call("a", 1, 100)];
    std::fs::write(home.path().join("spans.pb"), as_protobuf(&calls)).unwrap();
    let mut send = with_args(rotwatch(), &["send", "--url", &site.writer().url]);
    let sent = run(send.arg(home.path()).env("ROTWATCH_HTTP__INGEST_TOKEN", INGEST_TOKEN), "").ok();
    assert_contains(&sent.stderr, "1 of 3 spans and log records are unrelated");
    assert_eq!(history(&site, "a", 2), json!([[100, null], [200, null]]));

    let mut replay = with_args(rotwatch(), &["replay", "-", "--format", "json"]);
    replay.env("ROTWATCH_OTLP__LABELS", "absent, gen_ai.conversation.id");
    let reports = run(&mut replay, gzip(&as_json(&calls))).ok().json();
    assert_eq!(reports[1]["labels"], json!({"gen_ai.conversation.id": "a"}));
}

mod third_party {
    use super::*;

    #[test]
    #[ignore = "needs other programs: run scripts/test --all"]
    fn the_python_sdk_gives_each_call_once_under_any_instrumentations() {
        let site = Site::on_sqlite();
        for chosen in
            [&["genai"][..], &["openinference"], &["openllmetry"], &["genai", "openinference", "openllmetry"]]
        {
            let (mut agent, conversation) = (client("traced_agent.py"), chosen.join("-"));
            agent.arg(&conversation).args(chosen).envs([
                ("OTEL_EXPORTER_OTLP_ENDPOINT", site.writer().url.as_str()),
                ("OTEL_EXPORTER_OTLP_HEADERS", &format!("Authorization=Bearer%20{INGEST_TOKEN}")),
                ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
            ]);
            run(&mut agent, "").ok();
            let calls = json!([[1000, null], [3000, null], [5000, null], [5000, "context_overflow"]]);
            assert_eq!(history(&site, &conversation, 4), calls, "{conversation}");
            assert_eq!(history(&site, &format!("{conversation}-log"), 1), json!([[700, null]]));
        }
        assert_eq!(site.ask("/v1/agents", &[])["agents"].as_array().unwrap().len(), 8);
        let reports = site.ask("/v1/agents/genai/history", &[]);
        let mut tool_calls =
            reports["reports"].as_array().unwrap().iter().map(|report| &report["window"]["tool_calls"]);
        assert!(tool_calls.any(|count| count == 3));
    }
}
