use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::formats::reader::Reader;

const CLAUDE_CODE: &str = include_str!("../../../tests/fixtures/claude-code.jsonl");
const CODEX: &str = include_str!("../../../tests/fixtures/codex.jsonl");
const EVENTS: &str = include_str!("../../../tests/fixtures/events.jsonl");
const ATIF: &str = include_str!("../../../tests/fixtures/atif.json");

struct Scene {
    home: TempDir,
    root: &'static str,
    follower: Option<Follower>,
    sent: Vec<Event>,
    problems: Vec<String>,
}

impl Scene {
    fn new() -> Self {
        Self::following("")
    }

    fn following(root: &'static str) -> Self {
        let home = TempDir::new().unwrap();
        fs::create_dir(home.path().join("live")).unwrap();
        let mut scene = Self { home, root, follower: None, sent: Vec::new(), problems: Vec::new() };
        scene.restart();
        scene
    }

    fn restart(&mut self) {
        self.follower = None;
        self.follower = Some(Follower::new(&self.path(self.root), self.log()));
    }

    fn log(&self) -> SentLog {
        SentLog::open(&self.home.path().join("sent.db")).unwrap()
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn compress(&self, from: &str, to: &str) {
        let mut packed = GzEncoder::new(File::create(self.path(to)).unwrap(), Compression::fast());
        packed.write_all(&fs::read(self.path(from)).unwrap()).unwrap();
        fs::remove_file(self.path(from)).unwrap();
    }

    fn follower(&mut self) -> &mut Follower {
        self.follower.as_mut().unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join("live").join(name)
    }

    fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        let mut file = File::options().append(true).create(true).open(self.path(name)).unwrap();
        file.write_all(bytes.as_ref()).unwrap();
    }

    fn age(&self, name: &str, hours: u64) {
        let then = SystemTime::now() - Duration::from_secs(hours * 3600);
        File::open(self.path(name)).unwrap().set_modified(then).unwrap();
    }

    fn step(&mut self) -> bool {
        self.follower().watch.hurry();
        let Some(batch) = self.follower().next_batch().unwrap() else { return false };
        self.sent.extend(batch.events.iter().cloned().map(without_id));
        self.problems.extend(batch.problems.clone());
        self.follower().confirm(batch, []).unwrap();
        true
    }

    fn catch_up(&mut self) -> &[Event] {
        while self.step() {}
        &self.sent
    }
}

fn without_id(event: Event) -> Event {
    Event { event_id: None, ..event }
}

fn events_of(text: &str) -> Vec<Event> {
    let event = |item| if let Item::Event { event, .. } = item { Some(*event) } else { None };
    let mut ids = HashSet::new();
    let is_no_resend = |event: &Event| event.event_id.clone().is_none_or(|id| ids.insert(id));
    Reader::new(text.as_bytes(), "run")
        .flatten()
        .filter_map(event)
        .filter(is_no_resend)
        .map(without_id)
        .collect()
}

fn calls(agent: &str, sizes: std::ops::Range<u64>) -> String {
    let call = |size| json!({"type": "llm_call", "agent_id": agent, "input_tokens": size});
    sizes.map(|size| format!("{}\n", call(size))).collect()
}

fn first_lines(text: &str, count: usize) -> String {
    text.split_inclusive('\n').take(count).collect()
}

#[test]
fn a_file_written_in_scraps_and_read_through_restarts_gives_each_event_once() {
    for (text, scrap) in [(CLAUDE_CODE, 97), (CODEX, 211), (EVENTS, 53), (ATIF, 700)] {
        let mut scene = Scene::new();
        for (number, bytes) in text.trim_end().as_bytes().chunks(scrap).enumerate() {
            scene.append("2026/03/run.jsonl", bytes);
            scene.catch_up();
            if number % 5 == 0 {
                scene.restart();
            }
        }
        scene.age("2026/03/run.jsonl", 1);
        // A call is sent before the lines that say how its reply ended have been written.
        let without_finish = |mut events: Vec<Event>| {
            for event in &mut events {
                if let crate::domain::event::Body::LlmCall(call) = &mut event.body {
                    call.finish_reason = None;
                }
            }
            events
        };
        assert_eq!(without_finish(scene.catch_up().to_vec()), without_finish(events_of(text)));
        assert_eq!(scene.problems, [""; 0]);
    }
}

#[test]
fn codex_s_last_output_waits_for_its_call_until_the_file_is_quiet() {
    let (mut scene, all) = (Scene::new(), events_of(CODEX));
    scene.append("run.jsonl", CODEX);
    let before = scene.catch_up().len();
    assert!(all[before..].iter().all(|event| event.body.cause() != crate::domain::event::Cause::LlmCall));
    assert!(before < all.len());
    scene.age("run.jsonl", 1);
    assert_eq!(scene.catch_up(), all);

    let count = json!({"type": "event_msg", "payload": {"type": "token_count", "info": {"last_token_usage": {"input_tokens": 7}}}});
    scene.append("run.jsonl", count.to_string());
    assert_eq!(scene.catch_up().len(), all.len() + 1, "only the late call is new");
}

#[test]
fn a_file_that_is_cut_back_copied_moved_or_saved_again_repeats_nothing() {
    let mut scene = Scene::new();
    scene.append("run.jsonl", first_lines(CLAUDE_CODE, 12));
    scene.catch_up();
    fs::write(scene.path("run.jsonl"), first_lines(CLAUDE_CODE, 5)).unwrap();
    scene.catch_up();
    scene.append("new.tmp", CLAUDE_CODE.replace('\n', "\r\n"));
    fs::rename(scene.path("new.tmp"), scene.path("run.jsonl")).unwrap();
    scene.catch_up();
    scene.append("archive/copy.jsonl", CLAUDE_CODE);
    fs::rename(scene.path("run.jsonl"), scene.path("archive/moved.jsonl")).unwrap();
    assert_eq!(scene.catch_up(), events_of(CLAUDE_CODE));
}

#[test]
fn other_text_under_the_same_name_is_all_sent_whatever_its_length() {
    let mut scene = Scene::new();
    let texts = [calls("a", 100..300), calls("b", 100..300), calls("c", 1..3), calls("d", 100..400)];
    for text in &texts {
        fs::write(scene.path("run.jsonl"), text).unwrap();
        scene.age("run.jsonl", 0);
        scene.catch_up();
    }
    assert_eq!(scene.sent, events_of(&texts.concat()));
}

#[test]
fn the_last_lines_of_a_rotated_file_are_not_lost() {
    let mut scene = Scene::new();
    scene.append("run.jsonl", calls("a", 1..3));
    scene.catch_up();
    scene.append("run.jsonl", calls("a", 3..5));
    fs::rename(scene.path("run.jsonl"), scene.path("run.jsonl.1")).unwrap();
    scene.append("run.jsonl", calls("a", 5..7));
    assert_eq!(scene.catch_up(), events_of(&calls("a", 1..7)));
}

#[test]
fn lines_that_are_alike_all_count() {
    let timed = json!({"type": "llm_call", "agent_id": "a", "input_tokens": 5, "timestamp": 1_772_355_600});
    let text = format!("{timed}\n{}", calls("a", 5..6)).repeat(3);
    let mut scene = Scene::new();
    scene.append("run.jsonl", &text);
    assert_eq!(scene.catch_up().len(), 6);
}

#[test]
fn what_is_unconfirmed_or_refused_comes_again_under_the_same_ids() {
    let mut scene = Scene::new();
    scene.append("run.jsonl", calls("a", 0..1500));
    let first = scene.follower().next_batch().unwrap().unwrap().events;
    scene.restart();
    let again = scene.follower().next_batch().unwrap().unwrap();
    assert!(again.events == first && first.iter().all(|event| event.event_id.is_some()));
    scene.follower().confirm(again, [7]).unwrap();
    scene.restart();
    assert_eq!(scene.catch_up(), events_of(&(calls("a", 7..8) + &calls("a", 1000..1500))));
}

#[test]
fn a_log_that_was_rotated_twice_while_stopped_is_sent_whole_and_in_order() {
    for root in ["", "run.jsonl"] {
        let mut scene = Scene::following(root);
        scene.append("run.jsonl", calls("a", 1..3));
        scene.catch_up();
        scene.append("run.jsonl", calls("a", 3..5));
        scene.rename("run.jsonl", "run.jsonl.2");
        scene.append("run.jsonl.1", calls("a", 5..7));
        scene.append("run.jsonl", calls("a", 7..9));
        scene.age("run.jsonl.1", 1);
        scene.compress("run.jsonl.2", "run.jsonl.2.gz");
        scene.restart();
        assert_eq!(scene.catch_up(), events_of(&calls("a", 1..9)));
        assert_eq!(scene.problems, [""; 0]);
    }
}

#[test]
fn a_log_that_is_copied_and_truncated_keeps_its_order_whether_or_not_we_run() {
    for is_stopped in [true, false] {
        let mut scene = Scene::following("run.jsonl");
        scene.append("run.jsonl", calls("a", 1..3));
        scene.append("other.jsonl", calls("b", 1..3));
        scene.catch_up();
        scene.append("run.jsonl", calls("a", 3..5));
        fs::copy(scene.path("run.jsonl"), scene.path("run.jsonl-20260301")).unwrap();
        fs::write(scene.path("run.jsonl"), calls("a", 5..12)).unwrap();
        if is_stopped {
            scene.restart();
        } else {
            // Between two sweeps, only the file in use is looked at.
            let path = scene.path("run.jsonl");
            scene.follower().fresh.push_back(path);
            assert!(scene.follower().next_item().unwrap().is_none());
        }
        assert_eq!(scene.catch_up(), events_of(&calls("a", 1..12)));
        assert_eq!(scene.problems, [""; 0]);
    }
}

#[test]
fn a_part_that_is_no_longer_on_disk_is_named_once_and_the_rest_is_sent() {
    for (kept_as, gap) in [("gone", "no longer on disk"), ("run.jsonl.3", "is missing between")] {
        let mut scene = Scene::following("run.jsonl");
        scene.append("run.jsonl", calls("a", 1..3));
        scene.catch_up();
        scene.rename("run.jsonl", kept_as);
        scene.append("run.jsonl.1", calls("a", 3..5));
        scene.append("run.jsonl", calls("a", 5..7));
        for _ in 0..2 {
            scene.restart();
            assert_eq!(scene.catch_up(), events_of(&calls("a", 1..7)));
        }
        assert!(matches!(&scene.problems[..], [one] if one.contains(gap)), "{:?}", scene.problems);
    }
}

#[test]
fn a_live_transcript_goes_before_the_backlog_and_event_lines_keep_their_order() {
    let mut scene = Scene::new();
    for (name, sizes, hours) in [("z.jsonl", 1..1100, 3), ("y.jsonl", 1100..1200, 2)] {
        scene.append(name, calls("a", sizes));
        scene.age(name, hours);
    }
    scene.step();
    scene.append("x.jsonl", calls("a", 1200..1210));
    scene.append("run.jsonl", CLAUDE_CODE);
    let (sent, live) = (scene.catch_up().to_vec(), events_of(CLAUDE_CODE));
    assert_eq!(sent[BATCH_EVENTS..][..live.len()], live);
    let lines = Vec::from_iter(sent.into_iter().filter(|event| event.agent_id == "a"));
    assert_eq!(lines, events_of(&calls("a", 1..1210)));
}

#[test]
fn old_files_are_read_once_and_few_are_ever_open() {
    let mut scene = Scene::new();
    let names = Vec::from_iter((0..3 * HELD_FILES).map(|number| format!("{number}.jsonl")));
    names.iter().for_each(|name| scene.append(name, calls(name, 1..2)));
    assert_eq!(scene.catch_up().len(), names.len());
    assert!(scene.follower().tails.values().filter(|tail| tail.is_held()).count() <= HELD_FILES);
    names.iter().for_each(|name| scene.age(name, 1));
    assert_eq!(scene.catch_up().len(), names.len());
    assert!(scene.follower().tails.is_empty());
    scene.restart();
    assert!(!scene.step(), "no file is queued");
}

#[test]
fn each_problem_is_told_once_and_the_rest_goes_on() {
    let mut scene = Scene::new();
    scene.append("run.jsonl", format!("{}oops\n{}", calls("a", 1..2), calls("a", 2..3)));
    scene.append("wide.jsonl", b"\xff\xfe{\0");
    scene.append("package.json", "{\"name\": \"left-pad\"}");
    scene.append("subagents/agent-1.meta.json", "{\"agentType\": \"Explore\"}");
    for _ in 0..3 {
        scene.step();
        ["run.jsonl", "package.json"].iter().for_each(|name| scene.age(name, 1));
    }
    assert_eq!(scene.sent.len(), 2);
    assert_eq!(scene.problems.len(), 3, "{:?}", scene.problems);
    for part in ["run.jsonl, line 2: expected a JSON object", "only plain UTF-8", "neither events nor"] {
        assert!(scene.problems.iter().any(|problem| problem.contains(part)), "{part}");
    }
}

/// If this fails, an upgrade would send again what an earlier release has sent.
#[test]
fn the_first_release_s_keys_are_still_known() {
    let mut scene = Scene::new();
    let memory = rusqlite::Connection::open(scene.home.path().join("old.db")).unwrap();
    memory.execute_batch(include_str!("../../../tests/formats/follow-v1.sql")).unwrap();
    drop(memory);
    let old = LegacyFile::open(scene.home.path().join("old.db")).unwrap();
    assert_eq!(old.unconfirmed().unwrap().len(), 1);
    old.move_into(&scene.log()).unwrap();
    scene.append("claude.jsonl", first_lines(CLAUDE_CODE, 3));
    scene.append("codex.jsonl", first_lines(CODEX, 9));
    scene.append("events.jsonl", first_lines(EVENTS, 2) + &calls("a", 1..4));
    assert_eq!(scene.catch_up(), events_of(&calls("a", 3..4)));
}
