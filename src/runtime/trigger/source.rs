//! Where reports come from and results go: Kafka, or a standalone daemon.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use reqwest::StatusCode;
use tokio::runtime::Handle;

use crate::config;
use crate::domain::event::Event;
use crate::domain::units::Timestamp;
use crate::formats::codec::Encoding;
use crate::formats::codec::ReceivedReport;
use crate::http::client::Client;
use crate::kafka::registry::Registry;
use crate::kafka::{Cluster, EventSender, ReportFeed, Start};
use crate::observe::{Condition, Heartbeat};
use crate::store::ReportPage;

const TICK: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

/// Every method blocks.
pub trait ReportSource {
    /// The next reports, in order for each session, with their events' arrivals. An outage gives none.
    fn gather(&mut self) -> Result<Vec<(Timestamp, ReceivedReport)>>;
    /// Whether all the reports that there were a moment ago have been gathered.
    fn is_caught_up(&mut self) -> bool;
    fn send(&self, events: &[Event]) -> Result<()>;

    /// The place reached, if it is ours to store.
    fn cursor(&self) -> Option<&str> {
        None
    }

    /// Called once what was gathered is stored.
    fn commit(&mut self) -> Result<()> {
        Ok(())
    }
}

pub struct Topics {
    feed: ReportFeed,
    sender: EventSender,
    runtime: Handle,
}

impl Topics {
    /// A new group begins with the reports of `since`.
    pub fn join(
        cluster: &Cluster,
        registry: Option<&Registry>,
        group: &str,
        since: Timestamp,
        heartbeat: Arc<Heartbeat>,
        runtime: Handle,
    ) -> Result<Self> {
        let feed = ReportFeed::join(cluster, registry, group, "reader", Start::Since(since), heartbeat)?;
        Ok(Self { feed, sender: EventSender::new(cluster, Encoding::Json)?, runtime })
    }
}

impl ReportSource for Topics {
    fn gather(&mut self) -> Result<Vec<(Timestamp, ReceivedReport)>> {
        self.feed.gather(TICK)
    }

    fn is_caught_up(&mut self) -> bool {
        self.feed.is_caught_up()
    }

    fn send(&self, events: &[Event]) -> Result<()> {
        self.runtime.block_on(self.sender.send(events)).map(drop)
    }

    fn commit(&mut self) -> Result<()> {
        self.feed.commit_offsets()
    }
}

pub struct Daemon {
    client: Client,
    since: Timestamp,
    cursor: Option<String>,
    /// None until the daemon has answered, and when it has stopped answering.
    more: Option<bool>,
    heartbeat: Arc<Heartbeat>,
    runtime: Handle,
}

impl Daemon {
    /// With no `cursor`, begins with the reports of `since`.
    pub fn new(
        address: Option<&str>,
        settings: &config::Http,
        (cursor, since): (Option<String>, Timestamp),
        heartbeat: Arc<Heartbeat>,
        runtime: Handle,
    ) -> Result<Self> {
        let client = Client::new(address, settings, HTTP_TIMEOUT)?;
        Ok(Self { client, since, cursor, more: None, heartbeat, runtime })
    }
}

impl ReportSource for Daemon {
    fn gather(&mut self) -> Result<Vec<(Timestamp, ReceivedReport)>> {
        if self.more.take() == Some(false) {
            std::thread::sleep(TICK);
        }
        let since = self.since.to_string();
        let from = self.cursor.as_deref().map_or(("since", since.as_str()), |cursor| ("after", cursor));
        match self.runtime.block_on(self.client.get::<ReportPage<ReceivedReport>>("/v1/reports", &[from])) {
            Ok(page) => {
                self.heartbeat.beat(Condition::Working);
                (self.cursor, self.more) = (Some(page.next), Some(page.more));
                // A daemon of the first release gives no arrivals.
                let mut arrivals = page.arrivals.into_iter();
                let dated = |report: ReceivedReport| (arrivals.next().unwrap_or(report.timestamp), report);
                return Ok(page.reports.into_iter().map(dated).collect());
            }
            Err(error) if error.is_final() || error.status == Some(StatusCode::OK) => {
                return Err(error.into());
            }
            Err(error) if error.status == Some(StatusCode::NOT_FOUND) => {
                let host = self.client.name();
                bail!("{host} has no /v1/reports; if it runs on Kafka, use --brokers in place of --url")
            }
            Err(outage) => self.heartbeat.stall(outage.to_string()),
        }
        std::thread::sleep(RETRY_AFTER);
        Ok(Vec::new())
    }

    fn is_caught_up(&mut self) -> bool {
        self.more == Some(false)
    }

    fn send(&self, events: &[Event]) -> Result<()> {
        Ok(self.runtime.block_on(self.client.send_events(events)).map(drop)?)
    }

    fn cursor(&self) -> Option<&str> {
        self.cursor.as_deref()
    }
}
