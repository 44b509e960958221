//! `send` on input that it has met before, or that is still being written.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A running `send`, killed as by `kill -9` when it is dropped.
struct Sender(Child);

impl Drop for Sender {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        fs::create_dir(home.0.path().join("live")).unwrap();
        home
    }

    fn serve(&self) -> Daemon {
        Daemon::spawn(rotwatch().arg("serve").current_dir(&self.0)).ready()
    }

    fn following<'a>(&self, send: &'a mut Command) -> &'a mut Command {
        send.args(["--follow", "live"]).current_dir(&self.0).env("XDG_STATE_HOME", self.0.path())
    }

    fn follow(&self, send: &mut Command) -> Sender {
        let log = File::create(self.0.path().join("log")).unwrap();
        Sender(self.following(send).stdout(Stdio::null()).stderr(log).spawn().unwrap())
    }

    /// Returns the number of events that went out.
    fn send(&self, send: &mut Command) -> u64 {
        let send = send.args(["--format", "json"]).current_dir(&self.0).env("XDG_STATE_HOME", self.0.path());
        run(send, "").ok().json()[0]["sent"].as_u64().unwrap()
    }

    fn await_log(&self, part: &str) {
        eventually(part, || {
            fs::read_to_string(self.0.path().join("log")).unwrap().contains(part).then_some(())
        });
    }

    fn append(&self, name: &str, text: &str) {
        let path = self.0.path().join("live").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        File::options().append(true).create(true).open(path).unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn await_reports(&self, count: usize) -> Vec<Value> {
        let database = Connection::open(self.0.path().join("rotwatch.db")).unwrap();
        let mut select = database.prepare("SELECT report FROM reports").unwrap();
        eventually("the reports", || {
            let rows = select.query_map([], |row| row.get::<_, String>(0)).unwrap();
            let reports = Vec::from_iter(rows.map(|row| row.unwrap().parse().unwrap()));
            (reports.len() >= count).then_some(reports)
        })
    }
}

fn send_to(url: &str) -> Command {
    let mut send = rotwatch();
    send.args(["send", "--url", url]);
    send
}

/// A Claude Code session.
fn session(name: &str, calls: u64) -> String {
    let line = |call: u64| {
        let message = json!({"id": format!("msg_{call}"), "content": "The secret is swordfish.", "usage": {"input_tokens": 9000 + call}});
        json!({"type": "assistant", "sessionId": name, "uuid": format!("u{call}"), "timestamp": 1_772_355_600 + call, "message": message})
    };
    lines(&Vec::from_iter((0..calls).map(line)))
}

#[test]
fn kills_outages_and_lost_answers_neither_lose_nor_repeat() {
    let (home, text) = (Home::new(), session("long", 200));
    let daemon = home.serve();
    let line = Proxy::to(&daemon.url);
    let (start, rest) = text.split_at(text.len() / 3);

    home.append("project/long.jsonl", start);
    let sender = home.follow(&mut send_to(&line.url));
    home.await_reports(1);
    drop(sender);
    // As if the answer had been lost, so that nothing was recorded.
    fs::remove_dir_all(home.0.path().join("rotwatch/sent")).unwrap();

    line.set(Line::Down);
    let mut sender = home.follow(&mut send_to(&line.url));
    home.await_log("waiting: can't reach");
    let rival = home.follow(&mut send_to(&line.url));
    home.append("project/long.jsonl", rest);
    line.set(Line::Up);
    for count in [40, 90, 140] {
        home.await_reports(count);
        drop(sender);
        sender = home.follow(&mut send_to(&line.url));
    }
    home.await_reports(200);
    drop(rival);
    let last = session("last", 1);
    home.append("new/folder/last.jsonl", &last);
    home.await_reports(201);
    assert!(Command::new("kill").arg(sender.0.id().to_string()).status().unwrap().success());
    assert!(sender.0.wait().unwrap().success());
    assert_same_reports(home.await_reports(201), [replay(&text), replay(&last)].concat());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn following_to_kafka_gives_the_reports_of_replay_and_sends_no_text() {
    let (home, deployment, text) = (Home::new(), Deployment::new(), session("long", 120));
    let _daemon = deployment.serve().ready();
    let (start, rest) = text.split_at(text.len() / 2);
    home.append("long.jsonl", start);
    let sender = home.follow(&mut deployment.rotwatch("send"));
    deployment.await_records("events", 40);
    drop(sender);
    home.append("long.jsonl", rest);
    let _sender = home.follow(&mut deployment.rotwatch("send"));
    assert_same_reports(deployment.await_reports(120), replay(&text));
    let has_text = |record: &Record| record.json().to_string().contains("swordfish");
    assert!(!deployment.records("events").iter().any(has_text));
}

#[test]
fn a_slow_pipe_s_events_are_sent_while_it_is_open() {
    let home = Home::new();
    let daemon = home.serve();
    let mut sender = Sender(send_to(&daemon.url).arg("-").stdin(Stdio::piped()).spawn().unwrap());
    for (count, line) in (1..).zip(session("piped", 2).lines()) {
        writeln!(sender.0.stdin.as_ref().unwrap(), "{line}").unwrap();
        home.await_reports(count);
    }
    assert!(sender.0.wait().unwrap().success());
}

#[test]
fn following_stops_for_what_no_wait_would_mend() {
    let home = Home::new();
    let mut serve = rotwatch();
    let daemon = Daemon::spawn(
        serve.arg("serve").current_dir(&home.0).env("ROTWATCH_HTTP__INGEST_TOKEN", "a-long-enough-token"),
    );
    home.append("run.jsonl", &session("s", 1));
    assert_contains(&run(home.following(&mut send_to(&daemon.url)), "").error(), "401");
    let missing = run(home.following(&mut send_to(&daemon.url)).arg(Path::new("nowhere")), "").error();
    assert_contains(&missing, "can't read nowhere");

    let _sender = home.follow(send_to(&daemon.url).env("ROTWATCH_HTTP__INGEST_TOKEN", "a-long-enough-token"));
    assert_eq!(home.await_reports(1).len(), 1);
}

#[test]
fn a_second_send_adds_only_what_is_new_and_a_new_daemon_gets_everything() {
    let (home, text) = (Home::new(), session("s", 130));
    let daemon = home.serve();
    let send = |url: &str, folder: &str| home.send(send_to(url).arg(folder));
    let chat = r#"[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]"#;
    home.append("a/chat.json", chat);
    home.append("s.jsonl", &session("s", 100));
    let first = send(&daemon.url, "live");
    assert_eq!(send(&daemon.url.replace("127.0.0.1", "localhost"), "live"), 0);

    // With a namesake in the folder, the chat's agent would get another name.
    home.append("b/chat.json", chat);
    home.append("copy.jsonl", &text);
    fs::rename(home.0.path().join("live"), home.0.path().join("moved")).unwrap();
    let added = send(&daemon.url, "moved");
    assert!(0 < added && added < first / 3, "{added} after {first}");
    let reports = home.await_reports(131);
    assert_eq!(reports.len(), 131);
    assert_same_reports(
        reports.into_iter().filter(|report| report["agent_id"] == "s").collect(),
        replay(&text),
    );
    assert!(home.send(send_to(&daemon.url).args(["--again", "moved/s.jsonl"])) > added);

    daemon.stop();
    fs::remove_file(home.0.path().join("rotwatch.db")).unwrap();
    let daemon = home.serve();
    send(&daemon.url, "moved/copy.jsonl");
    assert_same_reports(home.await_reports(130), replay(&text));
}

#[test]
fn a_follower_skips_what_was_sent_and_starts_again_for_a_new_daemon_at_its_address() {
    let home = Home::new();
    let daemon = home.serve();
    home.append("s.jsonl", &session("s", 5));
    home.send(send_to(&daemon.url).arg("live"));
    home.append("last.jsonl", &session("last", 1));
    let _sender = home.follow(&mut send_to(&daemon.url));
    home.await_reports(6);
    let metrics = reqwest::blocking::get(format!("{}/metrics", daemon.url)).unwrap().text().unwrap();
    assert_contains(&metrics, "rotwatch_ignored_total 0");

    let address = daemon.url.replace("http://", "");
    daemon.stop();
    fs::remove_file(home.0.path().join("rotwatch.db")).unwrap();
    let mut serve = rotwatch();
    let serve = serve.args(["serve", "--listen", &address]).current_dir(&home.0).stderr(Stdio::null());
    let _daemon = Sender(serve.spawn().unwrap());
    eventually("the new daemon", || reqwest::blocking::get(format!("http://{address}/readyz")).ok());
    assert_eq!(home.await_reports(6).len(), 6);
}

#[test]
fn a_send_that_is_killed_part_way_loses_and_repeats_nothing() {
    let (home, text) = (Home::new(), session("s", 1200));
    let daemon = home.serve();
    home.append("s.jsonl", &text);
    let mut send = send_to(&daemon.url);
    let sender =
        Sender(send.arg("live").current_dir(&home.0).env("XDG_STATE_HOME", home.0.path()).spawn().unwrap());
    home.await_reports(1);
    drop(sender);
    home.send(send_to(&daemon.url).arg("live"));
    assert_same_reports(home.await_reports(1200), replay(&text));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn transcripts_sent_twice_through_kafka_leave_the_reports_of_once() {
    let (home, deployment, expected) = (Home::new(), Deployment::new(), replay_fixtures());
    let daemon = deployment.serve().ready();
    let send = |mut send: Command| home.send(send.args(FIXTURES.map(fixture)));
    let sent = send(deployment.rotwatch("send"));
    // The daemon's API leads to the same topic.
    assert_eq!([send(deployment.rotwatch("send")), send(send_to(&daemon.url))], [0, 0]);
    assert_eq!(deployment.records("events").len() as u64, sent);
    assert_same_reports(deployment.await_reports(expected.len()), expected.clone());
    assert_same_reports(deployment.await_history(expected.len()), expected);

    daemon.stop();
    let topic = deployment.topic("events");
    deployment.admin(async |admin, options| admin.delete_topics(&[&topic], options).await).unwrap();
    assert_eq!(
        eventually("the new topic", || Some(send(deployment.rotwatch("send"))).filter(|sent| *sent > 0)),
        sent
    );
}
