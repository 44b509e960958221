use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use tokio::runtime::Handle;

use super::Format;
use super::input::{Inputs, Place};
use crate::api::{self, Receipt};
use crate::codec::{Encoding, json};
use crate::config::Config;
use crate::event::Event;
use crate::kafka::{Cluster, EventSender};

/// No more than a receipt lists rejections, and a request holds events without their text.
const BATCH_EVENTS: usize = 1000;
const HTTP_TIMEOUT: Duration = Duration::from_secs(60);

/// Send events or transcripts to Kafka or to a daemon. Text goes as sizes, hashes and sketches
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rotwatch send run.jsonl\n  rotwatch send ~/.codex/sessions --brokers localhost:9092"
)]
pub struct Send {
    #[command(flatten)]
    inputs: Inputs,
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
    Daemon(reqwest::Client),
}

impl Send {
    pub fn run(self, mut config: Config, format: Format) -> Result<()> {
        config.kafka.brokers = self.brokers.clone().or(config.kafka.brokers);
        super::block_on(async {
            tokio::task::block_in_place(|| self.send_all(&config, format, &Handle::current()))
        })
    }

    fn send_all(&self, config: &Config, format: Format, runtime: &Handle) -> Result<()> {
        let reading = self.inputs.open()?;
        let (destination, name) = runtime.block_on(self.connect(config))?;
        let (mut events, mut places, mut sent) = (Vec::new(), Vec::<Place>::new(), 0);
        let mut flush = |events: &mut Vec<Event>, places: &mut Vec<Place>| {
            let refused = runtime.block_on(destination.send(&name, events));
            let refused = refused.with_context(|| format!("stopped after sending {sent} events"))?;
            sent += events.len() - refused.len();
            for (place, cause) in
                refused.iter().filter_map(|(position, cause)| Some((places.get(*position)?, cause)))
            {
                reading.reject(*place, cause);
            }
            events.clear();
            places.clear();
            Ok(())
        };
        let read = reading.each(|event, place| {
            events.push(event);
            places.push(place);
            if events.len() < BATCH_EVENTS { Ok(()) } else { flush(&mut events, &mut places) }
        });
        read.and_then(|()| flush(&mut events, &mut places))?;
        match format {
            Format::Text => println!("Events sent to {name}: {sent}"),
            Format::Json => println!("{}", serde_json::json!({ "sent": sent, "destination": name })),
        }
        reading.finish()
    }

    async fn connect(&self, config: &Config) -> Result<(Destination, String)> {
        if let Some(cluster) = Cluster::new(&config.kafka).filter(|_| self.url.is_none()) {
            cluster.prepare_events().await?;
            return Ok((
                Destination::Kafka(EventSender::new(&cluster, self.encoding)?),
                cluster.events_topic(),
            ));
        }
        ensure!(self.encoding == Encoding::Json, "--encoding avro is for Kafka; a daemon takes JSON");
        let base = self.url.as_ref().unwrap_or(&config.http.listen);
        let scheme = if base.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}/v1/events", base.trim_end_matches('/').trim_end_matches("/v1/events"));
        let client = api::client(config.http.ingest_token.as_ref())?.timeout(HTTP_TIMEOUT).build()?;
        Ok((Destination::Daemon(client), url))
    }
}

impl Destination {
    /// Returns the events that were refused, by position.
    async fn send(&self, url: &str, events: &[Event]) -> Result<Vec<(usize, String)>> {
        let client = match self {
            _ if events.is_empty() => return Ok(Vec::new()),
            Self::Kafka(sender) => return sender.send(events).await,
            Self::Daemon(client) => client,
        };
        let request = client.post(url).header("content-type", "application/json").body(json::print(&events));
        let response = request
            .send()
            .await
            .with_context(|| format!("can't reach {url}; is `rotwatch serve` running there?"))?;
        let status = response.status();
        let receipt: Receipt = response.json().await.unwrap_or_default();
        if receipt.accepted + receipt.rejected != events.len() {
            bail!(
                "{url} answered {status}: {}",
                receipt.error.as_deref().unwrap_or("it doesn't seem to be rotwatch")
            );
        }
        Ok(receipt.errors.into_iter().map(|rejection| (rejection.index, rejection.message)).collect())
    }
}
