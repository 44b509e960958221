//! Puts events on the events topic, each agent's in order.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer as _};
use rdkafka::util::Timeout;
use tokio::sync::oneshot;

use super::Cluster;
use super::answers::AnswerReader;
use super::clients::Context;
use super::transport::Ask;
use crate::domain::event::Event;
use crate::formats::codec::Encoding;
use crate::formats::otlp::{Span, span};
use crate::scoring::engine::Advice;

#[derive(Clone)]
pub struct EventSender {
    cluster: Arc<Cluster>,
    producer: Arc<Mutex<Arc<FutureProducer<Context>>>>,
    topic: String,
    encoding: Encoding,
    answers: Arc<AnswerReader>,
}

impl EventSender {
    pub fn new(cluster: &Cluster, encoding: Encoding) -> Result<Self> {
        Ok(Self {
            cluster: cluster.clone().into(),
            producer: Arc::new(Mutex::new(cluster.producer(Context::with(()), &[])?)),
            topic: cluster.events_topic(),
            encoding,
            answers: AnswerReader::new(cluster.clone()),
        })
    }

    /// After a fatal error a producer refuses everything, so it is replaced.
    fn producer(&self) -> Result<Arc<FutureProducer<Context>>> {
        let mut producer = self.producer.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, cause)) = producer.client().fatal_error() {
            tracing::warn!("making a new producer for {}, after a fatal error: {cause}", self.topic);
            *producer = self.cluster.producer(Context::with(()), &[])?;
        }
        Ok(Arc::clone(&producer))
    }

    /// Returns once the brokers have them all, but for those that are refused, by position.
    pub async fn send(&self, events: &[Event]) -> Result<Vec<(usize, String)>> {
        self.produce(self.records(events), None).await
    }

    /// Call it before `ask`. It sends nothing, and may be cancelled.
    pub async fn prepare_to_ask(&self) -> Result<()> {
        self.answers.ready().await
    }

    /// As `send`. The advice comes once the last event has been scored.
    pub async fn ask(
        &self,
        events: &[Event],
        fingerprint: u64,
    ) -> Result<(Vec<(usize, String)>, oneshot::Receiver<Advice>)> {
        let (ask, advice) = self.answers.expect(fingerprint);
        Ok((self.produce(self.records(events), Some(ask)).await?, advice))
    }

    /// Asks the scorer that has `partition`. Call `prepare_to_ask` first.
    pub(super) async fn ask_partition(
        &self,
        partition: i32,
        value: &str,
    ) -> Result<oneshot::Receiver<Advice>> {
        let (ask, answer) = self.answers.expect(0);
        let headers = OwnedHeaders::new().insert(Header { key: Ask::HEADER, value: Some(&ask.encode()) });
        self.deliver(FutureRecord::to(&self.topic).partition(partition).payload(value).headers(headers))
            .await?;
        Ok(answer)
    }

    /// For one record of any topic. It returns once the brokers have it.
    pub(super) async fn deliver(&self, record: FutureRecord<'_, (), str>) -> Result<()> {
        let topic = record.topic;
        let sent = self.producer()?.send(record, Timeout::Never).await;
        sent.map(drop).map_err(|(error, _)| error).with_context(|| format!("can't write to {topic}"))
    }

    fn records(&self, events: &[Event]) -> impl ExactSizeIterator<Item = (String, Vec<u8>)> {
        events.iter().map(|event| (event.agent_id.clone(), self.encoding.event(event)))
    }

    /// Returns once the brokers have them all. The scorer that has their partition links them.
    pub async fn send_spans(&self, spans: &[Span]) -> Result<()> {
        match self.produce(span::encode(spans).into_iter(), None).await?.first() {
            Some((_, cause)) => bail!("can't write a record of spans to {}: {cause}", self.topic),
            None => Ok(()),
        }
    }

    async fn produce(
        &self,
        records: impl ExactSizeIterator<Item = (String, Vec<u8>)>,
        ask: Option<Ask>,
    ) -> Result<Vec<(usize, String)>> {
        let failed = || format!("can't write to {}", self.topic);
        let (producer, mut deliveries, mut refused) = (self.producer()?, Vec::new(), Vec::new());
        let count = records.len();
        for (position, (key, value)) in records.enumerate() {
            loop {
                let mut record = FutureRecord::to(&self.topic).key(&key).payload(&value);
                record.headers = ask.filter(|_| position + 1 == count).map(|ask| {
                    OwnedHeaders::new().insert(Header { key: Ask::HEADER, value: Some(&ask.encode()) })
                });
                match producer.send_result(record) {
                    Ok(delivery) => deliveries.push(delivery),
                    Err((error, _)) => match error.rdkafka_error_code() {
                        // The queue drains, if only as its records time out.
                        Some(RDKafkaErrorCode::QueueFull) => {
                            tokio::time::sleep(Duration::from_millis(10)).await;
                            continue;
                        }
                        Some(RDKafkaErrorCode::MessageSizeTooLarge) => {
                            refused.push((
                                position,
                                format!(
                                    "at {} bytes without its text, it is too large for Kafka",
                                    value.len()
                                ),
                            ));
                        }
                        _ => return Err(error).with_context(failed),
                    },
                }
                break;
            }
        }
        for delivery in deliveries {
            delivery.await?.map_err(|(error, _)| error).with_context(failed)?;
        }
        Ok(refused)
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::mocking::MockCluster;
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    use super::*;
    use crate::config::Config;
    use crate::formats::codec::decode_event;

    /// On librdkafka's mock cluster, since a real broker can't be made to give this answer.
    #[tokio::test]
    async fn sending_goes_on_after_a_fatal_error() {
        let brokers = MockCluster::new(1).unwrap();
        brokers.create_topic("rotwatch.events", 1, 1).unwrap();
        let config = Config::with(&format!("[kafka]\nbrokers = '{}'", brokers.bootstrap_servers())).unwrap();
        let sender = EventSender::new(&Cluster::new(&config.kafka).unwrap(), Encoding::Json).unwrap();
        let events = [decode_event(br#"{"type": "llm_call", "agent_id": "a", "input_tokens": 1}"#).unwrap()];
        sender.send(&events).await.unwrap();

        let fatal = RDKafkaRespErr::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER;
        brokers.request_errors(RDKafkaApiKey::Produce, &[fatal]);
        sender.send(&events).await.unwrap_err();
        assert_eq!(sender.send(&events).await.unwrap(), []);
    }
}
