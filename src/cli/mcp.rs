use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;

use crate::config::Config;
use crate::http::mcp::{Reports, Tools};
use crate::store::{SqliteReader, Store};

/// Run an MCP server on standard input and output, with which an agent checks its own context
#[derive(clap::Args)]
#[command(after_help = "Environment:
  HEALTH_HISTORY_DB  A SQLite file that keeps the checks [default: in memory]
  LOG_FILE           A file that gets a line of JSON for each call

Example:
  claude mcp add rotwatch -- rotwatch mcp")]
pub struct Mcp {
    /// The daemon that get_agent_health asks, with http.read_token [default: http.listen]
    #[arg(long)]
    url: Option<String>,
}

impl Mcp {
    pub fn run(self, config: &Config) -> Result<()> {
        let path = |variable| std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
        let history = path("HEALTH_HISTORY_DB").unwrap_or_else(|| ":memory:".into());
        let store = SqliteReader::for_calls(&history);
        let store = store.with_context(|| format!("can't use HEALTH_HISTORY_DB {}", history.display()))?;
        let log = path("LOG_FILE").map(|path| {
            let file = File::options().append(true).create(true).open(&path);
            file.with_context(|| format!("can't write to LOG_FILE {}", path.display()))
        });
        let log = log.transpose()?;
        let reports = Reports::remote(self.url.as_deref(), &config.http)?;
        super::block_on(async {
            let tools = Tools::new(config, Store::Sqlite(store), reports)?.logging_to(log);
            match tools.serve(rmcp::transport::stdio()).await {
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
                server => Ok(server?.waiting().await.map(drop)?),
            }
        })
    }
}
