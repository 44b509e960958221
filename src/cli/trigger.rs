use std::collections::HashMap;
use std::io::{Write, stdout};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use anyhow::{Context as _, Result, ensure};
use tokio::runtime::{Handle, Runtime};
use tokio_util::sync::CancellationToken;
use utoipa_axum::router::OpenApiRouter;

use super::Format;
use super::timeline::printable;
use crate::config::{Config, Route, Secret};
use crate::domain::report::{Action, Priority};
use crate::formats::codec::json;
use crate::http::api::{self, Access};
use crate::http::server::Server;
use crate::kafka::Cluster;
use crate::kafka::registry::Registry;
use crate::observe::Stats;
use crate::observe::clock;
use crate::runtime::daemon::{retry_until_ready, stop_on_signals};
use crate::runtime::reload::Reloader;
use crate::runtime::trigger::source::{Daemon, ReportSource, Topics};
use crate::runtime::trigger::{
    DeliveryRules, Dispatcher, Endpoint, Metrics, Notice, Poster, Routes, Scheduler, Store,
};

/// Call a webhook or a command for each trigger, and send back the result
#[derive(Clone, clap::Args)]
#[command(after_help = "Examples:
  rotwatch trigger --dry-run
  rotwatch trigger --action compact_context -- ./compact.sh
  ROTWATCH_TRIGGER__SECRET=whsec_... rotwatch trigger --webhook http://localhost:8080/rotwatch")]
pub struct Trigger {
    /// POST the report here, signed with trigger.secret
    #[arg(long, value_name = "URL", conflicts_with = "command")]
    webhook: Option<String>,
    /// Run this, with no shell and with the report on standard input
    #[arg(last = true)]
    command: Vec<String>,
    /// Only these actions [default: all]
    #[arg(long, value_delimiter = ',')]
    action: Vec<Action>,
    /// Only this priority and above: low, medium, high or critical
    #[arg(long, value_name = "PRIORITY", default_value = "low")]
    min_priority: Priority,
    /// Print what would be done. Call nothing, send nothing and remember nothing
    #[arg(long)]
    dry_run: bool,
    /// Sets trigger.max_per_minute
    #[arg(long, value_name = "CALLS")]
    max_per_minute: Option<NonZeroU32>,
    /// No call starts while this file exists
    #[arg(long, value_name = "FILE", default_value = "rotwatch.pause")]
    pause_file: PathBuf,
    /// Triggers with different names each see every report
    #[arg(long, default_value = "default", value_parser = plain_name)]
    name: String,
    /// Where calls are remembered [default: rotwatch-trigger-<NAME>.db]
    #[arg(long, value_name = "FILE")]
    db: Option<PathBuf>,
    /// Answer /healthz, /readyz and /metrics at this address
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// A standalone daemon's address [default: Kafka if kafka.brokers is set, or else http.listen]
    #[arg(long, conflicts_with = "brokers")]
    url: Option<String>,
    /// Sets kafka.brokers
    #[arg(long, value_name = "HOST:PORT,...")]
    brokers: Option<String>,
}

fn plain_name(name: &str) -> Result<String, &'static str> {
    let plain = !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
    plain.then(|| name.to_owned()).ok_or("expected letters, digits, - and _")
}

impl Trigger {
    pub fn run(self, mut config: Config, format: Format) -> Result<()> {
        config.kafka.brokers = self.brokers.clone().or(config.kafka.brokers);
        let runtime = Runtime::new()?;
        let outcome = self.deliver(&config, format, runtime.handle());
        runtime.shutdown_background();
        outcome
    }

    fn deliver(&self, config: &Config, format: Format, runtime: &Handle) -> Result<()> {
        let reloader = runtime.block_on(async { Reloader::new(config) })?;
        let routes = self.routes(config)?;
        let file = self.db.clone().unwrap_or_else(|| format!("rotwatch-trigger-{}.db", self.name).into());
        let store = Store::open(Some(&*file).filter(|_| !self.dry_run))?;
        let (memory, cursor) = store.load().with_context(|| format!("can't read {}", file.display()))?;
        let (stats, stop) = (Stats::new(), CancellationToken::new());
        runtime.block_on(async { stop_on_signals(&stop) })?;
        let ((reloaded, reloads), flags) = (mpsc::channel(), self.clone());
        let reroute = move |config: &Config| flags.routes(config).map(|routes| _ = reloaded.send(routes));
        runtime.block_on(async { reloader.start(&stats, reroute) });

        // Triggers from before this have expired.
        let since = clock::now().minus_seconds(config.scoring.triggers.expiry_seconds);
        let (heartbeat, metrics) = (stats.heartbeat("reports", true), Metrics::default());
        if let Some(address) = &self.listen {
            let serving = runtime.block_on(serve_probes(address, config, &stats, &metrics));
            serving.with_context(|| format!("can't listen on {address}"))?;
        }
        let source: Box<dyn ReportSource> = match Cluster::new(&config.kafka).filter(|_| self.url.is_none()) {
            Some(cluster) => {
                let registry = Registry::new(&config.schema_registry)?;
                if runtime
                    .block_on(retry_until_ready(&heartbeat, &stop, || cluster.prepare_reports()))?
                    .is_none()
                {
                    return Ok(());
                }
                Box::new(Topics::join(
                    &cluster,
                    registry.as_ref(),
                    &self.group(),
                    since,
                    heartbeat,
                    runtime.clone(),
                )?)
            }
            None => Box::new(Daemon::new(
                self.url.as_deref(),
                &config.http,
                (cursor, since),
                heartbeat,
                runtime.clone(),
            )?),
        };
        tracing::info!(
            dry_run = self.dry_run,
            max_per_minute = routes.rules.max_per_minute,
            "reading reports"
        );
        let mut dispatcher = Dispatcher {
            scheduler: Scheduler::new(routes.rules.clone(), memory),
            store,
            source,
            endpoints: Vec::new(),
            notifiers: Vec::new(),
            posters: HashMap::new(),
            reloads,
            metrics,
            pause_file: self.pause_file.clone(),
            dry_run: self.dry_run,
            calls: stats.heartbeat("calls", true),
            results: stats.heartbeat("results", true),
        };
        dispatcher.set_routes(routes)?;
        dispatcher.run(runtime, &stop, |notice| Ok(writeln!(stdout(), "{}", line(notice, format))?))
    }

    /// The configured routes, then the command line's for all the rest.
    fn routes(&self, config: &Config) -> Result<Routes> {
        let open = |route: &Route| {
            // A dry run checks the settings too.
            let endpoint = Endpoint::new(route, &config.trigger)?;
            anyhow::Ok((route.into(), Arc::new(if self.dry_run { Endpoint::Nowhere } else { endpoint })))
        };
        let mut routes = Vec::new();
        for (number, route) in (1..).zip(&config.trigger.route) {
            routes.push(open(route).with_context(|| format!("bad trigger.route number {number}"))?);
        }
        let command = Some(self.command.clone()).filter(|words| !words.is_empty());
        if self.webhook.is_some() || command.is_some() {
            routes.push(open(&Route {
                webhook: self.webhook.clone().map(Secret),
                command,
                ..Route::default()
            })?);
        } else if routes.is_empty() && config.trigger.notify.is_empty() {
            ensure!(
                self.dry_run,
                "nothing to call: give --webhook URL, -- COMMAND, a [[trigger.route]], a [[trigger.notify]] or --dry-run"
            );
            routes.push(((&Route::default()).into(), Arc::new(Endpoint::Nowhere)));
        }
        let mut notify = Vec::new();
        for (number, route) in (1..).zip(&config.trigger.notify) {
            let poster = Poster::new(&route.slack.0, config.trigger.timeout());
            notify.push((
                route.clone(),
                poster.with_context(|| format!("bad trigger.notify number {number}"))?.into(),
            ));
        }
        let (routes, endpoints) = routes.into_iter().unzip();
        let rules = DeliveryRules {
            actions: self.action.clone(),
            min_priority: self.min_priority,
            routes,
            max_per_minute: self.max_per_minute.unwrap_or(config.trigger.max_per_minute).get() as usize,
            tries: config.trigger.tries.map(NonZeroU32::get),
            max_clock_lag_seconds: config.trigger.max_clock_lag_seconds,
        };
        Ok(Routes { rules, endpoints, notify })
    }

    /// A dry run must take no partition from anyone, and move no one's offsets.
    fn group(&self) -> String {
        match self.dry_run {
            true => format!("trigger.{}.dry-run-{:08x}", self.name, fastrand::u32(..)),
            false => format!("trigger.{}", self.name),
        }
    }
}

async fn serve_probes(address: &str, config: &Config, stats: &Arc<Stats>, metrics: &Metrics) -> Result<()> {
    let server = Server::bind(address).await?;
    let address = server.address()?;
    let access = Access::new(&config.http, address, false)?;
    let page = OpenApiRouter::new().route("/metrics", metrics.route(Arc::clone(stats)));
    // It answers until the process ends.
    tokio::spawn(server.run(api::monitoring(stats, &access, page).into(), CancellationToken::new()));
    tracing::info!(part = "probes", "listening on http://{address}");
    Ok(())
}

fn line(notice: &Notice, format: Format) -> String {
    if format == Format::Json {
        return json::print(notice);
    }
    let Notice { outcome, agent_id, action, priority, .. } = notice;
    let session = notice.session_id.as_ref().map(|id| format!(" ({id})")).unwrap_or_default();
    let cause = notice.cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default();
    printable(&format!("{} {outcome:8} {priority} {action} for {agent_id}{session}{cause}", clock::now()))
}
