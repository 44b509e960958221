use std::io::{Write, stdout};

use anyhow::{Context as _, Result};

use super::Format;
use crate::config::Config;
use crate::kafka::registry::Registry;
use crate::kafka::{Cluster, Grown, grow};

/// Go to more partitions on Kafka, keeping every session. Stop the scorers first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rotwatch grow 48")]
pub struct Grow {
    /// How many there are to be [default: as many as the events topic has been given]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    partitions: Option<u16>,
    /// Sets kafka.brokers
    #[arg(long, value_name = "HOST:PORT,...")]
    brokers: Option<String>,
}

impl Grow {
    pub fn run(self, mut config: Config, format: Format) -> Result<()> {
        config.kafka.brokers = self.brokers.or(config.kafka.brokers);
        let cluster = Cluster::new(&config.kafka)
            .context("`grow` needs kafka.brokers; standalone, there are no partitions")?;
        let (registry, runtime) = (Registry::new(&config.schema_registry)?, tokio::runtime::Runtime::new()?);
        let grown = grow(&cluster, registry.as_ref(), self.partitions.map(i32::from), runtime.handle())
            .context("not grown, and it is safe to run this again")?;
        let Grown { partitions, sessions, sessions_moved, events_carried, dead_letters } = grown;
        let summary = match format {
            Format::Json => serde_json::to_string(&grown)?,
            Format::Text => format!(
                "Partitions: {partitions}\nSessions: {sessions}, of which {sessions_moved} moved\n\
                 Events that wait to be scored: {events_carried}\nDead letters: {dead_letters}\n\
                 The scorers can be started."
            ),
        };
        Ok(writeln!(stdout(), "{summary}")?)
    }
}
