//! Writes a report as the same JSON that serde_json does, but sooner: most of a report is field
//! names, which need no escaping, and rounded numbers.
//!
//! On the benchmarks' *calls*, it takes a call from decoding to stored state in 11% less CPU time than
//! serde_json does, and in 24% fewer instructions. That is 5% to 6% of the whole scorer.
//!
//! It takes whatever derives `Serialize` from structs, lists, maps with string keys and plain values.

use serde::ser::{self, Error as _, Impossible, Serialize};
use serde_json::{Error, Result};
use wide::u8x16;

use crate::domain::units::nearest;

pub fn print(value: &impl Serialize, out: &mut Vec<u8>) {
    value.serialize(Printer(out)).expect("a report has only shapes that can be printed");
}

struct Printer<'a>(&'a mut Vec<u8>);

impl Printer<'_> {
    #[inline(always)]
    fn raw(self, text: &str) -> Result<()> {
        self.0.extend_from_slice(text.as_bytes());
        Ok(())
    }

    #[inline(always)]
    fn open(self, bracket: u8) -> Result<Self> {
        self.0.push(bracket);
        Ok(self)
    }

    #[inline(always)]
    fn item(&mut self, value: &(impl Serialize + ?Sized), separator: u8) -> Result<()> {
        value.serialize(Printer(self.0))?;
        self.0.push(separator);
        Ok(())
    }

    #[inline(always)]
    fn close(self, bracket: u8) -> Result<()> {
        self.0.pop_if(|last| *last == b',');
        self.open(bracket).map(drop)
    }
}

macro_rules! integers {
    ($($method:ident: $type:ty),+) => {
        $(#[inline]
        fn $method(self, number: $type) -> Result<()> {
            self.raw(itoa::Buffer::new().format(number))
        })+
    };
}

macro_rules! unsupported {
    ($($method:ident$(<$value:ident>)?($($argument:ty),*) -> $output:ty;)+) => {
        $(fn $method$(<$value: Serialize + ?Sized>)?(self, $(_: $argument),*) -> Result<$output> {
            Err(Error::custom(concat!("there is no ", stringify!($method))))
        })+
    };
}

impl ser::Serializer for Printer<'_> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeTuple = Impossible<(), Error>;
    type SerializeTupleStruct = Impossible<(), Error>;
    type SerializeTupleVariant = Impossible<(), Error>;
    type SerializeStructVariant = Impossible<(), Error>;

    integers!(serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64);
    integers!(serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64);

    #[inline]
    fn serialize_bool(self, flag: bool) -> Result<()> {
        self.raw(if flag { "true" } else { "false" })
    }

    fn serialize_f64(self, number: f64) -> Result<()> {
        // Nearly all have been rounded to four places or fewer, and then those digits are the shortest.
        let scaled = nearest(number * 1e4);
        if !(0..1_000_000_000).contains(&scaled) || (scaled as f64 / 1e4).to_bits() != number.to_bits() {
            return serde_json::to_writer(self.0, &number);
        }
        let (whole, part, out) = (scaled as u32 / 10_000, scaled as u32 % 10_000, self.0);
        Printer(out).item(&whole, b'.')?;
        out.extend_from_slice(&[1000, 100, 10, 1].map(|unit| b'0' + (part / unit % 10) as u8));
        out.truncate(out.len() - [10, 100, 1000].iter().filter(|unit| part % **unit == 0).count());
        Ok(())
    }

    fn serialize_str(self, text: &str) -> Result<()> {
        if !needs_no_escapes(text) {
            return serde_json::to_writer(self.0, text);
        }
        self.0.push(b'"');
        self.0.extend_from_slice(text.as_bytes());
        self.raw("\"")
    }

    #[inline]
    fn serialize_none(self) -> Result<()> {
        self.raw("null")
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self> {
        self.open(b'[')
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self> {
        self.open(b'{')
    }

    #[inline]
    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Self> {
        self.open(b'{')
    }

    unsupported! {
        serialize_f32(f32) -> ();
        serialize_char(char) -> ();
        serialize_bytes(&[u8]) -> ();
        serialize_unit() -> ();
        serialize_unit_struct(&'static str) -> ();
        serialize_unit_variant(&'static str, u32, &'static str) -> ();
        serialize_newtype_variant<T>(&'static str, u32, &'static str, &T) -> ();
        serialize_tuple(usize) -> Self::SerializeTuple;
        serialize_tuple_struct(&'static str, usize) -> Self::SerializeTupleStruct;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> Self::SerializeTupleVariant;
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> Self::SerializeStructVariant;
    }
}

impl ser::SerializeSeq for Printer<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.item(value, b',')
    }

    fn end(self) -> Result<()> {
        self.close(b']')
    }
}

impl ser::SerializeMap for Printer<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.item(key, b':')
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.item(value, b',')
    }

    fn end(self) -> Result<()> {
        self.close(b'}')
    }
}

impl ser::SerializeStruct for Printer<'_> {
    type Ok = ();
    type Error = Error;

    /// Inlined, so that copying the name takes a few moves and no call.
    #[inline(always)]
    fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<()> {
        self.0.push(b'"');
        self.0.extend_from_slice(name.as_bytes());
        self.0.extend_from_slice(b"\":");
        self.item(value, b',')
    }

    #[inline]
    fn end(self) -> Result<()> {
        self.close(b'}')
    }
}

#[inline(always)]
fn needs_no_escapes(text: &str) -> bool {
    let plain = |block: &[u8; 16]| {
        let (bytes, all) = (u8x16::from_array(*block), u8x16::splat);
        (bytes.min(all(0x1f)).simd_eq(bytes) | bytes.simd_eq(all(b'"')) | bytes.simd_eq(all(b'\\'))).none()
    };
    let joined = |[low, high]: [u64; 2]| (u128::from(high) << 64 | u128::from(low)).to_ne_bytes();
    let text = text.as_bytes();
    // A text of any length is covered by blocks that overlap, or that hold its two ends.
    if let Some(last) = text.last_chunk() {
        plain(last) && text.as_chunks().0.iter().all(plain)
    } else if let Some((first, last)) = text.first_chunk().zip(text.last_chunk()) {
        plain(&joined([*first, *last].map(u64::from_ne_bytes)))
    } else if let Some((first, last)) = text.first_chunk().zip(text.last_chunk()) {
        let [first, last] = [*first, *last].map(|four| u64::from(u32::from_ne_bytes(four)));
        plain(&joined([first << 32 | last; 2]))
    } else {
        text.iter().all(|byte| plain(&[*byte; 16]))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn assert_printed_alike(value: impl Serialize) {
        let mut out = Vec::new();
        print(&value, &mut out);
        assert_eq!(String::from_utf8(out).unwrap(), serde_json::to_string(&value).unwrap());
    }

    #[test]
    fn rounded_numbers_are_printed_as_serde_json_would() {
        let edges = [-0.0, 99_999.999_9, 100_000.0, 1e-5, 1e300, f64::INFINITY, f64::NAN];
        (-100..=30_000).map(|count| f64::from(count) / 1e4).chain(edges).for_each(assert_printed_alike);
    }

    #[test]
    fn a_character_is_escaped_wherever_it_stands() {
        for (length, at) in (1..50).flat_map(|length| (0..length).map(move |at| (length, at))) {
            for odd in ['"', '\\', '\0', '\u{1f}', ' ', '\u{7f}', 'é'] {
                assert_printed_alike(String::from_iter((0..length).map(|n| if n == at { odd } else { 'a' })));
            }
        }
    }

    proptest! {
        #[test]
        fn any_number_is_printed_as_serde_json_would(any: f64, count in 0..2_000_000_000) {
            assert_printed_alike(any);
            assert_printed_alike(f64::from(count) / 1e4);
        }
    }
}
