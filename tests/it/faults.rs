//! Nothing lost and nothing twice, on real servers under faults. `scripts/faults` runs the long form.

mod brokers;

use std::collections::HashMap;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rdkafka::consumer::{BaseConsumer, Consumer};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::*;

/// Agents that grow, overflow and compact, in files that are sent one after another.
struct Workload {
    folder: TempDir,
    unsent: std::vec::IntoIter<PathBuf>,
    sender: Option<Child>,
}

impl Workload {
    fn new(events: usize, parts: usize, rng: &mut Rng) -> Self {
        let (folder, mut sizes) = (TempDir::new().unwrap(), vec![5000; (events / 200).max(8)]);
        let mut number = 0;
        let paths = Vec::from_iter((0..parts).map(|part| folder.path().join(format!("{part:04}.jsonl"))));
        for path in &paths {
            let mut file = BufWriter::new(std::fs::File::create(path).unwrap());
            for _ in 0..events.div_ceil(parts) {
                let (agent, tokens) = (rng.usize(..sizes.len()), rng.u64(100..20_000));
                let (size, body) = match sizes[agent] {
                    130_000.. => (5000, r#""type":"compacted","tokens_after":5000"#.to_owned()),
                    size if rng.bool() => {
                        (size, format!(r#""type":"llm_call","model":"gpt-4o","input_tokens":{size}"#))
                    }
                    size => (
                        size + tokens,
                        format!(r#""type":"tool_call","tool":"read","result_tokens":{tokens}"#),
                    ),
                };
                (sizes[agent], number) = (size, number + 1);
                let time = 1_772_355_600_000_u64 + number * 10;
                writeln!(file, r#"{{"agent_id":"agent-{agent}","timestamp":{time},{body}}}"#).unwrap();
            }
        }
        Self { folder, unsent: paths.into_iter(), sender: None }
    }

    /// Starts to send the next part, once the last has gone.
    fn send_part(&mut self, deployment: &Deployment) {
        self.finish_sending();
        let send = |part| deployment.rotwatch("send").arg(part).stdout(Stdio::null()).spawn().unwrap();
        self.sender = self.unsent.next().map(send);
    }

    fn finish_sending(&mut self) {
        assert!(self.sender.take().is_none_or(|mut sender| sender.wait().unwrap().success()));
    }

    fn send_the_rest(&mut self, deployment: &Deployment) {
        (0..=self.unsent.len()).for_each(|_| self.send_part(deployment));
    }

    /// The hashes of `replay`'s reports, and how many triggers they hold.
    fn expected(&self) -> (Vec<u64>, usize) {
        let mut replay = rotwatch()
            .args(["replay", "--format", "json"])
            .arg(self.folder.path())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut hashes, mut triggers) = (Vec::new(), 0);
        for line in BufReader::new(replay.stdout.take().unwrap()).lines().map(Result::unwrap) {
            hashes.push(xxh3_64(line.as_bytes()));
            triggers += line.matches(r#""trigger":true"#).count();
        }
        assert!(replay.wait().unwrap().success() && triggers > 0);
        (hashes, triggers)
    }

    /// Waits for history, stops the daemon, and holds the topic and the views against `replay`.
    fn verify(&self, deployment: &Deployment, daemon: Daemon) {
        let (expected, triggers) = self.expected();
        let count =
            |view: &str| deployment.sql(&format!("SELECT count() FROM {view}"))[0].parse::<usize>().unwrap();
        // For as long as it makes progress, since the long form leaves a large backlog.
        let mut stored = 0;
        while stored < expected.len() {
            std::thread::sleep(Duration::from_millis(expected.len() as u64 / 100));
            stored = eventually("history to catch up", || Some(count("reports")).filter(|now| *now > stored));
        }
        let stats = daemon.get("/v1/stats").1;
        daemon.stop();

        let mut on_the_topic = Vec::new();
        deployment.scan("reports", |record| on_the_topic.push(xxh3_64(&record.value.unwrap())));
        let in_history = deployment
            .sql("SELECT xxh3(report) FROM reports")
            .iter()
            .map(|hash| hash.parse().unwrap())
            .collect();
        for (place, found) in [("the topic", on_the_topic), ("ClickHouse", in_history)] {
            let mut surplus = HashMap::<u64, i64>::new();
            found.iter().for_each(|hash| *surplus.entry(*hash).or_default() += 1);
            expected.iter().for_each(|hash| *surplus.entry(*hash).or_default() -= 1);
            let [lost, repeated] =
                [-1, 1].map(|sign| surplus.values().map(|count| (count * sign).max(0)).sum::<i64>());
            println!(
                "{place}: {} reports expected, with {triggers} triggers; {lost} lost, {repeated} repeated or wrong",
                expected.len()
            );
            assert_eq!((lost, repeated), (0, 0), "in {place}");
        }
        assert_eq!(count("triggers"), triggers);
        assert_eq!(["total_reports", "reports_last_24h"].map(|key| stats[key].clone()), [expected.len(); 2]);
    }
}

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn instance(deployment: &Deployment, name: usize) -> Daemon {
    Daemon::spawn(deployment.rotwatch("serve").env("ROTWATCH_INSTANCE", name.to_string()))
}

/// Tells whether the state topic has an open transaction: only then do two kinds of reader differ.
fn open_transaction_detector(deployment: &Deployment) -> impl Fn() -> bool {
    let readers = ["read_committed", "read_uncommitted"]
        .map(|level| deployment.client().set("isolation.level", level).create::<BaseConsumer>().unwrap());
    let topic = deployment.topic("state");
    move || {
        let end = |reader: &BaseConsumer, id| {
            reader.fetch_watermarks(&topic, id, Duration::from_secs(30)).unwrap().1
        };
        (0..Deployment::PARTITIONS).any(|id| end(&readers[1], id) > end(&readers[0], id))
    }
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn kills_scaling_and_a_zombie_lose_and_repeat_nothing() {
    const SPARE_PARTS: usize = 30;
    let (events, kills, seed) =
        (setting("FAULT_EVENTS", 10_000), setting("FAULT_KILLS", 3), fastrand::u64(..));
    println!("seed {seed}: {events} events, {kills} kills");
    let (deployment, mut rng) = (Deployment::new(), Rng::with_seed(seed));
    let mut workload = Workload::new(events, kills + SPARE_PARTS, &mut rng);
    let has_open_transaction = open_transaction_detector(&deployment);

    let zombie = instance(&deployment, 0).ready();
    for attempt in 0.. {
        if attempt % 20 == 0 {
            assert!(workload.unsent.len() > kills, "it was never caught in a transaction");
            workload.send_part(&deployment);
        }
        std::thread::sleep(Duration::from_millis(rng.u64(..30)));
        if has_open_transaction() {
            zombie.signal("STOP");
            // A commit that was on its way still lands.
            std::thread::sleep(Duration::from_millis(300));
            if has_open_transaction() {
                break;
            }
            zombie.signal("CONT");
        }
    }
    // The zombie's transaction holds up this restore, so the next instance's arrival interrupts it.
    let second = instance(&deployment, 1);
    second.await_part("score.0", "restoring", "");
    assert_eq!((second.get("/readyz").0, second.get("/healthz").0), (503, 200));
    let third = instance(&deployment, 2);
    workload.send_part(&deployment);
    let mut instances = vec![zombie, second.ready(), third.ready()];
    instances[0].signal("CONT");

    let mut in_a_transaction = 0;
    for kill in 0..kills {
        // Round and round: 3, 2, 1, 2, 3 instances.
        let wanted = [3, 2, 1, 2][kill * 4 / kills.min(12) % 4];
        instances = instances.into_iter().map(Daemon::ready).collect();
        workload.send_part(&deployment);
        instances.drain(wanted.min(instances.len())..).for_each(Daemon::stop);
        instances.extend((instances.len()..wanted).map(|name| instance(&deployment, name)));

        // At a random moment, or sooner if a transaction is open.
        let (victim, deadline) =
            (rng.usize(..wanted), Instant::now() + Duration::from_millis(rng.u64(..1500)));
        while Instant::now() < deadline && !has_open_transaction() {}
        instances[victim].signal("KILL");
        in_a_transaction += usize::from(has_open_transaction());
        instances[victim] = instance(&deployment, victim);
    }
    println!("{in_a_transaction} of {kills} kills came while a transaction was open");
    workload.send_the_rest(&deployment);
    instances.drain(1..).for_each(Daemon::stop);
    workload.verify(&deployment, instances.remove(0));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn triggers_flow_while_clickhouse_fails_and_history_ends_up_exact() {
    let (deployment, mut workload) = (Deployment::new(), Workload::new(2000, 4, &mut Rng::with_seed(1)));
    let proxy = Proxy::to(&deployment.clickhouse);
    let proxied = Deployment { clickhouse: proxy.url.clone(), ..deployment.clone() };
    let rows = || deployment.sql("SELECT count() FROM report_log")[0].parse::<usize>().unwrap();
    let triggers = || {
        deployment.records("reports").iter().filter(|record| record.headers.contains_key("trigger")).count()
    };

    proxy.set(Line::Down);
    let daemon = instance(&proxied, 0).ready();
    workload.send_part(&deployment);
    eventually("triggers", || (triggers() > 0).then_some(()));
    daemon.await_part("history", "stalled", "");
    assert_eq!(daemon.get("/readyz").0, 200);

    proxy.set(Line::Up);
    deployment.await_history(1);
    deployment.sql(&format!("SYSTEM STOP MERGES {}.report_log", deployment.name));
    for line in [Line::Down, Line::Slow] {
        proxy.set(line);
        let before = triggers();
        workload.send_part(&deployment);
        eventually("more triggers", || (triggers() > before).then_some(()));
    }

    // ClickHouse stores a batch, and the daemon dies before it hears so.
    proxy.set(Line::Up);
    workload.finish_sending();
    eventually("history", || (rows() >= deployment.records("reports").len()).then_some(()));
    let before = rows();
    proxy.set(Line::Deaf);
    workload.send_the_rest(&deployment);
    eventually("an insert", || (rows() > before).then_some(()));
    drop(daemon);

    let (daemon, expected) = (instance(&deployment, 0), workload.expected().0.len());
    eventually("the batch to be inserted again", || (rows() > expected).then_some(()));
    workload.verify(&deployment, daemon);
    let compactions = deployment.sql("SELECT count() FROM reports WHERE cause = 'compacted'");
    assert_eq!(deployment.sql("SELECT count() FROM compactions"), compactions);
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn a_broker_restart_is_waited_out_and_sigterm_works_without_brokers() {
    let stack = Stack::up();
    let deployment = stack.deployment();
    let mut workload = Workload::new(3000, 3, &mut Rng::with_seed(2));
    let [stays, leaves] = [0, 1].map(|name| instance(&deployment, name)).map(Daemon::ready);
    workload.send_part(&deployment);
    workload.send_part(&deployment);
    workload.finish_sending();

    stack.run("down");
    let asked = Instant::now();
    leaves.stop();
    assert!(asked.elapsed() < Duration::from_secs(20), "the deadline for stopping wasn't kept");
    stays.await_part("score.0", "stalled", "");
    assert_eq!((stays.get("/readyz").0, stays.get("/healthz").0), (503, 200));

    stack.run("up");
    let stays = stays.ready();
    workload.send_the_rest(&deployment);
    workload.verify(&deployment, stays);
}
