//! The `normalize` role on the real broker.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::Value;

use super::{as_json, as_protobuf, call};
use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(30);

fn instance(deployment: &Deployment, name: &str, arguments: &[&str]) -> Daemon {
    let mut serve = deployment.rotwatch("serve");
    serve.args(arguments).env("ROTWATCH_INSTANCE", name);
    serve.env("ROTWATCH_OTLP__TOPICS", format!("{},{}", deployment.topic("spans"), deployment.topic("logs")));
    Daemon::spawn(&mut serve).ready()
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn topics_are_taken_up_as_they_appear_and_bad_records_become_dead_letters() {
    let deployment = Deployment::new();
    let daemon = instance(&deployment, "only", &[]);
    let observer: BaseConsumer = deployment.client().create().unwrap();
    let listed = observer.fetch_metadata(None, TIMEOUT).unwrap();
    assert!(!listed.topics().iter().any(|topic| topic.name() == deployment.topic("spans")));

    deployment.create_topic("spans", 1, &[]);
    let records = [
        as_protobuf(&[call("a", 1, 100), call("b", 2, 200), call("c", 3, 300)]),
        b"noise".into(),
        as_json(&[call("a", 4, -1), call("b", 5, 500)]),
        as_json(&[call("a", 1, 100)]),
        as_protobuf(&[call("a", 6, 600)]),
    ];
    deployment.produce("spans", records.iter().map(|record| (None, record.as_slice())));
    deployment.await_reports(5);
    deployment.create_topic("logs", 1, &[]);
    let log = r#"{"resourceLogs": [{"scopeLogs": [{"logRecords": [{"eventName": "gemini_cli.api_response", "attributes": [
        {"key": "session.id", "value": {"stringValue": "d"}}, {"key": "input_token_count", "value": {"intValue": 700}}]}]}]}]}"#;
    deployment.produce("logs", [(None, log.as_bytes())]);

    let size =
        |report: &Value| format!("{} {}", report["agent_id"].as_str().unwrap(), report["context"]["tokens"]);
    let mut sizes = Vec::from_iter(deployment.await_reports(6).iter().map(size));
    sizes.sort();
    assert_eq!(sizes, ["a 100", "a 600", "b 200", "b 500", "c 300", "d 700"]);
    let letters = deployment.records("dead-letters");
    assert_eq!(
        Vec::from_iter(letters.iter().map(|letter| &letter.headers["rotwatch-origin-offset"])),
        ["1", "2"]
    );
    assert_eq!(letters[0].headers["rotwatch-origin-topic"], deployment.topic("spans"));
    assert_contains(&letters[1].headers["rotwatch-cause"], "1 of its 3 entries were left out");
    let counters = &daemon.get("/v1/stats").1["counters"];
    assert_eq!([&counters["unrelated"], &counters["dead_letters"], &counters["forwarded"]], [4, 2, 0]);

    // Only what was left out is tried again. It is as bad as before, so nothing else is written.
    let events = deployment.records("events").len();
    let mut resend = deployment.rotwatch("dead-letters");
    resend.arg("resend").env("ROTWATCH_OTLP__TOPICS", deployment.topic("spans"));
    assert_eq!(run(&mut resend, "").ok().stdout.trim(), "Sent again: 2");
    assert_eq!(deployment.await_records("dead-letters", 4)[3].headers, letters[1].headers);
    assert_eq!(
        (deployment.records("events").len(), deployment.records("spans").len()),
        (events, records.len())
    );
    daemon.stop();
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn spans_that_are_read_again_after_a_lost_offset_give_no_second_report() {
    let deployment = Deployment::new();
    deployment.create_topic("spans", 1, &[]);
    let send = |numbers: Range<u64>| {
        let records = Vec::from_iter(numbers.map(|n| as_protobuf(&[call("a", n, 100 * n as i64)])));
        deployment.produce("spans", records.iter().map(|record| (None, record.as_slice())));
    };
    let daemon = instance(&deployment, "only", &[]);
    send(1..50);
    deployment.await_reports(49);
    daemon.stop();
    let group: BaseConsumer =
        deployment.client().set("group.id", deployment.topic("normalize")).create().unwrap();
    let mut earlier = TopicPartitionList::new();
    earlier.add_partition_offset(&deployment.topic("spans"), 0, Offset::Offset(10)).unwrap();
    eventually("the group to empty", || group.commit(&earlier, CommitMode::Sync).ok());

    let _daemon = instance(&deployment, "only", &[]);
    send(50..51);
    let sizes = eventually("the last report", || {
        let size = |report: &Value| report["context"]["tokens"].as_u64().unwrap() / 100;
        Some(Vec::from_iter(deployment.await_reports(50).iter().map(size)))
            .filter(|sizes| sizes.contains(&50))
    });
    assert_eq!(sizes, Vec::from_iter(1..51));
    let spans = |record: &Record| record.json()["spans"].as_array().map_or(0, Vec::len);
    assert_eq!(deployment.records("events").iter().map(spans).sum::<usize>(), 50 + 39);
}

/// The events topic is read directly, since the linker would hide a repeat.
#[test]
#[ignore = "needs servers: run scripts/test"]
fn a_zombie_a_kill_and_rebalances_lose_and_repeat_no_span() {
    let deployment = Deployment::new();
    deployment.create_topic("spans", 4, &[]);
    deployment.create_topic("events", Deployment::PARTITIONS, &[]);
    let start = |name| instance(&deployment, name, &["--roles", "normalize"]);
    let mut sent = 0;
    let mut send = || {
        let records = Vec::from_iter((0..8).map(|record| {
            let calls =
                Vec::from_iter((0..25).map(|agent| call(&format!("agent-{agent}"), sent + agent + 1, 100)));
            sent += 25;
            (sent.to_string(), if record % 2 == 0 { as_protobuf(&calls) } else { as_json(&calls) })
        }));
        deployment
            .produce("spans", records.iter().map(|(key, record)| (Some(key.as_str()), record.as_slice())));
    };
    let readers = ["read_committed", "read_uncommitted"]
        .map(|level| deployment.client().set("isolation.level", level).create::<BaseConsumer>().unwrap());
    let has_open_transaction = || {
        let end = |reader: &BaseConsumer| {
            let of = |partition| reader.fetch_watermarks(&deployment.topic("events"), partition, TIMEOUT);
            (0..Deployment::PARTITIONS).map(|partition| of(partition).unwrap().1).sum::<i64>()
        };
        end(&readers[1]) > end(&readers[0])
    };
    let mut freeze_in_a_transaction = |daemon: &Daemon| {
        eventually("an open transaction", || {
            send();
            (0..500).find(|_| has_open_transaction())?;
            daemon.signal("STOP");
            // A commit that was on its way still lands.
            std::thread::sleep(Duration::from_millis(300));
            has_open_transaction().then_some(()).or_else(|| {
                daemon.signal("CONT");
                None
            })
        });
    };

    let killed = start("first");
    freeze_in_a_transaction(&killed);
    drop(killed);
    let zombie = start("first");
    eventually("the dead transaction's end", || (!has_open_transaction()).then_some(()));
    freeze_in_a_transaction(&zombie);
    let second = start("second");
    send();
    eventually("the zombie's transaction to end", || (!has_open_transaction()).then_some(()));
    zombie.signal("CONT");
    let third = start("third");
    for leaver in [second, third] {
        (0..5).for_each(|_| send());
        leaver.stop();
    }
    send();

    let ids = || {
        let records = deployment.records("events");
        let spans = records.iter().flat_map(|record| record.json()["spans"].as_array().unwrap().clone());
        Vec::from_iter(spans.map(|span| span["id"].to_string()))
    };
    eventually("every span", || (BTreeSet::from_iter(ids()).len() as u64 == sent).then_some(()));
    zombie.stop();
    assert_eq!(ids().len() as u64, sent);
}
