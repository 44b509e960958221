//! Names and librdkafka settings for every client that we make.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rdkafka::admin::AdminClient;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer as _, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedHeaders, BorrowedMessage, Headers};
use rdkafka::producer::{FutureProducer, Producer as _, ProducerContext, ThreadedProducer};
use rdkafka::types::RDKafka;
use rdkafka::{ClientConfig, ClientContext, Message, Offset as At, TopicPartitionList};

use super::oauth::{Client, Tokens};
use super::transport::{Ask, FIRST_ARRIVAL, FORWARDED, Incoming, Offset, PartitionId, Topic};
use crate::config;
use crate::domain::units::Timestamp;
use crate::formats::codec::confluent;

pub(super) type Settings<'a> = &'a [(&'a str, &'a str)];

/// Short, because partitions that are running wait meanwhile.
pub(super) const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// Users' `kafka.properties` override all defaults. A broker that freezes closes no connection, so only
/// timeouts and asking again show that it is gone, and librdkafka's own take up to ten minutes.
const DEFAULTS: Settings = &[
    ("client.id", "rotwatch"),
    ("allow.auto.create.topics", "false"),
    ("reconnect.backoff.max.ms", "2000"),
    ("socket.timeout.ms", "5000"),
    ("socket.connection.setup.timeout.ms", "10000"),
    ("topic.metadata.refresh.interval.ms", "3000"),
    ("metadata.max.age.ms", "60000"),
];
const OAUTH_DEFAULTS: Settings = &[("security.protocol", "SASL_SSL"), ("sasl.mechanism", "OAUTHBEARER")];
const CONSUMER_DEFAULTS: Settings = &[
    // A request to join the group waits five minutes for a coordinator that has been replaced.
    ("coordinator.query.interval.ms", "2000"),
    // The least that brokers allow. A dead member holds up its group for this long, and so does the old
    // membership of one that joins again after its coordinator has died.
    ("session.timeout.ms", "6000"),
    ("heartbeat.interval.ms", "1000"),
    // With the default of a second, a consumer that has filled its queue then idles.
    ("fetch.queue.backoff.ms", "10"),
    ("fetch.wait.max.ms", "100"),
    // It also bounds a fetch. In a backlog each partition fills 1 MB of that, in a fixed order, and
    // those for which there is no room wait until the others have caught up.
    ("queued.max.messages.kbytes", "16384"),
];
const PRODUCER_DEFAULTS: Settings = &[
    ("compression.type", "lz4"),
    ("queue.buffering.max.kbytes", "65536"),
    // Longer than Kafka takes to replace a dead leader, so that a sender rides that out.
    ("message.timeout.ms", "25000"),
];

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
    tokens: Option<Arc<Tokens>>,
}

impl Cluster {
    /// None in standalone mode.
    pub fn new(settings: &config::Kafka) -> Option<Self> {
        let brokers = settings.brokers()?.to_owned();
        Some(Self { brokers, settings: settings.clone(), tokens: Tokens::new(&settings.oauth) })
    }

    pub(super) fn topic(&self, topic: Topic) -> String {
        let names = &self.settings.topics;
        let (own, suffix) = match topic {
            Topic::Events => (&names.events, "events"),
            Topic::Reports => (&names.reports, "reports"),
            Topic::State => (&names.state, "state"),
            Topic::DeadLetters => (&names.dead_letters, "dead-letters"),
            Topic::Answers => (&None, "answers"),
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

    pub(super) fn consumer(&self, group: &str, musts: Settings) -> Result<Arc<BaseConsumer<Context>>> {
        self.tuned_consumer(group, Context::with(()), &[], musts, |_| ())
    }

    /// Users' properties override `defaults`, but not `musts`. `prepare` has it before it is shared.
    pub(super) fn tuned_consumer<C: ConsumerContext + 'static>(
        &self,
        group: &str,
        context: C,
        defaults: Settings,
        musts: Settings,
        prepare: impl FnOnce(&mut BaseConsumer<C>),
    ) -> Result<Arc<BaseConsumer<C>>> {
        let mut consumer = self.create(
            &[CONSUMER_DEFAULTS, defaults].concat(),
            &[CONSUMER_MUSTS, &[("group.id", &self.name(group))], musts].concat(),
            context,
        )?;
        prepare(&mut consumer);
        Ok(self.share(consumer))
    }

    pub(super) fn producer<C: ClientContext, P: FromClientConfigAndContext<C> + Client>(
        &self,
        context: C,
        musts: Settings,
    ) -> Result<Arc<P>> {
        self.client(PRODUCER_DEFAULTS, &[PRODUCER_MUSTS, musts].concat(), context)
    }

    pub(super) fn client<C: ClientContext, T: FromClientConfigAndContext<C> + Client>(
        &self,
        defaults: Settings,
        musts: Settings,
        context: C,
    ) -> Result<Arc<T>> {
        Ok(self.share(self.create(defaults, musts, context)?))
    }

    fn create<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        defaults: Settings,
        musts: Settings,
        context: C,
    ) -> Result<T> {
        let oauth = if self.tokens.is_some() { OAUTH_DEFAULTS } else { &[] };
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        let owned = |settings: Settings| {
            Vec::from_iter(settings.iter().map(|(key, value)| (key.to_string(), value.to_string())))
        };
        config.extend(
            [owned(&[DEFAULTS, oauth, defaults].concat()), self.settings.flat_properties(), owned(musts)]
                .concat(),
        );
        let is_bearer = |key| config.get(key).is_some_and(|name| name.eq_ignore_ascii_case("OAUTHBEARER"));
        let has_tokens =
            self.tokens.is_some() || config.get("enable.sasl.oauthbearer.unsecure.jwt") == Some("true");
        if (["sasl.mechanism", "sasl.mechanisms"].into_iter().any(is_bearer) && !has_tokens)
            || config.get("sasl.oauthbearer.method") == Some("oidc")
        {
            bail!(
                "OAUTHBEARER takes its tokens from kafka.oauth: set token_url, token_file or command there, and no sasl.oauthbearer properties"
            );
        }
        let client = config.create_with_context(context).map_err(|error| match error {
            // The error's own message would print the value, which may be a password.
            KafkaError::ClientConfig(_, problem, key, _) => anyhow::anyhow!("{key}: {problem}"),
            other => other.into(),
        });
        client.context("bad setting in kafka.properties")
    }

    fn share<T: Client>(&self, client: T) -> Arc<T> {
        let client = Arc::new(client);
        if let Some(tokens) = &self.tokens {
            tokens.supply(client.clone());
        }
        client
    }

    /// Why there is no OAUTHBEARER token, if one is needed. Call it only once a client has been made.
    pub(super) fn token_obstacle(&self) -> Option<String> {
        self.tokens.as_ref()?.obstacle()
    }

    /// The true cause of a request's failure, which itself says only that it timed out.
    pub(super) fn unreachable<Role>(&self, context: &Context<Role>, error: &KafkaError) -> String {
        self.token_obstacle().unwrap_or_else(|| {
            let cause = context.last_error().unwrap_or_else(|| error.to_string());
            format!("can't reach Kafka at {}: {cause}", self.brokers)
        })
    }
}

impl<C: ConsumerContext + 'static> Client for BaseConsumer<C> {
    fn handle(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl<C: ProducerContext + 'static> Client for ThreadedProducer<C> {
    fn handle(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl Client for FutureProducer<Context> {
    fn handle(&self) -> *mut RDKafka {
        self.client().native_ptr()
    }
}

impl Client for AdminClient<Context> {
    fn handle(&self) -> *mut RDKafka {
        self.inner().native_ptr()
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
}

impl<Role> Context<Role> {
    pub fn with(role: Role) -> Self {
        Self { role, last_error: Mutex::default(), logged: AtomicBool::default() }
    }

    /// Whether a line of log has come since we last asked. A poll that meets one returns nothing.
    pub fn has_logged(&self) -> bool {
        self.logged.swap(false, Ordering::Relaxed)
    }

    fn last_error(&self) -> Option<String> {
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

    fn stats_raw(&self, _: &[u8]) {}
}

impl ConsumerContext for Context {}

pub fn incoming(message: &BorrowedMessage, topic: Arc<str>) -> Incoming {
    // librdkafka parses the record anew each time that it is asked for headers which aren't there.
    let headers = message.headers();
    let header = |name| headers?.iter().find(|header| header.key == name);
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
        value: message.payload().map(|value| framed(value, headers).into()),
        ask: header(Ask::HEADER).and_then(|it| Ask::decode(it.value?)),
        forwarded: header(FORWARDED).is_some(),
        first_arrival: header(FIRST_ARRIVAL)
            .and_then(|it| str::from_utf8(it.value?).ok()?.parse().ok())
            .map(Timestamp),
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

/// A record's value, after its schema's id if that came in a header.
fn framed<'a>(value: &'a [u8], headers: Option<&BorrowedHeaders>) -> Cow<'a, [u8]> {
    let ids = headers.into_iter().flat_map(Headers::iter).filter(|header| header.key == confluent::ID_HEADER);
    confluent::with_id(ids.last().and_then(|header| header.value), value)
}
