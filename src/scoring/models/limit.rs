//! The size that an agent can really reach, which is often less than its model's window.

use serde::{Deserialize, Serialize};

use crate::domain::event::LlmCall;
use crate::domain::labels::Labels;
use crate::domain::report::LimitSource;
use crate::domain::units::Tokens;
use crate::scoring::harness::{self, Harness};

/// A harness decides from its own estimate, so a call may pass its threshold by this factor.
const OVERSHOOT: f64 = 1.03;
/// Two compactions within this factor of each other were at one threshold.
const ALIKE: f64 = 1.1;
/// A prompt and a reserve that come to this share of the window may have been fitted to it.
const SNUG: f64 = 0.98;

/// What a session has shown of its limit.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct LimitClues {
    /// Only a harness that is in the table.
    harness: Option<String>,
    pub harness_version: Option<String>,
    reserved: Option<Tokens>,
    /// The limit that a refusal named.
    pub refused_at: Option<Tokens>,
    compacts_at: Option<Tokens>,
    /// A compaction that nothing asked for, which may have been at a threshold or by chance.
    compacted_once_at: Option<Tokens>,
    cut_at: Option<Tokens>,
}

/// Something that happened to a context, and that shows where its limit is.
#[derive(Debug, Clone, Copy)]
pub enum Lesson {
    /// The agent compacted unprompted, after a call of `sent` tokens, having grown to `reached`.
    Compacted { sent: Tokens, reached: Tokens, forced: bool },
    /// The server cuts prompts to this size.
    Cut(Tokens),
    /// A count of this size was a spike, and disproves nothing.
    Spike(Tokens),
}

impl LimitClues {
    pub fn harness(&self) -> Option<&'static Harness> {
        Harness::find(self.harness.as_deref()?)
    }

    /// What still holds under another model.
    pub fn for_another_model(&self) -> Self {
        Self {
            harness: self.harness.clone(),
            harness_version: self.harness_version.clone(),
            ..Self::default()
        }
    }

    /// These clues with the harness that `labels` name, if that is news.
    pub fn labelled(&self, labels: &Labels) -> Option<Self> {
        let (name, version) = (labels.get(harness::NAME_LABEL)?, labels.get(harness::VERSION_LABEL));
        let is_news = self.harness.as_deref() != Some(name) || self.harness_version.as_deref() != version;
        (is_news && Harness::find(name).is_some()).then(|| Self {
            harness: Some(name.to_owned()),
            harness_version: version.map(str::to_owned),
            ..self.clone()
        })
    }

    /// These clues with the output that `call` reserves, if that is news.
    pub fn reserving(&self, call: &LlmCall, window: Tokens) -> Option<Self> {
        if call.max_output_tokens == self.reserved || !call.gives_size() {
            return None;
        }
        // Some clients ask for whatever is left, which takes nothing from the prompt. A setting is round.
        let is_what_is_left = |reserved: &Tokens| {
            call.usage.input_tokens + *reserved >= window.times(SNUG)
                && ![1000, 1024].iter().any(|unit| reserved.0.is_multiple_of(*unit))
        };
        let reserved = call.max_output_tokens.filter(|reserved| !is_what_is_left(reserved));
        (reserved != self.reserved).then(|| Self { reserved, ..self.clone() })
    }

    /// Returns the limit that the compaction shows, if it shows one. `limit` is the one believed so far.
    pub fn compacted(
        &mut self,
        sent: Tokens,
        reached: Tokens,
        forced: bool,
        limit: Tokens,
    ) -> Option<Tokens> {
        // The threshold lies between the two sizes, and one large result may have gone far past it.
        let bears_out = (sent.times(1.0 / OVERSHOOT)..=reached.times(OVERSHOOT)).contains(&limit);
        let at = if bears_out { limit } else { reached.min(sent.times(ALIKE)) };
        let earlier = self.compacted_once_at.replace(at);
        let again = earlier.filter(|earlier| at.max(*earlier) <= at.min(*earlier).times(ALIKE));
        self.compacts_at = Some(if forced { at } else { at.min(again?) });
        self.compacts_at
    }

    pub fn cut(&mut self, at: Tokens) {
        self.cut_at = Some(at);
    }

    fn harness_threshold(&self, window: Tokens) -> Option<Tokens> {
        self.harness()?.compacts_at(self.harness_version.as_deref(), window)
    }

    /// Whether the harness would have compacted before a call of `size`, had it this `window`.
    pub fn is_past_harness(&self, window: Tokens, size: Tokens) -> bool {
        self.harness_threshold(window).is_some_and(|threshold| size > threshold.times(OVERSHOOT))
    }

    /// The lowest limit under `window` that a successful call of `disproof` tokens leaves standing.
    pub fn lowest(&self, window: Window, disproof: Tokens) -> Option<(Tokens, LimitSource)> {
        let refusal = self.refused_at.filter(|at| *at < window.tokens && disproof <= *at);
        let served = refusal.unwrap_or(window.tokens);
        let reserved = self.reserved.filter(|reserved| window.is_shared && *reserved < served);
        let worked_out = |limit: Option<Tokens>| limit.filter(|_| !window.is_outright);
        // Of equal limits the first is named, so what was seen comes before what is expected.
        let limits = [
            (self.cut_at, LimitSource::Truncation),
            (worked_out(self.compacts_at), LimitSource::Compaction),
            (worked_out(self.harness_threshold(served)), LimitSource::Harness),
            (reserved.map(|reserved| served - reserved), LimitSource::ReservedOutput),
            (refusal, LimitSource::Refusal),
        ];
        let stands = |limit: Tokens| limit < window.tokens && disproof <= limit.times(OVERSHOOT);
        let standing =
            limits.into_iter().filter_map(|(limit, source)| Some((limit.filter(|at| stands(*at))?, source)));
        standing.min_by_key(|(limit, _)| *limit)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Window {
    pub tokens: Tokens,
    /// Whether the reply has to fit in it too.
    pub is_shared: bool,
    /// Whether a person gave it, in which case only the provider can lower it.
    pub is_outright: bool,
}
