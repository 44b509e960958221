//! What it takes to act on a finding, and what acting would gain.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Evidence, Finding};
use crate::domain::limits::{self, fits_in};
use crate::domain::report::{Action, Signal};
use crate::domain::units::{Tokens, round};
use crate::scoring::context::{Chunk, Context, Tracked};
use crate::scoring::health::{Headline, Health};

/// A remedy is worked out again when the score has moved by this much.
const DRIFT: f64 = 2.0;
/// Among more chunks than this, one that comes or goes moves a gain little, and a trial is slow.
const MANY_CHUNKS: usize = 1000;
/// Among that many, advice that stands looks at them all again only once one in this many has changed.
const RELIST_EVERY: usize = 32;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Remedy {
    pub signal: Signal,
    pub gain: f64,
    pub chunks: Arc<[String]>,
    pub target: Option<Tokens>,
    pub tool: Option<String>,
    key: CacheKey,
    /// The ids cut from the end of `chunks` since the trigger, which had them all.
    #[serde(default)]
    pub left_out: u32,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct CacheKey {
    action: Action,
    /// When the chunks were listed.
    tokens: Tokens,
    revision: u32,
    /// When the gain was worked out.
    score: f64,
}

impl CacheKey {
    fn of(evidence: &Evidence, finding: &Finding) -> Self {
        Self {
            action: finding.action,
            tokens: finding.tokens,
            revision: evidence.context.chunks.meta.revision,
            score: evidence.health.headline.score(),
        }
    }

    fn gain_holds(self, now: Self) -> bool {
        self.action == now.action && (self.score - now.score).abs() < DRIFT
    }

    fn list_holds(self, now: Self) -> bool {
        (self.tokens, self.revision) == (now.tokens, now.revision)
    }

    fn list_nearly_holds(self, now: Self, chunks: usize) -> bool {
        let changes = now.revision.wrapping_sub(self.revision) as usize;
        changes < chunks / RELIST_EVERY
            && self.tokens.0.abs_diff(now.tokens.0) <= self.tokens.0 / RELIST_EVERY as u64
    }
}

/// What still holds of an earlier remedy, and so needn't be worked out again.
#[derive(Debug, Clone, Copy, Default)]
pub struct Known {
    gain: Option<f64>,
    left_out: Option<u32>,
}

/// Whether an action's chunks go in `evict`, not `chunk_ids`.
pub fn drops_chunks(action: Action) -> bool {
    use Action::*;
    matches!(action, EvictChunks | TruncateContext | PlanCompaction | CompactContext)
}

impl Remedy {
    pub(super) fn cached<'a>(
        remedies: &'a mut Tracked<Vec<Self>>,
        evidence: &Evidence,
        finding: &Finding,
        is_trigger: bool,
        work_out: fn(&Evidence, &Finding) -> Self,
    ) -> &'a Self {
        let now = CacheKey::of(evidence, finding);
        let usable = |remedy: &Self| remedy.signal == finding.signal && remedy.key.gain_holds(now);
        let mut remedy = match remedies.iter().position(usable).filter(|_| !is_trigger) {
            Some(position) => {
                if remedies[position].is_too_long_to_repeat() {
                    remedies.edit()[position].shorten();
                }
                match remedies[position].revised(evidence, finding, work_out) {
                    Some(revised) => revised,
                    None => return &remedies[position],
                }
            }
            None => work_out(evidence, finding),
        };
        if !is_trigger && remedy.is_too_long_to_repeat() {
            remedy.shorten();
        }
        let remedies = remedies.edit();
        remedies.retain(|remedy| remedy.signal != finding.signal);
        remedies.push(remedy);
        &remedies[remedies.len() - 1]
    }

    /// Brings a remedy whose gain holds up to date with the chunks. None if it is so already.
    fn revised(
        &self,
        evidence: &Evidence,
        finding: &Finding,
        work_out: fn(&Evidence, &Finding) -> Self,
    ) -> Option<Self> {
        let (now, chunks) = (CacheKey::of(evidence, finding), &evidence.context.chunks);
        if chunks.iter().len() <= MANY_CHUNKS {
            return (!self.key.list_holds(now)).then(|| work_out(evidence, finding));
        }
        let with = |left_out| {
            work_out(evidence, &Finding { known: Known { gain: Some(self.gain), left_out }, ..*finding })
        };
        if self.key.list_nearly_holds(now, chunks.iter().len()) {
            // Where tokens are at fault, each id must still be of a chunk that is. Only the count of the rest may lag.
            if finding.tokens > Tokens::ZERO {
                let first = with(Some(self.left_out));
                let is_news = (&first.chunks, first.left_out) != (&self.chunks, self.left_out);
                return is_news.then_some(Self { key: self.key, ..first });
            }
            // Any other list is a selection, which is as good without the chunks that have gone.
            let left = Vec::from_iter(self.chunks.iter().filter(|id| chunks.find(id).is_some()));
            if left.len() == self.chunks.len() {
                return None;
            } else if !left.is_empty() {
                return Some(Self { chunks: left.into_iter().cloned().collect(), ..self.clone() });
            }
        }
        Some(Self { key: CacheKey { score: self.key.score, ..now }, ..with(None) })
    }

    /// With those that a report leaves out.
    pub(super) fn chunk_count(&self) -> u64 {
        self.chunks.len() as u64 + u64::from(self.left_out)
    }

    fn is_too_long_to_repeat(&self) -> bool {
        !self.chunks.iter().map(String::as_str).all(fits_in(limits::REPEATED_ID_BYTES))
    }

    fn shorten(&mut self) {
        let mut fits = fits_in(limits::REPEATED_ID_BYTES);
        let kept = self.chunks.iter().take_while(|id| fits(id)).count();
        self.left_out += (self.chunks.len() - kept) as u32;
        self.chunks = self.chunks[..kept].into();
    }

    /// A remedy that is tried out: `act` does to a copy of the context what the advice asks for.
    pub(super) fn tried<'a>(
        evidence: &Evidence,
        finding: &Finding,
        chunks: impl IntoIterator<Item = &'a Chunk>,
        act: impl FnOnce(&mut Context, &[String]),
    ) -> Self {
        Self::new(evidence, finding, chunks, |ids| {
            let mut context = evidence.context.clone();
            act(&mut context, ids);
            context.settle(evidence.params.scoring);
            Health::of(&context, evidence.params).headline
        })
    }

    pub(super) fn evicting<'a>(
        evidence: &Evidence,
        finding: &Finding,
        chunks: impl IntoIterator<Item = &'a Chunk>,
    ) -> Self {
        let droppable = chunks.into_iter().filter(|chunk| !chunk.kind.is_pinned());
        Self::tried(evidence, finding, droppable, |context, ids| {
            context.remove(ids, context.now(), evidence.params.scoring)
        })
    }

    /// A remedy that lies in the agent's behaviour, and ends its signal.
    pub(super) fn ending<'a>(
        evidence: &Evidence,
        finding: &Finding,
        chunks: impl IntoIterator<Item = &'a Chunk>,
    ) -> Self {
        Self::new(evidence, finding, chunks, |_| evidence.health.headline.without(finding.signal))
    }

    fn new<'a>(
        evidence: &Evidence,
        finding: &Finding,
        chunks: impl IntoIterator<Item = &'a Chunk>,
        after: impl FnOnce(&[String]) -> Headline,
    ) -> Self {
        let (key, known) = (CacheKey::of(evidence, finding), finding.known);
        // The first ids, as many as keep a report well under a broker's limit.
        let mut fits = fits_in(limits::ADVISED_ID_BYTES);
        let mut ids = chunks.into_iter().map(|chunk| chunk.id.as_str()).take_while(|id| fits(id)).peekable();
        // A trial needs them all, and a report only those that it repeats.
        let mut is_repeated = fits_in(limits::REPEATED_ID_BYTES);
        let wanted = std::iter::from_fn(|| ids.next_if(|id| known.gain.is_none() || is_repeated(id)));
        let chunks: Arc<[String]> = wanted.map(str::to_owned).collect();
        let left_out = match known.left_out {
            Some(earlier) if ids.peek().is_some() => earlier.max(1),
            _ => ids.count() as u32,
        };
        let gain = known.gain.unwrap_or_else(|| round(after(&chunks).score() - key.score, 1).max(0.0));
        Self { signal: finding.signal, gain, chunks, target: None, tool: None, key, left_out }
    }
}
