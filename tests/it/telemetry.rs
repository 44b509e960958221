//! The daemon's own logs, traces and metrics.

use std::collections::BTreeSet;
use std::io::Read;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{Metric, metric::Data, number_data_point};
use prost::Message;
use reqwest::blocking::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;
use crate::third_party::deploy::tool;

/// One answer of `/metrics`.
pub struct Scrape(pub String);

impl Scrape {
    pub fn of(daemon: &Daemon) -> Self {
        Self::with(daemon, "none")
    }

    pub fn with(daemon: &Daemon, token: &str) -> Self {
        let answer = Client::new().get(format!("{}/metrics", daemon.url)).bearer_auth(token).send().unwrap();
        assert_contains(answer.headers()["content-type"].to_str().unwrap(), "text/plain; version=0.0.4");
        Self(answer.text().unwrap())
    }

    /// Each series' labels, as they are written, and its value.
    pub fn series(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        let found = self.0.lines().filter_map(move |line| line.strip_prefix(name)?.rsplit_once(' '));
        let whole = found.filter(|(labels, _)| labels.is_empty() || labels.starts_with('{'));
        whole.map(|(labels, value)| (labels, value.parse().unwrap()))
    }

    /// Over the series whose labels hold `part`. There must be one.
    #[track_caller]
    fn sum(&self, name: &str, part: &str) -> f64 {
        let name = format!("rotwatch_{name}");
        let values = self.series(&name).filter(|(labels, _)| labels.contains(part)).map(|(_, value)| value);
        let Some(sum) = values.reduce(|sum, value| sum + value) else {
            panic!("no {name} {part} in: {}", self.0)
        };
        sum
    }
}

fn serve(home: &TempDir, variables: &[(&str, &str)]) -> Daemon {
    Daemon::spawn(rotwatch().arg("serve").current_dir(home).envs(variables.iter().copied()))
}

/// Three healthy agents, one that is about to overflow, and one that has ended.
fn fleet() -> String {
    let call = |agent: &str, team: &str, tokens: u32| {
        let labels = json!({"team": team, "version": "7", "customer": "unlisted"});
        json!({"type": "llm_call", "agent_id": agent, "model": "claude-sonnet-4", "input_tokens": tokens, "labels": labels})
    };
    lines(&[
        call("agent-1", "search", 1000),
        call("agent-2", "search", 1000),
        call("agent-3", "a \"b\" \\ é\n}", 1000),
        call("agent-4", "search", 199_000),
        call("agent-5", "search", 1000),
        json!({"type": "session_ended", "agent_id": "agent-5"}),
    ])
}

const SEARCH: &str = r#"{team="search",version="7",model="claude-sonnet-4""#;

#[track_caller]
fn assert_fleet_is_live(scrape: &Scrape) {
    let live = |status| scrape.sum("live_agents", &format!("{SEARCH},status=\"{status}\"}}"));
    assert_eq!(["healthy", "warning", "degraded", "critical"].map(live), [2.0, 0.0, 0.0, 1.0]);
    assert_eq!(scrape.sum("live_agents", r#"team="a \"b\" \\ é\n}""#), 1.0);
}

#[test]
fn metrics_count_the_fleet_by_listed_labels_and_a_restart_does_not_look_like_recovery() {
    let home = tempfile::tempdir().unwrap();
    let daemon = serve(&home, &[]);
    assert_eq!(daemon.post("/v1/events", fleet() + "{}").1["accepted"], 6);
    let scrape = Scrape::of(&daemon);
    assert_fleet_is_live(&scrape);
    let names =
        ["events_total", "event_latency_seconds_count", "commit_duration_seconds_count", "rejected_total"];
    assert_eq!(names.map(|name| scrape.sum(name, "")), [6.0, 6.0, 1.0, 1.0]);
    let triggers = daemon.get("/v1/triggers").1["triggers"].as_array().unwrap().len() as f64;
    assert_eq!(
        [scrape.sum("triggers_total", ""), scrape.sum("source_triggers_total", SEARCH)],
        [triggers; 2]
    );
    assert!(scrape.sum("source_triggers_total", "overflow") > 0.0);
    let spent = scrape.sum("cost_usd_total", SEARCH);
    assert!(
        spent > 0.0 && (spent - 3e-6 * scrape.sum("prompt_tokens_total", SEARCH)).abs() < 1e-9,
        "{spent}"
    );
    assert!(!scrape.0.contains("agent-") && !scrape.0.contains("unlisted"));

    let age = |daemon| Scrape::of(daemon).sum("last_event_age_seconds", SEARCH);
    let before = eventually("the source to age", || Some(age(&daemon)).filter(|age| *age > 1.0));
    daemon.signal("KILL");
    daemon.failure();
    let daemon = serve(&home, &[]);
    assert_fleet_is_live(&Scrape::of(&daemon));
    assert!(Scrape::of(&daemon).sum("last_event_age_seconds", SEARCH) >= before);
}

#[test]
fn the_manual_lists_every_metric() {
    let home = tempfile::tempdir().unwrap();
    let scrape = Scrape::of(&serve(&home, &[]));
    let served = scrape.0.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let manual = include_str!("../../docs/monitoring.md").lines();
    let listed = manual.filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(BTreeSet::from_iter(served), listed.filter(|name| name.starts_with("rotwatch_")).collect());
}

#[test]
fn a_label_with_a_value_for_each_agent_stays_within_the_bound() {
    let home = tempfile::tempdir().unwrap();
    let daemon = serve(&home, &[("ROTWATCH_METRICS__LABELS", "pod"), ("ROTWATCH_METRICS__MAX_SOURCES", "5")]);
    let call = |n: u32| json!({"type": "llm_call", "agent_id": n.to_string(), "input_tokens": 1, "labels": {"pod": n.to_string()}});
    daemon.post("/v1/events", lines(&Vec::from_iter((0..300).map(call))));
    let scrape = Scrape::of(&daemon);
    assert_eq!(scrape.series("rotwatch_last_event_age_seconds").count(), 6);
    assert_eq!([scrape.sum("live_agents", ""), scrape.sum("live_agents", "(other)")], [300.0, 295.0]);
}

#[test]
fn metrics_want_the_read_token_or_else_a_listed_name() {
    let status = |daemon: &Daemon, host, token| {
        let request = Client::new().get(format!("{}/metrics", daemon.url)).header("host", host);
        request.bearer_auth(token).send().unwrap().status().as_u16()
    };
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let locked =
        serve(&homes[0], &[("ROTWATCH_HTTP__READ_TOKEN", "r"), ("ROTWATCH_HTTP__INGEST_TOKEN", "i")]);
    assert_eq!(["r", "i", ""].map(|token| status(&locked, "scorer-1", token)), [200, 401, 401]);
    let open = serve(&homes[1], &[("ROTWATCH_HTTP__ALLOWED_HOSTS", "scorer-1")]);
    assert_eq!(
        ["scorer-1", "10.0.0.7:7411", "other.example"].map(|host| status(&open, host, "")),
        [200, 200, 403]
    );
}

#[test]
#[ignore = "needs other programs: run scripts/test --all"]
fn on_kafka_agents_move_with_their_partitions_and_third_party_promtool_accepts_the_page() {
    let servers = Deployment::new();
    let scorer = || Daemon::spawn(servers.rotwatch("serve").args(["--roles", "score"])).ready();
    let first = scorer();
    servers.send(&fleet());
    servers.produce("events", [(None, &b"not an event"[..])]);
    let scrape = eventually("the events to be counted", || {
        let scrape = Scrape::of(&first);
        let counts = ["event_latency_seconds_count", "dead_letters_total"].map(|name| scrape.sum(name, ""));
        (counts == [6.0, 1.0]).then_some(scrape)
    });
    assert_fleet_is_live(&scrape);
    assert!(
        scrape.sum("commit_duration_seconds_sum", "") > 0.0
            && scrape.sum("event_latency_seconds_sum", "") > 0.0
    );
    let checked = run(tool("promtool").args(["check", "metrics"]), &scrape.0).ok();
    assert_eq!(checked.stdout + &checked.stderr, "");

    let second = scorer();
    let total = |name: &str, daemons: &[&Daemon]| -> f64 {
        daemons
            .iter()
            .map(|daemon| Scrape::of(daemon).series(name).map(|(_, value)| value).sum::<f64>())
            .sum()
    };
    eventually("the two to share the agents", || {
        let shares = [&first, &second].map(|daemon| total("rotwatch_running_partitions", &[daemon]));
        (shares == [2.0; 2] && total("rotwatch_live_agents", &[&first, &second]) == 4.0).then_some(())
    });
    first.stop();
    eventually("the second to take over", || {
        (total("rotwatch_running_partitions", &[&second]) == 4.0).then_some(())
    });
    let scrape = Scrape::of(&second);
    assert_fleet_is_live(&scrape);
    let idle = ["events_total", "source_triggers_total", "restoring_partitions", "restore_remaining_records"];
    assert_eq!(idle.map(|name| scrape.sum(name, "")), [0.0; 4]);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn a_scorer_shows_lag_while_it_is_behind() {
    let servers = Deployment::new();
    let scorer = Daemon::spawn(servers.rotwatch("serve").args(["--roles", "score"])).ready();
    let frame = br#"{"type": "llm_call", "agent_id": "a", "input_tokens": 0}"#;
    let lag = || Scrape::of(&scorer).sum("lag_records", "score.0");
    // Lag is sampled, so a backlog is kept up until a sample has seen it.
    let mut sent = 0.0;
    eventually("lag", || {
        if sent - Scrape::of(&scorer).sum("events_total", "") < 5000.0 {
            servers.produce("events", [(Some("a"), &frame[..])].repeat(10_000));
            sent += 10_000.0;
        }
        (lag() > 100.0).then_some(())
    });
    eventually("the lag to go", || (lag() == 0.0).then_some(()));
}

#[test]
fn traces_and_the_same_metrics_reach_an_otlp_receiver_and_logs_can_be_json() {
    let (receiver, home) = (Mock::new(|_| Some("")), tempfile::tempdir().unwrap());
    let daemon = serve(
        &home,
        &[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &receiver.url),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=a%20b"),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
            ("OTEL_METRIC_EXPORT_INTERVAL", "100"),
            ("OTEL_RESOURCE_ATTRIBUTES", "service.version=mine"),
            ("ROTWATCH_LOG__FORMAT", "json"),
        ],
    );
    // With exports before, between and after, so that none may count a duration twice.
    let [_, scrape] = [(); 2].map(|()| {
        daemon.post("/v1/events", fleet());
        let scrape = Scrape::of(&daemon);
        let so_far = receiver.requests().len();
        eventually("more exports", || (receiver.requests().len() > so_far + 2).then_some(()));
        scrape
    });
    assert!(daemon.log().lines().all(|line| line.parse::<Value>().unwrap()["message"].is_string()));

    let last = |path: &str| {
        let request = receiver.requests().into_iter().rfind(|request| request.path == path).expect(path);
        assert_eq!(
            ["content-type", "x-tenant"].map(|name| &request.headers[name]),
            ["application/x-protobuf", "a b"]
        );
        let mut body = Vec::new();
        flate2::read::GzDecoder::new(&*request.body).read_to_end(&mut body).unwrap();
        body
    };
    let export =
        ExportMetricsServiceRequest::decode(&*last("/v1/metrics")).unwrap().resource_metrics.remove(0);
    daemon.stop();
    let traces = ExportTraceServiceRequest::decode(&*last("/v1/traces")).unwrap().resource_spans.remove(0);
    assert_eq!(traces.scope_spans[0].spans[0].name, "commit");
    for resource in [traces.resource, export.resource] {
        let attributes = pairs(&resource.unwrap().attributes).join(",");
        for part in [r#"service.name="rotwatch""#, r#"service.version="mine""#, "service.instance.id="] {
            assert_contains(&attributes, part);
        }
    }

    let exported = Vec::from_iter(export.scope_metrics[0].metrics.iter().flat_map(as_prometheus));
    assert_eq!(exported.len(), scrape.0.lines().filter(|line| !line.starts_with('#')).count());
    for (name, labels, value) in exported {
        let same = |(found, _): &(&str, f64)| labels.iter().all(|label| found.contains(label));
        let scraped = scrape.series(&name).find(same).unwrap_or_else(|| panic!("no {name} {labels:?}")).1;
        let agrees = if name.contains("_age_") { value >= scraped } else { (value - scraped).abs() < 1e-9 };
        assert!(agrees, "{name} {labels:?} is {value}, and was scraped as {scraped}");
    }
}

/// A metric's samples, named by OpenTelemetry's rules for Prometheus.
fn as_prometheus(metric: &Metric) -> Vec<(String, Vec<String>, f64)> {
    let name = metric.name.replace('.', "_") + if metric.unit == "s" { "_seconds" } else { "" };
    let (name, points) = match metric.data.as_ref().unwrap() {
        Data::Sum(sum) => (name + "_total", &sum.data_points),
        Data::Gauge(gauge) => (name, &gauge.data_points),
        Data::Histogram(histogram) => {
            let (point, mut count) = (&histogram.data_points[0], 0);
            let bounds = point.explicit_bounds.iter().map(f64::to_string).chain(["+Inf".into()]);
            let buckets = bounds.zip(&point.bucket_counts).map(|(bound, more)| {
                count += more;
                (format!("{name}_bucket"), vec![format!("le={bound:?}")], count as f64)
            });
            let totals = [("sum", point.sum()), ("count", point.count as f64)];
            return buckets
                .chain(totals.map(|(end, value)| (format!("{name}_{end}"), vec![], value)))
                .collect();
        }
        other => panic!("{other:?}"),
    };
    let value = |value| match value {
        number_data_point::Value::AsInt(value) => value as f64,
        number_data_point::Value::AsDouble(value) => value,
    };
    points.iter().map(|point| (name.clone(), pairs(&point.attributes), value(point.value.unwrap()))).collect()
}

fn pairs(attributes: &[KeyValue]) -> Vec<String> {
    let pair = |attribute: &KeyValue| match attribute.value.as_ref().unwrap().value.as_ref().unwrap() {
        any_value::Value::StringValue(text) => format!("{}={text:?}", attribute.key),
        other => panic!("{other:?}"),
    };
    attributes.iter().map(pair).collect()
}

#[test]
fn another_protocol_is_refused_and_a_failing_receiver_is_logged_once() {
    let (receiver, home) = (Mock::new(|_| None), tempfile::tempdir().unwrap());
    let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", &*receiver.url);
    for (name, protocol) in
        [("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "http/json")]
    {
        let log = serve(&home, &[endpoint, (name, protocol)]).ready().stop_for_log();
        assert_contains(&log, &format!("{name} is {protocol:?}, but rotwatch exports only http/protobuf"));
    }
    let before = receiver.requests().len();
    // So short that the first export fails while the daemon is still starting.
    let daemon = serve(&home, &[endpoint, ("OTEL_METRIC_EXPORT_INTERVAL", "1")]).ready();
    eventually("three exports", || (receiver.requests().len() >= before + 3).then_some(()));
    let log = daemon.log();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("can't export metrics")));
    assert!(matches!(warnings[..], [warning] if warning.contains("404")), "{log}");
}
