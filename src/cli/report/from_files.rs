//! A summary of files. They are scored and stored as if they had been sent to a new daemon.

use anyhow::{Context as _, Result};

use super::Simulations;
use crate::cli::deduplicator::Deduplicator;
use crate::cli::input::{Inputs, Reading};
use crate::cli::offline::Offline;
use crate::config::Config;
use crate::domain::report::Report;
use crate::runtime::sent_log::SentLog;
use crate::store::summary::Summary;
use crate::store::{Scratch, Selection};

/// The most keys of events that are held in memory.
const UNRECORDED: usize = 20_000;

pub fn summary(
    inputs: &Inputs,
    reading: &mut Reading,
    config: &Config,
    which: &Selection,
    simulations: &mut Simulations,
) -> Result<Summary> {
    reading.gives_ids = true;
    let reading = &*reading;
    let folder = tempfile::tempdir().context("can't make a temporary folder; set TMPDIR")?;
    let mut history = Scratch::create(&folder.path().join("history.db"))?;
    let mut deduplicator =
        Deduplicator::new(SentLog::open(&folder.path().join("seen.db"))?, reading.paths())?;
    let mut offline = Offline::new(config, inputs)?;
    let mut take = |report: Report| {
        if !is_selected(&report, which) {
            return Ok(());
        }
        simulations.thrifty.take(&report);
        simulations.asked.iter_mut().for_each(|asked| asked.take(&report));
        history.add(report).context("can't write to the temporary folder; set TMPDIR")
    };
    reading.each(|mut event, place| {
        if deduplicator.unconfirmed() >= UNRECORDED {
            deduplicator.confirm()?;
        }
        if !deduplicator.is_new(&mut event, place.file)? {
            return Ok(());
        }
        offline.score(&event, place, reading).map_or(Ok(()), &mut take)
    })?;
    // What came after a session's last report, such as its last call's final counts, is in its closing one.
    offline.close_all().try_for_each(take)?;
    crate::cli::block_on(
        history.finish()?.summary(&Selection { by: which.by.clone(), ..Selection::default() }),
    )
}

fn is_selected(report: &Report, which: &Selection) -> bool {
    let has = |pair: &String| {
        report
            .labels
            .iter()
            .any(|(key, value)| format!("{}={}", key.trim_matches(' '), value.trim_matches(' ')) == *pair)
    };
    which.since.is_none_or(|since| report.timestamp >= since)
        && which.until.is_none_or(|until| report.timestamp < until)
        && which.labels.iter().all(has)
}
