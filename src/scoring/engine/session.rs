//! One session's life: which events count, and which of them get a report.

use serde::{Deserialize, Serialize};

use super::state::SessionKey;
use super::{Applied, Rules};
use crate::domain::event::{Body, Cause, Event, Outcome};
use crate::domain::limits::RESEND_HORIZON;
use crate::domain::report::{
    Compaction, ContextSummary, ModelSummary, Recommendation, RecommendationResult, Report, SCHEMA_VERSION,
    SessionSummary, Signal, Status,
};
use crate::domain::units::{Timestamp, round};
use crate::scoring::advice::{Alerts, Evidence, Listed, Remedy};
use crate::scoring::context::{Context, Effect, Recent, ShortHash, Shrinkage, Tracked};
use crate::scoring::fleet_metrics::{MetricSlot, SessionStatus};
use crate::scoring::health::{Health, ScoringParams};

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
    sequence: u32,
    pub seen: Recent<ShortHash>,
    status: Status,
    lowest_score: Option<f64>,
    /// The latest score before any fall in size, for a compaction's gain to be measured from.
    settled_score: Option<f64>,
    alerts: Alerts,
    /// The latest trigger about size in this generation.
    size_trigger: Option<SizeTrigger>,
    /// Waits for the next report.
    result: Option<RecommendationResult>,
    /// An ended session stays until it is idle, so that resends are still known.
    pub ended: bool,
    outcome: Option<Outcome>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct SizeTrigger {
    id: String,
    at: Timestamp,
    gain: f64,
}

impl Session {
    pub fn new(key: SessionKey, first: &Event, at: Timestamp) -> Self {
        Self {
            key,
            context: Context::new(first, at),
            reporting: ReportingState::default(),
            remedies: Tracked::default(),
            unstored: false,
            slot: MetricSlot::default(),
        }
    }

    pub fn status_for_metrics(&mut self) -> SessionStatus<'_> {
        let Self { slot, context, reporting, .. } = self;
        let status = (!reporting.ended).then_some(reporting.status);
        SessionStatus { slot, identity: &context.identity, status, arrived_at: reporting.arrived_at }
    }

    pub fn apply(&mut self, event: &Event, arrival: Timestamp, rules: &Rules) -> Applied {
        let id = event.event_id.as_deref().map(ShortHash::of);
        let seen = &self.reporting.seen;
        if id.is_some_and(|id| seen.may_hold(id) && seen.iter().any(|known| known == id)) {
            return Applied::Ignored;
        }
        let at = event.timestamp.unwrap_or(arrival);
        if self.reporting.ended {
            let straggles = event.timestamp.is_some_and(|at| at <= self.context.now());
            match &event.body {
                Body::SessionEnded { .. } | Body::RecommendationResult { .. } => return Applied::Ignored,
                Body::LlmCall(call) if straggles || self.context.activity.ledger.repeats(call) => {}
                _ if straggles => return Applied::Ignored,
                _ => self.reopen(event, at),
            }
        }
        if let Some(id) = id {
            self.reporting.seen.remember(&id, RESEND_HORIZON);
        }
        self.reporting.arrived_at = self.reporting.arrived_at.max(arrival);

        let shrunk = match self.context.apply(event, at, &rules.models, &rules.scoring) {
            Effect::Repeated => return Applied::Ignored,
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
                self.reporting.result = Some(RecommendationResult { recommendation_id, result: *result });
            }
            _ => {}
        }
        self.judge(event, shrunk, rules).map_or(Applied::Quietly, Applied::Reported)
    }

    /// A session id that is used again starts afresh, but its reports go on counting up.
    fn reopen(&mut self, event: &Event, at: Timestamp) {
        let chunks = std::mem::take(&mut self.context.chunks);
        self.context = Context { chunks, ..Context::new(event, at) };
        let ReportingState { sequence, seen, .. } = std::mem::take(&mut self.reporting);
        self.reporting = ReportingState { sequence, seen, ..ReportingState::default() };
    }

    fn judge(&mut self, event: &Event, shrunk: Option<Shrinkage>, rules: &Rules) -> Option<Box<Report>> {
        let params = rules.params(&self.context);
        let health = Health::of(&self.context, params);
        let (score, cause) = (health.headline.score(), event.body.cause());
        let compaction = shrunk.map(|shrunk| self.close_generation(shrunk, event, score));
        let listed = self.list_advice(cause, &health, params);

        let reporting = &mut self.reporting;
        reporting.lowest_score = Some(reporting.lowest_score.map_or(score, |lowest| lowest.min(score)));
        if !self.context.activity.size.has_just_fallen() {
            reporting.settled_score = Some(score);
        }
        let always = matches!(cause, Cause::LlmCall | Cause::Compacted | Cause::SessionEnded);
        let changed = std::mem::replace(&mut reporting.status, Status::of(score)) != Status::of(score);
        if !(always || changed || listed.iter().any(|advice| advice.trigger)) {
            return None;
        }
        let recommendations = self.recommend(&listed, &health, params);
        let mut report = self.report(cause, &health, params, rules);
        (report.recommendations, report.compaction) = (recommendations, compaction);
        report.trace_id.clone_from(&event.trace_id);
        if let Body::LlmCall(call) = &event.body {
            report.error.clone_from(&call.error);
        }
        Some(report)
    }

    fn list_advice(&mut self, cause: Cause, health: &Health, params: ScoringParams) -> Vec<Listed> {
        let Self { context, reporting, .. } = self;
        if reporting.ended {
            return Vec::new();
        }
        let findings = Evidence { context, health, params, alerts: &reporting.alerts }.findings();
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
            advice.trigger && matches!(advice.signal, Signal::Overflow | Signal::Degradation)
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
        let named = match &event.body {
            Body::Compacted(compacted) => compacted.recommendation_id.clone(),
            _ => None,
        };
        Compaction {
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

    /// Ends the session. Returns its closing report, unless it has had one.
    pub fn expire(&mut self, rules: &Rules) -> Option<Report> {
        if std::mem::replace(&mut self.reporting.ended, true) {
            return None;
        }
        let params = rules.params(&self.context);
        let report = self.report(Cause::Expired, &Health::of(&self.context, params), params, rules);
        Some(Report { timestamp: report.timestamp.plus_seconds(rules.scoring.idle_seconds), ..*report })
    }

    /// What every id of this session starts with.
    fn id(&self) -> String {
        // Every report has one, and `format!` is slow.
        let started_at = self.context.identity.started_at.0 as u64;
        let [key, time] = [self.key.short(), started_at].map(hex_digits);
        let mut id = Vec::with_capacity(48);
        id.extend_from_slice(&key);
        id.push(b'.');
        id.extend_from_slice(&time[(started_at | 1).leading_zeros() as usize / 4..]);
        String::from_utf8(id).expect("hex digits are ASCII")
    }

    fn report(&mut self, cause: Cause, health: &Health, params: ScoringParams, rules: &Rules) -> Box<Report> {
        self.reporting.sequence += 1;
        let (who, model) = (&self.context.identity, params.model);
        let report = Box::new(Report {
            schema_version: SCHEMA_VERSION,
            report_id: self.id() + "-" + itoa::Buffer::new().format(self.reporting.sequence),
            sequence: self.reporting.sequence,
            timestamp: self.context.now(),
            cause,
            agent_id: who.agent_id.clone(),
            session_id: who.session_id.clone(),
            agent_name: who.agent_name.clone(),
            parent_agent_id: who.parent_agent_id.clone(),
            task_id: who.task.as_ref().map(|task| task.id.clone()),
            trace_id: None,
            labels: who.labels.clone(),
            policy: rules.applied_policy(&self.context, self.key.short()),
            health_score: health.headline.score(),
            status: health.headline.status(),
            limiting_signal: health.headline.limiting_signal(),
            model: ModelSummary {
                name: who.model.name.clone(),
                profile: model.profile.map(str::to_owned),
                context_window: model.window,
                window_source: model.source,
                onset: model.curve.onset,
                danger_zone: model.curve.danger_zone,
            },
            context: self.context_summary(health, params),
            window: self.context.window(),
            capacity: health.capacity,
            quality: health.quality,
            patterns: health.patterns,
            recommendations: Vec::new(),
            error: None,
            compaction: None,
            result: self.reporting.result.take(),
            session: self.reporting.ended.then(|| self.summary()),
        });
        if self.reporting.ended {
            self.context.chunks.clear();
        }
        report
    }

    fn context_summary(&self, health: &Health, params: ScoringParams) -> ContextSummary {
        let activity = &self.context.activity;
        let mut tokens_by_kind = std::collections::BTreeMap::new();
        for (kind, tokens) in self.context.chunks.by_kind() {
            *tokens_by_kind.entry(kind).or_default() += tokens;
        }
        ContextSummary {
            tokens: activity.size.tokens,
            projected_tokens: health.forecast.projected,
            utilization: round(activity.size.tokens.get() / params.model.window.get(), 4),
            calls_until_full: health.forecast.calls_until_full,
            generation: activity.generation.number,
            last_call_id: activity.size.last_call_id.clone(),
            tokens_by_kind,
        }
    }

    fn summary(&self) -> SessionSummary {
        let (activity, ledger) = (&self.context.activity, &self.context.activity.ledger);
        let [input_tokens, cache_read_tokens, cache_write_tokens, output_tokens] = ledger.tokens;
        SessionSummary {
            started_at: self.context.identity.started_at,
            outcome: self.reporting.outcome,
            llm_calls: ledger.llm_calls,
            tool_calls: ledger.tool_calls,
            input_tokens,
            cache_read_tokens,
            cache_write_tokens,
            output_tokens,
            peak_tokens: ledger.peak,
            lowest_score: self.reporting.lowest_score.unwrap_or(100.0),
            compactions: activity.generation.number,
            overflows: ledger.overflows,
        }
    }
}

fn hex_digits(number: u64) -> [u8; 16] {
    std::array::from_fn(|place| b"0123456789abcdef"[(number >> (60 - 4 * place)) as usize & 15])
}
