//! Avro's single-object encoding: `C3 01`, the schema's fingerprint, then the datum.

use std::sync::LazyLock;

use apache_avro::Schema;
use apache_avro::headers::{HeaderBuilder, RabinFingerprintHeader};
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::writer::datum::GenericDatumWriter;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::BadRecord;
use crate::limits;

pub static EVENT: LazyLock<Codec> =
    LazyLock::new(|| Codec::new(include_str!("../../schemas/avro/event.avsc")));
pub static REPORT: LazyLock<Codec> =
    LazyLock::new(|| Codec::new(include_str!("../../schemas/avro/report.avsc")));

pub struct Codec {
    header: Vec<u8>,
    reader: GenericDatumReader<'static>,
    writer: GenericDatumWriter<'static>,
}

impl Codec {
    fn new(source: &str) -> Self {
        // By default a damaged length may ask for 512 MiB.
        apache_avro::util::max_allocation_bytes(limits::EVENT_BYTES);
        let build = || {
            let schema = &*Box::leak(Box::new(Schema::parse_str(source)?));
            apache_avro::AvroResult::Ok(Self {
                header: RabinFingerprintHeader::from_schema(schema).build_header(),
                reader: GenericDatumReader::builder(schema).build()?,
                writer: GenericDatumWriter::builder(schema).build()?,
            })
        };
        build().expect("the embedded schemas are valid")
    }

    pub fn encode(&self, value: &impl Serialize) -> Vec<u8> {
        let mut bytes = self.header.clone();
        self.writer.write_ser(&mut bytes, value).expect("our types match their schemas");
        bytes
    }

    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, BadRecord> {
        let Some(mut datum) = bytes.strip_prefix(self.header.as_slice()) else {
            let (found, ours) = (hex(bytes), hex(&self.header));
            let remedy = "write it with the schema in schemas/avro";
            return Err(BadRecord::new(format!(
                "unknown Avro schema fingerprint {found} (ours is {ours}): {remedy}"
            )));
        };
        let value = self.reader.read_deser(&mut datum);
        let value = value.map_err(|error| BadRecord::new(format!("not valid Avro: {error}")))?;
        if !datum.is_empty() {
            return Err(BadRecord::new(format!("not valid Avro: {} bytes follow the datum", datum.len())));
        }
        Ok(value)
    }
}

fn hex(header: &[u8]) -> String {
    header.iter().skip(2).take(8).map(|byte| format!("{byte:02x}")).collect()
}
