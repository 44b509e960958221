//! `serve` and `send` on the real broker and the real ClickHouse.

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value as Avro;
use serde_json::{Value, json};

use crate::support::*;

fn call(agent: &str, second: u32, tokens: u32) -> Value {
    json!({"type": "llm_call", "agent_id": agent, "timestamp": 1_772_355_600 + second, "model": "gpt-4o", "input_tokens": tokens})
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn sent_runs_give_the_reports_of_replay_on_the_topic_and_in_clickhouse() {
    let (deployment, expected) = (Deployment::new(), replay_fixtures());
    let daemon = deployment.serve().ready();
    run(deployment.rotwatch("send").args(FIXTURES.map(fixture)), "").ok();
    assert_same_reports(deployment.await_history(expected.len()), expected.clone());
    daemon.stop();

    let records = deployment.records("reports");
    assert_same_reports(records.iter().map(Record::json).collect(), expected.clone());
    let triggers = |report: &Value| {
        report["recommendations"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|advice| advice["trigger"] == true)
            .count()
    };
    for record in &records {
        assert_eq!(record.json()["agent_id"], str::from_utf8(&record.key).unwrap());
        assert_eq!(record.headers.contains_key("trigger"), triggers(&record.json()) > 0);
    }

    let all_triggers = expected.iter().map(triggers).sum::<usize>();
    assert_eq!(deployment.sql("SELECT count() FROM triggers WHERE reason != ''"), [all_triggers.to_string()]);
    assert_eq!(
        deployment.sql("SELECT agent_id, outcome, llm_calls, peak_tokens, compactions, overflows FROM closed_sessions ORDER BY 1"),
        ["billing-17\t\t4\t1200\t0\t0", "coder-7\tsuccess\t4\t160000\t1\t1"]
    );
    assert_eq!(
        deployment.sql("SELECT delay_seconds, tokens_freed, predicted_gain > 0, actual_gain > 0 FROM compactions WHERE agent_id = 'cc-1'"),
        ["10\t177821\t1\t1"]
    );
    assert_eq!(
        deployment.sql("SELECT counters['reports'], counters['triggers'] FROM service_stats ORDER BY recorded_at DESC LIMIT 1"),
        [format!("{}\t{all_triggers}", expected.len())]
    );
    let text = |record: Record| String::from_utf8_lossy(&record.value.unwrap_or_default()).into_owned();
    for topic in ["events", "state", "reports"] {
        assert!(
            deployment.records(topic).into_iter().map(text).all(|text| !text.contains("unit_price")),
            "{topic}"
        );
    }
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn stopping_half_way_changes_no_report() {
    let (deployment, events) = (Deployment::new(), std::fs::read_to_string(fixture("events.jsonl")).unwrap());
    let mut sent = String::new();
    // The first stop parts an event from its resend, and the second a trigger from its compaction.
    for (from, to) in [(0, 5), (5, 15), (15, usize::MAX)] {
        let part: String = events.split_inclusive('\n').take(to).skip(from).collect();
        let daemon = deployment.serve().ready();
        deployment.send(&part);
        sent += &part;
        deployment.await_history(replay(&sent).len());
        daemon.stop();
    }
    assert_same_reports(deployment.await_reports(0), replay(&events));
    assert_same_reports(deployment.await_history(0), replay(&events));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn avro_in_and_out_gives_the_same_reports() {
    let (deployment, expected) = (Deployment::new(), replay_fixtures());
    run(deployment.rotwatch("send").args(["--encoding", "avro"]).args(FIXTURES.map(fixture)), "").ok();
    let _daemon = Daemon::spawn(deployment.rotwatch("serve").env("ROTWATCH_KAFKA__OUTPUT_FORMAT", "avro"));
    assert_same_reports(deployment.await_history(expected.len()), expected.clone());

    let read = |topic: &str, schema: &str| {
        let schema = Schema::parse_str(schema).unwrap();
        let reader = GenericDatumReader::builder(&schema).build().unwrap();
        let decode = |record: Record| reader.read_value(&mut &record.value.unwrap()[10..]).unwrap();
        Vec::from_iter(
            deployment
                .records(topic)
                .into_iter()
                .map(decode)
                .map(|avro: Avro| Value::try_from(avro).unwrap()),
        )
    };
    assert!(
        read("events", include_str!("../../schemas/avro/event.avsc"))
            .iter()
            .any(|event| event["input_tokens"] == 198_500)
    );
    let scores = |reports: &[Value]| {
        Vec::from_iter(
            reports
                .iter()
                .map(|report| json!({"report_id": report["report_id"], "score": report["health_score"]})),
        )
    };
    assert_same_reports(
        scores(&read("reports", include_str!("../../schemas/avro/report.avsc"))),
        scores(&expected),
    );
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn an_unreadable_record_is_set_aside_and_its_neighbours_are_scored() {
    let deployment = Deployment::new();
    let _daemon =
        Daemon::spawn(deployment.rotwatch("serve").env("ROTWATCH_KAFKA__DEAD_LETTER_TEXT", "true")).ready();
    let good = [call("a", 1, 1000), call("a", 2, 2000)];
    let huge = vec![b'x'; 3_000_000];
    let bad: [(&[u8], &str); 5] = [
        (b"{\"type\":", "not valid JSON"),
        (br#"{"type":"llm_call","agent_id":"a","input_tokens":-1}"#, "input_tokens: expected a whole number"),
        (
            br#"{"type":"llm_call","agent_id":"a","input_tokens":1,"timestamp":"9999-12-31T00:00:00Z"}"#,
            "timestamp: ",
        ),
        (b"\xc3\x01not our schema", "unknown Avro schema"),
        (&huge, "expected a JSON object"),
    ];
    let [first, last] = good.each_ref().map(Value::to_string);
    let values = [first.as_bytes()].into_iter().chain(bad.map(|(value, _)| value)).chain([last.as_bytes()]);
    deployment.produce("events", values.map(|value| (Some("a"), value)));

    assert_same_reports(deployment.await_reports(2), replay(&lines(&good)));
    let (letters, events) =
        (deployment.await_records("dead-letters", bad.len()), deployment.records("events"));
    assert_eq!(letters.len(), bad.len());
    for (letter, (value, cause)) in letters.iter().zip(bad) {
        let origin = events.iter().find(|event| event.value.as_deref() == Some(value)).unwrap();
        assert_contains(&letter.headers["rotwatch-cause"], cause);
        assert_eq!(letter.headers["rotwatch-origin-topic"], deployment.topic("events"));
        assert_eq!(letter.headers["rotwatch-origin-partition"], origin.partition.to_string());
        assert_eq!(letter.headers["rotwatch-origin-offset"], origin.offset.to_string());
        assert_eq!(letter.value == origin.value, !letter.headers.contains_key("rotwatch-cut-from"));
    }
    assert_eq!(letters[4].headers["rotwatch-cut-from"], "3000000");
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn other_partitioners_and_missing_keys_do_not_split_an_agent() {
    let deployment = Deployment::new();
    let daemon = deployment.serve().ready();
    let agents = Vec::from_iter((0..20).map(|number| format!("agent-{number}")));
    let round = |second: u32| Vec::from_iter(agents.iter().map(|agent| call(agent, second, second * 1000)));
    for second in 1..=3 {
        let values = Vec::from_iter(round(second).iter().map(Value::to_string));
        match second {
            1 => deployment.produce(
                "events",
                agents.iter().zip(&values).map(|(key, value)| (Some(&**key), value.as_bytes())),
            ),
            2 => deployment.produce("events", values.iter().map(|value| (None, value.as_bytes()))),
            _ => assert_eq!(
                daemon.post("/v1/events", values.join("\n")),
                (200, json!({"accepted": 20, "rejected": 0}))
            ),
        }
        deployment.await_reports(agents.len() * second as usize);
    }
    assert_same_reports(deployment.await_reports(0), replay(&lines(&[1, 2, 3].map(round).concat())));
    let forwarded = deployment
        .records("events")
        .into_iter()
        .filter(|event| event.headers.contains_key("rotwatch-forwarded"));
    let seconds =
        Vec::from_iter(forwarded.map(|event| event.json()["input_tokens"].as_u64().unwrap() / 1000));
    assert!(seconds.contains(&1) && seconds.contains(&2) && !seconds.contains(&3), "{seconds:?}");
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn an_idle_agent_is_closed_once_and_its_state_erased() {
    let deployment = Deployment::new();
    let daemon =
        Daemon::spawn(deployment.rotwatch("serve").env("ROTWATCH_SCORING__IDLE_SECONDS", "2")).ready();
    deployment.send(&lines([&call("a", 1, 1000)]));
    deployment.await_history(2);
    daemon.stop();
    Daemon::spawn(deployment.rotwatch("serve").env("ROTWATCH_SCORING__IDLE_SECONDS", "2")).ready().stop();

    let causes = Vec::from_iter(deployment.await_reports(0).iter().map(|report| report["cause"].clone()));
    assert_eq!(causes, ["llm_call", "expired"]);
    assert_eq!(deployment.sql("SELECT agent_id, expired, llm_calls FROM closed_sessions"), ["a\ttrue\t1"]);
    let latest = std::collections::BTreeMap::from_iter(
        deployment.records("state").into_iter().map(|record| (record.key, record.value)),
    );
    assert_eq!(
        Vec::from_iter(latest.iter().filter(|(_, value)| value.is_some()).map(|(key, _)| &key[..])),
        [b"checkpoint"]
    );
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn topics_that_would_lose_data_are_refused_with_the_remedy() {
    for (suffix, partitions, policy, remedy) in [
        ("state", Deployment::PARTITIONS, "delete", "set it to compact"),
        ("state", 1, "compact", "they must match"),
        ("events", 2, "compact", "set cleanup.policy=delete"),
    ] {
        let deployment = Deployment::new();
        deployment.create_topic(suffix, partitions, &[("cleanup.policy", policy)]);
        assert_contains(
            &Daemon::spawn(deployment.rotwatch("serve").args(["--roles", "score"])).failure(),
            remedy,
        );
    }
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn instances_migrate_at_once_and_retention_follows_its_setting() {
    let deployment = Deployment::new();
    let historian = |days: &str| {
        Daemon::spawn(
            deployment
                .rotwatch("serve")
                .args(["--roles", "history"])
                .env("ROTWATCH_HISTORY__RETENTION_DAYS", days),
        )
    };
    let ttl = || {
        deployment.sql("SELECT engine_full FROM system.tables WHERE database = currentDatabase() AND name = 'report_log'").concat()
    };
    ["30"; 4].map(historian).map(Daemon::ready).into_iter().for_each(Daemon::stop);
    assert_eq!(deployment.sql("SELECT version FROM schema_migrations FINAL ORDER BY version"), ["1", "2"]);
    assert_contains(&ttl(), "toIntervalDay(30)");

    deployment.sql("INSERT INTO report_log (recorded_at, report_id) SELECT now() - toIntervalDay(age), toString(age) FROM (SELECT arrayJoin([1, 10]) AS age)");
    historian("3").ready().stop();
    eventually("old reports to go", || {
        (deployment.sql("SELECT report_id FROM reports") == ["1"]).then_some(())
    });

    deployment.sql("INSERT INTO schema_migrations (version) SELECT 99");
    assert_contains(&historian("3").failure(), "schema version 99");
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn the_demo_runs_on_kafka_too() {
    let deployment = Deployment::new();
    let demo = Daemon::spawn(&mut deployment.rotwatch("demo")).ready();
    let obeyed = || {
        deployment
            .try_sql("SELECT 1 FROM compactions WHERE recommendation_id != ''")
            .ok()
            .filter(|rows| !rows.is_empty())
    };
    eventually("an agent to obey a trigger", obeyed);
    demo.stop();
}
