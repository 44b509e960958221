//! The wall clock, which only the edges read.

use crate::domain::units::Timestamp;

pub fn now() -> Timestamp {
    Timestamp(jiff::Timestamp::now().as_millisecond())
}
