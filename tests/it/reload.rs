//! A running daemon takes its settings anew, however the file is replaced.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::site::with_args;
use crate::support::*;

fn policy(name: &str) -> String {
    format!("[[policy]]\nname = '{name}'\n")
}

/// As the kubelet updates a ConfigMap: the file is a link through `..data`, which is swapped.
fn publish(home: &Path, version: &str, text: &str) {
    fs::create_dir(home.join(version)).unwrap();
    fs::write(home.join(version).join("settings.toml"), text).unwrap();
    symlink(version, home.join("..next")).unwrap();
    fs::rename(home.join("..next"), home.join("..data")).unwrap();
}

fn start(mut serve: Command, home: &TempDir) -> Daemon {
    publish(home.path(), "..1", &policy("first"));
    symlink("..data/settings.toml", home.path().join("settings.toml")).unwrap();
    Daemon::spawn(serve.args(["--config", "settings.toml"]).current_dir(home)).ready()
}

fn ask(daemon: &Daemon, agent: &str, tokens: u32) -> Value {
    let id = fastrand::u64(..).to_string();
    let call = json!({"type": "llm_call", "agent_id": agent, "event_id": id, "model": "claude-sonnet-4", "input_tokens": tokens});
    eventually("advice", || Some(daemon.post("/v1/advice", call.to_string())).filter(|it| it.0 == 200)).1
}

#[track_caller]
fn await_settings(daemon: &Daemon, condition: &str, cause: &str) {
    eventually(cause, || {
        let (status, probe) = daemon.get("/readyz");
        assert_eq!(status, 200, "{probe}");
        let part = probe["parts"].as_array()?.iter().find(|part| part["name"] == "settings")?.clone();
        (part["condition"] == condition && part["cause"].as_str()?.contains(cause)).then_some(())
    });
    assert_contains(&daemon.log(), cause);
}

fn sessions_go_on_under_the_new_settings(daemon: &Daemon, home: &TempDir) {
    let before = ask(daemon, "a", 170_000);
    assert_eq!(
        (&before["policy"]["name"], &before["recommendations"][0]["trigger"]),
        (&json!("first"), &json!(true))
    );
    publish(home.path(), "..2", &(policy("second") + "mute = ['overflow']\n[history]\nretention_days = 7"));
    await_settings(daemon, "working", "restart to apply history.retention_days");
    let after = ask(daemon, "a", 170_100);
    assert_eq!(after["policy"]["name"], "second");
    assert_eq!(after["recommendations"][0]["id"], before["recommendations"][0]["id"]);
    assert_eq!(after["recommendations"][0]["trigger"], false);
    let muted = &ask(daemon, "b", 199_000)["recommendations"][0];
    assert_eq!((&muted["signal"], &muted["trigger"]), (&json!("overflow"), &json!(false)));
}

#[test]
fn standalone_a_good_file_takes_effect_and_a_bad_one_says_why() {
    let home = TempDir::new().unwrap();
    let daemon = start(with_args(rotwatch(), &["serve"]), &home);
    sessions_go_on_under_the_new_settings(&daemon, &home);

    let file = home.path().join("settings.toml");
    for (text, cause) in [("[[policy]]\nname = 'half", "line 2 isn't valid TOML"), ("", "the file is empty")]
    {
        fs::write(&file, text).unwrap();
        await_settings(&daemon, "stalled", cause);
        assert_eq!(ask(&daemon, "c", 1000)["policy"]["name"], "second");
    }
    // As an editor saves.
    fs::write(home.path().join("draft"), policy("third")).unwrap();
    fs::rename(home.path().join("draft"), &file).unwrap();
    eventually("the mended file", || (daemon.get("/readyz").1["status"] == "working").then_some(()));
    assert_eq!(ask(&daemon, "b", 199_000)["recommendations"][0]["trigger"], true);

    fs::write(&file, "").unwrap();
    daemon.signal("HUP");
    eventually("no policy", || (ask(&daemon, "c", 1000)["policy"]["name"] == "default").then_some(()));
    daemon.stop();
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn on_kafka_the_scorers_take_the_new_settings() {
    let home = TempDir::new().unwrap();
    sessions_go_on_under_the_new_settings(&start(Deployment::new().rotwatch("serve"), &home), &home);
}

#[test]
fn a_hangup_does_not_end_a_daemon_that_has_no_file() {
    let home = TempDir::new().unwrap();
    let daemon = Daemon::spawn(rotwatch().arg("serve").current_dir(&home)).ready();
    daemon.signal("HUP");
    eventually("its answer", || daemon.log().contains("there is nothing to reload").then_some(()));
    daemon.stop();
}
