//! Clients and topics on the brokers that `ROTWATCH_KAFKA__BROKERS` names.

use std::io::Write;
use std::pin::pin;
use std::sync::OnceLock;
use std::task::{Context, Poll, Waker};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication, TopicResult};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

/// rotwatch's default.
pub const PARTITIONS: i32 = 12;
pub const TIMEOUT: Duration = Duration::from_secs(60);
const GLANCE: Duration = Duration::from_micros(200);

pub type Settings<'a> = &'a [(&'a str, &'a str)];

pub struct Cluster {
    brokers: String,
}

impl Cluster {
    pub fn from_env() -> Result<Self> {
        Ok(Self { brokers: std::env::var("ROTWATCH_KAFKA__BROKERS").context("set ROTWATCH_KAFKA__BROKERS")? })
    }

    pub fn config(&self, settings: Settings) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        config.extend(settings.iter().map(|(key, value)| (key.to_string(), value.to_string())));
        config
    }

    /// The host and port that each broker gives to clients.
    pub fn brokers(&self) -> Result<Vec<(String, i32)>> {
        let metadata = self.admin()?.inner().fetch_metadata(None, TIMEOUT)?;
        Ok(metadata.brokers().iter().map(|broker| (broker.host().to_owned(), broker.port())).collect())
    }

    pub fn writer(&self, settings: Settings) -> Result<Writer> {
        let always = [
            ("compression.type", "lz4"),
            ("enable.idempotence", "true"),
            ("partitioner", "murmur2_random"),
            ("delivery.report.only.error", "true"),
        ];
        Ok(Writer(self.config(&[&always, settings].concat()).create_with_context(Deliveries::default())?))
    }

    /// Reads what is committed, from the beginning.
    pub fn reader(&self, topic: &str, settings: Settings) -> Result<BaseConsumer> {
        let always = [
            ("group.id", "harness"),
            ("enable.auto.commit", "false"),
            ("isolation.level", "read_committed"),
            ("fetch.queue.backoff.ms", "10"),
        ];
        let reader: BaseConsumer = self.config(&[&always, settings].concat()).create()?;
        reader.assign(&partitions(&reader, topic)?)?;
        Ok(reader)
    }

    pub fn read_all(&self, topic: &str, mut take: impl FnMut(&BorrowedMessage) -> Result<()>) -> Result<()> {
        let reader = self.reader(topic, &[("enable.partition.eof", "true"), ("fetch.wait.max.ms", "10")])?;
        let mut unfinished = reader.assignment()?.count();
        while unfinished > 0 {
            match reader.poll(TIMEOUT).with_context(|| format!("{topic} can't be read to its end"))? {
                Err(KafkaError::PartitionEOF(_)) => unfinished -= 1,
                record => take(&record?)?,
            }
        }
        Ok(())
    }

    pub fn create(&self, topic: &str, settings: &[String]) -> Result<()> {
        let mut new = NewTopic::new(topic, PARTITIONS, TopicReplication::Fixed(-1));
        for setting in settings {
            new.config.push(setting.split_once('=').context("expected key=value")?);
        }
        let admin = self.admin()?;
        finish(admin.create_topics([&new], &admin_options()))?;
        // A broker leads a new partition a moment after the controller has made it.
        let client = self.config(&[]).create()?;
        patiently(|| ends(&client, topic)).map(drop).with_context(|| format!("{topic} isn't ready"))
    }

    pub fn delete(&self, prefix: &str) -> Result<()> {
        ensure!(!prefix.is_empty(), "an empty prefix would delete every topic");
        let admin = self.admin()?;
        let metadata = admin.inner().fetch_metadata(None, TIMEOUT)?;
        let names = metadata.topics().iter().map(|topic| topic.name());
        let ours = Vec::from_iter(names.filter(|name| name.starts_with(prefix)));
        if ours.is_empty() { Ok(()) } else { finish(admin.delete_topics(&ours, &admin_options())) }
    }

    pub fn watch(&self, group: &str, topic: &str) -> Result<()> {
        // Under read_committed, the answer would wait for a moment when no transaction is open.
        let settings = [("group.id", group), ("isolation.level", "read_uncommitted")];
        let watcher: BaseConsumer = self.config(&settings).create()?;
        let (asked, mut out) = (partitions(&watcher, topic)?, std::io::stdout());
        writeln!(out, "{:?}", ends(&watcher, topic)?)?;
        loop {
            writeln!(out, "{:?}", patiently(|| committed(&watcher, &asked))?)?;
            sleep(Duration::from_millis(40));
        }
    }

    fn admin(&self) -> KafkaResult<AdminClient<DefaultClientContext>> {
        self.config(&[]).create()
    }
}

/// A new broker refuses for a moment, while it makes its own topics and elects their leaders and coordinators.
fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(50)),
            outcome => return outcome,
        }
    }
}

fn committed(watcher: &BaseConsumer, asked: &TopicPartitionList) -> Result<Vec<i64>> {
    let answer = watcher.committed_offsets(asked.clone(), TIMEOUT)?;
    let offsets =
        answer.elements().into_iter().map(|element| match element.error().map(|()| element.offset())? {
            Offset::Offset(offset) => Ok(offset),
            _ => Ok(0),
        });
    offsets.collect()
}

pub fn ends(client: &BaseConsumer, topic: &str) -> Result<Vec<i64>> {
    let end = |partition| Ok(client.fetch_watermarks(topic, partition, TIMEOUT)?.1);
    (0..partitions(client, topic)?.count() as i32).map(end).collect()
}

fn partitions(client: &BaseConsumer, topic: &str) -> Result<TopicPartitionList> {
    let count = client.fetch_metadata(Some(topic), TIMEOUT)?.topics()[0].partitions().len();
    ensure!(count > 0, "there is no topic {topic}");
    let mut list = TopicPartitionList::new();
    (0..count as i32).try_for_each(|number| list.add_partition_offset(topic, number, Offset::Beginning))?;
    Ok(list)
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

/// The admin client's own thread does the work, so its futures need no runtime.
fn finish(request: impl Future<Output = KafkaResult<Vec<TopicResult>>>) -> Result<()> {
    let mut request = pin!(request);
    loop {
        if let Poll::Ready(results) = request.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            let failure = results?.into_iter().find_map(Result::err);
            return failure.map_or(Ok(()), |(topic, code)| Err(anyhow!("{topic}: {code}")));
        }
        sleep(Duration::from_millis(5));
    }
}

pub struct Writer(pub ThreadedProducer<Deliveries>);

impl Writer {
    pub fn send(&self, mut record: BaseRecord<[u8], [u8]>) -> Result<()> {
        while let Err((error, returned)) = self.0.send(record) {
            ensure!(error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull), error);
            record = returned;
            sleep(GLANCE);
        }
        Ok(())
    }

    /// The crate's own flush sleeps in slices of 100 ms, and librdkafka's wakes with the last delivery.
    pub fn flush(&self) -> Result<()> {
        while self.0.in_flight_count() > 0 {
            // SAFETY: the producer outlives the call, which any thread may make.
            unsafe { rdkafka::bindings::rd_kafka_flush(self.0.client().native_ptr(), 100) };
        }
        match self.0.context().failure.get() {
            Some(error) => bail!("a record was not delivered: {error}"),
            None => Ok(()),
        }
    }
}

#[derive(Default)]
pub struct Deliveries {
    failure: OnceLock<KafkaError>,
}

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.failure.get_or_init(|| error.clone());
        }
    }
}
