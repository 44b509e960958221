use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;

use super::eventually;

/// A running `rotwatch serve`, killed when it is dropped.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
    pub url: String,
}

impl Daemon {
    /// `command` is the binary with its subcommand and settings. It gets a free port.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_listening(command.args(["--listen", "127.0.0.1:0"]))
    }

    /// For a `command` that has its `--listen`.
    pub fn spawn_listening(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let command = command.stdin(Stdio::null()).stdout(Stdio::null());
        let child = command.stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut daemon = Self { child, log, url: String::new() };
        daemon.url = eventually("the daemon to listen", || {
            let (has_exited, log) = (daemon.has_exited(), daemon.log());
            let url = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once([' ', '"']));
            url.map(|(url, _)| url.to_owned()).or(has_exited.then(String::new))
        });
        daemon
    }

    #[track_caller]
    pub fn ready(mut self) -> Self {
        eventually("the daemon to be ready", || {
            assert!(!self.has_exited(), "it exited: {}", self.log());
            (self.get("/readyz").0 == 200).then_some(())
        });
        self
    }

    /// Waits until the probes show `part` in `condition` for a cause with these words, and returns it.
    /// Other causes may come first: a broker that stops gives up its partitions before it goes silent.
    #[track_caller]
    pub fn await_part(&self, part: &str, condition: &str, cause: &str) -> Value {
        eventually(&format!("{part} to be {condition}, for {cause:?}"), || {
            let probe = self.get("/readyz").1;
            let found = probe["parts"].as_array()?.iter().find(|found| found["name"] == part)?;
            let has_cause = found["cause"].as_str().unwrap_or_default().contains(cause);
            (found["condition"] == condition && has_cause).then(|| found.clone())
        })
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn get(&self, path: &str) -> (u16, Value) {
        answer(reqwest::blocking::Client::new().get(format!("{}{path}", self.url)))
    }

    pub fn post(&self, path: &str, body: impl Into<reqwest::blocking::Body>) -> (u16, Value) {
        answer(reqwest::blocking::Client::new().post(format!("{}{path}", self.url)).body(body))
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("kill").args(["-s", name, &self.child.id().to_string()]).status().unwrap().success()
        );
    }

    /// Sends SIGTERM, and expects a clean exit.
    #[track_caller]
    pub fn stop(self) {
        self.stop_for_log();
    }

    #[track_caller]
    pub fn stop_for_log(mut self) -> String {
        self.signal("TERM");
        assert!(self.exit(), "it failed: {}", self.log());
        self.log()
    }

    /// Expects it to give up by itself. Returns its last words.
    #[track_caller]
    pub fn failure(mut self) -> String {
        assert!(!self.exit(), "it succeeded: {}", self.log());
        self.log().lines().last().unwrap().to_owned()
    }

    fn exit(&mut self) -> bool {
        eventually("the daemon to exit", || self.child.try_wait().unwrap()).success()
    }
}

/// A status of 0 means no answer.
fn answer(request: reqwest::blocking::RequestBuilder) -> (u16, Value) {
    let Ok(response) = request.send() else { return (0, Value::Null) };
    (response.status().as_u16(), response.json().unwrap_or_default())
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- the daemon at {} ---\n{}", self.url, self.log());
        }
    }
}
