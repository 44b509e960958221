//! An event as named fields, and its two encodings.

use std::sync::LazyLock;

use apache_avro::Schema;
use apache_avro::headers::{HeaderBuilder, RabinFingerprintHeader};
use serde::Serializer as _;
use serde_json::Value;

const SCHEMA: &str = include_str!("../../../../schemas/avro/event.avsc");

/// The single-object marker and the schema's fingerprint.
static AVRO_HEADER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    // The specification's canonical form drops a logical type whole, and the crate's doesn't.
    let plain = SCHEMA.replace(r#"{"type": "long", "logicalType": "timestamp-millis"}"#, r#""long""#);
    RabinFingerprintHeader::from_schema(&Schema::parse_str(&plain).unwrap()).build_header()
});

/// The schema's fields in order, and whether each is a union with null.
static AVRO_FIELDS: LazyLock<Vec<(String, bool)>> = LazyLock::new(|| {
    let schema: Value = serde_json::from_str(SCHEMA).unwrap();
    let field = |field: &Value| (field["name"].as_str().unwrap().to_owned(), field["type"].is_array());
    schema["fields"].as_array().unwrap().iter().map(field).collect()
});

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Encoding {
    Avro,
    Json,
}

#[derive(Default)]
pub struct Event(Vec<(&'static str, Value)>);

impl Event {
    /// A null is left out.
    pub fn with(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.0.extend(Some((name, value.into())).filter(|(_, value)| !value.is_null()));
        self
    }

    pub fn text(&self, name: &str) -> &str {
        self.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub fn encode(&self, encoding: Encoding) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(1024);
        match encoding {
            Encoding::Json => serde_json::Serializer::new(&mut bytes)
                .collect_map(self.0.iter().map(|(name, value)| (name, value)))
                .expect("a vector takes any JSON"),
            Encoding::Avro => {
                bytes.extend(&*AVRO_HEADER);
                for (name, nullable) in AVRO_FIELDS.iter() {
                    let value = self.get(name);
                    if *nullable {
                        long(value.is_some().into(), &mut bytes);
                    }
                    value.inspect(|value| datum(value, &mut bytes));
                }
            }
        }
        bytes
    }
}

fn datum(value: &Value, bytes: &mut Vec<u8>) {
    match value {
        Value::Null => {}
        Value::Bool(flag) => bytes.push((*flag).into()),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => long(whole, bytes),
            None => bytes.extend(number.as_f64().unwrap_or_default().to_le_bytes()),
        },
        Value::String(text) => string(text, bytes),
        Value::Array(items) => block(items.iter(), bytes, datum),
        Value::Object(entries) => block(entries.iter(), bytes, |(key, value), bytes| {
            string(key, bytes);
            datum(value, bytes);
        }),
    }
}

fn block<T>(items: impl ExactSizeIterator<Item = T>, bytes: &mut Vec<u8>, write: impl Fn(T, &mut Vec<u8>)) {
    if items.len() > 0 {
        long(items.len() as i64, bytes);
        items.for_each(|item| write(item, bytes));
    }
    long(0, bytes);
}

fn string(text: &str, bytes: &mut Vec<u8>) {
    long(text.len() as i64, bytes);
    bytes.extend(text.as_bytes());
}

fn long(number: i64, bytes: &mut Vec<u8>) {
    let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
    while zigzag >= 0x80 {
        bytes.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    bytes.push(zigzag as u8);
}
