//! What a session is found and stored by.

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_128;

/// Stands for the pair (`agent_id`, `session_id`).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey(pub(super) [u8; 16]);

impl SessionKey {
    pub fn of(agent_id: &str, session_id: Option<&str>) -> Self {
        let mut pair = SmallVec::<[u8; 256]>::from_slice(agent_id.as_bytes());
        // No UTF-8 has this byte, so no two pairs run together.
        pair.push(0xff);
        pair.extend_from_slice(session_id.unwrap_or_default().as_bytes());
        Self(xxh3_128(&pair).to_be_bytes())
    }

    pub fn short(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }
}
