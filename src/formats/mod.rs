//! Bytes into events, and reports into bytes.
//!
//! `codec` has our own records, in JSON and Avro. `transcripts` and `otlp` read what agents already
//! write, and `reader` tells which of these a file holds.

pub mod codec;

#[cfg(feature = "daemon")]
pub mod avro_file;
#[cfg(feature = "daemon")]
pub mod embedding;
#[cfg(feature = "daemon")]
pub mod files;
#[cfg(feature = "daemon")]
pub mod item;
#[cfg(feature = "daemon")]
pub mod otlp;
#[cfg(feature = "daemon")]
pub mod reader;
#[cfg(feature = "daemon")]
pub mod transcripts;
