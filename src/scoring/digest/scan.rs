//! Tests many bytes at once, and gives a bit for each. Byte by byte, most of the time goes on
//! branches that the processor has guessed wrongly.

use std::ops::RangeInclusive;

use wide::u8x16;

#[derive(Clone, Copy)]
pub struct Sixteen(u8x16);

/// For each of sixteen bytes, whether it passed a test.
pub type Passes = u8x16;

impl Sixteen {
    #[inline]
    pub fn is(self, byte: u8) -> Passes {
        self.0.simd_eq(u8x16::splat(byte))
    }

    #[inline]
    pub fn within(self, range: RangeInclusive<u8>) -> Passes {
        let above_start = self.0 - u8x16::splat(*range.start());
        above_start.min(u8x16::splat(range.end() - range.start())).simd_eq(above_start)
    }
}

/// The `N` bytes from `at`, with zeros past the end.
#[inline]
pub fn padded<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let rest = &bytes[at..];
    rest.first_chunk().copied().unwrap_or_else(|| {
        let mut last = [0; N];
        last[..rest.len()].copy_from_slice(rest);
        last
    })
}

/// A bit for each of up to 64 bytes that passes `test`.
#[inline]
pub fn bits<const N: usize>(block: &[u8; N], test: impl Fn(Sixteen) -> Passes) -> u64 {
    block
        .as_chunks()
        .0
        .iter()
        .rfold(0, |bits, part| bits << 16 | u64::from(test(Sixteen(u8x16::from_array(*part))).to_bitmask()))
}

/// The places of the bits that are set, lowest first.
#[inline]
pub fn places(mut bits: u64) -> impl Iterator<Item = usize> {
    (0..bits.count_ones()).map(move |_| {
        let lowest = bits.trailing_zeros() as usize;
        bits &= bits - 1;
        lowest
    })
}

fn find(bytes: &[u8], mut marks: impl FnMut(&[u8; 64]) -> u64) -> Vec<usize> {
    let mut found = Vec::with_capacity(bytes.len().min(1 << 14) / 2);
    for at in (0..=bytes.len()).step_by(64) {
        found.extend(places(marks(&padded(bytes, at))).map(|place| at + place));
    }
    found
}

/// Where the bytes that pass `test` are. A zero must not pass.
pub fn positions(bytes: &[u8], test: impl Fn(Sixteen) -> Passes) -> Vec<usize> {
    find(bytes, |block| bits(block, &test))
}

/// Where each stretch of bytes that pass `test` starts and ends, in turn. A zero must not pass.
pub fn edges(bytes: &[u8], test: impl Fn(Sixteen) -> Passes) -> Vec<usize> {
    let mut before = 0;
    find(bytes, |block| {
        let inside = bits(block, &test);
        inside ^ (inside << 1 | std::mem::replace(&mut before, inside >> 63))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_scan_finds_what_a_plain_search_does(bytes in prop::collection::vec(0..6_u8, 0..200)) {
            let (test, passes) = (|bytes: Sixteen| bytes.within(1..=3) | bytes.is(5), |byte| byte % 4 > 0);
            assert_eq!(positions(&bytes, test), Vec::from_iter((0..bytes.len()).filter(|at| passes(bytes[*at]))));
            let plain = bytes.split(|byte| !passes(*byte)).filter(|run| !run.is_empty());
            assert!(edges(&bytes, test).chunks(2).map(|run| &bytes[run[0]..run[1]]).eq(plain));
        }
    }
}
