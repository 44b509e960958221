//! The query API: one contract, which both stores must keep.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::site::*;
use crate::support::*;

#[test]
fn sqlite_keeps_the_contract() {
    contract(&Site::on_sqlite());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn clickhouse_keeps_the_contract_through_any_replica() {
    let site = Site::on_clickhouse(&Deployment::new());
    let reports = contract(&site);
    // The replica that answers has scored nothing, so it learns these from the store.
    eventually("the other process's stats", || {
        let stats = site.ask("/v1/stats", &[]);
        (stats["counters"]["reports"] == reports && stats["instances"][1].is_object()).then_some(())
    });
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn without_clickhouse_a_query_says_what_to_set() {
    let daemon = Daemon::spawn(Deployment::new().rotwatch("serve").env_remove("ROTWATCH_CLICKHOUSE__URL"));
    assert_eq!(daemon.get("/v1/agents"), (503, json!({"error": "no history is kept: set clickhouse.url"})));
}

/// Returns the number of reports.
fn contract(site: &Site) -> usize {
    an_empty_store_answers(site);
    let reports = site.fill(&fleet());
    agents_come_worst_first_and_can_be_filtered(site);
    an_agent_has_its_reports_as_they_were_made(site, &reports);
    pages_join_up_to_the_whole(site);
    counts_agree_with_the_reports(site, &reports);
    mistakes_are_named(site);
    answers_fit_the_openapi_document(site);
    reports.len()
}

fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap()).collect()
}

fn an_empty_store_answers(site: &Site) {
    assert_eq!(site.ask("/v1/agents", &[]), json!({"agents": [], "next_cursor": null}));
    assert_eq!(
        site.ask("/v1/fleet", &[])["live"],
        json!({"healthy": 0, "warning": 0, "degraded": 0, "critical": 0})
    );
    let stats = site.ask("/v1/stats", &[]);
    assert_eq!(
        json!([stats["total_reports"], stats["avg_health_score"], stats["mcp"]["first_call"]]),
        json!([0, null, null])
    );
}

fn agents_come_worst_first_and_can_be_filtered(site: &Site) {
    let odd_label = format!("{ODD_ID}={ODD_ID}");
    let cases: &[(&[_], &[&str])] = &[
        (&[], &["hoarder", ODD_ID, "..", "hoarder/helper", "veteran"]),
        (&[("model", "gpt-4o")], &["hoarder", "veteran"]),
        (&[("agent_name", "Coder"), ("state", "all")], &["hoarder", "veteran", "veteran"]),
        (&[("state", "ended")], &["veteran"]),
        (&[("label", "team=search")], &["hoarder", ".."]),
        (&[("label", "team=search"), ("label", "version=2")], &["hoarder"]),
        (&[("label", " team = search ")], &["hoarder", ".."]),
        (&[("label", "team=")], &[]),
        (&[("label", &odd_label), ("search", ODD_ID)], &[ODD_ID]),
        (&[("status", "critical,warning")], &["hoarder", ODD_ID]),
        (&[("search", "cODE")], &["hoarder", "veteran"]),
        (&[("search", "%")], &[ODD_ID]),
        (&[("session_id", "s1")], &["hoarder"]),
        (&[("session_id", "")], &["..", "hoarder/helper"]),
        (&[("parent_agent_id", "hoarder")], &["hoarder/helper"]),
        (&[("since", "2100-01-01T00:00:00Z")], &[]),
        (&[("until", "1h"), ("state", "all")], &[]),
        (&[("since", "1d12h"), ("state", "ended")], &["veteran"]),
    ];
    for (query, expected) in cases {
        assert_eq!(column(&site.ask("/v1/agents", query)["agents"], "agent_id"), *expected, "{query:?}");
    }
    let mut worst = site.ask("/v1/agents", &[])["agents"][0].take();
    let latest = site.ask("/v1/agents/hoarder", &[]);
    assert_eq!(worst["seen_at"].take(), worst["recorded_at"]);
    assert!(worst["recorded_at"].take().as_str() > latest["timestamp"].as_str());
    let expected = json!({
        "agent_id": "hoarder", "session_id": "s1", "agent_name": "Coder", "parent_agent_id": null,
        "labels": {"team": "search", "version": "2"}, "model": "gpt-4o", "health_score": latest["health_score"],
        "status": "critical", "limiting_signal": "overflow", "action": latest["recommendations"][0]["action"],
        "tokens": 122_000, "context_window": 128_000, "closed": false, "timestamp": latest["timestamp"],
        "recorded_at": null, "state": "live", "started_at": "2026-03-01T09:00:00.000Z", "seen_at": null, "outcome": null,
        "lowest_score": latest["lowest_score"], "window_source": "catalog", "limit_tokens": null, "limit_source": null,
        "cost_usd": latest["cost"]["session_usd"], "unpriced_calls": 0, "cache_misses": 0, "cache_miss_usd": 0.0,
    });
    assert_eq!(worst, expected);
}

fn an_agent_has_its_reports_as_they_were_made(site: &Site, reports: &[Value]) {
    let of = |agent: &str| Vec::from_iter(reports.iter().rev().filter(|report| report["agent_id"] == agent));
    for agent in ["hoarder", "hoarder/helper", "veteran", ODD_ID] {
        let path =
            format!("/v1/agents/{}", String::from_iter(agent.bytes().map(|byte| format!("%{byte:02X}"))));
        assert_eq!(&site.ask(&path, &[]), of(agent)[0]);
        assert_eq!(site.ask(&format!("{path}/history"), &[])["reports"], json!(of(agent)));
    }
    assert_eq!(&site.ask("/v1/agents/-", &[("agent_id", "..")]), of("..")[0]);

    let veteran = of("veteran");
    assert_eq!(&site.ask("/v1/agents/veteran", &[("session_id", "old")]), veteran[1]);
    let history = |query: &[_]| site.ask("/v1/agents/veteran/history", query)["reports"].take();
    let time = |at: usize| veteran[at]["timestamp"].as_str().unwrap();
    assert_eq!(history(&[("session_id", "old")]), json!(veteran[1..]));
    assert_eq!(history(&[("since", time(2)), ("until", time(0))]), json!(veteran[1..3]));
    assert_eq!(history(&[("since", "5m")]), json!([]));
}

fn pages_join_up_to_the_whole(site: &Site) {
    for (path, key) in
        [("/v1/agents", "agents"), ("/v1/agents/hoarder/history", "reports"), ("/v1/triggers", "triggers")]
    {
        let (mut rows, mut page) = (Vec::new(), site.ask(path, &[("limit", "1")]));
        while let Some(cursor) = page["next_cursor"].take().as_str() {
            rows.push(page[key][0].take());
            page = site.ask(path, &[("limit", "1"), ("cursor", cursor)]);
        }
        rows.push(page[key][0].take());
        assert!(rows.len() > 3, "{path}");
        assert_eq!(json!(rows), site.ask(path, &[])[key], "{path}");
    }
}

fn counts_agree_with_the_reports(site: &Site, reports: &[Value]) {
    let advice = reports.iter().flat_map(|report| report["recommendations"].as_array().unwrap());
    let raised = Value::from_iter(advice.filter(|advice| advice["trigger"] == true).cloned());
    let triggers = site.ask("/v1/triggers", &[])["triggers"].take();
    let [mut listed, mut raised] = [column(&triggers, "recommendation_id"), column(&raised, "id")];
    listed.sort();
    raised.sort();
    assert_eq!(listed, raised);
    let odd = site.ask("/v1/triggers", &[("model", "claude-sonnet-4"), ("since", "1h")]);
    assert_eq!(odd["triggers"][0]["agent_id"], ODD_ID);
    assert_eq!(site.ask("/v1/triggers", &[("until", "1h")])["triggers"], json!([]));

    for (since, seconds, buckets) in [("30m", 60, 31), ("2d", 3600, 49)] {
        let fleet = site.ask("/v1/fleet", &[("since", since)]);
        assert_eq!(fleet["live"], json!({"healthy": 3, "warning": 1, "degraded": 0, "critical": 1}));
        let timeline = fleet["timeline"].as_array().unwrap();
        assert_eq!((fleet["bucket_seconds"].as_u64(), timeline.len()), (Some(seconds), buckets));
        // The session that recovered counts as it was at its worst.
        assert_eq!(timeline.iter().map(|bucket| bucket["critical"].as_u64().unwrap()).sum::<u64>(), 2);
    }
    let search = site.ask("/v1/fleet", &[("label", "team=search")]);
    assert_eq!(search["live"], json!({"healthy": 1, "warning": 0, "degraded": 0, "critical": 1}));

    let stats = site.ask("/v1/stats", &[]);
    let sessions = site.ask("/v1/agents", &[("state", "all")])["agents"].take();
    let scores: f64 =
        sessions.as_array().unwrap().iter().map(|row| row["health_score"].as_f64().unwrap()).sum();
    assert!((stats["avg_health_score"].as_f64().unwrap() - scores / 6.0).abs() < 0.051);
    assert_eq!([&stats["reports_last_hour"], &stats["reports_last_24h"]], [reports.len(); 2]);
    assert_eq!(stats["unique_agents"], 5);
    assert_eq!(stats["sessions_by_model"], json!({"gpt-4o": 3, "o3": 2, "claude-sonnet-4": 1}));
    assert_eq!(stats["sessions_by_status"], json!({"healthy": 4, "warning": 1, "critical": 1}));
}

fn mistakes_are_named(site: &Site) {
    for (path, status, named) in [
        ("/v1/agents?modle=o3", 400, "no parameter \"modle\""),
        ("/v1/agents?model=a&model=b", 400, "model: give it only once"),
        ("/v1/agents?status=sick", 400, "status: expected one of healthy"),
        ("/v1/agents?label=team", 400, "label: expected key=value"),
        ("/v1/agents?limit=0", 400, "limit: expected a number from 1 to 1000"),
        ("/v1/agents?cursor=W10", 400, "cursor: expected"),
        ("/v1/agents?sort=price", 400, "sort: expected one of health_score"),
        ("/v1/agents?parent_session_id=s1", 400, "give parent_agent_id too"),
        ("/v1/groups?by=team", 400, "such as label:team"),
        ("/v1/triggers?since=yesterday", 400, "since: expected an RFC 3339 time"),
        ("/v1/triggers?since=1h&until=2h", 400, "since: expected a time before until"),
        ("/v1/fleet?since=0", 400, "at most 366 days"),
        ("/v1/agents/%FF", 400, "UTF-8"),
        ("/v1/agents/nobody", 404, "no report for agent \"nobody\""),
        ("/v1/agents/hoarder/history?session_id=s9", 404, "in session \"s9\""),
        ("/v1/agents/hoarder/helper", 404, "%2F"),
    ] {
        let (found, answer) = site.get(path, &[]);
        assert_eq!(found, status, "{path}: {answer}");
        assert_contains(answer["error"].as_str().unwrap(), named);
    }
}

fn answers_fit_the_openapi_document(site: &Site) {
    let document = site.ask("/openapi.json", &[]);
    let fits = |body: &Value, value: &Value| {
        let schema = &body["content"]["application/json"]["schema"];
        let schema = json!({"allOf": [schema], "components": document["components"]});
        jsonschema::validate(&schema, value).map_err(|error| error.to_string())
    };
    let paths = document["paths"].as_object().unwrap();
    let manual = include_str!("../../docs/api.md").split("\n## ").find(|part| part.starts_with("Routes"));
    let rows = manual.unwrap().lines().filter_map(|row| row.strip_prefix("| `")?.split(" |").next());
    let listed = rows.flat_map(|cell| cell.split(['`', ' '])).filter(|word| word.starts_with('/'));
    // The feed is only a standalone daemon's.
    let listed =
        BTreeSet::from_iter(listed.filter(|path| *path != "/v1/reports" || site.get(path, &[]).0 == 200));
    assert_eq!(BTreeSet::from_iter(paths.keys().map(String::as_str)), listed);
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let target = reference.split('"').next().unwrap();
        assert!(document.pointer(target).is_some(), "{target}");
    }
    let is_query = |path: &str, route: &Value| path.starts_with("/v1/") && route["get"].is_object();
    let queries = Vec::from_iter(paths.iter().filter(|(path, route)| {
        is_query(path, route) && !["/v1/reports", "/v1/destination"].contains(&path.as_str())
    }));
    assert!(queries.len() >= 6);
    for (path, route) in queries {
        let body = &route["get"]["responses"]["200"];
        assert_eq!(fits(body, &site.ask(&path.replace("{id}", "hoarder"), &[])), Ok(()), "{path}");
        assert!(fits(body, &json!({})).is_err(), "{path}");
    }
    let events = Value::from_iter(fleet().lines().map(|line| line.parse::<Value>().unwrap()));
    assert_eq!(fits(&document["paths"]["/v1/events"]["post"]["requestBody"], &events), Ok(()));
}
