//! Puts events on the events topic, each agent's in order.

use std::time::Duration;

use anyhow::{Context as _, Result};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{FutureProducer, FutureRecord};

use super::Cluster;
use super::clients::Context;
use crate::domain::event::Event;
use crate::formats::codec::Encoding;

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
        let failed = || format!("can't write to {}", self.topic);
        let (mut deliveries, mut refused) = (Vec::new(), Vec::new());
        for (position, event) in events.iter().enumerate() {
            let value = self.encoding.event(event);
            loop {
                let record = FutureRecord::to(&self.topic).key(&event.agent_id).payload(&value);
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
