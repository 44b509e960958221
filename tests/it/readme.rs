//! The README's quick start, with the built binary, a free port and a home of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// The commands of its shell blocks, without their comments. An indented line continues a command.
fn quick_start() -> Vec<String> {
    let readme = fs::read_to_string(in_project("README.md")).unwrap().replace("\n  ", " ");
    let section = readme.split("\n## ").find(|section| section.starts_with("Quick start")).unwrap();
    let blocks = section.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    blocks.flat_map(str::lines).map(|line| line.split(" # ").next().unwrap().trim().to_owned()).collect()
}

fn start(subcommand: &str, home: &Path) -> Daemon {
    Daemon::spawn(rotwatch().arg(subcommand).current_dir(home).env("HOME", home)).ready()
}

/// Returns what `line` printed. It must succeed.
fn shell(line: &str, home: &Path, address: &str) -> String {
    let script = format!("rotwatch() {{ \"$0\" \"$@\"; }}; {}", line.replace("localhost:7411", address));
    let mut command = Command::new("sh");
    command.arg("-c").arg(script).arg(rotwatch().get_program()).current_dir(home);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home);
    command.env("HF_HUB_OFFLINE", "1").env("ROTWATCH_HTTP__LISTEN", address);
    run(&mut command, "").ok().stdout
}

#[test]
fn the_quick_start_works_as_written() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path();
    let project = home.join(".claude/projects/billing");
    fs::create_dir_all(&project).unwrap();
    fs::copy(fixture("claude-code.jsonl"), project.join("session.jsonl")).unwrap();

    let mut daemon: Option<Daemon> = None;
    let mut printed: Vec<String> = Vec::new();
    let mut has_demo = false;
    for line in quick_start() {
        match line.as_str() {
            // `scripts/test-install` tries the first, and the second runs this test.
            "cargo install --locked --path ." | "scripts/test" => {}
            "scripts/demo" => {
                let demo = start("demo", home);
                assert_eq!(demo.get("/").0, 200);
                eventually("a simulated agent", || demo.get("/v1/agents").1["agents"].get(0).cloned());
                demo.stop();
                has_demo = true;
            }
            "rotwatch serve &" => daemon = Some(start("serve", home)),
            other => {
                let url = daemon.as_ref().map_or("127.0.0.1:0", |daemon| daemon.url.as_str());
                printed.push(shell(other, home, url.trim_start_matches("http://")));
            }
        }
    }
    daemon.expect("the quick start has a daemon").stop();
    assert!(has_demo);

    let [summary, replayed, checked, _slept, receipt, report] = printed.as_slice() else {
        panic!("the quick start has other commands, which printed {printed:?}");
    };
    assert_contains(summary, "Costliest sessions");
    assert_contains(&fs::read_to_string(home.join("report.html")).unwrap(), "Costliest sessions");
    assert_contains(replayed, "cc-1");
    assert_contains(checked, "they load");
    assert_eq!(serde_json::from_str::<Value>(receipt).unwrap()["accepted"], 1);
    let report: Value = serde_json::from_str(report).unwrap();
    assert_eq!(report["agent_id"], "coder-7");
    assert_eq!(report["recommendations"][0]["action"], "compact_context");
}
