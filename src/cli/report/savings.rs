//! The changes that would save most. docs/fleet-report.md gives the method of each.

use serde::Serialize;

use super::words;
use crate::domain::cost::CacheMiss;
use crate::domain::limits::OTHER;
use crate::domain::units::round;
use crate::scoring::what_if::Comparison;
use crate::store::summary::Summary;

const LISTED: usize = 4;
/// More would crowd out changes of other kinds.
const TOOLS_LISTED: usize = 2;
const LEAST_USD: f64 = 0.01;

#[derive(Serialize)]
pub struct Saving {
    /// What to do, in a few words.
    pub change: String,
    pub saving_usd: f64,
    /// What the estimate rests on.
    pub basis: String,
}

/// `thrifty` is how some or all of the sessions would have gone with cost advice.
pub fn largest(summary: &Summary, thrifty: &Comparison) -> Vec<Saving> {
    let misses = summary.cache_miss_causes.iter().filter_map(|miss| {
        let change = match miss.cause.parse().ok()? {
            CacheMiss::Idle => "Compact before a break, or keep the cache longer",
            CacheMiss::ModelChanged => "Keep to one model in a session",
            CacheMiss::PrefixChanged => "Leave the system prompt, tools and history unedited",
        };
        Some(saving(change, miss.cost_usd?, "At most: all that such cache misses cost"))
    });
    let tools =
        summary.tools.iter().filter(|tool| tool.name != OTHER).take(TOOLS_LISTED).filter_map(|tool| {
            let change = format!("Halve the output of {}", tool.name);
            Some(saving(&change, tool.cost_usd? / 2.0, "Half of what carrying its output cost"))
        });
    let all = compacting(summary, thrifty).into_iter().chain(misses).chain(tools);
    let mut savings = Vec::from_iter(all.filter(|saving| saving.saving_usd >= LEAST_USD));
    savings.sort_by(|a, b| b.saving_usd.total_cmp(&a.saving_usd));
    savings.truncate(LISTED);
    savings
}

fn compacting(Summary { total, .. }: &Summary, thrifty: &Comparison) -> Option<Saving> {
    let left_to_pay = words::share(Some(thrifty.simulated.cost_usd), Some(thrifty.actual.cost_usd))?;
    let simulated = words::counted(total.sessions.min(thrifty.sessions as i64), "session");
    let scaled = if (thrifty.sessions as i64) < total.sessions { ", and scaled to all" } else { "" };
    Some(saving(
        "Compact when it pays, with cost_advice = true",
        total.cost_usd? * (1.0 - left_to_pay),
        &format!("Simulated on {simulated}{scaled}"),
    ))
}

fn saving(change: &str, usd: f64, basis: &str) -> Saving {
    Saving { change: change.into(), saving_usd: round(usd, 2), basis: basis.into() }
}
