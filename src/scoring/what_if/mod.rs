//! What recorded sessions would have come to if their agents had obeyed a policy's advice to compact.
//!
//! Each session keeps its recorded growth, output and pauses. Only the size that it carries differs, so a
//! session that gets no such advice comes out exactly as it was.

mod rerun;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;

use crate::domain::cost::Usd;
use crate::domain::event::{Body, Event, LlmCall, Usage};
use crate::domain::report::{Action, Mode, Report};
use crate::scoring::engine::{Applied, Engine, Rules, SessionKey};
use rerun::Rerun;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Comparison {
    pub sessions: usize,
    pub actual: Totals,
    pub simulated: Totals,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Totals {
    /// Of the calls whose price is known.
    pub cost_usd: f64,
    pub unpriced_calls: u64,
    pub compactions: u64,
    pub mid_task_compactions: u64,
    pub overflows: u64,
}

impl Totals {
    fn pay(&mut self, dollars: f64) {
        self.cost_usd = (Usd::of(self.cost_usd) + Usd::of(dollars)).dollars();
    }

    fn compact(&mut self, mid_task: Option<bool>) {
        self.compactions += 1;
        self.mid_task_compactions += u64::from(mid_task == Some(true));
    }
}

pub struct WhatIf {
    simulation: Simulation,
    reruns: HashMap<SessionKey, Rerun>,
    actual: Totals,
}

/// What all the reruns share: an engine that advises them, and their totals.
struct Simulation {
    rules: Arc<Rules>,
    engine: Engine,
    totals: Totals,
}

impl WhatIf {
    pub fn new(rules: Arc<Rules>) -> Self {
        let simulation =
            Simulation { engine: Engine::new(Arc::clone(&rules)), rules, totals: Totals::default() };
        Self { simulation, reruns: HashMap::default(), actual: Totals::default() }
    }

    /// Takes every recorded report. Sessions may be mixed, but each one's reports must be in order.
    pub fn take(&mut self, report: &Report) {
        // The rerun starts from the recorded bill and overflows, and corrects them.
        for totals in [&mut self.actual, &mut self.simulation.totals] {
            for charge in &report.cost.charges {
                totals.pay(charge.usd.unwrap_or_default());
                totals.unpriced_calls =
                    totals.unpriced_calls.saturating_add_signed(charge.unpriced_calls.into());
            }
            totals.overflows += u64::from(report.error.as_deref() == Some(LlmCall::OVERFLOW));
        }
        if let Some(compaction) = &report.compaction {
            self.actual.compact(compaction.mid_task);
        }
        let key = SessionKey::of(&report.agent_id, report.session_id.as_deref());
        self.reruns.entry(key).or_default().take(report, &mut self.simulation);
    }

    pub fn finish(self) -> Comparison {
        Comparison { sessions: self.reruns.len(), actual: self.actual, simulated: self.simulation.totals }
    }
}

impl Simulation {
    /// Tells the engine of an event in the session of `report`. Returns the id of any order to compact.
    fn tell(&mut self, report: &Report, body: Body) -> Option<String> {
        let event = Event {
            session_id: report.session_id.clone(),
            agent_name: report.agent_name.clone(),
            timestamp: Some(report.timestamp),
            labels: report.labels.clone(),
            ..Event::new(report.agent_id.clone(), body)
        };
        let Ok(Applied::Reported(advised)) = self.engine.apply(&event, report.timestamp, true) else {
            return None;
        };
        let mut orders = advised.triggers().filter(|_| advised.policy.mode == Mode::Enforce);
        let order = orders
            .find(|advice| matches!(advice.action, Action::CompactContext | Action::ImmediateContextReset));
        order.map(|advice| advice.id.clone())
    }

    /// What `usage` comes to at the rates of the model in `report`.
    fn price(&self, report: &Report, usage: Usage) -> Option<f64> {
        let prices = self.rules.models.prices(report.model.name.as_deref()?)?;
        Some(prices.rates(report.timestamp, usage.input_tokens).dollars(usage))
    }
}
