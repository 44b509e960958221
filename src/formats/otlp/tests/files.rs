//! The layouts of files.

use std::io::{self, Read};

use super::*;
use crate::formats::codec::json_stream::RECORD_BYTES;
use crate::formats::item::Item;

fn read(file: &[u8]) -> Option<Vec<Item>> {
    let (settings, mut is_otlp) = (Config::with("").unwrap().otlp, true);
    // A byte at a time, as from a slow pipe.
    let items = read_or(io::BufReader::with_capacity(1, file), &settings, |rest| {
        assert_eq!(io::read_to_string(rest).unwrap().as_bytes(), file);
        is_otlp = false;
        std::iter::empty()
    });
    is_otlp.then(|| items.map(Result::unwrap).collect())
}

#[test]
fn every_layout_and_spelling_of_a_file_gives_the_same_events_in_order_of_time() {
    let [late, early] =
        [2, 1].map(|n| traces(&[span(n, 0, [n.into(), 9], chat(u64::from(n) * 100, json!({})))]));
    let lines = format!("{late}\n{early}\n{late}\n");
    let respelled =
        |pairs: &[(&str, &str)]| pairs.iter().fold(lines.clone(), |text, (from, to)| text.replace(from, to));
    let expected = events(&json!([early, late]));
    assert_eq!(expected.len(), 2);
    for file in [
        format!("{{\"resourceMetrics\": []}}\n{lines}{{\"resourceSpans\": [{{"),
        format!("\u{feff}{:#}", json!([late, early])).replace('\n', "\r\n"),
        format!("\n{late:#}\n{early:#}"),
        respelled(&[("resourceSpans", "batches"), ("scopeSpans", "instrumentationLibrarySpans")]),
        respelled(&[("resourceSpans", "resource_spans"), ("spanId", "span_id"), ("intValue", "int_value")]),
        respelled(&[(TRACE, "CvdlGRbNQ92ESOshHIAxnA=="), ("0000000000000001", "AAAAAAAAAAE=")]),
        respelled(&[
            (TRACE, &TRACE.to_uppercase()),
            (":100}", ":\"100\"}"),
            (&format!("\"{}\"", nanos(1)), &nanos(1)),
        ]),
    ] {
        let found = read(file.as_bytes()).unwrap().into_iter().filter_map(|item| match item {
            Item::Event { event, .. } => Some(json!(event)),
            Item::Note { .. } => None,
            bad => panic!("{bad:?}"),
        });
        assert_eq!(Vec::from_iter(found), expected, "{file}");
    }
}

#[test]
fn protobuf_is_told_from_text_that_starts_with_a_newline() {
    use opentelemetry_proto::tonic::logs::v1::{LogRecord, LogsData, ResourceLogs, ScopeLogs};
    use prost::Message;

    // One of these lengths is the code of a bracket.
    for length in 80..130 {
        let log_records = vec![LogRecord {
            observed_time_unix_nano: 1,
            event_name: "x".repeat(length),
            ..LogRecord::default()
        }];
        let scope_logs = vec![ScopeLogs { log_records, ..ScopeLogs::default() }];
        let bytes = LogsData { resource_logs: vec![ResourceLogs { scope_logs, ..ResourceLogs::default() }] }
            .encode_to_vec();
        assert!(Encoding::of(&bytes).decode(&bytes).unwrap()[0].is_log);
        let framed = [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat().repeat(2);
        for (file, count) in [(bytes, "1 of 1 "), (framed, "2 of 2 ")] {
            assert!(matches!(&read(&file).unwrap()[0], Item::Note { text, .. } if text.starts_with(count)));
        }
    }
    for text in ["", "\n{\n\"type\": \"llm_call\"}", "[]", "{\"batches\": 3}", "{\"trace\": {\"id\": 1}}"] {
        assert_eq!(read(text.as_bytes()), None, "{text}");
    }
}

#[test]
fn a_protobuf_request_past_the_limit_is_refused_and_costs_no_other() {
    // One resource, with one scope, with one span that says nothing.
    let request = &[0x0a, 4, 0x12, 2, 0x12, 0][..];
    let framed = &[&6_u32.to_be_bytes(), request].concat()[..];
    let length = (RECORD_BYTES as u32 + 1).to_be_bytes();
    let long = length.chain(io::repeat(0).take(RECORD_BYTES as u64 + 1));
    let (endless, among_others) = (request.chain(io::repeat(0)), framed.chain(long).chain(framed));
    for (file, number, rest) in
        [(Box::new(endless) as Box<dyn Read>, 1, "no model call"), (Box::new(among_others), 2, "2 of 2 ")]
    {
        let (file, settings) = (io::BufReader::new(file), Config::with("").unwrap().otlp);
        let items = Vec::from_iter(read_or(file, &settings, |_| std::iter::empty()).map(Result::unwrap));
        let [Item::Bad { line, why }, Item::Note { text, .. }, ..] = &items[..] else { panic!("{items:?}") };
        assert!(
            *line == number && why.problem.contains("limit of 128 MiB") && text.contains(rest),
            "{items:?}"
        );
    }
}
