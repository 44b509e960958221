//! The `rotwatch` binary, as users meet it. One test binary, because each takes long to link.
//!
//! Tests that need servers are ignored by plain `cargo test`; `scripts/test` runs them.

mod access;
mod advice;
mod analytics;
mod api;
mod avro;
mod backlog;
mod bounds;
mod doctor;
#[cfg(feature = "embeddings")]
mod embeddings;
mod faults;
mod fleet;
mod follow;
mod forget;
mod hook;
mod hub;
mod kafka;
mod mcp;
mod offline;
mod otlp;
mod readme;
mod recovery;
mod reload;
mod report;
mod saved;
mod security;
mod settings;
mod site;
mod standalone;
mod support;
mod telemetry;
mod third_party;
mod trigger;
mod upgrades;
