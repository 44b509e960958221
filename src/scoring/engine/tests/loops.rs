//! Loops that show only once what changes by itself is set aside.

use serde_json::json;

use super::*;
use crate::formats::codec::Encoding;

/// The events go through the form that Kafka carries, which has no text.
fn loops(step: impl Fn(u32) -> (Value, String)) -> bool {
    let reduced = |(arguments, result)| {
        let event =
            tool("run", "", "").with(json!({"agent_id": "a", "arguments": arguments, "result": result}));
        let event = decode_event(event.to_string().as_bytes()).unwrap();
        serde_json::from_slice(&Encoding::Json.event(&event)).unwrap()
    };
    !Run::of((0..8).map(step).map(reduced)).fired(Signal::Loop).is_empty()
}

#[test]
fn fresh_ids_timings_and_a_reworded_description_hide_no_loop() {
    assert!(loops(|n| (json!({"job": "sync"}), format!("batch 3fa9c1e7b2d4{n:04x} done in {} ms", 800 + n))));
    assert!(loops(|n| (json!({"command": "make", "description": format!("Try {n}")}), "No rule".into())));
}

#[test]
fn pages_batches_and_progress_are_no_loops() {
    assert!(!loops(|n| (json!({"offset": n}), format!("2 rows in {n} ms"))));
    assert!(!loops(|n| (json!({"path": format!("{n}.tmp"), "description": "Tidy up"}), "ok".into())));
    assert!(!loops(|n| (json!({"job": "sync"}), format!("{n} of 9 done in {n} s"))));
}
