//! POSTs: plain ones, and calls that are signed as Standard Webhooks prescribes.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::sign::Signer;
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, StatusCode, Url};

use super::delivery::{Call, Failure, Outcome};
use crate::config::Secret;
use crate::observe::clock;

const LEAST_KEY_BYTES: usize = 24;
const NEW_SECRET: &str = "export ROTWATCH_TRIGGER__SECRET=whsec_$(openssl rand -base64 32)";

pub struct Poster {
    client: Client,
    /// May hold a token, so it is never shown.
    url: Url,
}

pub struct Webhook {
    poster: Poster,
    key: PKey<Private>,
}

impl Poster {
    pub fn new(url: &str, timeout: Duration) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("a webhook must be a URL such as https://agents.example.com/rotwatch")?;
        // A kept connection that the receiver has closed would look like a call with no answer.
        let client = Client::builder().redirect(Policy::none()).pool_max_idle_per_host(0);
        let client = client.timeout(timeout).connect_timeout(timeout / 2).user_agent("rotwatch").build()?;
        Ok(Self { client, url })
    }

    pub async fn post(&self, body: String) -> Outcome {
        self.send(self.request(body)).await
    }

    fn request(&self, body: String) -> RequestBuilder {
        self.client.post(self.url.clone()).header("content-type", "application/json").body(body)
    }

    async fn send(&self, request: RequestBuilder) -> Outcome {
        let host = self.url.origin().ascii_serialization();
        match request.send().await.map(|response| response.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(Failure {
                cause: format!("{host} answered {status}"),
                // A proxy answers 404 while the receiver behind it is being deployed.
                transient: status.is_server_error() || matches!(status.as_u16(), 404 | 408 | 429),
                doubtful: status == StatusCode::GATEWAY_TIMEOUT,
            }),
            Err(error) => Err(Failure {
                transient: true,
                doubtful: !error.is_connect(),
                cause: format!("no answer from {host}: {}", anyhow!(error.without_url()).root_cause()),
            }),
        }
    }
}

impl Webhook {
    pub fn new(url: &str, secret: Option<&Secret>, timeout: Duration) -> Result<Self> {
        let poster = Poster::new(url, timeout)?;
        let Secret(secret) =
            secret.with_context(|| format!("a webhook needs trigger.secret: {NEW_SECRET}"))?;
        let key = BASE64_STANDARD.decode(secret.trim().trim_start_matches("whsec_")).ok();
        let key = key.filter(|key| key.len() >= LEAST_KEY_BYTES).with_context(|| {
            format!("a secret must be whsec_ and at least {LEAST_KEY_BYTES} bytes in base64: {NEW_SECRET}")
        })?;
        Ok(Self { poster, key: PKey::hmac(&key)? })
    }

    pub async fn call(&self, call: &Call) -> Outcome {
        let seconds = clock::now().0 / 1000;
        let unsigned =
            |error| Failure { cause: format!("can't sign: {error}"), transient: false, doubtful: false };
        let request = self
            .poster
            .request(call.body.clone())
            .header("idempotency-key", &call.key)
            .header("webhook-id", &call.key)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", self.sign(&call.key, seconds, &call.body).map_err(unsigned)?);
        self.poster.send(request).await
    }

    fn sign(&self, id: &str, seconds: i64, body: &str) -> Result<String> {
        let mut signer = Signer::new(MessageDigest::sha256(), &self.key)?;
        let signature = signer.sign_oneshot_to_vec(format!("{id}.{seconds}.{body}").as_bytes())?;
        Ok(format!("v1,{}", BASE64_STANDARD.encode(signature)))
    }
}
