//! Creates the topics that are missing, and checks those that are there.

use std::collections::HashMap;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode;

use super::Cluster;
use super::clients::Context;
use super::metadata::{MetadataClient, TIMEOUT};
use super::transport::Topic;
use crate::observe::finding::{Finding, Verdict};

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    /// Worth trying again.
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Refused(#[from] anyhow::Error),
}

impl From<Finding> for SetupError {
    fn from(finding: Finding) -> Self {
        Self::Refused(finding.into())
    }
}

impl Topic {
    pub const SENDING: &[Self] = &[Self::Events];
    pub const READING: &[Self] = &[Self::Reports, Self::DeadLetters];
    pub const SCORING: &[Self] = &[Self::Events, Self::State, Self::Reports, Self::DeadLetters];

    /// For when we create it.
    fn settings(self) -> Vec<(&'static str, &'static str)> {
        match self {
            Self::Events => vec![("cleanup.policy", "delete"), ("message.timestamp.type", "LogAppendTime")],
            // Only closed segments are compacted, so small ones keep restores short.
            Self::State => vec![("cleanup.policy", "compact"), ("segment.bytes", "67108864")],
            Self::Reports | Self::DeadLetters => vec![("cleanup.policy", "delete")],
        }
    }
}

impl Cluster {
    /// For a process that only sends events.
    pub async fn prepare_events(&self) -> Result<(), SetupError> {
        Admin::new(self)?.ensure_all(Topic::SENDING).await
    }

    /// For a process that only reads reports.
    pub async fn prepare_reports(&self) -> Result<(), SetupError> {
        Admin::new(self)?.ensure_all(Topic::READING).await
    }

    /// Returns the number of input partitions.
    pub async fn prepare_scoring(&self) -> Result<i32, SetupError> {
        self.check_names()?;
        let mut admin = Admin::new(self)?;
        admin.ensure_all(Topic::SCORING).await?;
        for &topic in Topic::SCORING {
            for flaw in admin.flaws(topic).await? {
                if flaw.status == Verdict::Problem {
                    return Err(flaw.into());
                }
                tracing::warn!("{flaw}");
            }
        }
        Ok(admin.partitions)
    }

    /// What preparing `topics` would find. It changes nothing.
    pub async fn examine(&self, topics: &[Topic]) -> Result<Vec<Finding>, SetupError> {
        self.check_names()?;
        let (mut admin, mut findings) = (Admin::new(self)?, Vec::new());
        // Only a scorer needs to be allowed to see the topics' settings.
        let scores = topics.contains(&Topic::State);
        for &topic in topics {
            match admin.examine(topic, scores).await {
                Ok(found) => findings.extend(found),
                Err(SetupError::Refused(error)) => findings.push(error.downcast()?),
                Err(unreachable) => return Err(unreachable),
            }
        }
        Ok(findings)
    }

    fn check_names(&self) -> Result<(), Finding> {
        let names = Vec::from_iter(Topic::SCORING.iter().map(|topic| self.topic(*topic)));
        let shared = names.iter().find(|name| names.iter().filter(|other| other == name).count() > 1);
        shared.map_or(Ok(()), |name| {
            Err(Finding::problem(
                format!("kafka.topics gives {name} two jobs"),
                "give each a topic of its own",
            ))
        })
    }
}

struct Admin<'a> {
    cluster: &'a Cluster,
    admin: AdminClient<Context>,
    link: MetadataClient,
    /// Of the events topic once it has been seen, and `kafka.partitions` until then.
    partitions: i32,
}

impl<'a> Admin<'a> {
    fn new(cluster: &'a Cluster) -> anyhow::Result<Self> {
        let (admin, link) = (cluster.client(&[], &[], Context::with(()))?, MetadataClient::new(cluster)?);
        Ok(Self { cluster, admin, link, partitions: cluster.settings.partitions.get().into() })
    }

    async fn ensure_all(&mut self, topics: &[Topic]) -> Result<(), SetupError> {
        for &topic in topics {
            if self.count(topic)?.is_none() {
                self.create(topic, AdminOptions::new()).await?;
                let partitions = self.await_listing(topic).await?;
                let name = self.cluster.topic(topic);
                let id = self.link.topic_id(&name)?.map(tracing::field::display);
                tracing::info!(topic = name, partitions, id, "created");
            }
        }
        Ok(())
    }

    async fn examine(&mut self, topic: Topic, with_settings: bool) -> Result<Vec<Finding>, SetupError> {
        let name = self.cluster.topic(topic);
        let Some(partitions) = self.count(topic)? else {
            self.create(topic, AdminOptions::new().validate_only(true)).await?;
            return Ok(vec![Finding::ok(format!("{name} doesn't exist yet, and will be created"))]);
        };
        let flaws = if with_settings { self.flaws(topic).await? } else { Vec::new() };
        let sound = Finding::ok(format!("{name} has {}", in_words(partitions)));
        Ok(if flaws.is_empty() { vec![sound] } else { flaws })
    }

    /// The topic's partitions, if it exists.
    fn count(&mut self, topic: Topic) -> Result<Option<i32>, SetupError> {
        let partitions = self.link.partitions(&self.cluster.topic(topic))?;
        self.partitions = partitions.filter(|_| topic == Topic::Events).unwrap_or(self.partitions);
        Ok(partitions)
    }

    async fn create(&self, topic: Topic, options: AdminOptions) -> Result<(), SetupError> {
        let name = self.cluster.topic(topic);
        let partitions = if topic == Topic::DeadLetters { 1 } else { self.partitions };
        let replication = TopicReplication::Fixed(self.cluster.settings.replication_factor.into());
        let new = NewTopic { config: topic.settings(), ..NewTopic::new(&name, partitions, replication) };
        let options = options.request_timeout(Some(TIMEOUT * 2)).operation_timeout(Some(TIMEOUT));
        let results = self.admin.create_topics([&new], &options).await;
        match results.map_err(|error| self.link.unreachable(&error))?.into_iter().find_map(Result::err) {
            None | Some((_, RDKafkaErrorCode::TopicAlreadyExists | RDKafkaErrorCode::RequestTimedOut)) => {
                Ok(())
            }
            Some((_, code)) => {
                let settings = Vec::from_iter(new.config.iter().map(|(key, value)| format!("{key}={value}")));
                let fix = format!("create it with {} and {}", in_words(partitions), settings.join(", "));
                Err(Finding::problem(format!("can't create {name}: {code}"), fix).into())
            }
        }
    }

    /// Brokers hear of a new topic a moment after the controller has made it.
    async fn await_listing(&mut self, topic: Topic) -> Result<i32, SetupError> {
        for _ in 0..50 {
            if let Some(partitions) = self.count(topic)? {
                return Ok(partitions);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let name = self.cluster.topic(topic);
        Err(SetupError::Unreachable(format!("{name} was created, but the brokers don't list it yet")))
    }

    /// What would harm scoring, in a topic that exists.
    async fn flaws(&mut self, topic: Topic) -> Result<Vec<Finding>, SetupError> {
        let (name, mut flaws) = (self.cluster.topic(topic), Vec::new());
        if topic == Topic::DeadLetters {
            return Ok(flaws);
        }
        if topic == Topic::State
            && let Some(count) = self.count(topic)?.filter(|count| *count != self.partitions)
        {
            let (events, wanted) = (self.cluster.events_topic(), in_words(self.partitions));
            flaws.push(Finding::problem(
                format!("{events} has {wanted} and {name} has {count}, but they must match"),
                format!(
                    "if nothing has been scored yet, make {name} again with {wanted}. \
                     If the count was changed, agents have moved: start afresh with a new kafka.prefix"
                ),
            ));
        }
        let settings = self.settings(&name).await;
        let Some(policy) = settings.get("cleanup.policy") else {
            flaws.push(Finding::warning(
                format!("can't check the settings of {name}"),
                "grant DescribeConfigs on it",
            ));
            return Ok(flaws);
        };
        if topic == Topic::State && policy != "compact" {
            let message = format!("{name} has cleanup.policy={policy}, which would delete live state");
            flaws.push(Finding::problem(message, "set it to compact"));
        }
        if topic != Topic::State && policy.contains("compact") {
            let message = format!("{name} is compacted, which would keep one record for each agent");
            flaws.push(Finding::problem(message, "set cleanup.policy=delete"));
        }
        if topic == Topic::Events
            && settings.get("message.timestamp.type").is_some_and(|kind| kind != "LogAppendTime")
        {
            let message = format!("{name} doesn't record arrival, so the time of scoring stands in");
            flaws.push(Finding::warning(message, "set message.timestamp.type=LogAppendTime"));
        }
        Ok(flaws)
    }

    /// Empty where we may not look.
    async fn settings(&self, name: &str) -> HashMap<String, String> {
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
        let described = self.admin.describe_configs([&ResourceSpecifier::Topic(name)], &options).await;
        let entries = described.into_iter().flatten().flatten().flat_map(|topic| topic.entries);
        entries.filter_map(|entry| Some((entry.name, entry.value?))).collect()
    }
}

fn in_words(partitions: i32) -> String {
    format!("{partitions} partition{}", if partitions == 1 { "" } else { "s" })
}
