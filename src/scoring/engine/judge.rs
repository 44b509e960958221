//! Scoring a session after an event, and deciding whether that is worth a report.

use super::Rules;
use super::session::{Session, SizeTrigger};
use crate::domain::event::{Body, Cause, Event};
use crate::domain::report::{Compaction, Recommendation, Report, Signal, Status};
use crate::domain::units::{Tokens, round};
use crate::scoring::advice::{Alerts, Evidence, Listed};
use crate::scoring::context::Shrinkage;
use crate::scoring::health::{Health, ScoringParams};
use crate::scoring::models::Lesson;

impl Session {
    pub(super) fn judge(
        &mut self,
        event: &Event,
        shrunk: Option<Shrinkage>,
        must_report: bool,
        rules: &Rules,
    ) -> Option<Box<Report>> {
        if let Some(shrunk) = shrunk {
            // No later call can bear out the last size before a compaction.
            self.context.learn(Lesson::Spike(shrunk.sent), &rules.models);
        }
        if let Some(lesson) = shrunk.and_then(|shrunk| self.lesson(shrunk, event)) {
            self.context.learn(lesson, &rules.models);
        }
        let params = rules.params(&self.context);
        let health = Health::of(&self.context, params);
        let (score, cause) = (health.headline.score(), event.body.cause());
        let compaction = shrunk.map(|shrunk| self.close_generation(shrunk, event, score));
        let always = matches!(cause, Cause::LlmCall | Cause::Compacted | Cause::SessionEnded);
        let is_reporting = always || self.reporting.status != Status::of(score);
        let listed = self.list_advice(cause, is_reporting, &health, params, rules);

        let reporting = &mut self.reporting;
        reporting.lowest_score = Some(reporting.lowest_score.map_or(score, |lowest| lowest.min(score)));
        if !self.context.activity.size.has_just_fallen() {
            reporting.settled_score = Some(score);
        }
        reporting.status = Status::of(score);
        if !(must_report || is_reporting || listed.iter().any(|advice| advice.trigger)) {
            return None;
        }
        let recommendations = self.recommend(&listed, &health, params);
        let mut report = self.report(cause, &health, params, rules);
        (report.recommendations, report.compaction) = (recommendations, compaction);
        self.context.report_charges(&mut report.cost);
        report.trace_id.clone_from(&event.trace_id);
        if let Body::LlmCall(call) = &event.body {
            report.error.clone_from(&call.error);
        }
        Some(report)
    }

    /// A compaction shows the agent's own limit, unless a person or our advice brought it about.
    fn lesson(&self, Shrinkage { sent, reached, .. }: Shrinkage, event: &Event) -> Option<Lesson> {
        let (forced, was_advised) = match &event.body {
            Body::Compacted(compacted) => (compacted.forced, compacted.recommendation_id.is_some()),
            _ => (None, false),
        };
        let teaches = forced.unwrap_or(!was_advised && !self.reporting.alerts.have_advised_compacting());
        (teaches && sent > Tokens::ZERO).then_some(Lesson::Compacted {
            sent,
            reached,
            forced: forced.is_some(),
        })
    }

    fn list_advice(
        &mut self,
        cause: Cause,
        is_reporting: bool,
        health: &Health,
        params: ScoringParams,
        rules: &Rules,
    ) -> Vec<Listed> {
        let Self { context, reporting, remedies, .. } = self;
        if reporting.ended {
            return Vec::new();
        }
        let evidence = Evidence { context, health, params, alerts: &reporting.alerts };
        let mut findings = evidence.findings();
        evidence.weigh(&mut findings, remedies, is_reporting);
        for finding in &mut findings {
            finding.mute_if(|signal| rules.mutes(context, signal, reporting.arrived_at));
        }
        if cause == Cause::ChunksRemoved {
            reporting.alerts.relieve(&findings);
        }
        let doubtful = context.activity.size.has_just_fallen();
        reporting.alerts.update(
            findings,
            context.now(),
            reporting.sequence + 1,
            doubtful,
            &params.scoring.triggers,
        )
    }

    fn recommend(
        &mut self,
        listed: &[Listed],
        health: &Health,
        params: ScoringParams,
    ) -> Vec<Recommendation> {
        let session = if listed.is_empty() { String::new() } else { self.id() };
        let evidence = Evidence { context: &self.context, health, params, alerts: &self.reporting.alerts };
        let advice = evidence.recommend(listed, &mut self.remedies, &session);
        let is_about_size = |advice: &&Recommendation| {
            advice.trigger && matches!(advice.signal, Signal::Overflow | Signal::Degradation | Signal::Cost)
        };
        if let Some(size_trigger) = advice.iter().find(is_about_size) {
            let (id, gain) = (size_trigger.id.clone(), size_trigger.estimated_quality_gain);
            self.reporting.size_trigger = Some(SizeTrigger { id, at: self.context.now(), gain });
        }
        advice
    }

    fn close_generation(&mut self, shrunk: Shrinkage, event: &Event, score: f64) -> Compaction {
        self.reporting.alerts = Alerts::default();
        let size_trigger = self.reporting.size_trigger.take();
        let (named, forced) = match &event.body {
            Body::Compacted(compacted) => (compacted.recommendation_id.clone(), compacted.forced),
            _ => (None, None),
        };
        Compaction {
            forced: forced.or(named.is_some().then_some(false)),
            mid_task: shrunk.mid_task,
            inferred: shrunk.inferred,
            delay_seconds: size_trigger
                .as_ref()
                .map(|size_trigger| shrunk.at.seconds_since(size_trigger.at).max(0.0)),
            predicted_gain: size_trigger.as_ref().map(|size_trigger| size_trigger.gain),
            recommendation_id: named.or(size_trigger.map(|size_trigger| size_trigger.id)),
            tokens_freed: shrunk.freed,
            actual_gain: round(score - self.reporting.settled_score.unwrap_or(score), 1),
        }
    }
}
