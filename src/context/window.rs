//! Counts over a sliding span of event time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::report::WindowSummary;
use crate::units::{Timestamp, Tokens};

/// An event is counted for at most a thirtieth of the span too long.
const BUCKETS: i64 = 30;
const TOP_TOOLS: usize = 5;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Window {
    /// Only those that hold something.
    buckets: Vec<Bucket>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Bucket {
    /// A bucket leaves the window when its latest event does.
    latest: Timestamp,
    pub llm_calls: u32,
    pub tool_calls: u32,
    pub tool_errors: u32,
    pub added: Tokens,
    by_tool: Vec<(u8, Tokens)>,
}

impl Bucket {
    pub fn add_output(&mut self, tool: u8, tokens: Tokens) {
        match self.by_tool.iter_mut().find(|(known, _)| *known == tool) {
            Some((_, total)) => *total += tokens,
            None => self.by_tool.push((tool, tokens)),
        }
    }
}

impl Window {
    pub fn slide(&mut self, now: Timestamp, span_seconds: u32) {
        let start = now.minus_seconds(span_seconds);
        self.buckets.retain(|bucket| start < bucket.latest && bucket.latest <= now);
    }

    /// Where to count an event at `at`, unless it is too late for the window.
    pub fn bucket(&mut self, at: Timestamp, now: Timestamp, span_seconds: u32) -> Option<&mut Bucket> {
        if at <= now.minus_seconds(span_seconds) {
            return None;
        }
        let width = i64::from(span_seconds) * 1000 / BUCKETS;
        let same = |bucket: &Bucket| bucket.latest.0 / width == at.0 / width;
        let position = self.buckets.iter().rposition(same).unwrap_or_else(|| {
            self.buckets.push(Bucket::default());
            self.buckets.len() - 1
        });
        let bucket = &mut self.buckets[position];
        bucket.latest = bucket.latest.max(at);
        Some(bucket)
    }

    pub fn summary<'a>(&self, tool_name: impl Fn(u8) -> &'a str) -> WindowSummary {
        let mut summary = WindowSummary::default();
        let mut by_tool = BTreeMap::<u8, Tokens>::new();
        for bucket in &self.buckets {
            summary.llm_calls += bucket.llm_calls;
            summary.tool_calls += bucket.tool_calls;
            summary.tool_errors += bucket.tool_errors;
            summary.tokens_added += bucket.added;
            for &(tool, tokens) in &bucket.by_tool {
                *by_tool.entry(tool).or_default() += tokens;
            }
        }
        let mut largest = Vec::from_iter(by_tool);
        largest.sort_by_key(|&(_, tokens)| Reverse(tokens));
        let top = largest.into_iter().take(TOP_TOOLS);
        summary.tokens_by_tool = top.map(|(tool, tokens)| (tool_name(tool).to_owned(), tokens)).collect();
        summary
    }
}
