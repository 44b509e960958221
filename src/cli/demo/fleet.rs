//! A simulated fleet for `demo`: some of it is sick, and all of it obeys the advice it gets.

use fastrand::Rng;
use serde_json::json;

use crate::domain::event::{
    Body, Compacted, Event, FinishReason, Kind, LlmCall, NewChunk, Outcome, TaskStarted, ToolCall, Usage,
    Verdict,
};
use crate::domain::report::{Action, Mode, Priority, Recommendation, Report, Signal};
use crate::domain::units::{TextHash, Timestamp, Tokens};
use crate::scoring::digest;
use crate::scoring::policy::{Policy, Scope};

/// Calls in a session. Each habit shows itself well before the end.
const SESSION_CALLS: u32 = 48;
/// Calls that an agent takes to act on a trigger, so that the sickness can be seen.
const REACTION_CALLS: u32 = 2;
/// Fatigue takes hours, so one agent's first calls lie in the past, too far apart for its cache.
const PAST_CALLS: u32 = 21;
const PAST_CALL_SECONDS: u32 = 330;
const CACHE_SECONDS: u32 = 300;
/// The agent that takes cost advice, and the calls in each of its turns.
const THRIFTY: &str = "assistant";
const TURN_CALLS: u32 = 4;
/// The sub-agent, and the agent that started it.
const HELPER: (&str, &str) = ("explorer", "coder-1");

#[derive(Debug, Clone, Copy, PartialEq)]
enum Behaviour {
    Steady,
    Hoards,
    Gorges,
    Loops,
    TrustsBadSources,
    KeepsOldTasks,
    Juggles,
    Rereads,
    Wanders,
    UsesOldDocuments,
    BuriesRequirements,
    NeverRests,
    CarriesEverything,
}

const CAST: &[(&str, &str, &str, Behaviour)] = &[
    ("coder", "platform", "claude-sonnet-4", Behaviour::Hoards),
    (HELPER.0, "platform", "claude-haiku-3.5", Behaviour::Steady),
    ("migrator", "platform", "claude-sonnet-4-5", Behaviour::NeverRests),
    ("log-reader", "platform", "gpt-4o", Behaviour::Gorges),
    ("test-fixer", "platform", "claude-sonnet-4-5", Behaviour::Loops),
    ("refactorer", "platform", "claude-opus-4", Behaviour::Rereads),
    ("researcher", "search", "gemini-2.5-pro", Behaviour::TrustsBadSources),
    ("crawler", "search", "gpt-4.1", Behaviour::Wanders),
    ("indexer", "search", "gpt-4.1-mini", Behaviour::Steady),
    ("planner", "search", "claude-opus-4", Behaviour::BuriesRequirements),
    ("reviewer", "payments", "o3", Behaviour::KeepsOldTasks),
    ("support", "payments", "gpt-4o-mini", Behaviour::Juggles),
    ("auditor", "payments", "claude-haiku-3.5", Behaviour::UsesOldDocuments),
    ("reporter", "payments", "claude-sonnet-4", Behaviour::Steady),
    (THRIFTY, "payments", "claude-opus-4-7", Behaviour::CarriesEverything),
];

/// For a configuration that has none of its own.
pub fn policies() -> Vec<Policy> {
    let scope = Scope { agent_name: Some(THRIFTY.into()), ..Scope::default() };
    let thrifty = Policy { name: "thrifty".into(), scope, cost_advice: true, ..Policy::default() };
    vec![thrifty, Policy { name: "default".into(), ..Policy::default() }]
}

pub struct Fleet {
    agents: Vec<SimulatedAgent>,
    turn: usize,
    rng: Rng,
}

struct SimulatedAgent {
    role: usize,
    session: String,
    calls: u32,
    /// What its prompt holds.
    chunks: Vec<NewChunk>,
    /// The ids in its latest prompt, and when that was sent.
    cached: (Vec<String>, Timestamp),
    cured: bool,
    /// Advice, and the call at which to act on it.
    due: Vec<(u32, Recommendation)>,
}

impl Fleet {
    pub const SIZE: usize = CAST.len();

    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            agents: (0..Self::SIZE).map(|role| SimulatedAgent::new(role, &mut rng)).collect(),
            turn: 0,
            rng,
        }
    }

    /// The events of the next agent's turn.
    pub fn step(&mut self, now: Timestamp) -> Vec<Event> {
        let agent = &mut self.agents[self.turn];
        self.turn = (self.turn + 1) % Self::SIZE;
        let (name, team, _, behaviour) = CAST[agent.role];
        let behind =
            if behaviour == Behaviour::NeverRests { PAST_CALLS.saturating_sub(agent.calls) } else { 0 };
        let now = now.minus_seconds(behind * PAST_CALL_SECONDS);
        let parent = (name == HELPER.0).then_some(HELPER.1);
        let id = parent.map_or_else(|| format!("{name}-1"), |parent| format!("{parent}/{name}"));
        let bodies = agent.turn(now, &mut self.rng);
        let event = |body| Event {
            session_id: Some(agent.session.clone()),
            timestamp: Some(now),
            agent_name: Some(name.into()),
            labels: [("team", team)].into_iter().collect(),
            parent_agent_id: parent.map(Into::into),
            ..Event::new(id.clone(), body)
        };
        let events = bodies.into_iter().map(event).collect();
        if agent.calls == SESSION_CALLS {
            *agent = SimulatedAgent::new(agent.role, &mut self.rng);
        }
        events
    }

    pub fn hear(&mut self, report: &Report) {
        let addressed = |agent: &&mut SimulatedAgent| report.session_id.as_ref() == Some(&agent.session);
        if let Some(agent) =
            self.agents.iter_mut().find(addressed).filter(|_| report.policy.mode == Mode::Enforce)
        {
            for advice in report.triggers().filter(|advice| advice.action != Action::PlanCompaction) {
                let at_once = advice.priority == Priority::Critical || advice.signal == Signal::Cost;
                let delay = if at_once { 0 } else { REACTION_CALLS };
                agent.due.push((agent.calls + delay, advice.clone()));
            }
        }
    }
}

impl SimulatedAgent {
    fn new(role: usize, rng: &mut Rng) -> Self {
        Self {
            role,
            session: format!("s{:08x}", rng.u32(..)),
            calls: 0,
            chunks: Vec::new(),
            cached: Default::default(),
            cured: false,
            due: Vec::new(),
        }
    }

    fn size(&self) -> Tokens {
        self.chunks.iter().map(|chunk| chunk.tokens).sum()
    }

    fn turn(&mut self, now: Timestamp, rng: &mut Rng) -> Vec<Body> {
        let mut events = Vec::new();
        if self.calls == 0 {
            events.push(task("task-1", CAST[self.role].3));
            events.push(self.add(NewChunk { kind: Kind::System, ..self.chunk("system", 3000) }));
            events.push(self.add(NewChunk { kind: Kind::Task, ..self.chunk("task", 600) }));
        }
        while let Some(position) = self.due.iter().position(|(at, _)| *at <= self.calls) {
            let (_, advice) = self.due.remove(position);
            self.obey(&advice, now, &mut events);
            events
                .push(Body::RecommendationResult { recommendation_id: advice.id, result: Verdict::Applied });
        }
        self.calls += 1;
        let usage = Usage { output_tokens: Tokens(rng.u64(80..400)), ..self.send_prompt(now) };
        let (model, call_id) = (Some(CAST[self.role].2.into()), Some(format!("call-{}", self.calls)));
        let finish_reason = Some(if self.ends_turn() { FinishReason::Stop } else { FinishReason::ToolCalls });
        events.push(Body::LlmCall(LlmCall { model, call_id, usage, finish_reason, ..LlmCall::default() }));
        events.push(self.add(NewChunk { kind: Kind::Reply, ..self.chunk("reply", usage.output_tokens.0) }));
        if !self.ends_turn() {
            self.work(now, rng, &mut events);
        }
        if self.calls == SESSION_CALLS {
            events.push(Body::SessionEnded { outcome: Some(Outcome::Success) });
        }
        events
    }

    fn ends_turn(&self) -> bool {
        CAST[self.role].0 == THRIFTY && self.calls.is_multiple_of(TURN_CALLS)
    }

    /// The cache has as much of the prompt's start as is unchanged. Only Anthropic counts what is written to it.
    fn send_prompt(&mut self, now: Timestamp) -> Usage {
        let ids = self.chunks.iter().map(|chunk| chunk.chunk_id.clone()).collect();
        let (before, at) = std::mem::replace(&mut self.cached, (ids, now));
        let is_warm = now <= at.plus_seconds(CACHE_SECONDS);
        let unchanged =
            self.chunks.iter().zip(before).take_while(|(chunk, id)| is_warm && chunk.chunk_id == *id);
        let (size, read) = (self.size(), unchanged.map(|(chunk, _)| chunk.tokens).sum());
        let written = if CAST[self.role].2.starts_with("claude") { size - read } else { Tokens::ZERO };
        Usage { input_tokens: size, cache_read_tokens: read, cache_write_tokens: written, ..Usage::default() }
    }

    fn work(&mut self, now: Timestamp, rng: &mut Rng, events: &mut Vec<Body>) {
        let behaviour = if self.cured { Behaviour::Steady } else { CAST[self.role].3 };
        let (call, document) = (self.calls, self.chunk("document", rng.u64(2500..4000)));
        let fresh = |tool: &str| {
            digest::tool_call(
                tool.into(),
                Some(&json!({ "page": call })),
                Some(&format!("page {call}")),
                None,
            )
        };
        let event = match (behaviour, call) {
            (Behaviour::Hoards | Behaviour::CarriesEverything, _) => {
                self.result(fresh("read_file"), rng.u64(6000..10_000))
            }
            (Behaviour::Gorges, _) => self.result(fresh("fetch_logs"), rng.u64(19_000..21_000)),
            (Behaviour::Loops, 6..) => {
                let test = digest::tool_call("run_tests".into(), Some(&json!({})), Some("1 failed"), None);
                self.result(ToolCall { error: true, ..test }, 20)
            }
            (Behaviour::Rereads, 3 | 9 | 12) => {
                let edition = (Some(TextHash::of("billing.py")), Some(TextHash::of(&call.to_string())));
                self.add(NewChunk { source: edition.0, version: edition.1, tokens: Tokens(9000), ..document })
            }
            (Behaviour::TrustsBadSources, 4) => {
                self.add(NewChunk { chunk_id: "forum-post".into(), ..document })
            }
            (Behaviour::TrustsBadSources, 6 | 8) => self.add(NewChunk {
                kind: Kind::Summary,
                derived_from: vec!["forum-post".into()],
                ..document
            }),
            (Behaviour::TrustsBadSources, 10) => Body::ChunkFlagged { chunk_id: "forum-post".into() },
            (Behaviour::KeepsOldTasks, 14) => task("task-2", behaviour),
            (Behaviour::Juggles, 15..) => {
                self.add(NewChunk { task_id: Some(format!("ticket-{}", call % 2)), ..document })
            }
            (Behaviour::Wanders, 4..) => {
                self.add(NewChunk { relevance: Some(if call > 16 { 0.0 } else { 1.0 }), ..document })
            }
            (Behaviour::UsesOldDocuments, 18..) => {
                self.add(NewChunk { modified_at: Some(now.minus_seconds(7200)), ..document })
            }
            (Behaviour::BuriesRequirements, 10 | 11) => {
                self.add(NewChunk { importance: Some(1.0), tokens: Tokens(800), ..document })
            }
            (Behaviour::BuriesRequirements, _) => self.result(fresh("search"), rng.u64(3000..4000)),
            _ => self.result(fresh("search"), rng.u64(300..1500)),
        };
        events.push(event);
    }

    fn obey(&mut self, advice: &Recommendation, now: Timestamp, events: &mut Vec<Body>) {
        let named = advice.evict.as_deref().or(advice.chunk_ids.as_deref()).unwrap_or_default().to_vec();
        let taken = Vec::from_iter(self.chunks.extract_if(.., |chunk| named.contains(&chunk.chunk_id)));
        match advice.action {
            Action::CompactContext | Action::ImmediateContextReset | Action::SessionCheckpoint => {
                self.due.retain(|(_, other)| other.action != advice.action);
                if advice.signal == Signal::Cost {
                    self.chunks.retain(|chunk| chunk.kind.is_pinned());
                    events.push(self.add(NewChunk { kind: Kind::Summary, ..self.chunk("summary", 4000) }));
                }
                events.push(Body::Compacted(Compacted {
                    tokens_after: Some(self.size()),
                    kept_chunk_ids: Some(self.chunks.iter().map(|chunk| chunk.chunk_id.clone()).collect()),
                    recommendation_id: Some(advice.id.clone()),
                    forced: None,
                }));
                return;
            }
            Action::RestateAtEnd | Action::RefreshChunks => {
                let renewed =
                    |chunk: NewChunk| NewChunk { modified_at: chunk.modified_at.map(|_| now), ..chunk };
                events.extend(taken.into_iter().map(|chunk| self.add(renewed(chunk))));
            }
            _ if named.is_empty() => {}
            _ => events.push(Body::ChunksRemoved { chunk_ids: named, tokens_after: None }),
        }
        // Evicting the other tickets doesn't stop a juggler from juggling.
        self.cured |= CAST[self.role].3 != Behaviour::Juggles || advice.action == Action::BreakIntoSubtasks;
    }

    fn chunk(&self, name: &str, tokens: u64) -> NewChunk {
        NewChunk { chunk_id: format!("{name}-{}", self.calls), tokens: Tokens(tokens), ..NewChunk::default() }
    }

    fn add(&mut self, chunk: NewChunk) -> Body {
        self.chunks.push(chunk.clone());
        Body::Chunk(chunk)
    }

    fn result(&mut self, call: ToolCall, tokens: u64) -> Body {
        let chunk = self.chunk("result", tokens);
        let call = ToolCall { call_id: Some(chunk.chunk_id.clone()), result_tokens: chunk.tokens, ..call };
        self.chunks.push(chunk);
        Body::ToolCall(call)
    }
}

fn task(id: &str, behaviour: Behaviour) -> Body {
    Body::TaskStarted(TaskStarted {
        task_id: id.into(),
        lifetime_seconds: (behaviour != Behaviour::NeverRests).then_some(3600),
        ..TaskStarted::default()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::config::Config;
    use crate::domain::cost::CacheMiss;
    use crate::domain::report::Status;
    use crate::scoring::engine::{Applied, Engine};

    #[test]
    fn every_detector_fires_within_a_minute_and_every_agent_recovers() {
        for seed in 0..20 {
            let mut config = Config::with("").unwrap();
            config.policy = policies();
            let (mut engine, mut misses) = (Engine::new(config.rules().unwrap().into()), BTreeSet::new());
            let (mut fleet, mut fired, mut closed) = (Fleet::new(seed), BTreeSet::new(), Vec::new());
            for step in 0..Fleet::SIZE * SESSION_CALLS as usize {
                let now = Timestamp(1_772_357_400_000 + step as i64 * 1000 / Fleet::SIZE as i64);
                for event in fleet.step(now) {
                    if let Applied::Reported(report) = engine.apply(&event, now, true).unwrap() {
                        fleet.hear(&report);
                        misses.extend(report.cost.cache_miss);
                        assert!(report.cost.session_usd.is_some(), "{}", report.agent_id);
                        fired.extend(report.triggers().map(|advice| advice.signal));
                        closed.extend(report.session.is_some().then_some((report.agent_id, report.status)));
                    }
                }
            }
            let silent = Vec::from_iter(Signal::ALL.iter().filter(|signal| !fired.contains(signal)));
            assert!(silent.is_empty(), "seed {seed}: {silent:?}");
            assert_eq!(misses, [CacheMiss::Idle, CacheMiss::PrefixChanged].into());
            assert_eq!(closed.len(), Fleet::SIZE);
            assert!(closed.iter().all(|(_, status)| *status <= Status::Degraded), "seed {seed}: {closed:?}");
        }
    }
}
