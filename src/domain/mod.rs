//! The types that every layer shares: events in, reports out, and the units and limits of both.

pub mod cost;
pub mod event;
pub mod file_key;
pub mod labels;
pub mod limits;
pub mod report;
pub mod sketch;
mod string_enum;
pub mod units;

pub(crate) use string_enum::string_enum;
