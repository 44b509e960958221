//! A field's value as it came. Its text is borrowed from the record wherever it can be.

use std::borrow::Cow;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// A value that a field can be read from.
pub trait Given {
    fn as_str(&self) -> Option<&str>;
    fn as_f64(&self) -> Option<f64>;
    fn is_null(&self) -> bool;
    /// For a string this makes a copy, so try `as_str` first.
    fn json(&self) -> Cow<'_, Value>;
}

impl Given for Value {
    fn as_str(&self) -> Option<&str> {
        self.as_str()
    }

    fn as_f64(&self) -> Option<f64> {
        self.as_f64()
    }

    fn is_null(&self) -> bool {
        self.is_null()
    }

    fn json(&self) -> Cow<'_, Value> {
        Cow::Borrowed(self)
    }
}

#[derive(Default)]
pub enum Loose<'a> {
    #[default]
    Null,
    Text(Cow<'a, str>),
    /// Avro's long.
    Whole(i64),
    /// Avro's map of strings.
    Pairs(Vec<(&'a str, &'a str)>),
    Json(Value),
}

impl Given for Loose<'_> {
    fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Whole(number) => Some(*number as f64),
            Self::Json(value) => value.as_f64(),
            _ => None,
        }
    }

    fn is_null(&self) -> bool {
        matches!(self, Self::Null | Self::Json(Value::Null))
    }

    fn json(&self) -> Cow<'_, Value> {
        match self {
            Self::Null => Cow::Borrowed(&Value::Null),
            Self::Text(text) => Cow::Owned(text.as_ref().into()),
            Self::Whole(number) => Cow::Owned((*number).into()),
            Self::Pairs(pairs) => Cow::Owned(pairs.iter().copied().collect()),
            Self::Json(value) => Cow::Borrowed(value),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Loose<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Anything)
    }
}

struct Anything;

macro_rules! as_json {
    ($($visit:ident: $type:ty),+) => {
        $(fn $visit<E: de::Error>(self, value: $type) -> Result<Loose<'de>, E> {
            Ok(Loose::Json(value.into()))
        })+
    };
}

impl<'de> Visitor<'de> for Anything {
    type Value = Loose<'de>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("any JSON value")
    }

    as_json!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_unit<E: de::Error>(self) -> Result<Loose<'de>, E> {
        Ok(Loose::Null)
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Loose<'de>, E> {
        Ok(Loose::Text(text.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Loose<'de>, E> {
        Ok(Loose::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Loose<'de>, A::Error> {
        Value::deserialize(SeqAccessDeserializer::new(items)).map(Loose::Json)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Loose<'de>, A::Error> {
        Value::deserialize(MapAccessDeserializer::new(fields)).map(Loose::Json)
    }
}
