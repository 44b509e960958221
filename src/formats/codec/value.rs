//! Reads one field, forgiving what is plain in meaning (a number in quotes) and naming what isn't.

use std::borrow::Cow;

use serde_json::Value;

use super::BadRecord;
use super::loose::{Given, Loose};
use crate::domain::labels::Labels;
use crate::domain::limits;
use crate::domain::units::{Timestamp, Tokens};

type Read<T> = Result<Option<T>, BadRecord>;

pub struct Field<'a, V = Value> {
    pub name: &'a str,
    pub value: &'a V,
}

impl<'a, V: Given> Field<'a, V> {
    pub fn required<T>(&self, read: impl FnOnce(&Self) -> Read<T>) -> Result<T, BadRecord> {
        read(self)?.ok_or_else(|| BadRecord::at(self.name, "this field is required"))
    }

    /// Errors reach logs, so a value that may be someone's text is described and not quoted.
    #[cold]
    fn bad(&self, expected: impl std::fmt::Display) -> BadRecord {
        let found = match &*self.value.json() {
            Value::Array(items) => format!("a list of {}", items.len()),
            Value::Object(fields) => format!("an object of {} fields", fields.len()),
            Value::String(text) if !is_a_word(text) => format!("a string of {} bytes", text.len()),
            short => short.to_string(),
        };
        BadRecord::at(self.name, format!("{expected}, found {found}"))
    }

    /// None for null or an empty string, and otherwise what `convert` makes of the value.
    /// It is inlined, like the commonest readers, since most fields are null.
    #[inline(always)]
    fn read<T>(&self, expected: impl std::fmt::Display, convert: impl FnOnce(&'a V) -> Option<T>) -> Read<T> {
        if self.value.is_null() || self.value.as_str() == Some("") {
            return Ok(None);
        }
        convert(self.value).map(Some).ok_or_else(|| self.bad(format_args!("expected {expected}")))
    }

    #[inline(always)]
    pub fn id(&self) -> Read<String> {
        let limit = limits::ID_BYTES;
        self.read(format_args!("a string of at most {limit} bytes"), |value| {
            scalar(value, limit).map(String::from)
        })
    }

    pub fn ids(&self, most: usize) -> Read<Vec<String>> {
        let limit = limits::ID_BYTES;
        self.read(format_args!("a list of at most {most} ids of at most {limit} bytes each"), |value| {
            let list = value.json();
            let items = list.as_array().filter(|items| items.len() <= most)?;
            items.iter().map(|item| scalar(item, limit).map(String::from)).collect()
        })
    }

    /// Tools often answer with JSON, which the model sees printed.
    #[inline(always)]
    pub fn text(&self) -> Option<Cow<'a, str>> {
        let printed = || (!self.value.is_null()).then(|| self.value.json().to_string());
        self.value.as_str().map(Cow::from).or_else(|| printed().map(Cow::from))
    }

    #[inline(always)]
    pub fn tokens(&self) -> Read<Tokens> {
        let limit = Tokens(limits::TOKENS);
        self.read(format_args!("a whole number from 0 to {limit}"), |value| {
            let count = number(value).filter(|n| (0.0..=limit.get()).contains(n) && *n as i64 as f64 == *n);
            count.map(|count| Tokens(count as i64 as u64))
        })
    }

    /// Hosts spell "no limit" as 0, -1 or "inf".
    #[inline(always)]
    pub fn limit(&self) -> Read<Tokens> {
        match number(self.value) {
            Some(..=0.0 | f64::INFINITY) => Ok(None),
            _ => self.tokens(),
        }
    }

    pub fn dollars(&self) -> Read<f64> {
        self.read("dollars, from 0 to 1,000,000", |value| number(value).filter(|n| (0.0..=1e6).contains(n)))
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
        let flag = self.read("true or false", |value| {
            value.json().as_bool().or_else(|| match scalar(value, 5)?.to_lowercase().as_str() {
                "true" | "1" => Some(true),
                "false" | "0" => Some(false),
                _ => None,
            })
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
        let text = self.read("a string", V::as_str)?;
        text.map(|text| text.trim().parse().map_err(|why| self.bad(why))).transpose()
    }
}

impl Field<'_, Loose<'_>> {
    pub fn labels(&self) -> Result<Labels, BadRecord> {
        let (most, mut labels) = (limits::LABELS, Labels::default());
        match self.value {
            Loose::Pairs(pairs) if pairs.len() <= most => {
                for (key, value) in pairs {
                    labels.insert(self.label_key(key)?, &self.label(key, &Loose::Text((*value).into()))?);
                }
            }
            Loose::Json(Value::Object(fields)) if fields.len() <= most => {
                for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
                    labels.insert(self.label_key(key)?, &self.label(key, value)?);
                }
            }
            _ => _ = self.read(format_args!("an object of at most {most} strings"), |_| None::<()>)?,
        }
        Ok(labels)
    }

    fn label_key<'k>(&self, key: &'k str) -> Result<&'k str, BadRecord> {
        let (size, limit) = (key.len(), limits::LABEL_KEY_BYTES);
        let too_long =
            || BadRecord::at(self.name, format!("a key has {size} bytes, and the limit is {limit}"));
        (size <= limit).then_some(key).ok_or_else(too_long)
    }

    fn label<'v>(&self, key: &str, value: &'v impl Given) -> Result<Cow<'v, str>, BadRecord> {
        let limit = limits::LABEL_VALUE_BYTES;
        scalar(value, limit).ok_or_else(|| {
            let name = &format!("{}.{key}", self.name);
            Field { name, value }.bad(format_args!("expected a string of at most {limit} bytes"))
        })
    }
}

/// A misspelled name, a number or a time, as against a phrase.
fn is_a_word(text: &str) -> bool {
    text.len() <= 40 && text.bytes().all(|byte| byte.is_ascii_graphic())
}

#[inline]
fn scalar(value: &impl Given, most_bytes: usize) -> Option<Cow<'_, str>> {
    match value.as_str() {
        Some(text) => (text.len() <= most_bytes).then_some(text.into()),
        None => Some(value.json())
            .filter(|other| other.is_number() || other.is_boolean())
            .map(|it| it.to_string().into()),
    }
}

#[inline]
fn number(value: &impl Given) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}
