//! The scheduler, fed with the real engine's reports.

use serde_json::{Value, json};

use super::delivery::{Call, DeliveryStatus, Failure, Outcome};
use super::rules::{DeliveryRules, Route};
use super::scheduler::{Memory, Scheduler};
use super::store::Store;
use crate::domain::event::Verdict::{self, Applied, Failed, Skipped};
use crate::domain::report::{Action, Priority, Report};
use crate::domain::units::Timestamp;
use crate::formats::codec::ReceivedReport;
use crate::formats::codec::json;
use crate::scoring::engine::tests::{Run, START, With, call, chunk, event};
use crate::scoring::policy::Scope;

const LARGE: u64 = 170_000;

struct Scene {
    run: Run,
    scheduler: Scheduler,
    /// One for each report.
    arrivals: Vec<Timestamp>,
}

fn rules() -> DeliveryRules {
    let (actions, routes) = (vec![Action::CompactContext], vec![Route::default()]);
    DeliveryRules {
        actions,
        min_priority: Priority::Low,
        routes,
        max_per_minute: 60,
        tries: None,
        max_clock_lag_seconds: 420,
    }
}

fn failure(transient: bool, doubtful: bool) -> Outcome {
    Err(Failure { cause: "it broke".into(), transient, doubtful })
}

fn body(call: &Call) -> Report {
    json::parse(call.body.as_bytes()).unwrap()
}

fn full(agent: impl ToString) -> Value {
    call(199_000).with(json!({"agent_id": agent.to_string()}))
}

fn refused() -> Value {
    event("llm_call").with(json!({"error": "context_overflow"}))
}

impl Scene {
    fn new(rules: DeliveryRules) -> Self {
        Self {
            run: Run::under(""),
            scheduler: Scheduler::new(rules, Memory::default()),
            arrivals: Vec::new(),
        }
    }

    /// Time stands still, but for `wait`.
    fn happen(&mut self, events: impl IntoIterator<Item = Value>) -> &mut Self {
        let (now, known) = (self.run.now, self.run.reports.len());
        for event in events {
            self.run = Run { now, ..std::mem::replace(&mut self.run, Run::under("")).then([event]) };
        }
        self.run.reports[known..].iter().for_each(|report| self.scheduler.read(&report.into(), now, now));
        self.arrivals.resize(self.run.reports.len(), now);
        self
    }

    fn wait(&mut self, seconds: u32) -> &mut Self {
        self.run.now = self.run.now.plus_seconds(seconds);
        self
    }

    fn calls(&mut self) -> Vec<Call> {
        self.scheduler.tidy(self.run.now);
        self.scheduler.start(self.run.now)
    }

    #[track_caller]
    fn answer(&mut self, outcome: Outcome) -> Call {
        let [call] = self.calls().try_into().expect("one call");
        self.scheduler.finish(&call, outcome, self.run.now);
        call
    }

    /// Sends the results to the engine.
    fn results(&mut self) -> Vec<Verdict> {
        let receipts = Vec::from_iter(self.scheduler.unsent().cloned());
        self.scheduler.sent(receipts.len());
        self.happen(receipts.iter().map(|receipt| json!(receipt.event())));
        receipts.iter().map(|receipt| receipt.result).collect()
    }

    #[track_caller]
    fn assert_skips(&mut self, why: &str) {
        assert!(self.calls().is_empty());
        let notice = self.scheduler.notices.last().unwrap();
        assert_eq!((notice.outcome, notice.cause.as_deref()), (DeliveryStatus::Skipped, Some(why)));
    }

    /// Fails every call for `seconds`, while the agent sends `event` every 20. Returns the calls.
    fn outage(&mut self, seconds: u32, doubtful: bool, event: Option<&Value>) -> Vec<Call> {
        let mut all = Vec::new();
        for second in 0..seconds {
            self.happen(event.filter(|_| second % 20 == 0).cloned());
            for call in self.calls() {
                self.scheduler.finish(&call, failure(true, doubtful), self.run.now);
                all.push(call);
            }
            self.results();
            self.wait(1);
        }
        all
    }

    /// Takes every call for `seconds`, and returns them.
    fn recovery(&mut self, seconds: u32) -> Vec<Call> {
        let mut all = Vec::new();
        for _ in 0..seconds {
            for call in self.wait(1).calls() {
                self.scheduler.finish(&call, Ok(()), self.run.now);
                all.push(call);
            }
            self.results();
        }
        all
    }

    fn restart(&mut self, rules: DeliveryRules) -> &mut Self {
        let mut store = Store::open(None).unwrap();
        store.save(&mut self.scheduler, &mut [], None).unwrap();
        self.scheduler = Scheduler::new(rules, store.load().unwrap().0);
        for (report, arrival) in self.run.reports.iter().zip(&self.arrivals) {
            self.scheduler.read(&report.into(), *arrival, self.run.now);
        }
        self
    }
}

#[test]
fn a_generation_is_compacted_once_however_urgent_it_gets() {
    let mut scene = Scene::new(rules());
    scene.happen([call(LARGE)]).answer(Ok(()));
    scene.happen([refused()]).assert_skips("this generation has had its compaction");
    assert_eq!(scene.results(), [Applied, Skipped]);

    scene.happen([event("compacted")]).happen([20, 40, 60, 80, 170].map(|thousands| call(thousands * 1000)));
    assert_eq!(body(&scene.answer(Ok(()))).context.generation, 1);
}

#[test]
fn a_failed_compaction_is_ordered_again_under_a_new_key() {
    let mut scene = Scene::new(rules());
    let first = scene.happen([full("a")]).answer(failure(false, false));
    assert_eq!(scene.results(), [Failed]);
    let second = scene.answer(Ok(()));
    assert_eq!(body(&second).recommendations[0].attempt, 2);
    assert!(first.key != second.key && !first.key.contains('.'));
}

#[test]
fn an_agent_that_took_the_call_may_say_later_that_it_failed() {
    let mut scene = Scene::new(rules());
    let id = body(&scene.happen([full("a")]).answer(Ok(()))).recommendations.remove(0).id;
    scene.happen([event("recommendation_result").with(json!({"recommendation_id": id, "result": "failed"}))]);
    assert_eq!(scene.calls().len(), 1);
}

#[test]
fn advice_that_was_taken_and_not_followed_is_repeated_once_it_expires() {
    let mut scene = Scene::new(rules());
    scene.happen([full("a")]).wait(20).answer(Ok(()));
    assert!(scene.wait(290).happen([full("a")]).calls().is_empty());
    assert_eq!(body(&scene.wait(10).answer(Ok(()))).recommendations[0].attempt, 2);
}

#[test]
fn a_call_with_no_answer_is_retried_under_its_key_and_holds_back_the_next_attempt() {
    let mut scene = Scene::new(DeliveryRules { tries: Some(2), ..rules() });
    let first = scene.happen([full("a")]).answer(failure(true, true));
    assert!(scene.calls().is_empty());
    let second = scene.wait(1).happen([full("a")]).answer(failure(true, false));
    assert_eq!((first.key, first.body), (second.key, second.body));
    assert_eq!(scene.results(), [Failed]);
    assert_eq!(scene.run.triggers().last().unwrap().attempt, 2);
    assert!(scene.wait(299).calls().is_empty());
    assert_eq!(scene.wait(1).happen([full("a")]).calls().len(), 1);
}

#[test]
fn one_failure_with_newer_advice_waiting_leads_to_one_compaction() {
    let mut scene = Scene::new(rules());
    let [first] = scene.happen([full("a")]).calls().try_into().unwrap();
    assert!(scene.happen([refused()]).calls().is_empty());
    scene.scheduler.finish(&first, failure(true, false), START);
    assert_eq!(body(&scene.answer(Ok(()))).recommendations[0].priority, Priority::Critical);
    scene.results();
    assert!(scene.wait(60).calls().is_empty());
}

#[test]
fn advice_that_events_have_overtaken_is_skipped() {
    let after = |event| {
        let mut scene = Scene::new(rules());
        scene.happen([full("a"), event]);
        scene
    };
    after(event("compacted")).assert_skips("the context has been compacted since");
    after(event("session_ended")).assert_skips("the session has ended");
    after(full("a")).wait(300).assert_skips("it expired while it waited");
}

#[test]
fn a_retry_is_dropped_if_the_agent_compacted_during_the_call() {
    let mut scene = Scene::new(rules());
    let [call] = scene.happen([full("a")]).calls().try_into().unwrap();
    scene.happen([event("compacted")]).scheduler.finish(&call, failure(true, true), START);
    assert!(scene.wait(5).calls().is_empty());
}

#[test]
fn observed_sessions_and_backfills_get_neither_a_call_nor_a_result() {
    let run = Run::under("[[policy]]\nname = 'p'\nmode = 'observe'");
    let mut scene = Scene { run, ..Scene::new(rules()) };
    scene.happen([full("a")]).assert_skips("the session is only observed");
    assert_eq!(scene.results(), []);

    let mut scene = Scene::new(rules());
    scene.wait(421).happen([full("a").with(json!({"timestamp": START}))]).assert_skips("it has expired");
    assert_eq!(scene.results(), []);
}

#[test]
fn advice_waits_while_it_is_not_listed_and_goes_out_with_the_latest_figures() {
    let mut scene = Scene::new(rules());
    assert!(scene.happen([call(LARGE), call(20_000)]).calls().is_empty());
    let report = body(&scene.happen([call(LARGE + 1)]).answer(Ok(())));
    assert_eq!((report.context.tokens.0, report.triggers().count()), (LARGE + 1, 1));
}

#[test]
fn advice_that_waited_still_names_all_of_its_chunks() {
    let mut scene = Scene::new(rules());
    scene.happen((0..100).map(|n| chunk(&format!("{n:040}"), 1500))).happen([full("a"), full("a")]);
    assert!(scene.run.last().recommendations[0].chunks_left_out.is_some());
    let advice = body(&scene.answer(Ok(()))).recommendations.remove(0);
    assert!(advice.chunks_left_out.is_none() && advice.evict.unwrap().len() > 20);
}

#[test]
fn filters_choose_the_triggers_and_a_call_holds_only_its_own() {
    let foreign = chunk("old", 50_000).with(json!({"task_id": "other"}));
    let events = [event("task_started").with(json!({"task_id": "t"})), foreign, call(LARGE)];
    let delivered = |actions: &[Action], min_priority| {
        let mut scene = Scene::new(DeliveryRules { actions: actions.into(), min_priority, ..rules() });
        scene.happen(events.clone());
        let mut actions = Vec::new();
        while let Some(call) = scene.calls().pop() {
            scene.scheduler.finish(&call, Ok(()), START);
            actions.extend(body(&call).recommendations.iter().map(|advice| advice.action));
        }
        actions
    };
    assert_eq!(delivered(&[], Priority::Low), [Action::EvictChunks, Action::CompactContext]);
    assert_eq!(delivered(&[Action::EvictChunks], Priority::Low), [Action::EvictChunks]);
    assert_eq!(delivered(&[], Priority::Critical), []);
}

#[test]
fn the_cap_serves_the_most_urgent_first_and_outlasts_a_restart() {
    let capped = || DeliveryRules { max_per_minute: 1, ..rules() };
    let mut scene = Scene::new(capped());
    scene.happen([full("a"), full("b"), refused().with(json!({"agent_id": "b"}))]);
    assert_eq!(body(&scene.answer(Ok(()))).agent_id, "b");
    assert!(scene.restart(capped()).wait(59).calls().is_empty());
    assert_eq!(body(&scene.wait(1).answer(Ok(()))).agent_id, "a");
}

#[test]
fn a_call_that_is_refused_takes_nothing_from_the_cap() {
    let mut scene = Scene::new(DeliveryRules { max_per_minute: 1, ..rules() });
    scene.happen([full("a"), full("b")]).answer(failure(true, false));
    assert_eq!(scene.calls().len(), 1);
}

#[test]
fn an_endpoint_that_hangs_leaves_room_for_the_others() {
    for (max_per_minute, hung) in [(1000, 16), (10, 5)] {
        let scope = Scope { agent_name: Some("stuck".into()), ..Scope::default() };
        let routes = vec![Route { scope, receiver: 1 }, Route::default()];
        let mut scene = Scene::new(DeliveryRules { routes, max_per_minute, ..rules() });
        scene.happen((0..100).map(|number| full(number).with(json!({"agent_name": "stuck"}))));
        assert_eq!(scene.calls().len(), hung);
        assert_eq!(scene.happen([full("a")]).answer(Ok(())).route, 1);
    }
}

#[test]
fn a_restart_repeats_no_call_and_loses_none_that_was_waiting() {
    let mut scene = Scene::new(rules());
    scene.happen([full("done")]).answer(Ok(()));
    assert_eq!(scene.happen([full("a")]).calls().len(), 1);
    scene.happen([full("waiting")]).restart(rules());
    assert_eq!(body(&scene.answer(Ok(()))).agent_id, "waiting");
    let mut results = scene.results();
    results.sort();
    assert_eq!(results, [Applied, Applied, Failed]);
    scene.happen([refused()]).assert_skips("this generation has had its compaction");
}

#[test]
fn a_call_that_a_kill_cut_short_is_reported_and_its_overflow_advice_comes_again_only_at_its_expiry() {
    let mut scene = Scene::new(rules());
    assert_eq!(scene.happen([full("a")]).calls().len(), 1);
    assert_eq!(scene.restart(rules()).scheduler.notices[0].outcome, DeliveryStatus::Unknown);
    assert_eq!(scene.results(), [Failed]);
    assert!(scene.happen([full("a")]).recovery(299).is_empty());
    assert_eq!(scene.wait(1).happen([full("a")]).recovery(10).len(), 1);
}

#[test]
fn a_new_route_gets_what_plainly_failed_and_not_what_may_have_worked() {
    for (doubtful, calls) in [(false, 1), (true, 0)] {
        let mut scene = Scene::new(rules());
        let [under_way] = scene.happen([full("a")]).calls().try_into().unwrap();
        scene.scheduler.rules.routes = vec![Route { receiver: 1, ..Route::default() }];
        scene.scheduler.finish(&under_way, failure(true, doubtful), START);
        assert_eq!(scene.recovery(60).len(), calls);
        let notices = &scene.scheduler.notices;
        assert_eq!(notices.iter().any(|notice| notice.outcome == DeliveryStatus::Unknown), doubtful);
    }
}

#[test]
fn a_session_is_forgotten_once_its_advice_has_expired() {
    let mut scene = Scene::new(rules());
    scene.happen([full("a")]).answer(Ok(()));
    scene.results();
    assert!(scene.wait(300).calls().is_empty() && scene.scheduler.memory.sessions.is_empty());
    scene.restart(rules()).assert_skips("it has expired");
}

#[test]
fn a_file_that_is_in_use_or_newer_or_foreign_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (ours, theirs) = (folder.path().join("ours"), folder.path().join("theirs"));
    let refusal = |path| format!("{:#}", Store::open(Some(path)).err().unwrap());
    let write = |path, sql| rusqlite::Connection::open(path).unwrap().execute_batch(sql).unwrap();
    drop(Store::open(Some(&ours)).unwrap());
    let open = Store::open(Some(&ours)).unwrap();
    assert!(refusal(&ours).contains("another rotwatch has it open"));
    drop(open);
    write(&ours, "PRAGMA user_version = 99");
    assert!(refusal(&ours).contains("upgrade rotwatch"));
    write(&theirs, "CREATE TABLE t (x)");
    assert!(refusal(&theirs).contains("isn't a file of"));
}

#[test]
fn a_file_of_the_first_version_is_still_understood() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let dump = include_str!("../../../tests/formats/v1/trigger.sql");
    rusqlite::Connection::open(&file).unwrap().execute_batch(dump).unwrap();
    let (memory, cursor) = Store::open(Some(file.path())).unwrap().load().unwrap();
    let now = memory.calls[0];
    let mut scheduler = Scheduler::new(rules(), memory);
    assert_eq!(
        (cursor.is_some(), scheduler.unsent().count(), scheduler.notices[0].outcome),
        (true, 2, DeliveryStatus::Unknown)
    );
    assert_eq!(Vec::from_iter(scheduler.start(now).iter().map(|call| body(call).agent_id)), ["waiting"]);
}

#[test]
fn advice_that_still_holds_arrives_once_when_a_receiver_is_back() {
    for (event, seconds) in [(full("a"), 40), (full("a"), 1000), (call(LARGE), 40), (call(LARGE), 1000)] {
        let mut scene = Scene::new(rules());
        assert!(scene.outage(seconds, false, Some(&event)).len() > 4);
        assert_eq!(scene.recovery(10).len(), 1, "after {seconds} s of {event}");
        assert!(scene.recovery(120).is_empty());
    }
}

#[test]
fn advice_that_expired_in_an_outage_arrives_when_its_agent_speaks_again() {
    for event in [full("a"), call(LARGE)] {
        let mut scene = Scene::new(rules());
        scene.happen([event.clone()]).outage(1000, false, None);
        assert!(scene.recovery(20).is_empty());
        assert_eq!(scene.happen([event]).recovery(20).len(), 1);
    }
}

#[test]
fn a_receiver_that_never_answers_sees_one_key_through_later_attempts_and_a_restart() {
    let mut scene = Scene::new(rules());
    let mut calls = scene.outage(400, true, Some(&full("a")));
    calls.extend(scene.wait(8).happen([refused()]).calls());
    let after = scene.restart(rules()).recovery(60);
    assert_eq!(after.len(), 1);
    assert!(calls.iter().all(|call| (&call.key, &call.body) == (&after[0].key, &after[0].body)));
}

#[test]
fn the_cap_delays_overflow_advice_but_never_until_it_expires() {
    let mut scene = Scene::new(DeliveryRules { max_per_minute: 1, ..rules() });
    scene.happen([call(LARGE)]).happen((0..20).map(full));
    assert_eq!(scene.recovery(140).len(), 3);
    let rest = scene.recovery(20);
    assert_eq!(rest.len(), 17);
    assert!(rest.iter().all(|call| body(call).recommendations[0].signal.as_str() == "overflow"));
}

#[test]
fn a_clock_that_is_five_minutes_off_changes_nothing() {
    for offset in [-300_000, 300_000] {
        let event = full("a").with(json!({"timestamp": Timestamp(START.0 + offset)}));
        assert_eq!(Scene::new(rules()).happen([event.clone()]).wait(299).calls().len(), 1);
        Scene::new(rules()).happen([event]).wait(300).assert_skips("it expired while it waited");
    }
}

#[test]
fn a_trigger_in_words_of_a_later_release_is_delivered_whole() {
    let mut report = json!(Run::under("").then([full("a")]).last());
    report["cause"] = "handover".into();
    report["mood"] = json!({"level": 3});
    report["context"]["tokens_by_kind"]["video"] = 5.into();
    let words = json!({"action": "hand_over", "signal": "boredom", "priority": "dire", "to": "b"});
    report["recommendations"] = json!([report["recommendations"][0].take().with(words)]);

    let mut scene = Scene::new(DeliveryRules { actions: vec![], min_priority: Priority::High, ..rules() });
    scene.scheduler.read(&ReceivedReport::from_json(report.to_string().as_bytes()).unwrap(), START, START);
    scene.restart(DeliveryRules { actions: vec![], ..rules() });
    assert_eq!(scene.answer(Ok(())).body.parse::<Value>().unwrap(), report);
}
