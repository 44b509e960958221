//! What each tool has returned over a whole session.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::Context;
use crate::domain::limits;
use crate::domain::units::Tokens;

/// The totals of this many tools are stored with every event. Past that they move to the identity.
const RECENT_TOOLS: usize = 8;
/// A report's `cost` names no more tools than this, however many a context holds.
const NAMED_TOOLS: usize = 20;

/// By the tool's number.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ToolTotals(Vec<(u8, Tokens)>);

impl ToolTotals {
    fn add(&mut self, tool: u8, tokens: Tokens) {
        match self.0.iter_mut().find(|(known, _)| *known == tool) {
            Some((_, total)) => *total += tokens,
            None => self.0.push((tool, tokens)),
        }
    }
}

impl Context {
    pub(super) fn count_for_tool(&mut self, tool: u8, tokens: Tokens) {
        self.activity.unreported_tool_totals.add(tool, tokens);
        let recent = &mut self.activity.tool_totals;
        recent.add(tool, tokens);
        if recent.0.len() > RECENT_TOOLS {
            let earlier = &mut self.identity.edit().tool_totals;
            recent.0.drain(..).for_each(|(tool, tokens)| earlier.add(tool, tokens));
        }
    }

    pub(super) fn take_unreported_tool_tokens(&mut self) -> BTreeMap<String, Tokens> {
        let totals = std::mem::take(&mut self.activity.unreported_tool_totals).0;
        self.by_tool_name(totals)
    }

    pub(super) fn by_tool_name<T>(&self, amounts: impl IntoIterator<Item = (u8, T)>) -> BTreeMap<String, T>
    where
        T: Copy + Default + PartialOrd + AddAssign,
    {
        let named = amounts.into_iter().map(|(tool, amount)| (self.identity.tool_name(tool), amount));
        largest(named.collect(), NAMED_TOOLS)
    }

    pub fn tokens_by_tool(&self) -> BTreeMap<String, Tokens> {
        self.tool_totals_by(Some)
    }

    /// A server's tools are named `mcp__<server>__<tool>`.
    pub fn tokens_by_mcp_server(&self) -> BTreeMap<String, Tokens> {
        self.tool_totals_by(|tool| Some(tool.strip_prefix("mcp__")?.split_once("__")?.0))
    }

    fn tool_totals_by<'a>(&'a self, group: impl Fn(&'a str) -> Option<&'a str>) -> BTreeMap<String, Tokens> {
        let mut totals = BTreeMap::new();
        for (tool, tokens) in self.identity.tool_totals.0.iter().chain(&self.activity.tool_totals.0) {
            if let Some(name) = group(self.identity.tool_name(*tool)) {
                *totals.entry(name).or_default() += *tokens;
            }
        }
        largest(totals.into_iter().collect(), usize::MAX)
    }
}

/// Names up to `most` of the largest `amounts`, while their names fit, and adds the rest up as `(other)`.
fn largest<T>(mut amounts: Vec<(&str, T)>, most: usize) -> BTreeMap<String, T>
where
    T: Copy + Default + PartialOrd + AddAssign,
{
    amounts.sort_by(|(_, a), (_, b)| b.partial_cmp(a).unwrap_or(Ordering::Equal));
    let (mut named, mut fits) = (BTreeMap::new(), limits::fits_in(limits::TOOL_NAME_BYTES));
    for (rank, (name, amount)) in amounts.into_iter().enumerate() {
        let name = if rank < most && fits(name) { name } else { limits::OTHER };
        *named.entry(name.to_owned()).or_default() += amount;
    }
    named
}
