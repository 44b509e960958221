//! The chunks that a context holds, for formats that say which of their messages outlast a compaction.

use super::transcript::{Content, Transcript};
use crate::domain::event::{Body, Compacted, Kind, ToolCall};
use crate::domain::limits;

/// Each chunk's id, oldest first, with whatever its format knows it by.
#[derive(Default)]
pub struct Held<K>(Vec<(K, String)>);

impl<K> Held<K> {
    pub fn say(&mut self, key: K, id: String, kind: Kind, content: &Content, out: &mut Transcript) {
        if let Some(chunk) = out.chunk(id.clone(), kind, content) {
            self.0.push((key, id));
            out.emit(chunk);
        }
    }

    pub fn answer(&mut self, key: K, call: ToolCall, out: &mut Transcript) {
        self.0.extend(call.call_id.clone().map(|id| (key, id)));
        out.emit(Body::ToolCall(call));
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.iter().map(|(key, _)| key)
    }

    /// Gives the ids of those that don't stay, and emits nothing.
    pub fn forget(&mut self, stays: impl Fn(&K) -> bool) -> Vec<String> {
        self.0.extract_if(.., |(key, _)| !stays(key)).map(|(_, id)| id).collect()
    }

    pub fn remove(&mut self, stays: impl Fn(&K) -> bool, out: &mut Transcript) {
        for gone in self.forget(stays).chunks(limits::LISTED_CHUNKS) {
            out.emit(Body::ChunksRemoved { chunk_ids: gone.to_vec(), tokens_after: None });
        }
    }

    /// `forced` is whether the agent had to, if the file says.
    pub fn compact(&mut self, stays: impl Fn(&K) -> bool, forced: Option<bool>, out: &mut Transcript) {
        self.forget(stays);
        let newest = &self.0[self.0.len().saturating_sub(limits::LISTED_CHUNKS)..];
        let kept_chunk_ids = Some(newest.iter().map(|(_, id)| id.clone()).collect());
        out.emit(Body::Compacted(Compacted { kept_chunk_ids, forced, ..Compacted::default() }));
    }
}
