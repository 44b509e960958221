//! Avro in our own schemas. In single-object encoding, `C3 01` and a fingerprint precede the datum.

pub mod confluent;
#[cfg(feature = "daemon")]
pub mod container;
pub(super) mod datum;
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

use super::BadRecord;
use crate::domain::limits;

pub const EVENT_SCHEMA: &str = include_str!("../../../../schemas/avro/event.avsc");
pub const REPORT_SCHEMA: &str = include_str!("../../../../schemas/avro/report.avsc");

pub static EVENT: LazyLock<Codec> = LazyLock::new(|| Codec::new(EVENT_SCHEMA));
pub static REPORT: LazyLock<Codec> = LazyLock::new(|| Codec::new(REPORT_SCHEMA));

pub struct Codec {
    pub schema: &'static Schema,
    pub header: Vec<u8>,
    /// What producers that use the same crate as we do will send.
    crate_header: Vec<u8>,
    reader: GenericDatumReader<'static>,
    writer: GenericDatumWriter<'static>,
}

impl Codec {
    fn new(source: &str) -> Self {
        limit_allocations();
        let build = || {
            let schema = &*Box::leak(Box::new(Schema::parse_str(source)?));
            // The crate's canonical form has {"type":"long"} for a time, where Avro's has "long".
            let plain = source.replace(r#"{"type": "long", "logicalType": "timestamp-millis"}"#, r#""long""#);
            apache_avro::AvroResult::Ok(Self {
                schema,
                header: RabinFingerprintHeader::from_schema(&Schema::parse_str(&plain)?).build_header(),
                crate_header: RabinFingerprintHeader::from_schema(schema).build_header(),
                reader: GenericDatumReader::builder(schema).build()?,
                writer: GenericDatumWriter::builder(schema).build()?,
            })
        };
        build().expect("the embedded schemas are valid")
    }

    pub fn write(&self, mut prefix: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
        self.writer.write_ser(&mut prefix, value).expect("our types match their schemas");
        prefix
    }

    pub fn read<T: DeserializeOwned>(&self, mut datum: &[u8]) -> Result<T, BadRecord> {
        let value = self.reader.read_deser(&mut datum).map_err(invalid)?;
        nothing_follows(datum).map(|()| value)
    }

    /// The datum of a single object.
    pub fn datum<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], BadRecord> {
        let datum =
            [&self.header, &self.crate_header].into_iter().find_map(|header| bytes.strip_prefix(&header[..]));
        datum.ok_or_else(|| {
            let (found, ours) = (fingerprint(bytes), fingerprint(&self.header));
            let remedy = "write it with the schema in schemas/avro, or through a schema registry";
            BadRecord::new(format!("unknown Avro schema fingerprint {found} (ours is {ours}): {remedy}"))
        })
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprints_are_those_that_fastavro_computes() {
        assert_eq!(
            [fingerprint(&EVENT.header), fingerprint(&REPORT.header)],
            ["a4111a5af6ffe739", "690c0e88b9c41ca4"]
        );
    }

    #[test]
    fn a_rust_producer_s_fingerprint_is_read_too() {
        let event =
            crate::domain::event::Event::new("a", crate::domain::event::Body::SessionEnded { outcome: None });
        let bytes = EVENT.write(EVENT.crate_header.clone(), &event);
        assert_eq!(crate::formats::codec::decode_event(&bytes), Ok(event));
    }
}
