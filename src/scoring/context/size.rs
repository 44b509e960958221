//! How large the context is, how large the next call will be, and how fast it grows.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::makeup::{Listed, MOST_SCALE, Makeup, Step};
use super::pace::Pace;
use super::remember;
use super::stall::Stall;
use crate::domain::event::{FinishReason, LlmCall, Usage};
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::settings;

/// How many of the latest steps the forecast looks at.
const STEPS: usize = 5;
/// A size within this share of an earlier one is back where it was.
const NEARLY: f64 = 0.9;
/// A count of output under this share of the text that we saw doesn't cover that text.
const COVERS: f64 = 0.7;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Size {
    /// The latest call's prompt, or what the latest compaction left.
    pub tokens: Tokens,
    /// When `tokens` was true. Anything older is already part of it.
    pub as_of: Timestamp,
    pub last_call_id: Option<String>,
    /// Calls in this generation that gave a size.
    pub calls: u32,
    /// The provider refused the latest call as too long, and nothing has been dropped since.
    pub refused: bool,
    reply: Tokens,
    reasoning: Tokens,
    added: Tokens,
    removed: Tokens,
    /// Growth from call to call, newest last.
    steps: SmallVec<[Tokens; STEPS]>,
    /// Real tokens per token of chunk.
    chunk_scale: Ratio,
    /// The share of reasoning that the next prompt carries, which differs by provider.
    reasoning_kept: Ratio,
    doubt: Option<Doubt>,
    /// The estimated size of the replies and tool arguments seen since the latest call.
    #[serde(default)]
    said: Tokens,
    /// The latest call asked for tools, and no person has spoken since. Reasoning stays that long.
    #[serde(default)]
    mid_turn: bool,
    /// What the latest compaction is expected to put back, until a call has counted it.
    #[serde(default)]
    awaited: Option<Tokens>,
    /// What the last such compaction did put back.
    #[serde(default)]
    pub(super) carried: Option<Tokens>,
    #[serde(default)]
    pub makeup: Makeup,
    #[serde(default)]
    pub(super) stall: Stall,
    #[serde(default)]
    pub pace: Pace,
}

/// A size that only the next call can bear out. `from` is the size before it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Doubt {
    /// A compaction, or one small call on the side.
    Fall { from: Tokens },
    /// Growth that no chunk explains, or one spike.
    Jump { from: Tokens },
    /// No call has followed the compaction yet.
    Compacted { from: Tokens },
    /// The first call after a compaction was as large as before it, and may have been under way.
    Stale,
}

/// What a call shows about the one before it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hindsight {
    /// It followed a compaction that nobody announced.
    Compacted { at: Timestamp, from: Tokens, to: Tokens },
    /// Its count wasn't the context's size.
    Spike(Tokens),
}

/// What else is known when a call comes.
#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    pub listed: Listed,
    /// Another model counts the same text differently, so its first count is no fall.
    pub recounted: bool,
}

/// What a compaction leaves.
pub(super) enum Left {
    Stated(Tokens),
    /// What is known to stay, and what it is expected to put back.
    Expected {
        kept: Tokens,
        carried: Tokens,
    },
}

impl Size {
    /// What the next call would send.
    pub fn projected(&self) -> Tokens {
        let Step { reply, reasoning, added, scale } = self.step();
        let added = added.times(scale).max(self.awaited.unwrap_or_default());
        self.tokens + reply + reasoning + added - self.removed.times(scale)
    }

    pub fn chunk_scale(&self) -> f64 {
        self.chunk_scale.or(1.0)
    }

    /// What has joined the context since the latest call.
    pub(super) fn step(&self) -> Step {
        let (reply, reasoning) = self.output();
        let reasoning = reasoning.times(self.reasoning_kept.or(if self.mid_turn { 1.0 } else { 0.0 }));
        Step { reply, reasoning, added: self.added, scale: self.chunk_scale() }
    }

    /// The latest reply and its reasoning. Some agents record a count before the reply has streamed.
    fn output(&self) -> (Tokens, Tokens) {
        let seen = self.said.times(self.chunk_scale());
        match self.reply {
            counted if counted >= seen.times(COVERS) => (counted, self.reasoning),
            Tokens::ZERO => (seen, self.reasoning),
            counted => (seen, self.reasoning - (seen - counted)),
        }
    }

    pub fn largest_step(&self) -> Tokens {
        self.steps.iter().copied().max().unwrap_or_default()
    }

    pub fn mean_step(&self) -> Tokens {
        let total: Tokens = self.steps.iter().copied().sum();
        Tokens(total.0 / self.steps.len().max(1) as u64)
    }

    /// Whether the size is too doubtful to order a compaction on.
    pub fn is_unconfirmed(&self, window: Tokens) -> bool {
        match self.doubt {
            // Much new output is a reason of its own, and the next call may be the one that fails.
            Some(Doubt::Stale) => !self.refused && self.added < window.times(1.0 - NEARLY),
            Some(Doubt::Compacted { .. }) => !self.refused && self.added == Tokens::ZERO,
            _ => false,
        }
    }

    /// Whether the next call is the first that the session has seen.
    pub(super) fn is_unmeasured(&self) -> bool {
        self.calls == 0 && self.doubt.is_none()
    }

    pub fn has_just_fallen(&self) -> bool {
        matches!(self.doubt, Some(Doubt::Fall { .. }))
    }

    pub(super) fn add(&mut self, tokens: Tokens) {
        self.added += tokens;
    }

    /// Takes a reply, or a tool call's arguments.
    pub(super) fn say(&mut self, tokens: Tokens) {
        self.said += tokens;
    }

    pub(super) fn begin_turn(&mut self) {
        self.mid_turn = false;
    }

    /// Takes the size that a removal is said to have left.
    pub(super) fn cut_back(&mut self, tokens: Tokens, at: Timestamp) {
        self.doubt = None;
        self.restart(tokens, at);
    }

    /// The calls so far weren't the conversation, so the next is its first.
    pub(super) fn disregard_calls(&mut self) {
        (self.calls, self.doubt) = (0, None);
        self.steps.clear();
    }

    pub(super) fn remove(&mut self, tokens: Tokens) {
        self.removed += tokens;
        self.refused &= tokens == Tokens::ZERO;
    }

    /// Takes a later copy of the latest call.
    pub(super) fn revise(&mut self, call: &LlmCall) {
        if self.calls > 0 && !matches!(self.doubt, Some(Doubt::Compacted { .. })) {
            let output = call.usage.output_tokens.max(self.reply + self.reasoning);
            self.tokens = self.tokens.max(call.usage.stated_size().unwrap_or_default());
            self.reasoning = self.reasoning.max(call.usage.reasoning_tokens);
            self.reply = output - self.reasoning;
            self.mid_turn |= call.finish_reason == Some(FinishReason::ToolCalls);
        }
    }

    /// The context's size by `usage`. A server that runs tools itself adds up the prompts of all its passes.
    pub(super) fn of_last_pass(&self, usage: Usage) -> Tokens {
        if let Some(stated) = usage.stated_size() {
            return stated;
        }
        let (sum, first) = (usage.input_tokens, self.projected());
        let mean = sum.times(1.0 / (f64::from(usage.server_tool_calls) + 1.0));
        match self.calls {
            0 => mean,
            // Two passes would come to more.
            _ if sum < first.times(2.0 * NEARLY) => sum,
            // The passes are taken to grow evenly.
            _ => (mean.times(2.0) - first).max(first),
        }
    }

    pub(super) fn call(
        &mut self,
        call: &LlmCall,
        at: Timestamp,
        known: Circumstances,
        rules: &settings::Size,
    ) -> Option<Hindsight> {
        let usage = call.usage;
        if !call.gives_size() {
            self.refused |= call.overflowed();
            return None;
        }
        let hindsight = self.compare(usage.input_tokens, known, rules);
        self.restart(usage.input_tokens, at);
        self.calls += 1;
        self.last_call_id.clone_from(&call.call_id);
        self.reasoning = usage.reasoning_tokens;
        self.reply = usage.output_tokens - self.reasoning;
        self.mid_turn = call.finish_reason == Some(FinishReason::ToolCalls);
        hindsight
    }

    /// Settles the last doubt, and learns from how `size` differs from the one before.
    fn compare(&mut self, size: Tokens, known: Circumstances, rules: &settings::Size) -> Option<Hindsight> {
        let is_far_below = |low: Tokens, high: Tokens| {
            low <= high.times(*rules.fall) && high - low >= rules.least_fall_tokens
        };
        let (before, expected) = (self.tokens, self.projected());
        let unexplained = size - (expected - before);
        let mut hindsight = None;
        match self.doubt.take() {
            Some(Doubt::Compacted { from }) => {
                let as_before = size >= from.times(NEARLY) && !is_far_below(from, size);
                let stale = as_before && is_far_below(expected, size);
                self.doubt = stale.then_some(Doubt::Stale);
                if self.awaited.is_some() && !as_before {
                    self.carried = Some(size - before);
                }
                self.open(size, known.listed);
                return None;
            }
            Some(Doubt::Stale) => {
                self.open(size, known.listed);
                return None;
            }
            Some(Doubt::Fall { from }) if unexplained >= from.times(NEARLY) => {
                self.makeup.grow(size - from, self.step());
                return None;
            }
            Some(Doubt::Fall { from }) => {
                hindsight = Some(Hindsight::Compacted { at: self.as_of, from, to: before });
                self.calls = 1;
                self.steps.clear();
            }
            Some(Doubt::Jump { from }) if is_far_below(size, before) && size >= from.times(NEARLY) => {
                self.makeup.grow(size - from, self.step());
                return Some(Hindsight::Spike(before));
            }
            Some(Doubt::Jump { from }) => remember(&mut self.steps, before - from),
            None if self.calls == 0 => return None,
            None => {}
        }
        // Many models drop the reasoning of earlier turns.
        let may_leave = if self.mid_turn { Tokens::ZERO } else { self.makeup.reasoning };
        if is_far_below(size, before.min(expected) - may_leave) && !known.recounted {
            (self.doubt, self.stall) = (Some(Doubt::Fall { from: before }), Stall::default());
            return hindsight;
        }
        let left = if size < before { may_leave.min(expected - size) } else { Tokens::ZERO };
        self.makeup.reasoning -= left;
        let growth = size + left + self.removed.times(self.chunk_scale()) - before;
        if is_far_below(expected, size) {
            self.doubt = Some(Doubt::Jump { from: before });
        } else {
            remember(&mut self.steps, growth);
            // What left was worked out from the projection, so it can't correct it.
            if left == Tokens::ZERO {
                self.calibrate(growth);
            }
        }
        self.makeup.grow(growth, self.step());
        self.makeup.fit(size, known.listed);
        self.stall.step(before, size, if self.removed == Tokens::ZERO { self.added } else { Tokens::ZERO });
        hindsight
    }

    /// Begins the picture of a generation. Returns what chunks don't explain of a prompt of `size`.
    pub(super) fn open(&mut self, size: Tokens, listed: Listed) -> Tokens {
        self.stall = Stall::default();
        self.makeup.open(size, listed, self.chunk_scale())
    }

    /// Puts the error of the last projection down to whichever part of it was larger.
    fn calibrate(&mut self, growth: Tokens) {
        if self.removed > Tokens::ZERO {
            return;
        }
        let (step, (_, reasoning)) = (self.step(), self.output());
        if reasoning > self.added {
            let kept = growth - step.reply - self.added.times(step.scale);
            self.reasoning_kept.learn(kept.min(reasoning), reasoning);
        } else {
            let real = growth - step.reply - step.reasoning;
            let plausible = |scale: f64| (1.0 / MOST_SCALE..=MOST_SCALE).contains(&scale);
            if real.share_of(self.added).is_some_and(plausible) {
                self.chunk_scale.learn(real, self.added);
            }
        }
    }

    /// The last prompt sent before a compaction, and what the context had grown to.
    pub(super) fn before_compaction(&self) -> (Tokens, Tokens) {
        match self.doubt {
            Some(Doubt::Fall { from }) => (from, from),
            _ => (self.tokens, self.projected()),
        }
    }

    /// Takes an announced compaction. Returns the tokens freed.
    pub(super) fn compact(&mut self, left: Left, listed: Listed, at: Timestamp) -> Tokens {
        let (_, from) = self.before_compaction();
        // A call since then has already measured the result.
        let measured = at < self.as_of || (self.has_just_fallen() && !matches!(left, Left::Stated(_)));
        self.calls = u32::from(measured);
        self.steps.clear();
        if measured {
            self.doubt = None;
        } else {
            self.doubt = Some(Doubt::Compacted { from: from.min(self.tokens) });
            match left {
                Left::Stated(tokens) => self.restart(tokens, at),
                Left::Expected { kept, carried } => {
                    self.restart(kept, at);
                    self.awaited = Some(carried.min(from - kept));
                }
            }
        }
        self.open(self.tokens, listed);
        from - self.tokens - self.awaited.unwrap_or_default()
    }

    fn restart(&mut self, tokens: Tokens, at: Timestamp) {
        (self.tokens, self.as_of, self.refused, self.awaited) = (tokens, at, false, None);
        [self.reply, self.reasoning, self.said, self.added, self.removed] = [Tokens::ZERO; 5];
    }
}

/// A running ratio of actual to estimated tokens, in which old samples fade.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Ratio {
    actual: Tokens,
    estimated: Tokens,
}

impl Ratio {
    /// The first guess weighs as much as this many tokens of evidence.
    const GUESS_WEIGHT: f64 = 500.0;
    const FADE: f64 = 0.9;

    fn or(self, guess: f64) -> f64 {
        (self.actual.get() + guess * Self::GUESS_WEIGHT) / (self.estimated.get() + Self::GUESS_WEIGHT)
    }

    fn learn(&mut self, actual: Tokens, estimated: Tokens) {
        self.actual = self.actual.times(Self::FADE) + actual;
        self.estimated = self.estimated.times(Self::FADE) + estimated;
    }
}
