//! Where the routes hand their events: the standalone runtime's queue, or the events topic.

use std::sync::mpsc;

use anyhow::{Context as _, Result, anyhow};
use tokio::sync::oneshot;

use crate::domain::event::Event;
use crate::domain::units::Timestamp;
use crate::formats::otlp::Span;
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
        self.send_with_spans(events, Vec::new()).await
    }

    /// Positions count on through the events that `spans` give.
    pub async fn send_with_spans(
        &self,
        events: Vec<Event>,
        spans: Vec<Span>,
    ) -> Result<Vec<(usize, String)>> {
        match self {
            Self::Standalone(inbox) => inbox.send(Batch { events, spans, since: clock::now() }).await,
            Self::Kafka(sender) => {
                sender.send_spans(&spans).await?;
                sender.send(&events).await
            }
        }
    }
}

/// The events that were refused, by position, or why none was stored.
pub type Answer = Result<Vec<(usize, String)>, String>;
pub type Request = (Batch, oneshot::Sender<Answer>);

pub struct Batch {
    pub events: Vec<Event>,
    pub spans: Vec<Span>,
    /// When they were handed in.
    pub since: Timestamp,
}

#[derive(Clone)]
pub struct Inbox(pub mpsc::Sender<Request>);

impl Inbox {
    /// Returns once the events, but for those that are refused, are on disk.
    async fn send(&self, batch: Batch) -> Result<Vec<(usize, String)>> {
        let (reply, answer) = oneshot::channel();
        self.0.send((batch, reply)).ok().context("rotwatch is stopping")?;
        answer.await.ok().context("rotwatch is stopping")?.map_err(|cause| anyhow!(cause))
    }
}
