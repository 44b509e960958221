//! Where the routes hand their events: the standalone runtime's queue, or the events topic.

use std::sync::mpsc;

use anyhow::{Context as _, Result, anyhow};
use tokio::sync::oneshot;

use crate::domain::event::Event;
use crate::domain::units::{Timestamp, hash};
use crate::formats::codec::json;
use crate::formats::otlp::Span;
use crate::kafka::EventSender;
use crate::observe::clock;
use crate::scoring::engine::Advice;

/// The events that were refused for good, by position, each with its cause.
pub type Refusals = Vec<(usize, String)>;

#[derive(Clone)]
pub enum Ingest {
    Standalone(Inbox),
    Kafka(EventSender),
}

impl Ingest {
    /// Returns once the events are safe, but for those that are refused, by position.
    pub async fn send(&self, events: Vec<Event>) -> Result<Refusals> {
        self.send_with_spans(events, Vec::new()).await
    }

    /// Positions count on through the events that `spans` give.
    pub async fn send_with_spans(&self, events: Vec<Event>, spans: Vec<Span>) -> Result<Refusals> {
        match self {
            Self::Standalone(inbox) => {
                inbox.send(Batch { events, spans, since: clock::now(), ask: None }).await
            }
            Self::Kafka(sender) => {
                sender.send_spans(&spans).await?;
                sender.send(&events).await
            }
        }
    }

    /// Call it before `ask`. It takes no event, and may be cancelled.
    pub async fn prepare_to_ask(&self) -> Result<()> {
        match self {
            Self::Standalone(_) => Ok(()),
            Self::Kafka(sender) => sender.prepare_to_ask().await,
        }
    }

    /// As `send`, for one session's events. The advice comes once the last has been scored.
    pub async fn ask(&self, events: Vec<Event>) -> Result<(Refusals, oneshot::Receiver<Advice>)> {
        let fingerprint = hash(&json::print(&events));
        match self {
            Self::Standalone(inbox) => {
                let (caller, advice) = oneshot::channel();
                let batch = Batch {
                    events,
                    spans: Vec::new(),
                    since: clock::now(),
                    ask: Some((fingerprint, caller)),
                };
                Ok((inbox.send(batch).await?, advice))
            }
            Self::Kafka(sender) => sender.ask(&events, fingerprint).await,
        }
    }
}

/// The error says why no event was stored.
pub type Answer = Result<Refusals, String>;
pub type Request = (Batch, oneshot::Sender<Answer>);

pub struct Batch {
    pub events: Vec<Event>,
    pub spans: Vec<Span>,
    /// When they were handed in.
    pub since: Timestamp,
    /// The fingerprint of a request for advice, and its caller.
    pub ask: Option<(u64, oneshot::Sender<Advice>)>,
}

#[derive(Clone)]
pub struct Inbox(pub mpsc::Sender<Request>);

impl Inbox {
    /// Returns once the events, but for those that are refused, are on disk.
    async fn send(&self, batch: Batch) -> Result<Refusals> {
        let (reply, answer) = oneshot::channel();
        self.0.send((batch, reply)).ok().context("rotwatch is stopping")?;
        answer.await.ok().context("rotwatch is stopping")?.map_err(|cause| anyhow!(cause))
    }
}
