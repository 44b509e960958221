//! `send --follow`: batches from each path in turn, waiting out any outage, until a signal.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio_util::sync::CancellationToken;

use super::{Destination, Send};
use crate::cli::input::unreadable;
use crate::cli::timeline::printable;
use crate::config::Config;
use crate::domain::units::hash;
use crate::formats::files;
use crate::kafka::SetupError;
use crate::observe::{Condition, Heartbeat, Stats};
use crate::runtime::daemon::{retry_until_ready, stop_on_signals};
use crate::runtime::follow::{Batch, Follower};

const POLL: Duration = Duration::from_millis(200);
/// How long after a signal a batch that is under way may take to be confirmed.
const LAST_WAIT: Duration = Duration::from_secs(3);

struct BatchSender<'a> {
    command: &'a Send,
    destination: Destination,
    name: String,
    heartbeat: &'a Heartbeat,
    stop: &'a CancellationToken,
    sent: usize,
}

/// Returns the destination's name and the number of events sent, unless it was never reached.
pub async fn run(command: &Send, config: &Config) -> Result<Option<(String, usize)>> {
    let roots = roots(&command.inputs.files)?;
    let (stop, heartbeat) = (CancellationToken::new(), Stats::new().heartbeat("send", true));
    stop_on_signals(&stop)?;
    let connect = async || {
        command.connect(config).await.map_err(|error| error.downcast().unwrap_or_else(SetupError::Refused))
    };
    let Some((destination, name)) = retry_until_ready(&heartbeat, &stop, connect).await? else {
        return Ok(None);
    };
    let brokers = config.kafka.brokers().filter(|_| command.url.is_none()).unwrap_or_default();
    let address = format!("{brokers} {name}");
    let mut followers = roots.iter().map(|root| follower(root, &address)).collect::<Result<Vec<_>>>()?;

    let mut sender = BatchSender { command, destination, name, heartbeat: &heartbeat, stop: &stop, sent: 0 };
    for follower in &followers {
        sender.deliver(follower.unconfirmed()?, follower).await?;
    }
    while !stop.is_cancelled() {
        let mut is_idle = true;
        for follower in &mut followers {
            if !stop.is_cancelled()
                && let Some(batch) = follower.next_batch()?
            {
                is_idle = false;
                sender.deliver(batch, follower).await?;
            }
        }
        if is_idle {
            stop.run_until_cancelled(tokio::time::sleep(POLL)).await;
        }
    }
    Ok(Some((sender.name, sender.sent)))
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

fn follower(root: &Path, address: &str) -> Result<Follower> {
    let folder = files::state_folder("follow")?;
    fs::create_dir_all(&folder)
        .with_context(|| format!("can't write to {}; set XDG_STATE_HOME", folder.display()))?;
    let memory = folder.join(format!("{:016x}.db", hash(&format!("{address}\n{}", root.display()))));
    let follower = Follower::open(root, &memory)?;
    say(&format!("following {}; what has been sent is recorded in {}", root.display(), memory.display()));
    Ok(follower)
}

impl BatchSender<'_> {
    /// After a signal, a batch may be left unconfirmed. The next process sends it.
    async fn deliver(&mut self, Batch { events, places, problems }: Batch, from: &Follower) -> Result<()> {
        problems.iter().for_each(|problem| say(problem));
        if events.is_empty() {
            return Ok(());
        }
        let events = Vec::from_iter(events.into_iter().map(|event| self.command.inputs.overridden(event)));
        let too_late = async {
            self.stop.cancelled().await;
            tokio::time::sleep(LAST_WAIT).await;
        };
        let refused = tokio::select! {
            refused = retry_until_ready(self.heartbeat, self.stop, || self.destination.send(&events)) => refused?,
            () = too_late => None,
        };
        let Some(refused) = refused else { return Ok(()) };
        from.confirm()?;
        self.heartbeat.beat(Condition::Working);
        self.sent += events.len().saturating_sub(refused.len());
        for (position, cause) in refused {
            match places.get(position) {
                Some((file, line)) => say(&format!("{}, line {line}: {cause}", file.display())),
                None => say(&format!("an event from before the restart was refused: {cause}")),
            }
        }
        Ok(())
    }
}

fn say(text: &str) {
    eprintln!("{}", printable(text));
}
