//! Topics and offsets that someone has changed. Each case recovers, or stops with cause and remedy.

mod grow;

use std::time::Duration;

use rdkafka::admin::NewPartitions;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};

use crate::support::*;

fn calls(seconds: std::ops::Range<u32>) -> String {
    let call = |second: u32| json!({"type": "llm_call", "agent_id": "a", "timestamp": 1_772_355_600 + second, "input_tokens": 1000 + second});
    lines(&Vec::from_iter(seconds.map(call)))
}

fn scorer(deployment: &Deployment) -> std::process::Command {
    let mut serve = deployment.rotwatch("serve");
    serve.args(["--roles", "score"]).env_remove("ROTWATCH_CLICKHOUSE__URL");
    serve
}

fn start(deployment: &Deployment) -> Daemon {
    Daemon::spawn(&mut scorer(deployment))
}

/// A deployment that has scored three calls and stopped, and the partition that they were in.
fn stopped() -> (Deployment, i32) {
    let deployment = Deployment::new();
    let daemon = start(&deployment).ready();
    deployment.send(&calls(0..3));
    deployment.await_reports(3);
    daemon.stop();
    let partition = deployment.records("events")[0].partition;
    (deployment, partition)
}

fn place(deployment: &Deployment, partition: i32, offset: i64) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(&deployment.topic("events"), partition, Offset::Offset(offset)).unwrap();
    list
}

fn delete_topic(deployment: &Deployment, suffix: &str) {
    let topic = deployment.topic(suffix);
    let deleted = deployment.admin(async |admin, options| admin.delete_topics(&[&topic], options).await);
    deleted.unwrap().remove(0).unwrap();
}

fn add_partitions(deployment: &Deployment, suffix: &str, partitions: usize) {
    let topic = deployment.topic(suffix);
    let more = NewPartitions::new(&topic, partitions);
    let added = deployment.admin(async |admin, options| admin.create_partitions([&more], options).await);
    added.unwrap().remove(0).unwrap();
}

fn delete_group(deployment: &Deployment) {
    let group = deployment.topic("score");
    eventually("the group to empty", || {
        deployment
            .admin(async |admin, options| admin.delete_groups(&[&group], options).await)
            .unwrap()
            .remove(0)
            .ok()
    });
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn state_that_kafka_has_compacted_restores_whole() {
    let deployment = Deployment::new();
    let eager = [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0")];
    deployment.create_topic("state", Deployment::PARTITIONS, &eager);
    let (daemon, events) =
        (start(&deployment).ready(), std::fs::read_to_string(fixture("events.jsonl")).unwrap());
    let (first, rest) = events.split_at(events.match_indices('\n').nth(12).unwrap().0 + 1);
    let heads = || {
        deployment
            .records("state")
            .into_iter()
            .filter(|record| record.key[0] == b'h')
            .map(|record| (record.partition, record.offset))
    };
    deployment.send(first.lines().next().unwrap());
    let first_head = eventually("the first state", || heads().next());
    first.lines().skip(1).for_each(|event| deployment.send(event));
    deployment.await_reports(replay(first).len());
    daemon.stop();
    // A restore writes a barrier, which closes the segment before it for the cleaner.
    start(&deployment).ready().stop();
    eventually("a compaction", || heads().all(|head| head != first_head).then_some(()));

    let _daemon = start(&deployment);
    deployment.send(rest);
    assert_same_reports(deployment.await_reports(replay(&events).len()), replay(&events));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn an_emptied_state_topic_stops_the_daemon_and_the_remedy_works() {
    let (deployment, _) = stopped();
    delete_topic(&deployment, "state");
    let words = start(&deployment).failure();
    assert_contains(&words, "the state was deleted");
    assert_contains(&words, "delete the group");

    delete_group(&deployment);
    let _daemon = start(&deployment);
    assert_same_reports(deployment.await_reports(6), [replay(&calls(0..3)), replay(&calls(0..3))].concat());
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn moved_offsets_stop_the_daemon_and_without_them_it_goes_on_from_its_state() {
    let (deployment, partition) = stopped();
    let operator: BaseConsumer =
        deployment.client().set("group.id", deployment.topic("score")).create().unwrap();
    operator.commit(&place(&deployment, partition, 1), CommitMode::Sync).unwrap();
    assert_contains(&start(&deployment).failure(), "the group's offsets were moved. Delete the group");

    delete_group(&deployment);
    let _daemon = start(&deployment);
    deployment.send(&calls(3..5));
    assert_same_reports(deployment.await_reports(5), replay(&calls(0..5)));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn an_offset_that_the_brokers_lost_is_committed_again_from_the_state() {
    let (deployment, partition) = stopped();
    let group: BaseConsumer =
        deployment.client().set("group.id", deployment.topic("score")).create().unwrap();
    let committed =
        || group.committed_offsets(place(&deployment, partition, 0), Duration::from_secs(30)).unwrap();
    let earlier = committed();
    let daemon = start(&deployment);
    deployment.send(&calls(3..5));
    deployment.await_reports(5);
    daemon.stop();
    let latest = committed();
    assert_ne!(earlier, latest);
    group.commit(&earlier, CommitMode::Sync).unwrap();

    let _daemon = start(&deployment);
    eventually("the group's offset to be mended", || (committed() == latest).then_some(()));
    deployment.send(&calls(5..7));
    assert_same_reports(deployment.await_reports(7), replay(&calls(0..7)));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn events_that_expired_unscored_are_skipped_only_on_request() {
    let (deployment, partition) = stopped();
    deployment.send(&calls(3..6));
    let expired = place(&deployment, partition, 6);
    deployment.admin(async |admin, options| admin.delete_records(&expired, options).await).unwrap();
    let words = start(&deployment).failure();
    assert_contains(&words, "offsets 3 to 5");
    assert_contains(&words, "set kafka.skip_expired_events");

    let checkpoints =
        || deployment.records("state").iter().filter(|record| record.key == b"checkpoint").count();
    let before = checkpoints();
    let daemon = Daemon::spawn(scorer(&deployment).env("ROTWATCH_KAFKA__SKIP_EXPIRED_EVENTS", "true"));
    eventually("the skip", || daemon.log().contains("skipping offsets 3 to 5").then_some(()));
    eventually("it to be recorded", || (checkpoints() > before).then_some(()));
    daemon.stop();

    let _daemon = start(&deployment);
    deployment.send(&calls(6..8));
    assert_same_reports(deployment.await_reports(5), replay(&(calls(0..3) + &calls(6..8))));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn a_deleted_events_topic_is_named_and_its_successor_is_scored_from_its_start_only_on_request() {
    let (deployment, _) = stopped();
    let mut serve = deployment.rotwatch("serve");
    let running =
        Daemon::spawn(serve.args(["--roles", "api,score"]).env_remove("ROTWATCH_CLICKHOUSE__URL")).ready();
    delete_topic(&deployment, "events");
    for part in ["score.0", "ingest"] {
        running.await_part(
            part,
            "stalled",
            &format!("the topic {} doesn't exist", deployment.topic("events")),
        );
    }
    assert_eq!(running.get("/readyz").0, 503);

    // More than the old topic had, so that its offsets are in range.
    deployment.send(&calls(3..10));
    assert_contains(&running.failure(), "made anew");
    assert_contains(&start(&deployment).failure(), "from its start, set kafka.skip_expired_events");
    let _daemon = Daemon::spawn(scorer(&deployment).env("ROTWATCH_KAFKA__SKIP_EXPIRED_EVENTS", "true"));
    assert_same_reports(deployment.await_reports(10), replay(&calls(0..10)));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn dead_letters_are_listed_and_sent_again_once() {
    let deployment = Deployment::new();
    let full = Daemon::spawn(scorer(&deployment).env("ROTWATCH_LIMITS__AGENTS", "1")).ready();
    deployment.send(&calls(0..1));
    deployment.await_reports(1);
    let refused = calls(1..2).replace(r#""a""#, r#""b""#);
    deployment.send(&refused);
    deployment.await_records("dead-letters", 1);
    full.stop();

    let letters =
        |action| run(deployment.rotwatch("dead-letters").args([action, "--format", "json"]), "").ok().json();
    let listed = letters("list").remove(0);
    assert_contains(listed["cause"].as_str().unwrap(), "raise limits.agents");
    assert_eq!(listed["value"].as_str().unwrap().parse::<Value>().unwrap()["agent_id"], "b");
    assert_eq!(deployment.records("dead-letters")[0].value, None);
    assert_eq!((letters("resend"), letters("resend")), (vec![json!({"sent": 1})], vec![json!({"sent": 0})]));
    assert_eq!((&listed["resent"], &letters("list")[0]["resent"]), (&json!(false), &json!(true)));
    let _daemon = start(&deployment);
    assert_same_reports(deployment.await_reports(2), replay(&(calls(0..1) + &refused)));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn a_dead_letter_holds_no_text_and_says_when_its_origin_is_gone() {
    let deployment = Deployment::new();
    let daemon = start(&deployment).ready();
    let bad = r#"{"type": "chunk", "agent_id": "a", "chunk_id": "c", "text": "the secret plan", "tokens": "secret"}"#;
    deployment.produce("events", [(Some("a"), bad.as_bytes()); 2]);
    let held = deployment.await_records("dead-letters", 2);
    assert!(held.iter().all(|letter| letter.value.is_none() && !format!("{letter:?}").contains("secret")));
    assert!(!daemon.stop_for_log().contains("secret"));

    let expired = place(&deployment, deployment.records("events")[0].partition, 1);
    deployment.admin(async |admin, options| admin.delete_records(&expired, options).await).unwrap();
    let letters = |arguments: &[&str]| run(deployment.rotwatch("dead-letters").args(arguments), "").ok();
    let listed = letters(&["list", "--format", "json"]).json();
    let contents =
        Vec::from_iter(listed.iter().map(|letter| json!([letter["origin_gone"], letter["value"]])));
    assert_eq!(contents, [json!([true, null]), json!([false, bad])]);
    assert_eq!(letters(&["list"]).stdout.matches("retention has removed its origin").count(), 1);
    let resent = letters(&["resend"]);
    assert_eq!(resent.stdout.trim(), "Sent again: 1");
    assert_contains(&resent.stderr, "offset 0: its origin is gone: retention has removed it");
}
