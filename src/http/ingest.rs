//! Where the routes hand their events: the standalone runtime's queue, or the events topic.

use std::sync::mpsc;

use anyhow::{Context as _, Result, anyhow};
use tokio::sync::oneshot;

use crate::domain::event::Event;
use crate::domain::units::Timestamp;
use crate::kafka::EventSender;
use crate::observe::clock;

#[derive(Clone)]
pub enum Ingest {
    Standalone(Inbox),
    Kafka(EventSender),
}

impl Ingest {
    /// Returns once the events are safe, but for those that are refused, by position.
    pub async fn send(&self, events: Vec<Event>) -> Result<Vec<(usize, String)>> {
        match self {
            Self::Standalone(inbox) => inbox.send(events).await,
            Self::Kafka(sender) => sender.send(&events).await,
        }
    }
}

/// The events that were refused, by position, or why none was stored.
pub type Answer = Result<Vec<(usize, String)>, String>;
/// Events, and when they were handed in.
pub type Batch = (Vec<Event>, Timestamp);
pub type Request = (Batch, oneshot::Sender<Answer>);

#[derive(Clone)]
pub struct Inbox(pub mpsc::Sender<Request>);

impl Inbox {
    /// Returns once the events, but for those that are refused, are on disk.
    pub async fn send(&self, events: Vec<Event>) -> Result<Vec<(usize, String)>> {
        let (reply, answer) = oneshot::channel();
        self.0.send(((events, clock::now()), reply)).ok().context("rotwatch is stopping")?;
        answer.await.ok().context("rotwatch is stopping")?.map_err(|cause| anyhow!(cause))
    }
}
