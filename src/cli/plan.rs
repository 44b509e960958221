use std::collections::HashMap;
use std::io::{Write, stdout};

use anyhow::{Context as _, Result};
use serde_json::json;

use super::Format;
use super::input::Inputs;
use super::offline::Offline;
use super::timeline::printable;
use crate::config::Config;
use crate::domain::event::Body;
use crate::domain::units::Tokens;
use crate::scoring::advice::eviction;

/// List what to drop from the context as a file leaves it, safest first
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rotwatch plan session.jsonl --free 40000")]
pub struct Plan {
    #[command(flatten)]
    inputs: Inputs,
    /// The tokens to free. If that can't be reached, all that may be dropped is listed
    #[arg(long, value_name = "TOKENS")]
    free: u64,
    /// The agent to plan for [default: the last one that isn't a sub-agent]
    #[arg(long, value_name = "AGENT_ID")]
    agent: Option<String>,
}

impl Plan {
    pub fn run(self, config: &Config, format: Format) -> Result<()> {
        let (reading, mut offline) = (self.inputs.open(&config.otlp)?, Offline::new(config, &self.inputs)?);
        let (mut chosen, mut endings) = (None, HashMap::new());
        reading.each(|event, place| {
            // An end would empty the context, so it waits to see whether the session starts again.
            let session = (event.agent_id.clone(), event.session_id.clone());
            match event.body {
                Body::SessionEnded { .. } => _ = endings.insert(session, event.clone()),
                Body::RecommendationResult { .. } => {}
                _ => endings
                    .remove(&session)
                    .iter()
                    .chain([&event])
                    .for_each(|event| _ = offline.score(event, place, &reading)),
            }
            if let Some(context) = offline.engine.context(&event.agent_id, event.session_id.as_deref()) {
                let is_main = context.identity.parent_agent_id.is_none();
                let outranks = chosen.as_ref().is_none_or(|(was_main, _, _)| is_main >= *was_main);
                if outranks && self.agent.as_ref().is_none_or(|agent| *agent == event.agent_id) {
                    chosen = Some((is_main, event.agent_id, event.session_id));
                }
            }
            Ok(())
        })?;
        let context =
            chosen.and_then(|(_, agent, session)| offline.engine.context(&agent, session.as_deref()));
        let context = context.with_context(|| match &self.agent {
            Some(agent) => format!("there are no events of agent {agent:?}"),
            None => "there are no events to plan from".into(),
        })?;

        let steps = eviction::plan(context, Tokens(self.free), &config.scoring);
        let (freed, mut out) = (steps.iter().map(|step| step.chunk.tokens).sum::<Tokens>(), stdout().lock());
        if format == Format::Json {
            let entry = |step: &eviction::Step| json!({"chunk_id": step.chunk.id, "tokens": step.chunk.tokens, "reason": step.reason.to_string()});
            let chunks = Vec::from_iter(steps.iter().map(entry));
            writeln!(
                out,
                "{}",
                json!({"agent_id": context.identity.agent_id, "chunks": chunks, "freed_tokens": freed})
            )?;
            return reading.finish();
        }
        let width = steps.iter().map(|step| step.chunk.id.len()).fold(5, usize::max).min(40);
        writeln!(out, "{:<width$} {:>9}  why", "chunk", "tokens")?;
        for step in &steps {
            writeln!(out, "{:<width$} {:>9}  {}", printable(&step.chunk.id), step.chunk.tokens, step.reason)?;
        }
        let short = if freed.0 < self.free { ", which is all that may be dropped" } else { "" };
        writeln!(out, "\nFrees {freed} tokens of {}{short}.", printable(&context.identity.agent_id))?;
        reading.finish()
    }
}
