use fastrand::Rng;
use serde_json::{Value, json};

use super::{START, With, call, chunk, event, task, tool};

const WORDS: &[&str] =
    &["invoice", "total_due", "parseLine", "roadmap", "schema", "retry_count", "ledger", ".", "\n"];

/// Valid events of every type from three agents, with resends, late events, falls and spikes.
pub fn random_events(seed: u64, count: usize) -> Vec<Value> {
    let mut rng = Rng::with_seed(seed);
    let (mut events, mut sizes, mut now) = (Vec::<Value>::new(), [5000; 3], START.minus_seconds(10_000_000));
    while events.len() < count {
        if !events.is_empty() && rng.u8(..20) == 0 {
            events.push(events[events.len() - 1 - rng.usize(..events.len().min(10))].clone());
            continue;
        }
        now = now.plus_seconds(if rng.u8(..20) == 0 { 400 } else { rng.u32(..20) });
        let lateness = if rng.u8(..15) == 0 { rng.u32(..60) } else { 0 };
        let agent = rng.usize(..sizes.len());
        let envelope = json!({
            "agent_id": format!("agent-{agent}"),
            "session_id": format!("s{seed}"),
            "event_id": format!("e{}", events.len()),
            "timestamp": now.minus_seconds(lateness),
            "labels": {"team": rng.choice(["search", "payments"])},
        });
        events.push(envelope.with(body(&mut rng, &mut sizes[agent], now.0)));
    }
    events
}

fn body(rng: &mut Rng, size: &mut u64, now_ms: i64) -> Value {
    let id = |rng: &mut Rng| format!("c{}", rng.u8(..40));
    let text = |rng: &mut Rng| {
        Vec::from_iter((0..rng.usize(..30)).filter_map(|_| rng.choice(WORDS).copied())).join(" ")
    };
    let sometimes = |rng: &mut Rng, fields: Value| {
        Value::from_iter(fields.as_object().unwrap().clone().into_iter().filter(|_| rng.u8(..3) == 0))
    };
    match rng.u8(..100) {
        0..30 => {
            *size = if rng.u8(..15) == 0 { rng.u64(1..220_000) } else { *size + rng.u64(..15_000) };
            let more = json!({
                "call_id": format!("m{}", rng.u8(..)), "output_tokens": rng.u64(..3000), "reasoning_tokens": rng.u64(..2000),
                "model": rng.choice(["gpt-4o", "in-house", "claude-opus-4"]),
            });
            call(*size).with(sometimes(rng, more))
        }
        30..32 => event("llm_call").with(json!({"error": rng.choice(["context_overflow", "overloaded"])})),
        32..45 => tool("run_tests", "", "1 failed").with(json!({"error": true})),
        45..60 => {
            let more = json!({"call_id": id(rng), "result_tokens": rng.u64(..40_000), "error": true});
            tool(rng.choice(["read", "search"]).unwrap(), &id(rng)[..2], &text(rng))
                .with(sometimes(rng, more))
        }
        60..85 => {
            let more = json!({
                "kind": rng.choice(["system", "task", "message", "reply", "summary"]), "text": text(rng),
                "relevance": rng.f64(), "importance": rng.f64(), "gated": true, "modified_at": now_ms - rng.i64(0..90_000_000),
                "task_id": format!("t{}", rng.u8(..3)), "stage_id": format!("s{}", rng.u8(..2)),
                "source": format!("f{}", rng.u8(..3)), "version": rng.u8(..3).to_string(), "derived_from": [id(rng), id(rng)],
            });
            chunk(&id(rng), rng.u64(..8000)).with(sometimes(rng, more))
        }
        85..89 => event("chunks_removed").with(json!({"chunk_ids": [id(rng), id(rng), id(rng)]})),
        89..91 => event("chunk_flagged").with(json!({"chunk_id": id(rng)})),
        91..94 => {
            let more =
                json!({"description": text(rng), "stage_id": "s1", "lifetime_seconds": rng.u32(1..100_000)});
            task(&format!("t{}", rng.u8(..3))).with(sometimes(rng, more))
        }
        94..97 => {
            *size = rng.u64(1..60_000);
            let more = json!({"tokens_after": *size, "kept_chunk_ids": [id(rng), id(rng)], "recommendation_id": "r"});
            event("compacted").with(sometimes(rng, more))
        }
        97..99 => event("recommendation_result").with(json!({"recommendation_id": "r", "result": "failed"})),
        _ => event("session_ended").with(sometimes(rng, json!({"outcome": "success"}))),
    }
}
