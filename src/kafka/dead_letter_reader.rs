//! Reads the dead-letter topic, and sends its records back to where they came from.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{Message, Offset as At, TopicPartitionList};

use super::clients::{Context, incoming, list, offset, survive};
use super::origins::Origins;
use super::transactions::Transactions;
use super::transport::{Incoming, Outcome, Outgoing, Topic};
use super::{Cluster, dead_letter, forget, normalize};
use crate::domain::units::Timestamp;
use crate::formats::codec::json;
use crate::formats::otlp;
use crate::scoring::engine::Selector;

const GROUP: &str = "resend";
const TIMEOUT: Duration = Duration::from_secs(15);
const BATCH: usize = 50;
const GONE: &str = "its origin is gone: retention has removed it, or its topic was deleted";

pub struct DeadLetter {
    pub record: Incoming,
    pub headers: BTreeMap<String, String>,
    /// An earlier `resend` has dealt with it.
    pub resent: bool,
}

impl DeadLetter {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

pub struct DeadLetterReader {
    cluster: Cluster,
    consumer: Arc<BaseConsumer<Context>>,
    origins: RefCell<Origins>,
    topic: String,
}

impl DeadLetterReader {
    pub fn open(cluster: Cluster) -> Result<Self> {
        let settings = [("enable.partition.eof", "true"), ("auto.offset.reset", "earliest")];
        let consumer = cluster.consumer(GROUP, &settings)?;
        let origins = Origins::new(&cluster, GROUP)?.into();
        Ok(Self { origins, topic: cluster.topic(Topic::DeadLetters), cluster, consumer })
    }

    pub fn each(&self, mut take: impl FnMut(DeadLetter) -> Result<()>) -> Result<()> {
        self.each_record(|letter| {
            if letter.headers.contains_key(dead_letter::FORGOTTEN) { Ok(()) } else { take(letter) }
        })
    }

    /// What has been forgotten, and when.
    fn forgotten(&self) -> Result<Vec<(Option<Timestamp>, Selector)>> {
        let mut forgotten = Vec::new();
        self.each_record(|DeadLetter { record, headers, .. }| {
            if headers.contains_key(dead_letter::FORGOTTEN) {
                forgotten.push((record.timestamp, json::parse(&record.value.unwrap_or_default())?));
            }
            Ok(())
        })?;
        Ok(forgotten)
    }

    /// Stops at the end as it was at the start, so a letter that comes straight back isn't met again.
    fn each_record(&self, mut take: impl FnMut(DeadLetter) -> Result<()>) -> Result<()> {
        let unreachable = || format!("can't read {} at {}", self.topic, self.cluster.brokers);
        let metadata = self.consumer.fetch_metadata(Some(&self.topic), TIMEOUT).with_context(unreachable)?;
        let ids = Vec::from_iter(
            metadata.topics().iter().flat_map(|topic| topic.partitions()).map(|partition| partition.id()),
        );
        if ids.is_empty() {
            bail!("there is no topic {}: check kafka.prefix", self.topic);
        }
        let mut ends = BTreeMap::new();
        for id in &ids {
            ends.insert(
                *id,
                self.consumer.fetch_watermarks(&self.topic, *id, TIMEOUT).with_context(unreachable)?.1,
            );
        }
        let from_the_start = list(&self.topic, ids.iter().map(|id| (*id, At::Beginning)))?;
        let done =
            self.consumer.committed_offsets(from_the_start.clone(), TIMEOUT).with_context(unreachable)?;
        self.consumer.assign(&from_the_start)?;

        let mut unfinished = BTreeSet::from_iter(ids);
        while !unfinished.is_empty() {
            match self.consumer.poll(TIMEOUT).with_context(unreachable)? {
                Err(KafkaError::PartitionEOF(partition)) => _ = unfinished.remove(&partition),
                Err(error) => survive(error, &self.topic)?,
                Ok(message) if message.offset() >= ends[&message.partition()] => {
                    _ = unfinished.remove(&message.partition())
                }
                Ok(message) => {
                    let text = |value: Option<&[u8]>| {
                        String::from_utf8_lossy(value.unwrap_or_default()).into_owned()
                    };
                    let headers = message.headers().into_iter().flat_map(Headers::iter);
                    take(DeadLetter {
                        record: incoming(&message, message.topic().into()),
                        headers: headers.map(|header| (header.key.to_owned(), text(header.value))).collect(),
                        resent: Some(message.offset()) < offset(&done, &self.topic, message.partition()),
                    })?;
                }
            }
        }
        Ok(())
    }

    /// The record that a letter stands for: its own copy if that is whole, and else the one at its origin.
    /// None if that is gone.
    pub fn original(&self, letter: &DeadLetter) -> Result<Option<Incoming>> {
        let [topic, partition, offset] =
            [dead_letter::TOPIC, dead_letter::PARTITION, dead_letter::OFFSET].map(|name| letter.header(name));
        let (Ok(partition), Ok(offset)) = (partition.parse(), offset.parse()) else { return Ok(None) };
        let left_out =
            letter.headers.get(dead_letter::TEXT_LEFT_OUT).filter(|_| letter.record.value.is_none());
        let Some(length) = letter.headers.get(dead_letter::CUT_FROM).or(left_out) else {
            return Ok(Some(Incoming { topic: topic.into(), partition, offset, ..letter.record.clone() }));
        };
        let found = self.origins.borrow_mut().read(&(topic.to_owned(), partition), offset)?;
        Ok(found.filter(|found| match letter.headers.get(dead_letter::HASH) {
            Some(hash) => *hash == dead_letter::hash(found.value.as_deref()).to_string(),
            None => *length == found.value.as_ref().map_or(0, Vec::len).to_string(),
        }))
    }

    /// The records that would bring a letter back, or why there are none.
    fn second_try(&self, letter: &DeadLetter, otlp: &otlp::Settings) -> Result<Result<Vec<Outgoing>, &str>> {
        let origin = letter.header(dead_letter::TOPIC);
        let ours =
            [Topic::Events, Topic::Reports].into_iter().find(|topic| self.cluster.topic(*topic) == origin);
        if ours.is_none() && !otlp.topics.iter().any(|topic| topic == origin) {
            return Ok(Err("it came from a topic that is neither ours nor in otlp.topics"));
        }
        let Some(record) = self.original(letter)? else { return Ok(Err(GONE)) };
        Ok(match ours {
            // The Collector's topic may have other readers, so its record is normalized here.
            None => Ok(normalize::again(record, letter.headers.get(dead_letter::ENTRIES), otlp)),
            Some(_) if record.value.as_ref().is_some_and(|value| value.len() > dead_letter::VALUE_BYTES) => {
                Err("it is too large to write to Kafka again")
            }
            Some(topic) => {
                Ok(vec![Outgoing { key: record.key, ..Outgoing::new(topic, None, Vec::new(), record.value) }])
            }
        })
    }

    /// Sends each letter once, however often this is run. `skipped` hears of any that can't go.
    pub fn resend(&self, otlp: &otlp::Settings, mut skipped: impl FnMut(&DeadLetter, &str)) -> Result<usize> {
        let mut transactions = Transactions::new(self.cluster.clone(), self.cluster.name(GROUP));
        // Fences any other run, before we read how far the last one got.
        self.commit(&mut transactions, &[], &BTreeMap::new())?;
        let forgotten = self.forgotten()?;
        let (mut batch, mut reached, mut sent) = (Vec::new(), BTreeMap::new(), 0);
        self.each(|letter| {
            if letter.resent {
                return Ok(());
            }
            reached.insert(letter.record.partition, letter.record.offset + 1);
            let later = forgotten.iter().filter(|(at, _)| *at >= letter.record.timestamp);
            let remembered = |records| {
                later
                    .map(|(_, selector)| selector)
                    .try_fold(records, forget::without)
                    .ok_or("it has been forgotten")
            };
            match self.second_try(&letter, otlp)?.and_then(remembered) {
                Ok(records) => {
                    batch.extend(records);
                    sent += 1;
                }
                Err(why) => skipped(&letter, why),
            }
            if batch.len() >= BATCH {
                self.commit(&mut transactions, &std::mem::take(&mut batch), &reached)?;
            }
            Ok(())
        })?;
        self.commit(&mut transactions, &batch, &reached).map(|()| sent)
    }

    fn commit(
        &self,
        transactions: &mut Transactions,
        batch: &[Outgoing],
        reached: &BTreeMap<i32, i64>,
    ) -> Result<()> {
        let offsets: TopicPartitionList =
            list(&self.topic, reached.iter().map(|(id, next)| (*id, At::Offset(*next))))?;
        let group = self.consumer.group_metadata().filter(|_| !reached.is_empty());
        match transactions.commit([batch.iter().map(Outgoing::lend)], group.map(|group| (offsets, group)))? {
            Outcome::Committed => Ok(()),
            Outcome::Aborted(cause) | Outcome::Unknown(cause) => {
                bail!("can't resend: {cause}. It is safe to run this again")
            }
        }
    }
}
