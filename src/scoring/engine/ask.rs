//! Answers a caller who asks how its session stands.
//!
//! An answer is never published and changes no later report, so a session has the same reports
//! whether or not anyone asks.

use serde::{Deserialize, Serialize};

use super::ask_state::bit;
use super::key::SessionKey;
use super::session::Session;
use super::{Applied, Engine, Refusal, Rules, Selected};
use crate::domain::event::{Cause, Event};
use crate::domain::report::{Recommendation, Report};
use crate::domain::units::Timestamp;
use crate::scoring::advice::Evidence;
use crate::scoring::health::Health;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Advice {
    Report(Box<Report>),
    NoSession,
    Refused(String),
    /// Answers a request to forget, and says when that arrived.
    Selected(Selected, Timestamp),
}

impl Engine {
    /// Call it straight after applying a request's `last` event. A request that is sent again has the
    /// same `fingerprint`.
    pub fn advise(&mut self, last: &Event, applied: &Result<Applied, Refusal>, fingerprint: u64) -> Advice {
        let key = SessionKey::of(&last.agent_id, last.session_id.as_deref());
        let (applied, session) = match (applied, self.sessions.get(key)) {
            (Err(refusal), _) => return Advice::Refused(refusal.to_string()),
            (_, None) => return Advice::NoSession,
            (Ok(applied), Some(session)) => (applied, session),
        };
        let signals = session.reporting.asks.answer(fingerprint);
        let is_cut =
            |advice: &Recommendation| signals & bit(advice.signal) != 0 && advice.chunks_left_out.is_some();
        let mut report = match applied {
            Applied::Reported(report) => report.clone(),
            Applied::Quietly | Applied::Ignored => session.preview(last.body.cause(), signals, &self.rules),
        };
        // To this caller they are triggers, and a trigger names all of its chunks.
        if report.recommendations.iter().any(is_cut) {
            report.recommendations = session.preview(report.cause, signals, &self.rules).recommendations;
        }
        report
            .recommendations
            .iter_mut()
            .for_each(|advice| advice.trigger = signals & bit(advice.signal) != 0);
        if !std::mem::replace(&mut session.unstored, true) {
            self.changed.push(key);
        }
        Advice::Report(report)
    }
}

impl Session {
    /// The session as it is now, under the number of its latest report, with `signals` as triggers.
    fn preview(&mut self, cause: Cause, signals: u32, rules: &Rules) -> Box<Report> {
        // Set aside, since copying them would take longer the longer the session.
        let pages = self.reporting.seen.pages.take();
        let saved = self.reporting.clone();
        let params = rules.params(&self.context);
        let health = Health::of(&self.context, params);
        let evidence = Evidence { context: &self.context, health: &health, params, alerts: &saved.alerts };
        let mut findings = if saved.ended { Vec::new() } else { evidence.findings() };
        let mut remedies = self.remedies.clone();
        evidence.weigh(&mut findings, &mut remedies, false);
        let (now, triggers) = (self.context.now(), &params.scoring.triggers);
        let mut listed = saved.alerts.clone().update(findings, now, saved.sequence + 1, false, triggers);
        listed.iter_mut().for_each(|advice| advice.trigger |= signals & bit(advice.signal()) != 0);
        let recommendations = evidence.recommend(&listed, &mut remedies, &self.id());
        let report = self.report(cause, &health, params, rules);
        self.reporting = saved;
        self.reporting.seen.pages = pages;
        let sequence = self.reporting.sequence;
        Box::new(Report {
            report_id: format!("{}-{sequence}", self.id()),
            sequence,
            recommendations,
            ..*report
        })
    }
}
