//! Asks the brokers every few seconds how a consumer's topics stand, and how far behind its group is.
//!
//! It has a thread, so that the probes stay true while the consumer's own loop is waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset as At, TopicPartitionList};

use super::Cluster;
use super::clients::{Context, QUERY_TIMEOUT, offset};
use super::metadata::{Replicas, obstacle};
use super::transport::PartitionId;
use crate::observe::Heartbeat;

const INTERVAL: Duration = Duration::from_secs(2);
/// A question that goes unanswered is routine while a leader changes.
const PATIENCE: Duration = Duration::from_secs(10);

/// Each topic, with its partitions that were offline when last seen.
type Topics = Arc<Mutex<BTreeMap<String, BTreeSet<PartitionId>>>>;

pub struct Watch {
    topics: Topics,
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Watch {
    pub fn start<Role: Send + Sync + 'static>(
        cluster: &Cluster,
        group: &str,
        client: Arc<BaseConsumer<Context<Role>>>,
        heartbeat: Arc<Heartbeat>,
    ) -> Self
    where
        Context<Role>: ConsumerContext,
    {
        let (topics, (stop, stopped)) = (Topics::default(), mpsc::channel());
        let (cluster, group, watched) = (cluster.clone(), cluster.name(group), Arc::clone(&topics));
        let thread = thread::spawn(move || {
            let mut answered_at = Instant::now();
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let unanswered = match survey(&client, &watched) {
                    Err(error) => cluster.unreachable(client.context(), &error),
                    Ok(found) => match (lag(&client, &watched).map(|lag| heartbeat.set_lag(lag)), found) {
                        (Err(error), None) => format!("can't read the offsets of the group {group}: {error}"),
                        (_, found) => {
                            heartbeat.set_obstacle(found);
                            answered_at = Instant::now();
                            continue;
                        }
                    },
                };
                if answered_at.elapsed() > PATIENCE {
                    heartbeat.set_obstacle(Some(unanswered));
                }
            }
            heartbeat.set_obstacle(None);
        });
        Self { topics, stop, thread: Some(thread) }
    }

    pub fn add(&self, topic: &str) {
        lock(&self.topics).entry(topic.to_owned()).or_default();
    }

    pub fn is_offline(&self, topic: &str, partition: PartitionId) -> bool {
        is_offline(&self.topics, topic, partition)
    }
}

impl Drop for Watch {
    /// Waits for the thread, since the consumer leaves its group only when its last handle goes.
    fn drop(&mut self) {
        _ = self.stop.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn lock(topics: &Topics) -> MutexGuard<'_, BTreeMap<String, BTreeSet<PartitionId>>> {
    topics.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_offline(topics: &Topics, topic: &str, partition: PartitionId) -> bool {
    lock(topics).get(topic).is_some_and(|offline| offline.contains(&partition))
}

/// What is wrong with the topics, if anything. Asking also tells the client of their new leaders.
fn survey(client: &BaseConsumer<impl ConsumerContext>, topics: &Topics) -> KafkaResult<Option<String>> {
    let (names, mut obstacles) = (Vec::from_iter(lock(topics).keys().cloned()), Vec::new());
    for name in names {
        match Replicas::of(&name, &client.fetch_metadata(Some(&name), QUERY_TIMEOUT)?) {
            Ok(found) => {
                obstacles.extend(obstacle(&name, found.as_ref()));
                lock(topics).insert(name, found.into_iter().flat_map(|found| found.offline).collect());
            }
            Err(refusal) => obstacles.push(refusal.to_string()),
        }
    }
    Ok((!obstacles.is_empty()).then(|| obstacles.join("; ")))
}

/// The records past the group's committed offsets in this member's partitions, whatever holds them up.
fn lag(client: &BaseConsumer<impl ConsumerContext>, topics: &Topics) -> KafkaResult<u64> {
    let assigned = client.assignment()?;
    let assigned = assigned.elements();
    let ours = Vec::from_iter(
        assigned
            .iter()
            .map(|it| (it.topic(), it.partition()))
            .filter(|(topic, id)| !is_offline(topics, topic, *id)),
    );
    if ours.is_empty() {
        return Ok(0);
    }
    let all_at = |at| {
        let mut list = TopicPartitionList::new();
        ours.iter().try_for_each(|(topic, id)| list.add_partition_offset(topic, *id, at)).map(|()| list)
    };
    let starts = client.offsets_for_times(all_at(At::Beginning)?, QUERY_TIMEOUT)?;
    // The ends come before the offsets, so that what is read meanwhile doesn't count.
    let ends = client.offsets_for_times(all_at(At::End)?, QUERY_TIMEOUT)?;
    let committed = client.committed_offsets(all_at(At::Invalid)?, QUERY_TIMEOUT)?;
    let behind = ours.iter().filter_map(|(topic, id)| {
        let next = offset(&committed, topic, *id).max(offset(&starts, topic, *id))?;
        Some((offset(&ends, topic, *id)? - next).max(0) as u64)
    });
    Ok(behind.sum())
}
