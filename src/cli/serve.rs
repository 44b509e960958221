use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use crate::config::Config;
use crate::observe::{Stats, Telemetry};
use crate::runtime::daemon::{Daemon, Role};

/// Run the daemon: on Kafka and ClickHouse if kafka.brokers is set, or else on one SQLite file
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rotwatch serve\n  rotwatch serve --brokers localhost:9092 --roles score"
)]
pub struct Serve {
    /// The roles of this process [default: all]
    #[arg(long, value_delimiter = ',')]
    roles: Vec<Role>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct Place {
    /// Sets http.listen
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// Sets kafka.brokers
    #[arg(long, value_name = "HOST:PORT,...")]
    brokers: Option<String>,
    /// Sets standalone.path
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
}

impl Place {
    pub fn apply(self, config: &mut Config) {
        config.http.listen = self.listen.unwrap_or_else(|| config.http.listen.clone());
        config.kafka.brokers = self.brokers.or(config.kafka.brokers.take());
        config.standalone.path = self.db.unwrap_or_else(|| config.standalone.path.clone());
    }
}

impl Serve {
    pub fn run(self, mut config: Config) -> Result<()> {
        self.place.apply(&mut config);
        let stats = Stats::new();
        let _telemetry = Telemetry::start(&config.log, Some(&stats))?;
        super::block_on(async { Daemon::start(&config, &self.roles, Arc::clone(&stats)).await?.wait().await })
    }
}
