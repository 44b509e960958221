use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::broadcast;

use super::Format;
use super::timeline::printable;
use crate::config::Config;
use crate::formats::codec::{Encoding, json};
use crate::http::client::Client;
use crate::http::forget::{Forgetter, Forgotten};
use crate::kafka::{Cluster, EventSender, ForgetClient};
use crate::observe::Stats;
use crate::runtime::standalone::Standalone;
use crate::store::{Store, Target};

/// A store rewrites its files, which takes as long as they are large.
const HTTP_TIMEOUT: Duration = Duration::from_secs(3600);

/// Remove the state and history of agents and their sub-agents, or of the sessions that have had a label
#[derive(clap::Args)]
#[command(after_help = "Examples:
  rotwatch forget coder-7
  rotwatch forget --label customer=acme --dry-run")]
pub struct Forget {
    /// Each is an agent_id, spelled exactly
    #[arg(value_name = "AGENT", required_unless_present = "label", conflicts_with = "label")]
    agents: Vec<String>,
    /// In place of agents
    #[arg(long, value_name = "KEY=VALUE")]
    label: Option<String>,
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// A daemon, which gets http.admin_token [default: Kafka if kafka.brokers is set, or else http.listen]
    #[arg(long, conflicts_with_all = ["brokers", "db"])]
    url: Option<String>,
    /// Sets kafka.brokers
    #[arg(long, value_name = "HOST:PORT,...", conflicts_with = "db")]
    brokers: Option<String>,
    /// The file of a standalone daemon that isn't running
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
}

impl Forget {
    pub fn run(self, config: Config, format: Format) -> Result<()> {
        let target = Target::new(self.agents.clone(), Vec::from_iter(self.label.clone()))?;
        let forgotten = super::block_on(self.forget(config, target.clone()))?;
        ensure!(!forgotten.is_empty(), target.not_found());
        let text = if format == Format::Json { json::print(&forgotten) } else { describe(&forgotten) };
        Ok(writeln!(stdout(), "{text}")?)
    }

    async fn forget(self, mut config: Config, target: Target) -> Result<Forgotten> {
        if let Some(path) = self.db {
            ensure!(path.is_file(), "there is no file {}", path.display());
            (config.standalone.path, config.kafka.brokers) = (path, None);
            let (mut standalone, ..) =
                Standalone::open(&config, config.rules()?.into(), Stats::new(), broadcast::Sender::new(1))?;
            return tokio::task::spawn_blocking(move || standalone.forget(&target, self.dry_run)).await?;
        }
        config.kafka.brokers = self.brokers.or(config.kafka.brokers);
        if let Some(cluster) = Cluster::new(&config.kafka).filter(|_| self.url.is_none()) {
            if config.clickhouse.url.is_none() {
                tracing::warn!("clickhouse.url isn't set, so this leaves any history as it is");
            }
            let kafka = ForgetClient::new(cluster.clone(), EventSender::new(&cluster, Encoding::Json)?);
            return Forgetter::Kafka(kafka.into(), Store::of(&config)?).forget(target, self.dry_run).await;
        }
        let agents = self.agents.iter().map(|id| ("agent_id", id.as_str()));
        let rest = [
            self.label.as_deref().map(|label| ("label", label)),
            self.dry_run.then_some(("dry_run", "true")),
        ];
        let query = Vec::from_iter(agents.chain(rest.into_iter().flatten()));
        Ok(Client::new(self.url.as_deref(), &config.http, HTTP_TIMEOUT)?.delete("/v1/agents", &query).await?)
    }
}

fn describe(forgotten: &Forgotten) -> String {
    let Forgotten { agents, agent_ids, sessions, sessions_in_state, reports, mcp_calls, .. } = forgotten;
    let mut names = Vec::from_iter(agent_ids.iter().map(|id| printable(id)));
    names.extend((*agents > names.len()).then(|| format!("and {} more", agents - agent_ids.len())));
    let names = if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) };
    format!(
        "{}:\n  agents: {agents}{names}\n  sessions: {sessions} in history, {sessions_in_state} in state\n  \
         reports: {reports}\n  MCP calls: {mcp_calls}",
        if forgotten.dry_run { "Would remove" } else { "Removed" }
    )
}
