//! The `rotwatch` binary, as users meet it. One test binary, because each takes long to link.
//!
//! Tests that need servers are ignored by plain `cargo test`; `scripts/test` runs them.

#[cfg(feature = "embeddings")]
mod embeddings;
mod faults;
mod hook;
mod hub;
mod kafka;
mod offline;
mod recovery;
mod standalone;
mod support;
mod telemetry;
mod trigger;
