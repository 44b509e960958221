//! The time from a call's produce to its report being readable under `read_committed`.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use rdkafka::consumer::BaseConsumer;
use serde_json::{Value, json};

use crate::cluster::{Cluster, TIMEOUT};
use crate::fill::Fill;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Latency {
    /// The topic of reports
    reports: String,
    #[command(flatten)]
    fill: Fill,
    /// The share of the calls to leave out at the start
    #[arg(long, default_value_t = 0.0)]
    warm_up: f64,
}

impl Latency {
    pub fn run(&self, cluster: &Cluster) -> Result<Value> {
        // Made beforehand, so that making them takes no time from the scorer.
        let events = Vec::from_iter(self.fill.encoded());
        let calls = events.iter().filter(|event| event.is_a_call).count();
        ensure!(calls > 1, "the workload has too few calls");
        let reader = cluster.reader(&self.reports, &[("fetch.wait.max.ms", "100")])?;
        let mut sent = Vec::with_capacity(calls);
        let mut answered = std::thread::scope(|scope| {
            let answers = scope.spawn(|| answers(&reader, calls));
            self.fill.send(cluster, events, |event| {
                sent.extend(event.is_a_call.then(|| (event.key.clone(), Instant::now())));
            })?;
            answers.join().expect("the reader doesn't panic")
        })?;

        let mut waits = Vec::new();
        for (agent, at) in &sent {
            let answer = answered.get_mut(agent).and_then(VecDeque::pop_front);
            let answer = answer.with_context(|| format!("a call of {agent} has no report"))?;
            waits.push(answer.duration_since(*at).as_secs_f64() * 1000.0);
        }
        waits.drain(..(calls as f64 * self.warm_up) as usize);
        waits.sort_by(f64::total_cmp);
        let rank = |share: f64| waits[(waits.len() as f64 * share).ceil() as usize - 1];
        let seconds = sent[calls - 1].1.duration_since(sent[0].1).as_secs_f64();
        Ok(json!({
            "calls": calls,
            "rate": self.fill.workload.events as f64 / seconds,
            "p50_ms": rank(0.5),
            "p99_ms": rank(0.99),
            "max_ms": rank(1.0),
        }))
    }
}

/// Waits for the reports on `calls` calls. Returns when each came, by agent and in order.
pub fn answers(reader: &BaseConsumer, mut calls: usize) -> Result<HashMap<String, VecDeque<Instant>>> {
    let mut answered = HashMap::<_, VecDeque<_>>::new();
    while calls > 0 {
        let record = reader.poll(TIMEOUT).with_context(|| format!("{calls} calls have had no report"))??;
        let (now, report) = (Instant::now(), Report::read(&record)?);
        if report.is_of_a_call() {
            answered.entry(report.agent_id.to_owned()).or_default().push_back(now);
            calls -= 1;
        }
    }
    Ok(answered)
}
