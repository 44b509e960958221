//! Watches the context health of a fleet of LLM agents.
//!
//! Most people run the `rotwatch` command, which is `run`. To score events inside your own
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
// Much of the core is there for the daemon, whose build still finds any dead code.
#![cfg_attr(not(feature = "daemon"), allow(dead_code, unused_imports))]

// Each module uses only those above it.

mod domain;

mod scoring;

mod formats;

mod library;

#[cfg(feature = "daemon")]
mod config;

#[cfg(feature = "daemon")]
mod observe;

#[cfg(feature = "daemon")]
mod kafka;

#[cfg(feature = "daemon")]
mod store;

#[cfg(feature = "daemon")]
mod http;

#[cfg(feature = "daemon")]
mod runtime;

#[cfg(feature = "daemon")]
mod cli;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

#[cfg(feature = "daemon")]
pub use cli::run;
pub use library::{Error, Event, Report, Scorer};
