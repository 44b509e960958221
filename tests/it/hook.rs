//! `rotwatch hook`, called as Claude Code calls it.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

struct Session(TempDir);

fn reply(id: u32, tokens: u32) -> Value {
    let message =
        json!({"id": id.to_string(), "model": "claude-sonnet-4", "usage": {"input_tokens": tokens}});
    json!({"type": "assistant", "sessionId": "s", "timestamp": 1_772_355_600 + id * 200, "message": message})
}

impl Session {
    fn of(records: &[Value]) -> Self {
        let session = Self(tempfile::tempdir().unwrap());
        session.append("s.jsonl", &lines(records));
        session
    }

    fn append(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        write!(OpenOptions::new().create(true).append(true).open(path).unwrap(), "{text}").unwrap();
    }

    fn command(&self) -> Command {
        let mut command = rotwatch();
        command.current_dir(&self.0).env("XDG_STATE_HOME", self.0.path());
        command
    }

    fn input(&self, event: &str, agent: Option<&str>) -> String {
        json!({"hook_event_name": event, "transcript_path": self.0.path().join("s.jsonl"), "agent_id": agent})
            .to_string()
    }

    fn hook_at(&self, event: &str, agent: Option<&str>, arguments: &[&str]) -> Option<Value> {
        let ran = run(self.command().arg("hook").args(arguments), self.input(event, agent)).ok();
        assert_eq!(ran.stderr, "");
        ran.json().pop()
    }

    fn hook(&self) -> Option<Value> {
        self.hook_at("PostToolUse", None, &[])
    }
}

fn advice(output: &Value) -> &str {
    output["hookSpecificOutput"]["additionalContext"].as_str().unwrap()
}

#[test]
fn advice_is_given_once_and_again_only_when_it_is_more_urgent() {
    let session = Session::of(&[reply(1, 170_000)]);
    let output = session.hook().unwrap();
    assert_eq!(output["hookSpecificOutput"]["hookEventName"], "PostToolUse");
    assert_contains(advice(&output), "\n- compact_context (high): ");
    assert_contains(output["systemMessage"].as_str().unwrap(), "/compact");
    assert_eq!(session.hook(), None);
    session.append("s.jsonl", &lines(&[reply(2, 199_000)]));
    assert_eq!(session.hook(), None);

    let pasted = json!({"type": "user", "sessionId": "s", "message": {"content": "word ".repeat(20_000)}});
    session.append("s.jsonl", &(lines(&[pasted]) + "{\"type\":\"assi"));
    assert_contains(advice(&session.hook().unwrap()), "compact_context (critical)");
}

#[test]
fn a_healthy_compacted_or_observed_session_hears_nothing() {
    assert_eq!(Session::of(&[reply(1, 20_000)]).hook(), None);
    let boundary = json!({"type": "system", "subtype": "compact_boundary", "sessionId": "s"});
    assert_eq!(Session::of(&[reply(1, 199_000), boundary]).hook(), None);

    let session = Session::of(&[reply(1, 199_000)]);
    session.append("observe.toml", "[[policy]]\nname = 'all'\nmode = 'observe'");
    for arguments in
        [["--config", "observe.toml"], ["--context-window", "1000000"], ["--min-priority", "critical"]]
    {
        assert_eq!(session.hook_at("PostToolUse", None, &arguments), None);
    }
    assert_eq!(session.hook_at("Stop", None, &[]), None);
    assert!(session.hook_at("UserPromptSubmit", None, &[]).is_some());
}

#[test]
fn cost_advice_is_heard_only_under_a_policy_that_asks_for_it() {
    let mut replies = Vec::from_iter((1..=20).map(|id| reply(id, 20_000 + id * 5000)));
    replies[19]["message"]["stop_reason"] = "end_turn".into();
    let session = Session::of(&replies);
    session.append("thrifty.toml", "[[policy]]\nname = 'all'\ncost_advice = true");
    let hook = |arguments: &[&str]| session.hook_at("UserPromptSubmit", None, arguments);
    assert_eq!(hook(&[]), None);
    assert_contains(advice(&hook(&["--config", "thrifty.toml"]).unwrap()), "that saves about $");
}

#[test]
fn parallel_tool_calls_bring_the_advice_once() {
    let session = Session::of(&[reply(1, 199_000)]);
    let told = std::thread::scope(|scope| {
        let hooks = [(); 6].map(|()| scope.spawn(|| session.hook()));
        hooks.into_iter().filter_map(|hook| hook.join().unwrap()).count()
    });
    assert_eq!(told, 1);
}

#[test]
fn a_sub_agent_hears_only_of_its_own_context() {
    let session = Session::of(&[reply(1, 199_000)]);
    let mut own = reply(2, 170_000);
    (own["isSidechain"], own["agentId"]) = (true.into(), "scout".into());
    session.append("s/subagents/agent-scout.jsonl", &lines(&[own]));
    assert_eq!(session.hook_at("PostToolUse", Some("other"), &[]), None);
    let output = session.hook_at("PostToolUse", Some("scout"), &[]).unwrap();
    assert!(advice(&output).contains("170,000") && output["systemMessage"].is_null());
    assert_contains(advice(&session.hook().unwrap()), "199,000");
}

#[test]
fn a_workflow_s_sub_agent_is_found_in_its_run_s_folder() {
    let session = Session::of(&[reply(1, 20_000)]);
    let mut own = reply(2, 166_000);
    (own["isSidechain"], own["agentId"]) = (true.into(), "step".into());
    session.append("s/subagents/workflows/run-1/agent-step.jsonl", &lines(&[own]));
    assert_contains(advice(&session.hook_at("PostToolUse", Some("step"), &[]).unwrap()), "166,000");
}

#[test]
fn the_limit_is_where_claude_code_compacts_and_a_guess_is_called_one() {
    let heard = |version: &str| {
        let mut record = reply(1, 166_000);
        (record["version"], record["message"]["model"]) = (version.into(), "claude-opus-4-6".into());
        Session::of(&[record]).hook().unwrap()
    };
    let (known, guessed) = (heard("2.1.37"), heard("2.1.110"));
    assert_contains(advice(&known), "166,000 of 167,000 tokens.\n- compact_context (high)");
    assert_contains(advice(&guessed), "166,000 of perhaps 167,000 tokens.\n- plan_compaction (medium)");
    assert!(guessed["systemMessage"].is_null());
}

#[test]
fn whatever_is_wrong_it_exits_with_zero_and_names_the_cause() {
    let session = Session::of(&[reply(1, 199_000)]);
    session.append("bad.toml", "[htp]");
    session.append("rotwatch", "a file where the folder should be");
    let (good, folder) =
        (session.input("PostToolUse", None), r#"{"hook_event_name":"PreToolUse","transcript_path":"."}"#);
    for (arguments, input, cause) in [
        (&["hook"][..], "", "expected a Claude Code hook's input"),
        (&["hook"], folder, "isn't a file"),
        (&["hook"], &good, "set XDG_STATE_HOME"),
        (&["--config", "bad.toml", "hook"], &good, "htp"),
        (&["hook", "--nonsense"], &good, "--nonsense"),
        (&["--nonsense", "hook"], &good, "--nonsense"),
        (&["hook", "--context-window", "0"], &good, "--context-window"),
    ] {
        let ran = run(session.command().args(arguments), input).ok();
        assert_eq!(ran.stdout, "");
        assert_contains(&ran.stderr, cause);
    }
    run(rotwatch().args(["replay", "hook", "--nonsense"]), "").error();
    fs::remove_file(session.0.path().join("s.jsonl")).unwrap();
    assert_eq!(session.hook(), None);
}
