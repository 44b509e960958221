//! Avro with a Schema Registry, and in files. Confluent's side is in `tests/clients/confluent.py`.

mod registries;

use std::process::Command;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use crate::site::client;
use crate::support::*;
use registries::{Apicurio, Loopback, Mood, PASSWORD, TOKEN};

const EVENT_SCHEMA: &str = include_str!("../../../schemas/avro/event.avsc");
const REPORT_SCHEMA: &str = include_str!("../../../schemas/avro/report.avsc");
/// Its partition isn't that of the agent `held`.
const ELSEWHERE: &str = "elsewhere";

/// Events of most types, each in a form that Avro can hold.
fn sample() -> Vec<Value> {
    let bodies = [
        json!({"type": "task_started", "task_id": "t", "description": "Mend the invoice totals", "labels": {"team": "é"}}),
        json!({"type": "chunk", "chunk_id": "c1", "text": "Invoices are summed in cents.", "relevance": 0.7, "modified_at": "2026-02-01T00:00:00.250Z"}),
        json!({"type": "chunk", "chunk_id": "c2", "tokens": 60_000, "kind": "document", "derived_from": ["c1"]}),
        json!({"type": "llm_call", "model": "gpt-4o", "input_tokens": 70_000, "output_tokens": 300}),
        json!({"type": "tool_call", "tool": "read", "call_id": "r", "arguments": "{\"path\": \"a.py\"}", "result": "total = 0", "error": true}),
        json!({"type": "chunk_flagged", "chunk_id": "c1"}),
        json!({"type": "llm_call", "model": "gpt-4o", "input_tokens": 126_000}),
        json!({"type": "chunks_removed", "chunk_ids": ["c1"]}),
        json!({"type": "compacted", "tokens_after": 9000}),
        json!({"type": "llm_call", "model": "gpt-4o", "input_tokens": 9500}),
    ];
    let events = ["a", "b", "c"].into_iter().flat_map(|agent| {
        bodies.iter().enumerate().map(move |(second, body)| {
            let mut event = body.clone();
            event["agent_id"] = agent.into();
            event["timestamp"] = format!("2026-03-01T09:00:{second:02}.125Z").into();
            event
        })
    });
    events.collect()
}

fn call(agent: &str, number: u32) -> Value {
    json!({"type": "llm_call", "agent_id": agent, "timestamp": 1_772_355_600 + number, "model": "gpt-4o", "input_tokens": number * 40_000})
}

fn confluent(deployment: &Deployment, registry: &Value, arguments: &[&str], input: &str) -> Vec<Value> {
    let mut command = client("confluent.py");
    command.args(arguments).env("BROKERS", &deployment.brokers).env("REGISTRY", registry.to_string());
    run(&mut command, input).ok().json()
}

/// Avro has a null where JSON leaves a field out.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let given = fields.into_iter().filter(|(_, value)| !value.is_null());
            given.map(|(name, value)| (name, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn with_registry(mut command: Command, url: &str, settings: &[(&str, &str)]) -> Command {
    for (key, value) in [("URL", url)].iter().chain(settings) {
        command.env(format!("ROTWATCH_SCHEMA_REGISTRY__{key}"), value);
    }
    command
}

#[track_caller]
fn await_cause(daemon: &Daemon, part: &str, cause: &str) {
    daemon.await_part(part, "stalled", cause);
    assert_contains(&daemon.log(), cause);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn an_outage_holds_only_the_partitions_that_need_the_registry_and_loses_nothing() {
    let (deployment, registry) = (Deployment::new(), Loopback::start());
    let ours =
        |subcommand| with_registry(deployment.rotwatch(subcommand), &registry.url, &[("TOKEN", TOKEN)]);
    let send =
        |encoding, event: &Value| run(ours("send").args(["--encoding", encoding, "-"]), lines([event])).ok();
    let mut events = Vec::from_iter((1..=4).map(|number| call("held", number)));
    ["json", "avro", "json", "avro"]
        .into_iter()
        .zip(&events)
        .for_each(|(encoding, event)| _ = send(encoding, event));

    registry.set(Mood::Failing);
    let daemon = Daemon::spawn(&mut ours("serve"));
    for (number, (mood, cause)) in (1..).zip([
        (Mood::Failing, "500 Internal Server Error: Error in the backend data store"),
        (Mood::NotFound, "404 Not Found. Check schema_registry.url"),
        (Mood::RefusingAll, "401 Unauthorized. Check schema_registry.user and password"),
        (Mood::Silent, "can't reach the schema registry"),
    ]) {
        registry.set(mood);
        await_cause(&daemon, "score.0", cause);
        assert_eq!((daemon.get("/readyz").0, daemon.get("/healthz").0), (503, 200));
        events.push(call(ELSEWHERE, number));
        send("json", &call(ELSEWHERE, number));
        let reports = deployment.await_reports(1 + number as usize);
        assert_eq!(reports.iter().filter(|report| report["agent_id"] == "held").count(), 1);
    }
    // Nothing past the held event was committed, so a restart loses nothing either.
    registry.set(Mood::Failing);
    daemon.stop();
    let daemon = Daemon::spawn(&mut ours("serve"));
    await_cause(&daemon, "score.0", "500");
    registry.set(Mood::Up);
    let daemon = daemon.ready();
    assert_same_reports(deployment.await_reports(events.len()), replay(&lines(&events)));
    assert_eq!((registry.look_ups(), deployment.records("dead-letters").len()), (1, 0));
    assert!(!daemon.log().contains(TOKEN));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn readers_of_reports_wait_for_the_registry_and_commit_nothing_unread() {
    let (deployment, registry, folder) = (Deployment::new(), Loopback::start(), tempfile::tempdir().unwrap());
    let ours =
        |subcommand| with_registry(deployment.rotwatch(subcommand), &registry.url, &[("TOKEN", TOKEN)]);
    let scorer =
        Daemon::spawn(ours("serve").args(["--roles", "score"]).env("ROTWATCH_KAFKA__OUTPUT_FORMAT", "avro"));
    let _scorer = scorer.ready();
    registry.set(Mood::Failing);
    let mut events = [1, 2, 3].map(|number| call("held", number));
    // A trigger from long ago would have expired.
    events[2]["timestamp"] = UNIX_EPOCH.elapsed().unwrap().as_secs().into();
    let events = lines(&events);
    deployment.send(&events);
    deployment.await_records("reports", 3);
    // A report that needs no registry, in another partition, gives the readers cause to commit.
    let free = replay(&lines([&call(ELSEWHERE, 1)]));
    let held_in = deployment.records("reports")[0].partition;
    deployment.produce("reports", [(Some(ELSEWHERE), free[0].to_string().as_bytes())]);
    assert!(deployment.records("reports").iter().any(|record| record.partition != held_in));

    let history = || Daemon::spawn(ours("serve").args(["--roles", "history"]));
    let first = history();
    await_cause(&first, "history", "500");
    assert_same_reports(deployment.await_history(1), free.clone());
    first.stop();
    let second = history();
    let mut trigger = crate::trigger::Process::spawn(
        ours("trigger").current_dir(&folder).args(["--format", "json", "--", "true"]),
    );
    await_cause(&second, "history", "500");
    trigger.until("it to wait", |trigger| trigger.log().contains("500 Internal Server Error").then_some(()));

    registry.set(Mood::Up);
    let expected = [free, replay(&events)].concat();
    eventually("the held reports", || {
        let stored = deployment.await_history(expected.len());
        expected.iter().all(|report| stored.contains(report)).then_some(())
    });
    trigger.notice("held", "applied");
    assert!(deployment.records("dead-letters").is_empty());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn where_we_may_not_register_we_wait_for_someone_who_may() {
    let (registry, event) = (Loopback::start(), lines([&call("a", 1)]));
    for (mood, auto_register, cause) in
        [(Mood::ReadOnly, "true", "won't let us"), (Mood::Up, "false", "is off")]
    {
        let (deployment, settings) =
            (Deployment::new(), [("TOKEN", TOKEN), ("AUTO_REGISTER", auto_register)]);
        let ours = |subcommand| with_registry(deployment.rotwatch(subcommand), &registry.url, &settings);
        let subject = |topic| format!("{}-value", deployment.topic(topic));
        registry.set(mood);
        let send = || run(ours("send").args(["--encoding", "avro", "-"]), &event);
        assert_contains(
            &send().error(),
            &format!("event.avsc registered under the subject {}", subject("events")),
        );
        registry.add(&subject("events"), json!({"schema": EVENT_SCHEMA}));
        send().ok();

        let daemon = Daemon::spawn(ours("serve").env("ROTWATCH_KAFKA__OUTPUT_FORMAT", "avro"));
        await_cause(&daemon, "score.0", cause);
        let id = registry.add(&subject("reports"), json!({"schema": REPORT_SCHEMA}));
        assert_same_reports(deployment.await_history(1), replay(&event));
        assert_eq!(deployment.records("reports")[0].value.as_ref().unwrap()[..5], [0, 0, 0, 0, id as u8]);
    }
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn what_no_wait_would_mend_is_a_dead_letter() {
    let (deployment, registry, event) = (Deployment::new(), Loopback::start(), call("a", 1).to_string());
    let gone = json!([{"name": "Gone", "subject": "gone", "version": 1}]);
    let cases = [
        (json!({"schema": EVENT_SCHEMA}), "not valid Avro"),
        (json!({"schema": "{\"type\": \"novelty\"}"}), "schema can't be read"),
        (json!({"schema": "\"Gone\"", "references": gone}), "version 1 of gone"),
        (json!({"schema": "syntax = \"proto3\";", "schemaType": "PROTOBUF"}), "send Avro or JSON"),
        (json!({"schema": "{}", "schemaType": "JSON"}), ""),
    ];
    let framed = |(schema, _): &(Value, _)| {
        [&[0], &registry.add("s", schema.clone()).to_be_bytes()[..], event.as_bytes()].concat()
    };
    let values = cases.each_ref().map(framed);
    let url = registry.url.replace("://", &format!("://ann:{PASSWORD}@"));
    let daemon = Daemon::spawn(&mut with_registry(deployment.rotwatch("serve"), &url, &[])).ready();
    deployment.produce("events", values.iter().map(|value| (Some("a"), &value[..])));
    assert_same_reports(deployment.await_reports(1), replay(&event));
    for (letter, (_, cause)) in deployment.await_records("dead-letters", 4).iter().zip(cases) {
        assert_contains(&letter.headers["rotwatch-cause"], cause);
    }
    assert!(!daemon.log().contains(PASSWORD));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn dead_letters_leave_text_out_and_resend_says_what_it_can_t_send() {
    let deployment = Deployment::new();
    let serve = |agents| {
        let settings = [("ROTWATCH_LIMITS__AGENTS", agents)];
        Daemon::spawn(deployment.rotwatch("serve").envs(settings)).ready()
    };
    let daemon = serve("1");
    let first = lines([&call("a", 1)]);
    deployment.send(&first);
    deployment.await_reports(1);
    let refused = json!({"type": "chunk", "agent_id": "a", "session_id": "2", "timestamp": 1_772_355_600, "chunk_id": "c", "text": "the secret plan"});
    let bad = [
        refused.to_string(),
        r#"{"type": "chunk", "agent_id": "a", "chunk_id": "c", "tokens": "secret"}"#.into(),
        "secret".repeat(200_000),
    ];
    deployment.produce("events", bad.iter().map(|value| (Some("a"), value.as_bytes())));
    deployment.produce("reports", [(Some("a"), &br#"{"schema_version": "secret"}"#[..])]);
    let letters = deployment.await_records("dead-letters", 4);
    let listed = run(deployment.rotwatch("dead-letters").args(["list", "--format", "json"]), "").ok();
    assert!(letters.iter().all(|letter| letter.value.is_none() && !format!("{letter:?}").contains("secret")));
    assert_contains(&listed.stdout, "tokens: expected a whole number");
    assert!(letters.iter().any(|letter| letter.headers["rotwatch-text-left-out"] == "1200000"));
    daemon.stop();

    let _daemon = serve("2");
    let resent = run(deployment.rotwatch("dead-letters").arg("resend"), "").ok();
    assert_eq!((resent.stdout.trim(), resent.stderr.matches("too large").count()), ("Sent again: 3", 1));
    let mut last = call("a", 2);
    last["session_id"] = "2".into();
    deployment.send(&lines([&last]));
    let expected = replay(&(first + &lines([&refused, &last])));
    assert_same_reports(deployment.await_history(expected.len()), expected);
}

mod third_party {
    use super::*;

    #[test]
    #[ignore = "needs other programs: run scripts/test --all"]
    fn confluent_s_serializers_and_ours_understand_each_other_through_apicurio() {
        let (deployment, apicurio, events) = (Deployment::new(), Apicurio::start(), lines(&sample()));
        let (certificate, expected) = (apicurio.certificate.to_str().unwrap(), replay(&events));
        let ours = |subcommand| {
            with_registry(deployment.rotwatch(subcommand), &apicurio.url, &[("CA_FILE", certificate)])
        };
        let settings = json!({"url": apicurio.url, "ssl.ca.location": certificate});
        let read = |topic, count: usize| {
            confluent(&deployment, &settings, &["consume", &deployment.topic(topic), &count.to_string()], "")
        };

        let mut untrusting = with_registry(deployment.rotwatch("send"), &apicurio.url, &[]);
        assert_contains(
            &run(untrusting.args(["--encoding", "avro", "-"]), &events).error(),
            "schema_registry.ca_file",
        );

        // Our events and reports through their deserializer, and their events through us.
        let sent = lines(&[call("sent", 1), call("sent", 2)]);
        // Apicurio's first answer can take longer than `send` waits.
        eventually("the events to be sent", || {
            run(ours("send").args(["--encoding", "avro", "-"]), &sent).success.then_some(())
        });
        assert_eq!(replay(&lines(&read("events", 2))), replay(&sent));
        confluent(&deployment, &settings, &["produce", &deployment.topic("events"), "prefix"], &events);
        let daemon = Daemon::spawn(ours("serve").env("ROTWATCH_KAFKA__OUTPUT_FORMAT", "avro")).ready();
        let expected = [expected, replay(&sent)].concat();
        assert_same_reports(deployment.await_history(expected.len()), expected.clone());
        let [found, wanted] = [read("reports", expected.len()), expected]
            .map(|all| all.into_iter().map(without_nulls).collect());
        assert_same_reports(found, wanted);

        let strangers: [&[u8]; 3] =
            [b"\0\0\x01\0\0datum", b"\0\xff\xff\xff\xffdatum", b"\x010123456789abcdefdatum"];
        deployment.produce("events", strangers.map(|value| (Some("a"), value)));
        for letter in deployment.await_records("dead-letters", strangers.len()) {
            assert_contains(&letter.headers["rotwatch-cause"], "has no schema with id");
        }
        daemon.stop();

        // The schema is there now, so it needn't be registered.
        let mut again = ours("serve");
        again
            .env("ROTWATCH_KAFKA__OUTPUT_FORMAT", "avro")
            .env("ROTWATCH_SCHEMA_REGISTRY__AUTO_REGISTER", "false");
        Daemon::spawn(&mut again).ready().stop();
    }

    #[test]
    #[ignore = "needs other programs: run scripts/test --all"]
    fn guids_in_headers_are_read_and_their_dead_letters_can_be_resent() {
        let (deployment, registry, events) = (Deployment::new(), Loopback::start(), sample());
        let settings = json!({"url": registry.url, "basic.auth.user.info": format!("ann:{PASSWORD}")});
        let unaware = deployment.serve().ready();
        confluent(
            &deployment,
            &settings,
            &["produce", &deployment.topic("events"), "header"],
            &lines(&events),
        );
        assert!(
            deployment.records("events").iter().all(|event| event.headers.contains_key("__value_schema_id"))
        );
        for letter in deployment.await_records("dead-letters", events.len()) {
            assert_contains(&letter.headers["rotwatch-cause"], "set schema_registry.url");
        }
        unaware.stop();

        let credentials = [("USER", "ann"), ("PASSWORD", PASSWORD)];
        let _daemon =
            Daemon::spawn(&mut with_registry(deployment.rotwatch("serve"), &registry.url, &credentials));
        run(deployment.rotwatch("dead-letters").arg("resend"), "").ok();
        let expected = replay(&lines(&events));
        assert_same_reports(deployment.await_reports(expected.len()), expected);
    }

    #[test]
    #[ignore = "needs other programs: run scripts/test --all"]
    fn fastavro_s_files_replay_plan_and_send_as_their_json_does() {
        let (deployment, folder, events) =
            (Deployment::new(), tempfile::tempdir().unwrap(), lines(&sample()));
        let (file, expected) = (folder.path().join("run.avro"), replay(&events));
        for codec in ["null", "deflate", "snappy", "zstandard"] {
            run(client("confluent.py").arg("save").arg(&file).arg(codec), &events).ok();
            assert_eq!(
                run(rotwatch().args(["replay", "--format", "json"]).arg(folder.path()), "").ok().json(),
                expected
            );
        }
        let plan = |input: &[u8]| run(rotwatch().args(["plan", "-", "--free", "100"]), input).ok().stdout;
        let bytes = std::fs::read(&file).unwrap();
        assert_eq!(plan(&bytes), plan(events.as_bytes()));
        let cut = run(rotwatch().args(["replay", "-"]), &bytes[..bytes.len() - 20]);
        assert_contains(&cut.error(), "the file ends inside a block");

        let _daemon = deployment.serve().ready();
        run(deployment.rotwatch("send").arg(&file), "").ok();
        assert_same_reports(deployment.await_reports(expected.len()), expected);
    }
}
