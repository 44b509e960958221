//! What each tool has returned over a whole session.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Context;
use crate::domain::units::Tokens;

/// The totals of this many tools are stored with every event. Past that they move to the identity.
const RECENT_TOOLS: usize = 8;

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
        let recent = &mut self.activity.tool_totals;
        recent.add(tool, tokens);
        if recent.0.len() > RECENT_TOOLS {
            let earlier = &mut self.identity.edit().tool_totals;
            recent.0.drain(..).for_each(|(tool, tokens)| earlier.add(tool, tokens));
        }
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
                *totals.entry(name.to_owned()).or_default() += *tokens;
            }
        }
        totals
    }
}
