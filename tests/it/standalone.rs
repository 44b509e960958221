//! `serve` and `demo` with no servers.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self) -> Command {
        let mut command = rotwatch();
        command.arg("serve").current_dir(&self.0);
        command
    }

    fn serve(&self) -> Daemon {
        Daemon::spawn(&mut self.command())
    }

    fn database(&self) -> Connection {
        Connection::open(self.0.path().join("rotwatch.db")).unwrap()
    }

    /// The rows of a query whose one column is JSON.
    fn select(&self, query: &str) -> Vec<Value> {
        let database = self.database();
        let mut rows = database.prepare(query).unwrap();
        rows.query_map([], |row| row.get::<_, String>(0))
            .unwrap()
            .map(|row| row.unwrap().parse().unwrap())
            .collect()
    }

    fn reports(&self) -> Vec<Value> {
        self.select("SELECT report FROM reports")
    }
}

fn call(agent: &str, tokens: u32) -> Value {
    json!({"type": "llm_call", "agent_id": agent, "input_tokens": tokens})
}

#[test]
fn sent_runs_give_the_reports_of_replay() {
    let (home, expected) = (Home::new(), replay_fixtures());
    let daemon = home.serve().ready();
    run(rotwatch().args(["send", "--url", &daemon.url]).args(FIXTURES.map(fixture)), "").ok();
    daemon.stop();
    assert_same_reports(home.reports(), expected.clone());

    let advice = expected.iter().flat_map(|report| report["recommendations"].as_array().unwrap());
    let triggers = advice.filter(|advice| advice["trigger"] == true).count();
    assert_eq!(home.select("SELECT json_quote(reason) FROM triggers").len(), triggers);
    assert_eq!(
        home.select("SELECT json_array(agent_id, outcome, llm_calls, started_at) FROM closed_sessions ORDER BY agent_id"),
        [json!(["billing-17", "", 4, 1_772_355_610_000_i64]), json!(["coder-7", "success", 4, 1_772_355_600_000_i64])]
    );
    assert_eq!(
        home.select("SELECT json_array(delay_seconds) FROM compactions WHERE agent_id = 'cc-1'"),
        [json!([10.0])]
    );
    assert_eq!(
        home.select("SELECT counters FROM service_stats ORDER BY recorded_at DESC")[0]["reports"],
        expected.len()
    );
}

#[test]
fn a_kill_after_each_event_loses_nothing_that_was_acknowledged() {
    let (home, events) = (Home::new(), std::fs::read_to_string(fixture("events.jsonl")).unwrap());
    for event in events.lines() {
        assert_eq!(home.serve().post("/v1/events", event.to_owned()).0, 200);
    }
    assert_same_reports(home.reports(), replay(&events));
}

#[test]
fn a_disk_that_takes_no_more_is_a_clear_error_and_loses_nothing() {
    let home = Home::new();
    let mut cramped = Command::new("bash");
    cramped.args(["-c", r#"trap '' XFSZ; ulimit -f 400; exec "$0" "$@""#]).arg(rotwatch().get_program());
    let daemon =
        Daemon::spawn(cramped.arg("serve").env_clear().env("PATH", env!("PATH")).current_dir(&home.0));
    let event = |number: u32| {
        lines([
            &json!({"type": "llm_call", "agent_id": "a", "timestamp": 1_772_355_600 + number, "input_tokens": 9}),
        ])
    };
    let refused = (0..1000).find(|number| daemon.post("/v1/events", event(*number)).0 != 200).unwrap();
    let (status, answer) = daemon.post("/v1/events", event(refused));
    assert_eq!(status, 503);
    assert_contains(answer["error"].as_str().unwrap(), "can't write to rotwatch.db (is its disk full?)");
    eventually("it to say so", || (daemon.get("/readyz").0 == 503).then_some(()));
    drop(daemon);

    assert_eq!(home.serve().post("/v1/events", event(refused)).0, 200);
    assert_same_reports(home.reports(), replay(&String::from_iter((0..=refused).map(event))));
}

#[test]
fn a_bad_event_is_named_by_line_and_field_and_its_neighbours_are_scored() {
    let home = Home::new();
    let daemon = home.serve();
    let body = lines(&[
        call("a", 1),
        json!({"type": "chunk", "agent_id": "a", "chunk_id": "c", "tokens": "many"}),
        call("b", 2),
    ]);
    let (status, receipt) = daemon.post("/v1/events", body + "not json\n");
    assert_eq!((status, &receipt["accepted"], &receipt["rejected"]), (400, &json!(2), &json!(2)));
    assert_contains(receipt["error"].as_str().unwrap(), "line 2: tokens: expected a whole number");
    assert_eq!(
        (&receipt["errors"][0]["field"], &receipt["errors"][1]["line"]),
        (&json!("tokens"), &json!(4))
    );
    assert_eq!(home.reports().len(), 2);

    assert_eq!(daemon.post("/v1/events", json!([call("c", 1), call("d", 1)]).to_string()).1["accepted"], 2);
    for (answer, status, cause) in [
        (daemon.post("/v1/events", ""), 400, "the body is empty"),
        (daemon.post("/v1/events", vec![b' '; (32 << 20) + 1]), 413, "at most 33554432 bytes"),
        (daemon.get("/v1/events"), 405, "another method"),
        (daemon.get("/v2"), 404, "no such route"),
    ] {
        assert_eq!(answer.0, status);
        assert_contains(answer.1["error"].as_str().unwrap(), cause);
    }
}

#[test]
fn a_flood_of_agents_is_refused_and_those_at_work_go_on() {
    let home = Home::new();
    let daemon = Daemon::spawn(home.command().env("ROTWATCH_LIMITS__AGENTS", "2"));
    let events = lines(&[call("a", 1), call("b", 1), call("c", 1), call("a", 2)]);
    let complaint = run(rotwatch().args(["send", "-", "--url", &daemon.url]), events).error();
    assert_contains(&complaint, "standard input, line 3: this instance has no room for another session");
    assert_eq!(home.reports().len(), 3);
}

#[test]
fn an_idle_agent_is_closed_and_old_history_pruned() {
    let home = Home::new();
    let daemon = Daemon::spawn(home.command().env("ROTWATCH_SCORING__IDLE_SECONDS", "1"));
    daemon.post("/v1/events", call("a", 1000).to_string());
    eventually("the closing report", || (home.reports().len() == 2).then_some(()));
    daemon.stop();
    assert!(home.select("SELECT '1' FROM state").is_empty());

    for (days_pass, left) in [(29, 2), (2, 1), (365, 0)] {
        home.database()
            .execute("UPDATE report_log SET recorded_at = recorded_at - ? * 86400000", [days_pass])
            .unwrap();
        home.serve().stop();
        assert_eq!(
            (home.reports().len(), home.select("SELECT '1' FROM closed_sessions").len()),
            (left, left.min(1))
        );
    }
}

#[test]
fn a_file_that_is_not_ours_to_write_is_refused_and_left_alone() {
    let home = Home::new();
    let first = home.serve();
    assert_contains(&home.serve().failure(), "another rotwatch has it open");
    first.stop();
    home.database().pragma_update(None, "user_version", 99).unwrap();
    assert_contains(&home.serve().failure(), "schema version 99");

    let other = Home::new();
    other.database().execute("CREATE TABLE recipes (name)", []).unwrap();
    assert_contains(&other.serve().failure(), "another program's database");
    assert_eq!(other.select("SELECT json_quote(name) FROM sqlite_schema"), ["recipes"]);
}

#[test]
fn the_demo_shows_a_trigger_and_the_compaction_that_follows() {
    let home = Home::new();
    let mut demo = rotwatch();
    demo.args(["demo", "--listen", "127.0.0.1:0", "--seconds", "120"]).current_dir(&home.0);
    let mut demo = demo.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut shown = BufReader::new(demo.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(shown.any(|line| line.contains("=> compact_context")));
    assert!(shown.any(|line| line.contains("compacted: ")));
    drop(shown);
    assert!(demo.wait().unwrap().success());
    assert_eq!(std::fs::read_dir(&home.0).unwrap().count(), 0);
}
