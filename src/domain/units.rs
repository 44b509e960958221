//! Tokens, times and hashes: the quantities that everything else is made of.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub, SubAssign};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use xxhash_rust::xxh3::xxh3_64;

/// A number of tokens. Arithmetic saturates, so no input can make it panic.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
// Avro has no unsigned numbers.
#[serde(into = "i64", try_from = "i64")]
#[schemars(with = "u64", description = "")]
pub struct Tokens(pub u64);

impl Tokens {
    pub const ZERO: Self = Self(0);

    pub fn get(self) -> f64 {
        self.0 as f64
    }

    #[inline]
    pub fn times(self, factor: f64) -> Self {
        // Most counts that are scaled are zero, and then the factor needn't be worked out.
        if self == Self::ZERO {
            return self;
        }
        Self(nearest(self.get() * factor).max(0) as u64)
    }

    /// The share of `whole` that this is, if there is a whole.
    pub fn share_of(self, whole: Self) -> Option<f64> {
        (whole.0 > 0).then(|| self.get() / whole.get())
    }
}

impl Add for Tokens {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Tokens {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl SubAssign for Tokens {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Tokens {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::ZERO, Add::add)
    }
}

impl From<Tokens> for i64 {
    fn from(tokens: Tokens) -> Self {
        tokens.0.try_into().unwrap_or(Self::MAX)
    }
}

impl TryFrom<i64> for Tokens {
    type Error = &'static str;
    fn try_from(count: i64) -> Result<Self, Self::Error> {
        let count = count.try_into();
        count.map(Self).or(Err("a token count can't be negative"))
    }
}

impl fmt::Display for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut text, mut start, mut rest) = ([b','; 26], 26, self.0);
        while rest > 0 || start == text.len() {
            start -= if (text.len() - start) % 4 == 3 { 2 } else { 1 };
            text[start] = b'0' + (rest % 10) as u8;
            rest /= 10;
        }
        f.pad(str::from_utf8(&text[start..]).or(Err(fmt::Error))?)
    }
}

/// Milliseconds since the Unix epoch: RFC 3339 in JSON, a number in binary formats.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(with = "String", inline, description = "", extend("format" = "date-time"))]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// The year 2200, safely inside what ClickHouse can store.
    const END: i64 = 7_258_118_400_000;
    /// As seconds this is the year 5138 and as milliseconds 1973, so it tells the two apart.
    pub const FIRST_IN_MILLIS: f64 = 1e11;

    pub fn plus_seconds(self, seconds: u32) -> Self {
        Self(self.0.saturating_add(i64::from(seconds) * 1000))
    }

    pub fn minus_seconds(self, seconds: u32) -> Self {
        Self(self.0.saturating_sub(i64::from(seconds) * 1000))
    }

    pub fn seconds_since(self, earlier: Self) -> f64 {
        (self.0 - earlier.0) as f64 / 1000.0
    }

    /// Reads epoch seconds or milliseconds.
    pub fn from_epoch(number: f64) -> Result<Self, TimeError> {
        let in_seconds = number < Self::FIRST_IN_MILLIS;
        Self::bounded(if in_seconds { number * 1000.0 } else { number }.round())
    }

    pub fn bounded(millis: f64) -> Result<Self, TimeError> {
        let fits = (0.0..Self::END as f64).contains(&millis);
        fits.then_some(Self(millis as i64)).ok_or(TimeError::Range)
    }

    /// RFC 3339, to the millisecond. Every report has a time, and a general formatter is several times slower.
    fn spell(self, text: &mut [u8; 24]) -> &str {
        let instant = jiff::Timestamp::from_millisecond(self.0.max(0)).unwrap_or(jiff::Timestamp::MAX);
        let time = jiff::tz::Offset::UTC.to_datetime(instant);
        *text = *b"0000-00-00T00:00:00.000Z";
        let mut write = |digits: std::ops::Range<usize>, mut number: u16| {
            for digit in text[digits].iter_mut().rev() {
                (*digit, number) = (b'0' + (number % 10) as u8, number / 10);
            }
        };
        write(0..4, time.year() as u16);
        write(5..7, time.month() as u16);
        write(8..10, time.day() as u16);
        write(11..13, time.hour() as u16);
        write(14..16, time.minute() as u16);
        write(17..19, time.second() as u16);
        write(20..23, time.millisecond() as u16);
        str::from_utf8(text).expect("digits are ASCII")
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TimeError {
    #[error("expected an RFC 3339 time such as 2026-03-01T09:30:00Z, or epoch seconds or milliseconds")]
    Spelling,
    #[error("expected a time zone: add Z for UTC, or an offset such as +01:00")]
    Zone,
    #[error("expected a time between the years 1970 and 2200 (a number is seconds or milliseconds)")]
    Range,
}

impl std::str::FromStr for Timestamp {
    type Err = TimeError;
    fn from_str(text: &str) -> Result<Self, TimeError> {
        let text = text.trim();
        let from_mail = |_| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text);
        let joined = |_| text.replace(" +", "+").replace(" -", "-").parse();
        if let Ok(time) = text.parse::<jiff::Timestamp>().or_else(from_mail).or_else(joined) {
            Self::bounded(time.as_millisecond() as f64)
        } else if let Ok(number) = text.parse() {
            Self::from_epoch(number)
        } else if let Some(civil) = text.strip_suffix("UTC").or(text.strip_suffix("GMT")) {
            format!("{}Z", civil.trim_end()).parse()
        } else {
            let fields = jiff::fmt::temporal::Pieces::parse(text).or(Err(TimeError::Spelling))?;
            Err(fields.offset().map_or(TimeError::Zone, |_| TimeError::Range))
        }
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.spell(&mut [0; _]))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(self.spell(&mut [0; _]))
        } else {
            serializer.serialize_i64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return i64::deserialize(deserializer).map(Self);
        }
        let time: jiff::Timestamp = String::deserialize(deserializer)?.parse().map_err(de::Error::custom)?;
        Ok(Self(time.as_millisecond()))
    }
}

/// XXH3-64, which is the same in every build and on every machine, so it may be stored.
pub fn hash(text: &str) -> u64 {
    xxh3_64(text.as_bytes())
}

/// A hash that stands in for text in an event, spelled `xxh3:` and 16 hex digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TextHash(pub u64);

impl TextHash {
    pub fn of(text: &str) -> Self {
        Self(hash(text))
    }

    /// Reads our own spelling. Any other, such as a producer's SHA-256, is itself hashed.
    pub fn read(text: &str) -> Self {
        let digits = text.strip_prefix("xxh3:");
        let ours = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        ours.map_or_else(|| Self::of(text), Self)
    }
}

impl Serialize for TextHash {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("xxh3:{:016x}", self.0))
    }
}

/// Rounds to `places` decimals, for figures that people read.
#[inline]
pub fn round(value: f64, places: u32) -> f64 {
    debug_assert!(value.is_finite());
    let scale = 10_u64.pow(places) as f64;
    nearest(value * scale) as f64 / scale
}

/// `f64::round`, which is a call to the C library on most targets.
#[inline]
pub fn nearest(value: f64) -> i64 {
    // The largest number below a half, so that the sum is never itself rounded up.
    (value + 0.5_f64.next_down().copysign(value)) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_print_in_groups_of_three() {
        let printed = [0, 999, 1000, 181_000, 1_047_576, u64::MAX].map(|n| Tokens(n).to_string());
        assert_eq!(printed, ["0", "999", "1,000", "181,000", "1,047,576", "18,446,744,073,709,551,615"]);
    }

    #[test]
    fn spellings_of_one_time_agree() {
        for spelling in [
            "Sun, 01 Mar 2026 09:30:00 GMT",
            "2026-03-01 10:30:00 +0100",
            "2026-03-01T09:30:00Z",
            "2026-03-01 09:30:00+00:00",
            "2026-03-01T10:30:00.000000+0100",
            "2026-03-01 09:30:00 UTC",
            "1772357400",
            "1772357400000",
        ] {
            let time: Timestamp = spelling.parse().unwrap();
            assert_eq!(time.to_string(), "2026-03-01T09:30:00.000Z", "{spelling}");
        }
    }

    #[test]
    fn times_are_printed_as_jiff_prints_them() {
        for millis in (0..Timestamp::END).step_by(3_333_333_337) {
            let expected = format!("{:.3}", jiff::Timestamp::from_millisecond(millis).unwrap());
            assert_eq!(Timestamp(millis).to_string(), expected);
        }
    }

    #[test]
    fn a_doubtful_time_is_refused_with_the_cause() {
        for (spelling, cause) in [
            ("2026-03-01T09:30:00", TimeError::Zone),
            ("01/03/2026", TimeError::Spelling),
            ("9999-12-31T23:59:59Z", TimeError::Range),
            ("1772357400000000", TimeError::Range),
            ("-5", TimeError::Range),
            ("NaN", TimeError::Range),
        ] {
            assert_eq!(spelling.parse::<Timestamp>(), Err(cause), "{spelling}");
        }
    }

    #[test]
    fn rounding_agrees_with_the_standard_library_around_every_half() {
        let wholes = (0..1000).chain((10..62).map(|power| (1_i64 << power) + 1));
        for half in wholes.flat_map(|whole| [whole as f64 + 0.5, -0.5 - whole as f64]) {
            for value in [half.next_down(), half, half.next_up()] {
                assert_eq!(nearest(value), value.round() as i64, "{value}");
            }
        }
    }

    #[test]
    fn stored_hashes_never_change() {
        // XXH3's published value for empty input.
        assert_eq!(hash(""), 0x2d06_8005_38d3_94c2);
        assert_eq!(TextHash::read("xxh3:2d06800538d394c2"), TextHash::of(""));
    }
}
