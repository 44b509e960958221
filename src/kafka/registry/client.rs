//! Requests to the registry, with failures in words that say what to do.

use std::fmt;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Certificate, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::SchemaRegistry;
use crate::config::Secret;

const MEDIA_TYPE: &str = "application/vnd.schemaregistry.v1+json";
const TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: Url,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    NoAnswer(String),
    /// `code` is the API's own, or 0.
    #[error("{said}{}", remedy(*status))]
    Answered { status: u16, code: u32, said: String },
}

fn remedy(status: u16) -> &'static str {
    match status {
        401 => ". Check schema_registry.user and password, or schema_registry.token",
        403 => ". Give our credentials the right to read the subjects of our topics",
        ..500 if status != 408 && status != 429 => ". Check schema_registry.url",
        _ => "",
    }
}

#[derive(Default, Deserialize)]
struct Problem {
    error_code: u32,
    message: Option<String>,
}

impl Client {
    pub fn new(settings: &SchemaRegistry) -> Result<Option<Self>> {
        let Some(url) = settings.url.as_ref().map(|url| url.0.trim()).filter(|url| !url.is_empty()) else {
            return Ok(None);
        };
        let base = Url::parse(url).ok().filter(|base| matches!(base.scheme(), "http" | "https"));
        let base = base.filter(|_| url.matches("://").count() == 1);
        let base = base.context("schema_registry.url must be one URL, such as http://localhost:8081")?;

        let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MEDIA_TYPE))]);
        if let Some(credentials) = credentials(settings)? {
            let in_url = !base.username().is_empty() || base.password().is_some();
            ensure!(!in_url, "schema_registry.url holds credentials, so set no user or token beside it");
            headers.insert(AUTHORIZATION, credentials);
        }
        // Requests are rare, and a connection that was kept would be bound to one runtime.
        let mut http =
            reqwest::Client::builder().default_headers(headers).timeout(TIMEOUT).pool_max_idle_per_host(0);
        if let Some(path) = &settings.ca_file {
            let read = || {
                let certificates =
                    Certificate::from_pem_bundle(crate::formats::files::read_text(path)?.as_bytes())?;
                ensure!(!certificates.is_empty(), "it has no certificate in PEM form");
                Ok(certificates)
            };
            let certificates =
                read().with_context(|| format!("bad schema_registry.ca_file {}", path.display()));
            http = http.tls_certs_merge(certificates?);
        }
        Ok(Some(Self { http: http.build()?, base }))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &str) -> Result<T, Failure> {
        self.ask(self.http.get(self.url(path, query))).await
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &str,
        body: &Value,
    ) -> Result<T, Failure> {
        let request = self.http.post(self.url(path, query));
        self.ask(request.header(CONTENT_TYPE, MEDIA_TYPE).body(body.to_string())).await
    }

    fn url(&self, path: &[&str], query: &str) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        url
    }

    async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Failure> {
        let (status, body) = exchange(request).await.map_err(|error| {
            let cause = anyhow!(error.without_url()).root_cause().to_string();
            let remedy = if cause.contains("certificate") { ". Check schema_registry.ca_file" } else { "" };
            Failure::NoAnswer(format!("can't reach {self}: {cause}{remedy}"))
        })?;
        let answered = |code, remark| Failure::Answered {
            status: status.as_u16(),
            code,
            said: format!("{self} answered {status}{remark}"),
        };
        if status.is_success() {
            return serde_json::from_slice(&body)
                .map_err(|_| answered(0, ", but not as a registry would".into()));
        }
        let Problem { error_code, message } = serde_json::from_slice(&body).unwrap_or_default();
        // A refusal of credentials might quote them.
        let message = message.filter(|_| status != StatusCode::UNAUTHORIZED);
        let remark = message.map(|text| format!(": {:.200}", text.replace(char::is_control, " ")));
        Err(answered(error_code, remark.unwrap_or_default().trim_end_matches('.').to_owned()))
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the schema registry at {}", self.base.origin().ascii_serialization())
    }
}

fn credentials(settings: &SchemaRegistry) -> Result<Option<HeaderValue>> {
    let text = match (&settings.user, &settings.password, &settings.token) {
        (None, None, None) => return Ok(None),
        (None, None, Some(Secret(token))) => format!("Bearer {}", token.trim()),
        (Some(user), password, None) => {
            let password = password.as_ref().map_or("", |password| &password.0);
            format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
        }
        (None, Some(_), None) => bail!("schema_registry.password needs schema_registry.user"),
        (_, _, Some(_)) => bail!("schema_registry: set either user and password, or token"),
    };
    let mut value = HeaderValue::from_str(&text).context("schema_registry.token can't go in a header")?;
    value.set_sensitive(true);
    Ok(Some(value))
}

async fn exchange(request: RequestBuilder) -> reqwest::Result<(StatusCode, Vec<u8>)> {
    let (mut response, mut body) = (request.send().await?, Vec::new());
    while let Some(chunk) = response.chunk().await?.filter(|_| body.len() < ANSWER_BYTES) {
        body.extend(chunk);
    }
    Ok((response.status(), body))
}
