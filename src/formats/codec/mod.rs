//! Events and reports as bytes: JSON, or Avro as a single object or in Confluent's framing.

pub mod avro;
mod failure;
mod fields;
pub mod json;
pub mod json_stream;
mod loose;
mod printer;
mod received;
#[cfg(test)]
mod tests;
pub mod usage;
mod value;
#[cfg(feature = "daemon")]
pub mod zstd;

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use avro::confluent::{self, SchemaId};
pub use avro::{EVENT_SCHEMA, REPORT_SCHEMA, WriterSchema};
pub use failure::{call_error, failed_call};
pub use received::{Advice, ReceivedReport};
pub use value::Field;

use crate::domain::event::Event;
use crate::domain::limits;
use crate::domain::report::Report;
use crate::scoring::digest::Embedder;
use fields::Fields;

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[cfg_attr(feature = "daemon", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Json,
    Avro,
    // Avro, after the id that a registry gave our schema.
    #[serde(skip)]
    #[cfg_attr(feature = "daemon", value(skip))]
    Registered(u32),
}

/// Why a record can't be read.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{}{problem}", field.as_ref().map(|field| format!("{field}: ")).unwrap_or_default())]
pub struct BadRecord {
    pub field: Option<String>,
    pub problem: String,
}

impl BadRecord {
    pub fn new(problem: impl ToString) -> Self {
        Self { field: None, problem: problem.to_string() }
    }

    pub fn at(field: impl Into<String>, problem: impl ToString) -> Self {
        Self { field: Some(field.into()), problem: problem.to_string() }
    }
}

/// Reads one event, telling the encoding from its first bytes.
pub fn decode_event(bytes: &[u8]) -> Result<Event, BadRecord> {
    decode_event_with(bytes, None, None)
}

/// `schema` is the one that the record names, if there is a registry to ask.
pub fn decode_event_with(
    bytes: &[u8],
    schema: Option<&WriterSchema>,
    embedder: Option<&Embedder>,
) -> Result<Event, BadRecord> {
    match (bytes, confluent::split(bytes)) {
        ([0xc3, 0x01, ..], _) => {
            let (schema, datum) = avro::EVENT_VERSIONS.split(within_limit(bytes)?)?;
            schema.event(datum, embedder)
        }
        (_, Some((id, datum))) => {
            schema.ok_or_else(|| no_registry(id))?.event(within_limit(datum)?, embedder)
        }
        (_, None) => decode_json_event(bytes, embedder),
    }
}

fn no_registry(id: SchemaId) -> BadRecord {
    BadRecord::new(format!("it is in Schema Registry framing, with id {id}: set schema_registry.url"))
}

pub fn decode_json_event(bytes: &[u8], embedder: Option<&Embedder>) -> Result<Event, BadRecord> {
    let bytes = &json::as_utf8(within_limit(bytes)?);
    match bytes.trim_ascii_start() {
        [] => Err(BadRecord::new("the record is empty")),
        [b'{', ..] => {
            json::parse_with(bytes, |bytes| Ok(serde_json::from_slice::<Fields>(bytes)?.event(embedder)))?
        }
        _ => Err(BadRecord::new("expected a JSON object")),
    }
}

/// For fields that were never text. They meet the same checks.
pub fn event_from_value(fields: &Value, embedder: Option<&Embedder>) -> Result<Event, BadRecord> {
    Fields::deserialize(fields).map_err(BadRecord::new)?.event(embedder)
}

fn within_limit(bytes: &[u8]) -> Result<&[u8], BadRecord> {
    let (size, limit) = (bytes.len(), limits::EVENT_BYTES);
    if size > limit {
        return Err(BadRecord::new(format!("the event has {size} bytes, and the limit is {limit}")));
    }
    Ok(bytes)
}

/// Keeps the fields and words that a later release has added.
pub fn receive_report(bytes: &[u8], schema: Option<&WriterSchema>) -> Result<ReceivedReport, BadRecord> {
    match (bytes, confluent::split(bytes), schema) {
        ([0xc3, 0x01, ..], ..) => {
            let (schema, datum) = avro::REPORT_VERSIONS.split(bytes)?;
            schema.report(datum)
        }
        (_, Some((_, datum)), Some(schema)) => schema.report(datum),
        // A reader that wasn't told of the registry must not lose triggers.
        (_, Some((id, datum)), None) => avro::report_in_any_version(datum).ok_or_else(|| no_registry(id)),
        (_, None, _) => ReceivedReport::from_json(bytes),
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn decode_report_with(bytes: &[u8], schema: Option<&WriterSchema>) -> Result<Report, BadRecord> {
    json::parse(receive_report(bytes, schema)?.json().as_bytes())
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn decode_report(bytes: &[u8]) -> Result<Report, BadRecord> {
    decode_report_with(bytes, None)
}

impl Encoding {
    pub fn event(self, event: &Event) -> Vec<u8> {
        self.write(&avro::EVENT, event)
    }

    pub fn report(self, report: &Report) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(2048);
        self.append_report(report, &mut bytes);
        bytes
    }

    pub fn append_report(self, report: &Report, bytes: &mut Vec<u8>) {
        match self {
            Self::Json => printer::print(report, bytes),
            _ => bytes.extend(self.write(&avro::REPORT, report)),
        }
    }

    fn write(self, codec: &LazyLock<avro::Codec>, value: &impl Serialize) -> Vec<u8> {
        match self {
            Self::Json => json::print(value).into_bytes(),
            Self::Avro => codec.write(codec.header.clone(), value),
            Self::Registered(id) => codec.write(confluent::prefix(id), value),
        }
    }
}
