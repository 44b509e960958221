mod checks;

use std::io::{Write, stdout};

use anyhow::{Context as _, Result, ensure};
use serde::Serialize;
use tokio::runtime::Runtime;

use super::Format;
use super::serve::Place;
use super::timeline::printable;
use crate::config::Config;
use crate::formats::codec::json;
use crate::observe::Telemetry;
use crate::observe::finding::{Finding, Verdict};
use crate::runtime::daemon::Role;
use checks::{SETTINGS, Setup};

/// Check the settings and the servers as `serve` would use them, and say how to fix each problem
#[derive(clap::Args)]
#[command(after_help = "It changes nothing, and exits with 1 if it finds a problem.

Examples:
  rotwatch doctor
  rotwatch doctor --roles score --format json")]
pub struct Doctor {
    /// Check only what these roles need [default: all]
    #[arg(long, value_delimiter = ',')]
    roles: Vec<Role>,
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize)]
struct Line<'a> {
    check: &'a str,
    #[serde(flatten)]
    finding: &'a Finding,
}

impl Doctor {
    /// Settings that don't load are a finding like any other.
    pub fn run(self, config: Result<Config>, format: Format) -> Result<()> {
        let mut problems = 0;
        let mut report = |(check, finding): (&str, Finding)| {
            problems += usize::from(finding.status == Verdict::Problem);
            let line = Line { check, finding: &finding };
            // The exit code must tell of a problem even if no one reads on.
            _ = writeln!(
                stdout(),
                "{}",
                if format == Format::Json { json::print(&line) } else { line.text() }
            );
        };
        match config.and_then(|config| Ok((Telemetry::start(&config.log, None)?, config))) {
            Ok((_logs, mut config)) => {
                self.place.apply(&mut config);
                let runtime = Runtime::new().context("can't start")?;
                Setup { config, roles: self.roles, runtime: runtime.handle().clone() }
                    .findings()
                    .for_each(report);
                runtime.shutdown_background();
            }
            Err(error) => {
                report((SETTINGS, Finding::of(error, "correct it: config/default.toml lists every setting")))
            }
        }
        ensure!(problems == 0, "problems found: {problems}");
        Ok(())
    }
}

impl Line<'_> {
    fn text(&self) -> String {
        let Finding { status, message, fix } = self.finding;
        let fix = fix.as_ref().map(|fix| format!("\n{:20}Fix: {}", "", printable(fix)));
        format!("{status:8} {:10} {}{}", self.check, printable(message), fix.unwrap_or_default())
    }
}
