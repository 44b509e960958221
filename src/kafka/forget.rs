//! Forgetting on Kafka: the requests that scorers get, and the waits that put them in order with history.
//!
//! A request goes to every partition of the events topic, so it comes after all that was sent before it.
//! It is answered as a request for advice is, once it is committed. The API writes only events that it has
//! decoded, so nothing that is posted to it can become such a request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use rdkafka::Offset as At;
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::FutureRecord;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::clients::{Context, list, offset};
use super::metadata::TIMEOUT;
use super::transport::{Incoming, Offset, Outgoing, PartitionId, Topic};
use super::{Cluster, EventSender, dead_letter};
use crate::domain::units::Timestamp;
use crate::formats::codec::{self, json};
use crate::formats::otlp::{Linker, span};
use crate::observe::clock;
use crate::scoring::engine::{Advice, Engine, Names, Selector};

const RECORD_START: &[u8] = br#"{"type":"forget","#;
/// A record stays under a broker's 1 MB.
const KEYS_AT_ONCE: usize = 30_000;
/// A transaction stays far inside its timeout.
const ERASED_AT_ONCE: usize = 10_000;
/// How long the scorers, or the history role, may take to catch up.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);

type Ends = Vec<(PartitionId, Offset)>;

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename = "forget")]
struct Request {
    /// Otherwise the sessions are only counted.
    remove: bool,
    selector: Selector,
}

/// A scorer's part. Returns the id of the request and its answer, or None for any other record.
pub(super) fn answer(
    record: &Incoming,
    arrival: Timestamp,
    engine: &mut Engine,
    linker: &mut Linker,
) -> Option<(u64, Advice)> {
    // A dead letter that is resent has no header, so an old request never comes back that way.
    let (ask, value) =
        (record.ask?, record.value.as_deref().filter(|value| value.starts_with(RECORD_START))?);
    let Request { remove, selector } = json::parse(value).ok()?;
    let selected = if remove {
        linker.forget(&selector);
        engine.forget(&selector, ERASED_AT_ONCE)
    } else {
        engine.select(&selector)
    };
    Some((ask.id, Advice::Selected(selected, arrival)))
}

fn parts(selector: &Selector) -> Vec<Selector> {
    let keys = Vec::from_iter(selector.0.iter().copied());
    keys.chunks(KEYS_AT_ONCE).map(|keys| Selector(keys.iter().copied().collect())).collect()
}

/// The asker's part.
#[derive(Clone)]
pub struct ForgetClient {
    cluster: Cluster,
    sender: EventSender,
}

impl ForgetClient {
    pub fn new(cluster: Cluster, sender: EventSender) -> Self {
        Self { cluster, sender }
    }

    /// Counts the selected sessions, once every event that has been sent is scored.
    pub async fn count(&self, selector: &Selector) -> Result<usize> {
        // Spans, and events in the wrong partition, come round again behind the first request.
        self.ask(&Selector::default(), false).await?;
        Ok(self.ask(selector, false).await?.0)
    }

    /// Returns how many sessions were removed, and a time by which all of their reports had arrived.
    pub async fn remove(&self, selector: &Selector) -> Result<(usize, Timestamp)> {
        let (mut removed, mut until) = (0, Timestamp::default());
        for part in parts(selector) {
            let (sessions, arrival) = self.ask(&part, true).await?;
            (removed, until) = (removed + sessions, until.max(arrival));
        }
        // An expiry's report is timed by its scorer, and not by a broker.
        Ok((removed, until.max(clock::now())))
    }

    async fn ask(&self, selector: &Selector, remove: bool) -> Result<(usize, Timestamp)> {
        let value = json::print(&Request { remove, selector: selector.clone() });
        let (topic, mut waiting) = (self.cluster.events_topic(), self.partitions(Topic::Events)?);
        self.sender.prepare_to_ask().await?;
        let (mut sessions, mut latest) = (0, Timestamp::default());
        while !waiting.is_empty() {
            let mut answers = Vec::new();
            for partition in std::mem::take(&mut waiting) {
                answers.push((partition, self.sender.ask_partition(partition, &value).await?));
            }
            let deadline = tokio::time::Instant::now() + PATIENCE;
            for (partition, answer) in answers {
                let Ok(Ok(Advice::Selected(selected, arrival))) =
                    tokio::time::timeout_at(deadline, answer).await
                else {
                    bail!(
                        "no scorer has answered for {topic} partition {partition}: it may be stopped or far behind"
                    );
                };
                (sessions, latest) = (sessions + selected.sessions, latest.max(arrival));
                waiting.extend(selected.more.then_some(partition));
            }
        }
        Ok((sessions, latest))
    }

    /// Returns once every report that has been committed is in ClickHouse.
    pub async fn await_history(&self) -> Result<()> {
        let (topic, deadline) = (self.cluster.topic(Topic::Reports), Instant::now() + PATIENCE);
        let (client, mut waiting) = self.ends(Topic::Reports)?;
        while !waiting.is_empty() {
            let asked = list(&topic, waiting.iter().map(|(partition, _)| (*partition, At::Invalid)))?;
            let done = block_in_place(|| client.committed_offsets(asked, TIMEOUT));
            let done = done.context("can't tell how far the history role has read")?;
            waiting
                .retain(|(partition, end)| offset(&done, &topic, *partition).is_none_or(|next| next < *end));
            ensure!(
                Instant::now() < deadline,
                "the history role hasn't caught up with {topic}: it may be stopped or far behind"
            );
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Keeps `dead-letters resend` from bringing back what is selected. Dead letters can't be deleted one by one.
    pub async fn mark_dead_letters(&self, selector: &Selector) -> Result<()> {
        if self.ends(Topic::DeadLetters)?.1.is_empty() {
            return Ok(());
        }
        let topic = self.cluster.topic(Topic::DeadLetters);
        for part in parts(selector) {
            let header = Header { key: dead_letter::FORGOTTEN, value: Some("true") };
            let value = json::print(&part);
            let record =
                FutureRecord::to(&topic).payload(value.as_str()).headers(OwnedHeaders::new().insert(header));
            self.sender.deliver(record).await?;
        }
        Ok(())
    }

    fn partitions(&self, topic: Topic) -> Result<Vec<PartitionId>> {
        let missing = || format!("there is no topic {}: check kafka.prefix", self.cluster.topic(topic));
        Ok((0..self.cluster.partitions(topic)?.with_context(missing)?).collect())
    }

    /// Where each partition that has records ends, and a client of the history role's group, which it never joins.
    fn ends(&self, topic: Topic) -> Result<(Arc<BaseConsumer<Context>>, Ends)> {
        // Otherwise an open transaction would hide the reports that were committed behind it.
        let client = self.cluster.consumer("history", &[("isolation.level", "read_uncommitted")])?;
        let (name, mut ends) = (self.cluster.topic(topic), Vec::new());
        for partition in self.partitions(topic)? {
            let bounds = block_in_place(|| client.fetch_watermarks(&name, partition, TIMEOUT));
            let (start, end) = bounds.with_context(|| format!("can't find the end of {name}"))?;
            ends.extend((start < end).then_some((partition, end)));
        }
        Ok((client, ends))
    }
}

/// Records that are about to be resent, without what is selected. None if that was all of them.
pub(super) fn without(records: Vec<Outgoing>, selector: &Selector) -> Option<Vec<Outgoing>> {
    let had_none = records.is_empty();
    let left = Vec::from_iter(records.into_iter().flat_map(|record| unselected(record, selector)));
    (had_none || !left.is_empty()).then_some(left)
}

fn unselected(record: Outgoing, selector: &Selector) -> Vec<Outgoing> {
    let value = record.value.as_deref().unwrap_or_default();
    if let Some(Ok(mut spans)) = span::decode(value) {
        spans.retain(|span| !span.is_selected_by(selector));
        let records = span::encode(&spans).into_iter();
        return records
            .map(|(key, value)| Outgoing::new(record.topic, None, key.into(), Some(value)))
            .collect();
    }
    let is_selected = if let Ok(event) = codec::decode_event(value) {
        selector.selects((&event).into())
    } else if let Ok(report) = codec::receive_report(value, None) {
        selector.selects(Names {
            agent_id: &report.agent_id,
            session_id: report.session_id.as_deref(),
            parent_agent_id: report.parent_agent_id.as_deref(),
            labels: Some(&report.labels),
        })
    } else {
        let key = String::from_utf8_lossy(record.key.as_deref().unwrap_or_default());
        selector.selects(Names { agent_id: &key, ..Names::default() })
    };
    Vec::from_iter((!is_selected).then_some(record))
}
