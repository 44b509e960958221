//! Reads the settings file again, on SIGHUP and when it changes.
//!
//! The file's text is polled, since that sees every way of replacing it: a write, a rename, or the swap
//! of a link further up its path, as Kubernetes does.

use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::block_in_place;

use crate::config::{Config, Reloaded};
use crate::formats::files::read_text;
use crate::observe::{Condition, Heartbeat, Stats};

const POLL: Duration = Duration::from_millis(500);
/// A change waits until this many later polls have found the same, in case the file is half written.
const SETTLED_POLLS: u32 = 3;

/// The file's text, or why it can't be read.
type Reading = Result<String, String>;

pub struct Reloader {
    hangups: Signal,
    config: Config,
}

impl Reloader {
    /// From here on, SIGHUP doesn't end the process. One that comes before `start` waits for it.
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self { hangups: signal(SignalKind::hangup())?, config: config.clone() })
    }

    /// `apply` must put all of the new settings in force, or fail and change nothing.
    pub fn start(self, stats: &Stats, mut apply: impl FnMut(&Config) -> Result<()> + Send + 'static) {
        let Self { mut hangups, config } = self;
        // A pipe can be read only once.
        let Some((path, text)) = config.file().filter(|(path, _)| !path.exists() || path.is_file()) else {
            tokio::spawn(async move {
                while hangups.recv().await.is_some() {
                    tracing::warn!("there is nothing to reload, since --config names no regular file");
                }
            });
            return;
        };
        let (path, mut changes) = (path.to_owned(), Changes::since(text));
        let (heartbeat, mut outcome) = (stats.heartbeat("settings", false), Ok(Vec::new()));
        show(&heartbeat, &outcome);
        tokio::spawn(async move {
            loop {
                let is_asked = tokio::time::timeout(POLL, hangups.recv()).await.is_ok();
                let reading = block_in_place(|| read_text(&path))
                    .map_err(|error| format!("can't read {}: {error}", path.display()));
                if let Some(reading) = changes.due(reading, is_asked) {
                    outcome = reading.and_then(|text| {
                        block_in_place(|| reload(&config, &text, &mut apply))
                            .map_err(|why| format!("{why:#}"))
                    });
                }
                show(&heartbeat, &outcome);
            }
        });
    }
}

/// Returns the keys that need a restart.
fn reload(config: &Config, text: &str, apply: impl FnOnce(&Config) -> Result<()>) -> Result<Vec<String>> {
    let Reloaded { config, need_restart } = config.reload(text)?;
    apply(&config)?;
    tracing::info!("reloaded the settings");
    if !need_restart.is_empty() {
        tracing::warn!("{}", restart_notice(&need_restart));
    }
    Ok(need_restart)
}

fn restart_notice(keys: &[String]) -> String {
    format!("restart to apply {}", keys.join(", "))
}

fn show(heartbeat: &Heartbeat, outcome: &Result<Vec<String>, String>) {
    match outcome {
        Ok(keys) if keys.is_empty() => heartbeat.beat(Condition::Working),
        Ok(keys) => heartbeat.explain(Condition::Working, restart_notice(keys)),
        Err(why) => heartbeat.stall(format!("the old settings stay in force: {why}")),
    }
}

/// Tells when the file has changed and come to rest.
struct Changes {
    tried: Reading,
    latest: Reading,
    /// The polls that have found `latest` again.
    repeats: u32,
}

impl Changes {
    fn since(text: &str) -> Self {
        Self { tried: Ok(text.into()), latest: Ok(text.into()), repeats: 0 }
    }

    fn due(&mut self, reading: Reading, is_asked: bool) -> Option<Reading> {
        self.repeats = if reading == self.latest { self.repeats.saturating_add(1) } else { 0 };
        self.latest = reading;
        if !is_asked && (self.latest == self.tried || self.repeats < SETTLED_POLLS) {
            return None;
        }
        self.tried = self.latest.clone();
        // A write that fails often leaves this. It is valid, and would enforce advice on every session.
        let is_emptied = !is_asked && self.latest.as_ref().is_ok_and(|text| text.trim().is_empty());
        Some(if is_emptied {
            Err("the file is empty; if that is meant, send SIGHUP".into())
        } else {
            self.latest.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_tried_once_and_only_after_it_has_come_to_rest() {
        let mut changes = Changes::since("old");
        let readings = [Err("gone"), Ok(""), Ok("n"), Ok("n"), Ok("n")].into_iter().chain([Ok("new"); 9]);
        let readings = readings.map(|reading| reading.map(String::from).map_err(String::from));
        let tried = Vec::from_iter(readings.filter_map(|reading| changes.due(reading, false)));
        assert_eq!(tried, [Ok("new".into())]);
        assert_eq!(changes.due(Ok("new".into()), true), Some(Ok("new".into())));
    }
}
