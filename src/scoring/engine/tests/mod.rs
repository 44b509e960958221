//! Scenarios, written as the events that users send and checked on the reports that they get.

mod admission;
mod bill;
mod clocks;
mod copies;
pub mod cost_advice;
mod headline;
mod inference;
mod lenses;
mod limit;
mod loops;
mod makeup;
mod random;
mod resends;
mod side_calls;
mod size;
mod storage;
mod triggers;

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

pub use random::random_events;

use super::{Applied, Engine, Rules};
use crate::domain::report::{Recommendation, Report, Signal};
use crate::domain::units::Timestamp;
use crate::formats::codec::decode_event;

pub const START: Timestamp = Timestamp(1_772_323_200_000);
/// An event with this `trace_id` makes the engine panic, after it has changed its session.
pub const PANIC: &str = "panic";

pub fn rules(toml: &str) -> Arc<Rules> {
    static DEFAULTS: LazyLock<Arc<Rules>> = LazyLock::new(|| load(""));
    fn load(toml: &str) -> Arc<Rules> {
        Rules::from_toml(toml).unwrap().into()
    }
    if toml.is_empty() { Arc::clone(&DEFAULTS) } else { load(toml) }
}

/// Unless they say otherwise, events come from one agent, five seconds apart.
pub struct Run {
    pub engine: Engine,
    pub reports: Vec<Report>,
    pub now: Timestamp,
}

impl Run {
    pub fn of(events: impl IntoIterator<Item = Value>) -> Self {
        Self::under("").then(events)
    }

    pub fn under(toml: &str) -> Self {
        Self { engine: Engine::new(rules(toml)), reports: Vec::new(), now: START }
    }

    /// No event arrives before its own timestamp, as in a replay or a backfill.
    pub fn then(self, events: impl IntoIterator<Item = Value>) -> Self {
        self.arriving(events, |now, stamp| now.max(stamp))
    }

    /// Each event arrives now, whatever its timestamp.
    pub fn live(self, events: impl IntoIterator<Item = Value>) -> Self {
        self.arriving(events, |now, _| now)
    }

    fn arriving(
        mut self,
        events: impl IntoIterator<Item = Value>,
        arrival: fn(Timestamp, Timestamp) -> Timestamp,
    ) -> Self {
        for event in events {
            let event = json!({"agent_id": "a", "timestamp": self.now}).with(event);
            let event = decode_event(event.to_string().as_bytes()).unwrap();
            let arrival = arrival(self.now, event.timestamp.unwrap_or(self.now));
            if let Applied::Reported(report) = self.engine.apply(&event, arrival, true).unwrap() {
                self.reports.push(*report);
            }
            self.now = self.now.plus_seconds(5);
        }
        self
    }

    pub fn wait(self, seconds: u32) -> Self {
        Self { now: self.now.plus_seconds(seconds), ..self }
    }

    pub fn last(&self) -> &Report {
        self.reports.last().unwrap()
    }

    pub fn triggers(&self) -> Vec<&Recommendation> {
        self.reports.iter().flat_map(Report::triggers).collect()
    }

    pub fn fired(&self, signal: Signal) -> Vec<&Recommendation> {
        self.triggers().into_iter().filter(|advice| advice.signal == signal).collect()
    }
}

pub trait With {
    fn with(self, more: Value) -> Value;
}

impl With for Value {
    fn with(mut self, more: Value) -> Value {
        self.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        self
    }
}

pub fn at(seconds: u32) -> Value {
    json!({"timestamp": START.plus_seconds(seconds)})
}

pub fn event(kind: &str) -> Value {
    json!({"type": kind})
}

/// On a model with an onset of 135,000, a danger zone of 165,000 and a window of 200,000.
pub fn call(tokens: u64) -> Value {
    json!({"type": "llm_call", "model": "claude-sonnet-4", "input_tokens": tokens})
}

pub fn chunk(id: &str, tokens: u64) -> Value {
    json!({"type": "chunk", "chunk_id": id, "tokens": tokens})
}

pub fn tool(name: &str, arguments: &str, result: &str) -> Value {
    json!({"type": "tool_call", "tool": name, "arguments": arguments, "result": result})
}

pub fn output(id: &str, tokens: u64) -> Value {
    json!({"type": "tool_call", "tool": "search", "call_id": id, "result_tokens": tokens})
}

pub fn task(id: &str) -> Value {
    json!({"type": "task_started", "task_id": id})
}
