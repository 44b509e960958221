//! Files as people save them: gzipped, in UTF-16, or with a byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

/// The input as UTF-8. A leading mark is left for the reader to skip.
pub fn decoded<'a>(input: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let (start, input) = peek(input)?;
    match start[..] {
        [0x1f, 0x8b] => {
            let (start, input) = peek(MultiGzDecoder::new(input))?;
            as_utf8(&start, input)
        }
        _ => as_utf8(&start, input),
    }
}

fn peek(mut input: impl Read) -> io::Result<(Vec<u8>, impl BufRead)> {
    let mut start = Vec::new();
    input.by_ref().take(2).read_to_end(&mut start)?;
    Ok((start.clone(), BufReader::with_capacity(1 << 16, Cursor::new(start).chain(input))))
}

fn as_utf8<'a>(start: &[u8], mut input: impl BufRead + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let unit = match start {
        [0xff, 0xfe] => u16::from_le_bytes,
        [0xfe, 0xff] => u16::from_be_bytes,
        _ => return Ok(Box::new(input)),
    };
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes)?;
    let units = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit));
    Ok(Box::new(Cursor::new(String::from_utf16_lossy(&units))))
}

pub fn read_text(path: &Path) -> io::Result<String> {
    let text = io::read_to_string(decoded(File::open(path)?)?)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
