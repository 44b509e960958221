//! Creates the topics that are missing, and checks those that are there.

use std::time::Duration;

use anyhow::anyhow;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::Cluster;
use super::clients::Quiet;
use super::log::Topic;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Unready {
    /// Worth trying again.
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Refused(#[from] anyhow::Error),
}

impl Cluster {
    /// For a process that only sends events.
    pub async fn prepare_events(&self) -> Result<(), Unready> {
        Admin::new(self)?.ensure(Topic::Events, self.settings.partitions.get().into()).await.map(drop)
    }

    /// For a process that only reads reports.
    pub async fn prepare_reports(&self) -> Result<(), Unready> {
        let admin = Admin::new(self)?;
        admin.ensure(Topic::Reports, self.settings.partitions.get().into()).await?;
        admin.ensure(Topic::DeadLetters, 1).await.map(drop)
    }

    /// Returns the number of input partitions.
    pub async fn prepare_scoring(&self) -> Result<i32, Unready> {
        let topics =
            [Topic::Events, Topic::Reports, Topic::State, Topic::DeadLetters].map(|topic| self.topic(topic));
        if let Some(shared) =
            topics.iter().find(|name| topics.iter().filter(|other| other == name).count() > 1)
        {
            return Err(anyhow!("kafka.topics gives {shared} two jobs; each needs a topic of its own").into());
        }
        let [events, _, state, _] = &topics;
        let admin = Admin::new(self)?;
        let partitions = admin.ensure(Topic::Events, self.settings.partitions.get().into()).await?;
        let state_partitions = admin.ensure(Topic::State, partitions).await?;
        admin.ensure(Topic::Reports, partitions).await?;
        admin.ensure(Topic::DeadLetters, 1).await?;

        let refuse = |problem: String| Err(anyhow!(problem).into());
        if state_partitions != partitions {
            return refuse(format!(
                "{events} has {partitions} partitions and {state} has {state_partitions}, but they must match. \
                 If the count was changed, agents have moved: start afresh with a new kafka.prefix"
            ));
        }
        if let Some(policy) =
            admin.setting(state, "cleanup.policy").await.filter(|policy| policy != "compact")
        {
            return refuse(format!(
                "{state} has cleanup.policy={policy}, which would delete live state; set it to compact"
            ));
        }
        for name in &topics[..2] {
            if admin.setting(name, "cleanup.policy").await.is_some_and(|policy| policy.contains("compact")) {
                return refuse(format!(
                    "{name} is compacted, which would keep one record for each agent; set cleanup.policy=delete"
                ));
            }
        }
        if admin.setting(events, "message.timestamp.type").await.is_some_and(|kind| kind != "LogAppendTime") {
            tracing::warn!(
                "{events} doesn't record arrival, so the time of scoring stands in; set message.timestamp.type=LogAppendTime"
            );
        }
        Ok(partitions)
    }
}

struct Admin<'a> {
    cluster: &'a Cluster,
    admin: AdminClient<Quiet>,
    /// Unlike the admin client, it can be polled for the reason that a connection failed.
    observer: BaseConsumer<Quiet>,
}

impl<'a> Admin<'a> {
    fn new(cluster: &'a Cluster) -> anyhow::Result<Self> {
        let (admin, observer) =
            (cluster.client(&[], &[], Quiet::default())?, cluster.client(&[], &[], Quiet::default())?);
        Ok(Self { cluster, admin, observer })
    }

    /// Returns the topic's number of partitions, which is `partitions` only if we create it.
    async fn ensure(&self, topic: Topic, partitions: i32) -> Result<i32, Unready> {
        let name = self.cluster.topic(topic);
        if let Some(partitions) = self.partitions(&name)? {
            return Ok(partitions);
        }
        let replication = TopicReplication::Fixed(self.cluster.settings.replication_factor.into());
        let mut new = NewTopic::new(&name, partitions, replication);
        new.config = match topic {
            Topic::Events => vec![("cleanup.policy", "delete"), ("message.timestamp.type", "LogAppendTime")],
            // Only closed segments are compacted, so small ones keep restores short.
            Topic::State => vec![("cleanup.policy", "compact"), ("segment.bytes", "67108864")],
            Topic::Reports | Topic::DeadLetters => vec![("cleanup.policy", "delete")],
        };
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT * 2)).operation_timeout(Some(TIMEOUT));
        let results =
            self.admin.create_topics([&new], &options).await.map_err(|error| self.unreachable(&error))?;
        match results.into_iter().find_map(Result::err) {
            None => tracing::info!(topic = name, partitions, "created"),
            Some((_, RDKafkaErrorCode::TopicAlreadyExists | RDKafkaErrorCode::RequestTimedOut)) => {}
            Some((_, code)) => {
                let settings =
                    Vec::from_iter(new.config.iter().map(|(key, value)| format!("{key}={value}"))).join(", ");
                return Err(anyhow!(
                    "can't create {name}: {code}. Create it with {partitions} partitions and {settings}"
                )
                .into());
            }
        }
        // Brokers hear of a new topic a moment after the controller has made it.
        for _ in 0..50 {
            if let Some(partitions) = self.partitions(&name)? {
                return Ok(partitions);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(Unready::Unreachable(format!("{name} was created, but the brokers don't list it yet")))
    }

    fn partitions(&self, name: &str) -> Result<Option<i32>, Unready> {
        let metadata = tokio::task::block_in_place(|| self.observer.fetch_metadata(Some(name), TIMEOUT));
        let metadata = metadata.map_err(|error| self.unreachable(&error))?;
        let Some(topic) = metadata.topics().first() else {
            return Ok(None);
        };
        match topic.error().map(RDKafkaErrorCode::from) {
            None => Ok(Some(topic.partitions().len() as i32).filter(|count| *count > 0)),
            Some(code @ (RDKafkaErrorCode::TopicAuthorizationFailed | RDKafkaErrorCode::InvalidTopic)) => {
                Err(anyhow!("can't use the topic {name}: {code}").into())
            }
            Some(_) => Ok(None),
        }
    }

    /// None, with a warning, where we may not look.
    async fn setting(&self, name: &str, key: &str) -> Option<String> {
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
        let described = self.admin.describe_configs([&ResourceSpecifier::Topic(name)], &options).await;
        let value = described.ok().and_then(|mut topics| topics.pop()?.ok()?.get(key)?.value.clone());
        if value.is_none() {
            tracing::warn!("can't check {key} of {name}");
        }
        value
    }

    fn unreachable(&self, error: &KafkaError) -> Unready {
        while self.observer.poll(Duration::from_millis(10)).is_some() {}
        let cause = self.observer.context().last_error().unwrap_or_else(|| error.to_string());
        Unready::Unreachable(format!("can't reach Kafka at {}: {cause}", self.cluster.brokers))
    }
}
