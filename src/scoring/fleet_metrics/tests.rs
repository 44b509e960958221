use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::*;
use crate::domain::report::Signal;
use crate::scoring::engine::Rules;
use crate::scoring::engine::tests::{Run, START, With, call, event, random_events, rules};
use crate::scoring::engine::{Engine, Restore};

const DAY_SECONDS: u32 = 86_400;

fn under(settings: &str) -> (Run, Arc<LabelSets>) {
    let run = Run::under(&format!("[metrics]\n{settings}"));
    let sources = Arc::clone(&run.engine.fleet_metrics.label_sets);
    (run, sources)
}

fn commit(mut run: Run) -> Run {
    run.engine.take_changes();
    run.engine.fleet_metrics.publish();
    run
}

fn of(agent: &str, team: &str) -> Value {
    json!({"agent_id": agent, "labels": {"team": team}})
}

/// Each source's values and its live sessions, from healthy to critical.
fn live(sources: &LabelSets) -> Vec<String> {
    sources.heard().iter().map(|source| format!("{} {:?}", source.values.join("/"), source.live)).collect()
}

#[test]
fn nothing_shows_before_its_commit_and_a_lost_engine_takes_its_sessions_along() {
    let (run, sources) = under("");
    let mut run = run.then([call(1000).with(of("a", "search"))]);
    run.engine.take_changes();
    assert!(live(&sources).is_empty());

    let mut run = commit(run).then([call(199_000).with(of("a", "search"))]);
    run.engine.take_changes();
    assert!(!run.triggers().is_empty());
    assert_eq!(live(&sources), ["search//claude-sonnet-4 [1, 0, 0, 0]"]);

    drop(run);
    assert_eq!(live(&sources), ["search//claude-sonnet-4 [0, 0, 0, 0]"]);
    let source = &sources.heard()[0];
    assert_eq!((source.triggers, source.heard_at), (BySignal::default(), Some(START)));
}

#[test]
fn an_old_transcript_is_not_live_until_it_is_resumed() {
    let (run, sources) = under("labels = ['team']");
    let read = call(1000).with(json!({"labels": {"team": "search", "read_from": "transcript"}}));
    let run = commit(run.then([read.clone().with(json!({"timestamp": START.minus_seconds(DAY_SECONDS)}))]));
    assert_eq!(live(&sources), ["search [0, 0, 0, 0]"]);
    let _run = commit(run.then([read]));
    assert_eq!(live(&sources), ["search [1, 0, 0, 0]"]);
}

#[test]
fn a_silent_source_stays_sick_until_it_expires_and_keeps_its_last_event() {
    let (run, sources) = under("labels = ['team']");
    let mut run = commit(run.then([call(199_000).with(of("a", "search"))]).wait(3600));
    assert!(run.engine.expire(run.now, usize::MAX).is_empty());
    let mut run = commit(run);
    assert_eq!(live(&sources), ["search [0, 0, 0, 1]"]);

    run.engine.expire(START.plus_seconds(DAY_SECONDS), usize::MAX);
    let _run = commit(run);
    assert_eq!(live(&sources), ["search [0, 0, 0, 0]"]);
    assert_eq!(sources.heard()[0].heard_at, Some(START));
}

#[test]
fn sources_past_the_bound_are_counted_together_until_a_place_is_free() {
    let (run, sources) = under("labels = ['team']\nmax_sources = 2");
    let mut run = commit(run.then(["a", "b", "c", "d"].map(|team| call(1000).with(of(team, team)))));
    assert_eq!((live(&sources).len(), &*live(&sources)[0]), (3, "(other) [2, 0, 0, 0]"));

    run.engine.expire(START.plus_seconds(DAY_SECONDS), usize::MAX);
    let latest = sources.heard()[1..].iter().max_by_key(|source| source.heard_at).unwrap().values.join("");
    let _run = commit(commit(run).then([call(1000).with(of("e", "e"))]));
    let mut found = live(&sources);
    found.sort();
    assert_eq!(found, ["(other) [0, 0, 0, 0]", &format!("{latest} [0, 0, 0, 0]"), "e [1, 0, 0, 0]"]);
}

#[test]
fn labels_may_be_fields_or_any_key_and_an_ended_session_is_not_live() {
    let (run, sources) = under("labels = ['agent_name', 'service.version']");
    let more = json!({"agent_name": "coder", "labels": {"service.version": "2", "team": "x"}});
    let run = commit(run.then([call(1000).with(more)]));
    assert_eq!(sources.names(), ["agent_name", "service_version"]);
    assert_eq!(live(&sources), ["coder/2 [1, 0, 0, 0]"]);
    let _run = commit(run.then([event("session_ended")]));
    assert_eq!(live(&sources), ["coder/2 [0, 0, 0, 0]"]);
}

#[test]
fn the_counts_agree_with_the_reports_through_any_events_and_a_restore() {
    for seed in 0..20 {
        let ((mut run, sources), mut stored) = (under("labels = ['team']"), Restore::default());
        for events in random_events(seed, 200).chunks(seed as usize + 1) {
            run = run.then(events.to_vec());
            for record in run.engine.take_changes() {
                stored.take(&record.key, record.value.as_deref()).unwrap();
            }
            run.engine.fleet_metrics.publish();
        }
        for source in sources.heard() {
            let reports =
                run.reports.iter().filter(|report| report.labels.get("team") == Some(&source.values[0]));
            let fired = Vec::from_iter(reports.flat_map(Report::triggers).map(|advice| advice.signal));
            let count = |signal: &Signal| fired.iter().filter(|fired| *fired == signal).count() as u64;
            assert_eq!(source.triggers[..], Vec::from_iter(Signal::ALL.iter().map(count)), "seed {seed}");
        }

        let rules = rules("[metrics]\nlabels = ['team']");
        let mut restored = Engine::restore(Arc::clone(&rules), stored).unwrap();
        restored.fleet_metrics.publish();
        let occupied = |sources: &LabelSets| {
            let sources = sources.heard().into_iter().filter(|source| source.live != ByStatus::default());
            BTreeMap::from_iter(sources.map(|source| (source.values, source.live)))
        };
        assert_eq!(occupied(&sources), occupied(&rules.label_sets), "seed {seed}");
    }
}

#[test]
fn a_label_that_would_break_the_metrics_is_refused() {
    for (setting, cause) in [
        ("labels = ['agent_id']", "a series for each agent"),
        ("labels = ['session.id']", "a series for each agent"),
        ("labels = ['status']", "use themselves"),
        ("labels = ['__name__']", "start with a letter"),
        ("labels = ['']", "start with a letter"),
        ("labels = ['a.b', 'a-b']", "same name"),
        ("max_sources = 0", "from 1 to 1000"),
    ] {
        let error = Rules::from_toml(&format!("[metrics]\n{setting}")).err().unwrap().to_string();
        assert!(error.contains(cause), "{setting}: {error}");
    }
}

#[test]
fn spend_never_falls_and_a_correction_is_set_against_later_calls() {
    let (run, sources) = under("");
    let numbered = |id: &str| call(100_000).with(json!({"call_id": id}));
    let spent = || sources.heard()[0].spend.usd.dollars();
    let run = commit(run.then([numbered("a")]));
    assert_eq!(spent(), 0.3);
    let run = commit(run.then([numbered("a").with(json!({"cost_usd": 0.1})), event("compacted")]));
    assert_eq!(spent(), 0.3);
    let mut run = commit(run.then([numbered("b"), numbered("b").with(json!({"output_tokens": 10_000}))]));
    assert_eq!(spent(), 0.4);
    run.engine.expire(START.plus_seconds(DAY_SECONDS), usize::MAX);
    let _run = commit(run);
    assert_eq!((spent(), sources.heard()[0].spend.calls), (0.55, 2));
}

#[test]
fn what_is_scored_during_a_commit_is_counted_with_the_next() {
    let (run, sources) = under("");
    let calls = || sources.heard().iter().map(|source| source.spend.calls).sum::<u64>();
    let mut run = run.then([call(1000)]);
    run.engine.take_changes();
    let mut run = run.then([call(2000)]);
    run.engine.fleet_metrics.publish();
    assert_eq!(calls(), 1);
    let _run = commit(run);
    assert_eq!(calls(), 2);
}
