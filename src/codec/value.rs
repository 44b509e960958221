//! Reads one field, forgiving what is plain in meaning (a number in quotes) and naming what isn't.

use serde_json::Value;

use super::BadRecord;
use crate::event::Labels;
use crate::limits;
use crate::units::{Timestamp, Tokens};

type Read<T> = Result<Option<T>, BadRecord>;

pub struct Field<'a> {
    pub name: &'a str,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn required<T>(&self, read: impl FnOnce(&Self) -> Read<T>) -> Result<T, BadRecord> {
        read(self)?.ok_or_else(|| BadRecord::at(self.name, "this field is required"))
    }

    /// Errors reach logs, so a value that may be someone's text is described and not quoted.
    fn bad(&self, expected: impl std::fmt::Display) -> BadRecord {
        let found = match self.value {
            Value::Array(items) => format!("a list of {}", items.len()),
            Value::Object(fields) => format!("an object of {} fields", fields.len()),
            Value::String(text) if text.len() > 64 => format!("a string of {} bytes", text.len()),
            short => short.to_string(),
        };
        BadRecord::at(self.name, format!("{expected}, found {found}"))
    }

    /// None for null or an empty string, and otherwise what `convert` makes of the value.
    fn read<T>(
        &self,
        expected: impl std::fmt::Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Read<T> {
        if self.value.is_null() || self.value == "" {
            return Ok(None);
        }
        convert(self.value).map(Some).ok_or_else(|| self.bad(format_args!("expected {expected}")))
    }

    pub fn id(&self) -> Read<String> {
        let limit = limits::ID_BYTES;
        self.read(format_args!("a string of at most {limit} bytes"), |value| scalar(value, limit))
    }

    pub fn ids(&self, most: usize) -> Read<Vec<String>> {
        let limit = limits::ID_BYTES;
        self.read(format_args!("a list of at most {most} ids of at most {limit} bytes each"), |value| {
            let items = value.as_array().filter(|items| items.len() <= most)?;
            items.iter().map(|item| scalar(item, limit)).collect()
        })
    }

    /// Tools often answer with JSON, which the model sees printed.
    pub fn text(&self) -> Option<std::borrow::Cow<'a, str>> {
        match self.value {
            Value::Null => None,
            Value::String(text) => Some(text.into()),
            other => Some(other.to_string().into()),
        }
    }

    pub fn tokens(&self) -> Read<Tokens> {
        let limit = Tokens(limits::TOKENS);
        self.read(format_args!("a whole number from 0 to {limit}"), |value| {
            let count = number(value).filter(|n| n.fract() == 0.0 && (0.0..=limit.get()).contains(n));
            count.map(|count| Tokens(count as u64))
        })
    }

    pub fn seconds(&self) -> Read<u32> {
        self.read(format_args!("seconds, above 0 and at most {}", u32::MAX), |value| {
            let seconds = number(value).filter(|n| *n > 0.0 && *n <= f64::from(u32::MAX));
            seconds.map(|seconds| seconds.ceil() as u32)
        })
    }

    pub fn share(&self) -> Read<f64> {
        self.read("a number from 0 to 1", |value| number(value).filter(|n| (0.0..=1.0).contains(n)))
    }

    pub fn flag(&self) -> Result<bool, BadRecord> {
        let flag = self.read("true or false", |value| match scalar(value, 5)?.to_lowercase().as_str() {
            "true" | "1" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        });
        Ok(flag?.unwrap_or(false))
    }

    pub fn time(&self) -> Read<Timestamp> {
        match self.value.as_f64() {
            Some(number) => Timestamp::from_epoch(number).map(Some).map_err(|why| self.bad(why)),
            None => self.parsed(),
        }
    }

    pub fn parsed<T: std::str::FromStr<Err: std::fmt::Display>>(&self) -> Read<T> {
        let text = self.read("a string", Value::as_str)?;
        text.map(|text| text.parse().map_err(|why| self.bad(why))).transpose()
    }

    pub fn labels(&self) -> Result<Labels, BadRecord> {
        let most = limits::LABELS;
        let fields = self.read(format_args!("an object of at most {most} strings"), |value| {
            value.as_object().filter(|fields| fields.len() <= most)
        })?;
        let given = fields.into_iter().flatten().filter(|(_, value)| !value.is_null());
        let labels = given.map(|(key, value)| {
            let (key_limit, limit) = (limits::LABEL_KEY_BYTES, limits::LABEL_VALUE_BYTES);
            if key.len() > key_limit {
                return Err(BadRecord::at(
                    self.name,
                    format!("a key has {} bytes, and the limit is {key_limit}", key.len()),
                ));
            }
            let text = scalar(value, limit).ok_or_else(|| {
                let name = &format!("{}.{key}", self.name);
                Field { name, value }.bad(format_args!("expected a string of at most {limit} bytes"))
            });
            Ok((key.clone(), text?))
        });
        labels.collect()
    }
}

fn scalar(value: &Value, most_bytes: usize) -> Option<String> {
    match value {
        Value::String(text) => (text.len() <= most_bytes).then(|| text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}
