mod daemon;
mod mock;
mod proxy;
mod servers;
mod stack;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

pub use daemon::Daemon;
pub use mock::Mock;
pub use proxy::{Line, Proxy};
pub use servers::{Deployment, Record};
pub use stack::{Stack, certificates, in_project};

pub const FIXTURES: [&str; 4] = ["events.jsonl", "claude-code.jsonl", "codex.jsonl", "mini-swe-agent.json"];

/// Only ever a bound on a wait, generous enough for a busy machine.
const PATIENCE: Duration = Duration::from_secs(180);

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// The binary, cut off from the caller's settings and from the network.
pub fn rotwatch() -> Command {
    let built = || env!("CARGO_BIN_EXE_rotwatch").into();
    let mut command = Command::new(std::env::var_os("ROTWATCH_BIN").unwrap_or_else(built));
    for (name, _) in std::env::vars() {
        if ["ROTWATCH_", "OTEL_", "RUST_LOG"].iter().any(|prefix| name.starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("HF_HUB_OFFLINE", "1").env("XDG_STATE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

pub struct Ran {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.success, "it failed: {}", self.stderr);
        self
    }

    /// What it said, having failed.
    #[track_caller]
    pub fn error(self) -> String {
        assert!(!self.success, "it succeeded: {}", self.stdout);
        self.stderr
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn run(command: &mut Command, input: impl AsRef<[u8]> + Send) -> Ran {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_ref()));
        child.wait_with_output().unwrap()
    });
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { success: output.status.success(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// The reports for `input`. This is the oracle of every runtime.
pub fn replay(input: &str) -> Vec<Value> {
    run(rotwatch().args(["replay", "-", "--format", "json"]), input).ok().json()
}

pub fn replay_fixtures() -> Vec<Value> {
    run(rotwatch().args(["replay", "--format", "json"]).args(FIXTURES.map(fixture)), "").ok().json()
}

pub fn lines<'a>(events: impl IntoIterator<Item = &'a Value>) -> String {
    events.into_iter().map(|event| format!("{event}\n")).collect()
}

/// Compares without regard to order, and shows only the first difference.
#[track_caller]
pub fn assert_same_reports(mut actual: Vec<Value>, mut expected: Vec<Value>) {
    assert!(!expected.is_empty());
    for reports in [&mut actual, &mut expected] {
        reports.sort_by_cached_key(|report| report["report_id"].to_string());
    }
    for (actual, expected) in actual.iter().zip(&expected) {
        assert_eq!(actual, expected);
    }
    assert_eq!(actual.len(), expected.len());
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in: {text}");
}

#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
