//! From report to agent: reads triggers, calls a webhook or a command, and says what came of it.
//!
//! A call is on disk before it is made, so a crash never repeats one. The next start reports it as unknown.

mod delivery;
mod metrics;
mod notify;
mod program;
mod routes;
mod rules;
mod scheduler;
pub mod source;
mod store;
#[cfg(test)]
mod tests;
mod webhook;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub use delivery::Notice;
pub use metrics::Metrics;
pub use routes::{Endpoint, Routes};
pub use rules::DeliveryRules;
pub use scheduler::Scheduler;
pub use store::Store;
pub use webhook::Poster;

use crate::domain::units::Timestamp;
use crate::formats::codec::ReceivedReport;
use crate::observe::clock;
use crate::observe::{Condition, Heartbeat};
use delivery::{DeliveryStatus, Outcome, Receipt};
use notify::Notifier;
use source::ReportSource;

const RESULTS_AT_ONCE: usize = 1000;
const RESEND_AFTER: Duration = Duration::from_secs(5);

pub struct Dispatcher {
    pub scheduler: Scheduler,
    pub store: Store,
    pub source: Box<dyn ReportSource>,
    /// One for each of the scheduler's routes.
    pub endpoints: Vec<Arc<Endpoint>>,
    pub notifiers: Vec<Notifier>,
    /// By the name of their notifier.
    pub posters: HashMap<String, Arc<Poster>>,
    /// The routes of settings that have been reloaded.
    pub reloads: mpsc::Receiver<Routes>,
    pub metrics: Metrics,
    pub pause_file: PathBuf,
    pub dry_run: bool,
    /// These two log why calls, and results, are held up.
    pub calls: Arc<Heartbeat>,
    pub results: Arc<Heartbeat>,
}

impl Dispatcher {
    /// Calls under way end where they began, and a message that is queued still goes to its own chat.
    pub fn set_routes(&mut self, Routes { rules, endpoints, notify }: Routes) -> Result<()> {
        (self.scheduler.rules, self.endpoints) = (rules, endpoints);
        let mut earlier = std::mem::take(&mut self.notifiers);
        for (route, poster) in notify {
            let mut notifier = Notifier::new(route);
            match earlier.iter().position(|known| known.name() == notifier.name()) {
                Some(at) => notifier = earlier.remove(at).with_route_of(notifier),
                None => self.store.restore(&mut notifier).context("can't read the --db file")?,
            }
            self.posters.insert(notifier.name(), poster);
            self.notifiers.push(notifier);
        }
        earlier.iter_mut().for_each(|notifier| notifier.is_removed = true);
        self.notifiers.extend(earlier.into_iter().filter(Notifier::has_work));
        Ok(())
    }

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
        // Calls that a crash cut short are shown before the file forgets them, in case of another.
        self.show_notices(&mut show)?;
        loop {
            let reports = self.source.gather()?;
            if let Some(routes) = self.reloads.try_iter().last() {
                self.set_routes(routes)?;
            }
            let now = clock::now();
            reports.iter().for_each(|(arrival, report)| self.read(report, *arrival, now));
            posts.try_iter().for_each(|(name, outcome): (String, _)| self.finish_post(&name, &outcome, now));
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
            self.show_notices(&mut show)?;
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

    fn show_notices(&mut self, show: &mut impl FnMut(&Notice) -> Result<()>) -> Result<()> {
        for mut notice in self.scheduler.notices.drain(..) {
            if self.dry_run && notice.outcome == DeliveryStatus::Applied {
                notice.outcome = DeliveryStatus::DryRun;
            }
            self.metrics.outcomes.get_or_create(&[("outcome", notice.outcome.as_str())]).inc();
            show(&notice)?;
        }
        Ok(())
    }

    fn read(&mut self, report: &ReceivedReport, arrival: Timestamp, now: Timestamp) {
        self.scheduler.read(report, arrival, now);
        for (_, advice) in report.triggers() {
            if now < self.scheduler.rules.deadline(report, advice, arrival) {
                self.notifiers.iter_mut().for_each(|notifier| notifier.read(report, advice, now));
            }
        }
    }

    fn start_posts(&mut self, runtime: &Handle, posted: &mpsc::Sender<(String, Outcome)>) {
        for (route, notifier) in self.notifiers.iter_mut().enumerate() {
            let Some(body) = notifier.start(clock::now()) else { continue };
            if self.dry_run {
                tracing::info!("trigger.notify number {} would post {body}", route + 1);
                notifier.finish(&Ok(()), clock::now());
                continue;
            }
            let name = notifier.name();
            let (poster, posted) = (Arc::clone(&self.posters[&name]), posted.clone());
            runtime.spawn(async move { _ = posted.send((name, poster.post(body).await)) });
        }
    }

    fn finish_post(&mut self, name: &str, outcome: &Outcome, now: Timestamp) {
        let is_its = |notifier: &Notifier| notifier.is_posting && notifier.name() == name;
        let Some(route) = self.notifiers.iter().position(is_its) else { return };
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
