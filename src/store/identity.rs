//! What tells a destination of events from an earlier one at the same address: its file, or its topic.

use std::sync::Arc;

use anyhow::Result;

use super::ReportLog;
use crate::config::Config;
use crate::kafka::{Cluster, MetadataClient, SetupError};

#[derive(Clone)]
pub enum Identity {
    File(ReportLog),
    Topic(Arc<(Cluster, MetadataClient)>),
}

impl Identity {
    /// Standalone, the daemon must have opened its file first.
    pub fn of(config: &Config) -> Result<Self> {
        match Cluster::new(&config.kafka) {
            Some(cluster) => Self::of_topic(cluster),
            None => ReportLog::open(&config.standalone.path).map(Self::File),
        }
    }

    pub fn of_topic(cluster: Cluster) -> Result<Self> {
        MetadataClient::new(&cluster).map(|metadata| Self::Topic((cluster, metadata).into()))
    }

    /// Asks afresh each time, since a topic can be replaced under a running process.
    pub async fn id(&self) -> Result<String, SetupError> {
        let (cluster, metadata) = match self {
            Self::File(log) => return Ok(log.file_id().await?),
            Self::Topic(topic) => &**topic,
        };
        let topic = cluster.events_topic();
        let mut id = metadata.topic_id(&topic)?;
        if id.is_none() {
            cluster.prepare_events().await?;
            id = metadata.topic_id(&topic)?;
        }
        // Brokers before Kafka 2.8 give no ids.
        Ok(id.map_or_else(|| format!("{} {topic}", cluster.brokers), |id| id.to_string()))
    }
}
