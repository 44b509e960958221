//! Estimates the memory that decoding will take, without taking any.
//!
//! A body's size says little: text decodes to about its own size, and a list of small objects to
//! eighty times that. So the estimates count structure.

use prost::encoding::{WireType, decode_key, decode_varint};

/// The record's own copy, the decoded strings, and one more while they are printed or digested.
const COPIES: usize = 3;
/// The first node of a `serde_json` map.
const OBJECT_BYTES: usize = 640;
/// The first allocation of a list.
const LIST_BYTES: usize = 128;
/// A value in a list or a map, with the room that those leave to grow.
const ITEM_BYTES: usize = 64;
/// An event, and the report and state record that it may give before they are stored.
pub const EVENT_BYTES: usize = 4096;
/// A protobuf field by its depth in an OTLP request: a resource, a scope, a span with its event, an
/// attribute, its key and value, and the value's content.
const FIELD_BYTES: [usize; 6] = [1024, 1024, 3072, 200, 64, 32];
/// Deeper still are lists and maps.
const NESTED_FIELD_BYTES: usize = 256;
/// The decoder refuses anything deeper.
const DEEPEST: usize = 100;

pub fn of_json(bytes: &[u8]) -> usize {
    let (mut outer, mut embedded, mut rest) = (0, 0, bytes);
    while !rest.is_empty() {
        let (before, quoted) = rest.split_at(memchr::memchr(b'"', rest).unwrap_or(rest.len()));
        let (string, after) = split_string(quoted.get(1..).unwrap_or_default());
        outer += structure(before);
        embedded = embedded.max(embedded_json(string));
        rest = after;
    }
    COPIES * bytes.len() + outer + embedded
}

pub fn of_protobuf(bytes: &[u8]) -> usize {
    let mut embedded = 0;
    COPIES * bytes.len() + fields(bytes, 0, &mut embedded) + embedded
}

fn structure(json: &[u8]) -> usize {
    let count = |mark| memchr::memchr_iter(mark, json).count();
    count(b'{') * OBJECT_BYTES + count(b'[') * LIST_BYTES + count(b',') * ITEM_BYTES
}

/// A string may hold JSON, such as a call's messages. Those are parsed one at a time.
fn embedded_json(string: &[u8]) -> usize {
    if matches!(string.trim_ascii_start(), [b'{' | b'[', ..]) { structure(string) } else { 0 }
}

/// Takes what follows an opening quote. Returns the string, and what follows its closing quote.
fn split_string(bytes: &[u8]) -> (&[u8], &[u8]) {
    let is_escaped = |at: usize| bytes[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
    // No string spans lines, so a broken line hides nothing of the next.
    let end = memchr::memchr2_iter(b'"', b'\n', bytes).find(|at| bytes[*at] == b'\n' || !is_escaped(*at));
    end.map_or((bytes, &[]), |end| (&bytes[..end], &bytes[end + 1..]))
}

/// Without the schema, text is read as a message for as long as it passes for one, which is seldom long.
fn fields(mut message: &[u8], depth: usize, embedded: &mut usize) -> usize {
    let mut total = 0;
    while depth < DEEPEST
        && let Some(content) = next_field(&mut message)
    {
        let Some(content) = content else { continue };
        total += FIELD_BYTES.get(depth).unwrap_or(&NESTED_FIELD_BYTES);
        // `{` and `[` would be the tags of groups, which OTLP doesn't have.
        match content {
            [b'{' | b'[', ..] => *embedded = structure(content).max(*embedded),
            _ => total += fields(content, depth + 1, embedded),
        }
    }
    total
}

/// None at the end, or where the bytes stop being a message. Only a field with a length has content.
fn next_field<'a>(message: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let (_, wire_type) = decode_key(message).ok()?;
    match wire_type {
        WireType::LengthDelimited => {
            let length = decode_varint(message).ok()?;
            message.split_off(..length as usize).map(Some)
        }
        WireType::Varint => decode_varint(message).ok().map(|_| None),
        WireType::SixtyFourBit => message.split_off(..8).map(|_| None),
        WireType::ThirtyTwoBit => message.split_off(..4).map(|_| None),
        WireType::StartGroup | WireType::EndGroup => Some(None),
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, TracesData};
    use prost::Message;
    use serde_json::json;

    use super::*;

    #[test]
    fn json_costs_by_its_structure_and_prose_only_by_its_size() {
        let objects = json!(vec![json!({"a": "\\"}); 1000]).to_string();
        let prose = json!({"text": format!("see {objects}")}).to_string();
        assert!(of_json(objects.as_bytes()) > 1000 * OBJECT_BYTES);
        assert!(of_json(json!({"messages": objects}).to_string().as_bytes()) > 1000 * OBJECT_BYTES);
        assert!(of_json(format!("{{\"broken\n{objects}").as_bytes()) > 1000 * OBJECT_BYTES);
        assert!(of_json(prose.as_bytes()) < 4 * prose.len());
    }

    #[test]
    fn protobuf_costs_by_its_spans_and_prose_only_by_its_size() {
        let request = |spans| {
            let scope_spans = vec![ScopeSpans { spans, ..ScopeSpans::default() }];
            let resource_spans = vec![ResourceSpans { scope_spans, ..ResourceSpans::default() }];
            TracesData { resource_spans }.encode_to_vec()
        };
        assert!(of_protobuf(&request(vec![Span::default(); 1000])) > 2000 * size_of::<Span>());
        let prose = request(vec![Span { name: "Some words. ".repeat(10_000), ..Span::default() }]);
        assert!(of_protobuf(&prose) < 4 * prose.len());
    }
}
