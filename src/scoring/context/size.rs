//! How large the context is, how large the next call will be, and how fast it grows.

use serde::{Deserialize, Serialize};

use super::remember;
use crate::domain::event::{LlmCall, Usage};
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::settings;

/// How many of the latest steps the forecast looks at.
const STEPS: usize = 5;
/// A size within this share of an earlier one is back where it was.
const NEARLY: f64 = 0.9;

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
    steps: Vec<Tokens>,
    /// Real tokens per token of chunk.
    chunk_scale: Ratio,
    /// The share of reasoning that the next prompt carries, which differs by provider.
    reasoning_kept: Ratio,
    doubt: Option<Doubt>,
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

/// A compaction that nobody announced.
pub struct Shrink {
    pub at: Timestamp,
    pub freed: Tokens,
}

impl Size {
    /// What the next call would send.
    pub fn projected(&self) -> Tokens {
        let scale = self.chunk_scale();
        self.tokens + self.output_kept() + self.added.times(scale) - self.removed.times(scale)
    }

    pub fn chunk_scale(&self) -> f64 {
        self.chunk_scale.or(1.0)
    }

    fn output_kept(&self) -> Tokens {
        self.reply + self.reasoning.times(self.reasoning_kept.or(0.0))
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

    pub fn has_just_fallen(&self) -> bool {
        matches!(self.doubt, Some(Doubt::Fall { .. }))
    }

    pub(super) fn add(&mut self, tokens: Tokens) {
        self.added += tokens;
    }

    pub(super) fn remove(&mut self, tokens: Tokens) {
        self.removed += tokens;
        self.refused &= tokens == Tokens::ZERO;
    }

    /// Takes a later copy of the latest call.
    pub(super) fn revise(&mut self, usage: Usage) {
        if self.calls > 0 && !matches!(self.doubt, Some(Doubt::Compacted { .. })) {
            let output = usage.output_tokens.max(self.reply + self.reasoning);
            self.tokens = self.tokens.max(usage.input_tokens);
            self.reasoning = self.reasoning.max(usage.reasoning_tokens).min(output);
            self.reply = output - self.reasoning;
        }
    }

    pub(super) fn call(&mut self, call: &LlmCall, at: Timestamp, rules: &settings::Size) -> Option<Shrink> {
        let usage = call.usage;
        if !call.gives_size() {
            self.refused |= call.overflowed();
            return None;
        }
        let shrink = self.compare(usage.input_tokens, rules);
        self.restart(usage.input_tokens, at);
        self.calls += 1;
        self.last_call_id.clone_from(&call.call_id);
        self.reasoning = usage.reasoning_tokens.min(usage.output_tokens);
        self.reply = usage.output_tokens - self.reasoning;
        shrink
    }

    /// Settles the last doubt, and learns from how `size` differs from the one before.
    fn compare(&mut self, size: Tokens, rules: &settings::Size) -> Option<Shrink> {
        let is_far_below = |low: Tokens, high: Tokens| {
            low <= high.times(*rules.fall) && high - low >= rules.least_fall_tokens
        };
        let (before, expected) = (self.tokens, self.projected());
        let unexplained = size - (expected - before);
        let mut shrink = None;
        match self.doubt.take() {
            Some(Doubt::Compacted { from }) => {
                let as_before = size >= from.times(NEARLY) && !is_far_below(from, size);
                let stale = as_before && is_far_below(expected, size);
                self.doubt = stale.then_some(Doubt::Stale);
                return None;
            }
            Some(Doubt::Stale) => return None,
            Some(Doubt::Fall { from }) if unexplained >= from.times(NEARLY) => return None,
            Some(Doubt::Fall { from }) => {
                shrink = Some(Shrink { at: self.as_of, freed: from - before });
                self.calls = 1;
                self.steps.clear();
            }
            Some(Doubt::Jump { from }) if is_far_below(size, before) && size >= from.times(NEARLY) => {
                return None;
            }
            Some(Doubt::Jump { from }) => remember(&mut self.steps, before - from, STEPS),
            None if self.calls == 0 => return None,
            None => {}
        }
        if is_far_below(size, before.min(expected)) {
            self.doubt = Some(Doubt::Fall { from: before });
        } else if is_far_below(expected, size) {
            self.doubt = Some(Doubt::Jump { from: before });
        } else {
            let growth = size + self.removed.times(self.chunk_scale()) - before;
            remember(&mut self.steps, growth, STEPS);
            self.calibrate(growth);
        }
        shrink
    }

    /// Puts the error of the last projection down to whichever part of it was larger.
    fn calibrate(&mut self, growth: Tokens) {
        if self.removed > Tokens::ZERO {
            return;
        }
        if self.reasoning > self.added {
            let kept = growth - self.reply - self.added.times(self.chunk_scale());
            self.reasoning_kept.learn(kept.min(self.reasoning), self.reasoning);
        } else {
            let real = growth - self.output_kept();
            // Tokenizers differ by less than this. More means chunks that we weren't told of.
            let plausible = |scale: f64| (0.4..=2.5).contains(&scale);
            if real.share_of(self.added).is_some_and(plausible) {
                self.chunk_scale.learn(real, self.added);
            }
        }
    }

    /// Takes an announced compaction. Returns the tokens freed.
    pub(super) fn compact(&mut self, stated: Option<Tokens>, kept: Tokens, at: Timestamp) -> Tokens {
        let fell_from = match self.doubt {
            Some(Doubt::Fall { from }) => Some(from),
            _ => None,
        };
        let from = fell_from.unwrap_or(self.projected());
        // A call since then has already measured the result.
        let measured = at < self.as_of || (fell_from.is_some() && stated.is_none());
        self.calls = u32::from(measured);
        self.steps.clear();
        if measured {
            self.doubt = None;
        } else {
            self.doubt = Some(Doubt::Compacted { from: from.min(self.tokens) });
            self.restart(stated.unwrap_or(kept), at);
        }
        from - self.tokens
    }

    fn restart(&mut self, tokens: Tokens, at: Timestamp) {
        (self.tokens, self.as_of, self.refused) = (tokens, at, false);
        [self.reply, self.reasoning, self.added, self.removed] = [Tokens::ZERO; 4];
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
