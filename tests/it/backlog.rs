//! A backlog on the real broker.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use crate::support::*;

const PARTITIONS: usize = 24;
const AGENTS: usize = 600;
const EVENTS: usize = 60_000;

/// In one transaction, so that it appears at once. Each batch is larger than a fetch asks for.
fn send_backlog(deployment: &Deployment) {
    let (mut config, timeout) = (deployment.client(), Duration::from_secs(60));
    config.set("transactional.id", deployment.topic("backlog")).set("partitioner", "murmur2");
    config.set("linger.ms", "1000").set("batch.size", "200000").set("transaction.timeout.ms", "300000");
    let (producer, topic): (BaseProducer, _) = (config.create().unwrap(), deployment.topic("events"));
    producer.init_transactions(timeout).unwrap();
    producer.begin_transaction().unwrap();
    for number in 0..EVENTS {
        let (agent, padding) = (format!("agent-{}", number % AGENTS), "x".repeat(1000));
        let call = json!({"type": "llm_call", "agent_id": agent, "input_tokens": 1000, "padding": padding});
        producer.send(BaseRecord::to(&topic).key(&agent).payload(&call.to_string())).unwrap();
    }
    producer.commit_transaction(timeout).unwrap();
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn every_partition_is_begun_before_any_is_finished() {
    let deployment = Deployment::new();
    deployment.create_topic("events", PARTITIONS as i32, &[]);
    // One partition shows the order in which events were scored.
    deployment.create_topic("reports", 1, &[]);
    let daemon = Daemon::spawn(deployment.rotwatch("serve").args(["--roles", "score"])).ready();
    send_backlog(&deployment);
    let (mut homes, mut left) = (BTreeMap::new(), [0; PARTITIONS]);
    deployment.scan("events", |event| {
        homes.insert(event.key, event.partition as usize);
        left[event.partition as usize] += 1;
    });

    let mut begun = BTreeSet::new();
    for report in deployment.await_records("reports", EVENTS) {
        let home = homes[&report.key];
        begun.insert(home);
        left[home] -= 1;
        assert!(left[home] > 0 || begun.len() == PARTITIONS, "{home} is finished, with only {begun:?} begun");
    }
    assert_eq!(left, [0; PARTITIONS]);
    daemon.stop();
}
