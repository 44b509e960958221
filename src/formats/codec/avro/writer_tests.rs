//! Avro in other people's schemas, framed for a registry or in a container file.

use std::io::Write;

use apache_avro::Schema;
use apache_avro::types::Value as Avro;
use apache_avro::writer::datum::GenericDatumWriter;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::container::Container;
use crate::formats::codec::*;
use crate::scoring::engine::tests::{Run, random_events};

const MARKER: &[u8] = b"0123456789abcdef";

fn long(number: i64) -> Vec<u8> {
    let writer = GenericDatumWriter::builder(&Schema::Long).build().unwrap();
    writer.write_value_to_vec(Avro::Long(number)).unwrap()
}

fn text(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&long(bytes.as_ref().len() as i64), bytes.as_ref()].concat()
}

/// A record of `fields`, between a `type` and an `agent_id`.
fn schema_with(fields: &[(&str, Value)]) -> String {
    let all = [&[("type", json!("string"))], fields, &[("agent_id", json!("string"))]].concat();
    let fields = Vec::from_iter(all.iter().map(|(name, kind)| json!({"name": name, "type": kind})));
    json!({"type": "record", "name": "Theirs", "fields": fields}).to_string()
}

fn chunk(middle: &[u8]) -> Vec<u8> {
    [text("chunk"), text("c"), long(5), middle.to_vec(), text("a")].concat()
}

fn chunk_schema(name: &str, kind: Value) -> String {
    schema_with(&[("chunk_id", json!("string")), ("tokens", json!("int")), (name, kind)])
}

fn read(schema: &WriterSchema, datum: &[u8]) -> Result<Event, BadRecord> {
    decode_event_with(&[&confluent::prefix(7), datum].concat(), Some(schema), None)
}

fn read_field(name: &str, kind: Value, bytes: &[u8]) -> Result<Event, BadRecord> {
    read(&WriterSchema::avro(&chunk_schema(name, kind), &[])?, &chunk(bytes))
}

fn json_chunk(name: &str, value: Value) -> Event {
    let event = json!({"type": "chunk", "agent_id": "a", "chunk_id": "c", "tokens": 5, name: value});
    decode_event(event.to_string().as_bytes()).unwrap()
}

fn logical(name: &str) -> Value {
    json!({"type": "long", "logicalType": name})
}

#[test]
fn a_field_of_another_type_means_what_it_would_in_json() {
    let (time, millis) = (json!("2026-03-01T09:00:00.123Z"), 1_772_355_600_123);
    let kinds = json!({"type": "enum", "name": "Kind", "symbols": ["TASK", "TOOL_RESULT"]});
    let labels = json!({"type": "record", "name": "Labels", "fields": [{"name": "team", "type": "string"}]});
    for (name, kind, bytes, meaning) in [
        ("timestamp", logical("timestamp-millis"), long(millis), time.clone()),
        ("timestamp", logical("timestamp-micros"), long(millis * 1000 + 456), time.clone()),
        ("timestamp", logical("timestamp-nanos"), long(millis * 1_000_000), time.clone()),
        ("timestamp", logical("timestamp-millis"), long(100_500), json!(100.5)),
        ("timestamp", json!("long"), long(millis), time.clone()),
        ("timestamp", json!("long"), long(millis / 1000), json!("2026-03-01T09:00:00Z")),
        ("timestamp", json!("string"), text("2026-03-01T10:00:00.123+01:00"), time),
        (
            "modified_at",
            json!({"type": "int", "logicalType": "date"}),
            long(2),
            json!("1970-01-03T00:00:00Z"),
        ),
        ("kind", kinds, long(1), json!("tool_result")),
        ("relevance", json!("float"), 0.1_f32.to_le_bytes().into(), json!(0.1)),
        ("session_id", json!("long"), long(42), json!("42")),
        ("session_id", json!(["string", "null"]), long(1), json!(null)),
        ("session_id", json!({"type": "string", "logicalType": "uuid"}), text("Not-One"), json!("Not-One")),
        ("session_id", json!("bytes"), text("é"), json!("é")),
        ("trace_id", json!({"type": "fixed", "name": "Id", "size": 2}), vec![0xff, 0x0a], json!("ff0a")),
        ("labels", labels, text("search"), json!({"team": "search"})),
        (
            "unheard_of",
            json!({"type": "bytes", "logicalType": "decimal", "precision": 4}),
            text([1]),
            json!(1),
        ),
    ] {
        assert_eq!(read_field(name, kind.clone(), &bytes), Ok(json_chunk(name, meaning)), "{kind}");
    }
}

#[test]
fn a_field_that_can_t_mean_anything_is_named() {
    for (name, kind, bytes, problem) in [
        ("timestamp", logical("local-timestamp-micros"), long(1 << 50), "expected a time zone"),
        ("timestamp", logical("timestamp-millis"), long(i64::MIN), "between the years"),
        ("timestamp", json!("long"), long(1_772_355_600_123_456), "between the years"),
        ("relevance", json!("double"), f64::NAN.to_le_bytes().into(), "from 0 to 1"),
        (
            "relevance",
            json!({"type": "bytes", "logicalType": "decimal", "precision": 4}),
            text([1]),
            "0 to 1",
        ),
    ] {
        let why = read_field(name, kind, &bytes).unwrap_err();
        assert!(why.field.as_deref() == Some(name) && why.problem.contains(problem), "{why}");
    }
}

#[test]
fn only_our_very_schema_is_read_as_ours() {
    let parse = |source: &str| WriterSchema::avro(source, &[]).unwrap();
    let reprinted = EVENT_SCHEMA.parse::<Value>().unwrap().to_string();
    assert!(matches!(parse(&reprinted), WriterSchema::OurEvent));
    assert!(matches!(parse(REPORT_SCHEMA), WriterSchema::OurReport));
    for (ours, theirs) in
        [("timestamp-millis", "timestamp-micros"), ("agent_name", "role"), ("double", "float")]
    {
        assert!(matches!(parse(&EVENT_SCHEMA.replace(ours, theirs)), WriterSchema::Other(_)), "{theirs}");
    }
}

#[test]
fn both_ways_of_reading_give_the_same_events_and_reports() {
    let [events, reports] = [EVENT_SCHEMA, REPORT_SCHEMA].map(|source| {
        [source, &source.replace(r#""rotwatch""#, r#""theirs""#)]
            .map(|it| WriterSchema::avro(it, &[]).unwrap())
    });
    let (sample, encoding) = (random_events(1, 300), Encoding::Registered(7));
    for event in sample.iter().map(|event| decode_event(event.to_string().as_bytes()).unwrap()) {
        for schema in &events {
            assert_eq!(decode_event_with(&encoding.event(&event), Some(schema), None).as_ref(), Ok(&event));
        }
    }
    for report in Run::of(sample).reports {
        for schema in reports.iter().map(Some).chain([None]) {
            assert_eq!(decode_report_with(&encoding.report(&report), schema).as_ref(), Ok(&report));
        }
    }
}

#[test]
fn a_later_release_s_report_is_read_through_the_registry_and_never_guessed_at() {
    let mut later: Value = REPORT_SCHEMA.parse().unwrap();
    later["fields"].as_array_mut().unwrap().push(json!({"name": "novelty", "type": "string"}));
    let (schema, report) =
        (WriterSchema::avro(&later.to_string(), &[]), Run::of(random_events(1, 30)).reports.remove(0));
    let bytes = [Encoding::Registered(7).report(&report), text("new")].concat();
    assert_eq!(decode_report_with(&bytes, Some(&schema.unwrap())), Ok(report));
    assert!(decode_report(&bytes).unwrap_err().problem.contains("set schema_registry.url"));
}

#[test]
fn a_later_release_s_fields_and_words_are_kept() {
    let mut later: Value = REPORT_SCHEMA.parse().unwrap();
    later["fields"].as_array_mut().unwrap().push(json!({"name": "novelty", "type": "string"}));
    let call = json!({"type": "llm_call", "model": "claude-sonnet-4", "input_tokens": 199_000});
    let report = Run::of([call]).reports.remove(0);
    let mut bytes = Encoding::Registered(7).report(&report);
    let at = memchr::memmem::find(&bytes, b"compact_context").unwrap();
    bytes[at..at + 7].copy_from_slice(b"migrate");
    let receive = |bytes: &[u8], source: &str| {
        let report =
            crate::formats::codec::receive_report(bytes, Some(&WriterSchema::avro(source, &[]).unwrap()));
        json!(report.unwrap())
    };
    assert_eq!(receive(&bytes, REPORT_SCHEMA)["recommendations"][0]["action"], "migrate_context");
    let received = receive(&[bytes, text("new")].concat(), &later.to_string());
    assert_eq!([&received["novelty"], &received["recommendations"][0]["action"]], ["new", "migrate_context"]);
}

#[test]
fn a_union_of_referenced_records_is_read_despite_a_wrong_default() {
    let mut theirs: Value = chunk_schema("kind", json!("inner.Kind")).parse().unwrap();
    theirs["fields"][0]["default"] = Value::Null;
    let kind = json!({"type": "enum", "name": "Kind", "symbols": ["task"]});
    let holder =
        json!({"type": "record", "name": "inner.Holder", "fields": [{"name": "kind", "type": kind}]});
    let (union, references) = (r#"["inner.Holder", "Theirs"]"#, [holder.to_string(), theirs.to_string()]);
    let datum = [long(1), chunk(&long(0))].concat();
    assert_eq!(
        read(&WriterSchema::avro(union, &references).unwrap(), &datum),
        Ok(json_chunk("kind", json!("task")))
    );
    assert!(WriterSchema::avro(union, &[]).err().unwrap().problem.contains("inner.Holder"));
}

#[test]
fn hostile_lengths_and_depths_are_refused() {
    let nulls = json!({"type": "array", "items": "null"});
    for (kind, bytes) in [
        (json!("string"), long(1 << 40)),
        (json!("bytes"), long(-1)),
        (nulls.clone(), long(i64::MAX)),
        (nulls.clone(), long(i64::MIN)),
        (
            json!({"type": "array", "items": nulls}),
            [long(200_000), [long(200_000), long(0)].concat().repeat(9)].concat(),
        ),
        (json!({"type": "map", "values": "null"}), long(1 << 40)),
        (json!({"type": "fixed", "name": "Huge", "size": 1_u64 << 40}), vec![]),
        (
            json!({"type": "record", "name": "Endless", "fields": [{"name": "again", "type": "Endless"}]}),
            vec![],
        ),
        (json!("null"), vec![0]),
    ] {
        assert!(read_field("extra", kind.clone(), &bytes).unwrap_err().problem.contains("Avro"), "{kind}");
    }
}

#[test]
fn an_id_in_a_header_goes_before_a_bare_datum_only() {
    let guid = [&[1], &b"\x12\x34\x56\x78\x9a\xbc\xde\xf0\x01\x23\x45\x67\x89\xab\xcd\xef"[..]].concat();
    for (header, id) in [(&guid, "12345678-9abc-def0-0123-456789abcdef"), (&confluent::prefix(258), "258")] {
        let framed = confluent::with_id(Some(header), b"\0datum");
        let (found, datum) = confluent::split(&framed).unwrap();
        assert_eq!((found.to_string().as_str(), datum), (id, &b"\0datum"[..]));
    }
    for (header, value) in [(&guid[..], &b"{}"[..]), (&guid, &avro::EVENT.header), (b"7", b"\0datum")] {
        assert_eq!(confluent::with_id(Some(header), value), value);
    }
    for datum in [&b"{\x14\xae"[..], b"\xc3\x01\x14\xae"] {
        assert_eq!(confluent::with_id(Some(&guid), datum), [&guid[..], datum].concat());
    }
}

#[test]
fn our_reports_are_read_though_the_registry_has_lost_their_schema() {
    use crate::scoring::engine::tests::{Run, call};
    let (report, lost) =
        (Run::of([call(1000)]).last().clone(), WriterSchema::Unusable(BadRecord::new("no such id")));
    assert_eq!(decode_report_with(&Encoding::Registered(7).report(&report), Some(&lost)), Ok(report));
    assert_eq!(decode_report_with(b"\0\0\0\0\x07other", Some(&lost)), Err(BadRecord::new("no such id")));
}

fn container(codec: &str, blocks: &[(i64, Vec<u8>)]) -> Vec<u8> {
    let schema = chunk_schema("relevance", json!("int"));
    let metadata = [long(2), text("avro.schema"), text(schema), text("avro.codec"), text(codec), long(0)];
    let blocks = blocks.iter().flat_map(|(count, bytes)| [long(*count), text(bytes), MARKER.into()]);
    metadata.into_iter().chain([MARKER.into()]).chain(blocks).flatten().collect()
}

/// The number of each record, and what is wrong with it.
fn outcomes(file: &[u8]) -> Vec<String> {
    let records = Container::open(file).unwrap().map(Result::unwrap);
    records
        .map(|(number, event)| {
            format!("{number} {}", event.map_or_else(|why| why.to_string(), |_| "ok".into()))
        })
        .collect()
}

#[track_caller]
fn assert_outcomes(file: &[u8], expected: &[&str]) {
    let found = outcomes(file);
    let fits = |(found, expected): (&String, &&str)| expected.split('…').all(|part| found.contains(part));
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(fits), "{found:#?}");
}

#[test]
fn a_bad_event_costs_only_itself_and_bad_bytes_only_their_block() {
    let (good, bad) = (chunk(&long(1)), chunk(&long(2)));
    let blocks = [
        (3, [&good[..], &bad, &good].concat()),
        (0, vec![]),
        (4, [&good[..], &long(1 << 40)].concat()),
        (1, good.repeat(2)),
        (1, good.clone()),
    ];
    let file = container("null", &blocks);
    let first =
        ["1 ok", "2 relevance: ", "3 ok", "4 ok", "5 not valid Avro…to record 7", "8 …past its last record"];
    assert_outcomes(&file, &[&first[..], &["9 ok"]].concat());
    assert_outcomes(&file[..file.len() - 1], &[&first[..], &["9 …the file ends inside a block"]].concat());
}

#[test]
fn a_hostile_container_is_refused() {
    let good = chunk(&long(1));
    assert_outcomes(&container("null", &[(i64::MAX, good.clone())]), &["1 …impossible number"]);
    assert_outcomes(&[container("null", &[]), long(1), long(1 << 40)].concat(), &["1 …the limit is"]);
    let boast = [&[0xff, 0xff, 0xff, 0xff, 0x0f][..], &[0; 4]].concat();
    assert_outcomes(&container("snappy", &[(1, boast)]), &["1 …more than"]);
    let mut snappy = snap::raw::Encoder::new().compress_vec(&good).unwrap();
    snappy.extend([0; 4]);
    assert_outcomes(&container("snappy", &[(1, snappy)]), &["1 …checksum"]);

    let mut packer = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(&vec![0; 1 << 20]).and_then(|()| packer.flush()).unwrap();
    assert_outcomes(&container("deflate", &[(1, packer.get_ref().repeat(300))]), &["1 …more than"]);

    for (file, cause) in
        [(container("xz", &[]), "\"xz\" isn't supported"), (long(i64::MAX), "ends inside its header")]
    {
        assert!(Container::open(&file[..]).err().unwrap().to_string().contains(cause));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_container_never_ends_early_in_silence(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut file = container("null", &[(2, chunk(&long(1)).repeat(2)), (1, chunk(&long(0)))]);
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut file) = *byte);
        if Container::open(&file[..]).is_ok() {
            let found = outcomes(&file);
            prop_assert!(found.len() == 3 || found.iter().any(|outcome| !outcome.ends_with(" ok")), "{found:?}");
        }
    }
}
