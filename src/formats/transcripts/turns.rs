//! What each turn of a conversation added, so that a rewind can take back just the abandoned ones.

use crate::domain::event::Body;
use crate::domain::limits;
use crate::domain::units::Tokens;

/// One agent's turns since its last compaction, oldest first.
#[derive(Default)]
pub struct Turns(Vec<Turn>);

#[derive(Default)]
struct Turn {
    /// The number of the record that began it.
    began: usize,
    chunk_ids: Vec<String>,
    /// What the turn added before its first call.
    opening: Tokens,
    /// The context before the turn: its first call, less the opening.
    size_before: Option<Tokens>,
}

impl Turns {
    pub fn begin(&mut self, record: usize) {
        self.0.push(Turn { began: record, ..Turn::default() });
    }

    /// Takes each of the agent's events.
    pub fn follow(&mut self, body: &Body) {
        let Some(turn) = self.0.last_mut() else { return };
        match body {
            Body::Compacted(_) => self.0.clear(),
            Body::ToolCall(call) => turn.chunk_ids.extend(call.call_id.clone()),
            Body::Chunk(chunk) => {
                turn.chunk_ids.push(chunk.chunk_id.clone());
                turn.opening += chunk.tokens;
            }
            Body::LlmCall(call) if call.gives_size() => {
                turn.size_before.get_or_insert(call.usage.input_tokens - turn.opening);
            }
            _ => {}
        }
    }

    /// How many turns began after a record.
    pub fn since(&self, record: usize) -> usize {
        self.0.len() - self.0.partition_point(|turn| turn.began <= record)
    }

    /// The event that takes back the last `count` turns, if there are any.
    pub fn abandon(&mut self, count: usize) -> Option<Body> {
        let abandoned = self.0.split_off(self.0.len().saturating_sub(count));
        let tokens_after = abandoned.iter().find_map(|turn| turn.size_before);
        let mut chunk_ids = Vec::from_iter(abandoned.into_iter().flat_map(|turn| turn.chunk_ids));
        chunk_ids.drain(..chunk_ids.len().saturating_sub(limits::LISTED_CHUNKS));
        (!chunk_ids.is_empty()).then_some(Body::ChunksRemoved { chunk_ids, tokens_after })
    }
}
