//! The codecs and the engine, without Kafka: `cargo bench`.

use std::hint::black_box;
use std::time::UNIX_EPOCH;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use rotwatch::{Event, Scorer};
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Real source code, as a tool would return it.
const TEXT: &str = include_str!("../src/scoring/context/size.rs");

fn event(number: u64, mut fields: Value) -> String {
    fields["agent_id"] = "coder-7".into();
    fields["event_id"] = format!("{number:032x}").into();
    fields["timestamp"] = (1_772_323_200_000 + number * 3000).into();
    fields["labels"] = json!({"team": "search", "version": "41"});
    fields.to_string()
}

fn call(number: u64) -> String {
    let (id, tokens) = (format!("msg_{number:024}"), 40_000 + number % 1000 * 10);
    event(
        number,
        json!({"type": "llm_call", "model": "claude-sonnet-4", "call_id": id, "input_tokens": tokens}),
    )
}

fn tool_call(number: u64, result: &str) -> String {
    let (id, arguments) = (format!("toolu_{number:024}"), json!({"pattern": format!("name_{number}")}));
    event(
        number,
        json!({"type": "tool_call", "tool": "grep", "call_id": id, "arguments": arguments, "result": result}),
    )
}

fn decoded(json: String) -> Event {
    Event::decode(json).expect("the event is valid")
}

fn codecs(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("codecs");
    for (name, event) in [("call", decoded(call(1))), ("sketch", decoded(tool_call(1, TEXT)))] {
        for (format, bytes) in [("json", event.to_json().into_bytes()), ("avro", event.to_avro())] {
            group.bench_function(format!("read {name} {format}"), |run| run.iter(|| Event::decode(&bytes)));
        }
    }
    let report = Scorer::new("").unwrap().score(&decoded(call(1)), UNIX_EPOCH).unwrap().unwrap();
    group.bench_function("write report json", |run| run.iter(|| report.to_json()));
    group.bench_function("write report avro", |run| run.iter(|| report.to_avro()));
    for bytes in [2000, TEXT.len()] {
        let json = tool_call(1, &TEXT[..TEXT.floor_char_boundary(bytes)]);
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(format!("digest {bytes} bytes"), |run| run.iter(|| Event::decode(&json)));
    }
}

/// Times the events of each step, and the state that they change, after `before` steps.
fn steps(criterion: &mut Criterion, name: &str, before: u64, step: impl Fn(u64) -> Vec<Event>) {
    let mut scorer = Scorer::restore::<&[u8]>("", []).unwrap();
    let mut score = |events: Vec<Event>| {
        events.iter().for_each(|event| _ = black_box(scorer.score(event, UNIX_EPOCH).unwrap()));
        scorer.take_changes()
    };
    let mut steps = (0..).map(step);
    steps.by_ref().take(before as usize).for_each(|events| _ = score(events));
    criterion.bench_function(name, |run| {
        run.iter_batched(|| steps.next().unwrap(), &mut score, BatchSize::NumIterations(200));
    });
}

fn engine(criterion: &mut Criterion) {
    steps(criterion, "engine/call", 100, |number| vec![decoded(call(number))]);
    for chunks in [20, 2000] {
        steps(criterion, &format!("engine/call, result and removal at {chunks} chunks"), chunks, |step| {
            let oldest = format!("toolu_{:024}", (3 * step + 1).saturating_sub(3 * chunks));
            let removal = event(3 * step + 2, json!({"type": "chunks_removed", "chunk_ids": [oldest]}));
            [call(3 * step), tool_call(3 * step + 1, &format!("found line {step}")), removal]
                .map(decoded)
                .into()
        });
    }
}

criterion_group!(benches, codecs, engine);
criterion_main!(benches);
