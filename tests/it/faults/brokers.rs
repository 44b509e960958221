//! Three brokers that are killed, frozen and rolled, under daemons with default settings.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rdkafka::producer::{BaseRecord, DeliveryResult, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use serde_json::{Value, json};

use super::*;
use crate::doctor::doctor;

const BROKERS: [&str; 3] = ["kafka", "kafka2", "kafka3"];
const PARTITIONS: usize = Deployment::PARTITIONS as usize;
const BEAT: Duration = Duration::from_millis(250);

/// The test's own clients find a new leader as soon as there is one, so that they measure the daemon.
fn alert_client(deployment: &Deployment) -> ClientConfig {
    let mut config = deployment.client();
    config.set("socket.timeout.ms", "2000").set("topic.metadata.refresh.interval.ms", "500");
    config.set("reconnect.backoff.max.ms", "500").set("retry.backoff.max.ms", "200").set("log_level", "0");
    config
}

/// When each numbered call was acknowledged, and when its report could be read.
#[derive(Default)]
struct Times {
    events: Vec<Value>,
    acknowledged: BTreeMap<usize, Instant>,
    reported: BTreeMap<usize, Instant>,
}

struct Acknowledgements(Arc<Mutex<Times>>);

impl ClientContext for Acknowledgements {}

impl ProducerContext for Acknowledgements {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult, number: usize) {
        if result.is_ok() {
            self.0.lock().unwrap().acknowledged.insert(number, Instant::now());
        }
    }
}

/// A steady trickle of calls into every partition.
struct Canary {
    times: Arc<Mutex<Times>>,
    quiet: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Canary {
    fn start(deployment: &Deployment) -> Self {
        let (times, quiet) = (Arc::<Mutex<Times>>::default(), Arc::<AtomicBool>::default());
        let producer: ThreadedProducer<_> = alert_client(deployment)
            .set("enable.idempotence", "true")
            .set("partitioner", "murmur2")
            .create_with_context(Acknowledgements(Arc::clone(&times)))
            .unwrap();
        let mut config = alert_client(deployment);
        config.set("group.id", deployment.topic("canary")).set("enable.auto.commit", "false");
        let reader: BaseConsumer = config.set("fetch.wait.max.ms", "50").create().unwrap();
        let mut all = TopicPartitionList::new();
        all.add_partition_range(&deployment.topic("reports"), 0, Deployment::PARTITIONS - 1);
        all.set_all_offsets(Offset::Beginning).unwrap();
        reader.assign(&all).unwrap();
        let home = |agent: &String| {
            (murmur2::murmur2(agent.as_bytes(), murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % PARTITIONS
        };
        let agent_in =
            |id| (0..).map(|number| format!("canary-{number}")).find(|agent| home(agent) == id).unwrap();
        let agents: [_; PARTITIONS] = std::array::from_fn(agent_in);

        let (topic, shared, is_quiet) = (deployment.topic("events"), Arc::clone(&times), Arc::clone(&quiet));
        let thread = thread::spawn(move || {
            let is_done =
                |times: &Times| is_quiet.load(Relaxed) && times.reported.len() == times.events.len();
            while !is_done(&shared.lock().unwrap()) {
                for agent in agents.iter().filter(|_| !is_quiet.load(Relaxed)) {
                    let events = &mut shared.lock().unwrap().events;
                    let number = events.len();
                    events.push(json!({"type": "llm_call", "agent_id": agent, "timestamp": 1_772_355_600 + number, "input_tokens": number + 1}));
                    let value = events[number].to_string();
                    producer
                        .send(BaseRecord::with_opaque_to(&topic, number).key(agent).payload(&value))
                        .unwrap();
                }
                let next = Instant::now() + BEAT;
                while let Some(wait) = next.checked_duration_since(Instant::now()) {
                    if let Some(Ok(report)) = reader.poll(wait)
                        && report.key().unwrap().starts_with(b"canary")
                    {
                        let report: Value = serde_json::from_slice(report.payload().unwrap()).unwrap();
                        let number = report["context"]["tokens"].as_u64().unwrap() as usize - 1;
                        shared.lock().unwrap().reported.insert(number, Instant::now());
                    }
                }
            }
        });
        Self { times, quiet, thread }
    }

    fn sent(&self) -> usize {
        self.times.lock().unwrap().events.len()
    }

    /// Waits until calls that are sent from now on have been reported from every partition.
    fn await_flow(&self) {
        let wanted = self.sent() + PARTITIONS;
        let arrived = |times: &Times| (0..wanted).all(|number| times.reported.contains_key(&number));
        eventually("reports from every partition", || arrived(&self.times.lock().unwrap()).then_some(()));
    }

    /// Of the reports that came after `since`: the longest that a partition gave no report, and the longest that
    /// a report came after the events topic had taken its call and those around it.
    fn longest_waits(&self, since: Instant) -> (Duration, Duration) {
        let Times { acknowledged, reported, .. } = &*self.times.lock().unwrap();
        let (mut silence, mut delay, mut recovered) = (Duration::ZERO, Duration::ZERO, None);
        for (number, at) in reported {
            let round = number / PARTITIONS * PARTITIONS;
            // A call that was taken just before the fault waits out the outage, which only the next calls show.
            let taken = acknowledged.range(round..round + 3 * PARTITIONS).map(|(_, taken)| *taken);
            recovered = recovered.max(taken.filter(|taken| taken <= at).max());
            if *at < since {
                continue;
            }
            delay = delay.max(*at - recovered.unwrap_or(*at));
            let before = number.checked_sub(PARTITIONS).and_then(|before| reported.get(&before));
            silence = silence.max(*at - *before.unwrap_or(at));
        }
        (silence, delay)
    }

    fn finish(self) -> String {
        self.quiet.store(true, Relaxed);
        eventually("the last reports", || self.thread.is_finished().then_some(()));
        self.thread.join().unwrap();
        lines(&self.times.lock().unwrap().events)
    }
}

struct Cluster {
    stack: Stack,
    deployment: Deployment,
    observer: BaseConsumer,
}

impl Cluster {
    fn start() -> Self {
        let stack = Stack::of_three_brokers();
        let deployment = stack.deployment();
        let cluster = Self { observer: alert_client(&deployment).create().unwrap(), stack, deployment };
        cluster.heal();
        cluster
    }

    /// Starts any broker that is down, and waits until every replica is in sync.
    fn heal(&self) {
        self.stack.run("up");
        eventually("every replica to be in sync", || {
            let metadata = self.observer.fetch_metadata(None, Duration::from_secs(2)).ok()?;
            let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
            let in_sync = partitions.all(|it| it.leader() >= 0 && it.isr().len() == it.replicas().len());
            (in_sync && metadata.brokers().len() == BROKERS.len()).then_some(())
        });
    }

    /// The broker that coordinates the scorers' group.
    fn coordinator(&self) -> &'static str {
        let group = self.deployment.topic("score");
        let java_hash =
            group.bytes().fold(0_i32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
        let metadata = eventually("metadata", || {
            self.observer.fetch_metadata(Some("__consumer_offsets"), Duration::from_secs(2)).ok()
        });
        let partitions = metadata.topics()[0].partitions();
        let id = java_hash.abs() % partitions.len() as i32;
        BROKERS[partitions.iter().find(|partition| partition.id() == id).unwrap().leader() as usize - 1]
    }

    /// What `doctor` finds wrong with Kafka, under the deployment's prefix.
    fn complaints(deployment: &Deployment) -> String {
        let findings = doctor(deployment.rotwatch("doctor").args(["--roles", "score"])).json();
        lines(findings.iter().filter(|finding| finding["check"] == "kafka" && finding["status"] != "ok"))
    }
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn reports_resume_soon_and_stay_exact_when_brokers_fail() {
    let (events, faults) = (setting("FAULT_EVENTS", 2000), setting("FAULT_BROKER_FAULTS", 2));
    // For a busy machine. A client that keeps a dead leader waits for minutes.
    let allowed = Duration::from_secs(setting("FAULT_RESUME_SECONDS", 60) as u64);
    let (cluster, mut workload) =
        (Cluster::start(), Workload::new(events, faults + 1, &mut Rng::with_seed(3)));
    let Cluster { stack, deployment, .. } = &cluster;
    let serve =
        |name: usize| Daemon::spawn(deployment.rotwatch("serve").env("ROTWATCH_INSTANCE", name.to_string()));
    let first = serve(0);
    // As an earlier release made them: one replica of each partition.
    let fragile = Deployment::on(deployment.brokers.clone(), deployment.clickhouse.clone());
    fragile.create_topic("events", 3, &[("message.timestamp.type", "LogAppendTime")]);
    let first = first.ready();
    assert_eq!(Cluster::complaints(deployment), "");
    assert_contains(
        &Cluster::complaints(&fragile),
        "events has only one replica, so losing a broker can lose",
    );

    let canary = Canary::start(deployment);
    canary.await_flow();
    let began = Instant::now();
    let (mut second, mut posted) = (None, Vec::new());
    for number in 0..faults {
        cluster.heal();
        canary.await_flow();
        let (from, victim, fault) =
            (Instant::now(), cluster.coordinator(), ["kill", "freeze", "roll"][number % 3]);
        match fault {
            "kill" => stack.signal(victim, "KILL"),
            "freeze" => stack.signal(victim, "STOP"),
            _ => drop(stack.run(&format!("stop {victim}"))),
        }
        workload.send_part(deployment);
        // The group changes too, so that partitions are restored while the broker is away.
        match second.take() {
            None => second = Some(serve(1)),
            Some(leaving) => Daemon::stop(leaving),
        }
        let call = json!({"type": "llm_call", "agent_id": "posted", "event_id": number.to_string(), "timestamp": 1_772_355_600 + number, "input_tokens": 1000});
        eventually("ingest", || (first.post("/v1/events", call.to_string()).0 == 200).then_some(()));
        posted.push(call);
        second = second.map(Daemon::ready);
        canary.await_flow();
        let (flowing, sent) = (Instant::now(), canary.sent());
        let stored = || {
            deployment.sql("SELECT count() FROM reports WHERE agent_id LIKE 'canary%'")[0].parse::<usize>()
        };
        eventually("history", || (stored().unwrap() >= sent).then_some(()));
        let history = flowing.elapsed();
        match fault {
            "kill" => {
                let names_it = || Cluster::complaints(&fragile).contains("events has partitions offline");
                eventually("doctor to name the offline partition", || names_it().then_some(()));
            }
            "freeze" => stack.signal(victim, "CONT"),
            _ => {
                for broker in BROKERS.into_iter().filter(|broker| *broker != victim) {
                    cluster.heal();
                    stack.run(&format!("stop {broker}"));
                    canary.await_flow();
                }
            }
        }
        canary.await_flow();
        let (silence, delay) = canary.longest_waits(from);
        println!(
            "{fault} of {victim}: silent for {silence:.1?}, {delay:.1?} after the events topic; history {history:.1?} later"
        );
        assert!(history < allowed, "history was slow");
    }
    workload.send_the_rest(deployment);
    canary.await_flow();
    // This covers the returns of the brokers too.
    let (silence, delay) = canary.longest_waits(began);
    println!("longest silence {silence:.1?}; longest wait after the events topic's recovery {delay:.1?}");
    std::fs::write(workload.folder.path().join("more.jsonl"), canary.finish() + &lines(&posted)).unwrap();
    second.into_iter().for_each(Daemon::stop);
    workload.verify(deployment, first);
    assert!(delay < allowed, "reports were slow to resume");
}
