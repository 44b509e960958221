//! Avro in a schema that someone else chose.
//!
//! Avro's own resolution refuses a record of another name, an enum for a string and a time in
//! other units. So a datum is turned into the JSON that means the same, and read as that is.

use std::sync::LazyLock;

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::ResolvedSchema;
use apache_avro::types::Value as Avro;
use jiff::tz::Offset;
use serde_json::{Value, json};

use super::datum::Columns;
use crate::domain::event::Event;
use crate::domain::report::Report;
use crate::formats::codec::{BadRecord, ReceivedReport, avro, decode_json_event, event_from_value, json};
use crate::scoring::digest::Embedder;

static COLUMNS: LazyLock<Columns> = LazyLock::new(|| Columns::of(avro::EVENT.schema));
static EVENT_V1: LazyLock<Schema> = LazyLock::new(|| avro::parse(avro::EVENT_SCHEMAS[1]));
static ANY_WORDS: LazyLock<SelfContained> =
    LazyLock::new(|| SelfContained::parse(avro::REPORT_SCHEMA, &[]).expect(avro::VALID));

/// What a registry's id stands for.
pub enum WriterSchema {
    OurEvent,
    OurEarlierEvent(Columns),
    /// The current version. Earlier ones are read as others' schemas are.
    OurReport,
    Other(Box<SelfContained>),
    /// JSON, whose schema we have no need of.
    Json,
    /// Nothing that was written with it can be read.
    Unusable(BadRecord),
}

impl WriterSchema {
    /// Each of the `references` must come after those that it needs.
    pub fn avro(source: &str, references: &[String]) -> Result<Self, BadRecord> {
        let schema = SelfContained::parse(source, references)?;
        Ok(match schema.root() {
            root if root == avro::EVENT.schema => Self::OurEvent,
            root if root == &*EVENT_V1 => Self::OurEarlierEvent(Columns::of(root)),
            root if root == avro::REPORT.schema => Self::OurReport,
            _ => Self::Other(schema.into()),
        })
    }

    pub fn event(&self, datum: &[u8], embedder: Option<&Embedder>) -> Result<Event, BadRecord> {
        match self {
            Self::OurEvent => COLUMNS.event(datum, embedder),
            Self::OurEarlierEvent(columns) => columns.event(datum, embedder),
            Self::OurReport => Err(BadRecord::new("it is a report, and not an event")),
            Self::Other(schema) => event_from_value(&schema.read_whole(datum)?, embedder),
            Self::Json => decode_json_event(datum, embedder),
            Self::Unusable(why) => Err(why.clone()),
        }
    }

    pub fn report(&self, datum: &[u8]) -> Result<ReceivedReport, BadRecord> {
        match self {
            Self::OurEvent | Self::OurEarlierEvent(_) => {
                Err(BadRecord::new("it is an event, and not a report"))
            }
            Self::OurReport => match avro::REPORT.read::<Report>(datum) {
                Ok(report) => Ok((&report).into()),
                // A later release may put new words in the same schema.
                Err(_) => ReceivedReport::from_avro(ANY_WORDS.read_whole(datum)?),
            },
            Self::Other(schema) => ReceivedReport::from_avro(schema.read_whole(datum)?),
            Self::Json => ReceivedReport::from_json(datum),
            // A registry that has lost our schema must not cost the triggers that were written in it.
            Self::Unusable(why) => avro::report_in_any_version(datum).ok_or_else(|| why.clone()),
        }
    }
}

/// A record whose fields are a schema's references and then the schema, so all names are known.
pub struct SelfContained(Schema);

impl SelfContained {
    pub fn parse(source: &str, references: &[String]) -> Result<Self, BadRecord> {
        let unreadable = |why: &dyn std::fmt::Display| {
            BadRecord::new(format!("the writer's Avro schema can't be read: {why}"))
        };
        let mut fields = Vec::new();
        for source in references.iter().map(String::as_str).chain([source]) {
            let mut schema = json::parse(source.as_bytes()).map_err(|why| unreadable(&why))?;
            strip(&mut schema);
            fields.push(json!({"name": format!("schema{}", fields.len()), "type": schema}));
        }
        avro::limit_allocations();
        let all = json!({"type": "record", "name": "RotwatchSchemas", "fields": fields});
        let all = Schema::parse_str(&all.to_string()).map_err(|why| unreadable(&why))?;
        ResolvedSchema::try_from(&all).map_err(|why| unreadable(&why))?;
        Ok(Self(all))
    }

    fn root(&self) -> &Schema {
        match &self.0 {
            Schema::Record(all) => all.fields.last().map_or(&self.0, |field| &field.schema),
            other => other,
        }
    }

    /// Takes one datum off the front of `input`, and gives it as JSON.
    pub fn read(&self, input: &mut &[u8]) -> Result<Value, BadRecord> {
        let mut read = || {
            let names = ResolvedSchema::try_from(&self.0)?;
            GenericDatumReader::builder(self.root())
                .resolved_writer_schemata(names)
                .build()?
                .read_value(input)
        };
        match as_json(read().map_err(avro::invalid)?) {
            record @ Value::Object(_) => Ok(record),
            _ => Err(BadRecord::new("expected an Avro record")),
        }
    }

    fn read_whole(&self, mut datum: &[u8]) -> Result<Value, BadRecord> {
        let record = self.read(&mut datum)?;
        avro::nothing_follows(datum).map(|()| record)
    }
}

/// Drops what a reader has no use for, since the crate is stricter about it than writers are.
fn strip(schema: &mut Value) {
    match schema {
        Value::Object(attributes) => {
            let is_uuid_text = attributes.get("logicalType").is_some_and(|logical| logical == "uuid")
                && attributes.get("type").is_some_and(|base| base == "string");
            attributes.retain(|name, _| match name.as_str() {
                "default" | "doc" | "aliases" | "order" => false,
                "logicalType" => !is_uuid_text,
                _ => true,
            });
            attributes.values_mut().for_each(strip);
        }
        Value::Array(items) => items.iter_mut().for_each(strip),
        _ => {}
    }
}

fn as_json(avro: Avro) -> Value {
    const MILLI: i128 = 1_000_000;
    let entry = |(name, value)| (name, as_json(value));
    match avro {
        Avro::Null => Value::Null,
        Avro::Boolean(flag) => flag.into(),
        Avro::Int(number) | Avro::TimeMillis(number) => number.into(),
        Avro::Long(number) | Avro::TimeMicros(number) => number.into(),
        // By way of its digits, so that 0.1 doesn't become 0.10000000149.
        Avro::Float(number) => real(number.to_string().parse().unwrap_or(number.into())),
        Avro::Double(number) => real(number),
        Avro::String(text) | Avro::Enum(_, text) => text.into(),
        Avro::Bytes(bytes) | Avro::Fixed(_, bytes) => {
            String::from_utf8(bytes).unwrap_or_else(|binary| avro::hex(binary.as_bytes())).into()
        }
        Avro::Uuid(id) => id.to_string().into(),
        Avro::Union(_, value) => as_json(*value),
        Avro::Array(items) => items.into_iter().map(as_json).collect(),
        Avro::Map(entries) => Value::Object(entries.into_iter().map(entry).collect()),
        Avro::Record(fields) => Value::Object(fields.into_iter().map(entry).collect()),
        Avro::Date(days) => time(days.into(), 86_400_000 * MILLI, "Z"),
        Avro::TimestampMillis(count) => time(count, MILLI, "Z"),
        Avro::TimestampMicros(count) => time(count, 1000, "Z"),
        Avro::TimestampNanos(count) => time(count, 1, "Z"),
        Avro::LocalTimestampMillis(count) => time(count, MILLI, ""),
        Avro::LocalTimestampMicros(count) => time(count, 1000, ""),
        Avro::LocalTimestampNanos(count) => time(count, 1, ""),
        // These come without their scale or unit. No field takes this for a number or an id.
        Avro::Decimal(_) | Avro::BigDecimal(_) | Avro::Duration(_) => json!({}),
    }
}

/// JSON has no NaN, and a null in its place would hide the mistake.
fn real(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

fn time(count: i64, nanoseconds_each: i128, zone: &str) -> Value {
    let range = jiff::Timestamp::MIN.as_nanosecond()..=jiff::Timestamp::MAX.as_nanosecond();
    let nanoseconds = Some(i128::from(count) * nanoseconds_each).filter(|all| range.contains(all));
    match nanoseconds.and_then(|all| jiff::Timestamp::from_nanosecond(all).ok()) {
        Some(time) => format!("{}{zone}", Offset::UTC.to_datetime(time)).into(),
        None => i64::MAX.into(),
    }
}
