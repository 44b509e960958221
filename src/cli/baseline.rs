use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use serde::Serialize;

use super::Format;
use super::input::Inputs;
use super::offline::Offline;
use crate::config::Config;
use crate::domain::report::Report;
use crate::domain::units::round;
use crate::formats::codec::json;

type Measure = (&'static str, fn(&Report) -> Option<f64>);

const MEASURES: &[Measure] = &[
    ("health_score", |report| Some(report.health_score)),
    ("context.tokens", |report| Some(report.context.tokens.get())),
    ("capacity.score", |report| Some(report.capacity.score.into())),
    ("quality.score", |report| report.quality.score),
    ("quality.density", |report| report.quality.density),
    ("quality.contamination_score", |report| report.quality.contamination_score),
    ("quality.freshness", |report| report.quality.freshness),
    ("patterns.score", |report| Some(report.patterns.score)),
    ("patterns.lost_in_middle", |report| report.patterns.lost_in_middle),
    ("patterns.poisoning", |report| report.patterns.poisoning),
    ("patterns.distraction", |report| report.patterns.distraction),
    ("patterns.confusion", |report| report.patterns.confusion),
    ("patterns.clash", |report| report.patterns.clash),
    ("patterns.loop", |report| report.patterns.looping),
];

/// The mean and standard deviation of each measure, over the last report of each run
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rotwatch baseline runs/ --output baseline_context_health.json")]
pub struct Baseline {
    #[command(flatten)]
    inputs: Inputs,
    /// Also write the record to this file, as JSON
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct Record {
    runs: usize,
    measures: BTreeMap<&'static str, Spread>,
}

#[derive(Serialize)]
struct Spread {
    /// Those in which it could be measured.
    runs: usize,
    mean: Option<f64>,
    /// Of a sample, so one run has none.
    standard_deviation: Option<f64>,
}

impl Baseline {
    pub fn run(self, config: &Config, format: Format) -> Result<()> {
        let (reading, mut offline) = (self.inputs.open(&config.otlp)?, Offline::new(config, &self.inputs)?);
        let (mut last_reports, mut current_file) = (BTreeMap::new(), None);
        reading.each(|event, place| {
            // Each file is a run of its own, even if its agent has the same id as another's.
            if current_file.replace(place.file).is_some_and(|before| before != place.file) {
                offline.forget();
            }
            if let Some(report) = offline.score(&event, place, &reading) {
                last_reports.insert((place.file, event.agent_id, event.session_id), report);
            }
            Ok(())
        })?;
        ensure!(!last_reports.is_empty(), "there is no run with a report to measure");
        let spread = |(name, read): &Measure| {
            (*name, Spread::of(&Vec::from_iter(last_reports.values().filter_map(read))))
        };
        let record = Record { runs: last_reports.len(), measures: MEASURES.iter().map(spread).collect() };
        if let Some(path) = &self.output {
            let text = serde_json::to_string_pretty(&record)? + "\n";
            std::fs::write(path, text).with_context(|| format!("can't write {}", path.display()))?;
        }

        let mut out = stdout().lock();
        if format == Format::Json {
            writeln!(out, "{}", json::print(&record))?;
            return reading.finish();
        }
        writeln!(out, "{:<28} {:>5} {:>12} {:>12}", "measure", "runs", "mean", "deviation")?;
        for (name, _) in MEASURES {
            let Spread { runs, mean, standard_deviation } = record.measures[name];
            let [mean, deviation] = [mean, standard_deviation]
                .map(|value| value.map_or("-".into(), |value| format!("{value:.3}")));
            writeln!(out, "{name:<28} {runs:>5} {mean:>12} {deviation:>12}")?;
        }
        reading.finish()
    }
}

impl Spread {
    fn of(values: &[f64]) -> Self {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
        Self {
            runs: values.len(),
            mean: (count > 0.0).then(|| round(mean, 4)),
            standard_deviation: (count > 1.0).then(|| round(variance.sqrt(), 4)),
        }
    }
}
