//! A connection that asks what the cluster has, and knows why it got no answer.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;

use super::clients::Context;
use super::{Cluster, SetupError, TopicId, topic_id};
use crate::observe::finding::Finding;

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// Every method blocks.
pub struct MetadataClient {
    /// Unlike an admin client, it can be polled for the reason that a connection failed.
    client: BaseConsumer<Context>,
    brokers: String,
    events_topic: String,
}

impl MetadataClient {
    pub fn new(cluster: &Cluster) -> anyhow::Result<Self> {
        let client = cluster.client(&[], &[("statistics.interval.ms", "0")], Context::with(()))?;
        Ok(Self { client, brokers: cluster.brokers.clone(), events_topic: cluster.events_topic() })
    }

    /// The addresses that the brokers give for themselves. It takes no permission.
    pub fn brokers(&self) -> Result<Vec<String>, SetupError> {
        let metadata = self.metadata(&self.events_topic)?;
        Ok(metadata.brokers().iter().map(|broker| format!("{}:{}", broker.host(), broker.port())).collect())
    }

    /// A topic that is deleted and made again has a new id. None if there is no such topic, or if the
    /// brokers give no ids, as before Kafka 2.8.
    pub fn topic_id(&self, name: &str) -> Result<Option<TopicId>, SetupError> {
        if self.partitions(name)?.is_none() {
            return Ok(None);
        }
        let id = tokio::task::block_in_place(|| topic_id::fetch(self.client.client(), name, TIMEOUT));
        id.map_err(|error| self.unreachable(&error))
    }

    /// None if there is no such topic.
    pub(super) fn partitions(&self, name: &str) -> Result<Option<i32>, SetupError> {
        let metadata = self.metadata(name)?;
        let Some(topic) = metadata.topics().first() else {
            return Ok(None);
        };
        let (code, fix) = match topic.error().map(RDKafkaErrorCode::from) {
            None => return Ok(Some(topic.partitions().len() as i32).filter(|count| *count > 0)),
            Some(code @ RDKafkaErrorCode::TopicAuthorizationFailed) => {
                (code, "grant this user the permissions of its role, as in docs/security.md")
            }
            Some(code @ RDKafkaErrorCode::InvalidTopic) => (code, "check kafka.prefix and kafka.topics"),
            Some(_) => return Ok(None),
        };
        Err(Finding::problem(format!("can't use the topic {name}: {code}"), fix).into())
    }

    fn metadata(&self, topic: &str) -> Result<Metadata, SetupError> {
        let metadata = tokio::task::block_in_place(|| self.client.fetch_metadata(Some(topic), TIMEOUT));
        // Errors would pile up in a link that is kept.
        self.hear_errors();
        metadata.map_err(|error| self.unreachable(&error))
    }

    pub(super) fn unreachable(&self, error: &KafkaError) -> SetupError {
        self.hear_errors();
        let cause = self.client.context().last_error().unwrap_or_else(|| error.to_string());
        SetupError::Unreachable(format!("can't reach Kafka at {}: {cause}", self.brokers))
    }

    fn hear_errors(&self) {
        while self.client.poll(Duration::ZERO).is_some() || self.client.context().has_logged() {}
    }
}
