//! The limits on what sessions take up.

use serde_json::json;

use super::storage::Store;
use super::*;
use crate::scoring::engine::{Load, Refusal, Room};

const LIMIT: Load = Load { bytes: 1 << 20, ..Load::UNLIMITED };

fn offer(run: &mut Run, agent: impl ToString, event: Value) -> Result<(), Refusal> {
    let event =
        decode_event(event.with(json!({"agent_id": agent.to_string()})).to_string().as_bytes()).unwrap();
    let room = Room { used: run.engine.load(), limit: LIMIT };
    let applied = run.engine.admit(&event, START, room);
    run.engine.take_changes();
    applied.map(drop)
}

#[test]
fn as_memory_fills_new_sessions_go_first_and_then_chunks_until_a_session_ends() {
    let mut run = Run::of([]);
    let opened = (0..).take_while(|agent| offer(&mut run, agent, call(1000)).is_ok()).count();
    assert!(opened > 100);
    let refusal = offer(&mut run, "new", call(1000)).unwrap_err();
    assert!(refusal.to_string().contains("limits.memory_mb"));

    let added = (0..).take_while(|n| offer(&mut run, 0, chunk(&format!("c{n}"), 10)).is_ok()).count();
    assert!(added > 50 && run.engine.load().bytes < LIMIT.bytes);
    assert_eq!(offer(&mut run, 1, call(2000)), Ok(()));

    (0..10).for_each(|agent| offer(&mut run, agent, event("session_ended")).unwrap());
    assert_eq!(offer(&mut run, "new", call(1000)), Ok(()));
}

#[test]
fn an_ended_session_costs_little_and_an_expired_one_nothing() {
    let turn = |n: u64| [call(1000 + n), output(&format!("t{n}"), 1)];
    let (mut store, mut run) = (Store::default(), Run::of((0..100).flat_map(turn)));
    store.save(&mut run);
    let live = run.engine.load();
    assert!(live.bytes > 50_000 && store.restore().unwrap().load().bytes.abs_diff(live.bytes) < 1000);
    run = run.then([event("session_ended")]);
    store.save(&mut run);
    assert!(run.engine.load().bytes < 2500, "{:?}", run.engine.load());
    run.engine.expire(run.now.plus_seconds(86_400), usize::MAX);
    assert_eq!(run.engine.load(), Load::default());
}
