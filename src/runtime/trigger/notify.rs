//! Tells people of triggers, a burst to a message. It calls no agent and sends no result.
//! No I/O and no clock.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::delivery::Outcome;
use super::rules::{covers, priority};
use crate::config;
use crate::domain::report::Priority;
use crate::domain::units::{Timestamp, hash};
use crate::formats::codec::{Advice, ReceivedReport};

/// The triggers that a message spells out. The rest are counted.
const LINES: usize = 10;
const NAME_CHARS: usize = 80;
const RETRY_SECONDS: u32 = 10;

pub struct Notifier {
    route: config::Notify,
    pub queue: Queue,
    /// The queue is yet to be stored.
    pub changed: bool,
    pub is_posting: bool,
    /// Its route has left the settings, so it only posts what it has.
    pub is_removed: bool,
    not_before: Timestamp,
}

/// Stored: add fields with defaults, and never rename one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Queue {
    gathering: Option<Burst>,
    /// Kept until the receiver has it.
    posting: Option<Burst>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Burst {
    began: Timestamp,
    triggers: usize,
    /// The most urgent first.
    lines: Vec<(Priority, String)>,
}

impl Notifier {
    pub fn new(route: config::Notify) -> Self {
        Self {
            route,
            queue: Queue::default(),
            changed: false,
            is_posting: false,
            is_removed: false,
            not_before: Timestamp::default(),
        }
    }

    pub fn with_route_of(self, newer: Self) -> Self {
        Self { route: newer.route, is_removed: false, ..self }
    }

    pub fn has_work(&self) -> bool {
        self.changed || self.queue.gathering.is_some() || self.queue.posting.is_some()
    }

    /// What its queue is stored under, so that reordering the routes sends nothing astray.
    pub fn name(&self) -> String {
        let config::Notify { slack, scope, min_priority, .. } = &self.route;
        format!("{:016x}", hash(&format!("{}\n{scope:?}\n{min_priority}", slack.0)))
    }

    /// `advice` is a trigger of `report` that hasn't expired.
    pub fn read(&mut self, report: &ReceivedReport, advice: &Advice, now: Timestamp) {
        if self.is_removed || priority(advice) < self.route.min_priority || !covers(&self.route.scope, report)
        {
            return;
        }
        let burst = self.queue.gathering.get_or_insert(Burst { began: now, triggers: 0, lines: Vec::new() });
        burst.triggers += 1;
        burst.lines.push((priority(advice), line(report, advice)));
        burst.lines.sort_by_key(|(priority, _)| Reverse(*priority));
        burst.lines.truncate(LINES);
        self.changed = true;
    }

    /// The body of the message to post now, if one is due.
    pub fn start(&mut self, now: Timestamp) -> Option<String> {
        if self.is_posting || now < self.not_before {
            return None;
        }
        let Queue { gathering, posting } = &mut self.queue;
        if posting.is_none() {
            *posting = gathering.take_if(|burst| now >= burst.began.plus_seconds(self.route.group_seconds));
        }
        let body = posting.as_ref()?.message();
        self.is_posting = true;
        Some(body)
    }

    pub fn finish(&mut self, outcome: &Outcome, now: Timestamp) {
        (self.is_posting, self.changed) = (false, true);
        match outcome {
            Err(failure) if failure.transient => self.not_before = now.plus_seconds(RETRY_SECONDS),
            _ => self.queue.posting = None,
        }
    }
}

impl Burst {
    /// For an incoming webhook of Slack's, or of a chat that takes the same.
    fn message(&self) -> String {
        let plural = if self.triggers == 1 { "" } else { "s" };
        let mut text = format!("rotwatch: {} trigger{plural} since {}", self.triggers, self.began);
        self.lines.iter().for_each(|(_, line)| text += &format!("\n• {line}"));
        if self.triggers > self.lines.len() {
            text += &format!("\nand {} more", self.triggers - self.lines.len());
        }
        // Names come from events, and must never become markup, a link or a mention.
        let text =
            text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('@', "@\u{200b}");
        json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false}).to_string()
    }
}

fn line(report: &ReceivedReport, advice: &Advice) -> String {
    let short = |name: &str| String::from_iter(name.chars().take(NAME_CHARS));
    let session = report.session_id.as_ref().filter(|id| **id != report.agent_id);
    let session = session.map(|id| format!(" ({})", short(id))).unwrap_or_default();
    let observed = if report.is_enforced() { "" } else { ", only observed" };
    let (agent, Advice { priority, action, reason, .. }) = (short(&report.agent_id), advice);
    format!("{priority} {action} for {agent}{session}{observed}: {reason}").replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::runtime::trigger::delivery::Failure;
    use crate::scoring::engine::tests::{Run, START, With, call};

    fn told_of(agents: impl IntoIterator<Item = String>) -> Notifier {
        let mut notifier = Notifier::new(toml::from_str("slack = 'https://example.com'").unwrap());
        let events = agents.into_iter().map(|agent| call(199_000).with(json!({"agent_id": agent})));
        for report in Run::of(events).reports.iter().map(ReceivedReport::from) {
            notifier.read(&report, &report.recommendations[0], START);
        }
        notifier
    }

    fn text(body: Option<String>) -> String {
        body.unwrap().parse::<Value>().unwrap()["text"].as_str().unwrap().to_owned()
    }

    #[test]
    fn a_burst_is_one_short_message_that_is_kept_until_it_arrives() {
        let mut notifier = told_of((0..25).map(|number| number.to_string()));
        assert_eq!(notifier.start(START.plus_seconds(29)), None);
        let first = text(notifier.start(START.plus_seconds(30)));
        assert!(first.starts_with("rotwatch: 25 triggers") && first.ends_with("and 15 more"), "{first}");

        let outage = Failure { cause: String::new(), transient: true, doubtful: false };
        notifier.finish(&Err(outage), START.plus_seconds(30));
        assert_eq!(notifier.start(START.plus_seconds(31)), None);
        assert_eq!(text(notifier.start(START.plus_seconds(40))), first);
        notifier.finish(&Ok(()), START.plus_seconds(40));
        assert_eq!(notifier.start(START.plus_seconds(400)), None);
    }

    #[test]
    fn an_agent_s_name_can_neither_mention_nor_link() {
        let text = text(told_of(["<!channel> @here <https://x|y>".into()]).start(START.plus_seconds(30)));
        assert!(
            text.contains("&lt;!channel&gt;") && !text.contains('<') && !text.contains("@here"),
            "{text}"
        );
    }
}
