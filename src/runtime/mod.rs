//! The long-running processes, each of which joins the layers below it.

pub mod daemon;
#[cfg(feature = "embeddings")]
pub mod embeddings;
pub mod follow;
pub mod history;
mod memory;
pub mod reload;
pub mod sent_log;
pub mod standalone;
pub mod trigger;
