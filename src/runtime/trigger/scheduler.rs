//! Decides which triggers are delivered, and when. No I/O and no clock.
//!
//! `Session` and all that it holds are stored: add fields with defaults, and never rename one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::delivery::{Call, Delivery, DeliveryStatus, Notice, Outcome, Receipt};
use super::rules::{DeliveryRules, ReceiverId, priority};
use crate::domain::event::Verdict;
use crate::domain::units::Timestamp;
use crate::formats::codec::{Advice, ReceivedReport};

/// Calls under way to one endpoint. An endpoint that hangs uses up only its own.
const CALLS_AT_ONCE: usize = 16;
/// So that a receiver that is back gets its calls soon.
const LONGEST_WAIT_SECONDS: u32 = 8;
/// How long after it expires a failing call waits for its agent to speak again.
const DORMANT_SECONDS: u32 = 6 * 3600;

#[derive(Default)]
pub struct Memory {
    /// Only sessions with a recent trigger, by the start of their reports' ids.
    pub sessions: BTreeMap<String, Session>,
    /// When the calls that count against the cap began.
    pub calls: Vec<Timestamp>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Session {
    /// Of the latest report, so that one that is read again does nothing.
    sequence: u32,
    generation: u32,
    ended: bool,
    waiting: Vec<Delivery>,
    calling: Option<Delivery>,
    claim: Option<Claim>,
    unsent: Vec<Receipt>,
    /// After this, any trigger that is read again has expired.
    keep_until: Timestamp,
}

/// This generation's one compaction.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Claim {
    id: String,
    attempt: u32,
    until: Timestamp,
    /// No answer came, so the `failed` that we send doesn't show that nothing happened.
    doubtful: bool,
}

pub struct Scheduler {
    pub(super) rules: DeliveryRules,
    pub memory: Memory,
    /// Sessions to be stored. That must happen before any call that `start` gave is made.
    pub changed: BTreeSet<String>,
    pub notices: Vec<Notice>,
    /// The receiver of each call under way.
    busy: Vec<ReceiverId>,
    /// The receiver and start of each call that counts against the cap and has had no answer.
    unanswered: Vec<(ReceiverId, Timestamp)>,
}

impl Scheduler {
    pub fn new(rules: DeliveryRules, memory: Memory) -> Self {
        let mut scheduler = Self {
            rules,
            memory,
            changed: BTreeSet::new(),
            notices: Vec::new(),
            busy: Vec::new(),
            unanswered: Vec::new(),
        };
        for (name, session) in &mut scheduler.memory.sessions {
            let Some(delivery) = session.calling.take() else { continue };
            scheduler
                .notices
                .push(delivery.notice(DeliveryStatus::Unknown, "trigger was stopped during the call"));
            scheduler.changed.insert(name.clone());
            // It has most likely arrived, so it isn't made again and its claim stands. A webhook that
            // was already being repeated under its key can be repeated once more with no new risk.
            if delivery.doubtful {
                session.waiting.push(delivery);
            } else {
                session.doubt_claim(&delivery);
                session.fail(&delivery);
            }
        }
        scheduler
    }

    /// `arrival` is when the report's event reached rotwatch.
    pub fn read(&mut self, report: &ReceivedReport, arrival: Timestamp, now: Timestamp) {
        let name = report.report_id.rsplit_once('-').map_or(&*report.report_id, |(session, _)| session);
        let deadline = |advice: &Advice| self.rules.deadline(report, advice, arrival.min(now));
        if let Some(session) = self.memory.sessions.get_mut(name) {
            if report.sequence <= session.sequence {
                return;
            }
            session.follow(report, deadline, &mut self.notices);
            self.changed.insert(name.to_owned());
        }
        for (position, advice) in report.triggers().filter(|(_, advice)| self.rules.wants(advice)) {
            let Ok(own_report) = report.with_only(position) else { continue };
            let delivery = Delivery::new(own_report, deadline(advice));
            let is_repeated = |session: &Session| {
                session
                    .waiting
                    .iter()
                    .chain(&session.calling)
                    .any(|older| older.doubtful && older.is_like(advice))
            };
            // These get no result: the control group and backfills must be left as they are.
            let passed_over = match self.rules.route(report) {
                _ if !report.is_enforced() => Some("the session is only observed"),
                _ if delivery.deadline <= now => Some("it has expired"),
                // Only under the earlier key can the receiver tell whether it has acted.
                _ if self.memory.sessions.get(name).is_some_and(is_repeated) => {
                    Some("an earlier call for it is still being tried")
                }
                None => Some("no route matches"),
                Some(_) => None,
            };
            if let Some(why) = passed_over {
                self.notices.push(delivery.notice(DeliveryStatus::Skipped, why));
                continue;
            }
            let session = self.memory.sessions.entry(name.to_owned()).or_default();
            (session.sequence, session.generation) = (report.sequence, report.context.generation);
            session.keep_until = session.keep_until.max(delivery.deadline);
            let replaced = |older: &Delivery| older.advice().signal == advice.signal;
            session.skip(replaced, "newer advice replaces it", &mut self.notices);
            session.waiting.push(delivery);
            self.changed.insert(name.to_owned());
        }
    }

    /// Gives up on what has expired or would compact twice, and forgets what no longer matters.
    pub fn tidy(&mut self, now: Timestamp) {
        self.memory.calls.retain(|began| now < began.plus_seconds(60));
        self.unanswered.retain(|(_, began)| now < began.plus_seconds(60));
        self.memory.sessions.retain(|name, session| {
            let waiting = session.waiting.len();
            session.expire(now, &mut self.notices);
            // Another receiver wouldn't know the key, and so couldn't tell a repeat.
            let is_rerouted = |delivery: &mut Delivery| {
                delivery.doubtful
                    && delivery.receiver.is_some_and(|was| self.rules.receiver(&delivery.report) != Some(was))
            };
            for delivery in Vec::from_iter(session.waiting.extract_if(.., is_rerouted)) {
                session.fail(&delivery);
                let why = "its route changed after a try that got no answer";
                self.notices.push(delivery.notice(DeliveryStatus::Unknown, why));
            }
            let unrouted = |delivery: &Delivery| self.rules.route(&delivery.report).is_none();
            session.skip(unrouted, "no route matches", &mut self.notices);
            if let Some(claim) = session.claim.clone().filter(|_| session.calling.is_none()) {
                // A later attempt waits, since the engine's clock may run out a little before ours.
                let second =
                    |delivery: &Delivery| claim.bars(delivery, now) && delivery.advice().attempt == 1;
                session.skip(second, "this generation has had its compaction", &mut self.notices);
            }
            let idle = session.waiting.is_empty() && session.calling.is_none();
            // Results that can't be sent for this long would say nothing of use.
            let kept_for = if session.unsent.is_empty() { 0 } else { 3600 };
            let keep = !idle || now < session.keep_until.plus_seconds(kept_for);
            if !keep || session.waiting.len() != waiting {
                self.changed.insert(name.clone());
            }
            keep
        });
    }

    pub fn has_due(&self, now: Timestamp) -> bool {
        self.memory.sessions.values().any(|session| session.due(now).is_some())
    }

    pub fn waiting(&self) -> usize {
        self.memory.sessions.values().map(|session| session.waiting.len()).sum()
    }

    pub fn is_at_cap(&self) -> bool {
        self.memory.calls.len() >= self.rules.max_per_minute
    }

    pub fn is_calling(&self) -> bool {
        !self.busy.is_empty()
    }

    /// The calls to make now, most urgent first. Ask only once every report so far has been read.
    pub fn start(&mut self, now: Timestamp) -> Vec<Call> {
        let mut due = Vec::from_iter(self.memory.sessions.iter_mut().filter_map(|(name, session)| {
            let position = session.due(now)?;
            Some((name, session, position))
        }));
        due.sort_by_key(|(_, session, position)| session.waiting[*position].urgency());
        let mut calls = Vec::new();
        for (name, session, position) in due {
            let delivery = &session.waiting[position];
            let Some(route) = self.rules.route(&delivery.report) else { continue };
            let receiver = self.rules.routes[route].receiver;
            // A try that follows one with no answer has been counted already.
            let counts = !delivery.doubtful;
            // A route that hangs may take only its share of the cap.
            let (cap, routes) = (self.rules.max_per_minute, self.rules.routes.len());
            let unanswered = || self.unanswered.iter().filter(|call| call.0 == receiver).count();
            let is_full = || self.memory.calls.len() >= cap || unanswered() >= (cap / routes).max(1);
            let capped = counts && !delivery.overrides_cap(now) && is_full();
            if capped || self.busy.iter().filter(|busy| **busy == receiver).count() >= CALLS_AT_ONCE {
                continue;
            }
            let mut delivery = session.waiting.remove(position);
            (delivery.tries, delivery.receiver) = (delivery.tries + 1, Some(receiver));
            if delivery.compacts() {
                let (advice, until) = (delivery.advice(), Timestamp(now.0 + delivery.lifetime_ms()));
                let (id, attempt) = (advice.id.clone(), advice.attempt);
                session.claim = Some(Claim { id, attempt, until, doubtful: delivery.doubtful });
                session.keep_until = session.keep_until.max(until);
            }
            self.busy.push(receiver);
            self.memory.calls.extend(counts.then_some(now));
            self.unanswered.extend(counts.then_some((receiver, now)));
            calls.push(delivery.call(name, route, receiver, now));
            session.calling = Some(delivery);
            self.changed.insert(name.clone());
        }
        calls
    }

    pub fn finish(&mut self, call: &Call, outcome: Outcome, now: Timestamp) {
        remove_one(&mut self.busy, &call.receiver);
        if !outcome.as_ref().is_err_and(|failure| failure.doubtful) {
            remove_one(&mut self.unanswered, &(call.receiver, call.began));
        }
        let Some(session) = self.memory.sessions.get_mut(&call.session) else { return };
        let Some(mut delivery) = session.calling.take() else { return };
        self.changed.insert(call.session.clone());
        let Err(failure) = outcome else {
            session
                .claim
                .iter_mut()
                .filter(|claim| claim.is_for(&delivery))
                .for_each(|it| it.doubtful = false);
            session.unsent.push(delivery.receipt(Verdict::Applied));
            return self.notices.push(delivery.notice(DeliveryStatus::Applied, ""));
        };
        delivery.doubtful |= failure.doubtful;
        if delivery.doubtful {
            session.doubt_claim(&delivery);
        } else {
            // Nothing happened, so a dead endpoint keeps neither the claim nor a share of the cap.
            session.claim.take_if(|claim| claim.is_for(&delivery));
            remove_one(&mut self.memory.calls, &call.began);
        }
        let replaced = session.waiting.iter().any(|newer| newer.advice().signal == delivery.advice().signal);
        let current = !replaced && !session.ended && delivery.report.context.generation == session.generation;
        if failure.transient && current && self.rules.tries.is_none_or(|most| delivery.tries < most) {
            self.notices.push(delivery.notice(DeliveryStatus::Retrying, &failure.cause));
            delivery.not_before =
                now.plus_seconds(2_u32.saturating_pow(delivery.tries - 1).min(LONGEST_WAIT_SECONDS));
            session.waiting.push(delivery);
        } else {
            session.fail(&delivery);
            self.notices.push(delivery.notice(DeliveryStatus::Failed, &failure.cause));
        }
    }

    pub fn unsent(&self) -> impl Iterator<Item = &Receipt> {
        self.memory.sessions.values().flat_map(|session| &session.unsent)
    }

    /// Takes it that the first `count` of `unsent` have arrived.
    pub fn sent(&mut self, mut count: usize) {
        for (name, session) in &mut self.memory.sessions {
            let own = count.min(session.unsent.len());
            if own > 0 {
                session.unsent.drain(..own);
                self.changed.insert(name.clone());
                count -= own;
            }
        }
    }
}

impl Session {
    /// Brings what is held up to date with a later report.
    fn follow(
        &mut self,
        report: &ReceivedReport,
        deadline: impl Fn(&Advice) -> Timestamp,
        notices: &mut Vec<Notice>,
    ) {
        (self.sequence, self.ended) = (report.sequence, report.session.is_some());
        if report.context.generation != self.generation {
            (self.generation, self.claim) = (report.context.generation, None);
            self.skip(|_| true, "the context has been compacted since", notices);
        } else if self.ended {
            self.skip(|_| true, "the session has ended", notices);
        } else if !report.is_enforced() {
            self.skip(|_| true, "the session is only observed", notices);
        }
        if let Some(result) =
            report.result.as_ref().filter(|result| result.result == Verdict::Failed.as_str())
        {
            self.claim.take_if(|claim| claim.id == result.recommendation_id && !claim.doubtful);
        }
        self.waiting.iter_mut().for_each(|delivery| delivery.refresh(report, &deadline, false));
        self.calling.iter_mut().for_each(|delivery| delivery.refresh(report, &deadline, true));
    }

    fn doubt_claim(&mut self, delivery: &Delivery) {
        self.claim.iter_mut().filter(|claim| claim.is_for(delivery)).for_each(|claim| claim.doubtful = true);
    }

    fn fail(&mut self, delivery: &Delivery) {
        // A result names no attempt, so it would be taken for that of the one that is waiting.
        if !self.waiting.iter().any(|newer| newer.advice().id == delivery.advice().id) {
            self.unsent.push(delivery.receipt(Verdict::Failed));
        }
    }

    fn expire(&mut self, now: Timestamp, notices: &mut Vec<Notice>) {
        let untried = |delivery: &Delivery| delivery.tries == 0 && delivery.deadline <= now;
        self.skip(untried, "it expired while it waited", notices);
        // The engine repeats overflow advice. Any other is kept, in case a later report still lists it.
        let is_over = |delivery: &mut Delivery| {
            let kept_for = if delivery.holds && !delivery.is_overflow() { DORMANT_SECONDS } else { 0 };
            delivery.deadline.plus_seconds(kept_for) <= now
        };
        for delivery in self.waiting.extract_if(.., is_over) {
            notices.push(delivery.notice(DeliveryStatus::Failed, "it expired before the receiver took it"));
            self.unsent.push(delivery.receipt(Verdict::Failed));
        }
    }

    fn skip(&mut self, which: impl Fn(&Delivery) -> bool, why: &str, notices: &mut Vec<Notice>) {
        for delivery in self.waiting.extract_if(.., |delivery| which(delivery)) {
            notices.push(delivery.notice(DeliveryStatus::Skipped, why));
            self.unsent.push(delivery.receipt(Verdict::Skipped));
        }
    }

    /// The position of the trigger to deliver next. A session gets one call at a time.
    fn due(&self, now: Timestamp) -> Option<usize> {
        let is_due = |(_, delivery): &(usize, &Delivery)| {
            let barred = self.claim.as_ref().is_some_and(|claim| claim.bars(delivery, now));
            self.calling.is_none()
                && delivery.holds
                && !barred
                && (delivery.not_before..delivery.deadline).contains(&now)
        };
        let due = self.waiting.iter().enumerate().filter(is_due);
        due.min_by_key(|(_, delivery)| Reverse(priority(delivery.advice()))).map(|(position, _)| position)
    }
}

impl Claim {
    fn is_for(&self, delivery: &Delivery) -> bool {
        (&self.id, self.attempt) == (&delivery.advice().id, delivery.advice().attempt)
    }

    fn bars(&self, delivery: &Delivery, now: Timestamp) -> bool {
        delivery.compacts() && now < self.until && !self.is_for(delivery)
    }
}

fn remove_one<T: PartialEq>(list: &mut Vec<T>, item: &T) {
    if let Some(position) = list.iter().position(|other| other == item) {
        list.swap_remove(position);
    }
}
