//! Confluent's framing: the id that a Schema Registry gave the writer's schema, then the datum.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use crate::formats::codec::{avro, json};
use std::fmt;

/// Newer clients may put the id in this header, and leave the datum bare.
pub const ID_HEADER: &str = "__value_schema_id";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum SchemaId {
    Number(u32),
    Guid([u8; 16]),
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Guid(bytes) => bytes.iter().enumerate().try_for_each(|(at, byte)| {
                write!(f, "{}{byte:02x}", if matches!(at, 4 | 6 | 8 | 10) { "-" } else { "" })
            }),
        }
    }
}

/// The id and the datum, if the value is in this framing.
pub fn split(value: &[u8]) -> Option<(SchemaId, &[u8])> {
    match value.split_first()? {
        (0, rest) => {
            rest.split_first_chunk().map(|(id, datum)| (SchemaId::Number(u32::from_be_bytes(*id)), datum))
        }
        (1, rest) => rest.split_first_chunk().map(|(id, datum)| (SchemaId::Guid(*id), datum)),
        _ => None,
    }
}

pub fn prefix(id: u32) -> Vec<u8> {
    [&[0], &id.to_be_bytes()[..]].concat()
}

/// Moves an id from its header to the front of the value, which can then be read, or be set aside
/// and sent again, by itself.
pub fn with_id<'a>(header: Option<&[u8]>, value: &'a [u8]) -> Cow<'a, [u8]> {
    // Stream processors copy headers to records that they have encoded anew. A datum that starts
    // with a double may start with any byte, so more than the first must fit.
    let speaks_for_itself = || match value {
        [b'{', ..] => json::parse::<IgnoredAny>(value).is_ok(),
        _ => [&avro::EVENT_VERSIONS, &avro::REPORT_VERSIONS]
            .iter()
            .any(|versions| value.starts_with(&[0xc3, 0x01]) && versions.split(value).is_ok()),
    };
    match header.filter(|header| matches!(split(header), Some((_, [])))) {
        Some(header) if !speaks_for_itself() => [header, value].concat().into(),
        _ => value.into(),
    }
}
