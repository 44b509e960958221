//! Counts over a sliding span of event time.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Recent;
use crate::domain::report::WindowSummary;
use crate::domain::units::{Timestamp, Tokens};

/// An event is counted for at most a thirtieth of the span too long.
const BUCKETS: i64 = 30;
const TOP_TOOLS: usize = 5;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Window {
    /// Only those that hold something, in order of time.
    pub buckets: Recent<Bucket>,
    #[serde(skip)]
    totals: Totals,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Bucket {
    /// A bucket leaves the window when its latest event does.
    pub latest: Timestamp,
    pub llm_calls: u32,
    pub tool_calls: u32,
    pub tool_errors: u32,
    pub added: Tokens,
    pub by_tool: SmallVec<[(u8, Tokens); 4]>,
}

impl Bucket {
    pub fn at(latest: Timestamp) -> Self {
        Self { latest, ..Self::default() }
    }

    fn merge(&mut self, more: &Self) {
        self.latest = self.latest.max(more.latest);
        self.llm_calls += more.llm_calls;
        self.tool_calls += more.tool_calls;
        self.tool_errors += more.tool_errors;
        self.added += more.added;
        for &(tool, tokens) in &more.by_tool {
            match self.by_tool.iter_mut().find(|(known, _)| *known == tool) {
                Some((_, total)) => *total += tokens,
                None => self.by_tool.push((tool, tokens)),
            }
        }
    }
}

/// Over all the buckets, so that a report needn't read them.
#[derive(Debug, Clone, Default)]
struct Totals {
    llm_calls: u32,
    tool_calls: u32,
    tool_errors: u32,
    added: Tokens,
    /// With the number of buckets that name the tool, since its output may be empty.
    by_tool: Vec<(u8, u32, Tokens)>,
    /// No later than the first bucket's `latest`.
    earliest: Timestamp,
}

impl Totals {
    /// `sign` is 1 or -1.
    fn count(&mut self, bucket: &Bucket, sign: i32) {
        let shift = |total: &mut u32, by: u32| *total = total.wrapping_add(by.wrapping_mul(sign as u32));
        let shift_tokens = |total: &mut Tokens, by| *total = if sign > 0 { *total + by } else { *total - by };
        shift(&mut self.llm_calls, bucket.llm_calls);
        shift(&mut self.tool_calls, bucket.tool_calls);
        shift(&mut self.tool_errors, bucket.tool_errors);
        shift_tokens(&mut self.added, bucket.added);
        self.earliest = self.earliest.min(bucket.latest);
        for &(tool, tokens) in &bucket.by_tool {
            let known = self.by_tool.iter().position(|(known, ..)| *known == tool);
            let place = known.unwrap_or_else(|| {
                self.by_tool.push((tool, 0, Tokens::ZERO));
                self.by_tool.len() - 1
            });
            let (_, buckets, total) = &mut self.by_tool[place];
            shift(buckets, 1);
            shift_tokens(total, tokens);
        }
    }
}

impl Window {
    /// Call it once the stored buckets have been read.
    pub fn settle(&mut self) {
        self.totals = Totals::default();
        self.buckets.iter().for_each(|bucket| self.totals.count(&bucket, 1));
    }

    pub(super) fn slide(&mut self, now: Timestamp, span_seconds: u32) {
        let (start, Self { buckets, totals }) = (now.minus_seconds(span_seconds), self);
        while totals.earliest <= start
            && let Some(gone) = buckets.forget_oldest_if(|oldest| {
                totals.earliest = oldest.latest;
                oldest.latest <= start
            })
        {
            totals.count(&gone, -1);
        }
    }

    /// For when the clock has gone back.
    pub(super) fn rewind(&mut self, now: Timestamp) {
        if self.buckets.newest().is_some_and(|newest| newest.latest > now) {
            self.buckets.edit_from(0, |buckets| buckets.retain(|bucket| bucket.latest <= now));
            self.settle();
        }
    }

    /// Takes one event's counts, unless it is too late for the window.
    pub(super) fn count(&mut self, event: Bucket, now: Timestamp, span_seconds: u32) {
        if event.latest <= now.minus_seconds(span_seconds) {
            return;
        }
        let width = i64::from(span_seconds) * 1000 / BUCKETS;
        let start = event.latest.0 - event.latest.0 % width;
        match self.buckets.newest().filter(|newest| newest.latest.0 >= start) {
            None => {
                self.totals.count(&event, 1);
                self.buckets.push(&event);
            }
            Some(mut same) if same.latest.0 < start + width => {
                self.totals.count(&same, -1);
                same.merge(&event);
                self.totals.count(&same, 1);
                self.buckets.replace_newest(&same);
            }
            Some(_) => self.count_late(event, start..start + width),
        }
    }

    fn count_late(&mut self, event: Bucket, span: std::ops::Range<i64>) {
        let earlier = Vec::from_iter(self.buckets.iter().take_while(|bucket| bucket.latest.0 < span.end));
        let joins = earlier.last().is_some_and(|last| span.contains(&last.latest.0));
        let position = earlier.len() - usize::from(joins);
        self.buckets.edit_from(position, |buckets| match joins {
            true => buckets[position].merge(&event),
            false => buckets.insert(position, event),
        });
        self.settle();
    }

    pub(super) fn summary<'a>(&self, tool_name: impl Fn(u8) -> &'a str) -> WindowSummary {
        let Totals { llm_calls, tool_calls, tool_errors, added, ref by_tool, .. } = self.totals;
        let mut tools = SmallVec::<[_; 16]>::from_iter(by_tool.iter().filter(|(_, buckets, _)| *buckets > 0));
        tools.sort_unstable_by_key(|(tool, _, tokens)| (Reverse(*tokens), *tool));
        let mut summary =
            WindowSummary { llm_calls, tool_calls, tool_errors, tokens_added: added, ..Default::default() };
        for (tool, _, tokens) in tools.into_iter().take(TOP_TOOLS) {
            summary.tokens_by_tool.insert(tool_name(*tool).to_owned(), *tokens);
        }
        summary
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const SPAN_SECONDS: u32 = 300;
    const TOOLS: [&str; 3] = ["read", "edit", "run"];

    proptest! {
        #[test]
        fn the_totals_are_always_the_sum_of_the_buckets(
            events in vec((-20_000..60_000_i64, prop_oneof![Just(0), 0..400_000_i64], 0..3_u8, 0..3_u64), 0..100),
        ) {
            let (mut window, mut now) = (Window::default(), Timestamp(1 << 40));
            for (step, lateness, tool, tokens) in events {
                now.0 += step;
                window.rewind(now);
                window.slide(now, SPAN_SECONDS);
                let (added, event) = (Tokens(tokens), Bucket::at(Timestamp(now.0 - lateness)));
                let by_tool = [(tool, added)].into_iter().collect();
                window.count(Bucket { tool_calls: 1, added, by_tool, ..event }, now, SPAN_SECONDS);

                let mut expected = WindowSummary::default();
                for bucket in window.buckets.iter() {
                    assert!(now.minus_seconds(SPAN_SECONDS) < bucket.latest && bucket.latest <= now);
                    expected.tool_calls += bucket.tool_calls;
                    expected.tokens_added += bucket.added;
                    for (tool, tokens) in bucket.by_tool {
                        *expected.tokens_by_tool.entry(TOOLS[usize::from(tool)].into()).or_default() += tokens;
                    }
                }
                assert_eq!(window.summary(|tool| TOOLS[usize::from(tool)]), expected);
            }
        }
    }
}
