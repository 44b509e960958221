//! Carries the answer to `POST /v1/advice` from the scorer that has the session to the replica that was asked.
//!
//! A request's last event has a header that asks. Once that event is committed, the scorer writes its
//! answer to a topic that every asking replica reads. That is outside the transaction, so a fault here
//! never stops scoring: the caller times out, and a resend gets the same answer. The topic and its
//! clients are made when they are first needed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, DeliveryResult, ProducerContext, ThreadedProducer};
use rdkafka::{Message, Offset as At};
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::Cluster;
use super::clients::{Context, list, survive};
use super::metadata::TIMEOUT;
use super::transport::{Ask, Topic};
use crate::formats::codec::json;
use crate::scoring::engine::Advice;

const POLL: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A scorer's end.
pub struct AnswerWriter {
    cluster: Cluster,
    producer: Option<Arc<ThreadedProducer<Context<Deliveries>>>>,
}

#[derive(Default)]
struct Deliveries {
    last_failure: Mutex<Option<KafkaError>>,
}

impl ProducerContext for Context<Deliveries> {
    type DeliveryOpaque = ();

    /// Logs a failure when it is new, so that a long outage doesn't flood the log.
    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let mut last = self.role.last_failure.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err((error, message)) = result
            && last.as_ref() != Some(error)
        {
            tracing::warn!("can't write advice to {}: {error}", message.topic());
        }
        *last = result.as_ref().err().map(|(error, _)| error.clone());
    }
}

impl AnswerWriter {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, producer: None }
    }

    /// It doesn't block.
    pub fn send(&mut self, id: u64, advice: &Advice) {
        if let Err(error) = self.try_send(id, advice) {
            tracing::warn!("can't answer a request for advice: {error:#}");
            self.producer = None;
        }
    }

    fn try_send(&mut self, id: u64, advice: &Advice) -> Result<()> {
        let producer = match &self.producer {
            Some(producer) => producer,
            None => self.producer.insert(self.cluster.producer(Context::with(Deliveries::default()), &[])?),
        };
        let (topic, key, value) = (self.cluster.topic(Topic::Answers), id.to_string(), json::print(advice));
        Ok(producer
            .send(BaseRecord::to(&topic).partition(0).key(&key).payload(&value))
            .map_err(|(error, _)| error)?)
    }
}

/// An `api` replica's end.
pub struct AnswerReader {
    cluster: Cluster,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Advice>>>,
    /// None until the first attempt to read the topic has ended.
    state: OnceLock<watch::Receiver<Option<Result<(), String>>>>,
}

impl AnswerReader {
    pub fn new(cluster: Cluster) -> Arc<Self> {
        Arc::new(Self { cluster, waiting: Mutex::default(), state: OnceLock::new() })
    }

    /// Returns once any answer that is written from now on will be read.
    pub async fn ready(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state.get_or_init(|| self.start()).clone();
        let outcome = state.wait_for(Option::is_some).await?.clone();
        outcome.transpose().map(drop).map_err(|cause| anyhow!(cause))
    }

    /// Returns what to send with the last event, and where its answer will come.
    pub fn expect(&self, fingerprint: u64) -> (Ask, oneshot::Receiver<Advice>) {
        let (id, (sender, receiver)) = (fastrand::u64(..), oneshot::channel());
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.retain(|_, caller| !caller.is_closed());
        waiting.insert(id, sender);
        (Ask { id, fingerprint }, receiver)
    }

    fn start(self: &Arc<Self>) -> watch::Receiver<Option<Result<(), String>>> {
        let ((state, receiver), reader) = (watch::channel(None), Arc::downgrade(self));
        let (cluster, runtime) = (self.cluster.clone(), Handle::current());
        std::thread::spawn(move || {
            while reader.strong_count() > 0 {
                let read = runtime.block_on(open(&cluster)).and_then(|consumer| {
                    state.send_replace(Some(Ok(())));
                    read(&consumer, &cluster.topic(Topic::Answers), &reader)
                });
                let Err(error) = read else { return };
                let failure = Some(Err(format!("can't read the scorers' answers: {error:#}")));
                if state.send_replace(failure.clone()) != failure {
                    tracing::warn!("can't read the scorers' answers: {error:#}");
                }
                std::thread::sleep(RETRY_AFTER);
            }
        });
        receiver
    }

    fn deliver(&self, message: &impl Message) -> Option<()> {
        let id = str::from_utf8(message.key()?).ok()?.parse().ok()?;
        let caller = self.waiting.lock().unwrap_or_else(PoisonError::into_inner).remove(&id)?;
        let advice = json::parse(message.payload()?);
        caller
            .send(advice.inspect_err(|why| tracing::warn!("can't read a scorer's answer: {why}")).ok()?)
            .ok()
    }
}

async fn open(cluster: &Cluster) -> Result<Arc<BaseConsumer<Context>>> {
    cluster.prepare_answers().await?;
    // Every replica reads every answer, so the group is never joined.
    let consumer = cluster.consumer("answers", &[("auto.offset.reset", "earliest")])?;
    let topic = cluster.topic(Topic::Answers);
    let (_, end) = consumer.fetch_watermarks(&topic, 0, TIMEOUT)?;
    consumer.assign(&list(&topic, [(0, At::Offset(end))])?)?;
    Ok(consumer)
}

fn read(consumer: &BaseConsumer<Context>, topic: &str, reader: &Weak<AnswerReader>) -> Result<()> {
    use RDKafkaErrorCode::{UnknownPartition, UnknownTopic, UnknownTopicOrPartition};
    while let Some(reader) = reader.upgrade() {
        match consumer.poll(POLL) {
            Some(Ok(message)) => _ = reader.deliver(&message),
            Some(Err(KafkaError::MessageConsumption(
                UnknownPartition | UnknownTopic | UnknownTopicOrPartition,
            ))) => {
                anyhow::bail!("{topic} was deleted")
            }
            Some(Err(error)) => survive(error, topic)?,
            None => {}
        }
    }
    Ok(())
}
