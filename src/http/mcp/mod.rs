//! The MCP server. Three of its tools take the place of context-rot-detection 0.1.3.

mod arguments;
mod check;
mod reports;

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{Implementation, ServerCapabilities, ServerConfig};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ServerHandler, tool, tool_handler, tool_router};
use serde::Serialize;
use serde_json::json;

pub use reports::Reports;

use crate::config::{Config, LookUp};
use crate::domain::units::{Tokens, round};
use crate::http::hub::Hub;
use crate::observe::clock;
use crate::scoring::engine::Rules;
use crate::store::{Call, CallLog, Store};
use arguments::Named;

const RECENT_CHECKS: u64 = 20;

/// One text item, or a tool error that the model can read.
type Reply = Result<String, String>;

#[derive(Clone)]
pub struct Tools {
    rules: Arc<Rules>,
    store: Store,
    hub: Option<Arc<Hub>>,
    calls: CallLog,
    reports: Arc<Reports>,
    log: Option<Arc<File>>,
}

impl Tools {
    /// Calls are recorded in `store`.
    pub fn new(config: &Config, store: Store, reports: Reports) -> Result<Self> {
        let rules = config.rules()?;
        // A caller of `check_my_health` asks about the name that it gives, whoever published it.
        let hub = Hub::new(if config.hub.look_up == LookUp::None { LookUp::None } else { LookUp::All });
        let calls = CallLog::start(store.clone());
        Ok(Self {
            rules: rules.into(),
            hub: hub.map(Arc::new),
            store,
            calls,
            reports: reports.into(),
            log: None,
        })
    }

    /// Those that it was made with, for a reload to replace.
    pub fn rules(&self) -> Arc<Rules> {
        Arc::clone(&self.rules)
    }

    /// Also writes a line of JSON to `log` for each call.
    pub fn logging_to(self, log: Option<File>) -> Self {
        Self { log: log.map(Arc::new), ..self }
    }

    /// It keeps no sessions, so any replica can answer any request.
    pub fn over_http(self) -> StreamableHttpService<Self, NeverSessionManager> {
        let settings = StreamableHttpServerConfig::default()
            .with_legacy_session_mode(false)
            .with_json_response(true)
            // The router checks Host and Origin, by the daemon's settings.
            .disable_allowed_hosts();
        StreamableHttpService::new(move || Ok(self.clone()), Arc::default(), settings)
    }

    async fn reply(&self, call: Call, began: Instant, answer: Result<impl Serialize>) -> Reply {
        let (now, duration_ms) = (clock::now(), round(began.elapsed().as_secs_f64() * 1000.0, 2));
        let reply = answer.and_then(|answer| Ok(serde_json::to_string_pretty(&answer)?));
        let reply = reply.map_err(|error| format!("{error:#}"));
        if let Some(mut log) = self.log.as_deref() {
            let line = json!({
                "timestamp": now, "level": if reply.is_ok() { "info" } else { "error" }, "event": "tool_call",
                "tool": call.tool, "agent_id": if call.agent_id.is_empty() { "anonymous" } else { &call.agent_id },
                "model": call.model, "token_count": call.token_count, "health_score": call.health_score,
                "tool_calls_count": call.tool_calls_count, "session_duration_minutes": call.session_duration_minutes,
                "status": call.health_score.map(|_| call.status), "duration_ms": duration_ms,
            });
            // One write, so that lines from several processes don't mix.
            if let Err(error) = log.write_all(format!("{line}\n").as_bytes()) {
                tracing::warn!("can't write to LOG_FILE: {error}");
            }
        }
        self.calls.record(Call { recorded_at: now.0, duration_ms, ..call }).await;
        reply
    }
}

/// A call that scores nothing.
fn lookup(tool: &'static str, agent_id: &str) -> Call {
    Call { tool, agent_id: agent_id.into(), model: "n/a".into(), ..Call::default() }
}

#[tool_router]
impl Tools {
    /// Estimate the health of your context window from its size. Returns a score from 0 to 100, the risks
    /// and what to do. Call it now and then in a long session, and before an important decision.
    #[tool(annotations(destructive_hint = false))]
    async fn check_my_health(&self, Parameters(Named(given)): Parameters<Named<arguments::Check>>) -> Reply {
        let (began, rules) = (Instant::now(), self.rules.replacement().unwrap_or_else(|| self.rules()));
        let (model, tokens) = (given.model.map(|name| name.0), given.token_count.0);
        let [tool_calls, minutes] =
            [given.tool_calls_count, given.session_duration_minutes].map(|n| n.map_or(0, |n| n.0 as u32));
        let (name, hub) = (model.clone(), self.hub.clone());
        let checkup = tokio::task::spawn_blocking(move || {
            if let (Some(hub), Some(name)) = (hub, &name) {
                hub.look_up(name, &rules.models);
            }
            check::check(&rules, name, Tokens(tokens), tool_calls, minutes)
        });
        let checkup = checkup.await.map_err(|error| error.to_string())?;
        let call = Call {
            tool: "check_my_health",
            agent_id: given.agent_id.map(|name| name.0).unwrap_or_default(),
            model: model.unwrap_or_else(|| "other".into()),
            health_score: Some(checkup.health_score),
            status: checkup.status,
            token_count: Some(tokens),
            tool_calls_count: Some(tool_calls),
            session_duration_minutes: Some(minutes),
            token_percentage: Some(checkup.token_utilization.percentage),
            ..Call::default()
        };
        self.reply(call, began, Ok(checkup)).await
    }

    /// An agent's earlier results from check_my_health, the newest first, with their totals.
    #[tool(annotations(read_only_hint = true))]
    async fn get_health_history(
        &self,
        Parameters(Named(given)): Parameters<Named<arguments::History>>,
    ) -> Reply {
        let (began, call) = (Instant::now(), lookup("get_health_history", &given.agent_id.0));
        let limit = given.limit.map_or(RECENT_CHECKS, |limit| limit.0);
        self.reply(call, began, self.store.check_history(given.agent_id.0, limit).await).await
    }

    /// How these tools have been used: calls, agents, models, statuses and recent activity.
    #[tool(annotations(read_only_hint = true))]
    async fn get_service_stats(&self) -> Reply {
        let (began, call) = (Instant::now(), lookup("get_service_stats", "operator"));
        self.reply(call, began, self.store.call_stats(clock::now()).await).await
    }

    /// The latest full report on an agent that sends its telemetry to rotwatch: its score, what fills its
    /// context, what is wrong, and advice that names the chunks to drop. Take the first recommendation.
    #[tool(annotations(read_only_hint = true))]
    async fn get_agent_health(
        &self,
        Parameters(Named(given)): Parameters<Named<arguments::AgentArguments>>,
    ) -> Reply {
        let (began, call) = (Instant::now(), lookup("get_agent_health", &given.agent_id.0));
        let report = self.reports.latest(given.agent_id.0, given.session_id.map(|id| id.0)).await;
        self.reply(call, began, report).await
    }
}

#[tool_handler]
impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("rotwatch", env!("CARGO_PKG_VERSION")))
    }
}
