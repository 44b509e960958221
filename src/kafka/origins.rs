//! Reads single records again, from the places that dead letters name.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message, Offset as At};

use super::Cluster;
use super::clients::{Context, incoming, list, survive};
use super::consumer::TopicPartition;
use super::metadata::Replicas;
use super::transport::{Incoming, Offset};

const TIMEOUT: Duration = Duration::from_secs(15);
/// A record this near ahead is reached sooner by reading on than by a new fetch.
const NEAR: Offset = 1000;

pub struct Origins {
    consumer: Arc<BaseConsumer<Context>>,
    /// The offsets that each partition had when it was first asked for.
    retained: HashMap<TopicPartition, Range<Offset>>,
    /// The record that the consumer would give next.
    position: Option<(TopicPartition, Offset)>,
}

impl Origins {
    pub fn new(cluster: &Cluster, group: &str) -> Result<Self> {
        let settings = [
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("fetch.wait.max.ms", "10"),
            ("queued.max.messages.kbytes", "1024"),
        ];
        Ok(Self { consumer: cluster.consumer(group, &settings)?, retained: HashMap::new(), position: None })
    }

    /// None if the record is no longer there.
    pub fn read(&mut self, place: &TopicPartition, offset: Offset) -> Result<Option<Incoming>> {
        let (topic, partition) = place;
        if !self.retained.contains_key(place) {
            let retained = self.ask_retained(place).with_context(|| format!("can't read {topic}"))?;
            self.retained.insert(place.clone(), retained);
        }
        if !self.retained[place].contains(&offset) {
            return Ok(None);
        }
        if !self
            .position
            .take()
            .is_some_and(|(at, next)| at == *place && (next..next + NEAR).contains(&offset))
        {
            self.consumer.incremental_unassign(&self.consumer.assignment()?)?;
            self.consumer.incremental_assign(&list(topic, [(*partition, At::Offset(offset))])?)?;
        }
        let deadline = Instant::now() + TIMEOUT;
        while let Some(wait) = deadline.checked_duration_since(Instant::now()) {
            match self.consumer.poll(wait) {
                Some(Ok(message)) if message.offset() == offset => {
                    self.position = Some((place.clone(), offset + 1));
                    return Ok(Some(incoming(&message, topic.as_str().into())));
                }
                Some(Ok(message)) if message.offset() < offset => {}
                Some(Ok(_))
                | Some(Err(
                    KafkaError::PartitionEOF(_)
                    | KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset),
                )) => return Ok(None),
                Some(Err(error)) => survive(error, topic)?,
                None => {}
            }
        }
        bail!("can't read {topic} partition {partition}: no answer in time")
    }

    fn ask_retained(&self, (topic, partition): &TopicPartition) -> Result<Range<Offset>> {
        let found = Replicas::of(topic, &self.consumer.fetch_metadata(Some(topic), TIMEOUT)?)?;
        if !found.is_some_and(|found| (0..found.partitions).contains(partition)) {
            return Ok(0..0);
        }
        let (earliest, end) = self.consumer.fetch_watermarks(topic, *partition, TIMEOUT)?;
        Ok(earliest..end)
    }
}
