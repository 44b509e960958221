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
/// Paths in `files_read`, and in `files_written`.
pub const FILES: usize = 32;

/// A resend is known among at least this many of a session's latest events.
pub const RESEND_HORIZON: usize = 10_000;
/// The name that all past a limit on names share.
pub const OTHER: &str = "(other)";
/// A copy of a model call can raise its counts while it is among this many of the latest.
pub const REVISABLE_CALLS: usize = 32;
/// Clocks that differ by no more than this are both taken to be right.
pub const CLOCK_SKEW_SECONDS: u32 = 60;
/// A session that hasn't ended is live for this long after it was seen.
pub const LIVE_SECONDS: u32 = 15 * 60;
/// No agent pauses for longer, so a larger leap in time is a wrong clock.
pub const LONGEST_PAUSE_SECONDS: u32 = 365 * 86_400;
/// Chunks tracked one by one. Past this, the oldest are folded into totals.
pub const CHUNKS: usize = 4096;
/// Distinct tool names in a session. Later ones are counted together.
pub const TOOLS: usize = 250;
/// The chunk ids in one recommendation, as JSON.
pub const ADVISED_ID_BYTES: usize = 32 << 10;
/// The same when it isn't a trigger, since every report repeats it for as long as it holds.
pub const REPEATED_ID_BYTES: usize = 512;
/// The names in one table of totals by tool, as JSON. All fit if none has over 128 bytes.
pub const TOOL_NAME_BYTES: usize = 32 << 10;

/// A test of whether the ids that it has been given so far make a JSON list of at most `limit` bytes.
pub fn fits_in(limit: usize) -> impl FnMut(&str) -> bool {
    let mut bytes = 0;
    move |id| {
        // JSON spells a character that it escapes in at most six bytes.
        let escaped = id.bytes().map(|byte| u16::from((byte < b' ') | (byte == b'"') | (byte == b'\\')));
        bytes += id.len() + 5 * usize::from(escaped.sum::<u16>()) + r#""","#.len();
        bytes <= limit
    }
}
