//! `rotwatch trigger`, between a real daemon and real receivers.

mod example;
pub mod harness;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;
pub use harness::Process;
use harness::{Receiver, SECRET};

fn call(agent: &str, tokens: u32) -> Value {
    json!({"type": "llm_call", "agent_id": agent, "agent_name": agent, "model": "claude-sonnet-4", "input_tokens": tokens})
}

fn full(agent: &str) -> Value {
    call(agent, 199_000)
}

fn refused(agent: &str) -> Value {
    json!({"type": "llm_call", "agent_id": agent, "error": "context_overflow"})
}

/// A standalone daemon, and a folder to work in.
struct Site {
    daemon: Daemon,
    folder: TempDir,
}

impl Site {
    fn new(settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("settings.toml"), settings).unwrap();
        let daemon =
            Daemon::spawn(rotwatch().current_dir(&folder).args(["serve", "--config", "settings.toml"]));
        Self { daemon: daemon.ready(), folder }
    }

    fn command(&self) -> Command {
        let mut command = rotwatch();
        command.current_dir(&self.folder).args(["trigger", "--config", "settings.toml", "--format", "json"]);
        command.args(["--url", &self.daemon.url]);
        command
    }

    fn trigger(&self, arguments: &[&str]) -> Process {
        Process::spawn(self.command().args(arguments))
    }

    fn send(&self, events: &[Value]) {
        assert_eq!(self.daemon.post("/v1/events", lines(events)).0, 200);
    }

    fn reports(&self) -> Vec<Value> {
        self.daemon.get("/v1/reports").1["reports"].as_array().unwrap().clone()
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }
}

/// `start` runs a trigger for a webhook, and is told whether it is the restart.
fn a_kill_during_a_call_compacts_nobody_twice(
    send: impl Fn(&[Value]),
    start: impl Fn(&str, bool) -> Process,
) {
    let receiver = Receiver::start(|agent, _| (agent != "slow").then_some(200));
    send(&[full("slow"), full("done")]);
    let mut trigger = start(&receiver.url, false);
    trigger.notice("done", "applied");
    eventually("the slow call", || receiver.requests("slow").pop());
    drop(trigger);

    // The compaction lies far behind its trigger, beyond one page of the feed.
    send(&[refused("slow"), refused("done"), full("late"), full("overtaken")]);
    send(&Vec::from_iter((0..1100).map(|number| call(&format!("quiet-{number}"), 1000))));
    send(&[json!({"type": "compacted", "agent_id": "overtaken"})]);
    let mut trigger = start(&receiver.url, true);
    trigger.notice("slow", "unknown");
    trigger.notice("late", "applied");
    for agent in ["slow", "done"] {
        assert_eq!(trigger.notice(agent, "skipped")["cause"], "this generation has had its compaction");
    }
    assert_eq!(trigger.notice("overtaken", "skipped")["cause"], "the context has been compacted since");
    trigger.stop();
    assert_eq!(
        ["slow", "done", "late", "overtaken"].map(|agent| receiver.requests(agent).len()),
        [1, 1, 1, 0]
    );
}

#[test]
fn standalone_a_kill_compacts_nobody_twice_and_loses_nobody() {
    let site = Site::new("");
    a_kill_during_a_call_compacts_nobody_twice(
        |events| site.send(events),
        |url, _| site.trigger(&["--webhook", url]),
    );
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn on_kafka_a_kill_compacts_nobody_twice_even_if_every_offset_is_lost() {
    let (deployment, folder) = (Deployment::new(), tempfile::tempdir().unwrap());
    let _daemon = Daemon::spawn(deployment.rotwatch("serve").args(["--roles", "score"])).ready();
    let sent = std::cell::Cell::new(0);
    let send = |events: &[Value]| {
        deployment.send(&lines(events));
        sent.set(sent.get() + events.len());
        deployment.await_records("reports", sent.get());
    };
    a_kill_during_a_call_compacts_nobody_twice(send, |url, again| {
        let mut command = deployment.rotwatch("trigger");
        command.current_dir(&folder).args(["--format", "json", "--db", "memory.db", "--webhook", url]);
        Process::spawn(command.args(["--name", if again { "second" } else { "first" }]))
    });
    let applied = |event: &Value| event["agent_id"] == "late" && event["result"] == "applied";
    assert!(deployment.records("events").iter().map(Record::json).any(|event| applied(&event)));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn a_broker_outage_repeats_no_call_and_loses_no_result() {
    let (stack, folder) = (Stack::up(), TempDir::new().unwrap());
    let deployment = stack.deployment();
    let _daemon = Daemon::spawn(deployment.rotwatch("serve").args(["--roles", "score"])).ready();
    let mut command = deployment.rotwatch("trigger");
    command.current_dir(&folder).env("ROTWATCH_TRIGGER__TIMEOUT_SECONDS", "600");
    let call = "echo >> calls; until [ -e go ]; do sleep 0.1; done";
    let mut trigger = Process::spawn(command.args(["--format", "json", "--", "sh", "-c", call]));
    let calls = || fs::read(folder.path().join("calls")).unwrap_or_default().len();

    // The call begins before the outage and ends in it, when its result can't be sent.
    deployment.send(&lines([&full("before")]));
    trigger.until("the call", |_| (calls() == 1).then_some(()));
    stack.run("down");
    fs::write(folder.path().join("go"), "").unwrap();
    trigger.notice("before", "applied");
    trigger.until("it to say why it waits", |it| it.log().contains("can't send results").then_some(()));

    stack.run("up");
    deployment.send(&lines([&full("after")]));
    trigger.notice("after", "applied");
    eventually("both results", || {
        let events = Vec::from_iter(deployment.records("events").iter().map(Record::json));
        let applied =
            |agent| events.iter().any(|event| event["agent_id"] == agent && event["result"] == "applied");
        (applied("before") && applied("after")).then_some(())
    });
    trigger.stop();
    assert_eq!(calls(), 2);
}

#[test]
fn a_webhook_is_retried_under_one_key_and_a_refusal_brings_the_next_attempt() {
    let receiver = Receiver::start(|agent, earlier| match (agent, earlier) {
        ("busy", 0) => Some(503),
        ("refusing", 0) => Some(400),
        _ => Some(204),
    });
    let site = Site::new("");
    let mut trigger = site.trigger(&["--webhook", &format!("{}/?token=hunter2", receiver.url)]);
    site.send(&[full("busy"), full("refusing")]);
    assert_eq!(trigger.notice("busy", "applied")["attempt"], 1);
    assert_eq!(trigger.notice("refusing", "applied")["attempt"], 2);
    let keys =
        |agent| Vec::from_iter(receiver.requests(agent).iter().map(|it| it.headers["webhook-id"].clone()));
    assert!(matches!(&keys("busy")[..], [first, second] if first == second));
    assert!(matches!(&keys("refusing")[..], [first, second] if first != second));
    let said = trigger.lines().concat() + &trigger.log();
    assert!(said.contains("answered 400") && !said.contains("hunter2") && !said.contains(SECRET), "{said}");

    trigger.stop();
    site.send(&[full("busy")]);
    assert_eq!(site.reports().last().unwrap()["result"]["result"], "applied");
}

#[test]
fn a_404_is_tried_again_and_a_400_is_not() {
    let receiver = Receiver::start(|agent, earlier| match (agent, earlier) {
        ("deploying", 0) => Some(404),
        ("deploying", _) => Some(200),
        _ => Some(400),
    });
    let site = Site::new("");
    site.send(&[call("deploying", 170_000), call("refusing", 170_000)]);
    let mut trigger = site.trigger(&["--webhook", &receiver.url]);
    assert_contains(trigger.notice("deploying", "retrying")["cause"].as_str().unwrap(), "404");
    trigger.notice("deploying", "applied");
    trigger.notice("refusing", "failed");
    trigger.stop();
    let [first, second] = &receiver.requests("deploying")[..] else { panic!("expected two tries") };
    assert_eq!(first.headers["webhook-id"], second.headers["webhook-id"]);
    assert_eq!(receiver.requests("refusing").len(), 1);
}

#[test]
fn a_reload_changes_the_routes_and_neither_repeats_nor_loses_a_call_or_a_message() {
    let [old, new] = [
        Receiver::start(|agent, _| Some(if agent == "waiting" { 503 } else { 200 })),
        Receiver::start(|_, _| Some(200)),
    ];
    let slack = Mock::new(|_| Some("ok"));
    let route = |to: &Receiver| format!("[[trigger.route]]\nwebhook = '{}'\n", to.url);
    let notify = |seconds| format!("[[trigger.notify]]\nslack = '{}'\ngroup_seconds = {seconds}", slack.url);
    let site = Site::new(&(route(&old) + &notify(3600)));
    let mut trigger = site.trigger(&[]);
    site.send(&[full("done"), full("waiting")]);
    trigger.notice("done", "applied");
    trigger.notice("waiting", "retrying");

    let settings = site.folder.path().join("settings.toml");
    fs::write(&settings, "[[trigger.route]]\nwebhook = 'nowhere'").unwrap();
    let refusal = "the old settings stay in force: bad trigger.route number 1";
    trigger.until("the refusal", |it| it.log().contains(refusal).then_some(()));
    site.send(&[full("meanwhile")]);
    trigger.notice("meanwhile", "applied");

    fs::write(&settings, route(&new) + &notify(0)).unwrap();
    trigger.signal("HUP");
    trigger.notice("waiting", "applied");
    let message = eventually("the message", || slack.requests().pop());
    assert_contains(str::from_utf8(&message.body).unwrap(), "rotwatch: 3 triggers");
    trigger.stop();
    assert_eq!(["done", "meanwhile"].map(|agent| old.requests(agent).len()), [1, 1]);
    assert_eq!(["done", "meanwhile", "waiting"].map(|agent| new.requests(agent).len()), [0, 0, 1]);
    assert_eq!(slack.requests().len(), 1);
}

#[test]
fn a_route_that_hangs_holds_up_no_other() {
    let (hanging, working) = (Receiver::start(|_, _| None), Receiver::start(|_, _| Some(200)));
    let route = format!("[[trigger.route]]\nmatch.agent_name = 'stuck'\nwebhook = '{}'", hanging.url);
    let site = Site::new(&format!("[trigger]\ntimeout_seconds = 3600\n{route}"));
    let mut trigger = site.trigger(&["--webhook", &working.url]);
    let mut stuck = Vec::from_iter((0..100).map(|number| full(&number.to_string())));
    stuck.iter_mut().for_each(|event| event["agent_name"] = "stuck".into());
    site.send(&stuck);
    eventually("a call that hangs", || {
        (0..100).find_map(|number| hanging.requests(&number.to_string()).pop())
    });
    site.send(&[full("well")]);
    trigger.notice("well", "applied");
}

#[test]
fn a_command_gets_the_report_as_text_on_standard_input() {
    let (site, name) = (Site::new(""), "$(touch ran); `touch ran` '\"");
    let mut trigger =
        site.trigger(&["--", "sh", "-c", "cat > report; echo $ROTWATCH_IDEMPOTENCY_KEY | tee key"]);
    site.send(&[full(name)]);
    trigger.notice(name, "applied");
    assert_eq!(site.file("report").parse::<Value>().unwrap(), site.reports()[0]);
    assert!(site.file("key").ends_with("-overflow-1\n") && !site.folder.path().join("ran").exists());
}

#[test]
fn a_command_that_always_fails_is_not_run_for_ever() {
    let site = Site::new("[scoring.triggers]\nquick_attempts = 1");
    let mut trigger = site.trigger(&["--", "sh", "-c", "echo run >> runs; exit 3"]);
    site.send(&[full("a")]);
    assert_eq!(trigger.notice("a", "failed")["cause"], "sh ended with exit status: 3");
    trigger.until("the second failure", |trigger| (trigger.lines().len() == 2).then_some(()));
    trigger.stop();
    assert_eq!((site.file("runs").lines().count(), site.reports().len()), (2, 2));
}

#[test]
fn a_command_that_hangs_is_killed() {
    let site = Site::new("[trigger]\ntimeout_seconds = 1");
    let mut trigger = site.trigger(&["--", "sleep", "600"]);
    site.send(&[full("a")]);
    assert_eq!(trigger.notice("a", "failed")["cause"], "sleep was killed after 1 s");
}

#[test]
fn a_stop_lets_the_call_under_way_finish_and_sends_its_result() {
    let site = Site::new("");
    let mut trigger = site.trigger(&["--", "sh", "-c", "kill $PPID; sleep 1"]);
    site.send(&[full("a")]);
    trigger.notice("a", "applied");
    trigger.succeed();
    site.send(&[full("a")]);
    assert_eq!(site.reports().last().unwrap()["result"]["result"], "applied");
}

#[test]
fn a_dry_run_and_a_pause_call_nobody_and_use_nothing_up() {
    let (site, receiver) = (Site::new(""), Receiver::start(|_, _| Some(200)));
    site.send(&[full("a")]);
    site.trigger(&["--dry-run", "--webhook", &receiver.url]).notice("a", "dry_run");
    assert!(!site.folder.path().join("rotwatch-trigger-default.db").exists());

    let pause = site.folder.path().join("rotwatch.pause");
    fs::write(&pause, "").unwrap();
    let mut trigger = site.trigger(&["--webhook", &receiver.url]);
    site.send(&[full("b"), json!({"type": "session_ended", "agent_id": "b"})]);
    trigger.notice("b", "skipped");
    assert!(receiver.requests("a").is_empty() && trigger.log().contains("paused"));
    site.send(&[full("a")]);
    assert_eq!(site.reports().last().unwrap()["result"], Value::Null);
    fs::remove_file(pause).unwrap();
    trigger.notice("a", "applied");
}

#[test]
fn bad_settings_are_named_before_anything_is_read() {
    let site = Site::new("");
    let hook = ["--webhook", site.daemon.url.as_str()];
    for (arguments, secret, cause) in [
        (&[][..], "", "nothing to call"),
        (&hook, "", "needs trigger.secret"),
        (&hook, "hunter2", "24 bytes in base64"),
        (&["--webhook", "agents:80"], SECRET, "must be a URL"),
        (&["--", "echo hello"], "", "no shell is used"),
        (&["--action", "compact", "--dry-run"], "", "compact_context"),
        (&["--db", "rotwatch.db", "--", "true"], "", "isn't a file of `rotwatch trigger`"),
    ] {
        let error = run(site.command().args(arguments).env("ROTWATCH_TRIGGER__SECRET", secret), "").error();
        assert_contains(&error, cause);
        assert!(!error.contains("hunter2"));
    }
}

#[test]
fn the_feed_goes_on_from_its_cursor_even_in_a_new_file() {
    let page = |site: &Site, query: &str| {
        let page = site.daemon.get(&format!("/v1/reports?{query}")).1;
        let agents =
            page["reports"].as_array().unwrap().iter().map(|report| report["agent_id"].as_str().unwrap());
        (agents.collect::<String>(), format!("after={}", page["next"].as_str().unwrap()))
    };
    let site = Site::new("");
    site.send(&[call("a", 1), call("b", 1)]);
    let (agents, cursor) = page(&site, "");
    assert_eq!((agents, page(&site, &cursor)), ("ab".into(), (String::new(), cursor.clone())));
    site.send(&[call("c", 1)]);
    assert_eq!(
        (page(&site, &cursor).0, page(&site, "since=2100-01-01T00:00:00Z").0),
        ("c".into(), "".into())
    );

    let replaced = Site::new("");
    replaced.send(&[call("x", 1), call("y", 1), call("z", 1)]);
    assert_eq!(page(&replaced, &cursor).0, "xyz");
    for bad in ["after=soon", "since=soon", "before=1"] {
        assert_eq!(site.daemon.get(&format!("/v1/reports?{bad}")).0, 400);
    }
}

#[test]
fn a_webhook_is_tried_until_it_is_back_and_a_slow_clock_gets_its_call() {
    let receiver =
        Receiver::start(|agent, earlier| Some(if agent == "a" && earlier < 4 { 503 } else { 200 }));
    let site = Site::new("");
    let mut trigger = site.trigger(&["--webhook", &receiver.url]);
    let behind = |agent, seconds: u64| {
        let mut event = full(agent);
        event["timestamp"] = (std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - seconds).into();
        event
    };
    site.send(&[full("a"), behind("slow", 310), behind("backfill", 900)]);
    trigger.notice("slow", "applied");
    assert_eq!(trigger.notice("backfill", "skipped")["cause"], "it has expired");
    assert_eq!(trigger.notice("a", "applied")["attempt"], 1);
}

#[test]
fn a_notification_groups_a_burst_outlives_a_kill_and_records_no_result() {
    let slack = Mock::new(|_| Some("ok"));
    let route = |seconds| format!("[[trigger.notify]]\nslack = '{}'\ngroup_seconds = {seconds}", slack.url);
    let site = Site::new(&route(3600));
    site.send(&[full("a"), full("b"), call("well", 1000)]);
    let mut trigger = site.trigger(&["--listen", "127.0.0.1:0"]);
    let probe = |trigger: &Process, path: &str| {
        let log = trigger.log();
        let url = log.split_once("listening on ")?.1.split([' ', '"']).next()?;
        reqwest::blocking::get(format!("{url}{path}")).ok()?.error_for_status().ok()?.text().ok()
    };
    trigger.until("it to be ready", |it| probe(it, "/readyz").filter(|parts| parts.contains("results")));
    drop(trigger);

    fs::write(site.folder.path().join("settings.toml"), route(0)).unwrap();
    let mut trigger = site.trigger(&["--listen", "127.0.0.1:0"]);
    let sent = r#"rotwatch_trigger_notifications_total{outcome="sent"} 1"#;
    trigger.until("the message", |it| probe(it, "/metrics").filter(|page| page.contains(sent)));
    trigger.stop();
    let [request] = &slack.requests()[..] else { panic!("expected one message") };
    assert_contains(str::from_utf8(&request.body).unwrap(), "rotwatch: 2 triggers");
    site.send(&[full("a")]);
    assert_eq!(site.reports().last().unwrap()["result"], Value::Null);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn a_later_release_s_report_reaches_the_receiver_and_history_whole() {
    let (deployment, folder, receiver) =
        (Deployment::new(), TempDir::new().unwrap(), Receiver::start(|_, _| Some(200)));
    let _daemon = deployment.serve().ready();
    let mut event = full("a");
    event["timestamp"] = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().into();
    let mut report = replay(&lines([&event])).remove(0);
    (report["cause"], report["limiting_signal"], report["mood"]) =
        ("handover".into(), "boredom".into(), 3.into());
    let advice = &mut report["recommendations"][0];
    (advice["action"], advice["signal"], advice["to"]) = ("hand_over".into(), "boredom".into(), "b".into());
    deployment.produce("reports", [(Some("a"), format!("{report:#}").as_bytes())]);

    let mut command = deployment.rotwatch("trigger");
    let mut trigger =
        Process::spawn(command.current_dir(&folder).args(["--format", "json", "--webhook", &receiver.url]));
    assert_eq!(trigger.notice("a", "applied")["action"], "hand_over");
    assert_eq!(receiver.requests("a")[0].report, report);
    assert!(deployment.await_history(1).contains(&report));
    assert_eq!(deployment.sql("SELECT action FROM triggers WHERE signal = 'boredom'"), ["hand_over"]);
}
