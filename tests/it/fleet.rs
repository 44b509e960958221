//! Finding the right sessions: their states, order, groups and sub-agents, on both stores.

use std::process::Command;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::*;

/// 2026-03-01T09:00:00Z.
const LONG_AGO: i64 = 1_772_355_600;

#[test]
fn sqlite_finds_the_right_sessions() {
    let home = tempfile::tempdir().unwrap();
    let daemon = serve(rotwatch().arg("serve").current_dir(&home));
    find_sessions(&daemon);
    let file = rusqlite::Connection::open(home.path().join("rotwatch.db")).unwrap();
    file.execute_batch("UPDATE agent_log SET seen_at = seen_at - 20 * 60000").unwrap();
    after_silence_a_session_is_idle_and_a_transcript_has_ended(&daemon);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn clickhouse_finds_the_right_sessions() {
    let deployment = Deployment::new();
    let daemon = serve(&mut deployment.rotwatch("serve"));
    find_sessions(&daemon);
    deployment
        .sql("ALTER TABLE agent_log UPDATE seen_at = seen_at - 20 * 60 WHERE 1 SETTINGS mutations_sync = 1");
    after_silence_a_session_is_idle_and_a_transcript_has_ended(&daemon);
}

#[test]
fn on_sqlite_an_expiry_is_no_activity() {
    let home = tempfile::tempdir().unwrap();
    let file = || rusqlite::Connection::open(home.path().join("rotwatch.db")).unwrap();
    expire(rotwatch().arg("serve").current_dir(&home), |sql| file().execute_batch(sql).unwrap());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn on_clickhouse_an_expiry_is_no_activity() {
    let deployment = Deployment::new();
    expire(&mut deployment.rotwatch("serve"), |sql| _ = deployment.sql(sql));
}

fn serve(command: &mut Command) -> Daemon {
    let daemon = Daemon::spawn(command).ready();
    eventually("the tables", || (daemon.get("/v1/groups").0 == 200).then_some(()));
    daemon
}

fn find_sessions(daemon: &Daemon) {
    old_transcripts_have_ended_at_their_own_dates_until_they_grow(daemon);
    sessions_and_groups_are_ranked(daemon);
    a_sub_agent_belongs_to_one_session_of_its_parent(daemon);
}

#[track_caller]
fn ask(daemon: &Daemon, query: &str) -> Value {
    let (status, answer) = daemon.get(&format!("/v1/{query}"));
    assert_eq!(status, 200, "{query}: {answer}");
    answer
}

/// The named fields of each row.
#[track_caller]
fn rows(daemon: &Daemon, query: &str, fields: &[&str]) -> Value {
    let answer = ask(daemon, query);
    let rows = answer.as_object().unwrap().values().find_map(Value::as_array).unwrap();
    let picked = |row: &Value| match fields {
        [only] => row[only].clone(),
        _ => fields.iter().map(|field| row[field].clone()).collect(),
    };
    rows.iter().map(picked).collect()
}

/// Sends events or a transcript, and waits until each session's last report is listed.
fn send(daemon: &Daemon, text: &str) {
    run(rotwatch().args(["send", "-", "--url", &daemon.url]), text).ok();
    for report in replay(text) {
        let [agent, session] = ["agent_id", "session_id"].map(|key| report[key].as_str().unwrap_or_default());
        let path = format!("/v1/agents/-?agent_id={agent}&session_id={session}");
        eventually(&path, || {
            (daemon.get(&path).1["sequence"].as_u64() >= report["sequence"].as_u64()).then_some(())
        });
    }
}

fn timeline_total(daemon: &Daemon) -> u64 {
    let counts = rows(daemon, "fleet", &["healthy", "warning", "degraded", "critical"]);
    counts
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|bucket| bucket.as_array().unwrap())
        .filter_map(Value::as_u64)
        .sum()
}

/// A Claude Code session, with a call at each time and size.
fn transcript(name: &str, calls: &[(i64, u32)]) -> String {
    let line = |(at, tokens): &(i64, u32)| {
        let usage = json!({"input_tokens": tokens, "output_tokens": 10});
        let message = json!({"id": at.to_string(), "model": "claude-sonnet-4", "content": "Done.", "stop_reason": "end_turn", "usage": usage});
        json!({"type": "assistant", "sessionId": name, "uuid": at.to_string(), "timestamp": at, "message": message})
    };
    lines(&Vec::from_iter(calls.iter().map(line)))
}

fn old_transcripts_have_ended_at_their_own_dates_until_they_grow(daemon: &Daemon) {
    let sizes = [100_000, 140_000, 160_000, 20_000, 21_000, 22_000, 150_000, 161_000, 9000, 9500, 9900];
    let mut calls = Vec::from_iter((0..).map(|hour| LONG_AGO + hour * 3600).zip(sizes));
    send(daemon, &transcript("later", &calls));
    send(daemon, &transcript("earlier", &[(LONG_AGO - 86_400, 160_000)]));
    assert_eq!(rows(daemon, "agents", &["agent_id"]), json!([]));
    assert_eq!(
        rows(daemon, "agents?state=ended&sort=seen_at", &["agent_id", "state", "started_at", "seen_at"]),
        json!([
            ["later", "ended", "2026-03-01T09:00:00.000Z", "2026-03-01T19:00:00.000Z"],
            ["earlier", "ended", "2026-02-28T09:00:00.000Z", "2026-02-28T09:00:00.000Z"],
        ])
    );
    let ended = ask(daemon, "fleet?state=ended");
    assert_eq!([&ended["live"]["healthy"], &ended["sessions"]["healthy"]], [0, 1]);
    assert_eq!(timeline_total(daemon), 0);

    let is_latest_first = |query| {
        let times = rows(daemon, query, &["timestamp"]);
        let times = Vec::from_iter(times.as_array().unwrap().iter().map(Value::as_str));
        times.len() > 2 && times.iter().rev().is_sorted()
    };
    eventually("the triggers", || (rows(daemon, "triggers", &["agent_id"])[0] == "earlier").then_some(()));
    assert!(is_latest_first("triggers?sort=timestamp") && is_latest_first("triggers?agent_id=later"));

    calls.push((Timestamp::now().as_second(), 11_000));
    send(daemon, &transcript("later", &calls));
    assert_eq!(
        rows(daemon, "agents", &["agent_id", "started_at"]),
        json!([["later", "2026-03-01T09:00:00.000Z"]])
    );
}

fn sessions_and_groups_are_ranked(daemon: &Daemon) {
    let call = |agent: &str, team: Option<&str>, tokens: u32, more: Value| {
        let mut call = json!({"type": "llm_call", "agent_id": agent, "agent_name": "ranked", "model": "claude-sonnet-4", "input_tokens": tokens, "labels": {"team": team}});
        call.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        call
    };
    let written = |at: i64| json!({"cache_write_tokens": 50_000, "timestamp": at});
    send(
        daemon,
        &lines(&[
            call("recovered", Some("search"), 199_000, json!({"cost_usd": 1.5})),
            json!({"type": "compacted", "agent_id": "recovered", "tokens_after": 1000}),
            call("sick", Some("payments"), 170_000, json!({"cost_usd": 4})),
            call("cold", Some("search"), 50_000, written(LONG_AGO)),
            call("cold", Some("search"), 50_100, written(LONG_AGO + 7200)),
            call("unpriced", None, 10, json!({"model": "our-own"})),
        ]),
    );
    for (sort, first) in [
        ("health_score", "sick"),
        ("lowest_score", "recovered"),
        ("cost_usd", "sick"),
        ("cache_miss_usd", "cold"),
        ("seen_at", ""),
    ] {
        let query = format!("agents?agent_name=ranked&sort={sort}");
        let (mut paged, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(after) = cursor {
            let page = ask(daemon, &format!("{query}&limit=1{after}"));
            paged.push(page["agents"][0]["agent_id"].clone());
            cursor = page["next_cursor"].as_str().map(|cursor| format!("&cursor={cursor}"));
        }
        assert!(paged.len() == 4 && paged[0].as_str().unwrap().starts_with(first), "{sort}: {paged:?}");
        assert_eq!(json!(paged), rows(daemon, &query, &["agent_id"]), "{sort}");
    }

    let cold = ask(daemon, "agents/cold")["cost"].take();
    let usd = |value: &Value| (value.as_f64().unwrap() * 1e6).round() / 1e6;
    let (spent, missed) =
        (usd(&json!(usd(&cold["session_usd"]) + 1.5)), usd(&cold["charges"][0]["cache_miss_usd"]));
    assert!(missed > 0.1, "{cold}");
    let mut teams = ask(daemon, "groups?agent_name=ranked&by=label:team&sort=cost_usd");
    let [payments, search, none] = [0, 1, 2].map(|at| teams["groups"][at].take());
    assert_eq!(
        json!([payments["name"], payments["healthy"], usd(&payments["cost_usd"])]),
        json!(["payments", 0, 4.0])
    );
    assert_eq!(json!([search["name"], search["sessions"], search["cache_misses"]]), json!(["search", 2, 1]));
    assert_eq!([usd(&search["cost_usd"]), usd(&search["cache_miss_usd"])], [spent, missed]);
    assert_eq!(json!([none["name"], none["cost_usd"], none["unpriced_calls"]]), json!([null, null, 1]));
    for (query, first) in [
        ("by=label:team", "payments"),
        ("by=label:team&sort=lowest_score", "search"),
        ("by=label:team&sort=cache_miss_usd", "search"),
        ("by=model", "claude-sonnet-4"),
    ] {
        let page = ask(daemon, &format!("groups?agent_name=ranked&limit=1&{query}"));
        assert_eq!(json!([page["groups"][0]["name"], page["more"]]), json!([first, true]), "{query}");
    }
}

fn a_sub_agent_belongs_to_one_session_of_its_parent(daemon: &Daemon) {
    let call = |agent: &str, session: &str, at: i64| {
        let parent = (agent != "boss").then_some("boss");
        json!({"type": "llm_call", "agent_id": agent, "session_id": session, "parent_agent_id": parent, "timestamp": LONG_AGO + at, "input_tokens": 10})
    };
    let family = [
        ("eager", "e", 0, "one"),
        ("first", "f", 20, "one"),
        ("named", "one", 40, "one"),
        ("second", "s", 50, "two"),
    ];
    let mut events = vec![call("boss", "one", 10), call("boss", "two", 30)];
    events.extend(family.iter().map(|(agent, id, at, _)| call(agent, id, *at)));
    // It outlasts the start of the next session.
    events.push(call("first", "f", 60));
    send(daemon, &lines(&events));
    for (agent, _, _, session) in family {
        assert_eq!(
            rows(daemon, &format!("agents/{agent}/parent"), &["agent_id", "session_id"]),
            json!([["boss", session]])
        );
    }
    let of = |session| {
        rows(daemon, &format!("agents?parent_agent_id=boss&parent_session_id={session}"), &["agent_id"])
    };
    assert_eq!([of("one"), of("two")], [json!(["eager", "first", "named"]), json!(["second"])]);
    assert_eq!(rows(daemon, "agents/boss/parent", &["agent_id"]), json!([]));
}

fn after_silence_a_session_is_idle_and_a_transcript_has_ended(daemon: &Daemon) {
    let [live, idle, ended, all] = ["live", "idle", "ended", "all"]
        .map(|state| rows(daemon, &format!("agents?state={state}"), &["agent_id"]));
    assert_eq!([live, ended], [json!([]), json!(["earlier", "later"])]);
    assert_eq!(idle.as_array().unwrap().len() + 2, all.as_array().unwrap().len());
}

fn expire(command: &mut Command, execute: impl Fn(&str)) {
    let daemon = serve(command.env("ROTWATCH_SCORING__IDLE_SECONDS", "5"));
    let start = Timestamp::from_second(Timestamp::now().as_second() - 10).unwrap();
    let event = |kind: &str, session: &str, seconds: i64| json!({"type": kind, "agent_id": "a", "session_id": session, "input_tokens": 10, "timestamp": start.as_second() + seconds});
    send(
        &daemon,
        &lines(&[
            event("llm_call", "left", 0),
            event("llm_call", "done", 1),
            event("session_ended", "done", 2),
        ]),
    );
    // The expiry may fall in the same minute as the calls, where it wouldn't show.
    eventually("the timeline", || (timeline_total(&daemon) > 1).then_some(()));
    execute("DELETE FROM status_log WHERE true");
    eventually("the expiry", || {
        (daemon.get("/v1/agents/a?session_id=left").1["cause"] == "expired").then_some(())
    });

    assert_eq!(timeline_total(&daemon), 0);
    assert_eq!(ask(&daemon, "agents/a")["session_id"], "done");
    let left = rows(&daemon, "agents?state=ended&session_id=left", &["seen_at"]);
    assert_eq!(left, json!([format!("{start:.3}")]));
}
