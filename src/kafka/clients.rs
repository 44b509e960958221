//! Names and librdkafka settings for every client that we make.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, Result, bail};
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, ClientContext, Message, Offset as At, Statistics, TopicPartitionList};

use super::transport::{FORWARDED, Incoming, Offset, PartitionId, Topic};
use crate::config;
use crate::domain::units::Timestamp;
use crate::observe::Heartbeat;

pub(super) type Settings<'a> = &'a [(&'a str, &'a str)];

/// Users' `kafka.properties` override these.
const CONSUMER_DEFAULTS: Settings = &[
    ("session.timeout.ms", "10000"),
    ("heartbeat.interval.ms", "1000"),
    // With the default of a second, a consumer that has filled its queue then idles.
    ("fetch.queue.backoff.ms", "10"),
    ("fetch.wait.max.ms", "100"),
    // It also bounds a fetch. In a backlog each partition fills 1 MB of that, in a fixed order, and
    // those for which there is no room wait until the others have caught up.
    ("queued.max.messages.kbytes", "16384"),
];
const PRODUCER_DEFAULTS: Settings =
    &[("compression.type", "lz4"), ("queue.buffering.max.kbytes", "65536"), ("message.timeout.ms", "10000")];

/// The guarantee rests on these, so they override users' properties.
const CONSUMER_MUSTS: Settings = &[
    ("isolation.level", "read_committed"),
    ("enable.auto.commit", "false"),
    ("group.protocol", "classic"),
    ("partition.assignment.strategy", "cooperative-sticky"),
];
const PRODUCER_MUSTS: Settings = &[("enable.idempotence", "true"), ("partitioner", "murmur2_random")];

#[derive(Clone)]
pub struct Cluster {
    pub brokers: String,
    pub settings: config::Kafka,
}

impl Cluster {
    /// None in standalone mode.
    pub fn new(settings: &config::Kafka) -> Option<Self> {
        let brokers = settings.brokers()?.to_owned();
        Some(Self { brokers, settings: settings.clone() })
    }

    pub(super) fn topic(&self, topic: Topic) -> String {
        let names = &self.settings.topics;
        let (own, suffix) = match topic {
            Topic::Events => (&names.events, "events"),
            Topic::Reports => (&names.reports, "reports"),
            Topic::State => (&names.state, "state"),
            Topic::DeadLetters => (&names.dead_letters, "dead-letters"),
        };
        own.clone().unwrap_or_else(|| self.name(suffix))
    }

    pub fn events_topic(&self) -> String {
        self.topic(Topic::Events)
    }

    /// The name of a topic, a group or a transactional id.
    pub fn name(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.settings.prefix)
    }

    pub(super) fn consumer<C: ConsumerContext>(
        &self,
        group: &str,
        context: C,
        more: Settings,
    ) -> Result<BaseConsumer<C>> {
        self.tuned_consumer(group, context, &[], more)
    }

    /// Users' properties override `defaults`, but not `more`.
    pub(super) fn tuned_consumer<C: ConsumerContext>(
        &self,
        group: &str,
        context: C,
        defaults: Settings,
        more: Settings,
    ) -> Result<BaseConsumer<C>> {
        self.client(
            &[CONSUMER_DEFAULTS, defaults].concat(),
            &[CONSUMER_MUSTS, &[("group.id", &self.name(group))], more].concat(),
            context,
        )
    }

    pub(super) fn producer<C: ClientContext, P: FromClientConfigAndContext<C>>(
        &self,
        context: C,
        more: Settings,
    ) -> Result<P> {
        self.client(PRODUCER_DEFAULTS, &[PRODUCER_MUSTS, more].concat(), context)
    }

    pub(super) fn client<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        defaults: Settings,
        musts: Settings,
        context: C,
    ) -> Result<T> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("client.id", "rotwatch");
        config.set("allow.auto.create.topics", "false").set("reconnect.backoff.max.ms", "2000");
        let owned = |settings: Settings| {
            Vec::from_iter(settings.iter().map(|(key, value)| (key.to_string(), value.to_string())))
        };
        config.extend([owned(defaults), self.settings.flat_properties(), owned(musts)].concat());
        let client = config.create_with_context(context).map_err(|error| match error {
            // The error's own message would print the value, which may be a password.
            KafkaError::ClientConfig(_, problem, key, _) => anyhow::anyhow!("{key}: {problem}"),
            other => other.into(),
        });
        client.context("bad setting in kafka.properties")
    }
}

/// Every client's callbacks. It keeps librdkafka's many lines about one outage out of the log, and
/// its last word for our own.
#[derive(Default)]
pub struct Context<Role = ()> {
    /// What one kind of client needs besides.
    pub role: Role,
    last_error: Mutex<Option<String>>,
    logged: AtomicBool,
    /// Given the lag, if the client collects statistics.
    heartbeat: Option<Arc<Heartbeat>>,
}

impl<Role> Context<Role> {
    pub fn with(role: Role) -> Self {
        Self { role, last_error: Mutex::default(), logged: AtomicBool::default(), heartbeat: None }
    }

    pub fn reporting_to(self, heartbeat: Arc<Heartbeat>) -> Self {
        Self { heartbeat: Some(heartbeat), ..self }
    }

    /// Whether a line of log has come since we last asked. A poll that meets one returns nothing.
    pub fn has_logged(&self) -> bool {
        self.logged.swap(false, Ordering::Relaxed)
    }

    pub fn last_error(&self) -> Option<String> {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl<Role: Send + Sync> ClientContext for Context<Role> {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.logged.store(true, Ordering::Relaxed);
        // This is the only word we get that retention has overtaken a reader.
        if facility == "OFFSET" && level as u8 <= RDKafkaLogLevel::Warning as u8 {
            tracing::warn!("records may have been deleted unread: {message}");
        } else {
            tracing::debug!(facility, "librdkafka: {message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {error}: {reason}");
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            let without_timings = reason.split(" (after ").next().unwrap_or(reason);
            *self.last_error.lock().unwrap_or_else(PoisonError::into_inner) =
                Some(without_timings.to_owned());
        }
    }

    fn stats(&self, statistics: Statistics) {
        let partitions = statistics.topics.values().flat_map(|topic| topic.partitions.values());
        let lags = partitions
            .filter(|partition| partition.desired)
            // From what was read, since a consumer never hears of the offsets that a transaction commits.
            .map(|it| if it.consumer_lag_stored < 0 { it.consumer_lag } else { it.consumer_lag_stored })
            .map(|lag| lag.max(0) as u64);
        self.heartbeat.iter().for_each(|heartbeat| heartbeat.set_lag(lags.clone().sum()));
    }
}

impl ConsumerContext for Context {}

pub fn incoming(message: &BorrowedMessage, topic: Arc<str>) -> Incoming {
    Incoming {
        topic,
        partition: message.partition(),
        offset: message.offset(),
        appended_at: match message.timestamp() {
            rdkafka::Timestamp::LogAppendTime(millis) => Some(Timestamp(millis)),
            _ => None,
        },
        timestamp: message.timestamp().to_millis().map(Timestamp),
        key: message.key().map(<[u8]>::to_vec),
        value: super::registry::framed_value(message).map(Into::into),
        forwarded: message
            .headers()
            .is_some_and(|headers| headers.iter().any(|header| header.key == FORWARDED)),
    }
}

/// Whether waiting can't mend an error, because a setting or a permission is wrong.
pub fn is_permanent(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    let code = match error {
        KafkaError::Transaction(error) => Some(error.code()),
        KafkaError::MessageConsumptionFatal(_) => return true,
        other => other.rdkafka_error_code(),
    };
    matches!(
        code,
        Some(
            TopicAuthorizationFailed
                | GroupAuthorizationFailed
                | ClusterAuthorizationFailed
                | TransactionalIdAuthorizationFailed
                | InvalidTransactionTimeout
                | InvalidSessionTimeout
                | InconsistentGroupProtocol
                | MessageSizeTooLarge
                | MessageBatchTooLarge
                | InvalidTimestamp
                | InvalidRecord
                | UnsupportedFeature
                | BadCompression
                | NotImplemented
        )
    )
}

/// librdkafka retries by itself whatever can be retried.
pub fn survive(error: KafkaError, topic: &str) -> Result<()> {
    if is_permanent(&error) {
        bail!("can't read {topic}: {error}");
    }
    tracing::debug!(topic, "{error}");
    Ok(())
}

pub fn list(topic: &str, offsets: impl IntoIterator<Item = (PartitionId, At)>) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    offsets
        .into_iter()
        .try_for_each(|(partition, offset)| list.add_partition_offset(topic, partition, offset))?;
    Ok(list)
}

pub fn offset(list: &TopicPartitionList, topic: &str, partition: PartitionId) -> Option<Offset> {
    match list.find_partition(topic, partition)?.offset() {
        At::Offset(offset) => Some(offset),
        _ => None,
    }
}
