//! Reads a datum in one of our event schemas, several times as fast as a reader of any schema.

use apache_avro::Schema;
use serde_json::Value;

use super::{invalid, nothing_follows};
use crate::domain::event::Event;
use crate::formats::codec::BadRecord;
use crate::formats::codec::fields::Fields;
use crate::formats::codec::loose::Loose;
use crate::scoring::digest::Embedder;

#[derive(Clone, Copy)]
enum Type {
    Null,
    Flag,
    Long,
    Double,
    Text,
    Texts,
    Pairs,
}

struct Column {
    /// A union has several, and its value starts with the number of one.
    types: Vec<Type>,
    /// Whether a zero stands for null. Most fields are null.
    optional: bool,
    /// None for a field that we have no use for.
    place: Option<usize>,
}

pub struct Columns(Vec<Column>);

impl Columns {
    pub fn of(schema: &Schema) -> Self {
        let plain = |schema: &Schema| match schema {
            Schema::Null => Type::Null,
            Schema::Boolean => Type::Flag,
            Schema::Long | Schema::TimestampMillis => Type::Long,
            Schema::Double => Type::Double,
            Schema::String => Type::Text,
            Schema::Array(array) if *array.items == Schema::String => Type::Texts,
            Schema::Map(map) if *map.types == Schema::String => Type::Pairs,
            other => unreachable!("the event schema has no {other}"),
        };
        let Schema::Record(event) = schema else { unreachable!("an event is a record") };
        let columns = event.fields.iter().map(|field| Column {
        types: match &field.schema {
            Schema::Union(union) => union.variants().iter().map(plain).collect(),
            only => vec![plain(only)],
        },
        optional: matches!(&field.schema, Schema::Union(union) if matches!(union.variants(), [Schema::Null, _, ..])),
        place: Fields::place(&field.name),
    });
        Self(columns.collect())
    }

    pub fn event(&self, datum: &[u8], embedder: Option<&Embedder>) -> Result<Event, BadRecord> {
        let (mut fields, mut rest) = (Fields::default(), Rest(datum));
        for Column { types, optional, place } in &self.0 {
            if let (true, [0, after @ ..]) = (optional, rest.0) {
                rest.0 = after;
                continue;
            }
            let branch = if types.len() > 1 { rest.long().map_err(invalid)? } else { 0 };
            match types.get(branch as usize).ok_or_else(|| invalid("a field has none of its types"))? {
                Type::Null => {}
                given => {
                    let value = rest.value(*given).map_err(invalid)?;
                    if let Some(place) = place {
                        fields.set(*place, value);
                    }
                }
            }
        }
        nothing_follows(rest.0)?;
        fields.timed_in_millis().event(embedder)
    }
}

type Read<T> = Result<T, &'static str>;

const CUT_SHORT: &str = "it ends before it is complete";

struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    #[inline(always)]
    fn value(&mut self, given: Type) -> Read<Loose<'a>> {
        Ok(match given {
            Type::Null => Loose::Null,
            Type::Flag => match self.bytes()? {
                [flag @ (0 | 1)] => Loose::Json((flag == 1).into()),
                _ => return Err("a boolean is neither 0 nor 1"),
            },
            Type::Long => Loose::Whole(self.long()?),
            Type::Double => Loose::Json(f64::from_le_bytes(self.bytes()?).into()),
            Type::Text => Loose::Text(self.text()?.into()),
            Type::Texts => Loose::Json(Value::Array(self.list(|rest| Ok(rest.text()?.into()))?)),
            Type::Pairs => Loose::Pairs(self.list(|rest| Ok((rest.text()?, rest.text()?)))?),
        })
    }

    fn bytes<const N: usize>(&mut self) -> Read<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(CUT_SHORT)?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline(always)]
    fn long(&mut self) -> Read<i64> {
        let mut zigzag = 0;
        for shift in (0..64).step_by(7) {
            let [byte] = self.bytes()?;
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        Err("a number is too long")
    }

    #[inline(always)]
    fn text(&mut self) -> Read<&'a str> {
        let length = usize::try_from(self.long()?).or(Err("a length is negative"))?;
        let bytes = self.0.split_off(..length).ok_or(CUT_SHORT)?;
        simdutf8::basic::from_utf8(bytes).or(Err("a string isn't UTF-8"))
    }

    /// Every item takes a byte or more, so a false count soon runs out of them.
    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Read<T>) -> Read<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let count = match self.long()? {
                0 => return Ok(items),
                // The block's size in bytes follows.
                negative @ ..0 => self.long().map(|_| negative.unsigned_abs())?,
                count => count.unsigned_abs(),
            };
            for _ in 0..count {
                items.push(item(self)?);
            }
        }
    }
}
