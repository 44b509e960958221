mod destination;
mod follow;
mod once;

use anyhow::Result;
use serde::Serialize;
use tokio::runtime::Handle;

use super::Format;
use super::input::Inputs;
use crate::config::Config;
use crate::formats::codec::{Encoding, json};
use destination::Destination;

/// Send events or transcripts to Kafka or to a daemon, each only once. Text goes as sizes, hashes and sketches
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rotwatch send run.jsonl\n  rotwatch send --follow ~/.claude/projects\n  rotwatch send ~/.codex/sessions --brokers localhost:9092"
)]
pub struct Send {
    #[command(flatten)]
    inputs: Inputs,
    /// Keep sending as files grow and appear. A restart carries on from where it stopped
    #[arg(long)]
    follow: bool,
    /// Send everything, even what has been sent before, and remember nothing
    #[arg(long, conflicts_with = "follow")]
    again: bool,
    /// A daemon's address [default: Kafka if kafka.brokers is set, or else http.listen]
    #[arg(long, conflicts_with = "brokers")]
    url: Option<String>,
    /// Sets kafka.brokers
    #[arg(long, value_name = "HOST:PORT,...")]
    brokers: Option<String>,
    /// How events are written to Kafka
    #[arg(long, default_value = "json")]
    encoding: Encoding,
}

#[derive(Serialize)]
struct Totals {
    destination: String,
    sent: usize,
    /// A follower doesn't open the files that it has finished, so it doesn't count these.
    already_sent: usize,
}

impl Send {
    pub fn run(self, mut config: Config, format: Format) -> Result<()> {
        config.kafka.brokers = self.brokers.clone().or(config.kafka.brokers);
        let show = |totals: Totals| totals.show(format);
        super::block_on(async {
            if !self.follow || self.inputs.files.iter().all(|file| file == "-") {
                return tokio::task::block_in_place(|| once::run(&self, &config, &Handle::current(), show));
            }
            follow::run(&self, &config).await.map(|totals| totals.into_iter().for_each(show))
        })
    }

    async fn connect(&self, config: &Config) -> Result<Destination> {
        Destination::connect(self.url.as_deref(), self.encoding, config).await
    }
}

impl Totals {
    fn to(destination: &Destination) -> Self {
        Self { destination: destination.name(), sent: 0, already_sent: 0 }
    }

    fn show(&self, format: Format) {
        if format == Format::Json {
            return println!("{}", json::print(self));
        }
        println!("Events sent to {}: {}", self.destination, self.sent);
        if self.already_sent > 0 {
            println!("Events that it had already: {}", self.already_sent);
        }
    }
}
