//! A transactional producer, with every outcome of a transaction sorted into three.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer, ProducerContext, PurgeConfig, ThreadedProducer,
};
use rdkafka::{Message as _, TopicPartitionList};

use super::clients::{Context, is_permanent};
use super::transport::{Outcome, Outgoing, RecordRef, Topic};
use super::{Cluster, dead_letter};

/// Short, because a dead worker's transaction holds up its partitions' next owner until it ends.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10);
/// A transaction that makes no headway for this long is given up, and its work goes in the next one.
const HEADWAY_TIMEOUT: Duration = Duration::from_secs(4);
/// An abort that can't be had at once is left to the next producer, whose start does it.
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(1);
/// How often a wait for deliveries looks for headway.
const FLUSH_SLICE_MS: i32 = 100;

type Client = Arc<ThreadedProducer<Context<Deliveries>>>;
type Offsets = (TopicPartitionList, ConsumerGroupMetadata);

pub struct Transactions {
    cluster: Cluster,
    id: String,
    topics: [String; 4],
    /// None when the next transaction needs a new producer.
    producer: Option<Client>,
}

impl Transactions {
    pub fn new(cluster: Cluster, id: String) -> Self {
        let topics = [Topic::Events, Topic::Reports, Topic::State, Topic::DeadLetters]
            .map(|topic| cluster.topic(topic));
        Self { cluster, id, topics, producer: None }
    }

    /// Each round of records is delivered before the next is sent.
    pub fn commit<'a>(
        &mut self,
        rounds: impl IntoIterator<Item: IntoIterator<Item = RecordRef<'a>>>,
        offsets: Option<Offsets>,
    ) -> Result<Outcome> {
        let producer = match self.producer.take() {
            Some(producer) => producer,
            None => match self.connect()? {
                Ok(producer) => producer,
                Err(error) => return self.failure(&error, "can't start a transaction", Outcome::Aborted),
            },
        };
        let deadline = Instant::now() + TRANSACTION_TIMEOUT;
        producer.context().role.lock().take();
        let prepared = producer
            .begin_transaction()
            .and_then(|()| rounds.into_iter().try_for_each(|round| self.deliver(&producer, round, deadline)))
            .and_then(|()| offsets.map_or(Ok(()), |offsets| send_offsets(&producer, offsets)));
        if let Err(error) = prepared {
            // It was never asked to commit, so it can only end as aborted.
            producer.purge(PurgeConfig::default().queue().inflight());
            let aborted = producer.abort_transaction(ABORT_TIMEOUT).is_ok();
            let undelivered = producer.context().role.lock().take();
            // A thread that was left behind with it could add old offsets to a later transaction.
            self.keep_if(aborted && Arc::strong_count(&producer) == 1, producer);
            return match undelivered {
                Some((place, cause)) => {
                    let error = if is_purge(&cause) { error } else { cause };
                    self.failure(&error, &format!("can't write to {place}"), Outcome::Aborted)
                }
                None => self.failure(&error, "a transaction was aborted", Outcome::Aborted),
            };
        }
        // Giving up here costs a restore, so this waits for as long as the transaction could still commit.
        if let Err(error) =
            retrying(deadline.max(Instant::now() + HEADWAY_TIMEOUT), |left| producer.commit_transaction(left))
        {
            self.keep_if(false, producer);
            return self.failure(&error, "a commit wasn't confirmed", Outcome::Unknown);
        }
        self.producer = Some(producer);
        Ok(Outcome::Committed)
    }

    fn keep_if(&mut self, usable: bool, producer: Client) {
        if usable {
            self.producer = Some(producer);
        } else {
            // Closing it can wait for the very broker that failed.
            thread::spawn(move || drop(producer));
        }
    }

    /// Also ends whatever transaction an earlier holder of the id left open.
    fn connect(&self) -> Result<KafkaResult<Client>> {
        let timeout = TRANSACTION_TIMEOUT.as_millis().to_string();
        let settings = [
            ("transactional.id", self.id.as_str()),
            ("transaction.timeout.ms", &timeout),
            ("message.timeout.ms", &timeout),
            // A transaction's records come all at once and are then flushed, so they go in the fewest requests.
            ("linger.ms", "500"),
            ("delivery.report.only.error", "true"),
            // A transaction often begins while the broker is still closing the last one.
            ("retry.backoff.ms", "5"),
        ];
        let producer: Client = self.cluster.producer(Context::with(Deliveries::default()), &settings)?;
        Ok(producer.init_transactions(HEADWAY_TIMEOUT).map(|()| producer))
    }

    /// Offsets must follow the records: a new owner's barrier comes after only what was delivered by then.
    fn deliver<'a>(
        &self,
        producer: &Client,
        records: impl IntoIterator<Item = RecordRef<'a>>,
        deadline: Instant,
    ) -> KafkaResult<()> {
        let (mut waiting, mut headway_at) = (0, Instant::now());
        let mut wait = || {
            let (done, now) = (flush(producer), Instant::now());
            if std::mem::replace(&mut waiting, producer.in_flight_count()) != waiting {
                headway_at = now;
            }
            let in_time = now < deadline.min(headway_at + HEADWAY_TIMEOUT);
            (done || in_time).then_some(done).ok_or(KafkaError::Flush(RDKafkaErrorCode::OperationTimedOut))
        };
        for record in records {
            let may_hold_text = record.topic != Topic::DeadLetters || self.cluster.settings.dead_letter_text;
            let textless = (!may_hold_text).then(|| dead_letter::without_text(record));
            let mut record = base_record(
                &self.topics[record.topic as usize],
                textless.as_ref().map_or(record, Outgoing::lend),
            );
            while let Err((error, returned)) = producer.send(record) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                    producer.context().role.note(returned.topic, returned.partition, &error);
                    return Err(error);
                }
                wait()?;
                record = returned;
            }
        }
        while !wait()? {}
        producer.context().role.lock().as_ref().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    fn failure(&self, error: &KafkaError, what: &str, outcome: fn(String) -> Outcome) -> Result<Outcome> {
        if is_permanent(error) {
            bail!(
                "Kafka refuses the transactions of {}: {what}: {error}. Check its permissions, and the topics' settings",
                self.id
            );
        }
        let fenced =
            matches!(error, KafkaError::Transaction(error) if error.code() == RDKafkaErrorCode::Fenced);
        let hint = if fenced { "; if this goes on, two processes share one `instance` name" } else { "" };
        Ok(outcome(format!("{what}: {error}{hint}")))
    }
}

/// librdkafka ignores the timeout, and waits for ever, if the broker that it last knew as the group's
/// coordinator has restarted since. So the call is made on a thread that we can leave behind.
fn send_offsets(producer: &Client, (offsets, group): Offsets) -> KafkaResult<()> {
    let deadline = Instant::now() + HEADWAY_TIMEOUT;
    let (producer, (done, result)) = (Arc::clone(producer), mpsc::channel());
    thread::spawn(move || {
        let send = |left| producer.send_offsets_to_transaction(&offsets, &group, left);
        let sent = retrying(deadline, send);
        drop(producer);
        done.send(sent).ok();
    });
    let timed_out = Err(KafkaError::ConsumerCommit(RDKafkaErrorCode::OperationTimedOut));
    result.recv_timeout(deadline.saturating_duration_since(Instant::now())).unwrap_or(timed_out)
}

/// Whether every record has been delivered or has failed. The crate's own `flush` sleeps in slices of
/// 100 ms, and this one wakes with the last delivery.
fn flush(producer: &Client) -> bool {
    // SAFETY: the producer outlives the call, which any thread may make.
    let code = unsafe { rdkafka::bindings::rd_kafka_flush(producer.client().native_ptr(), FLUSH_SLICE_MS) };
    RDKafkaErrorCode::from(code) == RDKafkaErrorCode::NoError
}

fn retrying(deadline: Instant, call: impl Fn(Duration) -> KafkaResult<()>) -> KafkaResult<()> {
    loop {
        match call(deadline.saturating_duration_since(Instant::now())) {
            Err(KafkaError::Transaction(error)) if error.is_retriable() && Instant::now() < deadline => {
                thread::sleep(RETRY_AFTER)
            }
            result => return result,
        }
    }
}

fn is_purge(error: &KafkaError) -> bool {
    matches!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::PurgeQueue | RDKafkaErrorCode::PurgeInflight))
}

pub fn base_record<'a>(topic: &'a str, record: RecordRef<'a>) -> BaseRecord<'a, [u8], [u8]> {
    let add = |headers: OwnedHeaders, (key, value): &(&str, String)| {
        headers.insert(Header { key, value: Some(value) })
    };
    BaseRecord {
        partition: record.partition,
        key: record.key,
        payload: record.value,
        timestamp: record.timestamp.map(|time| time.0),
        headers: (!record.headers.is_empty()).then(|| record.headers.iter().fold(OwnedHeaders::new(), add)),
        ..BaseRecord::to(topic)
    }
}

/// Keeps the first record that failed, with where it was going. The rest only follow from it.
#[derive(Default)]
struct Deliveries(Mutex<Option<(String, KafkaError)>>);

impl Deliveries {
    fn lock(&self) -> MutexGuard<'_, Option<(String, KafkaError)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, topic: &str, partition: Option<i32>, error: &KafkaError) {
        let place = || partition.map_or(topic.to_owned(), |id| format!("{topic} partition {id}"));
        self.lock().get_or_insert_with(|| (place(), error.clone()));
    }
}

impl ProducerContext for Context<Deliveries> {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, record)) = result {
            self.role.note(record.topic(), Some(record.partition()).filter(|id| *id >= 0), error);
        }
    }
}
