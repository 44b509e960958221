//! What it takes to act on a finding, and what acting would gain.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Evidence, Finding};
use crate::domain::limits;
use crate::domain::report::{Action, Signal};
use crate::domain::units::{Tokens, round};
use crate::scoring::context::{Chunk, Context, Tracked};
use crate::scoring::health::{Headline, Health};

/// A remedy is worked out again when the score has moved by this much.
const DRIFT: f64 = 2.0;
/// Among more chunks than this, one that comes or goes moves a gain little, and a trial is slow.
const MANY_CHUNKS: usize = 1000;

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
            Some(position) if remedies[position].key.list_holds(now) => {
                if remedies[position].is_too_long_to_repeat() {
                    remedies.edit()[position].shorten();
                }
                return &remedies[position];
            }
            Some(position) if evidence.context.chunks.iter().len() > MANY_CHUNKS => {
                let Self { gain, key: CacheKey { score, .. }, .. } = remedies[position];
                let listed = work_out(evidence, &Finding { known_gain: Some(gain), ..*finding });
                Self { key: CacheKey { score, ..now }, ..listed }
            }
            _ => work_out(evidence, finding),
        };
        if !is_trigger && remedy.is_too_long_to_repeat() {
            remedy.shorten();
        }
        let remedies = remedies.edit();
        remedies.retain(|remedy| remedy.signal != finding.signal);
        remedies.push(remedy);
        &remedies[remedies.len() - 1]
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
        let ids = ids_that_fit(chunks);
        Self::new(evidence, finding, ids, |ids| {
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
        Self::new(evidence, finding, ids_that_fit(chunks), |_| {
            evidence.health.headline.without(finding.signal)
        })
    }

    fn new(
        evidence: &Evidence,
        finding: &Finding,
        chunks: Vec<String>,
        after: impl FnOnce(&[String]) -> Headline,
    ) -> Self {
        let key = CacheKey::of(evidence, finding);
        let gain =
            finding.known_gain.unwrap_or_else(|| round(after(&chunks).score() - key.score, 1).max(0.0));
        Self {
            signal: finding.signal,
            gain,
            chunks: chunks.into(),
            target: None,
            tool: None,
            key,
            left_out: 0,
        }
    }
}

/// The first ids, as many as keep a report well under a broker's limit.
fn ids_that_fit<'a>(chunks: impl IntoIterator<Item = &'a Chunk>) -> Vec<String> {
    let mut fits = fits_in(limits::ADVISED_ID_BYTES);
    chunks.into_iter().take_while(|chunk| fits(&chunk.id)).map(|chunk| chunk.id.clone()).collect()
}

/// A test of whether the ids that it has been given so far make a JSON list of at most `limit` bytes.
fn fits_in(limit: usize) -> impl FnMut(&str) -> bool {
    // JSON spells a character that it escapes in at most six bytes.
    let json_bytes = |byte: u8| if byte < b' ' || byte == b'"' || byte == b'\\' { 6 } else { 1 };
    let mut bytes = 0;
    move |id| {
        bytes += id.bytes().map(json_bytes).sum::<usize>() + r#""","#.len();
        bytes <= limit
    }
}
