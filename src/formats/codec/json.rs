//! One JSON value, with errors that a user can act on.

use std::borrow::Cow;
use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::BadRecord;

pub fn print(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("our types are valid JSON")
}

/// Takes off a byte-order mark, and turns the UTF-16 that one may announce into UTF-8. Other bytes pass as they are.
pub fn utf8_reader(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

/// As `utf8_reader`, with no copy of a text that starts in ASCII.
pub fn as_utf8(bytes: &[u8]) -> Cow<'_, [u8]> {
    if bytes.first().is_none_or(u8::is_ascii) {
        return bytes.into();
    }
    let mut text = Vec::new();
    utf8_reader(bytes).read_to_end(&mut text).expect("bytes in memory can be read");
    text.into()
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BadRecord> {
    parse_with(bytes, |bytes| serde_json::from_slice(bytes))
}

/// For a reader that borrows from the bytes, which may be a mended copy.
pub fn parse_with<T>(bytes: &[u8], read: impl Fn(&[u8]) -> serde_json::Result<T>) -> Result<T, BadRecord> {
    read(bytes).or_else(|error| {
        let mended = without_half_characters(bytes).and_then(|bytes| read(&bytes).ok());
        mended.ok_or_else(|| describe(&error, bytes))
    })
}

fn describe(error: &serde_json::Error, bytes: &[u8]) -> BadRecord {
    // Its line counts from the start of the record, which would mislead beside the file's line.
    let (message, column) = (error.to_string(), error.column());
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    let line = bytes.split(|byte| *byte == b'\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let cause = match line.get(column.saturating_sub(1)..).unwrap_or_default() {
        [b'N', b'a', b'N', ..] | [b'I', b'n', b'f', ..] if error.is_syntax() => {
            "NaN and Infinity must be null"
        }
        [0, ..] => "it has a zero byte, as UTF-16 with no byte-order mark does",
        _ if cause.contains("unicode") && str::from_utf8(line).is_err() => "the text isn't UTF-8",
        _ => cause,
    };
    match error.line() {
        _ if error.is_data() => BadRecord::new(unquoted(cause)),
        _ if error.is_eof() => BadRecord::new("not valid JSON: it ends before it is complete"),
        1 => BadRecord::new(format!("not valid JSON: {cause}, at column {column}")),
        line => BadRecord::new(format!("not valid JSON: {cause}, {} lines further down", line - 1)),
    }
}

/// serde quotes a string that it didn't expect, which may be someone's text.
fn unquoted(cause: &str) -> String {
    match (cause.split_once("string \""), cause.rsplit_once(", expected ")) {
        (Some((before, _)), Some((_, expected))) => format!("{before}a string, expected {expected}"),
        _ => cause.to_owned(),
    }
}

/// JavaScript agents that truncate output can cut an emoji in two. That is no reason to lose a call.
fn without_half_characters(bytes: &[u8]) -> Option<Vec<u8>> {
    let unit = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (None, 0);
    while at < bytes.len() {
        at += match (unit(at), unit(at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 12,
            (Some(0xd800..=0xdfff), _) => {
                mended.get_or_insert_with(|| bytes.to_vec())[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ if bytes[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}
