//! The real worker on a simulated cluster, under seeded faults. The oracle is one undisturbed engine.

mod cluster;
mod scenarios;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::{Result, ensure};

use super::checkpoint::{Checkpoint, Input};
use super::grow::Growth;
use super::registry::{SchemaWait, Schemas};
use super::transport::{Outgoing, Topic};
use super::{Worker, WorkerConfig, home_of};
use crate::domain::event::Event;
use crate::formats::codec::{Encoding, SchemaId, WriterSchema, decode_event};
use crate::observe::Stats;
use crate::scoring::engine::tests::{PANIC, START, random_events, rules};
use crate::scoring::engine::{Applied, Engine, Load};
use cluster::{Cluster, Connection, Killed, PARTITIONS};

const SCHEDULES: u64 = 2000;
const SCHEDULES_WITH_GROWTH: u64 = 100;
const DAY_SECONDS: u32 = 86_400;

/// Ways to break the protocol on purpose, to show that the simulation notices.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Sabotage {
    AbortedOutputIsDropped,
    AbortedOutputGoesAfterLaterOutput,
    GenerationIsNotChecked,
    UnknownIsTakenForAborted,
    RevocationIsIgnored,
    RestoreReadsAbortedState,
    RestoreSkipsOpenTransactions,
}

struct Workload {
    /// Each with the event that it holds, if it can be read.
    input: Vec<(Option<Event>, Option<Vec<u8>>)>,
    reports: Vec<Vec<u8>>,
    dead_letters: usize,
}

static WORKLOADS: LazyLock<Vec<Workload>> = LazyLock::new(|| (0..20).map(Workload::new).collect());

impl Workload {
    fn new(seed: u64) -> Self {
        let (mut engine, mut input, mut reports) = (Engine::new(rules("")), Vec::new(), Vec::new());
        for event in random_events(seed, 30) {
            let event = decode_event(event.to_string().as_bytes()).unwrap();
            let encoding = if input.len() % 8 == 3 { Encoding::Registered(1) } else { Encoding::Json };
            input.push((Some(event.clone()), Some(encoding.event(&event))));
            if let Applied::Reported(report) = engine.apply(&event, START, true).unwrap() {
                reports.push(*report);
            }
        }
        reports.extend(engine.expire(START.plus_seconds(DAY_SECONDS), usize::MAX));
        let mut dead_letters = [7, 19].map(|at| input.insert(at, (None, None))).len();
        if seed.is_multiple_of(5) {
            // The reports after it would show any trace that it left.
            let session = format!("s{seed}");
            let fields = serde_json::json!({"type": "compacted", "agent_id": "agent-1", "session_id": session, "trace_id": PANIC});
            let value = fields.to_string().into_bytes();
            input.insert(15, (Some(decode_event(&value).unwrap()), Some(value)));
            dead_letters += 1;
        }
        reports.sort_by(|a, b| a.agent_id.cmp(&b.agent_id));
        Self {
            input,
            reports: reports.iter().map(|report| Encoding::Json.report(report)).collect(),
            dead_letters,
        }
    }
}

struct FlakyRegistry(Mutex<fastrand::Rng>);

impl Schemas for FlakyRegistry {
    fn find(&self, _: SchemaId) -> Result<Arc<WriterSchema>, String> {
        if self.0.lock().unwrap().u8(..4) == 0 {
            Err("down".into())
        } else {
            Ok(WriterSchema::OurEvent.into())
        }
    }
}

fn input() -> Input {
    Input { topic: "events".into(), group: "score".into(), skip_expired_events: false }
}

struct Simulation {
    cluster: Rc<RefCell<Cluster>>,
    config: Arc<WorkerConfig>,
    workers: Vec<(usize, Worker<Connection>)>,
    state_partitions: i32,
}

impl Simulation {
    fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let config = WorkerConfig {
            rules: rules(""),
            stats: Stats::new(),
            encoding: Encoding::Json,
            schemas: Some(Arc::new(FlakyRegistry(fastrand::Rng::with_seed(seed).into()))),
            input: input(),
            partitions: PARTITIONS,
            commit_ms: 100,
            limit_per_worker: Load::UNLIMITED,
        };
        Self {
            cluster: Rc::new(Cluster::new(seed, START, sabotage).into()),
            config: config.into(),
            workers: Vec::new(),
            state_partitions: PARTITIONS,
        }
    }

    /// Something happens to the group, perhaps, and then one worker takes a step.
    fn step(&mut self) -> Result<()> {
        let roll = |below: usize| self.cluster.borrow_mut().rng.usize(..below);
        if self.workers.is_empty() || (self.workers.len() < 3 && roll(10) == 0) {
            let connection = Connection::join(&self.cluster);
            let (member, heartbeat) = (connection.member, self.config.stats.heartbeat("score", true));
            self.workers
                .push((member, Worker::new(connection, Arc::clone(&self.config), heartbeat, member as u64)));
        }
        let (chosen, accident) = (roll(self.workers.len()), roll(30));
        let (member, worker) = &mut self.workers[chosen];
        let mut cluster = self.cluster.borrow_mut();
        match accident {
            0 if cluster.faults => cluster.evict(*member),
            1 | 2 if cluster.faults => cluster.revoke(),
            3 => cluster.compact(),
            _ => {}
        }
        let killed = cluster.faults && accident == 4;
        cluster.assign();
        drop(cluster);
        match if killed { Err(Killed.into()) } else { worker.step() } {
            Err(error) if error.is::<Killed>() => {
                self.cluster.borrow_mut().evict(self.workers.remove(chosen).0)
            }
            other => other?,
        }
        Ok(())
    }

    /// Goes on through some more faults, and then without them until `done`.
    fn settle(&mut self, done: impl Fn(&Cluster) -> bool) -> Result<()> {
        for step in 0..2000 {
            self.cluster.borrow_mut().faults = step < 20;
            if step > 20 && step % 5 == 0 && done(&self.cluster.borrow()) {
                return Ok(());
            }
            self.step()?;
        }
        anyhow::bail!("the workers never finished")
    }

    fn stop_workers(&mut self) {
        self.workers.drain(..).for_each(|(member, _)| self.cluster.borrow_mut().evict(member));
    }

    /// One run of `rotwatch grow`, which may be killed or get no answer. Returns whether it finished.
    fn grow(&mut self, partitions: i32) -> Result<bool> {
        self.stop_workers();
        let (connection, cluster) = (Connection::join(&self.cluster), &self.cluster);
        let (member, events, state) = (connection.member, cluster.borrow().partitions, self.state_partitions);
        cluster.borrow_mut().assign();
        let growth = Growth::new(
            connection,
            input(),
            SchemaWait::new(self.config.schemas.clone()),
            partitions,
            member as u64,
        );
        let grown = growth.run(events, state, |topic| {
            match topic {
                Topic::State => self.state_partitions = partitions,
                _ => cluster.borrow_mut().partitions = partitions,
            }
            cluster.borrow_mut().assign();
            Ok(())
        });
        cluster.borrow_mut().evict(member);
        Arc::get_mut(&mut self.config).unwrap().partitions = partitions;
        match grown {
            Err(error) if error.is::<Killed>() || error.to_string() == "no answer" => Ok(false),
            other => other.map(|_| true),
        }
    }

    fn run(mut self, workload: &Workload, with_growth: bool) -> Result<()> {
        // The partitions that a growth which hasn't finished is going to. Events come meanwhile too.
        let mut growing = None;
        for (event, value) in &workload.input {
            let mut cluster = self.cluster.borrow_mut();
            // One agent's producer hashes keys in another way.
            let place = |event: &Event| {
                (home_of(event, cluster.partitions) + i32::from(event.agent_id == "agent-0"))
                    % cluster.partitions
            };
            let record = Outgoing::new(
                Topic::Events,
                Some(event.as_ref().map_or(0, place)),
                Vec::new(),
                value.clone(),
            );
            cluster.pass(1);
            cluster.append(record.lend(), None);
            if with_growth && cluster.rng.u8(..12) == 0 {
                growing = growing.or(Some(cluster.partitions + cluster.rng.i32(1..=2)));
            }
            let steps = cluster.rng.u8(..4);
            drop(cluster);
            match growing {
                Some(partitions) if steps > 0 && self.grow(partitions)? => growing = None,
                Some(_) => {}
                None => (0..steps).try_for_each(|_| self.step())?,
            }
        }
        if let Some(partitions) = growing {
            self.cluster.borrow_mut().faults = false;
            ensure!(self.grow(partitions)?, "the growth never finished");
        }
        self.settle(Cluster::is_drained)?;
        self.cluster.borrow_mut().pass(i64::from(DAY_SECONDS) * 1000);
        self.settle(|cluster| {
            cluster.is_drained() && (0..cluster.partitions).all(|partition| is_erased(cluster, partition))
        })?;

        let cluster = self.cluster.borrow();
        let mut reports = cluster.committed(Topic::Reports, 0);
        reports.sort_by(|a, b| a.key.cmp(&b.key));
        let same = reports.iter().filter_map(|record| record.value.as_ref()).eq(&workload.reports);
        ensure!(same, "{} reports differ from the {} expected", reports.len(), workload.reports.len());
        ensure!(
            cluster.committed(Topic::DeadLetters, 0).len() == workload.dead_letters,
            "the dead letters differ"
        );
        Ok(())
    }
}

fn is_erased(cluster: &Cluster, partition: i32) -> bool {
    let records = cluster.committed(Topic::State, partition).into_iter();
    let latest = BTreeMap::from_iter(records.map(|record| (record.key, record.value)));
    latest.iter().all(|(key, value)| value.is_none() || key.as_deref() == Some(Checkpoint::KEY))
}

fn first_failure(sabotage: Option<Sabotage>) -> Option<(u64, anyhow::Error)> {
    (0..SCHEDULES).find_map(|seed| {
        let workload = &WORKLOADS[seed as usize % WORKLOADS.len()];
        Some((seed, Simulation::new(seed, sabotage).run(workload, false).err()?))
    })
}

#[test]
fn no_schedule_of_faults_loses_repeats_or_reorders_a_report() {
    if let Some((seed, error)) = first_failure(None) {
        panic!("seed {seed}: {error:#}");
    }
}

#[test]
fn growing_changes_no_report_however_often_it_is_interrupted() {
    for seed in 0..SCHEDULES_WITH_GROWTH {
        if let Err(error) = Simulation::new(seed, None).run(&WORKLOADS[seed as usize % WORKLOADS.len()], true)
        {
            panic!("seed {seed}: {error:#}");
        }
    }
}

#[test]
fn the_simulation_catches_a_broken_abort_path_or_restore() {
    use Sabotage::*;
    for sabotage in [
        AbortedOutputIsDropped,
        AbortedOutputGoesAfterLaterOutput,
        GenerationIsNotChecked,
        UnknownIsTakenForAborted,
        RevocationIsIgnored,
        RestoreReadsAbortedState,
        RestoreSkipsOpenTransactions,
    ] {
        assert!(first_failure(Some(sabotage)).is_some(), "{sabotage:?} went unnoticed");
    }
}
