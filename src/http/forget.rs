//! Forgetting an agent or a label, on either runtime. Every step may be repeated, so after a failure the
//! remedy is to ask again.

use std::collections::BTreeSet;
use std::sync::mpsc;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use utoipa::ToSchema;

use crate::kafka::ForgetClient;
use crate::store::{Found, Store, Target};

const AGENTS_LISTED: usize = 100;

/// What was removed, or in a dry run would be.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Forgotten {
    pub dry_run: bool,
    /// Those with sessions in history.
    pub agents: usize,
    /// The first hundred of them.
    pub agent_ids: Vec<String>,
    /// Those in history.
    pub sessions: usize,
    /// Those that hadn't expired, and so had state.
    pub sessions_in_state: usize,
    pub reports: u64,
    pub mcp_calls: u64,
}

impl Forgotten {
    /// Call it before history is deleted.
    pub async fn count(
        store: &Store,
        found: &Found,
        sessions_in_state: usize,
        dry_run: bool,
    ) -> Result<Self> {
        let [reports, mcp_calls] = store.count_found(found).await?;
        let agents = BTreeSet::from_iter(found.sessions.iter().map(|(agent, _)| agent));
        Ok(Self {
            dry_run,
            agents: agents.len(),
            agent_ids: agents.into_iter().take(AGENTS_LISTED).cloned().collect(),
            sessions: found.sessions.len(),
            sessions_in_state,
            reports,
            mcp_calls,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.sessions + self.sessions_in_state == 0 && self.mcp_calls == 0
    }
}

/// For the standalone runtime, which does it between two batches of events.
pub struct ForgetRequest {
    pub target: Target,
    pub dry_run: bool,
    pub reply: oneshot::Sender<Result<Forgotten>>,
}

#[derive(Clone)]
pub enum Forgetter {
    Standalone(mpsc::Sender<ForgetRequest>),
    Kafka(Box<ForgetClient>, Store),
}

impl Forgetter {
    pub async fn forget(&self, target: Target, dry_run: bool) -> Result<Forgotten> {
        let forgotten = match self {
            Self::Kafka(kafka, store) => on_kafka(kafka, store, &target, dry_run).await?,
            Self::Standalone(requests) => {
                let (reply, answer) = oneshot::channel();
                requests
                    .send(ForgetRequest { target, dry_run, reply })
                    .ok()
                    .context("rotwatch is stopping")?;
                answer.await.ok().context("rotwatch is stopping")??
            }
        };
        if !dry_run {
            // With no names, which would outlive their deletion here.
            let Forgotten { sessions, sessions_in_state, reports, mcp_calls, .. } = forgotten;
            tracing::info!(sessions, sessions_in_state, reports, mcp_calls, "forgot");
        }
        Ok(forgotten)
    }
}

async fn on_kafka(kafka: &ForgetClient, store: &Store, target: &Target, dry_run: bool) -> Result<Forgotten> {
    let find = async || {
        if let Store::ClickHouse(_) = store {
            kafka.await_history().await?;
        }
        store.find(target).await
    };
    // History knows of sessions that the target alone doesn't select, and is whole only once all is scored.
    let survey = async { anyhow::Ok((kafka.count(&target.selector()).await?, find().await?)) };
    let (in_state, found) = survey.await.context("nothing was removed")?;
    if dry_run {
        return Forgotten::count(store, &found, in_state, true).await;
    }
    let removal = async {
        let (in_state, until) = kafka.remove(&found.selector()).await?;
        // The sessions may have reported again meanwhile, and now they can't.
        let found = find().await?;
        let forgotten = Forgotten::count(store, &found, in_state, false).await?;
        kafka.mark_dead_letters(&found.selector()).await?;
        if let Store::ClickHouse(history) = store {
            history.forget(&found, until).await?;
        }
        anyhow::Ok(forgotten)
    };
    removal.await.context("only a part may have been removed, so forget it again")
}
