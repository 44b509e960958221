//! The one place that wires the roles together, and stops them in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::domain::report::Report;
use crate::formats::codec::Encoding;
use crate::http::api::{self, Access, Budget, Services};
use crate::http::forget::Forgetter;
use crate::http::hub::Hub;
use crate::http::ingest::Ingest;
use crate::http::mcp::{Reports, Tools};
use crate::http::server::Server;
use crate::kafka::registry::Registry;
use crate::kafka::{
    Broker, Cluster, EventSender, ForgetClient, Input, MetadataClient, Normalizer, ReportFeed, SetupError,
    Start, Worker, WorkerConfig,
};
use crate::observe::{Condition, Heartbeat, Stats};
use crate::runtime::history::{HistoryWriter, keep_stats};
use crate::runtime::reload::Reloader;
use crate::runtime::standalone::Standalone;
use crate::scoring::engine::Rules;
use crate::store::{ClickHouse, Identity, ReportLog, Store};

/// Inside the 30 seconds that Kubernetes allows. What isn't committed by then is done again.
const STOP_DEADLINE: Duration = Duration::from_secs(12);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Role {
    /// Take events and answer queries over HTTP
    Api,
    /// Turn the OpenTelemetry Collector's topics into events
    Normalize,
    /// Turn events into reports
    Score,
    /// Write reports to ClickHouse
    History,
}

impl Role {
    /// An empty list stands for all. Standalone, there are no topics to normalize.
    pub fn suit_standalone(roles: &[Self]) -> bool {
        roles.is_empty() || [Self::Api, Self::Score, Self::History].iter().all(|role| roles.contains(role))
    }
}

pub struct Daemon {
    pub address: SocketAddr,
    pub instance: String,
    pub ingest: Option<Ingest>,
    forgetter: Option<Forgetter>,
    /// Standalone reports, once they are on disk.
    pub reports: broadcast::Sender<Arc<Report>>,
    pub stats: Arc<Stats>,
    pub stop: CancellationToken,
    /// Cancelled after `stop`, once the roles have finished, for what they depend on.
    last: CancellationToken,
    roles: JoinSet<Result<()>>,
    supports: JoinSet<Result<()>>,
}

impl Daemon {
    /// With no `roles`, runs all that the configuration allows.
    pub async fn start(config: &Config, roles: &[Role], stats: Arc<Stats>) -> Result<Self> {
        let reloader = Reloader::new(config)?;
        let listen = &config.http.listen;
        let server = Server::bind(listen).await;
        let server =
            server.with_context(|| format!("can't listen on {listen} (--listen sets another address)"))?;
        let address = server.address()?;
        let budget = Budget::new(config.http.memory_mb, server.most_requests())?;
        let access = Access::new(&config.http, address, roles.is_empty() || roles.contains(&Role::Api))?;
        // Two processes on one host can't share a port, so this is both stable and unique.
        let by_host = || format!("{}-{}", gethostname::gethostname().to_string_lossy(), address.port());
        let mut daemon = Self {
            address,
            instance: config.instance.clone().unwrap_or_else(by_host),
            ingest: None,
            forgetter: None,
            reports: broadcast::Sender::new(4096),
            stats,
            stop: CancellationToken::new(),
            last: CancellationToken::new(),
            roles: JoinSet::new(),
            supports: JoinSet::new(),
        };
        stop_on_signals(&daemon.stop)?;

        let rules = Arc::new(config.rules()?);
        if let Some(hub) = Hub::new(config.hub.look_up) {
            hub.serve(&rules);
        }
        daemon.stats.set_label_sets(Arc::clone(&rules.label_sets));
        match Cluster::new(&config.kafka) {
            Some(cluster) => daemon.start_on_kafka(config, &cluster, roles, Arc::clone(&rules))?,
            None => daemon.start_standalone(config, roles, Arc::clone(&rules))?,
        }

        let store = Store::of(config)?;
        let log = config.kafka.brokers().is_none().then(|| ReportLog::open(&config.standalone.path));
        let tools = Tools::new(config, store.clone(), Reports::Stored(store.clone()))?;
        // The tools have their own, since they look up models that scoring may not.
        let mut in_force = [rules, tools.rules()];
        reloader.start(&daemon.stats, move |config| {
            let next = [config.rules()?, config.rules()?];
            in_force.iter_mut().zip(next).for_each(|(rules, next)| Rules::replace(rules, next));
            Ok(())
        });
        let router = api::router(Services {
            instance: daemon.instance.clone(),
            stats: Arc::clone(&daemon.stats),
            ingest: daemon.ingest.clone(),
            forgetter: daemon.forgetter.clone(),
            tools,
            store,
            access,
            budget,
            otlp: config.otlp.clone(),
            log: log.transpose()?,
            identity: Identity::of(config)?,
        });
        let serving = server.run(router, daemon.stop.clone());
        daemon.roles.spawn(async {
            serving.await;
            Ok(())
        });
        tracing::info!(instance = daemon.instance, "listening on http://{address}");
        Ok(daemon)
    }

    fn start_standalone(&mut self, config: &Config, roles: &[Role], rules: Arc<Rules>) -> Result<()> {
        ensure!(
            Role::suit_standalone(roles),
            "--roles needs kafka.brokers: standalone, one process has them all"
        );
        if config.clickhouse.url.is_some() {
            tracing::warn!(
                "clickhouse.url has no effect without kafka.brokers: history goes to the SQLite file"
            );
        }
        let (standalone, inbox, forgetter) =
            Standalone::open(config, rules, Arc::clone(&self.stats), self.reports.clone())?;
        let (instance, last) = (self.instance.clone(), self.last.clone());
        self.supports.spawn_blocking(move || standalone.run(&instance, &last));
        (self.ingest, self.forgetter) = (Some(Ingest::Standalone(inbox)), Some(forgetter));
        Ok(())
    }

    fn start_on_kafka(
        &mut self,
        config: &Config,
        cluster: &Cluster,
        roles: &[Role],
        rules: Arc<Rules>,
    ) -> Result<()> {
        let has = |role| roles.is_empty() || roles.contains(&role);
        let registry = Registry::new(&config.schema_registry)?;
        if has(Role::Api) {
            let sender = EventSender::new(cluster, Encoding::Json)?;
            let forgetting = ForgetClient::new(cluster.clone(), sender.clone());
            self.forgetter = Some(Forgetter::Kafka(forgetting.into(), Store::of(config)?));
            self.ingest = Some(Ingest::Kafka(sender));
            self.start_api(cluster.clone());
        }
        if has(Role::Normalize) {
            let (stats, stop, alone) =
                (Arc::clone(&self.stats), self.stop.clone(), roles == [Role::Normalize]);
            let normalizer =
                Normalizer::new(cluster.clone(), config.otlp.clone(), &self.instance, stats, alone)?;
            self.roles.spawn_blocking(move || {
                normalizer.run(&stop);
                Ok(())
            });
        }
        if has(Role::Score) {
            self.start_scoring(config, cluster.clone(), registry.as_ref(), rules);
        }
        let Some(store) = ClickHouse::new(&config.clickhouse)? else {
            ensure!(!roles.contains(&Role::History), "the history role needs clickhouse.url");
            tracing::info!("clickhouse.url isn't set, so no history is kept");
            return Ok(());
        };
        if has(Role::History) {
            self.start_history(config, cluster.clone(), registry, store.clone(), roles == [Role::History]);
        }
        let stats = keep_stats(store, self.instance.clone(), Arc::clone(&self.stats), self.last.clone());
        self.supports.spawn(async {
            stats.await;
            Ok(())
        });
        Ok(())
    }

    fn start_api(&mut self, cluster: Cluster) {
        let (heartbeat, stop) = (self.stats.heartbeat("api", true), self.stop.clone());
        // Not essential: an outage would take every replica out of service, with the queries that still work.
        let ingest = self.stats.heartbeat("ingest", false);
        self.roles.spawn(async move {
            retry_until_ready(&heartbeat, &stop, || cluster.prepare_events()).await?;
            let link = MetadataClient::new(&cluster)?;
            while !stop.is_cancelled() {
                match link.obstacle(&cluster.events_topic()) {
                    None => ingest.beat(Condition::Working),
                    Some(cause) => ingest.stall(cause),
                }
                heartbeat.beat(Condition::Working);
                stop.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
            }
            Ok(())
        });
    }

    fn start_scoring(
        &mut self,
        config: &Config,
        cluster: Cluster,
        registry: Option<&Registry>,
        rules: Arc<Rules>,
    ) {
        let (workers, schemas) = (config.kafka.workers.get(), Registry::schemas(registry));
        let limit_per_worker = super::memory::session_limit(&config.limits).shared_by(workers.into());
        for number in 0..workers {
            let (name, stop) = (format!("{}.{number}", self.instance), self.stop.clone());
            let heartbeat = self.stats.heartbeat(format!("score.{number}"), true);
            let (cluster, rules, stats) = (cluster.clone(), Arc::clone(&rules), Arc::clone(&self.stats));
            let (registry, schemas) = (registry.cloned(), schemas.clone());
            // Transaction calls and rebalances block, so each worker has a thread.
            self.roles.spawn_blocking(move || {
                let prepared = Handle::current()
                    .block_on(retry_until_ready(&heartbeat, &stop, || cluster.prepare_scoring()));
                let Some(partitions) = prepared? else { return Ok(()) };
                let encoding = retry_until_ready(&heartbeat, &stop, || {
                    Registry::for_reports(registry.as_ref(), &cluster)
                });
                let Some(encoding) = Handle::current().block_on(encoding)? else { return Ok(()) };
                let config = WorkerConfig {
                    rules,
                    stats,
                    encoding,
                    schemas,
                    input: Input::of(&cluster),
                    partitions,
                    commit_ms: cluster.settings.commit_ms,
                    limit_per_worker,
                };
                let broker = Broker::connect(&cluster, &name, Arc::clone(&heartbeat))?;
                let mut worker = Worker::new(broker, config.into(), heartbeat, fastrand::u64(..));
                while !stop.is_cancelled() {
                    worker.step()?;
                }
                worker.end_commit()
            });
        }
    }

    fn start_history(
        &mut self,
        config: &Config,
        cluster: Cluster,
        registry: Option<Registry>,
        store: ClickHouse,
        only_role: bool,
    ) {
        let (heartbeat, instance) = (self.stats.heartbeat("history", only_role), self.instance.clone());
        let writer = HistoryWriter {
            store,
            retention: config.history,
            stats: Arc::clone(&self.stats),
            heartbeat,
            stop: self.stop.clone(),
        };
        self.roles.spawn_blocking(move || {
            let (runtime, HistoryWriter { heartbeat, stop, .. }) = (Handle::current(), &writer);
            if runtime.block_on(retry_until_ready(heartbeat, stop, || cluster.prepare_reports()))?.is_none() {
                return Ok(());
            }
            writer.run(
                || {
                    ReportFeed::join(
                        &cluster,
                        registry.as_ref(),
                        "history",
                        &instance,
                        Start::Earliest,
                        Arc::clone(heartbeat),
                    )
                },
                &runtime,
            )
        });
    }

    /// Runs until a signal or the first failure, which stops all the rest.
    pub async fn wait(mut self) -> Result<()> {
        let mut outcome = tokio::select! {
            Some(ended) = self.roles.join_next() => flatten(ended),
            Some(ended) = self.supports.join_next() => flatten(ended),
            () = self.stop.cancelled() => Ok(()),
        };
        tracing::info!("stopping");
        for (stop, tasks, deadline) in
            [(self.stop, self.roles, STOP_DEADLINE), (self.last, self.supports, STOP_DEADLINE / 4)]
        {
            stop.cancel();
            outcome = outcome.and(join_all(tasks, deadline).await);
        }
        outcome
    }
}

pub fn stop_on_signals(stop: &CancellationToken) -> Result<()> {
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    Ok(())
}

/// Waits out an outage. Returns None if we were stopped first.
pub async fn retry_until_ready<T, F>(
    heartbeat: &Heartbeat,
    stop: &CancellationToken,
    attempt: impl Fn() -> F,
) -> Result<Option<T>>
where
    F: Future<Output = Result<T, SetupError>>,
{
    while !stop.is_cancelled() {
        match attempt().await {
            Ok(done) => return Ok(Some(done)),
            Err(SetupError::Refused(error)) => return Err(error),
            Err(SetupError::Unreachable(cause)) => heartbeat.stall(cause),
        }
        stop.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await;
    }
    Ok(None)
}

async fn join_all(mut tasks: JoinSet<Result<()>>, deadline: Duration) -> Result<()> {
    let mut outcome = Ok(());
    let all = async {
        while let Some(ended) = tasks.join_next().await {
            outcome = std::mem::replace(&mut outcome, Ok(())).and(flatten(ended));
        }
    };
    // Closing a consumer has no deadline of its own.
    if tokio::time::timeout(deadline, all).await.is_err() {
        tracing::warn!("a server isn't answering, so we stop without it; nothing that was committed is lost");
    }
    outcome
}

fn flatten(ended: Result<Result<()>, tokio::task::JoinError>) -> Result<()> {
    ended.map_err(|error| anyhow!("a role crashed: {error}"))?
}
