//! What was written with a released schema still reads. A field that is added to a current schema
//! needs only a default, there and in its struct.

use apache_avro::schema_compatibility::{Compatibility, SchemaCompatibility};
use serde_json::{Value, json};

use super::*;
use crate::formats::codec::{confluent, decode_event, decode_event_with, decode_report_with};

/// The datum of `value`, with no help from our own types.
fn written(source: &str, value: Value) -> Vec<u8> {
    let schema = parse(source);
    let value = apache_avro::types::Value::try_from(value).unwrap().resolve(&schema).unwrap();
    GenericDatumWriter::builder(&schema).build().unwrap().write_value_to_vec(value).unwrap()
}

fn event() -> Value {
    json!({"type": "llm_call", "agent_id": "a", "model": "gpt-5", "input_tokens": 9000, "cache_read_tokens": 8000})
}

#[test]
fn released_fingerprints_are_those_that_fastavro_computes() {
    let fingerprints = [EVENT_SCHEMAS[1], REPORT_SCHEMAS[1]].map(|source| fingerprint(&headers(source)[0]));
    assert_eq!(fingerprints, ["a4111a5af6ffe739", "690c0e88b9c41ca4"]);
}

#[test]
fn a_registry_finds_the_current_schemas_backward_compatible() {
    for [current, released] in [EVENT_SCHEMAS, REPORT_SCHEMAS] {
        let verdict = SchemaCompatibility::can_read(&parse(released), &parse(current));
        assert_eq!(verdict.unwrap(), Compatibility::Full);
    }
}

#[test]
fn an_event_of_any_version_reads_under_both_fingerprints_and_from_a_registry() {
    let expected = decode_event(event().to_string().as_bytes()).unwrap();
    for source in EVENT_SCHEMAS {
        let datum = written(source, event());
        for header in headers(source) {
            assert_eq!(decode_event(&[header, datum.clone()].concat()).unwrap(), expected);
        }
        let schema = WriterSchema::avro(source, &[]).unwrap();
        assert_eq!(
            decode_event_with(&[confluent::prefix(7), datum].concat(), Some(&schema), None).unwrap(),
            expected
        );
    }
}

#[cfg(feature = "daemon")]
#[test]
fn an_event_of_any_version_reads_from_a_container_file() {
    for schema in EVENT_SCHEMAS.map(parse) {
        let mut writer = apache_avro::Writer::new(&schema, Vec::new()).unwrap();
        let value = apache_avro::types::Value::try_from(event()).unwrap().resolve(&schema).unwrap();
        writer.append_value(value).unwrap();
        let file = writer.into_inner().unwrap();
        let records = container::Container::open(&file[container::MAGIC.len()..]).unwrap();
        let events = Vec::from_iter(records.map(|record| record.unwrap().1));
        assert_eq!(events, [decode_event(event().to_string().as_bytes())]);
    }
}

#[test]
fn a_released_report_reads_under_both_fingerprints_and_with_or_without_a_registry() {
    let sample = include_bytes!("../../../../tests/formats/report-v1.avro");
    let (source, datum) = (REPORT_SCHEMAS[1], &sample[10..]);
    let (registered, lost) =
        (WriterSchema::avro(source, &[]).unwrap(), WriterSchema::Unusable(invalid("lost")));
    let [ours, crates] = headers(source);
    assert_eq!(sample[..10], ours);
    for (prefix, schema) in [
        (ours, None),
        (crates, None),
        (confluent::prefix(7), Some(&registered)),
        (confluent::prefix(7), Some(&lost)),
        (confluent::prefix(7), None),
    ] {
        let report = decode_report_with(&[&prefix, datum].concat(), schema).unwrap();
        assert_eq!((report.agent_id.as_str(), report.task_id.as_deref()), ("coder-7", Some("t1")));
        assert_eq!(json!(report.recommendations[0])["evict"], json!(["prices-v1", "notes"]));
    }
}

#[test]
fn the_fields_of_version_2_are_written_and_read() {
    let mut sent = json!({
        "type": "llm_call", "agent_id": "a", "input_tokens": 900, "cache_write_tokens": 800, "cache_write_1h_tokens": 700,
        "max_output_tokens": 4096, "finish_reason": "tool_use", "cost_usd": 0.25, "limit_tokens": 8192,
    });
    let event = decode_event(sent.to_string().as_bytes()).unwrap();
    let read = json!(decode_event(&EVENT.write(EVENT.header.clone(), &event)).unwrap());
    sent["finish_reason"] = json!("tool_calls");
    sent.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&read[name], value, "{name}"));
}
