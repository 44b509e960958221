//! Avro in our own schemas. In single-object encoding, `C3 01` and a fingerprint precede the datum.

pub mod confluent;
#[cfg(feature = "daemon")]
pub mod container;
pub(super) mod datum;
#[cfg(test)]
mod version_tests;
mod writer_schema;
#[cfg(all(test, feature = "daemon"))]
mod writer_tests;

use std::sync::LazyLock;

use apache_avro::Schema;
use apache_avro::headers::{HeaderBuilder, RabinFingerprintHeader};
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::writer::datum::GenericDatumWriter;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use writer_schema::WriterSchema;

use super::{BadRecord, ReceivedReport};
use crate::domain::limits;

pub const EVENT_SCHEMA: &str = include_str!("../../../../schemas/avro/event.avsc");
pub const REPORT_SCHEMA: &str = include_str!("../../../../schemas/avro/report.avsc");

/// Each schema that we read without a registry, the current one first. Released ones never change.
const EVENT_SCHEMAS: [&str; 2] = [EVENT_SCHEMA, include_str!("../../../../schemas/avro/v1/event.avsc")];
const REPORT_SCHEMAS: [&str; 2] = [REPORT_SCHEMA, include_str!("../../../../schemas/avro/v1/report.avsc")];

pub static EVENT: LazyLock<Codec> = LazyLock::new(|| Codec::new(EVENT_SCHEMA));
pub static REPORT: LazyLock<Codec> = LazyLock::new(|| Codec::new(REPORT_SCHEMA));

pub static EVENT_VERSIONS: LazyLock<Versions> = LazyLock::new(|| Versions::new(&EVENT_SCHEMAS));
pub static REPORT_VERSIONS: LazyLock<Versions> = LazyLock::new(|| Versions::new(&REPORT_SCHEMAS));

/// Writes one of our current schemas, and reads it straight into our types.
pub struct Codec {
    pub schema: &'static Schema,
    pub header: Vec<u8>,
    reader: GenericDatumReader<'static>,
    writer: GenericDatumWriter<'static>,
}

impl Codec {
    fn new(source: &str) -> Self {
        limit_allocations();
        let schema = &*Box::leak(Box::new(parse(source)));
        let [header, _] = headers(source);
        Self {
            schema,
            header,
            reader: GenericDatumReader::builder(schema).build().expect(VALID),
            writer: GenericDatumWriter::builder(schema).build().expect(VALID),
        }
    }

    pub fn write(&self, mut prefix: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
        self.writer.write_ser(&mut prefix, value).expect("our types match their schemas");
        prefix
    }

    pub fn read<T: DeserializeOwned>(&self, mut datum: &[u8]) -> Result<T, BadRecord> {
        let value = self.reader.read_deser(&mut datum).map_err(invalid)?;
        nothing_follows(datum).map(|()| value)
    }
}

/// The versions of one of our schemas, each with the headers that its single objects may have.
pub struct Versions(Vec<([Vec<u8>; 2], WriterSchema)>);

impl Versions {
    fn new(sources: &[&str]) -> Self {
        let version = |source: &&str| (headers(source), WriterSchema::avro(source, &[]).expect(VALID));
        Self(sources.iter().map(version).collect())
    }

    /// The schema and the datum of a single object.
    pub fn split<'a>(&self, bytes: &'a [u8]) -> Result<(&WriterSchema, &'a [u8]), BadRecord> {
        let found = self.0.iter().find_map(|(headers, schema)| {
            Some((schema, headers.iter().find_map(|header| bytes.strip_prefix(&header[..]))?))
        });
        found.ok_or_else(|| {
            let (found, ours) = (fingerprint(bytes), fingerprint(&self.0[0].0[0]));
            let remedy = "write it with the schema in schemas/avro, or through a schema registry";
            BadRecord::new(format!("unknown Avro schema fingerprint {found} (ours is {ours}): {remedy}"))
        })
    }
}

/// Reads a report whose schema can't be had, if it fits one of ours. Bytes in any other schema
/// won't fit to the end.
pub fn report_in_any_version(datum: &[u8]) -> Option<ReceivedReport> {
    REPORT_VERSIONS.0.iter().find_map(|(_, schema)| schema.report(datum).ok())
}

const VALID: &str = "the embedded schemas are valid";

fn parse(source: &str) -> Schema {
    Schema::parse_str(source).expect(VALID)
}

/// The specification's header, and the one that producers who use the same crate as we do will send.
fn headers(source: &str) -> [Vec<u8>; 2] {
    // The crate's canonical form has {"type":"long"} for a time, where Avro's has "long".
    let plain = source.replace(r#"{"type": "long", "logicalType": "timestamp-millis"}"#, r#""long""#);
    [&plain, source].map(|source| RabinFingerprintHeader::from_schema(&parse(source)).build_header())
}

/// By default a damaged length may ask for 512 MiB. Only the crate's first setting counts.
pub fn limit_allocations() {
    apache_avro::util::max_allocation_bytes(limits::EVENT_BYTES);
}

pub fn invalid(why: impl std::fmt::Display) -> BadRecord {
    BadRecord::new(format!("not valid Avro: {why}"))
}

pub fn nothing_follows(rest: &[u8]) -> Result<(), BadRecord> {
    if rest.is_empty() { Ok(()) } else { Err(invalid(format!("{} bytes follow the datum", rest.len()))) }
}

pub fn hex<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> String {
    let digits = bytes.into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

fn fingerprint(header: &[u8]) -> String {
    hex(header.iter().skip(2).take(8))
}
