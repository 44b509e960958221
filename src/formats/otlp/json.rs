//! OTLP in JSON, as exporters and trace stores really write it: ids in hex or base64, numbers in quotes
//! or not, enums by name or number, and keys in either case style.

use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::Value;

use super::entry::{Entry, hex, is_wanted};
use super::values::{Attributes, Nanos, SpanEvent};
use crate::formats::codec::json_stream::Records;
use crate::formats::codec::{BadRecord, json};

type Read<T> = Result<T, BadRecord>;

const RESOURCES: &[&str] = &["resourceSpans", "resourceLogs", "batches"];
const SCOPES: &[&str] =
    &["scopeSpans", "scopeLogs", "instrumentationLibrarySpans", "instrumentationLibraryLogs"];

/// Takes one request, an array of them, or one on each line.
pub fn decode(bytes: &[u8]) -> Read<Vec<Entry>> {
    let bytes = &*json::as_utf8(bytes);
    let requests = match json::parse(bytes) {
        Ok(Value::Array(requests)) => requests,
        Ok(request) => vec![request],
        Err(why) => {
            let lines = Records::new(bytes).flatten().map(|record| json::parse(&record.bytes).ok());
            lines.collect::<Option<Vec<_>>>().filter(|requests| requests.len() > 1).ok_or(why)?
        }
    };
    let mut entries = Vec::new();
    requests.iter().try_for_each(|one| request(one, &mut entries))?;
    Ok(entries)
}

fn request(request: &Value, entries: &mut Vec<Entry>) -> Read<()> {
    // Tempo's newer API wraps it.
    let request = request.get("trace").unwrap_or(request);
    let is_known = RESOURCES.iter().chain(&["resourceMetrics"]).any(|key| find(request, key).is_some());
    if !is_known && request.as_object().is_none_or(|fields| !fields.is_empty()) {
        return Err(BadRecord::new("not OTLP: expected an object with resourceSpans or resourceLogs"));
    }
    for group in objects(request, RESOURCES)? {
        let resource = Arc::new(attributes(&group["resource"])?);
        for scoped in objects(group, SCOPES)? {
            let scope = find(scoped, "scope").unwrap_or(field(scoped, "instrumentationLibrary"));
            let scope = text(scope, "name").into();
            let origin = Entry { scope, resource: Arc::clone(&resource), ..Entry::default() };
            for one in objects(scoped, &["spans"])? {
                entries.push(span(one, origin.clone())?);
            }
            for one in objects(scoped, &["logRecords"])? {
                entries.push(log(one, origin.clone())?);
            }
        }
    }
    Ok(())
}

fn span(span: &Value, origin: Entry) -> Read<Entry> {
    let entry = Entry {
        name: text(span, "name").into(),
        trace_id: id(span, "traceId"),
        span_id: id(span, "spanId"),
        parent_id: id(span, "parentSpanId"),
        start: time(span, "startTimeUnixNano")?,
        end: time(span, "endTimeUnixNano")?,
        attributes: attributes(span)?,
        ..origin
    };
    let status = &span["status"];
    let failed = status["code"] == 2 || matches!(text(status, "code"), "2" | "STATUS_CODE_ERROR");
    let event = |event| Ok(SpanEvent { name: text(event, "name").into(), attributes: attributes(event)? });
    let events = objects(span, &["events"])?.into_iter().map(event).collect::<Read<Vec<_>>>()?;
    Ok(entry.into_span(failed, text(status, "message"), &events))
}

fn log(record: &Value, origin: Entry) -> Read<Entry> {
    let entry = Entry {
        name: text(record, "eventName").into(),
        trace_id: id(record, "traceId"),
        parent_id: id(record, "spanId"),
        end: time(record, "timeUnixNano")?,
        attributes: attributes(record)?,
        ..origin
    };
    Ok(entry.into_log(time(record, "observedTimeUnixNano")?, text(&record["body"], "stringValue")))
}

/// `key` is in camel case, and is also found in snake case.
fn find<'a>(object: &'a Value, key: &str) -> Option<&'a Value> {
    let spells_key = |name: &str| {
        let letters = name.bytes().filter(|letter| *letter != b'_');
        letters.eq(key.bytes().map(|letter| letter.to_ascii_lowercase()))
    };
    object.get(key).or_else(|| Some(object.as_object()?.iter().find(|(name, _)| spells_key(name))?.1))
}

fn field<'a>(object: &'a Value, key: &str) -> &'a Value {
    find(object, key).unwrap_or(&Value::Null)
}

fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    field(object, key).as_str().unwrap_or_default()
}

fn objects<'a>(object: &'a Value, keys: &[&str]) -> Read<Vec<&'a Value>> {
    let mut all = Vec::new();
    for key in keys {
        match field(object, key) {
            Value::Null => {}
            Value::Array(items) if items.iter().all(Value::is_object) => all.extend(items),
            _ => return Err(BadRecord::at(*key, "expected a list of objects")),
        }
    }
    Ok(all)
}

/// An id that is neither hex nor base64 still tells spans apart.
fn id(object: &Value, key: &str) -> String {
    let id = text(object, key);
    if id.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return if id.bytes().all(|digit| digit == b'0') { String::new() } else { id.to_lowercase() };
    }
    let bytes = STANDARD_NO_PAD.decode(id.trim_end_matches('=').replace('-', "+").replace('_', "/"));
    bytes
        .ok()
        .filter(|bytes| matches!(bytes.len(), 8 | 16))
        .map_or_else(|| id.to_owned(), |bytes| hex(&bytes))
}

fn time(object: &Value, key: &str) -> Read<Nanos> {
    let digits = match field(object, key) {
        Value::Null => return Ok(0),
        Value::String(digits) if digits.is_empty() => return Ok(0),
        Value::String(digits) => digits.clone(),
        other => other.to_string(),
    };
    let rounded = || digits.parse::<f64>().ok().filter(|nanos| *nanos >= 0.0).map(|nanos| nanos as u64);
    digits.parse().ok().or_else(rounded).ok_or_else(|| BadRecord::at(key, "expected nanoseconds since 1970"))
}

fn attributes(owner: &Value) -> Read<Attributes> {
    Ok(pairs(objects(owner, &["attributes"])?))
}

fn pairs<'a>(pairs: impl IntoIterator<Item = &'a Value>) -> Attributes {
    let wanted = pairs.into_iter().filter(|pair| is_wanted(text(pair, "key")));
    wanted.map(|pair| (text(pair, "key").to_owned(), value(&pair["value"]))).collect()
}

fn value(any: &Value) -> Value {
    let kinds = ["stringValue", "intValue", "doubleValue", "boolValue", "arrayValue", "kvlistValue"];
    let given = kinds.into_iter().map(|kind| (kind, field(any, kind))).find(|(_, inner)| !inner.is_null());
    let Some((kind, inner)) = given else { return Value::Null };
    let items = inner["values"].as_array().into_iter().flatten();
    match (kind, inner) {
        ("arrayValue", _) => items.map(value).collect(),
        ("kvlistValue", _) => pairs(items).into(),
        ("doubleValue", Value::Number(number)) => number.as_f64().into(),
        ("intValue" | "doubleValue", Value::String(digits)) => {
            digits.parse().unwrap_or_else(|_| inner.clone())
        }
        _ => inner.clone(),
    }
}
