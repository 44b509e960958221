//! Where events go: the events topic, or a daemon.

use std::time::Duration;

use anyhow::{Result, ensure};
use reqwest::StatusCode;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::domain::event::Event;
use crate::formats::codec::Encoding;
use crate::http::client::{self, Client};
use crate::kafka::registry::Registry;
use crate::kafka::{Cluster, EventSender, SetupError};
use crate::store::Identity;

const HTTP_TIMEOUT: Duration = Duration::from_secs(60);
/// How long after a signal a batch that is under way may take to be confirmed.
const STOP_GRACE: Duration = Duration::from_secs(3);

/// The events that were refused, by position, each with its cause.
pub type Refused = Vec<(usize, String)>;

pub enum Destination {
    Kafka { sender: EventSender, identity: Identity, topic: String },
    Daemon(Client),
}

impl Destination {
    pub async fn connect(url: Option<&str>, encoding: Encoding, config: &Config) -> Result<Self> {
        if let Some(cluster) = Cluster::new(&config.kafka).filter(|_| url.is_none()) {
            cluster.prepare_events().await?;
            let registry = Registry::new(&config.schema_registry)?;
            let encoding = Registry::for_events(registry.as_ref(), &cluster, encoding).await?;
            let (sender, topic) = (EventSender::new(&cluster, encoding)?, cluster.events_topic());
            return Ok(Self::Kafka { sender, identity: Identity::of_topic(cluster)?, topic });
        }
        ensure!(encoding == Encoding::Json, "--encoding avro is for Kafka; a daemon takes JSON");
        Client::new(url, &config.http, HTTP_TIMEOUT).map(Self::Daemon)
    }

    /// Safe to print.
    pub fn name(&self) -> String {
        match self {
            Self::Kafka { topic, .. } => topic.clone(),
            Self::Daemon(client) => client.events_url(),
        }
    }

    /// The same by whatever address it is reached, and another once its file or topic is new.
    pub async fn id(&self) -> Result<String, SetupError> {
        match self {
            Self::Kafka { identity, .. } => identity.id().await,
            Self::Daemon(client) => client.destination_id().await.map_err(|error| match error.status {
                Some(StatusCode::NOT_FOUND) => SetupError::Unreachable(format!(
                    "{error}; a daemon of an earlier release must be upgraded first"
                )),
                _ => classify(error),
            }),
        }
    }

    pub async fn send(&self, events: &[Event]) -> Result<Refused, SetupError> {
        match self {
            Self::Kafka { sender, .. } => {
                sender.send(events).await.map_err(|error| SetupError::Unreachable(format!("{error:#}")))
            }
            Self::Daemon(client) => client.send_events(events).await.map_err(classify),
        }
    }
}

fn classify(error: client::Error) -> SetupError {
    if error.is_final() {
        SetupError::Refused(error.into())
    } else {
        SetupError::Unreachable(error.to_string())
    }
}

/// None if `work` was given up, some time after `stop`.
pub async fn with_grace<T>(stop: &CancellationToken, work: impl Future<Output = T>) -> Option<T> {
    let too_late = async {
        stop.cancelled().await;
        tokio::time::sleep(STOP_GRACE).await;
    };
    tokio::select! {
        done = work => Some(done),
        () = too_late => None,
    }
}
