//! Where `get_agent_health` finds a report.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use reqwest::Url;
use serde_json::Value;

use crate::config::Secret;
use crate::http::api;
use crate::store::{Selection, Store};

const TIMEOUT: Duration = Duration::from_secs(20);

pub enum Reports {
    Stored(Store),
    /// From a daemon's query API.
    Remote(reqwest::Client, Url),
}

impl Reports {
    pub fn remote(address: &str, token: Option<&Secret>) -> Result<Self> {
        let scheme = if address.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{}/v1/agents/-", address.trim_end_matches('/')));
        let url = url.context("the daemon's address must be a URL such as http://localhost:7411")?;
        Ok(Self::Remote(api::client(token)?.timeout(TIMEOUT).build()?, url))
    }

    pub(super) async fn latest(&self, agent_id: String, session_id: Option<String>) -> Result<Value> {
        let (client, mut url) = match self {
            Self::Stored(store) => {
                let which = Selection { agent_id: Some(agent_id), session_id, ..Selection::default() };
                return Ok(serde_json::to_value(store.latest(&which).await?)?);
            }
            Self::Remote(client, url) => (client, url.clone()),
        };
        let session = session_id.map(|id| ("session_id", id));
        url.query_pairs_mut().append_pair("agent_id", &agent_id).extend_pairs(session);
        let daemon = url.origin().ascii_serialization();
        let response = client.get(url).send().await.map_err(reqwest::Error::without_url);
        let response =
            response.with_context(|| format!("can't reach {daemon}; is `rotwatch serve` running there?"))?;
        let (status, answer) = (response.status(), response.json::<Value>().await.unwrap_or_default());
        if answer.get("report_id").is_none() {
            bail!(
                "{daemon} answered {status}: {}",
                answer["error"].as_str().unwrap_or("it doesn't seem to be rotwatch")
            );
        }
        Ok(answer)
    }
}
