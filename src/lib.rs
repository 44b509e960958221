//! Watches the context health of a fleet of LLM agents.
//!
//! Most people run the `rotwatch` command, which is [`run`]. To score events inside your own
//! program, use a [`Scorer`]:
//!
//! ```
//! use std::time::SystemTime;
//! use rotwatch::{Event, Scorer};
//!
//! let mut scorer = Scorer::new("")?;
//! let call = r#"{"type": "llm_call", "agent_id": "coder-7", "model": "claude-sonnet-4", "input_tokens": 171000}"#;
//! let report = scorer.score(&Event::decode(call)?, SystemTime::now())?.expect("every call has a report");
//! assert_eq!(Vec::from_iter(report.triggers()), ["compact_context"]);
//! println!("{}", report.to_json());
//! # Ok::<(), rotwatch::Error>(())
//! ```

#![warn(missing_docs)]

// In the order that an event meets them. A module imports only from its own group and those above.

// The vocabulary.
mod event;
mod labels;
mod limits;
mod report;
mod settings;
mod sketch;
mod units;

// The core: no I/O and no clock.
mod advice;
mod census;
mod context;
mod digest;
mod engine;
mod health;
mod models;
mod policy;

// Bytes and files into events.
mod codec;
mod files;
mod sources;

// The edges.
mod api;
mod clock;
mod config;
#[cfg(feature = "embeddings")]
mod embeddings;
mod finding;
mod follow;
mod history;
mod hub;
mod kafka;
mod local_db;
mod mcp;
mod observe;
mod standalone;
mod trigger;

// Wiring.
mod cli;
mod daemon;
mod doctor;
mod embed;
mod fleet;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

pub use cli::run;
pub use embed::{Error, Event, Report, Scorer};
