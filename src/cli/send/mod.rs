mod follow;

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::runtime::Handle;

use super::Format;
use super::input::{Inputs, Place, Reading};
use crate::config::Config;
use crate::domain::event::Event;
use crate::formats::codec::Encoding;
use crate::http::client::Client;
use crate::kafka::registry::Registry;
use crate::kafka::{Cluster, EventSender, SetupError};

/// No more than a receipt lists rejections, and a request holds events without their text.
const BATCH_EVENTS: usize = 1000;
const HTTP_TIMEOUT: Duration = Duration::from_secs(60);

/// Send events or transcripts to Kafka or to a daemon. Text goes as sizes, hashes and sketches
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

enum Destination {
    Kafka(EventSender),
    Daemon(Client),
}

impl Send {
    pub fn run(self, mut config: Config, format: Format) -> Result<()> {
        config.kafka.brokers = self.brokers.clone().or(config.kafka.brokers);
        super::block_on(async {
            if !self.follow || self.inputs.files.iter().all(|file| file == "-") {
                return tokio::task::block_in_place(|| self.send_all(&config, format, &Handle::current()));
            }
            if let Some((name, sent)) = follow::run(&self, &config).await? {
                sum_up(&name, sent, format);
            }
            Ok(())
        })
    }

    fn send_all(&self, config: &Config, format: Format, runtime: &Handle) -> Result<()> {
        let reading = self.inputs.open(&config.otlp)?;
        let (destination, name) = runtime.block_on(self.connect(config))?;
        let (read, sent) = std::thread::scope(|scope| {
            let (queue, waiting) = mpsc::sync_channel(BATCH_EVENTS);
            let sender = scope.spawn(|| runtime.block_on(destination.drain(waiting, &reading)));
            let read =
                reading.each(move |event, place| queue.send((event, place)).ok().context("can't send"));
            (read, sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let sent = sent?;
        read?;
        sum_up(&name, sent, format);
        reading.finish()
    }

    async fn connect(&self, config: &Config) -> Result<(Destination, String)> {
        if let Some(cluster) = Cluster::new(&config.kafka).filter(|_| self.url.is_none()) {
            cluster.prepare_events().await?;
            let registry = Registry::new(&config.schema_registry)?;
            let encoding = Registry::for_events(registry.as_ref(), &cluster, self.encoding).await?;
            return Ok((Destination::Kafka(EventSender::new(&cluster, encoding)?), cluster.events_topic()));
        }
        ensure!(self.encoding == Encoding::Json, "--encoding avro is for Kafka; a daemon takes JSON");
        let client = Client::new(self.url.as_deref(), &config.http, HTTP_TIMEOUT)?;
        let name = client.events_url();
        Ok((Destination::Daemon(client), name))
    }
}

fn sum_up(name: &str, sent: usize, format: Format) {
    match format {
        Format::Text => println!("Events sent to {name}: {sent}"),
        Format::Json => println!("{}", serde_json::json!({ "sent": sent, "destination": name })),
    }
}

impl Destination {
    /// A batch is whatever was read while the last was on its way, so a slow pipe's events never wait.
    async fn drain(&self, queue: Receiver<(Event, Place<'_>)>, from: &Reading<'_>) -> Result<usize> {
        let mut sent = 0;
        while let Ok(first) = queue.recv() {
            let batch = [first].into_iter().chain(queue.try_iter()).take(BATCH_EVENTS);
            let (events, places): (Vec<_>, Vec<_>) = batch.unzip();
            let refused = self.send(&events).await;
            let refused = refused.with_context(|| format!("stopped after sending {sent} events"))?;
            sent += events.len().saturating_sub(refused.len());
            for (position, cause) in refused {
                places.get(position).inspect(|place| from.reject(**place, &cause));
            }
        }
        Ok(sent)
    }

    /// Returns the events that were refused, by position.
    async fn send(&self, events: &[Event]) -> Result<Vec<(usize, String)>, SetupError> {
        let outage = |error: anyhow::Error| SetupError::Unreachable(format!("{error:#}"));
        match self {
            Self::Kafka(sender) => sender.send(events).await.map_err(outage),
            Self::Daemon(client) => client.send_events(events).await.map_err(|error| {
                if error.is_final() { SetupError::Refused(error.into()) } else { outage(error.into()) }
            }),
        }
    }
}
