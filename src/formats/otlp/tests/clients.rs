//! The spans of calls that a client has reported itself.

use super::linking::{PLAIN, live};
use super::scripted::{Dialect, Naming, Script, Shape};
use super::*;

/// Marks the main agent's calls, which are those of over 1,000 tokens.
fn mark(span: &mut Value) {
    let attributes = span["attributes"].as_array_mut().unwrap();
    let is_large =
        |pair: &Value| pair["value"]["intValue"].as_u64().is_some_and(|n| (1000..9000).contains(&n));
    if attributes.iter().any(is_large) {
        attributes.push(pairs(&json!({"rotwatch.reported_as": "watched"}))[0].take());
    }
}

#[test]
fn a_reported_agent_s_calls_and_tools_give_nothing_and_it_is_still_its_sub_agent_s_parent() {
    for dialect in [Dialect::GenAi, Dialect::OpenInference, Dialect::Strands, Dialect::Vercel] {
        for (naming, content) in [(Naming::None, true), (Naming::Root, false), (Naming::Every, true)] {
            let shape = Shape { dialect, naming, content, ..PLAIN };
            let mut spans = Script::new(shape, 1).spans;
            spans.iter_mut().for_each(mark);
            for per_request in [1, spans.len()] {
                let events = live(&spans, per_request);
                assert!(events.iter().all(|event| event["parent_agent_id"] == "watched"), "{shape:?}");
                let steps = events.iter().filter_map(|event| event.get("input_tokens").or(event.get("tool")));
                assert_eq!(
                    json!(Vec::from_iter(steps)),
                    json!([101, "fetch", 201, "fetch", 301]),
                    "{shape:?}"
                );
            }
        }
    }
}

#[test]
fn a_mark_counts_on_any_record_of_the_call_and_not_for_another_call_inside_it() {
    let outer = span(1, 0, [0, 9], chat(100, json!({"rotwatch.reported_as": "watched"})));
    let around = |tokens| story(&traces(&[span(2, 1, [1, 2], chat(tokens, json!({}))), outer.clone()]));
    assert_eq!([around(100), around(7)], [vec![], vec!["trace: 7"]]);
}
