//! What to do about a context's health, and when to say so.

mod alerts;
mod content;
mod cost;
pub mod eviction;
mod remedy;
mod size;

use std::cmp::Reverse;

pub use alerts::{Alerts, Listed};
pub use remedy::Remedy;

use crate::domain::report::{Action, Priority, Recommendation, Signal, Status};
use crate::domain::units::Tokens;
use crate::scoring::context::{Context, Tracked};
use crate::scoring::harness::{self, Harness};
use crate::scoring::health::{CRITICAL, HIGH, Health, ScoringParams, is_inferred};

/// A signal that takes less of the score than this gets `low` advice.
const MEDIUM: f64 = 0.05;

/// To add a detector, write its three functions and list it here. Ties are advised in this order.
const DETECTORS: &[Detector] = &[
    size::THRASH,
    size::OVERFLOW,
    size::DEGRADATION,
    content::POISONING,
    content::LOOP,
    content::CONTAMINATION,
    content::CLASH,
    content::DISTRACTION,
    content::CONFUSION,
    content::STALENESS,
    content::LOST_IN_MIDDLE,
    size::FATIGUE,
    cost::COST,
];

struct Detector {
    signal: Signal,
    /// Runs after every event, so it must not walk the chunks.
    find: fn(&Evidence) -> Option<Finding>,
    /// Runs for every report that lists the advice.
    reason: fn(&Evidence, &Finding, &Remedy) -> String,
    /// Runs when the advice is raised or its grounds have moved. It may walk the chunks.
    remedy: fn(&Evidence, &Finding) -> Remedy,
}

/// All that a detector may look at.
pub struct Evidence<'a> {
    pub context: &'a Context,
    pub health: &'a Health,
    pub params: ScoringParams<'a>,
    pub alerts: &'a Alerts,
}

#[derive(Debug, Clone, Copy)]
pub struct Finding {
    signal: Signal,
    action: Action,
    priority: Priority,
    /// False while it holds only by hysteresis, when it may be listed but not triggered.
    firm: bool,
    /// Whether it gains enough to interrupt an agent for.
    worthwhile: bool,
    /// The tokens at fault.
    tokens: Tokens,
    known: remedy::Known,
}

impl Evidence<'_> {
    pub fn findings(&self) -> Vec<Finding> {
        DETECTORS.iter().filter_map(|detector| (detector.find)(self)).collect()
    }

    /// A finding whose priority follows from what its signal costs the score.
    fn finding(&self, signal: Signal, action: Action, tokens: Tokens) -> Finding {
        let priority = match self.health.headline.penalty(signal) {
            MEDIUM.. if self.is_inferred(signal) => Priority::Medium,
            CRITICAL.. => Priority::Critical,
            HIGH.. => Priority::High,
            MEDIUM.. => Priority::Medium,
            _ => Priority::Low,
        };
        Finding {
            signal,
            action,
            priority,
            firm: true,
            worthwhile: true,
            tokens,
            known: remedy::Known::default(),
        }
    }

    fn is_inferred(&self, signal: Signal) -> bool {
        is_inferred(signal, self.context, &self.health.quality)
    }

    fn can_evict(&self) -> bool {
        let harness = self.context.identity.labels.get(harness::NAME_LABEL).and_then(Harness::find);
        harness.is_none_or(|harness| harness.evicts)
    }

    /// Marks the findings that gain too little to trigger. Finding a gain takes a trial, so advice that
    /// was held back is looked at again only if `is_reporting`.
    pub fn weigh(&self, findings: &mut [Finding], remedies: &mut Tracked<Vec<Remedy>>, is_reporting: bool) {
        let rules = &self.params.scoring.triggers;
        // An agent must hear of an overflow even if nothing can be dropped, and cost advice gains money.
        let needs_a_gain = |signal| !matches!(signal, Signal::Overflow | Signal::Cost);
        for finding in findings.iter_mut().filter(|finding| finding.firm && needs_a_gain(finding.signal)) {
            let (found, detector) =
                (*finding, DETECTORS.iter().find(|detector| detector.signal == finding.signal));
            let work_out = detector.expect("a detector found it").remedy;
            let mut pays =
                |afresh| Remedy::cached(remedies, self, &found, afresh, work_out).gain >= rules.least_gain;
            if self.alerts.is_news(&found, self.context.now(), rules) {
                finding.worthwhile = pays(true);
            } else if self.alerts.is_held_back(&found) {
                finding.worthwhile = is_reporting && pays(false) && pays(true);
            }
        }
    }

    /// `finding`, if `measure` has reached `threshold`, or had and is still near it.
    fn past(&self, measure: f64, threshold: f64, finding: Finding) -> Option<Finding> {
        let eased = threshold * (1.0 - *self.params.scoring.triggers.hysteresis);
        let firm = measure >= threshold;
        let lingers = measure >= eased && self.alerts.is_listed(finding.signal, finding.action);
        (firm || lingers).then_some(Finding { firm: firm && finding.firm, ..finding })
    }

    /// Spells out the listed advice, most urgent first. `remedies` caches the costly part.
    pub fn recommend(
        &self,
        listed: &[Listed],
        remedies: &mut Tracked<Vec<Remedy>>,
        session: &str,
    ) -> Vec<Recommendation> {
        let is_listed = |remedy: &Remedy| listed.iter().any(|item| item.finding.signal == remedy.signal);
        if !remedies.iter().all(is_listed) {
            remedies.edit().retain(is_listed);
        }
        let healthy = self.health.headline.status() == Status::Healthy;
        let ceiling = if healthy { Priority::Medium } else { Priority::Critical };
        let mut advice = Vec::new();
        for detector in DETECTORS {
            let Some(item) = listed.iter().find(|item| item.finding.signal == detector.signal) else {
                continue;
            };
            let finding = &item.finding;
            let remedy = Remedy::cached(remedies, self, finding, item.trigger, detector.remedy);
            let chunks = (!remedy.chunks.is_empty()).then(|| remedy.chunks.clone());
            let drops = remedy::drops_chunks(finding.action);
            advice.push(Recommendation {
                id: alerts::id(session, item.raised, finding.signal),
                action: finding.action,
                signal: finding.signal,
                priority: finding.priority.min(ceiling),
                bucket: finding.action.bucket(),
                trigger: item.trigger,
                attempt: item.attempt,
                expires_at: item.expires_at,
                reason: (detector.reason)(self, finding, remedy),
                estimated_quality_gain: remedy.gain,
                target_tokens: remedy.target.or((finding.action == Action::CompactContext)
                    .then(|| self.health.forecast.projected - finding.tokens)),
                evict: chunks.clone().filter(|_| drops),
                chunk_ids: chunks.filter(|_| !drops),
                tool: remedy.tool.clone(),
                inferred: self.is_inferred(finding.signal),
                estimated_saving_usd: (finding.signal == Signal::Cost)
                    .then(|| cost::saving_usd(self))
                    .flatten(),
                chunks_left_out: (remedy.left_out > 0).then_some(remedy.left_out),
            });
        }
        advice.sort_by_key(|advice| Reverse(advice.priority));
        advice
    }
}

/// "1 call", "2 calls".
fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{} {noun}{}", Tokens(count), if count == 1 { "" } else { "s" })
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
