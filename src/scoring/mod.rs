//! Events into reports, with no I/O and no clock.
//!
//! `digest` reduces text to sizes and hashes. `engine` applies each event to its session's `context`,
//! `health` scores that context, and `advice` says what to do about it.

pub mod advice;
pub mod context;
pub mod digest;
pub mod engine;
pub mod fleet_metrics;
pub mod harness;
pub mod health;
pub mod models;
pub mod policy;
pub mod settings;
pub mod what_if;
