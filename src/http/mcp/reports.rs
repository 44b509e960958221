//! Where `get_agent_health` finds a report.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::config;
use crate::http::client::Client;
use crate::store::{Selection, Store};

const TIMEOUT: Duration = Duration::from_secs(20);

pub enum Reports {
    Stored(Store),
    /// From a daemon's query API.
    Remote(Client),
}

impl Reports {
    pub fn remote(address: Option<&str>, settings: &config::Http) -> Result<Self> {
        Client::new(address, settings, TIMEOUT).map(Self::Remote)
    }

    pub(super) async fn latest(&self, agent_id: String, session_id: Option<String>) -> Result<Value> {
        match self {
            Self::Stored(store) => {
                let which = Selection { agent_id: Some(agent_id), session_id, ..Selection::default() };
                Ok(serde_json::to_value(store.latest(&which).await?)?)
            }
            Self::Remote(client) => {
                let mut query = vec![("agent_id", agent_id.as_str())];
                query.extend(session_id.as_deref().map(|id| ("session_id", id)));
                let report: Value = client.get("/v1/agents/-", &query).await?;
                ensure!(report.get("report_id").is_some(), "{} doesn't seem to be rotwatch", client.name());
                Ok(report)
            }
        }
    }
}
