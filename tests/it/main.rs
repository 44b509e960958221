//! The `rotwatch` binary, as users meet it. One test binary, because each takes long to link.
//!
//! Tests that need servers are ignored by plain `cargo test`; `scripts/test` runs them.

mod kafka;
mod offline;
mod standalone;
mod support;
