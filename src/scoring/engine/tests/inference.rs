//! What is measured, and advised, when no producer tags anything.

use serde_json::json;

use super::*;
use crate::domain::report::{Action, Priority, Status};
use crate::formats::codec::Encoding;

const INVOICES: &str = "Fix the rounding error when invoices are totalled in foreign currencies";
pub const AVATARS: &str = "Add cropping and resizing to the upload of profile pictures";

fn prompt(id: &str, text: &str) -> Value {
    json!({"type": "chunk", "chunk_id": id, "kind": "task", "text": text})
}

/// Searches of one part of a code base. Each result shares five of its eight names with the one before.
fn work(part: &str, steps: std::ops::Range<u32>) -> Vec<Value> {
    let step = |n: u32| {
        let names = Vec::from_iter((0..8).map(|k| format!("{part}_name{}", (n * 3 + k) % 30)));
        let fields = json!({"call_id": format!("{part}{n}"), "result_tokens": 3000});
        tool("search", &names[0], &format!("{n}: {}", names.join("\n"))).with(fields)
    };
    steps.map(step).collect()
}

/// The events go through the form that Kafka carries, which has no text.
fn run(parts: impl IntoIterator<Item = Vec<Value>>) -> Run {
    let reduced = |event: Value| {
        let event = decode_event(event.with(json!({"agent_id": "a"})).to_string().as_bytes()).unwrap();
        serde_json::from_slice(&Encoding::Json.event(&event)).unwrap()
    };
    Run::of(parts.into_iter().flatten().map(reduced)).then([call(100_000)])
}

pub fn two_tasks(second_prompt: &str, part: &str) -> [Vec<Value>; 4] {
    [vec![prompt("p1", INVOICES)], work("bill", 0..14), vec![prompt("p2", second_prompt)], work(part, 14..24)]
}

fn contamination(run: &Run) -> f64 {
    1.0 - run.last().quality.contamination_score.unwrap()
}

#[test]
fn a_prompt_that_leads_to_other_work_begins_a_task_and_the_advice_names_what_the_old_one_holds() {
    let (changed, continued) = (run(two_tasks(AVATARS, "photo")), run(two_tasks(AVATARS, "bill")));
    assert!((contamination(&changed) - 14.0 / 24.0).abs() < 0.01);
    assert_eq!((contamination(&continued), continued.triggers().len()), (0.0, 0));
    assert!(changed.last().quality.density.unwrap() < continued.last().quality.density.unwrap() - 0.4);

    let [advice] = changed.triggers()[..] else { panic!("{:?}", changed.triggers()) };
    assert_eq!(
        (advice.action, advice.priority, advice.inferred),
        (Action::CompactContext, Priority::Medium, true)
    );
    assert_eq!(advice.evict.as_deref().unwrap(), Vec::from_iter((0..14).map(|n| format!("bill{n}"))));
    assert!(advice.target_tokens.is_some() && changed.last().quality.inferred.unwrap().contamination_score);
}

#[test]
fn a_short_prompt_or_one_that_points_back_carries_the_task_on_wherever_the_agent_goes() {
    for follow_up in [
        "ok, go on",
        "<!-- step 2 -->\n# Continue: audit the cropping and resizing of profile pictures",
        "Check whether this breaks cropping and resizing of profile pictures",
    ] {
        assert_eq!(contamination(&run(two_tasks(follow_up, "photo"))), 0.0, "{follow_up}");
    }
}

#[test]
fn a_prompt_is_not_judged_by_work_that_mostly_followed_later_prompts() {
    let interrupted_after = |results: usize| {
        let mut events = two_tasks(AVATARS, "photo");
        events[3].insert(results, prompt("p3", "ok, build it"));
        contamination(&run(events))
    };
    assert_eq!((interrupted_after(0), interrupted_after(3)), (0.0, 0.0));
    assert!(interrupted_after(8) > 0.5);
}

#[test]
fn a_prompt_that_takes_up_the_agent_s_reply_carries_the_task_on() {
    let after = |reply: &str| {
        let mut events = two_tasks(AVATARS, "photo");
        events[1].push(prompt("r", reply).with(json!({"kind": "reply"})));
        contamination(&run(events))
    };
    assert_eq!(after("Done. Invoices show profile pictures, which need cropping and resizing."), 0.0);
    assert!(after("Done. Invoices are now rounded once, after conversion.") > 0.5);
}

#[test]
fn a_task_with_too_little_behind_it_is_not_left() {
    let [first, _, second, later] = two_tasks(AVATARS, "photo");
    assert_eq!(contamination(&run([first, work("bill", 0..2), second, later])), 0.0);
}

#[test]
fn what_the_new_task_uses_again_is_gated() {
    let mut events = two_tasks(AVATARS, "photo").to_vec();
    let names = "open_store close_store read_store write_store";
    events[1].push(tool("search", "store", names).with(json!({"call_id": "shared", "result_tokens": 9000})));
    let listed =
        |run: Run| run.last().recommendations[0].evict.as_ref().unwrap().contains(&"shared".to_owned());
    assert!(listed(run(events.clone())));
    events.extend([vec![tool("run", names, "ok")], work("photo", 24..30)]);
    assert!(!listed(run(events)));
}

#[test]
fn going_back_to_an_earlier_task_is_confusion() {
    let back = [vec![prompt("p3", INVOICES)], work("bill", 24..34)];
    let run = run(two_tasks(AVATARS, "photo").into_iter().chain(back));
    assert!((contamination(&run) - 10.0 / 34.0).abs() < 0.01);
    assert!(run.last().patterns.confusion.unwrap() > 0.15);
}

#[test]
fn a_producer_s_tags_and_relevance_win() {
    let tagged_first = run([vec![task("t")]].into_iter().chain(two_tasks(AVATARS, "photo")));
    let tag = chunk("c", 100).with(json!({"task_id": "t"}));
    let tagged_later = run(two_tasks(AVATARS, "photo").into_iter().chain([vec![tag]]));
    for run in [tagged_first, tagged_later] {
        assert_eq!(
            (contamination(&run), run.last().quality.inferred.unwrap().contamination_score),
            (0.0, false)
        );
    }
    let stated = json!({"text": "bill_name0 bill_name1", "relevance": 0});
    let run = run([vec![prompt("p", INVOICES), chunk("c", 3000).with(stated)], work("bill", 0..1)]);
    assert!((run.last().quality.density.unwrap() - 0.5).abs() < 0.01);
}

#[test]
fn results_with_no_contents_show_no_task_and_no_age() {
    let quality = run([vec![prompt("p", INVOICES), output("t", 9000)]]).last().quality;
    assert_eq!((quality.contamination_score, quality.freshness), (None, None));
}

#[test]
fn a_result_is_relevant_until_the_agent_stops_working_with_what_it_holds() {
    let density =
        |later| run([vec![prompt("p", INVOICES)], work("bill", 0..10), later]).last().quality.density;
    assert!(density(work("bill", 10..30)).unwrap() > 0.95);
    assert!((0.75..0.85).contains(&density(work("photo", 10..55)).unwrap()));
}

fn read(path: &str) -> Value {
    tool("Read", "", path).with(json!({"arguments": {"file_path": path}}))
}

#[test]
fn a_read_is_as_old_as_its_time_and_stale_once_its_file_has_changed() {
    let reads = || vec![read("/shop/src/a.py").with(at(0)), read("/shop/src/b.py").with(at(0))];
    let freshness = |run: Run| (run.last().quality.freshness.unwrap() * 100.0).round();
    assert_eq!(freshness(run([reads()]).wait(6 * 3600).then([call(100_000)])), 75.0);

    let edit = tool("Edit", "", "ok").with(json!({"arguments": {"file_path": "/shop/src/a.py"}}));
    assert_eq!(freshness(run([reads(), vec![edit.clone()]])), 50.0);
    assert_eq!(freshness(run([reads(), vec![tool("bash", "sed -i s/x/y/ src/a.py", "")]])), 50.0);
    assert_eq!(freshness(run([reads(), vec![edit.clone(), read("/shop/src/a.py")]])), 67.0);
    assert_eq!(freshness(run([reads(), vec![edit.clone().with(json!({"error": true}))]])), 100.0);
    assert_eq!(freshness(run([reads(), vec![tool("bash", "echo > tests/a.py", "")]])), 100.0);

    let dated = chunk("c", 100).with(json!({"modified_at": START}));
    assert_eq!(freshness(run([reads(), vec![edit, dated]])), 100.0);
}

#[test]
fn reads_get_advice_for_their_age_and_not_for_the_agent_s_own_edits() {
    let edited = run([vec![read("a.py"), read("b.py"), tool("bash", "echo > a.py", "")]]);
    assert_eq!(edited.last().recommendations, []);

    let next_day = edited.wait(12 * 3600).then([call(100_000)]);
    let [advice] = &next_day.last().recommendations[..] else { panic!("{:?}", next_day.last()) };
    assert_eq!((advice.action, advice.inferred, next_day.triggers().len()), (Action::RefreshChunks, true, 0));
    assert_eq!(advice.chunk_ids.as_deref().unwrap(), ["tool-2"]);
}

#[test]
fn results_that_are_out_of_use_or_edited_since_cost_no_more_than_their_length() {
    let edited = vec![read("a.py").with(json!({"result_tokens": 50_000})), tool("bash", "echo > a.py", "")];
    let run = run([vec![prompt("p", INVOICES)], edited, work("bill", 0..10)]);
    assert!(run.last().quality.density < Some(0.5) && run.last().quality.freshness < Some(0.5));
    assert_eq!(run.last().health_score, Run::of([call(100_000)]).last().health_score);
}

#[test]
fn waiting_on_a_running_process_is_a_loop_only_far_past_any_real_wait() {
    let poll = || tool("write_stdin", "7", "");
    let patient = run([vec![poll(); 100]]);
    assert_eq!((patient.last().patterns.looping, patient.triggers().len()), (Some(0.0), 0));
    let with_sleeps = [tool("bash", "sleep 20", ""), tool("bash", "gh pr checks", "lint 0s")];
    assert!(run(vec![with_sleeps.to_vec(); 20]).triggers().is_empty());

    let slow = Run::of((0..=61).map(|minute| poll().with(at(minute * 60))));
    for run in [slow, run([vec![poll(); 200]])] {
        let [advice] = run.fired(Signal::Loop)[..] else { panic!("{:?}", run.triggers()) };
        assert_eq!((advice.priority, advice.inferred), (Priority::Medium, true));
        assert_ne!(run.last().status, Status::Critical);
    }
}

fn version(source: &str, number: u32, tokens: u64) -> Value {
    chunk(&format!("{source}{number}"), tokens).with(json!({"source": source, "version": number}))
}

#[test]
fn advice_that_gains_under_a_point_is_only_listed_until_it_gains_more() {
    let run = Run::of([chunk("c", 20_000), version("a", 1, 100), version("a", 2, 100), call(21_000)]);
    assert_eq!((run.reports.len(), run.last().recommendations.len(), run.triggers().len()), (1, 1, 0));
    let run = run.then([version("b", 1, 3000), version("b", 2, 3000), call(27_000), call(27_100)]);
    let [advice] = run.triggers()[..] else { panic!("{:?}", run.triggers()) };
    assert!(advice.estimated_quality_gain >= 1.0);
}

#[test]
fn an_overflow_is_warned_of_even_if_nothing_can_be_gained() {
    let run = Run::of([chunk("rules", 199_000).with(json!({"kind": "system"})), call(199_000)]);
    assert!(run.fired(Signal::Overflow)[0].estimated_quality_gain < 1.0);
}

#[test]
fn a_harness_that_cannot_evict_is_told_what_it_can_do() {
    let actions = |harness: &str, events: &[Value]| {
        let first = call(1000).with(json!({"labels": {"harness": harness}}));
        let run = Run::of([first]).then(events.to_vec()).then([call(30_000)]);
        Vec::from_iter(run.last().recommendations.iter().map(|advice| advice.action))
    };
    let clash = |tokens| [version("a", 1, tokens), version("a", 2, tokens)];
    assert_eq!(actions("in-house", &clash(9000)), [Action::EvictChunks]);
    assert_eq!(actions("claude-code", &clash(9000)), [Action::CompactContext]);
    assert_eq!(actions("claude-code", &clash(200)), []);
    let poison = [chunk("bad", 900), event("chunk_flagged").with(json!({"chunk_id": "bad"}))];
    assert_eq!(actions("claude-code", &poison), [Action::VerifyOutputs]);
}

#[test]
fn rereading_a_little_does_not_outweigh_length() {
    let score = |second: &str, tokens| {
        let reads = ["before", second]
            .map(|text| tool("bash", "cat a.py", text).with(json!({"result_tokens": 3000})));
        Run::of(reads).then([call(tokens)]).last().health_score
    };
    let longer = Run::of([call(30_000)]).last().health_score;
    assert!(score("after", 15_000) > longer && score("before", 15_000) > longer);
}
