//! The history role. It has its own consumer group, so an outage is lag and never delays a trigger.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::config;
use crate::kafka::ReportFeed;
use crate::observe::{Counter, Heartbeat, Stats};
use crate::store::{ClickHouse, NewerSchema, STATS_INTERVAL};

/// ClickHouse likes few, large inserts.
const BATCH_SPAN: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// How long a write may hold up a stop.
const STOP_GRACE: Duration = Duration::from_secs(2);

pub struct HistoryWriter {
    pub store: ClickHouse,
    pub retention: config::History,
    pub stats: Arc<Stats>,
    pub heartbeat: Arc<Heartbeat>,
    pub stop: CancellationToken,
}

impl HistoryWriter {
    /// Blocks until stopped. A batch is kept until ClickHouse has it, and no more is read meanwhile.
    pub fn run(&self, join: impl FnOnce() -> Result<ReportFeed>, runtime: &Handle) -> Result<()> {
        if !runtime.block_on(self.persist(|| self.store.migrate(self.retention)))? {
            return Ok(());
        }
        let mut feed = join()?;
        while !self.stop.is_cancelled() {
            let batch = feed.gather(BATCH_SPAN)?;
            if !batch.is_empty() && !runtime.block_on(self.persist(|| self.store.store(&batch)))? {
                break;
            }
            self.stats.add(Counter::Stored, batch.len() as u64);
            self.stats.add(Counter::DeadLetters, feed.commit()? as u64);
        }
        Ok(())
    }

    /// Tries until it works. Returns false if we were stopped first.
    async fn persist<F: Future<Output = Result<()>>>(&self, attempt: impl Fn() -> F) -> Result<bool> {
        let given_up = async {
            self.stop.cancelled().await;
            tokio::time::sleep(STOP_GRACE).await;
        };
        let succeeded = async {
            while let Err(error) = attempt().await {
                if error.is::<NewerSchema>() {
                    return Err(error);
                }
                self.heartbeat.stall(format!("ClickHouse: {error:#}"));
                tokio::time::sleep(RETRY_AFTER).await;
            }
            Ok(true)
        };
        tokio::select! {
            outcome = succeeded => outcome,
            () = given_up => Ok(false),
        }
    }
}

/// Writes a snapshot of `stats` now and then, and a last one when `stop` is cancelled.
pub async fn keep_stats(store: ClickHouse, instance: String, stats: Arc<Stats>, stop: CancellationToken) {
    loop {
        let stopped = stop.run_until_cancelled(tokio::time::sleep(STATS_INTERVAL)).await.is_none();
        // A snapshot that is missed is made up by the next.
        match tokio::time::timeout(STOP_GRACE, store.store_stats(&instance, stats.snapshot())).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::debug!("can't store service stats: {error:#}"),
            Err(_) => tracing::debug!("can't store service stats in time"),
        }
        if stopped {
            return;
        }
    }
}
