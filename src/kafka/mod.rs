//! The distributed runtime: Kafka's groups place the work, and its transactions make it exactly once.

mod answers;
mod broker;
mod carried;
mod checkpoint;
mod clients;
mod committer;
mod consumer;
pub mod dead_letter;
mod dead_letter_reader;
mod distance;
mod feed;
mod forget;
mod grow;
mod metadata;
mod normalize;
mod oauth;
mod origins;
mod partition;
pub mod registry;
mod restore;
mod sender;
#[cfg(test)]
mod simulation;
mod topic_id;
mod topics;
mod transactions;
mod transport;
mod watch;
mod worker;

pub use broker::Broker;
pub use checkpoint::Input;
pub use clients::Cluster;
pub use dead_letter_reader::{DeadLetter, DeadLetterReader};
pub use feed::{ReportFeed, Start};
pub use forget::ForgetClient;
pub use grow::{Grown, grow};
pub use metadata::MetadataClient;
pub use normalize::Normalizer;
pub use sender::EventSender;
pub use topic_id::TopicId;
pub use topics::SetupError;
pub use transport::Topic;
pub use worker::{Worker, WorkerConfig};

use crate::domain::event::Event;

/// The partition that Java's default partitioner would give an agent's events.
fn home_of(event: &Event, partitions: i32) -> i32 {
    key_hash(event.agent_id.as_bytes()) % partitions
}

fn key_hash(key: &[u8]) -> i32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as i32
}
