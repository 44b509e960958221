//! Building a session's report.

use super::Rules;
use super::session::Session;
use crate::domain::event::Cause;
use crate::domain::limits::LONGEST_PAUSE_SECONDS;
use crate::domain::report::{ContextSummary, ModelSummary, Report, SCHEMA_VERSION, SessionSummary};
use crate::domain::units::{Timestamp, round};
use crate::scoring::health::{Health, ScoringParams};

impl Session {
    /// What every id of this session starts with.
    pub(super) fn id(&self) -> String {
        // Every report has one, and `format!` is slow.
        let started_at = self.context.identity.started_at.0 as u64;
        let [key, time] = [self.key.short(), started_at].map(hex_digits);
        let mut id = Vec::with_capacity(48);
        id.extend_from_slice(&key);
        id.push(b'.');
        id.extend_from_slice(&time[(started_at | 1).leading_zeros() as usize / 4..]);
        String::from_utf8(id).expect("hex digits are ASCII")
    }

    pub(super) fn report(
        &mut self,
        cause: Cause,
        health: &Health,
        params: ScoringParams,
        rules: &Rules,
    ) -> Box<Report> {
        self.reporting.sequence += 1;
        self.reporting.reported_at = self.report_time();
        let (who, model) = (&self.context.identity, params.model);
        let report = Box::new(Report {
            schema_version: SCHEMA_VERSION,
            report_id: self.id() + "-" + itoa::Buffer::new().format(self.reporting.sequence),
            sequence: self.reporting.sequence,
            timestamp: self.reporting.reported_at,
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
            started_at: Some(who.started_at),
            lowest_score: self.reporting.lowest_score,
            model: ModelSummary {
                name: who.model.name.clone(),
                profile: model.profile.map(str::to_owned),
                context_window: model.window,
                window_source: model.source,
                onset: model.curve.onset,
                danger_zone: model.curve.danger_zone,
                limit_tokens: model.limit_source.map(|_| model.limit),
                limit_source: model.limit_source,
            },
            context: self.context_summary(health, params),
            window: self.context.window(),
            capacity: health.capacity,
            quality: health.quality,
            patterns: health.patterns,
            recommendations: Vec::new(),
            cost: self.context.cost(),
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

    /// History is in order of this, so it stands still when the session's clock is turned back.
    /// Only a time that is out by over a year is taken back.
    fn report_time(&self) -> Timestamp {
        let (now, last) = (self.context.now(), self.reporting.reported_at);
        if last > now.plus_seconds(LONGEST_PAUSE_SECONDS) { now } else { now.max(last) }
    }

    fn context_summary(&self, health: &Health, params: ScoringParams) -> ContextSummary {
        let activity = &self.context.activity;
        ContextSummary {
            tokens: activity.size.tokens,
            projected_tokens: health.forecast.projected,
            utilization: round(activity.size.tokens.get() / params.model.window.get(), 4),
            calls_until_full: health.forecast.calls_until_full,
            generation: activity.generation.number,
            last_call_id: activity.size.last_call_id.clone(),
            tokens_by_kind: self.context.tokens_by_kind(),
            mid_task: activity.turn.mid_task,
        }
    }

    fn summary(&self) -> SessionSummary {
        let (activity, ledger) = (&self.context.activity, &self.context.activity.ledger);
        let [input_tokens, cache_read_tokens, cache_write_tokens, output_tokens] = ledger.tokens;
        SessionSummary {
            started_at: self.context.identity.started_at,
            outcome: self.reporting.outcome,
            llm_calls: ledger.llm_calls,
            tool_calls: ledger.tool_calls - ledger.copied_tool_calls,
            input_tokens,
            cache_read_tokens,
            cache_write_tokens,
            output_tokens,
            peak_tokens: ledger.peak,
            lowest_score: self.reporting.lowest_score.unwrap_or(100.0),
            compactions: activity.generation.number,
            overflows: ledger.overflows,
            tokens_by_tool: self.context.tokens_by_tool(),
            tokens_by_mcp_server: self.context.tokens_by_mcp_server(),
        }
    }
}

fn hex_digits(number: u64) -> [u8; 16] {
    std::array::from_fn(|place| b"0123456789abcdef"[(number >> (60 - 4 * place)) as usize & 15])
}
