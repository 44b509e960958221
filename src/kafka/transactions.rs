//! A transactional producer, with every outcome of a transaction sorted into three.

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rdkafka::TopicPartitionList;
use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};

use super::clients::{Context, is_permanent};
use super::transport::{Outcome, Outgoing, RecordRef, Topic};
use super::{Cluster, dead_letter};

/// The same as the session timeout: a dead worker's transaction ends as its partitions move.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const GLANCE: Duration = Duration::from_micros(200);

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

    pub fn commit<'a>(
        &mut self,
        records: impl Iterator<Item = RecordRef<'a>>,
        offsets: Option<Offsets>,
    ) -> Result<Outcome> {
        let producer = match self.producer.take() {
            Some(producer) => producer,
            None => match self.connect()? {
                Ok(producer) => producer,
                Err(error) => return self.failure(&error, Outcome::Aborted),
            },
        };
        let deadline = Instant::now() + TRANSACTION_TIMEOUT;
        let prepared = producer
            .begin_transaction()
            .and_then(|()| self.deliver(&producer, records, deadline))
            .and_then(|()| offsets.map_or(Ok(()), |offsets| send_offsets(&producer, offsets, deadline)));
        if let Err(error) = prepared {
            // It was never asked to commit. If the abort fails too, the next producer's start aborts it.
            let aborted = producer.abort_transaction(CALL_TIMEOUT).is_ok();
            // A thread that was left behind with it could add old offsets to a later transaction.
            self.producer = (aborted && Arc::strong_count(&producer) == 1).then_some(producer);
            return self.failure(&error, Outcome::Aborted);
        }
        if let Err(error) = retrying(deadline, || producer.commit_transaction(CALL_TIMEOUT)) {
            return self.failure(&error, Outcome::Unknown);
        }
        self.producer = Some(producer);
        Ok(Outcome::Committed)
    }

    /// Also ends whatever transaction an earlier holder of the id left open.
    fn connect(&self) -> Result<KafkaResult<Client>> {
        let timeout = TRANSACTION_TIMEOUT.as_millis().to_string();
        let settings = [
            ("transactional.id", self.id.as_str()),
            ("transaction.timeout.ms", &timeout),
            ("message.timeout.ms", &timeout),
            ("delivery.report.only.error", "true"),
            // A transaction often begins while the broker is still closing the last one.
            ("retry.backoff.ms", "5"),
        ];
        let producer = Client::new(self.cluster.producer(Context::with(Deliveries::default()), &settings)?);
        Ok(producer.init_transactions(CALL_TIMEOUT).map(|()| producer))
    }

    /// Waits here because `commit_transaction` would, in slices of 100 ms.
    fn deliver<'a>(
        &self,
        producer: &Client,
        records: impl Iterator<Item = RecordRef<'a>>,
        deadline: Instant,
    ) -> KafkaResult<()> {
        let wait = || {
            thread::sleep(GLANCE);
            (Instant::now() < deadline)
                .then_some(())
                .ok_or(KafkaError::Flush(RDKafkaErrorCode::OperationTimedOut))
        };
        producer.context().role.take_failure();
        for record in records {
            let textless = (!self.cluster.settings.dead_letter_text)
                .then(|| dead_letter::without_text(record))
                .flatten();
            let mut record = base_record(
                &self.topics[record.topic as usize],
                textless.as_ref().map_or(record, Outgoing::lend),
            );
            while let Err((error, returned)) = producer.send(record) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                    return Err(producer.context().role.take_failure().unwrap_or(error));
                }
                wait()?;
                record = returned;
            }
        }
        while producer.in_flight_count() > 0 {
            wait()?;
        }
        producer.context().role.take_failure().map_or(Ok(()), Err)
    }

    fn failure(&self, error: &KafkaError, outcome: fn(String) -> Outcome) -> Result<Outcome> {
        if is_permanent(error) {
            bail!(
                "Kafka refuses the transactions of {}: {error}. Check its permissions, and the topics' settings",
                self.id
            );
        }
        let fenced =
            matches!(error, KafkaError::Transaction(error) if error.code() == RDKafkaErrorCode::Fenced);
        let hint = if fenced { "; if this goes on, two processes share one `instance` name" } else { "" };
        Ok(outcome(format!("{error}{hint}")))
    }
}

/// librdkafka ignores the timeout, and waits for ever, if the broker that it last knew as the group's
/// coordinator has restarted since. So the call is made on a thread that we can leave behind.
fn send_offsets(producer: &Client, (offsets, group): Offsets, deadline: Instant) -> KafkaResult<()> {
    let (producer, (done, result)) = (Arc::clone(producer), mpsc::channel());
    thread::spawn(move || {
        let send = || producer.send_offsets_to_transaction(&offsets, &group, CALL_TIMEOUT);
        let sent = retrying(deadline, send);
        drop(producer);
        done.send(sent).ok();
    });
    let timed_out = Err(KafkaError::ConsumerCommit(RDKafkaErrorCode::OperationTimedOut));
    result.recv_timeout(deadline.saturating_duration_since(Instant::now())).unwrap_or(timed_out)
}

fn retrying(deadline: Instant, call: impl Fn() -> KafkaResult<()>) -> KafkaResult<()> {
    loop {
        match call() {
            Err(KafkaError::Transaction(error)) if error.is_retriable() && Instant::now() < deadline => {
                thread::sleep(GLANCE)
            }
            result => return result,
        }
    }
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

/// Keeps the first delivery that failed. The rest only follow from it.
#[derive(Default)]
struct Deliveries {
    failure: Mutex<Option<KafkaError>>,
}

impl Deliveries {
    fn take_failure(&self) -> Option<KafkaError> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl ProducerContext for Context<Deliveries> {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = result {
            self.role
                .failure
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get_or_insert_with(|| error.clone());
        }
    }
}
