//! Topics and offsets that someone has changed. Each case recovers, or stops with cause and remedy.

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
    let state = deployment.topic("state");
    deployment
        .admin(async |admin, options| admin.delete_topics(&[&state], options).await)
        .unwrap()
        .remove(0)
        .unwrap();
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
fn a_changed_partition_count_stops_the_daemon() {
    let (deployment, _) = stopped();
    let grow = |suffix| {
        let topic = deployment.topic(suffix);
        let more = NewPartitions::new(&topic, Deployment::PARTITIONS as usize + 1);
        deployment
            .admin(async |admin, options| admin.create_partitions([&more], options).await)
            .unwrap()
            .remove(0)
            .unwrap();
    };
    let running = Daemon::spawn(
        scorer(&deployment).env("ROTWATCH_KAFKA__PROPERTIES__TOPIC_METADATA_REFRESH_INTERVAL_MS", "500"),
    )
    .ready();
    grow("events");
    assert_contains(&running.failure(), "has gained partitions");
    assert_contains(&start(&deployment).failure(), "they must match");
    grow("state");
    assert_contains(&start(&deployment).failure(), "its state was stored for 4");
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
    assert_eq!((letters("resend"), letters("resend")), (vec![json!({"sent": 1})], vec![json!({"sent": 0})]));
    assert_eq!((&listed["resent"], &letters("list")[0]["resent"]), (&json!(false), &json!(true)));
    let _daemon = start(&deployment);
    assert_same_reports(deployment.await_reports(2), replay(&(calls(0..1) + &refused)));
}
