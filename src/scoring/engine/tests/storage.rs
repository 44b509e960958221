//! State: it restores exactly, stays bounded, and stays readable.

use std::collections::BTreeMap;

use serde_json::json;

use super::*;
use crate::domain::limits;
use crate::formats::codec::Encoding;
use crate::scoring::engine::key::SessionKey;
use crate::scoring::engine::sessions::QUIET_STORES;
use crate::scoring::engine::{Refusal, Restore, StateError};

#[derive(Default)]
pub struct Store(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl Store {
    /// Returns the bytes written.
    pub fn save(&mut self, run: &mut Run) -> usize {
        let changes = run.engine.take_changes();
        let bytes =
            changes.iter().map(|change| change.key.len() + change.value.as_ref().map_or(0, Vec::len)).sum();
        for change in changes {
            match change.value {
                Some(value) => self.0.insert(change.key, value),
                None => self.0.remove(&change.key),
            };
        }
        bytes
    }

    pub fn restore(&self) -> Result<Engine, StateError> {
        let mut restore = Restore::default();
        self.0.iter().try_for_each(|(key, value)| restore.take(key, Some(value)))?;
        Engine::restore(rules(""), restore)
    }

    pub fn restart(&mut self, mut run: Run) -> Run {
        self.save(&mut run);
        Run { engine: self.restore().unwrap(), ..run }
    }
}

fn source_code(seed: usize) -> String {
    let word = |n: usize| {
        String::from_iter([n % 26, n / 26 % 26, n / 676 % 26, 7].map(|letter| (b'a' + letter as u8) as char))
    };
    (0..100).map(|line| format!("let {}_total = fetch{}();\n", word(seed * 100 + line), word(line))).collect()
}

#[test]
fn a_restart_after_every_event_changes_no_report() {
    for seed in 0..15 {
        let (events, mut store) = (random_events(seed, 200), Store::default());
        let restarted =
            events.iter().fold(Run::of([]), |run, event| store.restart(run.then([event.clone()])));
        assert_eq!(restarted.reports, Run::of(events).reports, "seed {seed}");
    }
}

#[test]
fn a_restart_changes_nothing_that_is_inferred() {
    let mut events = inference::two_tasks(inference::AVATARS, "photo").concat();
    events.extend(
        ["cat a.py", "grep bill_name1,bill_name2,bill_name3,bill_name4 b.py", "rm a.py"]
            .map(|script| tool("bash", script, "x")),
    );
    let (events, mut store) = (events.into_iter().flat_map(|event| [event, call(90_000)]), Store::default());
    let restarted = events.clone().fold(Run::of([]), |run, event| store.restart(run.then([event])));
    assert_eq!(restarted.fired(Signal::Contamination).len(), 1);
    assert_eq!(restarted.reports, Run::of(events).reports);
}

#[test]
fn packing_sessions_in_a_crowd_changes_no_report() {
    let without_chunks = |event: &Value| !["chunk", "tool_call"].contains(&event["type"].as_str().unwrap());
    let events = Vec::from_iter(random_events(1, 2000).into_iter().filter(without_chunks));
    let (mut store, mut crowded) = (Store::default(), Run::of([]));
    for (round, some) in events.chunks(400).enumerate() {
        let stranger = |n| task("t").with(json!({"agent_id": format!("stranger-{round}-{n}")}));
        crowded = crowded.then(some.to_vec()).then((0..QUIET_STORES).map(stranger));
        store.save(&mut crowded);
        assert!(!crowded.engine.sessions.is_open(SessionKey::of("agent-0", Some("s1"))));
    }
    assert_eq!(crowded.reports, Run::of(events).reports);
    assert_eq!(store.restore().unwrap().session_count(), crowded.engine.session_count());
}

#[test]
fn a_long_session_keeps_its_horizon_and_window_through_restarts_in_few_bytes() {
    let numbered = |n: u32| {
        call(20_000 + u64::from(n)).with(json!({"event_id": n, "call_id": format!("m{n}")})).with(at(n * 20))
    };
    let (mut store, mut run, mut bytes) = (Store::default(), Run::of([]), 0);
    for n in 0..200_u32 {
        // A resend from the far end of the horizon, by its event's id and then by its call's.
        let resends =
            n.checked_sub(30).map(|old| [numbered(old), numbered(old).with(json!({"event_id": null}))]);
        run = run.then([numbered(n)]).then(resends.into_iter().flatten());
        bytes += store.save(&mut run);
        run = store.restart(run);
    }
    assert_eq!(run.reports, Run::of((0..200).map(numbered)).reports);
    assert!(bytes / 200 < 600, "{bytes}");
}

#[test]
fn an_agent_with_200_full_chunks_takes_at_most_68_kib() {
    let result = |n: usize| {
        let arguments = json!({"file_path": format!("src/module_{n}.rs"), "pattern": source_code(n + 500)});
        let fields = json!({"call_id": format!("toolu_{n:030}"), "event_id": n, "arguments": arguments, "result_tokens": 1000});
        [
            tool("read", "", &source_code(n)).with(fields),
            call(n as u64 * 1000).with(json!({"call_id": format!("msg_{n:024}")})),
        ]
    };
    let mut run = Run::of([task("t").with(json!({"description": source_code(0), "stage_id": "s"}))])
        .then((1..=200).flat_map(result));
    assert!(run.triggers().last().unwrap().evict.as_ref().unwrap().len() >= 90);
    let bytes = Store::default().save(&mut run);
    assert!((40 << 10..68 << 10).contains(&bytes), "{bytes}");
}

#[test]
fn the_bytes_written_for_an_event_do_not_grow_with_the_context() {
    let [small, large] = [20, 2000].map(|chunks| {
        let (mut store, mut run) =
            (Store::default(), Run::of((0..chunks).map(|n| chunk(&format!("c{n}"), 10).with(at(0)))));
        store.save(&mut run);
        store.save(&mut run.then([chunk("one more", 10)]))
    });
    assert!(large <= small + 16, "{small} {large}");
}

#[test]
fn advice_that_is_ignored_is_repeated_in_few_bytes_and_triggers_in_full() {
    let results = (0..1500).map(|n| output(&format!("toolu_{n:024}"), 120).with(at(0)));
    let (mut store, mut run) = (Store::default(), Run::of(results).then([call(198_000).with(at(1))]));
    let listed = |report: &Report| {
        let advice = &report.recommendations[0];
        (advice.trigger, advice.evict.clone().unwrap(), advice.chunks_left_out.unwrap_or(0) as usize)
    };
    let (_, all, _) = listed(run.last());
    assert!(all.len() > 500);
    store.save(&mut run);

    run = run.then([call(198_000).with(at(2))]);
    let (trigger, first, left_out) = listed(run.last());
    assert!(!trigger && !first.is_empty() && all.starts_with(&first) && first.len() + left_out == all.len());
    run = run.then([output("one more", 10).with(at(3)), call(198_010).with(at(4))]);
    assert!(Encoding::Json.report(run.last()).len() < 3000 && store.save(&mut run) < 3000);

    let (trigger, again, left_out) = listed(run.then([call(198_020).with(at(400))]).last());
    assert!(trigger && again.len() >= all.len() && left_out == 0);
}

#[test]
fn among_many_chunks_advice_that_stands_names_none_that_is_gone_or_no_longer_at_fault() {
    let id = |n: usize| format!("toolu_{n:024}");
    let copy = |n: usize| output(&id(n), 120).with(json!({"result_hash": (n % 750).to_string()})).with(at(0));
    let removal = |n| event("chunks_removed").with(json!({"chunk_ids": [id(n)]})).with(at(1));
    let mut run = Run::of((0..1500).map(copy)).then([call(181_000).with(at(1))]);
    // Chunk 1 is no duplicate once its copy has gone.
    for gone in [751, 0].into_iter().chain(2..20) {
        run = run.then([removal(gone), call(181_000).with(at(1))]);
        let listed =
            |signal| run.last().recommendations.iter().find(|advice| advice.signal == signal).unwrap();
        let [duplicates, plan] =
            [Signal::Distraction, Signal::Degradation].map(|signal| listed(signal).evict.clone().unwrap());
        assert!(!duplicates.contains(&id(1)) && !duplicates.contains(&id(gone)) && duplicates.len() > 10);
        assert!(!plan.is_empty() && !plan.contains(&id(gone)));
        assert!(listed(Signal::Distraction).chunks_left_out > Some(700));
    }
}

#[test]
fn a_reason_counts_the_chunks_that_a_report_leaves_out() {
    let version = |n: usize| chunk(&format!("{n:030}"), 500).with(json!({"source": "a.md", "version": n}));
    let run = Run::of((0..=50).map(version)).then([call(30_000), call(30_000)]);
    let advice = &run.last().recommendations[0];
    assert!(advice.chunks_left_out.is_some() && advice.reason.contains("50 chunks"), "{advice:?}");
}

#[test]
fn past_the_cap_old_chunks_fold_into_totals() {
    let count = limits::CHUNKS as u64 + 100;
    let run = Run::of([chunk("system", 10).with(json!({"kind": "system"}))])
        .then((0..count).map(|n| chunk(&format!("c{n}"), 10)));
    let mut store = Store::default();
    let mut run = store.restart(run).then([call(count * 10 + 10)]);
    assert_eq!(json!(run.last().context.tokens_by_kind), json!({"system": 10, "document": count * 10}));
    let chunks = &run.engine.context("a", None).unwrap().chunks;
    assert!(store.0.len() < limits::CHUNKS && chunks.find("system").is_some() && chunks.find("c0").is_none());
}

#[test]
fn input_at_every_limit_gives_records_that_a_broker_takes() {
    // Control characters take six bytes each in JSON.
    let longest = |n: usize, bytes: usize| format!("{n:\u{1}<bytes$}");
    let id = |n| longest(n, limits::ID_BYTES);
    let labels = (0..limits::LABELS)
        .map(|n| (longest(n, limits::LABEL_KEY_BYTES), longest(n, limits::LABEL_VALUE_BYTES)));
    let mut run = Run::of([task(&id(0))
        .with(json!({"labels": Value::from_iter(labels), "agent_name": id(0), "parent_agent_id": id(0)}))]);
    for n in 0..300 {
        let faults = json!({
            "task_id": id(n % 2), "source": (n % 3).to_string(), "version": n / 6, "importance": 1, "relevance": 0, "modified_at": 0,
            "derived_from": Vec::from_iter((0..if n % 2 == 0 { limits::PARENTS } else { 0 }).map(|parent| parent.to_string())),
        });
        run = run.then([
            chunk(&id(n), limits::TOKENS).with(faults),
            tool(&format!("mcp__{}__t", longest(n, limits::ID_BYTES - 8)), "", "")
                .with(json!({"result_tokens": limits::TOKENS})),
        ]);
    }
    let mut run = run.then([
        event("chunk_flagged").with(json!({"chunk_id": "0"})),
        call(limits::TOKENS).with(json!({"context_window": 1})),
    ]);
    assert!(run.last().recommendations.len() >= 6);
    let mut store = Store::default();
    store.save(&mut run);
    let one_more = json!({"agent_id": "a", "labels": {"one": "more"}}).with(call(1));
    let refusal =
        run.engine.apply(&decode_event(one_more.to_string().as_bytes()).unwrap(), run.now, true).err();
    assert_eq!(refusal, Some(Refusal::Labels));

    let run = run.then([event("session_ended")]);
    let reports = run.reports.iter().map(|report| Encoding::Json.report(report).len());
    let largest = store.0.values().map(Vec::len).chain(reports).max().unwrap();
    assert!((200_000..900_000).contains(&largest), "{largest}");
    let by_tool = &run.last().session.as_ref().unwrap().tokens_by_tool;
    assert_eq!(by_tool.values().map(|tokens| tokens.0).sum::<u64>(), 300 * limits::TOKENS);
}

#[test]
fn expiry_erases_everything() {
    let (mut store, mut run) = (Store::default(), Run::of(random_events(1, 200)));
    store.save(&mut run);
    run.engine.expire(run.now.plus_seconds(86_400), usize::MAX);
    store.save(&mut run);
    assert_eq!(store.0.len(), 0);
}

#[test]
fn newer_or_damaged_state_is_refused_with_the_cause() {
    let mut store = Store::default();
    store.save(&mut Run::of([call(1000)]));
    store.0.values_mut().for_each(|value| value.truncate(9));
    assert!(matches!(store.restore(), Err(StateError::Damaged(_))));
    store.0.values_mut().for_each(|value| value[0] = 200);
    assert!(matches!(store.restore(), Err(StateError::Newer(200))));
}
