//! `rotwatch report`: one summary of a fleet, from files or from a daemon, in four forms.

mod charts;
mod from_daemon;
mod from_files;
mod html;
mod page;
mod savings;
mod screen;
mod sheet;
mod words;

use std::fs;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use serde::Serialize;

use super::Output;
use super::input::Inputs;
use crate::config::Config;
use crate::domain::units::Timestamp;
use crate::formats::codec::json;
use crate::http::api::parameters;
use crate::scoring::policy::Policy;
use crate::scoring::what_if::{Comparison, WhatIf};
use crate::store::summary::Summary;
use crate::store::{Grouping, Selection};
use savings::Saving;

/// Sum up what agents cost and how they fared, from files or, with none, from a daemon's history
#[derive(clap::Args)]
#[command(
    mut_arg("files", |files| files.required(false)),
    mut_arg("model", |model| model.requires("files")),
    mut_arg("context_window", |window| window.requires("files")),
    after_help = "Examples:\n  rotwatch report ~/.claude/projects --html report.html\n  \
                  rotwatch report --since 7d --by team --format csv\n  \
                  rotwatch report ~/.codex/sessions --what-if policy.toml"
)]
pub struct Report {
    #[command(flatten)]
    inputs: Inputs,
    /// The daemon to ask [default: http.listen]
    #[arg(long, conflicts_with = "files")]
    url: Option<String>,
    /// From this date, time or age, such as 2026-01-05 or 7d. Dates are UTC
    #[arg(long, value_name = "WHEN", value_parser = parameters::time)]
    since: Option<Timestamp>,
    /// Up to but not including this date, time or age
    #[arg(long, value_name = "WHEN", value_parser = parameters::time)]
    until: Option<Timestamp>,
    /// Only sessions with this label. Repeat it to require more
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parameters::label_pair)]
    labels: Vec<String>,
    /// List every day, team, project, model, agent_name or label:KEY
    #[arg(long, value_name = "WHAT", value_parser = breakdown)]
    by: Option<Breakdown>,
    /// Also write the report to this file, as a page that needs nothing else
    #[arg(long, value_name = "PAGE.html")]
    html: Option<PathBuf>,
    /// Simulate agents that obey the policies in this file, and compare
    #[arg(long, value_name = "POLICY.toml")]
    what_if: Option<PathBuf>,
}

#[derive(Clone)]
enum Breakdown {
    Day,
    Groups(Grouping),
}

fn breakdown(text: &str) -> Result<Breakdown, &'static str> {
    let grouping = match text {
        "day" => return Ok(Breakdown::Day),
        "team" | "project" => Ok(Grouping::Label(text.into())),
        other => other.parse(),
    };
    grouping.map(Breakdown::Groups).or(Err("expected day, team, project, model, agent_name or label:KEY"))
}

/// All that is reported. This is the JSON.
#[derive(Serialize)]
struct Document {
    #[serde(flatten)]
    summary: Summary,
    /// The largest first.
    savings: Vec<Saving>,
    what_if: Option<Comparison>,
}

struct Simulations {
    /// With cost advice for all, to tell what that would save.
    thrifty: WhatIf,
    /// That of `--what-if`.
    asked: Option<WhatIf>,
}

impl Report {
    pub fn run(self, config: &Config, output: Output) -> Result<()> {
        self.html.as_deref().map_or(Ok(()), check_page_name)?;
        let (which, mut simulations) = (self.selection()?, self.simulations(config)?);
        let mut reading =
            (!self.inputs.files.is_empty()).then(|| self.inputs.open(&config.otlp)).transpose()?;
        let summary = match &mut reading {
            Some(reading) => from_files::summary(&self.inputs, reading, config, &which, &mut simulations)?,
            None => {
                super::block_on(from_daemon::summary(self.url.as_deref(), config, &which, &mut simulations))?
            }
        };
        let savings = savings::largest(&summary, &simulations.thrifty.finish());
        let document = Document { summary, savings, what_if: simulations.asked.map(WhatIf::finish) };

        // The page comes first, since a reader such as `head` may end us.
        let written = self.html.as_ref().map(|path| {
            fs::write(path, page::print(&document)).with_context(|| format!("can't write {}", path.display()))
        });
        let by = self.by.map(|by| match by {
            Breakdown::Day => "day".into(),
            Breakdown::Groups(grouping) => grouping.short_name(),
        });
        match output {
            Output::Text => write!(stdout(), "{}", screen::print(&document, by.as_deref()))?,
            Output::Json => writeln!(stdout(), "{}", json::print(&document))?,
            Output::Csv => stdout().write_all(&sheet::print(&document, by.as_deref())?)?,
        }
        written.transpose()?;
        reading.map_or(Ok(()), |reading| reading.finish())
    }

    fn selection(&self) -> Result<Selection> {
        let is_backwards = self.since.zip(self.until).is_some_and(|(since, until)| since >= until);
        ensure!(!is_backwards, "--since must be before --until, which isn't included");
        let by = match &self.by {
            Some(Breakdown::Groups(grouping)) => grouping.clone(),
            _ => Grouping::default(),
        };
        let labels = self.labels.clone();
        Ok(Selection { since: self.since, until: self.until, labels, by, ..Selection::default() }
            .in_whole_hours())
    }

    fn simulations(&self, config: &Config) -> Result<Simulations> {
        let simulation = |config: &Config| anyhow::Ok(WhatIf::new(Arc::new(config.rules()?)));
        let mut thrifty = config.clone();
        thrifty.policy = vec![Policy { name: "thrifty".into(), cost_advice: true, ..Policy::default() }];
        let asked = self.what_if.as_deref().map(|path| {
            let mut other = super::load(Some(path))?;
            // A file of policies alone mustn't lose the user's own prices.
            if other.model.is_empty() {
                other.model.clone_from(&config.model);
            }
            simulation(&other)
        });
        Ok(Simulations { thrifty: simulation(&thrifty)?, asked: asked.transpose().context("--what-if")? })
    }
}

/// In `--html *.jsonl`, the page would take the place of the first transcript.
fn check_page_name(path: &Path) -> Result<()> {
    let is_a_page =
        path.extension().is_some_and(|ending| ending.to_string_lossy().to_lowercase().starts_with("htm"));
    let is_taken = path.metadata().is_ok_and(|found| found.is_dir() || found.len() > 0);
    ensure!(
        is_a_page || !is_taken,
        "--html: {} exists and isn't a page; name a file such as report.html",
        path.display()
    );
    Ok(())
}
