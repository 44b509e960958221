mod fleet;

use std::io::{Write, stdout};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use tokio::sync::broadcast::Receiver;
use tokio::time::MissedTickBehavior;

use super::Format;
use super::serve::Place;
use super::timeline::Timeline;
use crate::config::Config;
use crate::domain::report::Report;
use crate::formats::codec::json;
use crate::http::ingest::Ingest;
use crate::kafka::{Cluster, ReportFeed, Start};
use crate::observe::clock;
use crate::observe::{Condition, Stats, Telemetry};
use crate::runtime::daemon::Daemon;
use fleet::Fleet;

/// Each agent makes a call this often.
const ROUND: Duration = Duration::from_secs(1);

/// Run the daemon with a simulated fleet, some of it sick, that obeys the advice it gets
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rotwatch demo --seconds 60")]
pub struct Demo {
    /// Stop after this long [default: run until Ctrl-C]
    #[arg(long)]
    seconds: Option<u32>,
    #[command(flatten)]
    place: Place,
}

impl Demo {
    pub fn run(self, mut config: Config, format: Format) -> Result<()> {
        // Simulated agents stay out of the real history, unless --db asks for them.
        let scratch = tempfile::tempdir()?;
        config.standalone.path = scratch.path().join("demo.db");
        self.place.apply(&mut config);
        if config.policy.is_empty() {
            config.policy = fleet::policies();
        }
        let stats = Stats::new();
        let _telemetry = Telemetry::start(&config.log, Some(&stats))?;
        super::block_on(async {
            let daemon = Daemon::start(&config, &[], Arc::clone(&stats)).await?;
            let (ingest, reports) =
                (daemon.ingest.clone().context("the demo needs the api role")?, daemon.reports.subscribe());
            if let Some(cluster) = Cluster::new(&config.kafka) {
                relay_reports(cluster, &daemon);
            }
            eprintln!(
                "{} simulated agents are at work. Watch them at http://{}/. Ctrl-C stops.",
                Fleet::SIZE,
                daemon.address
            );
            let stop = daemon.stop.clone();
            let simulation = async {
                let _stops_the_daemon = stop.drop_guard_ref();
                let span = self.seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
                let run = tokio::time::timeout(span, simulate(&ingest, reports, &stats, format));
                stop.run_until_cancelled(run).await.and_then(Result::ok).unwrap_or(Ok(()))
            };
            let (served, simulated) = tokio::join!(daemon.wait(), simulation);
            served.and(simulated)
        })
    }
}

async fn simulate(
    ingest: &Ingest,
    mut reports: Receiver<Arc<Report>>,
    stats: &Stats,
    format: Format,
) -> Result<()> {
    let (mut fleet, mut timeline) = (Fleet::new(fastrand::u64(..)), Timeline::of_fleet(format));
    let mut turns = tokio::time::interval(ROUND / Fleet::SIZE as u32);
    turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        turns.tick().await;
        if stats.parts().iter().any(|part| part.essential && part.condition != Condition::Working) {
            continue;
        }
        if let Err(error) = ingest.send(fleet.step(clock::now())).await {
            tracing::warn!("the fleet's events were lost: {error:#}");
        }
        while let Ok(report) = reports.try_recv() {
            fleet.hear(&report);
            timeline.show(&report, &mut stdout())?;
        }
        stdout().flush()?;
    }
}

/// On Kafka the fleet hears its reports as any consumer would.
fn relay_reports(cluster: Cluster, daemon: &Daemon) {
    let (reports, stop, instance) = (daemon.reports.clone(), daemon.stop.clone(), daemon.instance.clone());
    let heartbeat = daemon.stats.heartbeat("demo", true);
    tokio::task::spawn_blocking(move || {
        let relay = || {
            while tokio::runtime::Handle::current().block_on(cluster.prepare_reports()).is_err()
                && !stop.is_cancelled()
            {
                std::thread::sleep(ROUND);
            }
            let mut feed = ReportFeed::join(
                &cluster,
                None,
                &format!("demo.{instance}"),
                &instance,
                Start::Latest,
                Arc::clone(&heartbeat),
            )?;
            while !stop.is_cancelled() {
                for (_, report) in feed.gather(ROUND / 10)? {
                    _ = reports.send(json::parse::<Report>(report.json().as_bytes())?.into());
                }
                heartbeat.beat(Condition::Working);
            }
            anyhow::Ok(())
        };
        relay().unwrap_or_else(|error| heartbeat.stall(format!("{error:#}")));
    });
}
