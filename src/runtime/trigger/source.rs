//! Where reports come from and results go: Kafka, or a standalone daemon.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use tokio::runtime::Handle;

use crate::config::{self, Secret};
use crate::domain::event::Event;
use crate::domain::report::Report;
use crate::domain::units::Timestamp;
use crate::formats::codec::{Encoding, json};
use crate::http::api::feed::Page;
use crate::kafka::registry::Registry;
use crate::kafka::{Cluster, EventSender, ReportFeed, Start};
use crate::observe::{Condition, Heartbeat};

const TICK: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

/// Every method blocks.
pub trait ReportSource {
    /// The next reports, in order for each session. An outage gives none.
    fn gather(&mut self) -> Result<Vec<Report>>;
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
    fn gather(&mut self) -> Result<Vec<Report>> {
        Ok(self.feed.gather(TICK)?.into_iter().map(|(_, report)| report).collect())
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
    base: Url,
    tokens: config::Http,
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
        address: &str,
        tokens: config::Http,
        (cursor, since): (Option<String>, Timestamp),
        heartbeat: Arc<Heartbeat>,
        runtime: Handle,
    ) -> Result<Self> {
        let scheme = if address.contains("://") { "" } else { "http://" };
        let base = Url::parse(&format!("{scheme}{}/", address.trim_end_matches('/'))).ok();
        let base = base.filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.context("--url must be an address such as http://localhost:7411")?;
        let client = Client::builder().timeout(HTTP_TIMEOUT).build()?;
        Ok(Self { client, base, tokens, since, cursor, more: None, heartbeat, runtime })
    }

    fn ask(&self, mut request: RequestBuilder, token: Option<&Secret>) -> Result<(StatusCode, Vec<u8>)> {
        if let Some(Secret(token)) = token {
            request = request.bearer_auth(token);
        }
        let answer = self.runtime.block_on(async {
            let response = request.send().await?;
            Ok::<_, reqwest::Error>((response.status(), response.bytes().await?.to_vec()))
        });
        answer.map_err(|error| {
            anyhow!("can't reach {}: {}", self.host(), anyhow!(error.without_url()).root_cause())
        })
    }

    fn refusal(&self, status: StatusCode, body: &[u8]) -> String {
        let problem: serde_json::Value = json::parse(body).unwrap_or_default();
        let cause = problem["error"].as_str().map(|cause| format!(": {cause}")).unwrap_or_default();
        format!("{} answered {status}{cause}", self.host())
    }

    fn host(&self) -> String {
        self.base.origin().ascii_serialization()
    }
}

impl ReportSource for Daemon {
    fn gather(&mut self) -> Result<Vec<Report>> {
        if self.more.take() == Some(false) {
            std::thread::sleep(TICK);
        }
        let (mut url, host) = (self.base.join("v1/reports")?, self.host());
        match &self.cursor {
            Some(cursor) => url.query_pairs_mut().append_pair("after", cursor),
            None => url.query_pairs_mut().append_pair("since", &self.since.to_string()),
        };
        let outage = match self.ask(self.client.get(url), self.tokens.read_token.as_ref()) {
            Ok((StatusCode::OK, body)) => {
                let page: Page<Report> =
                    json::parse(&body).with_context(|| format!("can't read the reports of {host}"))?;
                self.heartbeat.beat(Condition::Working);
                (self.cursor, self.more) = (Some(page.next), Some(page.more));
                return Ok(page.reports);
            }
            Ok((status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), body)) => {
                bail!("{}; is http.read_token the daemon's?", self.refusal(status, &body))
            }
            Ok((StatusCode::NOT_FOUND, _)) => {
                bail!("{host} has no /v1/reports; if it runs on Kafka, use --brokers in place of --url")
            }
            Ok((status, body)) => self.refusal(status, &body),
            Err(error) => error.to_string(),
        };
        self.heartbeat.stall(outage);
        std::thread::sleep(RETRY_AFTER);
        Ok(Vec::new())
    }

    fn is_caught_up(&mut self) -> bool {
        self.more == Some(false)
    }

    fn send(&self, events: &[Event]) -> Result<()> {
        let request = self.client.post(self.base.join("v1/events")?).json(events);
        let (status, body) = self.ask(request, self.tokens.ingest_token.as_ref())?;
        match status {
            // A 400 refuses some of the events for good, and has taken the others.
            StatusCode::OK | StatusCode::BAD_REQUEST => Ok(()),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                bail!("{}; is http.ingest_token the daemon's?", self.refusal(status, &body))
            }
            _ => bail!(self.refusal(status, &body)),
        }
    }

    fn cursor(&self) -> Option<&str> {
        self.cursor.as_deref()
    }
}
