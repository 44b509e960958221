//! Turns findings that come and go into triggers that fire once for each cause.

use serde::{Deserialize, Serialize};

use super::Finding;
use crate::domain::event::Verdict;
use crate::domain::report::{Action, Priority, Signal};
use crate::domain::units::Timestamp;
use crate::scoring::settings::Triggers;

/// The advice raised in this generation, whether or not it still holds.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Alerts(Vec<Alert>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Alert {
    signal: Signal,
    action: Action,
    /// The highest priority that has been triggered.
    peak: Priority,
    /// The sequence numbers of the reports that raised it first, and last.
    first_raised: u32,
    raised: u32,
    attempt: u32,
    expires_at: Timestamp,
    listed: bool,
    /// Set from when it clears until it next triggers.
    cleared_at: Option<Timestamp>,
    failed: bool,
    /// It hasn't triggered since it was raised, because it would gain too little or is muted.
    #[serde(default)]
    held_back: bool,
}

/// A finding as it is to be reported.
pub struct Listed {
    pub finding: Finding,
    pub trigger: bool,
    pub raised: u32,
    pub attempt: u32,
    pub expires_at: Timestamp,
}

impl Finding {
    /// It is still listed, and triggers if it holds once it is no longer muted.
    pub fn mute_if(&mut self, is_muted: impl Fn(Signal) -> bool) {
        self.worthwhile &= !is_muted(self.signal);
    }
}

impl Listed {
    pub fn signal(&self) -> Signal {
        self.finding.signal
    }
}

pub fn id(session: &str, raised: u32, signal: Signal) -> String {
    format!("{session}-{raised}-{signal}")
}

impl Alerts {
    pub fn is_listed(&self, signal: Signal, action: Action) -> bool {
        self.0.iter().any(|alert| alert.listed && alert.is(signal, action))
    }

    /// Whether a finding is new, has risen, or is back after the cool-down.
    pub(super) fn is_news(&self, finding: &Finding, now: Timestamp, rules: &Triggers) -> bool {
        self.find(finding).is_none_or(|alert| finding.priority > alert.peak || alert.has_cooled(now, rules))
    }

    pub(super) fn is_held_back(&self, finding: &Finding) -> bool {
        self.find(finding).is_some_and(|alert| alert.held_back)
    }

    fn find(&self, finding: &Finding) -> Option<&Alert> {
        self.0.iter().find(|alert| alert.is(finding.signal, finding.action))
    }

    pub fn have_advised_compacting(&self) -> bool {
        use Action::*;
        self.0
            .iter()
            .filter(|alert| !alert.held_back)
            .any(|alert| matches!(alert.action, PlanCompaction | CompactContext | ImmediateContextReset))
    }

    /// Takes the findings for report number `sequence`. If `size_is_doubtful`, advice about size
    /// doesn't count as cleared, so it won't fire again when the size comes back.
    pub fn update(
        &mut self,
        findings: Vec<Finding>,
        now: Timestamp,
        sequence: u32,
        size_is_doubtful: bool,
        rules: &Triggers,
    ) -> Vec<Listed> {
        let expiry = now.plus_seconds(rules.expiry_seconds);
        for alert in &mut self.0 {
            // The clock goes back when a wild timestamp is found out.
            alert.expires_at = alert.expires_at.min(expiry);
            alert.cleared_at = alert.cleared_at.map(|at| at.min(now));
            let holds = findings.iter().any(|finding| alert.is(finding.signal, finding.action));
            let about_size = matches!(alert.signal, Signal::Overflow | Signal::Degradation);
            if alert.listed && !holds && !(about_size && size_is_doubtful) {
                alert.listed = false;
                alert.cleared_at = Some(now);
                // A context that won't fit can't wait for the cool-down.
                alert.peak = alert.peak.min(Priority::High);
            }
        }
        findings.into_iter().map(|finding| self.list(finding, now, sequence, rules)).collect()
    }

    fn list(&mut self, finding: Finding, now: Timestamp, sequence: u32, rules: &Triggers) -> Listed {
        let expiry = now.plus_seconds(rules.expiry_seconds);
        // A context on its way down from stronger advice about its size needs no new trigger.
        let stronger = |alert: &Alert| match alert.signal {
            Signal::Overflow => true,
            Signal::Degradation => alert.action != finding.action && alert.peak > finding.priority,
            _ => false,
        };
        let quiet = finding.signal == Signal::Degradation
            && self.0.iter().any(|alert| stronger(alert) && !alert.has_cooled(now, rules));
        let is_due =
            self.is_news(&finding, now, rules) || (finding.worthwhile && self.is_held_back(&finding));

        let fresh = Alert {
            signal: finding.signal,
            action: finding.action,
            peak: finding.priority,
            first_raised: sequence,
            raised: sequence,
            attempt: 1,
            expires_at: expiry,
            listed: true,
            cleared_at: None,
            failed: false,
            held_back: !finding.worthwhile,
        };
        let known = self.0.iter().position(|alert| alert.is(finding.signal, finding.action));
        let position = known.unwrap_or_else(|| {
            self.0.push(fresh.clone());
            self.0.len() - 1
        });
        let alert = &mut self.0[position];
        let repeats = finding.signal == Signal::Overflow && finding.worthwhile;
        let mut trigger = known.is_none();
        if finding.firm && is_due {
            *alert = Alert { first_raised: alert.first_raised, ..fresh };
            trigger = true;
        } else if finding.firm && repeats && (alert.failed || now >= alert.expires_at) {
            alert.attempt += 1;
            (alert.expires_at, alert.cleared_at, alert.failed) = (expiry, None, false);
            trigger = true;
        }
        alert.listed = true;
        Listed {
            finding,
            trigger: trigger && finding.worthwhile && !quiet,
            raised: alert.raised,
            attempt: alert.attempt,
            // Other advice is never repeated, and is good for as long as it is listed.
            expires_at: if repeats { alert.expires_at } else { expiry },
        }
    }

    /// After an eviction, filling the window again is a rise and not the same crisis going on.
    pub fn relieve(&mut self, findings: &[Finding]) {
        for alert in &mut self.0 {
            let still_critical =
                |finding: &Finding| finding.signal == alert.signal && finding.priority == Priority::Critical;
            if !findings.iter().any(still_critical) {
                alert.peak = alert.peak.min(Priority::High);
            }
        }
    }

    /// Takes word of what became of the recommendation `about`.
    pub fn settle(&mut self, session: &str, about: &str, verdict: Verdict, now: Timestamp, rules: &Triggers) {
        let numbered = about.strip_prefix(session).and_then(|rest| rest.split('-').nth(1));
        let Some(raised) = numbered.and_then(|number| number.parse().ok()) else {
            return;
        };
        let meant = |alert: &&mut Alert| {
            (alert.first_raised..=alert.raised).contains(&raised)
                && id(session, raised, alert.signal) == about
        };
        for alert in self.0.iter_mut().filter(meant) {
            match verdict {
                // Without the cap, an endpoint that always fails would be called in a tight loop.
                Verdict::Failed => alert.failed = alert.attempt <= rules.quick_attempts,
                Verdict::Applied => alert.expires_at = now.plus_seconds(rules.expiry_seconds),
                Verdict::Skipped => {}
            }
        }
    }
}

impl Alert {
    fn has_cooled(&self, now: Timestamp, rules: &Triggers) -> bool {
        self.cleared_at.is_some_and(|at| now >= at.plus_seconds(rules.cooldown_seconds))
    }

    fn is(&self, signal: Signal, action: Action) -> bool {
        (self.signal, self.action) == (signal, action)
    }
}
