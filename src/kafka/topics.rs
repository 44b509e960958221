//! Creates the topics that are missing, and checks those that are there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::error::RDKafkaErrorCode;

use super::Cluster;
use super::clients::Context;
use super::metadata::{MetadataClient, Replicas, TIMEOUT, obstacle};
use super::transport::Topic;
use crate::observe::finding::{Finding, Verdict};

/// With three replicas of which two must acknowledge, a topic loses nothing and stays writable when one
/// broker fails.
const SAFE_REPLICAS: usize = 3;
const SAFE_IN_SYNC: usize = 2;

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
    fn settings<'a>(self) -> Vec<(&'a str, &'a str)> {
        match self {
            Self::Events => vec![("cleanup.policy", "delete"), ("message.timestamp.type", "LogAppendTime")],
            // Only closed segments are compacted, so small ones keep restores short.
            Self::State => vec![("cleanup.policy", "compact"), ("segment.bytes", "67108864")],
            Self::Reports | Self::DeadLetters => vec![("cleanup.policy", "delete")],
            // An answer is of no use once its caller has gone.
            Self::Answers => {
                vec![("cleanup.policy", "delete"), ("retention.ms", "3600000"), ("segment.ms", "3600000")]
            }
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

    /// For a process that is asked for advice.
    pub(super) async fn prepare_answers(&self) -> Result<(), SetupError> {
        Admin::new(self)?.ensure_all(&[Topic::Answers]).await
    }

    /// Returns the number of input partitions.
    pub async fn prepare_scoring(&self) -> Result<i32, SetupError> {
        self.check_names()?;
        let mut admin = Admin::new(self)?;
        admin.ensure_all(Topic::SCORING).await?;
        for &topic in Topic::SCORING {
            let (replicas, settings) =
                (admin.await_listing(topic, 1).await?, admin.settings(&self.topic(topic)).await?);
            for flaw in admin.flaws(topic, &replicas, Some(&settings)) {
                if flaw.status == Verdict::Problem {
                    return Err(flaw.into());
                }
                tracing::warn!("{flaw}");
            }
        }
        Ok(admin.partitions)
    }

    /// None if the topic doesn't exist.
    pub(super) fn partitions(&self, topic: Topic) -> Result<Option<i32>, SetupError> {
        Ok(MetadataClient::new(self)?.describe(&self.topic(topic))?.map(|found| found.partitions))
    }

    /// Adds partitions until the topic has `partitions`.
    pub(super) async fn widen(&self, topic: Topic, partitions: i32) -> Result<(), SetupError> {
        let (mut admin, name) = (Admin::new(self)?, self.topic(topic));
        if admin.await_listing(topic, 1).await?.partitions >= partitions {
            return Ok(());
        }
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT * 2)).operation_timeout(Some(TIMEOUT));
        let results =
            admin.admin.create_partitions([&NewPartitions::new(&name, partitions as usize)], &options).await;
        if let Some((_, code)) =
            results.map_err(|error| admin.link.unreachable(&error))?.into_iter().find_map(Result::err)
        {
            let fix = format!(
                "grant Alter on it, or give it {} yourself, and run this again",
                in_words(partitions)
            );
            return Err(Finding::problem(format!("can't add partitions to {name}: {code}"), fix).into());
        }
        admin.await_listing(topic, partitions).await.map(drop)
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

    /// The same for the topic of answers, which only the `api` role `creates`. A fleet that never asks for
    /// advice needs none, so no flaw is more than a warning.
    pub async fn examine_answers(&self, creates: bool) -> Result<Finding, SetupError> {
        let (mut admin, name) = (Admin::new(self)?, self.topic(Topic::Answers));
        let examined = async {
            let Some(replicas) = admin.describe(Topic::Answers)? else {
                if creates {
                    admin.create(Topic::Answers, AdminOptions::new().validate_only(true)).await?;
                }
                return Ok(format!("{name} doesn't exist yet; the first request for advice makes it"));
            };
            let sound = format!("{name} has {}", in_words(replicas.partitions));
            outage(&name, &replicas, None).map_or(Ok(sound), |flaw| Err(flaw.into()))
        };
        match examined.await {
            Err(SetupError::Refused(error)) => {
                let Finding { message, fix, .. } = error.downcast()?;
                Ok(Finding {
                    status: Verdict::Warning,
                    message: format!("/v1/advice won't work: {message}"),
                    fix,
                })
            }
            other => other.map(Finding::ok),
        }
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
    admin: Arc<AdminClient<Context>>,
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
            if self.describe(topic)?.is_none() {
                self.create(topic, AdminOptions::new()).await?;
                let partitions = self.await_listing(topic, 1).await?.partitions;
                let name = self.cluster.topic(topic);
                let id = self.link.topic_id(&name)?.map(tracing::field::display);
                tracing::info!(topic = name, partitions, id, "created");
            }
        }
        Ok(())
    }

    async fn examine(&mut self, topic: Topic, with_settings: bool) -> Result<Vec<Finding>, SetupError> {
        let name = self.cluster.topic(topic);
        let Some(replicas) = self.describe(topic)? else {
            self.create(topic, AdminOptions::new().validate_only(true)).await?;
            return Ok(vec![Finding::ok(format!("{name} doesn't exist yet, and will be created"))]);
        };
        let settings = if with_settings { Some(self.settings(&name).await?) } else { None };
        let mut findings = self.flaws(topic, &replicas, settings.as_ref());
        findings.extend(outage(&name, &replicas, settings.as_ref()));
        let sound = Finding::ok(format!("{name} has {}", in_words(replicas.partitions)));
        Ok(if findings.is_empty() { vec![sound] } else { findings })
    }

    /// None if the topic doesn't exist.
    fn describe(&mut self, topic: Topic) -> Result<Option<Replicas>, SetupError> {
        let found = self.link.describe(&self.cluster.topic(topic))?;
        if let (Topic::Events, Some(found)) = (topic, &found) {
            self.partitions = found.partitions;
        }
        Ok(found)
    }

    async fn create(&self, topic: Topic, options: AdminOptions) -> Result<(), SetupError> {
        let name = self.cluster.topic(topic);
        let partitions =
            if matches!(topic, Topic::DeadLetters | Topic::Answers) { 1 } else { self.partitions };
        let replicas = match self.cluster.settings.replication_factor {
            Some(chosen) => chosen.into(),
            None => self.link.brokers()?.len().min(SAFE_REPLICAS) as i32,
        };
        let (mut config, in_sync) = (topic.settings(), SAFE_IN_SYNC.to_string());
        config
            .extend((replicas >= SAFE_REPLICAS as i32).then_some(("min.insync.replicas", in_sync.as_str())));
        let new = NewTopic { config, ..NewTopic::new(&name, partitions, TopicReplication::Fixed(replicas)) };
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

    /// Brokers hear of new topics and partitions a moment after the controller has made them.
    async fn await_listing(&mut self, topic: Topic, partitions: i32) -> Result<Replicas, SetupError> {
        for _ in 0..50 {
            if let Some(found) = self.describe(topic)?.filter(|found| found.partitions >= partitions) {
                return Ok(found);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let name = self.cluster.topic(topic);
        Err(SetupError::Unreachable(format!("the brokers don't list the partitions of {name} yet")))
    }

    /// What would harm scoring, in a topic that exists. `settings` is None if they weren't asked for.
    fn flaws(&self, topic: Topic, replicas: &Replicas, settings: Option<&Settings>) -> Vec<Finding> {
        let name = self.cluster.topic(topic);
        let mut flaws = Vec::from_iter(risk_of_loss(&name, replicas, settings));
        let Some(settings) = settings.filter(|_| topic != Topic::DeadLetters) else { return flaws };
        if topic == Topic::State && replicas.partitions != self.partitions {
            let (events, count) = (self.cluster.events_topic(), replicas.partitions);
            flaws.push(Finding::problem(
                format!(
                    "{events} has {} and {name} has {count}, but they must match",
                    in_words(self.partitions)
                ),
                format!("stop every scorer, and run `rotwatch grow {}`", count.max(self.partitions)),
            ));
        }
        let Some(policy) = settings.get("cleanup.policy") else {
            flaws.push(Finding::warning(
                format!("can't check the settings of {name}"),
                "grant DescribeConfigs on it",
            ));
            return flaws;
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
        flaws
    }

    /// Empty where we may not look.
    async fn settings(&self, name: &str) -> Result<Settings, SetupError> {
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT));
        let described = match self.admin.describe_configs([&ResourceSpecifier::Topic(name)], &options).await {
            Err(error) if error.rdkafka_error_code() == Some(RDKafkaErrorCode::UnsupportedFeature) => {
                Vec::new()
            }
            other => other.map_err(|error| self.link.unreachable(&error))?,
        };
        let entries = described.into_iter().flatten().flat_map(|topic| topic.entries);
        Ok(entries.filter_map(|entry| Some((entry.name, entry.value?))).collect())
    }
}

type Settings = HashMap<String, String>;

fn min_in_sync(settings: Option<&Settings>) -> Option<usize> {
    settings?.get("min.insync.replicas")?.parse().ok()
}

/// How the loss of one broker could take acknowledged records with it. One broker alone can do no better.
fn risk_of_loss(name: &str, replicas: &Replicas, settings: Option<&Settings>) -> Option<Finding> {
    let wanted = replicas.brokers.min(SAFE_REPLICAS);
    let unclean = settings.and_then(|settings| settings.get("unclean.leader.election.enable"));
    let (flaw, fix) = match replicas.fewest {
        1 if wanted == 1 => return None,
        1 => (
            "only one replica".to_owned(),
            format!(
                "give it {SAFE_REPLICAS} replicas with kafka-reassign-partitions.sh, and set min.insync.replicas={SAFE_IN_SYNC}"
            ),
        ),
        _ if min_in_sync(settings) == Some(1) => (
            "min.insync.replicas=1".to_owned(),
            format!(
                "set min.insync.replicas={SAFE_IN_SYNC}, with {SAFE_REPLICAS} replicas so that it stays writable"
            ),
        ),
        _ if unclean.is_some_and(|unclean| unclean == "true") => {
            ("unclean.leader.election.enable=true".to_owned(), "set it to false".to_owned())
        }
        _ => return None,
    };
    Some(Finding::warning(format!("{name} has {flaw}, so losing a broker can lose acknowledged data"), fix))
}

/// What keeps the topic from working just now. A daemon waits that out.
fn outage(name: &str, replicas: &Replicas, settings: Option<&Settings>) -> Option<Finding> {
    let (in_sync, fix) = (replicas.fewest_in_sync, "bring back the brokers that hold its replicas");
    let short = min_in_sync(settings).filter(|needed| in_sync < replicas.fewest.min(*needed)).map(|needed| {
        format!("{name} refuses writes: a partition has {in_sync} in sync, and min.insync.replicas={needed}")
    });
    obstacle(name, Some(replicas)).or(short).map(|message| Finding::problem(message, fix))
}

fn in_words(partitions: i32) -> String {
    format!("{partitions} partition{}", if partitions == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topic(brokers: usize, fewest: usize, fewest_in_sync: usize) -> Replicas {
        Replicas { partitions: 4, offline: Vec::new(), fewest, fewest_in_sync, brokers }
    }

    fn settings(in_sync: &str, unclean: &str) -> Settings {
        let pairs = [("min.insync.replicas", in_sync), ("unclean.leader.election.enable", unclean)];
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
    }

    #[test]
    fn a_topic_that_could_lose_acknowledged_data_is_named() {
        for (brokers, replicas, in_sync, unclean, flaw) in [
            (1, 1, "1", "false", None),
            (3, 3, "2", "false", None),
            (3, 1, "2", "false", Some("only one replica")),
            (3, 3, "1", "false", Some("min.insync.replicas=1")),
            (3, 3, "2", "true", Some("unclean.leader.election.enable=true")),
        ] {
            let found =
                risk_of_loss("t", &topic(brokers, replicas, replicas), Some(&settings(in_sync, unclean)));
            let expected =
                flaw.map(|flaw| format!("t has {flaw}, so losing a broker can lose acknowledged data"));
            assert_eq!(found.map(|finding| finding.message), expected);
        }
    }

    #[test]
    fn too_few_replicas_in_sync_are_an_outage() {
        let found =
            |replicas, in_sync| outage("t", &topic(3, replicas, in_sync), Some(&settings("2", "false")));
        assert!(found(3, 2).is_none() && found(1, 1).is_none());
        assert!(found(3, 1).unwrap().message.contains("t refuses writes"));
    }
}
