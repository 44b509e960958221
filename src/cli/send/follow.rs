//! `send --follow`: batches from each path in turn, waiting out any outage, until a signal.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

use super::destination::{Destination, Refused, with_grace};
use super::{Send, Totals};
use crate::cli::input::unreadable;
use crate::cli::timeline::printable;
use crate::config::Config;
use crate::domain::event::Event;
use crate::kafka::SetupError;
use crate::observe::{Condition, Heartbeat, Stats};
use crate::runtime::daemon::{retry_until_ready, stop_on_signals};
use crate::runtime::follow::{Follower, LegacyFile};
use crate::runtime::sent_log::SentLog;

const POLL: Duration = Duration::from_millis(200);
/// With nothing to send, a new destination at the same address is noticed this soon.
const IDLE_CHECK: Duration = Duration::from_secs(5);

struct Sender<'a> {
    command: &'a Send,
    destination: Destination,
    heartbeat: &'a Heartbeat,
    stop: &'a CancellationToken,
    totals: Totals,
}

/// None if the destination was never reached.
pub async fn run(command: &Send, config: &Config) -> Result<Option<Totals>> {
    let roots = roots(&command.inputs.files)?;
    let (stop, heartbeat) = (CancellationToken::new(), Stats::new().heartbeat("send", true));
    stop_on_signals(&stop)?;
    let connect = async || {
        command.connect(config).await.map_err(|error| error.downcast().unwrap_or_else(SetupError::Refused))
    };
    let Some(destination) = retry_until_ready(&heartbeat, &stop, connect).await? else { return Ok(None) };
    let brokers = config.kafka.brokers().filter(|_| command.url.is_none()).unwrap_or_default();
    let address = format!("{brokers} {}", destination.name());
    let totals = Totals::to(&destination);
    let mut sender = Sender { command, destination, heartbeat: &heartbeat, stop: &stop, totals };
    while let Some(id) = sender.persist(|| sender.destination.id()).await? {
        sender.follow(&roots, &address, &id).await?;
    }
    Ok(Some(sender.totals))
}

/// The paths in full, without any that lies inside another.
fn roots(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut roots = Vec::new();
    for path in paths {
        let is_plain = path != "-" && (path.is_dir() || path.is_file() || !path.exists());
        ensure!(is_plain, "--follow takes files and folders; a pipe is sent as it comes without it");
        let root = fs::canonicalize(path).map_err(|error| unreadable(path, error))?;
        // A link to a file, such as `latest.jsonl`, may be pointed at another.
        roots.push(if path.is_file() && path.is_symlink() { std::path::absolute(path)? } else { root });
    }
    roots.sort();
    roots.dedup_by(|inner, outer| inner.starts_with(outer));
    Ok(roots)
}

impl Sender<'_> {
    /// Returns after a signal, or once the destination is no longer the one with this `id`.
    async fn follow(&mut self, roots: &[PathBuf], address: &str, id: &str) -> Result<()> {
        let mut followers = Vec::new();
        for root in roots {
            let log = SentLog::of(id)?;
            if let Some(legacy) = LegacyFile::find(root, address)? {
                let Some(refused) = self.deliver(&legacy.unconfirmed()?, id).await? else { return Ok(()) };
                refused.iter().for_each(|(_, cause)| say(&format!("an earlier event was refused: {cause}")));
                legacy.move_into(&log)?;
            }
            say(&format!(
                "following {}; what has been sent is recorded in {}",
                root.display(),
                log.path.display()
            ));
            followers.push(Follower::new(root, log));
        }
        let mut checked = Instant::now();
        while !self.stop.is_cancelled() {
            let mut is_idle = true;
            for follower in &mut followers {
                let Some(batch) = follower.next_batch()? else { continue };
                is_idle = false;
                batch.problems.iter().for_each(|problem| say(problem));
                let refused = if batch.events.is_empty() {
                    Some(Vec::new())
                } else {
                    self.deliver(&batch.events, id).await?
                };
                let Some(refused) = refused else { return Ok(()) };
                for (position, cause) in &refused {
                    let place = batch.places.get(*position);
                    place.inspect(|(file, line)| say(&format!("{}, line {line}: {cause}", file.display())));
                }
                follower.confirm(batch, refused.into_iter().map(|(position, _)| position))?;
            }
            if is_idle {
                self.stop.run_until_cancelled(tokio::time::sleep(POLL)).await;
            }
            if checked.elapsed() > IDLE_CHECK {
                // One try, since the files must still be watched in an outage. The next batch reports it.
                if let Some(Ok(now)) = self.stop.run_until_cancelled(self.destination.id()).await
                    && now != id
                {
                    break;
                }
                checked = Instant::now();
            }
        }
        Ok(())
    }

    /// None after a signal, or if the destination has changed: a new one must get the start first.
    async fn deliver(&mut self, events: &[Event], id: &str) -> Result<Option<Refused>> {
        let events = Vec::from_iter(events.iter().map(|event| self.command.inputs.overridden(event.clone())));
        let attempt = async || match self.destination.id().await? == id {
            true => self.destination.send(&events).await.map(Some),
            false => Ok(None),
        };
        let refused = self.persist(attempt).await?.flatten();
        self.totals.sent += refused.as_ref().map_or(0, |refused| events.len().saturating_sub(refused.len()));
        Ok(refused)
    }

    /// Waits out an outage. None after a signal.
    async fn persist<T, F>(&self, attempt: impl Fn() -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<T, SetupError>>,
    {
        let done = with_grace(self.stop, retry_until_ready(self.heartbeat, self.stop, attempt)).await;
        Ok(done.transpose()?.flatten().inspect(|_| self.heartbeat.beat(Condition::Working)))
    }
}

fn say(text: &str) {
    eprintln!("{}", printable(text));
}
