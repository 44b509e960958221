//! From report to agent: reads triggers, calls a webhook or a command, and says what came of it.
//!
//! A call is on disk before it is made, so a crash can lose one but never repeat one.

mod delivery;
mod metrics;
mod notify;
mod program;
mod rules;
mod scheduler;
pub mod source;
mod store;
#[cfg(test)]
mod tests;
mod webhook;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use delivery::Notice;
pub use metrics::Metrics;
pub use notify::Notifier;
pub use rules::DeliveryRules;
pub use scheduler::Scheduler;
pub use store::Store;
pub use webhook::Poster;

use crate::config;
use crate::domain::units::Timestamp;
use crate::formats::codec::ReceivedReport;
use crate::observe::clock;
use crate::observe::{Condition, Heartbeat};
use delivery::{Call, DeliveryStatus, Outcome, Receipt};
use program::Program;
use source::ReportSource;
use webhook::Webhook;

const RESULTS_AT_ONCE: usize = 1000;
const RESEND_AFTER: Duration = Duration::from_secs(5);

pub enum Endpoint {
    Webhook(Webhook),
    Program(Program),
    /// For a dry run that names none.
    Nowhere,
}

impl Endpoint {
    pub fn new(route: &config::Route, settings: &config::Trigger) -> Result<Self> {
        let timeout = settings.timeout();
        let secret = route.secret.as_ref().or(settings.secret.as_ref());
        match (&route.webhook, &route.command) {
            (Some(url), None) => Webhook::new(&url.0, secret, timeout).map(Self::Webhook),
            (None, Some(words)) => Program::new(words, timeout).map(Self::Program),
            _ => bail!("give either a webhook or a command"),
        }
    }

    async fn call(&self, call: &Call) -> Outcome {
        match self {
            Self::Webhook(webhook) => webhook.call(call).await,
            Self::Program(program) => program.call(call).await,
            Self::Nowhere => Ok(()),
        }
    }
}

pub struct Dispatcher {
    pub scheduler: Scheduler,
    pub store: Store,
    pub source: Box<dyn ReportSource>,
    /// One for each of the scheduler's routes.
    pub endpoints: Vec<Arc<Endpoint>>,
    pub notifiers: Vec<Notifier>,
    /// One for each notifier.
    pub posters: Vec<Arc<Poster>>,
    pub metrics: Metrics,
    pub pause_file: PathBuf,
    pub dry_run: bool,
    /// These two log why calls, and results, are held up.
    pub calls: Arc<Heartbeat>,
    pub results: Arc<Heartbeat>,
}

impl Dispatcher {
    /// Blocks until it is stopped and the calls under way have ended.
    pub fn run(
        mut self,
        runtime: &Handle,
        stop: &CancellationToken,
        mut show: impl FnMut(&Notice) -> Result<()>,
    ) -> Result<()> {
        let (finished, outcomes) = mpsc::channel();
        let (posted, posts) = mpsc::channel();
        let mut resend_at = Instant::now();
        loop {
            let reports = self.source.gather()?;
            let now = clock::now();
            reports.iter().for_each(|(arrival, report)| self.read(report, *arrival, now));
            posts.try_iter().for_each(|(route, outcome)| self.finish_post(route, &outcome, now));
            outcomes.try_iter().for_each(|(call, outcome)| self.scheduler.finish(&call, outcome, now));
            self.scheduler.tidy(now);
            // Nothing that may block comes between storing a call and making it.
            if !reports.is_empty() {
                self.save()?;
                self.source.commit()?;
            }
            let calls = if !stop.is_cancelled() && self.may_call() {
                self.scheduler.start(clock::now())
            } else {
                vec![]
            };
            self.save()?;
            for call in calls {
                let (endpoint, finished) = (Arc::clone(&self.endpoints[call.route]), finished.clone());
                runtime.spawn(async move {
                    let outcome = endpoint.call(&call).await;
                    _ = finished.send((call, outcome));
                });
            }
            if !stop.is_cancelled() {
                self.start_posts(runtime, &posted);
            }
            self.metrics.waiting.set(self.scheduler.waiting() as i64);
            for mut notice in self.scheduler.notices.drain(..) {
                if self.dry_run && notice.outcome == DeliveryStatus::Applied {
                    notice.outcome = DeliveryStatus::DryRun;
                }
                self.metrics.outcomes.get_or_create(&[("outcome", notice.outcome.as_str())]).inc();
                show(&notice)?;
            }
            if Instant::now() >= resend_at && !self.send_results() {
                resend_at = Instant::now() + RESEND_AFTER;
            }
            let is_busy =
                self.scheduler.is_calling() || self.notifiers.iter().any(|notifier| notifier.is_posting);
            if stop.is_cancelled() && !is_busy {
                return self.save();
            }
        }
    }

    fn read(&mut self, report: &ReceivedReport, arrival: Timestamp, now: Timestamp) {
        self.scheduler.read(report, arrival, now);
        for (_, advice) in report.triggers() {
            if now < self.scheduler.rules.deadline(report, advice, arrival) {
                self.notifiers.iter_mut().for_each(|notifier| notifier.read(report, advice, now));
            }
        }
    }

    fn start_posts(&mut self, runtime: &Handle, posted: &mpsc::Sender<(usize, Outcome)>) {
        for (route, notifier) in self.notifiers.iter_mut().enumerate() {
            let Some(body) = notifier.start(clock::now()) else { continue };
            if self.dry_run {
                tracing::info!("trigger.notify number {} would post {body}", route + 1);
                notifier.finish(&Ok(()), clock::now());
                continue;
            }
            let (poster, posted) = (Arc::clone(&self.posters[route]), posted.clone());
            runtime.spawn(async move { _ = posted.send((route, poster.post(body).await)) });
        }
    }

    fn finish_post(&mut self, route: usize, outcome: &Outcome, now: Timestamp) {
        self.notifiers[route].finish(outcome, now);
        let word = if outcome.is_ok() { "sent" } else { "failed" };
        self.metrics.notifications.get_or_create(&[("outcome", word)]).inc();
        if let Err(failure) = outcome {
            let fate = if failure.transient { "will be tried again" } else { "was dropped" };
            tracing::warn!("a message of trigger.notify number {} {fate}: {}", route + 1, failure.cause);
        }
    }

    fn save(&mut self) -> Result<()> {
        self.store
            .save(&mut self.scheduler, &mut self.notifiers, self.source.cursor())
            .context("can't write to the --db file")
    }

    fn may_call(&mut self) -> bool {
        let due = self.scheduler.has_due(clock::now());
        // If we can't tell whether the file is there, it may be.
        let paused = self.pause_file.try_exists().unwrap_or(true);
        if paused {
            self.calls.stall(format!("paused until {} is removed", self.pause_file.display()));
        } else if due && self.scheduler.is_at_cap() {
            self.calls.stall("trigger.max_per_minute has been reached");
        } else {
            self.calls.beat(Condition::Working);
        }
        // A report further on may show that the agent has compacted, or ended.
        due && !paused && self.source.is_caught_up()
    }

    /// Returns false if they must be sent again.
    fn send_results(&mut self) -> bool {
        let events = Vec::from_iter(self.scheduler.unsent().take(RESULTS_AT_ONCE).map(Receipt::event));
        if !(events.is_empty() || self.dry_run)
            && let Err(error) = self.source.send(&events)
        {
            self.results.stall(format!("can't send results: {error:#}"));
            return false;
        }
        self.results.beat(Condition::Working);
        self.scheduler.sent(events.len());
        true
    }
}
