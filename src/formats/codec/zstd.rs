//! Reads all the frames of a Zstandard stream. The crate's own reader stops after the first.

use std::io::{self, BufRead, ErrorKind, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub const MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

pub struct Decoder<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(input: R) -> Self {
        Self { input, frame: FrameDecoder::new() }
    }

    /// Returns whether there is one.
    fn next_frame(&mut self) -> io::Result<bool> {
        while !self.input.fill_buf()?.is_empty() {
            match self.frame.reset(&mut self.input) {
                Ok(()) => return Ok(true),
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    io::copy(&mut self.input.by_ref().take(length.into()), &mut io::sink())?;
                }
                Err(why) => return Err(damaged(why)),
            }
        }
        Ok(false)
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.input, one_block).map_err(damaged)?;
            } else if !self.next_frame()? {
                return Ok(0);
            }
        }
        self.frame.read(buffer)
    }
}

fn damaged(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("not valid zstd: {why}"))
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    #[test]
    fn every_frame_is_read_and_damage_is_an_error() {
        let frame = |text: &str| compress_to_vec(text.as_bytes(), CompressionLevel::Fastest);
        let read = |packed: &[u8]| io::read_to_string(Decoder::new(packed));
        let (long, skippable) = ("one ".repeat(100_000), b"\x50\x2a\x4d\x18\x02\0\0\0ab".to_vec());
        let packed = [frame(&long), skippable, frame("two")].concat();
        assert_eq!(read(&packed).unwrap(), long + "two");
        assert!(read(&packed[..packed.len() - 5]).is_err());
    }
}
