//! Which triggers are wanted, where they go, and for how long they are good.

use crate::config;
use crate::domain::report::{Action, Priority};
use crate::domain::units::{Timestamp, hash};
use crate::formats::codec::{Advice, ReceivedReport};
use crate::scoring::policy::Scope;

#[derive(Clone)]
pub struct DeliveryRules {
    /// Empty for all.
    pub actions: Vec<Action>,
    pub min_priority: Priority,
    /// The first that fits gets the call.
    pub routes: Vec<Route>,
    pub max_per_minute: usize,
    /// With none, a call is tried for as long as its advice holds.
    pub tries: Option<u32>,
    pub max_clock_lag_seconds: u32,
}

/// Stands for a webhook's URL or a command's words, wherever its route is in the list.
pub type ReceiverId = u64;

#[derive(Clone, Default)]
pub struct Route {
    pub scope: Scope,
    pub receiver: ReceiverId,
}

impl From<&config::Route> for Route {
    fn from(route: &config::Route) -> Self {
        let words = route.webhook.iter().map(|url| &url.0).chain(route.command.iter().flatten());
        Self { scope: route.scope.clone(), receiver: hash(&Vec::from_iter(words.cloned()).join("\0")) }
    }
}

impl DeliveryRules {
    pub(super) fn wants(&self, advice: &Advice) -> bool {
        let is_listed = self.actions.iter().any(|action| action.as_str() == advice.action);
        !self.routes.is_empty()
            && priority(advice) >= self.min_priority
            && (self.actions.is_empty() || is_listed)
    }

    pub(super) fn route(&self, report: &ReceivedReport) -> Option<usize> {
        self.routes.iter().position(|route| covers(&route.scope, report))
    }

    pub(super) fn receiver(&self, report: &ReceivedReport) -> Option<ReceiverId> {
        Some(self.routes[self.route(report)?].receiver)
    }

    /// When `advice` expires on our clock. `expires_at` is on the agent's, so the advice's life is
    /// counted from its event's arrival, unless the event is so far behind that it is a backfill.
    pub(super) fn deadline(&self, report: &ReceivedReport, advice: &Advice, arrival: Timestamp) -> Timestamp {
        let is_backfill = report.timestamp < arrival.minus_seconds(self.max_clock_lag_seconds);
        match is_backfill {
            true => advice.expires_at,
            false => Timestamp(arrival.0 + (advice.expires_at.0 - report.timestamp.0)),
        }
    }
}

/// A priority that we don't know passes every filter.
pub(super) fn priority(advice: &Advice) -> Priority {
    advice.priority.parse().unwrap_or(Priority::Critical)
}

pub(super) fn covers(scope: &Scope, report: &ReceivedReport) -> bool {
    scope.covers(&report.labels, report.agent_name.as_deref(), report.model.name.as_deref())
}
