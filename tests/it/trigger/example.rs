//! The whole loop: LangChain agents, Kafka, `trigger` and ClickHouse, under a half-enforced policy.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::harness::Process;
use crate::support::*;

const AGENTS: usize = 8;

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Installs the example's packages on first use.
fn python() -> Command {
    let venv = Path::new(env!("CARGO_TARGET_TMPDIR")).join("langchain");
    let (wanted, installed) =
        (in_project("examples/langchain/requirements.txt"), venv.join("requirements.txt"));
    if fs::read(&installed).ok() != fs::read(&wanted).ok() {
        run(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&venv), "").ok();
        run(Command::new(venv.join("bin/pip")).args(["install", "--no-compile", "-qr"]).arg(&wanted), "")
            .ok();
        fs::copy(wanted, installed).unwrap();
    }
    let mut command = Command::new(venv.join("bin/python"));
    // With the caller's settings, LangChain might send traces somewhere.
    command.env_clear();
    command
}

fn documented_query() -> String {
    let manual = fs::read_to_string(in_project("docs/triggers.md")).unwrap();
    manual.split_once("```sql").unwrap().1.split_once("```").unwrap().0.to_owned()
}

/// The line that the example prints when a report's trigger arrives, if it is owed one.
fn owed(report: &Value) -> Option<String> {
    let compacts = |advice: &Value| advice["trigger"] == true && advice["action"] == "compact_context";
    let (agent, generation) = (report["agent_id"].as_str()?, &report["context"]["generation"]);
    (report["policy"]["mode"] == "enforce" && report["recommendations"].as_array()?.iter().any(compacts))
        .then(|| format!("{agent} got compact_context for generation {generation}"))
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn enforced_agents_recover_and_observed_ones_overflow_though_trigger_is_killed() {
    let (deployment, folder, mut python) = (Deployment::new(), tempfile::tempdir().unwrap(), python());
    let policy = in_project("examples/langchain/rotwatch.toml");
    let daemon = Daemon::spawn(deployment.rotwatch("serve").arg("--config").arg(policy)).ready();
    python.arg(in_project("examples/langchain/agents.py")).args(["--step", "--port", "0"]);
    let mut agents = Process::spawn(python.args(["--url", &daemon.url, "--agents", &AGENTS.to_string()]));
    let webhook =
        agents.until("the inbox", |it| Some(it.lines().first()?.strip_prefix("webhook: ")?.to_owned()));
    let start = || {
        let mut command = deployment.rotwatch("trigger");
        command.env("ROTWATCH_KAFKA__PROPERTIES__SESSION_TIMEOUT_MS", "6000").current_dir(&folder);
        Process::spawn(command.args(["--action", "compact_context", "--webhook", &webhook]))
    };

    // Each round waits for its advice, so that nothing depends on the machine's speed.
    let (mut trigger, mut killed) = (start(), false);
    for round in 0.. {
        let calls = agents.until("a round", |agents| {
            let lines = agents.lines();
            let mut counts =
                lines.iter().filter_map(|line| line.strip_prefix("calls so far: ")?.parse().ok());
            let ended = lines.iter().filter(|line| line.contains("overflowed") || line.contains("finished"));
            counts.nth(round).map(Some).or((ended.count() == AGENTS).then_some(None::<usize>))
        });
        let Some(calls) = calls else { break };
        let reports = eventually("the round's reports", || {
            let reports = Vec::from_iter(deployment.records("reports").iter().map(Record::json));
            let answered = reports.iter().filter(|it| it["cause"] == "llm_call" && it["error"].is_null());
            (answered.count() == calls).then_some(reports)
        });
        let owed = Vec::from_iter(reports.iter().filter_map(owed));
        trigger.until("the round's advice", |_| {
            owed.iter().all(|line| agents.lines().contains(line)).then_some(())
        });
        if !owed.is_empty() && !std::mem::replace(&mut killed, true) {
            drop(trigger);
            trigger = start();
        }
        agents.press_enter();
    }

    // The inbox prints every request, even one whose key it has seen.
    let said = agents.lines();
    let orders = Vec::from_iter(said.iter().filter(|line| line.contains(" got ")));
    assert_eq!(BTreeSet::from_iter(&orders).len(), orders.len(), "{orders:?}");
    assert!(said.iter().filter(|line| line.contains("finished")).all(|line| line.contains("leftover")));

    let closed = || deployment.try_sql("SELECT count() FROM closed_sessions");
    eventually("closed sessions", || (closed() == Ok(vec![AGENTS.to_string()])).then_some(()));
    let rows = deployment.sql(&format!("{} FORMAT JSONEachRow", documented_query()));
    println!("{}", rows.join("\n"));
    let rows = Vec::from_iter(rows.iter().map(|row| row.parse::<Value>().unwrap()));
    let [enforced, observed] = &rows[..] else { panic!("expected two groups: {rows:?}") };
    assert!(enforced["mode"] == "enforce" && observed["mode"] == "observe");
    let figures =
        |row: &Value| ["overflowed_percent", "succeeded_percent"].map(|name| row[name].as_f64().unwrap());
    assert_eq!([figures(enforced), figures(observed)], [[0.0, 100.0], [100.0, 0.0]]);
    for tokens in ["tokens_per_call", "mean_peak_tokens"] {
        assert!(enforced[tokens].as_f64().unwrap() < observed[tokens].as_f64().unwrap(), "{tokens}");
    }
    let twice_or_unasked =
        "SELECT count() - uniqExactIf(recommendation_id, recommendation_id != '') FROM compactions";
    assert_eq!(deployment.sql(twice_or_unasked), ["0"]);
    let after_the_kill = "SELECT min(compactions) > 1 FROM closed_sessions WHERE mode = 'enforce'";
    assert_eq!(deployment.sql(after_the_kill), ["1"]);
}
