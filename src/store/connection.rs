//! A ClickHouse client with its credentials and the certificates that it trusts.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clickhouse::Client;
use hyper_tls::HttpsConnector;
use hyper_tls::native_tls::{Certificate, TlsConnector};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use crate::config;

/// Less than the three seconds after which older servers close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Also returns where it connects, fit to print.
pub fn client(url: &str, settings: &config::ClickHouse) -> Result<(Client, String)> {
    let mut client = match &settings.ca_file {
        Some(path) => {
            trusting(path).with_context(|| format!("can't use clickhouse.ca_file {}", path.display()))?
        }
        None => Client::default(),
    };
    let url = Url::parse(url).context("bad setting clickhouse.url")?;
    let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let user = Some(url.username()).filter(|name| !name.is_empty()).map(decoded);
    if let Some(user) = settings.user.clone().or(user) {
        client = client.with_user(user);
    }
    if let Some(password) = settings.password.clone().map(|secret| secret.0).or(url.password().map(decoded)) {
        client = client.with_password(password);
    }
    // The HTTP library ignores credentials in a URL, but for writing them to its log.
    let origin = url.origin().ascii_serialization();
    Ok((client.with_url(format!("{origin}{}", url.path())), origin))
}

fn trusting(ca_file: &Path) -> Result<Client> {
    let authorities = Certificate::stack_from_pem(&std::fs::read(ca_file)?).unwrap_or_default();
    ensure!(!authorities.is_empty(), "expected certificates in PEM form");
    let mut tls = TlsConnector::builder();
    for authority in authorities {
        tls.add_root_certificate(authority);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_keepalive(Some(KEEPALIVE));
    let connector = HttpsConnector::from((tcp, tls.build()?.into()));
    let http = legacy::Client::builder(TokioExecutor::new()).pool_idle_timeout(IDLE_TIMEOUT).build(connector);
    Ok(Client::with_http_client(http))
}
