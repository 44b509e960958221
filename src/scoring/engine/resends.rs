//! Telling an event that was sent again from a new one.
//!
//! An `event_id` settles it. A call's id alone doesn't, since some servers give every call the same
//! one, so a call is known by its id together with what it says.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::session::Session;
use crate::domain::event::{Body, Event};
use crate::domain::units::{Timestamp, hash};
use crate::scoring::context::ShortHash;

impl Session {
    /// Remembers the event. `stamp` is its timestamp, if that can be believed.
    pub(super) fn is_resend(&mut self, event: &Event, stamp: Option<Timestamp>) -> bool {
        let Self { context, reporting, .. } = self;
        if event.event_id.as_deref().is_some_and(|id| !reporting.seen.insert(ShortHash::of(id))) {
            return true;
        }
        let is_familiar = fingerprint(event).is_some_and(|fingerprint| !reporting.seen.insert(fingerprint));
        let is_late = stamp.is_some_and(|at| at < context.now());
        let is_bare = stamp.is_none() && event.event_id.is_none();
        match &event.body {
            Body::LlmCall(call) => {
                let ledger = &context.activity.ledger;
                // A copy of a recent call goes on to the ledger if it may have something to add.
                if let Some(original) = ledger.original(call) {
                    let adds =
                        !is_familiar || original.is_outgrown || (original.is_latest && !reporting.resending);
                    reporting.resending |= !adds;
                    return !adds;
                }
                // Every refusal looks the same, so only the calls before it show it to be a resend.
                let is_told_apart = !is_bare || (call.error.is_some() && !reporting.resending);
                let may_recur = (reporting.reopened || ledger.is_reused(call)) && !is_late && is_told_apart;
                reporting.resending = is_familiar && !may_recur;
                reporting.resending
            }
            _ if !is_familiar => false,
            _ if reporting.resending => true,
            Body::ToolCall(call) => is_late || (is_bare && !context.may_reuse_id(call)),
            _ => stamp.is_some() && event.event_id.is_none(),
        }
    }
}

/// What a resend of a call or a compaction has in common with the original, whatever its `event_id`.
fn fingerprint(event: &Event) -> Option<ShortHash> {
    let (id, facts) = match &event.body {
        Body::LlmCall(call) => {
            (call.call_id.as_deref()?, [1, call.usage.input_tokens.0, call.error.is_some().into(), 0])
        }
        Body::ToolCall(call) => {
            let [arguments, result] =
                [call.arguments_hash, call.result_hash].map(|hash| hash.map_or(0, |hash| hash.0));
            (call.call_id.as_deref()?, [2, call.result_tokens.0, arguments, result])
        }
        Body::Compacted(compacted) => {
            let at = event.timestamp.unwrap_or_default().0 as u64;
            let id = compacted.recommendation_id.as_deref().unwrap_or_default();
            (id, [3, compacted.tokens_after.unwrap_or_default().0, at, 0])
        }
        _ => return None,
    };
    let facts = facts.map(u64::to_le_bytes);
    Some(xxh3_64_with_seed(facts.as_flattened(), hash(id)).into())
}
