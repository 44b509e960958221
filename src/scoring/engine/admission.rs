//! What a daemon does around each event: it keeps sessions within their limits, and outlives a panic.

use std::iter::Sum;
use std::ops::{Add, Sub};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::key::SessionKey;
use super::sessions::CHUNK_MEMORY;
use super::{Applied, Engine, Refusal};
use crate::domain::event::{Body, Event};
use crate::domain::units::Timestamp;

/// The shares of the memory limit past which new sessions, and then new chunks, are refused. What is
/// left goes to model calls, since overflow advice needs nothing else.
const SESSIONS_PERCENT: usize = 75;
const CHUNKS_PERCENT: usize = 90;

/// What sessions take up, or may.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Load {
    pub sessions: usize,
    pub bytes: usize,
}

/// The load of all the engines that share a limit.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub used: Load,
    pub limit: Load,
}

impl Load {
    #[cfg(test)]
    pub const UNLIMITED: Self = Self { sessions: usize::MAX, bytes: usize::MAX };

    pub fn shared_by(self, workers: usize) -> Self {
        Self { sessions: self.sessions.div_ceil(workers), bytes: self.bytes / workers }
    }
}

impl Add for Load {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { sessions: self.sessions + other.sessions, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Load {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self { sessions: self.sessions - other.sessions, bytes: self.bytes - other.bytes }
    }
}

impl Sum for Load {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

impl Engine {
    /// The bytes are an estimate, which catches up with each session when its changes are taken.
    pub fn load(&self) -> Load {
        Load { sessions: self.sessions.len(), bytes: self.sessions.memory() + self.unstored * CHUNK_MEMORY }
    }

    /// `apply`, within limits. After `Refusal::Panicked` a session may be half changed, so the caller must
    /// restore the engine from storage and go on from there without this event. That way no event pays for a copy.
    pub fn admit(&mut self, event: &Event, arrival: Timestamp, room: Room) -> Result<Applied, Refusal> {
        let is_past = |percent: usize| room.used.bytes >= room.limit.bytes / 100 * percent;
        let is_new = || !self.sessions.contains(SessionKey::of(&event.agent_id, event.session_id.as_deref()));
        let lacks_memory = match event.body {
            Body::RecommendationResult { .. } => false,
            _ if !is_past(SESSIONS_PERCENT) => false,
            _ if is_new() => true,
            Body::SessionEnded { .. } | Body::Compacted(_) | Body::ChunksRemoved { .. } => false,
            Body::Chunk(_) | Body::ToolCall(_) => is_past(CHUNKS_PERCENT),
            _ => is_past(100),
        };
        if lacks_memory {
            return Err(Refusal::Memory);
        }
        let apply = AssertUnwindSafe(|| self.apply(event, arrival, room.used.sessions < room.limit.sessions));
        catch_unwind(apply).unwrap_or_else(|panic| {
            let message =
                panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
            Err(Refusal::Panicked(message.unwrap_or("no message").to_owned()))
        })
    }
}
