//! Reads the dead-letter topic, and sends its records back to where they came from.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::Headers;
use rdkafka::{Message, Offset as At, TopicPartitionList};

use super::clients::{Context, incoming, list, offset, survive};
use super::transactions::Transactions;
use super::transport::{Incoming, Outcome, Outgoing, Topic};
use super::{Cluster, dead_letter};

const GROUP: &str = "resend";
const TIMEOUT: Duration = Duration::from_secs(15);
const BATCH: usize = 50;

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
    consumer: BaseConsumer<Context>,
    topic: String,
}

impl DeadLetterReader {
    pub fn open(cluster: Cluster) -> Result<Self> {
        let settings = [("enable.partition.eof", "true"), ("auto.offset.reset", "earliest")];
        let consumer = cluster.consumer(GROUP, Context::with(()), &settings)?;
        Ok(Self { topic: cluster.topic(Topic::DeadLetters), cluster, consumer })
    }

    /// Stops at the end as it was at the start, so a letter that comes straight back isn't met again.
    pub fn each(&self, mut take: impl FnMut(DeadLetter) -> Result<()>) -> Result<()> {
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

    /// Sends each letter once, however often this is run. `skipped` hears of any that can't go.
    pub fn resend(&self, mut skipped: impl FnMut(&DeadLetter, &str)) -> Result<usize> {
        let mut transactions = Transactions::new(self.cluster.clone(), self.cluster.name(GROUP));
        // Fences any other run, before we read how far the last one got.
        self.commit(&mut transactions, &[], &BTreeMap::new())?;
        let (mut batch, mut reached, mut sent) = (Vec::new(), BTreeMap::new(), 0);
        self.each(|letter| {
            if letter.resent {
                return Ok(());
            }
            reached.insert(letter.record.partition, letter.record.offset + 1);
            let origin = [Topic::Events, Topic::Reports]
                .into_iter()
                .find(|topic| self.cluster.topic(*topic) == letter.header(dead_letter::TOPIC));
            match origin {
                None => skipped(&letter, "it came from a topic that isn't ours"),
                Some(_) if letter.headers.contains_key(dead_letter::CUT_FROM) => {
                    skipped(&letter, "only its start was kept")
                }
                Some(_) if letter.record.value.is_none() && letter.headers.contains_key(dead_letter::TEXT_LEFT_OUT) => {
                    skipped(&letter, "its contents weren't kept, as kafka.dead_letter_text was false. The original is at that offset until it expires")
                }
                Some(topic) => {
                    let Incoming { key, value, .. } = letter.record;
                    batch.push(Outgoing { key, ..Outgoing::new(topic, None, Vec::new(), value) });
                    sent += 1;
                }
            }
            if batch.len() == BATCH {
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
        match transactions.commit(batch.iter().map(Outgoing::lend), group.map(|group| (offsets, group)))? {
            Outcome::Committed => Ok(()),
            Outcome::Aborted(cause) | Outcome::Unknown(cause) => {
                bail!("can't resend: {cause}. It is safe to run this again")
            }
        }
    }
}
