//! One session's life: which events count, and when it ends.

use serde::{Deserialize, Serialize};

use super::ask_state::AskState;
use super::key::SessionKey;
use super::seen::Seen;
use super::{Applied, Rules};
use crate::domain::event::{Body, Cause, Event, Outcome};
use crate::domain::labels::FROM_TRANSCRIPT;
use crate::domain::limits::{CLOCK_SKEW_SECONDS, LIVE_SECONDS};
use crate::domain::report::{RecommendationResult, Report, Status};
use crate::domain::units::Timestamp;
use crate::scoring::advice::{Alerts, Remedy};
use crate::scoring::context::{Context, Effect, Tracked};
use crate::scoring::fleet_metrics::{MetricSlot, SessionStatus};
use crate::scoring::health::Health;

pub struct Session {
    pub key: SessionKey,
    pub context: Context,
    pub reporting: ReportingState,
    pub remedies: Tracked<Vec<Remedy>>,
    /// Whether it has changed since it was last stored.
    pub unstored: bool,
    pub slot: MetricSlot,
}

/// What has been seen and said so far.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReportingState {
    /// The latest event's arrival, from which idleness counts.
    pub arrived_at: Timestamp,
    pub sequence: u32,
    pub seen: Seen,
    pub status: Status,
    pub lowest_score: Option<f64>,
    /// The latest score before any fall in size, for a compaction's gain to be measured from.
    pub settled_score: Option<f64>,
    pub alerts: Alerts,
    /// The latest trigger about size in this generation.
    pub size_trigger: Option<SizeTrigger>,
    /// Waits for the next report.
    pub result: Option<RecommendationResult>,
    /// An ended session stays until it is idle, so that resends are still known.
    pub ended: bool,
    pub outcome: Option<Outcome>,
    #[serde(default)]
    pub asks: AskState,
    /// The latest report's timestamp.
    #[serde(default)]
    pub reported_at: Timestamp,
    /// The latest model call was an old one sent again, so familiar events after it are too.
    #[serde(default)]
    pub resending: bool,
    /// Whether the session has started afresh, and so may use its calls' ids again.
    #[serde(default)]
    pub reopened: bool,
    /// Whether the latest event had a timestamp that could be believed.
    #[serde(default)]
    pub well_stamped: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SizeTrigger {
    pub id: String,
    pub at: Timestamp,
    pub gain: f64,
}

/// Nothing happens after its own arrival, whatever its clock says.
fn believable_stamp(event: &Event, arrival: Timestamp) -> Option<Timestamp> {
    event.timestamp.filter(|at| *at <= arrival.plus_seconds(CLOCK_SKEW_SECONDS))
}

impl Session {
    pub fn new(key: SessionKey, first: &Event, arrival: Timestamp) -> Self {
        Self {
            key,
            context: Context::new(first, believable_stamp(first, arrival).unwrap_or(arrival)),
            reporting: ReportingState::default(),
            remedies: Tracked::default(),
            unstored: false,
            slot: MetricSlot::default(),
        }
    }

    pub fn status_for_metrics(&mut self) -> SessionStatus<'_> {
        let Self { slot, context, reporting, .. } = self;
        let is_a_past_run = context.now() < reporting.arrived_at.minus_seconds(LIVE_SECONDS)
            && context.identity.labels.get(FROM_TRANSCRIPT.0) == Some(FROM_TRANSCRIPT.1);
        let status = (!reporting.ended && !is_a_past_run).then_some(reporting.status);
        SessionStatus { slot, identity: &context.identity, status, arrived_at: reporting.arrived_at }
    }

    pub fn apply(&mut self, event: &Event, arrival: Timestamp, rules: &Rules) -> Applied {
        let stamp = believable_stamp(event, arrival);
        if self.is_resend(event, stamp) {
            return Applied::Ignored;
        }
        let was_well_stamped = std::mem::replace(&mut self.reporting.well_stamped, stamp.is_some());
        let at = stamp.unwrap_or(match event.timestamp {
            None => arrival,
            // It is timed from the event before. In a batch, its arrival would make the next events late.
            Some(_) if was_well_stamped && !self.reporting.ended => {
                Timestamp(self.context.now().0 + (arrival.0 - self.reporting.arrived_at.0).max(0))
            }
            Some(_) => arrival.max(self.context.now()),
        });
        if self.reporting.ended {
            let straggles = stamp.is_some_and(|at| at <= self.context.now());
            match &event.body {
                Body::SessionEnded { .. } | Body::RecommendationResult { .. } => return Applied::Ignored,
                Body::LlmCall(call) if straggles || self.context.activity.ledger.original(call).is_some() => {
                }
                _ if straggles => return Applied::Ignored,
                _ => self.reopen(event, at),
            }
        }
        self.reporting.arrived_at = self.reporting.arrived_at.max(arrival);
        if !self.reporting.ended {
            self.context.correct_time(event, at, self.reporting.arrived_at, &rules.scoring);
        }

        let shrunk = match self.context.apply(event, at, &rules.models, &rules.scoring) {
            // No later report would carry the correction.
            Effect::Repeated if self.reporting.ended && self.context.activity.bill.has_unreported() => None,
            Effect::Repeated => return Applied::Ignored,
            Effect::Copied => return Applied::Quietly,
            Effect::Applied => None,
            Effect::Compacted(shrunk) => Some(shrunk),
        };
        match &event.body {
            Body::SessionEnded { outcome } => {
                (self.reporting.ended, self.reporting.outcome) = (true, *outcome)
            }
            Body::RecommendationResult { recommendation_id, result } => {
                let (session, now) = (self.id(), self.context.now());
                self.reporting.alerts.settle(
                    &session,
                    recommendation_id,
                    *result,
                    now,
                    &rules.scoring.triggers,
                );
                let recommendation_id = recommendation_id.clone();
                let result = RecommendationResult { recommendation_id, result: *result };
                // A report holds one result, so one that is still waiting goes out now.
                if self.reporting.result.is_some() {
                    let report = self.judge(event, None, true, rules);
                    self.reporting.result = Some(result);
                    return report.map_or(Applied::Quietly, Applied::Reported);
                }
                self.reporting.result = Some(result);
            }
            _ => {}
        }
        self.judge(event, shrunk, false, rules).map_or(Applied::Quietly, Applied::Reported)
    }

    /// A session id that is used again starts afresh, but its reports go on counting up.
    fn reopen(&mut self, event: &Event, at: Timestamp) {
        let chunks = std::mem::take(&mut self.context.chunks);
        self.context = Context { chunks, ..Context::new(event, at) };
        let ReportingState { sequence, seen, reported_at, .. } = std::mem::take(&mut self.reporting);
        self.reporting =
            ReportingState { sequence, seen, reported_at, reopened: true, ..ReportingState::default() };
    }

    /// Ends the session. Returns its closing report, unless it has had one.
    pub fn expire(&mut self, rules: &Rules) -> Option<Report> {
        if std::mem::replace(&mut self.reporting.ended, true) {
            return None;
        }
        let params = rules.params(&self.context);
        let mut report = self.report(Cause::Expired, &Health::of(&self.context, params), params, rules);
        self.context.report_charges(&mut report.cost);
        Some(*report)
    }
}
