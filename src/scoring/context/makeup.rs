//! What fills a context. The provider's counts say how much each step added, and that is shared out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Chunks, Context};
use crate::domain::event::Kind;
use crate::domain::units::Tokens;

/// Tokenizers differ from our estimate by less than this factor. More means content that we weren't told of.
pub const MOST_SCALE: f64 = 2.5;
/// What a step's roles, tool names and ids may take besides its text.
const FRAMING: Tokens = Tokens(200);

/// The latest prompt, in the provider's tokens. Whatever these don't add up to is unexplained.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Makeup {
    /// The system prompt and the tool definitions, which outlast a compaction.
    pub fixed: Tokens,
    /// With the arguments of tool calls.
    reply: Tokens,
    pub reasoning: Tokens,
    /// What prompts, results and documents came to, and what they were estimated at. Only the ratio is
    /// used, so chunks may come late or go without any bookkeeping here.
    counted: Tokens,
    estimated: Tokens,
}

/// The estimated sizes of a context's chunks.
#[derive(Debug, Clone, Copy, Default)]
pub struct Listed {
    pub fixed: Tokens,
    pub input: Tokens,
    pub output: Tokens,
}

impl Listed {
    pub fn of(chunks: &Chunks) -> Self {
        let mut listed = Self::default();
        for (kind, tokens) in chunks.by_kind() {
            *match kind {
                _ if kind.is_fixed() => &mut listed.fixed,
                _ if kind.is_output() => &mut listed.output,
                _ => &mut listed.input,
            } += tokens;
        }
        listed
    }
}

/// What has joined the context since the latest call.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub reply: Tokens,
    pub reasoning: Tokens,
    /// Estimated. `scale` makes it the provider's tokens.
    pub added: Tokens,
    pub scale: f64,
}

impl Context {
    /// The system prompt and the tool definitions, whether or not chunks describe them.
    pub fn fixed_tokens(&self) -> Tokens {
        self.activity.size.makeup.fixed.max(Listed::of(&self.chunks).fixed)
    }

    /// What the next call would send. It sums to the projected size.
    pub fn tokens_by_kind(&self) -> BTreeMap<Kind, Tokens> {
        let size = &self.activity.size;
        size.makeup.by_kind(&self.chunks, size.step(), size.projected())
    }
}

impl Makeup {
    /// Begins a generation with a prompt of `size`. Returns what its chunks don't explain.
    pub fn open(&mut self, size: Tokens, listed: Listed, scale: f64) -> Tokens {
        let counted = listed.input.times(scale).min(size - listed.fixed);
        let unlisted = size - counted - listed.output;
        *self = Self {
            fixed: self.fixed.min(unlisted),
            reply: listed.output,
            reasoning: Tokens::ZERO,
            counted,
            estimated: listed.input,
        };
        unlisted
    }

    /// Shares out the `growth` that a step led to.
    pub fn grow(&mut self, growth: Tokens, step: Step) {
        let reply = step.reply.min(growth);
        let reasoning = step.reasoning.min(growth - reply);
        let rest = growth - reply - reasoning;
        self.reply += reply;
        self.reasoning += reasoning;
        if step.added > Tokens::ZERO {
            let is_plausible = rest <= step.added.times(MOST_SCALE) + FRAMING;
            self.counted += if is_plausible { rest } else { step.added.times(step.scale) };
            self.estimated += step.added;
        }
    }

    /// Shrinks the conversation evenly, if it has come to more than a prompt of `size` holds.
    pub fn fit(&mut self, size: Tokens, listed: Listed) {
        self.fixed = self.fixed.min(size);
        let conversation = self.input(listed.input) + self.reply + self.reasoning;
        if let Some(share) = (size - self.fixed).share_of(conversation).filter(|share| *share < 1.0) {
            for part in [&mut self.counted, &mut self.reply, &mut self.reasoning] {
                *part = part.times(share);
            }
        }
    }

    /// Chunks that no step measured, such as those that came late, are taken at their word.
    fn input(&self, estimate: Tokens) -> Tokens {
        let measured = estimate.min(self.estimated);
        measured.times(self.counted.share_of(self.estimated).unwrap_or(1.0)) + (estimate - measured)
    }

    /// The next prompt by kind, summing to `projected`.
    fn by_kind(&self, chunks: &Chunks, step: Step, projected: Tokens) -> BTreeMap<Kind, Tokens> {
        let listed = Listed::of(chunks);
        let new = step.added.min(listed.input);
        let input = self.input(listed.input - new) + new.times(step.scale);
        let scale = input.share_of(listed.input).unwrap_or(1.0);

        let mut parts = [Tokens::ZERO; Kind::ALL.len()];
        for (kind, tokens) in chunks.by_kind() {
            parts[kind as usize] +=
                if kind.is_fixed() || kind.is_output() { tokens } else { tokens.times(scale) };
        }
        for (kind, counted) in
            [(Kind::Reply, self.reply + step.reply), (Kind::Reasoning, self.reasoning + step.reasoning)]
        {
            parts[kind as usize] = parts[kind as usize].max(counted);
        }
        let is_split = [Kind::System, Kind::Tools].iter().all(|kind| parts[*kind as usize] > Tokens::ZERO);
        if !is_split {
            parts[Kind::System as usize] += self.fixed - listed.fixed;
        }

        let unexplained = fit_within(&mut parts, projected);
        parts[Kind::Other as usize] += unexplained;
        let mut by_kind = BTreeMap::new();
        by_kind.extend(Kind::ALL.iter().copied().zip(parts).filter(|(_, tokens)| *tokens > Tokens::ZERO));
        by_kind
    }
}

/// Shrinks parts that come to more than `room`, of which the fixed ones are the last to give way. Returns the room left.
fn fit_within(parts: &mut [Tokens; Kind::ALL.len()], mut room: Tokens) -> Tokens {
    let total: Tokens = parts.iter().copied().sum();
    if total <= room {
        return room - total;
    }
    for fixed in [true, false] {
        let group = Kind::ALL.iter().filter(|kind| kind.is_fixed() == fixed).map(|kind| *kind as usize);
        let mut whole: Tokens = group.clone().map(|kind| parts[kind]).sum();
        for kind in group {
            let share = parts[kind].times(room.share_of(whole).unwrap_or(1.0).min(1.0)).min(room);
            (room, whole) = (room - share, whole - parts[kind]);
            parts[kind] = share;
        }
    }
    room
}
