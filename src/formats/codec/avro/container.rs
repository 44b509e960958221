//! Avro's object container files.
//!
//! This reader is our own because apache-avro's allows a block only as much memory as one event, and
//! gives up the rest of a file at the first bad record.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};

use super::writer_schema::SelfContained;
use crate::domain::event::Event;
use crate::domain::limits;
use crate::formats::codec::{BadRecord, event_from_value, zstd};
use crate::scoring::digest::Embedder;

pub const MAGIC: &[u8] = b"Obj\x01";
/// Packed or not. Most writers' blocks have 64 kB, but some put a whole table in one.
const BLOCK_BYTES: u64 = 256 << 20;

type Unpack = fn(Vec<u8>) -> io::Result<Vec<u8>>;

/// Each event, or why there is none, with its record's number. An `Err` ends the file.
pub struct Container<R> {
    input: R,
    layout: SelfContained,
    unpack: Unpack,
    embedder: Option<&'static Embedder>,
    marker: [u8; 16],
    block: Vec<u8>,
    at: usize,
    /// Records still to come in the block.
    left: usize,
    number: usize,
    finished: bool,
}

impl<R: Read> Container<R> {
    /// `input` is what follows `MAGIC`.
    pub fn open(mut input: R) -> io::Result<Self> {
        let (metadata, marker) = header(&mut input).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => invalid("the Avro file ends inside its header"),
            _ => error,
        })?;
        let text = |key: &str| metadata.get(key.as_bytes()).map(|value| String::from_utf8_lossy(value));
        let schema = text("avro.schema").ok_or_else(|| invalid("the Avro file has no schema"))?;
        let layout = SelfContained::parse(&schema, &[]).map_err(invalid)?;
        let unpack = match text("avro.codec").as_deref().unwrap_or("null") {
            "null" => Ok,
            "deflate" => deflate,
            "snappy" => snappy,
            "zstandard" => zstandard,
            other => {
                let remedy = "write it with null, deflate, snappy or zstandard";
                return Err(invalid(format!("the Avro codec {other:.40?} isn't supported: {remedy}")));
            }
        };
        Ok(Self {
            input,
            layout,
            unpack,
            embedder: None,
            marker,
            block: Vec::new(),
            at: 0,
            left: 0,
            number: 0,
            finished: false,
        })
    }

    pub fn with(self, embedder: Option<&'static Embedder>) -> Self {
        Self { embedder, ..self }
    }

    /// The next block's count and its bytes, still packed.
    fn next_block(&mut self) -> io::Result<Option<(usize, Vec<u8>)>> {
        let mut first = Vec::new();
        if self.input.by_ref().take(1).read_to_end(&mut first)? == 0 {
            return Ok(None);
        }
        let count = long(&mut first.chain(&mut self.input))?;
        let count = u64::try_from(count).ok().filter(|count| *count <= BLOCK_BYTES);
        let count = count.ok_or_else(|| invalid("a block has an impossible number of records"))?;
        let packed = bytes(&mut self.input, BLOCK_BYTES)?;
        if array(&mut self.input)? != self.marker {
            return Err(invalid("a block doesn't end with the file's marker"));
        }
        Ok(Some((count as usize, packed)))
    }

    fn record(&mut self) -> (usize, Result<Event, BadRecord>) {
        let mut rest = &self.block[self.at..];
        let read = self.layout.read(&mut rest);
        let end = self.block.len() - rest.len();
        match read {
            Err(why) => self.abandon_block(&why),
            Ok(_) if end == self.at => self.abandon_block(&"the Avro record is empty"),
            Ok(_) if self.left == 1 && !rest.is_empty() => {
                self.abandon_block(&"not valid Avro: the block goes on past its last record")
            }
            Ok(record) => {
                (self.at, self.left, self.number) = (end, self.left - 1, self.number + 1);
                (self.number, event_from_value(&record, self.embedder))
            }
        }
    }

    /// Nothing says where the next record of a block begins.
    fn abandon_block(&mut self, why: &dyn std::fmt::Display) -> (usize, Result<Event, BadRecord>) {
        let (first, last) = (self.number + 1, self.number + std::mem::take(&mut self.left));
        self.number = last;
        let others = format!("; its block is left out from here to record {last}");
        (first, Err(BadRecord::new(format!("{why}{}", if last > first { &others } else { "" }))))
    }
}

impl<R: Read> Iterator for Container<R> {
    type Item = io::Result<(usize, Result<Event, BadRecord>)>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.left == 0 {
            if self.finished {
                return None;
            }
            let block = self.next_block();
            self.finished = block.is_err();
            let lost = |why: &dyn std::fmt::Display| {
                let why = format!("not valid Avro: {why}, so nothing from here on can be read");
                Some(Ok((self.number + 1, Err(BadRecord::new(why)))))
            };
            let packed;
            (self.left, packed) = match block {
                Ok(block) => block?,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return lost(&"the file ends inside a block");
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => return lost(&error),
                Err(error) => return Some(Err(error)),
            };
            match (self.unpack)(packed) {
                Ok(block) if self.left == 0 && !block.is_empty() => {
                    return Some(
                        Ok(self.abandon_block(&"not valid Avro: a block of no records isn't empty")),
                    );
                }
                Ok(block) => (self.block, self.at) = (block, 0),
                Err(why) => {
                    return Some(Ok(self.abandon_block(&format!("can't unpack an Avro block: {why}"))));
                }
            }
        }
        Some(Ok(self.record()))
    }
}

type Metadata = BTreeMap<Vec<u8>, Vec<u8>>;

fn header(input: &mut impl Read) -> io::Result<(Metadata, [u8; 16])> {
    let (mut metadata, limit) = (Metadata::new(), limits::EVENT_BYTES as u64);
    let input = &mut input.take(limit);
    loop {
        let count = long(input)?;
        if count == 0 {
            return Ok((metadata, array(input)?));
        } else if count < 0 {
            // A negative count is followed by the entries' size.
            long(input)?;
        }
        for _ in 0..count.unsigned_abs() {
            metadata.insert(bytes(input, limit)?, bytes(input, limit)?);
        }
    }
}

fn long(input: &mut impl Read) -> io::Result<i64> {
    let mut zigzag = 0;
    for shift in (0..64).step_by(7) {
        let [byte] = array(input)?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    Err(invalid("an Avro number is too long"))
}

fn array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

/// Takes memory as the bytes come, and not as their length promises.
fn bytes(input: &mut impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let stated = long(input)?;
    let length = u64::try_from(stated).ok().filter(|length| *length <= limit);
    let length = length.ok_or_else(|| invalid(format!("a length is {stated}, and the limit is {limit}")))?;
    let mut bytes = Vec::new();
    match input.take(length).read_to_end(&mut bytes)? as u64 {
        read if read < length => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(bytes),
    }
}

fn deflate(packed: Vec<u8>) -> io::Result<Vec<u8>> {
    let mut block = Vec::new();
    flate2::bufread::DeflateDecoder::new(&packed[..]).take(BLOCK_BYTES + 1).read_to_end(&mut block)?;
    within_limit(block.len()).map(|()| block)
}

fn snappy(packed: Vec<u8>) -> io::Result<Vec<u8>> {
    let (packed, checksum) = packed.split_last_chunk().ok_or_else(|| invalid("it has no checksum"))?;
    within_limit(snap::raw::decompress_len(packed)?)?;
    let (block, mut crc) = (snap::raw::Decoder::new().decompress_vec(packed)?, flate2::Crc::new());
    crc.update(&block);
    if crc.sum() == u32::from_be_bytes(*checksum) { Ok(block) } else { Err(invalid("its checksum is wrong")) }
}

fn zstandard(packed: Vec<u8>) -> io::Result<Vec<u8>> {
    let mut block = Vec::new();
    zstd::Decoder::new(&packed[..]).take(BLOCK_BYTES + 1).read_to_end(&mut block)?;
    within_limit(block.len()).map(|()| block)
}

fn within_limit(unpacked: usize) -> io::Result<()> {
    let fits = unpacked as u64 <= BLOCK_BYTES;
    fits.then_some(()).ok_or_else(|| invalid(format!("it has more than {BLOCK_BYTES} bytes")))
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}
