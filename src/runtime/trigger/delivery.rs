//! One trigger on its way to an agent, and the forms that it takes.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::domain::event::{Body, Event, Verdict};
use crate::domain::report::{Action, Mode, Priority, Recommendation, Report};
use crate::domain::string_enum;
use crate::domain::units::Timestamp;
use crate::formats::codec::json;

/// Stored: add fields with defaults, and never rename one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Delivery {
    /// With this one recommendation, so that a receiver can't act on any that was held back.
    pub report: Report,
    pub deadline: Timestamp,
    pub not_before: Timestamp,
    /// Whether the latest report lists it. One that drops out may come back with no new trigger.
    pub holds: bool,
    pub tries: u32,
    /// A try may have been acted on, though no answer said so.
    pub doubtful: bool,
}

#[derive(Debug, Clone)]
pub struct Call {
    pub session: String,
    pub route: usize,
    pub began: Timestamp,
    /// The same for every try of one attempt.
    pub key: String,
    pub body: String,
}

pub type Outcome = Result<(), Failure>;

#[derive(Debug, Clone)]
pub struct Failure {
    pub cause: String,
    /// Another try may work.
    pub passing: bool,
    /// The receiver may have acted all the same.
    pub doubtful: bool,
}

/// A `recommendation_result` that is yet to be sent. Stored, as `Delivery` is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Receipt {
    agent_id: String,
    session_id: Option<String>,
    /// The report's, so that our clock never moves the session's.
    timestamp: Timestamp,
    key: String,
    recommendation_id: String,
    pub result: Verdict,
}

/// A line of output.
#[derive(Debug, Clone, Serialize)]
pub struct Notice {
    pub outcome: DeliveryStatus,
    pub agent_id: String,
    pub session_id: Option<String>,
    pub recommendation_id: String,
    pub attempt: u32,
    pub action: Action,
    pub priority: Priority,
    pub cause: Option<String>,
}

string_enum! {
    pub enum DeliveryStatus {
        Applied,
        Skipped,
        Failed,
        Retrying,
        Unknown,
        DryRun,
    }
}

impl Delivery {
    pub fn new(report: &Report, advice: &Recommendation, now: Timestamp) -> Self {
        let recommendations = vec![Recommendation { trigger: true, ..advice.clone() }];
        let report = Report { recommendations, ..report.clone() };
        let not_before = Timestamp::default();
        let mut delivery = Self { report, deadline: now, not_before, holds: true, tries: 0, doubtful: false };
        // An agent whose clock runs ahead doesn't get advice that lasts longer.
        delivery.deadline = advice.expires_at.min(Timestamp(now.0 + delivery.lifetime_ms()));
        delivery
    }

    pub fn advice(&self) -> &Recommendation {
        &self.report.recommendations[0]
    }

    pub fn compacts(&self) -> bool {
        matches!(self.advice().action, Action::CompactContext | Action::ImmediateContextReset)
    }

    pub fn lifetime_ms(&self) -> i64 {
        self.advice().expires_at.0 - self.report.timestamp.0
    }

    /// Sorts the most urgent first.
    pub fn urgency(&self) -> (Reverse<Priority>, Timestamp) {
        (Reverse(self.advice().priority), self.deadline)
    }

    /// Until its first try, an order takes on the latest figures and chunks.
    pub fn refresh(&mut self, report: &Report, now: Timestamp) {
        let listed = report.recommendations.iter().find(|advice| advice.id == self.advice().id);
        self.holds = listed.is_some() && report.policy.mode == Mode::Enforce;
        if let Some(advice) = listed.filter(|it| self.tries == 0 && it.attempt == self.advice().attempt) {
            *self = Self::new(report, advice, now);
        }
    }

    /// Standard Webhooks allows no full stop in an id.
    fn key(&self) -> String {
        let plain = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
        format!("{}-{}", self.advice().id.replace(|letter| !plain(letter), "_"), self.advice().attempt)
    }

    pub fn call(&self, session: &str, route: usize, began: Timestamp) -> Call {
        Call { session: session.to_owned(), route, began, key: self.key(), body: json::print(&self.report) }
    }

    pub fn receipt(&self, result: Verdict) -> Receipt {
        Receipt {
            agent_id: self.report.agent_id.clone(),
            session_id: self.report.session_id.clone(),
            timestamp: self.report.timestamp,
            key: self.key(),
            recommendation_id: self.advice().id.clone(),
            result,
        }
    }

    pub fn notice(&self, outcome: DeliveryStatus, cause: &str) -> Notice {
        let Recommendation { ref id, attempt, action, priority, .. } = *self.advice();
        Notice {
            outcome,
            agent_id: self.report.agent_id.clone(),
            session_id: self.report.session_id.clone(),
            recommendation_id: id.clone(),
            attempt,
            action,
            priority,
            cause: (!cause.is_empty()).then(|| cause.to_owned()),
        }
    }
}

impl Receipt {
    pub fn event(&self) -> Event {
        let (recommendation_id, result) = (self.recommendation_id.clone(), self.result);
        Event {
            session_id: self.session_id.clone(),
            timestamp: Some(self.timestamp),
            event_id: Some(format!("{}-{result}", self.key)),
            ..Event::new(&self.agent_id, Body::RecommendationResult { recommendation_id, result })
        }
    }
}
