//! The client for a daemon's API, which every command that talks to one uses.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::api::{DestinationId, Receipt, Token};
use crate::config::{self, without_credentials};
use crate::domain::event::Event;
use crate::formats::codec::json;

const EVENTS: &str = "/v1/events";

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// As the user wrote it, with a scheme and without a last `/`.
    base: String,
    read: Token,
    ingest: Token,
    admin: Token,
    timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// None if there was no answer.
    pub status: Option<StatusCode>,
    message: String,
}

impl Error {
    /// A proxy may answer anything while the daemon is away, but no wait mends a token.
    pub fn is_final(&self) -> bool {
        matches!(self.status, Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
    }
}

impl Client {
    /// Without an `address`, the daemon is at `http.listen`. `timeout` is for each request.
    pub fn new(address: Option<&str>, settings: &config::Http, timeout: Duration) -> Result<Self> {
        let address = address.unwrap_or(&settings.listen);
        let scheme = if address.contains("://") { "" } else { "http://" };
        let base = format!("{scheme}{}", address.trim_end_matches('/').trim_end_matches(EVENTS));
        ensure!(
            Url::parse(&base).is_ok_and(|url| matches!(url.scheme(), "http" | "https")),
            "the daemon's address must be a URL such as http://localhost:7411"
        );
        let http = reqwest::Client::builder().timeout(timeout).build()?;
        Ok(Self {
            http,
            base,
            read: Token::read(settings)?,
            ingest: Token::ingest(settings)?,
            admin: Token::admin(settings)?,
            timeout,
        })
    }

    /// The daemon's address, safe to print.
    pub fn name(&self) -> String {
        without_credentials(&self.base)
    }

    /// Where events go, safe to print.
    pub fn events_url(&self) -> String {
        without_credentials(&format!("{}{EVENTS}", self.base))
    }

    /// Asks a route that takes the read token. `path` begins with `/`.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<T, Error> {
        self.ask(Method::GET, &self.read, path, query).await
    }

    /// As `get`, with the admin token.
    pub async fn delete<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<T, Error> {
        self.ask(Method::DELETE, &self.admin, path, query).await
    }

    /// What tells the daemon's file, or its topic, from any other.
    pub async fn destination_id(&self) -> Result<String, Error> {
        self.ask(Method::GET, &self.ingest, "/v1/destination", &[]).await.map(|DestinationId { id }| id)
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        token: &Token,
        path: &str,
        query: &[(&str, &str)],
    ) -> Result<T, Error> {
        let mut url = Url::parse(&format!("{}{path}", self.base)).map_err(|why| self.unreachable(why))?;
        url.query_pairs_mut().extend_pairs(query);
        let (status, body) = self.exchange(|| self.http.request(method.clone(), url.clone()), token).await?;
        if !status.is_success() {
            return Err(self.refusal(status, &body, token));
        }
        json::parse(&body).map_err(|why| Error {
            status: Some(status),
            message: format!(
                "can't read the answer of {}; it doesn't seem to be rotwatch: {why}",
                self.name()
            ),
        })
    }

    /// Returns the events that were refused for good, by position. The others are safe.
    pub async fn send_events(&self, events: &[Event]) -> Result<Vec<(usize, String)>, Error> {
        let (url, body) = (format!("{}{EVENTS}", self.base), json::print(&events));
        let request = || self.http.post(&url).header(CONTENT_TYPE, "application/json").body(body.clone());
        let (status, answer) = self.exchange(request, &self.ingest).await?;
        match json::parse::<Receipt>(&answer) {
            Ok(receipt) if receipt.accepted + receipt.rejected == events.len() => {
                Ok(receipt.errors.into_iter().map(|refused| (refused.index, refused.message)).collect())
            }
            _ => Err(self.refusal(status, &answer, &self.ingest)),
        }
    }

    /// A busy daemon has taken nothing, so the request is repeated when it says, within the timeout.
    async fn exchange(
        &self,
        request: impl Fn() -> RequestBuilder,
        token: &Token,
    ) -> Result<(StatusCode, Vec<u8>), Error> {
        let deadline = Instant::now() + self.timeout;
        let failed = |error: reqwest::Error| self.unreachable(anyhow!(error.without_url()).root_cause());
        loop {
            let request = match &token.secret {
                Some(secret) => request().bearer_auth(&secret.0),
                None => request(),
            };
            let response = request.send().await.map_err(failed)?;
            let seconds =
                response.headers().get(RETRY_AFTER).and_then(|text| text.to_str().ok()?.parse().ok());
            match (response.status(), seconds.map(|seconds: u32| Duration::from_secs(seconds.max(1).into())))
            {
                (StatusCode::TOO_MANY_REQUESTS, Some(wait)) if Instant::now() + wait < deadline => {
                    tokio::time::sleep(wait).await;
                }
                (status, _) => return Ok((status, response.bytes().await.map_err(failed)?.into())),
            }
        }
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        let message = format!("can't reach {}; is `rotwatch serve` running there? ({cause})", self.name());
        Error { status: None, message }
    }

    fn refusal(&self, status: StatusCode, body: &[u8], token: &Token) -> Error {
        let body: Value = json::parse(body).unwrap_or_default();
        let cause = body["error"].as_str().unwrap_or("it doesn't seem to be rotwatch");
        let mut message = format!("{} answered {status}: {cause}", self.name());
        if status == StatusCode::UNAUTHORIZED {
            message += &format!("; is {} the daemon's?", token.setting);
        }
        Error { status: Some(status), message }
    }
}
