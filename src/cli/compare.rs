//! `replay --compare`: the same runs under two sets of settings.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Write, stdout};

use anyhow::Result;
use serde_json::json;

use super::Format;
use super::input::Inputs;
use super::offline::Offline;
use super::timeline::{printable, session_title};
use crate::config::Config;
use crate::domain::report::{Action, Mode, Priority, Report, Signal};

type Kind = (Signal, Action, Priority, Mode);

/// The runs aren't acted out: each agent goes on as it really did, whatever it would have been told.
pub fn run(inputs: &Inputs, configs: [&Config; 2], format: Format) -> Result<()> {
    let reading = inputs.open(&configs[0].otlp)?;
    let mut engines = [Offline::new(configs[0], inputs)?, Offline::new(configs[1], inputs)?];
    let (mut totals, mut changed) = (BTreeMap::<Kind, [usize; 2]>::new(), BTreeSet::new());
    let mut out = stdout();
    reading.each(|event, place| {
        let reports = engines.each_mut().map(|engine| engine.score(&event, place, &reading));
        let fired = reports.each_ref().map(|report| report.as_ref().map(kinds).unwrap_or_default());
        for (side, report) in
            reports.iter().enumerate().filter_map(|(side, report)| Some((side, report.as_ref()?)))
        {
            for kind in &fired[side] {
                totals.entry(*kind).or_default()[side] += 1;
                if !fired[1 - side].contains(kind) {
                    changed.insert((report.agent_id.clone(), report.session_id.clone()));
                    reading.printing(|| {
                        writeln!(out, "{}", difference(["removed", "added"][side], *kind, report, format))
                    })?;
                }
            }
        }
        Ok(())
    })?;

    if format == Format::Json {
        let row = |((signal, action, priority, mode), [current, other]): (&Kind, &[usize; 2])| json!({"signal": signal, "action": action, "priority": priority, "mode": mode, "current": current, "other": other});
        writeln!(
            out,
            "{}",
            json!({"sessions_changed": changed.len(), "totals": Vec::from_iter(totals.iter().map(row))})
        )?;
    } else {
        writeln!(out, "\nSessions whose triggers change: {}\n", changed.len())?;
        writeln!(
            out,
            "{:<15} {:<24} {:<9} {:<8} {:>7} {:>7}",
            "signal", "action", "priority", "mode", "current", "other"
        )?;
        for ((signal, action, priority, mode), [current, other]) in totals {
            writeln!(out, "{signal:<15} {action:<24} {priority:<9} {mode:<8} {current:>7} {other:>7}")?;
        }
    }
    reading.finish()
}

fn kinds(report: &Report) -> Vec<Kind> {
    report
        .triggers()
        .map(|advice| (advice.signal, advice.action, advice.priority, report.policy.mode))
        .collect()
}

fn difference(
    change: &str,
    (signal, action, priority, mode): Kind,
    report: &Report,
    format: Format,
) -> String {
    let (time, tokens) = (report.timestamp, report.context.projected_tokens);
    match format {
        Format::Text => {
            format!("{change:<7} {time} {}: {action} ({priority}, {signal}) at {tokens} tokens", printable(&session_title(report)))
        }
        Format::Json => json!({
            "change": change, "agent_id": report.agent_id, "session_id": report.session_id, "timestamp": time,
            "projected_tokens": tokens, "signal": signal, "action": action, "priority": priority, "mode": mode,
        })
        .to_string(),
    }
}
