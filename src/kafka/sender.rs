//! Puts events on the events topic, each agent's in order.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{FutureProducer, FutureRecord};

use super::Cluster;
use super::clients::Context;
use crate::domain::event::Event;
use crate::formats::codec::Encoding;
use crate::formats::otlp::{Span, span};

#[derive(Clone)]
pub struct EventSender {
    producer: FutureProducer<Context>,
    topic: String,
    encoding: Encoding,
}

impl EventSender {
    pub fn new(cluster: &Cluster, encoding: Encoding) -> Result<Self> {
        Ok(Self {
            producer: cluster.producer(Context::with(()), &[])?,
            topic: cluster.events_topic(),
            encoding,
        })
    }

    /// Returns once the brokers have them all, but for those that are refused, by position.
    pub async fn send(&self, events: &[Event]) -> Result<Vec<(usize, String)>> {
        self.produce(events.iter().map(|event| (event.agent_id.clone(), self.encoding.event(event)))).await
    }

    /// Returns once the brokers have them all. The scorer that has their partition links them.
    pub async fn send_spans(&self, spans: &[Span]) -> Result<()> {
        match self.produce(span::encode(spans).into_iter()).await?.first() {
            Some((_, cause)) => bail!("can't write a record of spans to {}: {cause}", self.topic),
            None => Ok(()),
        }
    }

    async fn produce(
        &self,
        records: impl Iterator<Item = (String, Vec<u8>)>,
    ) -> Result<Vec<(usize, String)>> {
        let failed = || format!("can't write to {}", self.topic);
        let (mut deliveries, mut refused) = (Vec::new(), Vec::new());
        for (position, (key, value)) in records.enumerate() {
            loop {
                let record = FutureRecord::to(&self.topic).key(&key).payload(&value);
                match self.producer.send_result(record) {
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
