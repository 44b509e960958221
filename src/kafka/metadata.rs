//! A connection that asks what the cluster has, and knows why it got no answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;

use super::clients::{Context, QUERY_TIMEOUT};
use super::transport::PartitionId;
use super::{Cluster, SetupError, TopicId, topic_id};
use crate::observe::finding::Finding;

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// Every method blocks.
pub struct MetadataClient {
    /// Unlike an admin client, it can be polled for the reason that a connection failed.
    client: Arc<BaseConsumer<Context>>,
    cluster: Cluster,
}

impl MetadataClient {
    pub fn new(cluster: &Cluster) -> anyhow::Result<Self> {
        Ok(Self { client: cluster.client(&[], &[], Context::with(()))?, cluster: cluster.clone() })
    }

    /// The addresses that the brokers give for themselves. It takes no permission.
    pub fn brokers(&self) -> Result<Vec<String>, SetupError> {
        let metadata = self.metadata(&self.cluster.events_topic())?;
        Ok(metadata.brokers().iter().map(|broker| format!("{}:{}", broker.host(), broker.port())).collect())
    }

    /// A topic that is deleted and made again has a new id. None if there is no such topic, or if the
    /// brokers give no ids, as before Kafka 2.8.
    pub fn topic_id(&self, name: &str) -> Result<Option<TopicId>, SetupError> {
        let deadline = Instant::now() + 3 * TIMEOUT;
        // Each answer to `describe` picks the broker for the next question. The one before may have been
        // frozen, or yet to hear of a new topic.
        while self.describe(name)?.is_some() {
            match tokio::task::block_in_place(|| topic_id::fetch(self.client.client(), name, QUERY_TIMEOUT)) {
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
                answer => return answer.map_err(|error| self.unreachable(&error)),
            }
        }
        Ok(None)
    }

    /// What keeps the topic from being written or read just now.
    pub fn obstacle(&self, name: &str) -> Option<String> {
        self.describe(name)
            .map_or_else(|error| Some(error.to_string()), |found| obstacle(name, found.as_ref()))
    }

    /// None if there is no such topic.
    pub(super) fn describe(&self, name: &str) -> Result<Option<Replicas>, SetupError> {
        Ok(Replicas::of(name, &self.metadata(name)?)?)
    }

    fn metadata(&self, topic: &str) -> Result<Metadata, SetupError> {
        if let Some(cause) = tokio::task::block_in_place(|| self.cluster.token_obstacle()) {
            return Err(SetupError::Unreachable(cause));
        }
        let ask = || self.client.fetch_metadata(Some(topic), TIMEOUT);
        let metadata = tokio::task::block_in_place(ask);
        // Errors would pile up in a link that is kept.
        self.hear_errors();
        metadata.map_err(|error| self.unreachable(&error))
    }

    pub(super) fn unreachable(&self, error: &KafkaError) -> SetupError {
        self.hear_errors();
        SetupError::Unreachable(self.cluster.unreachable(self.client.context(), error))
    }

    fn hear_errors(&self) {
        while self.client.poll(Duration::ZERO).is_some() || self.client.context().has_logged() {}
    }
}

/// Where a topic's partitions stand.
pub(super) struct Replicas {
    pub partitions: i32,
    /// Those with no leader.
    pub offline: Vec<PartitionId>,
    /// The fewest replicas that any partition has, and the fewest that are in sync in any that has a leader.
    pub fewest: usize,
    pub fewest_in_sync: usize,
    /// Those of the cluster that are up.
    pub brokers: usize,
}

impl Replicas {
    /// None if there is no such topic.
    pub fn of(name: &str, metadata: &Metadata) -> Result<Option<Self>, Finding> {
        let Some(topic) = metadata.topics().first() else { return Ok(None) };
        let refusal =
            |code, fix: &str| Err(Finding::problem(format!("can't use the topic {name}: {code}"), fix));
        match topic.error().map(RDKafkaErrorCode::from) {
            Some(code @ RDKafkaErrorCode::TopicAuthorizationFailed) => {
                return refusal(code, "grant this user the permissions of its role, as in docs/security.md");
            }
            Some(code @ RDKafkaErrorCode::InvalidTopic) => {
                return refusal(code, "check kafka.prefix and kafka.topics");
            }
            None if !topic.partitions().is_empty() => {}
            _ => return Ok(None),
        }
        let all = topic.partitions();
        let (led, leaderless): (Vec<_>, Vec<_>) = all.iter().partition(|partition| partition.leader() >= 0);
        let mut offline = Vec::from_iter(leaderless.iter().map(|partition| partition.id()));
        offline.sort_unstable();
        let fewest = all.iter().map(|partition| partition.replicas().len()).min().unwrap_or(0);
        Ok(Some(Self {
            partitions: all.len() as i32,
            offline,
            fewest,
            fewest_in_sync: led.iter().map(|partition| partition.isr().len()).min().unwrap_or(fewest),
            brokers: metadata.brokers().len(),
        }))
    }
}

/// Names a topic that is missing, or its partitions that are offline.
pub(super) fn obstacle(name: &str, found: Option<&Replicas>) -> Option<String> {
    let Some(Replicas { offline, .. }) = found else {
        return Some(format!("the topic {name} doesn't exist"));
    };
    let ids = Vec::from_iter(offline.iter().map(i32::to_string)).join(", ");
    (!offline.is_empty()).then(|| format!("{name} has partitions offline, with no leader: {ids}"))
}
