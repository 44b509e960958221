//! One trigger on its way to an agent, and the forms that it takes.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::rules::{ReceiverId, priority};
use crate::domain::event::{Body, Event, Verdict};
use crate::domain::report::{Action, Signal};
use crate::domain::string_enum;
use crate::domain::units::Timestamp;
use crate::formats::codec::{Advice, ReceivedReport};

/// Stored: add fields with defaults, and never rename one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Delivery {
    /// With this one recommendation, so that a receiver can't act on any that was held back.
    pub report: ReceivedReport,
    /// When the advice expires, on our clock.
    pub deadline: Timestamp,
    /// How long it was good for when it triggered.
    #[serde(default)]
    lifetime_ms: i64,
    pub not_before: Timestamp,
    /// Whether the latest report lists it. One that drops out may come back with no new trigger.
    pub holds: bool,
    pub tries: u32,
    /// A try may have been acted on, though no answer said so.
    pub doubtful: bool,
    /// Where the latest try went.
    #[serde(default)]
    pub receiver: Option<ReceiverId>,
}

#[derive(Debug, Clone)]
pub struct Call {
    pub session: String,
    /// Its place among the routes as they were when it began.
    pub route: usize,
    pub receiver: ReceiverId,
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
    pub transient: bool,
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
    pub action: String,
    pub priority: String,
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
    /// `report` has one recommendation.
    pub fn new(report: ReceivedReport, deadline: Timestamp) -> Self {
        let lifetime_ms = report.recommendations[0].expires_at.0 - report.timestamp.0;
        let not_before = Timestamp::default();
        Self {
            report,
            deadline,
            lifetime_ms,
            not_before,
            holds: true,
            tries: 0,
            doubtful: false,
            receiver: None,
        }
    }

    pub fn advice(&self) -> &Advice {
        &self.report.recommendations[0]
    }

    pub fn compacts(&self) -> bool {
        matches!(self.advice().action.parse(), Ok(Action::CompactContext | Action::ImmediateContextReset))
    }

    pub fn is_overflow(&self) -> bool {
        self.advice().signal == Signal::Overflow.as_str()
    }

    /// Whether `advice` asks for the same thing for the same cause, perhaps under a later id.
    pub fn is_like(&self, advice: &Advice) -> bool {
        (&self.advice().signal, &self.advice().action) == (&advice.signal, &advice.action)
    }

    pub fn lifetime_ms(&self) -> i64 {
        // A file of the first version has no `lifetime_ms`.
        self.lifetime_ms.max(self.advice().expires_at.0 - self.report.timestamp.0)
    }

    /// Overflow advice waits for the cap for only half of its life.
    pub fn overrides_cap(&self, now: Timestamp) -> bool {
        self.is_overflow() && now.0 >= self.deadline.0 - self.lifetime_ms() / 2
    }

    /// Sorts the most urgent first.
    pub fn urgency(&self) -> impl Ord + use<> {
        (Reverse((self.is_overflow(), priority(self.advice()))), self.deadline)
    }

    /// Takes a later report of the session. The advice lasts as long as reports list it, and goes out
    /// with their figures, unless the receiver may already have a body under this key.
    pub fn refresh(
        &mut self,
        report: &ReceivedReport,
        deadline: impl Fn(&Advice) -> Timestamp,
        is_under_way: bool,
    ) {
        let is_ours =
            |advice: &Advice| advice.id == self.advice().id || (self.doubtful && self.is_like(advice));
        let position = report.recommendations.iter().position(is_ours);
        self.holds = position.is_some() && report.is_enforced();
        let Some(position) = position else { return };
        let advice = &report.recommendations[position];
        self.deadline = self.deadline.max(deadline(advice));
        if !(self.doubtful || is_under_way)
            && advice.attempt == self.advice().attempt
            // Only the trigger has the whole of a long list.
            && advice.chunks_left_out.is_none()
            && let Ok(latest) = report.with_only(position)
        {
            self.report = latest;
        }
    }

    /// Standard Webhooks allows no full stop in an id.
    fn key(&self) -> String {
        let plain = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
        format!("{}-{}", self.advice().id.replace(|letter| !plain(letter), "_"), self.advice().attempt)
    }

    pub fn call(&self, session: &str, route: usize, receiver: ReceiverId, began: Timestamp) -> Call {
        Call {
            session: session.to_owned(),
            route,
            receiver,
            began,
            key: self.key(),
            body: self.report.json().to_owned(),
        }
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
        let Advice { id, attempt, action, priority, .. } = self.advice().clone();
        Notice {
            outcome,
            agent_id: self.report.agent_id.clone(),
            session_id: self.report.session_id.clone(),
            recommendation_id: id,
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
