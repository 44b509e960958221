//! Secured servers. Topics, permissions and grants are read from the manual, so that it is what is tested.

mod oauth;

use std::path::Path;
use std::process::Command;
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::doctor::{doctor, problem};
use crate::support::*;
use crate::trigger::harness::Process;

/// In every password here.
const SECRET: &str = "password-of-";

/// The rows of the first table under `heading`, without their backticks.
fn table(page: &str, heading: &str) -> Vec<Vec<String>> {
    let page = std::fs::read_to_string(in_project(page)).unwrap().replace('`', "");
    let section = page.split_once(&format!("# {heading}\n")).expect(heading).1.lines();
    let rows = section.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let cells = |row: &str| row.trim_matches('|').split('|').map(|cell| cell.trim().to_owned()).collect();
    rows.skip(2).map(cells).collect()
}

fn call(agent: &str, tokens: u32) -> String {
    json!({"type": "llm_call", "agent_id": agent, "model": "gpt-4o", "input_tokens": tokens}).to_string()
}

fn write(folder: &Path, name: &str, text: &str) -> String {
    std::fs::write(folder.join(name), text).unwrap();
    folder.join(name).to_str().unwrap().to_owned()
}

#[track_caller]
fn assert_discreet(log: &str) {
    assert_contains(log, "TRACE");
    assert_eq!(log.lines().find(|line| line.contains(SECRET)), None);
}

struct SecuredKafka {
    stack: Stack,
    open: Deployment,
}

impl SecuredKafka {
    /// As `user`, with every log that there is.
    fn rotwatch(&self, user: &str, subcommand: &str) -> Command {
        let (folder, mut command) = (self.stack.folder.path(), self.open.rotwatch(subcommand));
        let password = write(folder, &format!("{:x}", fastrand::u64(..)), &format!("{SECRET}{user}\n"));
        for (property, value) in [
            ("SECURITY_PROTOCOL", "SASL_SSL"),
            ("SASL_MECHANISM", "SCRAM-SHA-512"),
            ("SASL_USERNAME", user),
            ("SASL_PASSWORD_FILE", &password),
            ("SSL_CA_LOCATION", "ca.pem"),
            ("DEBUG", "conf,security,broker"),
        ] {
            command.env(format!("ROTWATCH_KAFKA__PROPERTIES__{property}"), value);
        }
        command.env("ROTWATCH_KAFKA__BROKERS", self.stack.address("secured"));
        command.env("RUST_LOG", "trace").current_dir(folder);
        command
    }

    fn role(&self, role: &str, subcommand: &str) -> Command {
        let mut command = self.rotwatch(role, subcommand);
        command.args(["--roles", role]);
        command
    }

    fn serve(&self, role: &str) -> Daemon {
        Daemon::spawn(&mut self.role(role, "serve"))
    }

    fn refusal(&self, role: &str) -> String {
        Daemon::spawn(self.role(role, "serve").env_remove("RUST_LOG")).failure()
    }

    fn allow(&self, user: &str, operation: &str, resource: &str, name: &str) {
        self.stack.allow(user, operation, resource, &name.replace("<prefix>", &self.open.name));
    }
}

/// One test, because a broker takes long to start.
#[test]
#[ignore = "needs servers: run scripts/test"]
fn kafka_works_over_tls_and_scram_with_only_the_documented_permissions() {
    let permissions = table("docs/security.md", "Permissions");
    let mut users = Vec::from_iter(permissions.iter().map(|row| row[0].as_str()).chain(["maker"]));
    users.dedup();
    let stack = Stack::secured(&users);
    let kafka = SecuredKafka { open: stack.deployment(), stack };

    bad_credentials_are_named(&kafka);
    assert_contains(&kafka.refusal("score"), "grant this user the permissions of its role");
    for [user, resource, name, operations] in permissions.iter().map(|row| row.as_array().unwrap()) {
        operations.split(", ").for_each(|operation| kafka.allow(user, operation, resource, name));
    }
    topics_are_made_by_hand(&kafka);
    create_is_enough_to_make_a_topic(&kafka);
    let api = every_role_does_all_its_work(&kafka);

    // Queries don't need Kafka, so the API stays in service and says what is wrong.
    kafka.stack.run("down");
    api.await_part("ingest", "stalled", "can't reach Kafka");
    assert_eq!(api.get("/readyz").0, 200);
    assert_discreet(&api.log());
}

fn bad_credentials_are_named(kafka: &SecuredKafka) {
    let (stranger, wrong) = (certificates(), write(kafka.stack.folder.path(), "wrong", "password-of-no-one"));
    let other_ca = stranger.path().join("ca.pem");
    thread::scope(|scope| {
        for (property, value, cause, fix) in [
            ("SASL_PASSWORD_FILE", &*wrong, "invalid credentials", "sasl.password"),
            ("SSL_CA_LOCATION", other_ca.to_str().unwrap(), "certificate verify failed", "ssl.ca.location"),
            ("SASL_MECHANISM", "PLAIN", "SCRAM-SHA-512", "sasl.mechanism"),
            ("SECURITY_PROTOCOL", "PLAINTEXT", "can't reach Kafka", "security.protocol"),
        ] {
            let spoiled = move |subcommand| {
                let mut command = kafka.rotwatch("api", subcommand);
                command.env(format!("ROTWATCH_KAFKA__PROPERTIES__{property}"), value);
                command
            };
            scope.spawn(move || {
                // A broker that has just started may be too slow to refuse the first try.
                let names_it = |ran: &Ran| problem(ran, "kafka").0.contains(cause);
                let ran = eventually(cause, || Some(doctor(&mut spoiled("doctor"))).filter(names_it));
                assert_contains(&problem(&ran, "kafka").1, fix);
                assert_discreet(&(ran.stdout + &ran.stderr));
            });
            scope.spawn(move || {
                let daemon = Daemon::spawn(spoiled("serve").args(["--roles", "api"]));
                let names_it = || daemon.get("/readyz").1.to_string().contains(cause).then_some(());
                eventually(cause, names_it);
                assert_discreet(&daemon.log());
            });
            scope.spawn(move || {
                let said = || run(spoiled("dead-letters").arg("list").env_remove("RUST_LOG"), "").error();
                eventually(cause, || said().contains(cause).then_some(()));
            });
        }
    });
}

fn topics_are_made_by_hand(kafka: &SecuredKafka) {
    let refusal = eventually("the permissions to be known", || {
        Some(kafka.refusal("score")).filter(|refusal| refusal.contains("can't create"))
    });
    assert_contains(&refusal, "4 partitions and cleanup.policy=delete, message.timestamp.type=LogAppendTime");
    let findings = doctor(&mut kafka.role("score", "doctor")).json();
    for [name, partitions, settings] in
        table("docs/running.md", "Topics").iter().map(|row| row.first_chunk().unwrap())
    {
        let suffix = name.trim_start_matches("<prefix>.");
        let about_it =
            |finding: &&Value| finding["message"].as_str().unwrap().contains(&kafka.open.topic(suffix));
        assert_contains(findings.iter().find(about_it).expect(name)["fix"].as_str().unwrap(), settings);
        let settings = Vec::from_iter(settings.split(", ").map(|setting| setting.split_once('=').unwrap()));
        kafka.open.create_topic(suffix, partitions.parse().unwrap_or(Deployment::PARTITIONS), &settings);
    }
    for role in ["api", "score"] {
        let is_content =
            |ran: Ran| ran.json().iter().all(|line| line["check"] != "kafka" || line["status"] == "ok");
        eventually("a clean bill", || is_content(doctor(&mut kafka.role(role, "doctor"))).then_some(()));
    }
}

fn create_is_enough_to_make_a_topic(kafka: &SecuredKafka) {
    for operation in ["Write", "Create"] {
        kafka.allow("maker", operation, "Topic", "made.*");
    }
    let mut send = kafka.rotwatch("maker", "send");
    send.arg("-").env("ROTWATCH_KAFKA__PREFIX", "made");
    eventually("the topic to be made", || run(&mut send, call("a", 1)).success.then_some(()));
    let findings = doctor(kafka.rotwatch("maker", "doctor").env("ROTWATCH_KAFKA__PREFIX", "made")).ok();
    assert_contains(&findings.stdout, "can't check the settings of made.events");
}

/// Returns the API, still running.
fn every_role_does_all_its_work(kafka: &SecuredKafka) -> Daemon {
    let open = &kafka.open;
    let [api, score, history] = ["api", "score", "history"].map(|role| kafka.serve(role)).map(Daemon::ready);
    let mut trigger =
        Process::spawn(kafka.rotwatch("trigger", "trigger").args(["--format", "json", "--", "true"]));

    assert_eq!(api.post("/v1/events", call("full", 127_000)).1["accepted"], 1);
    open.await_history(1);
    let has_result = |record: &Record| record.json()["type"] == "recommendation_result";
    trigger.until("its result", |_| open.records("events").iter().any(has_result).then_some(()));

    // A new scorer restores, forwards events that are in the wrong partition, and sets bad ones aside.
    assert_discreet(&score.log());
    score.stop();
    let score = kafka.serve("score").ready();
    let strays = ["a", "b", "c", "d", "e"].map(|agent| call(agent, 1000));
    open.produce("events", strays.iter().map(|event| (Some("one key"), event.as_bytes())));
    assert_discreet(&run(kafka.rotwatch("api", "send").arg("-"), call("sent", 1000)).ok().stderr);
    eventually("every agent's report", || {
        (open.sql("SELECT uniqExact(agent_id) FROM reports") == ["7"]).then_some(())
    });
    assert!(open.records("events").iter().any(|record| record.headers.contains_key("rotwatch-forwarded")));
    for topic in ["events", "reports"] {
        open.produce(topic, [(Some("a"), &b"{}"[..])]);
    }
    open.await_records("dead-letters", 2);

    let letters = |action| {
        run(kafka.rotwatch("dead-letters", "dead-letters").args([action, "--format", "json"]), "").ok()
    };
    assert_eq!(letters("list").json().len(), 2);
    assert_eq!(letters("resend").json(), [json!({"sent": 2})]);
    open.await_records("dead-letters", 4);
    assert_contains(&run(kafka.rotwatch("forget", "forget").arg("sent"), "").ok().stdout, "reports: 1\n");

    for log in [score.log(), history.log(), trigger.log()] {
        assert_discreet(&log);
        assert_eq!(log.lines().find(|line| line.to_lowercase().contains("authorization failed")), None);
    }
    trigger.stop();
    score.stop();
    history.stop();
    api
}

/// ClickHouse's engine behind TLS and a password, with the documented grants of one user alone.
struct SecuredClickHouse<'a> {
    _server: Process,
    url: String,
    folder: &'a Path,
    deployment: &'a Deployment,
}

impl<'a> SecuredClickHouse<'a> {
    const PASSWORD: &'static str = "password-of-rot/watch@1";

    fn start(folder: &'a TempDir, deployment: &'a Deployment, user: &str) -> Self {
        let rows = table("docs/security.md", "Grants").into_iter().filter(|row| row[0] == user);
        let grants =
            String::from_iter(rows.map(|row| format!("<query>GRANT {} ON {}</query>", row[1], row[2])));
        let users = format!(
            "<clickhouse><users_config>users.xml</users_config><profiles><default/></profiles>\
             <users><default><password/><grants>{grants}</grants></default></users></clickhouse>"
        );
        let (folder, users) = (folder.path(), users.replace("<database>", &deployment.name));
        let data = format!("data?config-file={}", write(folder, "users.xml", &users));
        let mut server = Command::new(in_project("target/servers/clickhouse/bin/python"));
        server.arg(in_project("scripts/servers/clickhouse_https.py")).current_dir(folder);
        let mut server = Process::spawn(server.args([&data, "0", "server.pem", "rotwatch", Self::PASSWORD]));
        let port = server.until("ClickHouse to listen", |server| server.lines().pop());
        Self { _server: server, url: format!("https://127.0.0.1:{port}"), folder, deployment }
    }

    fn rotwatch(&self, subcommand: &str, role: &str) -> Command {
        let mut command = self.deployment.rotwatch(subcommand);
        command.args(["--roles", role]);
        self.secured(command)
    }

    fn secured(&self, mut command: Command) -> Command {
        command.current_dir(self.folder).envs([
            ("ROTWATCH_CLICKHOUSE__URL", &*self.url),
            ("ROTWATCH_CLICKHOUSE__USER", "rotwatch"),
            (
                "ROTWATCH_CLICKHOUSE__PASSWORD_FILE",
                &write(self.folder, "password", &format!("{}\n", Self::PASSWORD)),
            ),
            ("ROTWATCH_CLICKHOUSE__CA_FILE", "ca.pem"),
            ("RUST_LOG", "trace"),
        ]);
        command
    }

    fn sql(&self, query: &str) -> String {
        let ca = reqwest::Certificate::from_pem(&std::fs::read(self.folder.join("ca.pem")).unwrap()).unwrap();
        let client = reqwest::blocking::Client::builder().add_root_certificate(ca).build().unwrap();
        let request = client.post(format!("{}/?database={}", self.url, self.deployment.name));
        let request =
            request.header("X-ClickHouse-User", "rotwatch").header("X-ClickHouse-Key", Self::PASSWORD);
        request.body(query.to_owned()).send().unwrap().text().unwrap().trim().to_owned()
    }
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn clickhouse_works_over_https_with_a_password_and_only_the_documented_grants() {
    // For the engine, in case the other servers are someone else's.
    run(Command::new(in_project("scripts/stack")).arg("fetch"), "").ok();
    let (folder, deployment, expected) = (certificates(), Deployment::new(), replay_fixtures());
    let start = |user| SecuredClickHouse::start(&folder, &deployment, user);
    let finish = |daemon: Daemon| {
        let log = daemon.stop_for_log();
        assert_discreet(&log);
        assert_eq!(log.lines().find(|line| line.contains("ACCESS_DENIED")), None);
    };
    run(deployment.rotwatch("send").args(FIXTURES.map(fixture)), "").ok();

    let server = start("history, to migrate");
    bad_clickhouse_credentials_are_named(&server);
    finish(
        Daemon::spawn(server.rotwatch("serve", "history").env("ROTWATCH_HISTORY__RETENTION_DAYS", "7"))
            .ready(),
    );
    finish(Daemon::spawn(&mut server.rotwatch("serve", "history")).ready());
    drop(server);

    let server = start("score");
    assert_contains(&server.sql("SELECT count() FROM reports"), "ACCESS_DENIED");
    doctor(&mut server.rotwatch("doctor", "score")).ok();
    let score = Daemon::spawn(&mut server.rotwatch("serve", "score")).ready();
    deployment.await_reports(expected.len());
    finish(score);
    drop(server);

    let server = start("history");
    let history = Daemon::spawn(&mut server.rotwatch("serve", "history")).ready();
    let stored = || server.sql("SELECT count() FROM reports") == expected.len().to_string();
    eventually("history", || stored().then_some(()));
    finish(history);
    drop(server);

    // Here the credentials are in the URL.
    let server = start("api");
    let mut serve = server.rotwatch("serve", "api");
    serve.env_remove("ROTWATCH_CLICKHOUSE__USER").env_remove("ROTWATCH_CLICKHOUSE__PASSWORD_FILE");
    serve
        .env("ROTWATCH_CLICKHOUSE__URL", server.url.replace("//", "//rotwatch:password-of-rot%2Fwatch%401@"));
    let api = Daemon::spawn(&mut serve).ready();
    let paths = api.get("/openapi.json").1["paths"].as_object().unwrap().clone();
    let queries =
        paths.iter().filter(|(path, methods)| path.starts_with("/v1") && methods["get"].is_object());
    for (path, _) in queries {
        let (status, answer) = api.get(&path.replace("{id}", "coder-7"));
        assert_eq!(status, 200, "{path}: {answer}");
    }
    let check = json!({"name": "check_my_health", "arguments": {"token_count": 7}});
    let request = reqwest::blocking::Client::new().post(format!("{}/mcp", api.url));
    let request = request.header("accept", "application/json, text/event-stream");
    request
        .json(&json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": check}))
        .send()
        .unwrap();
    eventually("the call's record", || (server.sql("SELECT count() FROM mcp_calls") == "1").then_some(()));
    finish(api);
    assert_eq!(server.sql("SELECT uniqExact(instance) FROM service_stats"), "5");
    drop(server);

    let server = start("forget");
    let _score = Daemon::spawn(deployment.rotwatch("serve").args(["--roles", "score"])).ready();
    assert_discreet(&run(server.secured(deployment.rotwatch("forget")).arg("coder-7"), "").ok().stderr);
    assert_eq!(server.sql("SELECT count() FROM reports WHERE agent_id = 'coder-7'"), "0");
}

fn bad_clickhouse_credentials_are_named(server: &SecuredClickHouse) {
    let (stranger, wrong) = (certificates(), write(server.folder, "wrong", "password-of-no-one"));
    let other_ca = stranger.path().join("ca.pem");
    for (setting, value, cause, fix) in [
        ("PASSWORD_FILE", &*wrong, "Authentication failed", "clickhouse.password"),
        ("CA_FILE", other_ca.to_str().unwrap(), "certificate verify failed", "clickhouse.ca_file"),
        ("CA_FILE", "", "certificate verify failed", "clickhouse.ca_file"),
        ("CA_FILE", &wrong, "expected certificates", "PEM"),
        (
            "URL",
            &server.url.replace("127.0.0.1", "localhost"),
            "hostname mismatch",
            "a name that the certificate has",
        ),
        ("URL", &server.url.replace("https", "http"), "can't use ClickHouse", "https"),
    ] {
        let ran = doctor(
            server.rotwatch("doctor", "history").env(format!("ROTWATCH_CLICKHOUSE__{setting}"), value),
        );
        let (found, advised) = problem(&ran, "clickhouse");
        assert_contains(&found, cause);
        assert_contains(&advised, fix);
        assert_discreet(&(ran.stdout + &ran.stderr));
    }
}
