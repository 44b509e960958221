//! `doctor`, on sound setups and on broken ones.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use tempfile::TempDir;

use crate::support::*;

/// `command` is `rotwatch doctor` with its settings. It gets a free port.
pub fn doctor(command: &mut Command) -> Ran {
    if !command.get_envs().any(|(name, value)| name == "ROTWATCH_HTTP__LISTEN" && value.is_some()) {
        command.env("ROTWATCH_HTTP__LISTEN", "127.0.0.1:0");
    }
    run(command.args(["--format", "json"]), "")
}

/// The message and the fix of the first problem that `check` found.
#[track_caller]
pub fn problem(ran: &Ran, check: &str) -> (String, String) {
    assert!(!ran.success, "{}", ran.stdout);
    let found = ran.json().into_iter().find(|line| line["check"] == check && line["status"] == "problem");
    let found = found.unwrap_or_else(|| panic!("no problem with {check} in: {}", ran.stdout));
    ["message", "fix"].map(|field| found[field].as_str().unwrap().to_owned()).into()
}

fn at(home: &TempDir, subcommand: &str) -> Command {
    let mut command = rotwatch();
    command.arg(subcommand).current_dir(home);
    command
}

/// But for SQLite's shared memory, in which every reader leaves its mark.
fn contents(home: &TempDir) -> BTreeMap<String, Vec<u8>> {
    let paths = std::fs::read_dir(home).unwrap().map(|entry| entry.unwrap().path().display().to_string());
    let read = |path: &str| if path.ends_with("-shm") { Vec::new() } else { std::fs::read(path).unwrap() };
    paths.map(|path| (path.clone(), read(&path))).collect()
}

#[test]
fn a_sound_standalone_setup_passes_untouched_before_during_and_after_a_run() {
    let home = TempDir::new().unwrap();
    let passes_untouched = |saying| {
        let before = contents(&home);
        assert_contains(&doctor(&mut at(&home, "doctor")).ok().stdout, saying);
        assert!(contents(&home) == before);
    };
    passes_untouched("rotwatch.db doesn't exist yet");

    let daemon = Daemon::spawn(&mut at(&home, "serve")).ready();
    let beside =
        run(at(&home, "doctor").args(["--listen", daemon.url.trim_start_matches("http://")]), "").ok();
    assert_contains(&beside.stdout, "ok       http       rotwatch is running at");
    assert_contains(&problem(&doctor(&mut at(&home, "doctor")), "file").0, "another rotwatch has");
    drop(daemon);
    passes_untouched("has schema version");

    Daemon::spawn(&mut at(&home, "serve")).ready().stop();
    rusqlite::Connection::open(home.path().join("rotwatch.db")).unwrap().execute_batch("VACUUM").unwrap();
    passes_untouched("has schema version");
}

#[test]
fn each_local_problem_is_named_with_its_fix() {
    let (home, other_server) = (TempDir::new().unwrap(), Mock::new(|_| Some("{}")));
    let database =
        |name, sql| rusqlite::Connection::open(home.path().join(name)).unwrap().execute_batch(sql).unwrap();
    database("other.db", "CREATE TABLE t (c)");
    database("later.db", "PRAGMA user_version = 99");
    std::fs::write(home.path().join("text.db"), "These words are long enough to be read as a header.")
        .unwrap();
    for (toml, check, cause, fix) in [
        ("kafka.broker = 'b'", "settings", "kafka.broker", "default.toml"),
        ("log.level = 'loud'", "settings", "log.level", "default.toml"),
        ("[[trigger.route]]\nwebhook = 'https://example.com'", "settings", "trigger.secret", "route"),
        ("http.read_token = 'a b'", "http", "http.read_token", "http settings"),
        ("standalone.path = 'missing/a.db'", "file", "No such file", "standalone.path"),
        ("standalone.path = '.'", "file", "directory", "standalone.path"),
        ("standalone.path = 'other.db'", "file", "another program's", "standalone.path"),
        ("standalone.path = 'text.db'", "file", "not a database", "standalone.path"),
        ("standalone.path = 'later.db'", "file", "upgrade rotwatch", "standalone.path"),
    ] {
        std::fs::write(home.path().join("a.toml"), toml).unwrap();
        let (found, advised) = problem(&doctor(at(&home, "doctor").args(["--config", "a.toml"])), check);
        assert_contains(&found, cause);
        assert_contains(&advised, fix);
    }
    assert_contains(&problem(&doctor(at(&home, "doctor").args(["--roles", "api"])), "settings").1, "--roles");

    let taken =
        run(at(&home, "doctor").args(["--listen", other_server.url.trim_start_matches("http://")]), "");
    assert_contains(&taken.stdout, "Fix: set http.listen to a free address");
    assert_contains(&taken.error(), "problems found: 1");
}

#[test]
fn servers_that_are_down_are_each_reported() {
    // It is held, so that the port stays ours, and hangs up on every caller.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let down = Deployment::on(address.clone(), format!("http://me:hunter2@{address}/?password=hunter2"));
    let ran = doctor(down.rotwatch("doctor").env("RUST_LOG", "trace"));
    assert_contains(&problem(&ran, "kafka").1, "kafka.brokers");
    assert_contains(&problem(&ran, "clickhouse").1, "clickhouse.url");
    assert!(!(ran.stdout + &ran.stderr).contains("hunter2"));

    let misspelled =
        doctor(down.rotwatch("doctor").env("ROTWATCH_KAFKA__PROPERTIES__SASL_PASWORD", "hunter2"));
    assert_contains(&problem(&misspelled, "kafka").0, "sasl.pasword");
    assert!(!(misspelled.stdout + &misspelled.stderr).contains("hunter2"));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn new_servers_pass_untouched_and_so_do_those_in_use_until_a_later_release_has_been() {
    let deployment = Deployment::new();
    let examine = |roles: &str| doctor(deployment.rotwatch("doctor").args(["--roles", roles]));
    assert_eq!(examine("api,score,history").ok().stdout.matches("will be created").count(), 4);
    assert_contains(&problem(&examine("api"), "clickhouse").1, "start the history role");
    let client: BaseConsumer = deployment.client().create().unwrap();
    let metadata = client.fetch_metadata(None, Duration::from_secs(60)).unwrap();
    assert!(!metadata.topics().iter().any(|topic| topic.name().starts_with(&deployment.name)));
    assert_contains(&deployment.try_sql("SELECT 1").unwrap_err(), "UNKNOWN_DATABASE");

    let daemon = deployment.serve().ready();
    eventually("the tables", || examine("api").success.then_some(()));
    let findings = examine("api,score,history").ok();
    assert!(findings.json().iter().all(|line| line["status"] == "ok"), "{}", findings.stdout);
    assert_contains(&findings.stdout, "state has 4 partitions");
    assert_contains(&findings.stdout, "answers doesn't exist yet");
    deployment.create_topic("answers", 1, &[]);
    eventually("the topic", || examine("score").stdout.contains("answers has 1 partition").then_some(()));
    daemon.stop();

    deployment.sql("INSERT INTO schema_migrations (version) SELECT 99");
    assert_contains(&problem(&examine("history"), "clickhouse").0, "schema version 99");
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn every_flaw_of_the_topics_is_listed_at_once() {
    let deployment = Deployment::new();
    deployment.create_topic("events", 2, &[]);
    deployment.create_topic("state", 3, &[("cleanup.policy", "compact,delete")]);
    deployment.create_topic("reports", 2, &[("cleanup.policy", "compact")]);
    let expected = [
        ("warning", "set message.timestamp.type=LogAppendTime"),
        ("problem", "run `rotwatch grow 3`"),
        ("problem", "set it to compact"),
        ("problem", "set cleanup.policy=delete"),
        ("problem", "create it with 1 partition and"),
        ("warning", "create it with 1 partition and cleanup.policy=delete, retention.ms=3600000"),
    ];
    let flaws = eventually("the brokers to list the topics", || {
        let lines =
            doctor(deployment.rotwatch("doctor").env("ROTWATCH_KAFKA__REPLICATION_FACTOR", "99")).json();
        let flaws = Vec::from_iter(lines.into_iter().filter(|line| line["status"] != "ok"));
        Some(flaws).filter(|flaws| flaws.len() == expected.len())
    });
    for (flaw, (status, fix)) in flaws.iter().zip(expected) {
        assert_eq!(flaw["status"], status);
        assert_contains(flaw["fix"].as_str().unwrap(), fix);
    }
}
