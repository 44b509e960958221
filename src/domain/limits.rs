//! Bounds on input. Together they keep every state record and report under a broker's 1 MB.

/// One event, with its text.
pub const EVENT_BYTES: usize = 16 << 20;
/// One HTTP request.
pub const REQUEST_BYTES: usize = 32 << 20;
/// Any id or name.
pub const ID_BYTES: usize = 512;
/// Labels on one event, and on one session.
pub const LABELS: usize = 64;
pub const LABEL_KEY_BYTES: usize = 128;
pub const LABEL_VALUE_BYTES: usize = 512;
/// Any one count of tokens.
pub const TOKENS: u64 = 1_000_000_000;
/// Ids in `chunk_ids` or `kept_chunk_ids`.
pub const LISTED_CHUNKS: usize = 16_384;
/// Ids in `derived_from`.
pub const PARENTS: usize = 256;
/// A failed call's `error` is cut to this many characters.
pub const ERROR_CHARS: usize = 200;

/// How many of an agent's latest event ids, and call ids, are remembered.
pub const RESEND_HORIZON: usize = 32;
/// Chunks tracked one by one. Past this, the oldest are folded into totals.
pub const CHUNKS: usize = 4096;
/// Distinct tool names in a session. Later ones are counted together.
pub const TOOLS: usize = 250;
/// The chunk ids in one recommendation, as JSON.
pub const ADVISED_ID_BYTES: usize = 32 << 10;
