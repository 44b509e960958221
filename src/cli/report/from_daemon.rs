//! A summary of a daemon's history. The daemon adds it up, and gives its reports only for simulations.

use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::StatusCode;
use serde::Deserialize;

use super::Simulations;
use crate::config::Config;
use crate::domain::report::Report;
use crate::http::client::Client;
use crate::store::Selection;
use crate::store::summary::Summary;

const TIMEOUT: Duration = Duration::from_secs(600);
/// Unless `--what-if` needs them all, sessions are sampled so that about this many calls are fetched.
const SAMPLED_CALLS: f64 = 20_000.0;

#[derive(Deserialize)]
struct Page {
    reports: Vec<Report>,
    next_cursor: Option<String>,
}

pub async fn summary(
    url: Option<&str>,
    config: &Config,
    which: &Selection,
    simulations: &mut Simulations,
) -> Result<Summary> {
    let client = Client::new(url, &config.http, TIMEOUT)?;
    let times = [("since", which.since), ("until", which.until)];
    let times = Vec::from_iter(times.into_iter().filter_map(|(name, time)| Some((name, time?.to_string()))));
    let labels = which.labels.iter().map(|pair| ("label", pair.as_str()));
    let filters = Vec::from_iter(times.iter().map(|(name, time)| (*name, time.as_str())).chain(labels));

    let by = which.by.to_string();
    let summary = client.get::<Summary>("/v1/summary", &[&filters[..], &[("by", &by)]].concat()).await;
    let summary = summary.map_err(|error| match error.status {
        None => anyhow!("{error}\nTo report on files instead, name them: rotwatch report ~/.claude/projects"),
        Some(StatusCode::NOT_FOUND) => {
            anyhow!("{error}; a daemon of an earlier release must be upgraded first")
        }
        Some(_) => error.into(),
    })?;

    let calls = summary.total.llm_calls.max(1) as f64;
    let share = if simulations.asked.is_some() { 1.0 } else { (SAMPLED_CALLS / calls).min(1.0) };
    let style = ProgressStyle::with_template("{bar:30} simulated {human_pos} of {human_len} calls")?;
    let bar = ProgressBar::new((calls * share) as u64).with_style(style);
    let (share, mut cursor) = (share.to_string(), None::<String>);
    loop {
        let paging = [("sample", share.as_str()), ("limit", "1000")];
        let query =
            filters.iter().copied().chain(paging).chain(cursor.as_deref().map(|cursor| ("cursor", cursor)));
        let page: Page = client.get("/v1/export", &Vec::from_iter(query)).await?;
        for report in &page.reports {
            simulations.thrifty.take(report);
            simulations.asked.iter_mut().for_each(|asked| asked.take(report));
            bar.inc(report.cost.charges.iter().map(|charge| u64::from(charge.calls)).sum());
        }
        cursor = page.next_cursor;
        if cursor.is_none() {
            bar.finish_and_clear();
            return Ok(summary);
        }
    }
}
