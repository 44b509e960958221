use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::eventually;

pub const SECRET: &str = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";

/// Gets SIGKILL when it is dropped.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.env("ROTWATCH_TRIGGER__SECRET", SECRET).stdin(Stdio::piped());
        let child =
            command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()).spawn().unwrap();
        Self { child, stdout, stderr }
    }

    /// Only those that are finished.
    pub fn lines(&self) -> Vec<String> {
        let text = std::fs::read_to_string(&self.stdout).unwrap();
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(str::to_owned).collect()
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub fn until<T>(&mut self, what: &str, check: impl Fn(&Self) -> Option<T>) -> T {
        eventually(what, || {
            let exit = self.child.try_wait().unwrap();
            check(self).or_else(|| exit.map(|status| panic!("it ended with {status} before {what}")))
        })
    }

    /// Waits for a line of `trigger --format json`.
    #[track_caller]
    pub fn notice(&mut self, agent: &str, outcome: &str) -> Value {
        self.until(&format!("{agent} to be {outcome}"), |trigger| {
            let mut notices = trigger.lines().into_iter().map(|line| line.parse::<Value>().unwrap());
            notices.find(|notice| notice["agent_id"] == agent && notice["outcome"] == outcome)
        })
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub fn stop(self) {
        self.signal("TERM");
        self.succeed();
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("kill").args(["-s", name, &self.child.id().to_string()]).status().unwrap().success()
        );
    }

    pub fn succeed(mut self) {
        assert!(eventually("it to exit", || self.child.try_wait().unwrap()).success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- a process ---\n{}\n{}", self.lines().join("\n"), self.log());
        }
    }
}

#[derive(Clone)]
pub struct Request {
    pub headers: BTreeMap<String, String>,
    pub report: Value,
}

/// A webhook receiver that pays no heed to idempotency keys.
pub struct Receiver {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Receiver {
    /// `status` gets an agent and the number of its earlier requests. With None, no answer comes.
    pub fn start(status: fn(&str, usize) -> Option<u16>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let receiver =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = Arc::clone(&receiver.requests);
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read(&stream) else { continue };
                let (agent, mut requests) = (request.report["agent_id"].clone(), requests.lock().unwrap());
                let earlier = requests.iter().filter(|request| request.report["agent_id"] == agent).count();
                requests.push(request);
                match status(agent.as_str().unwrap(), earlier) {
                    Some(status) => _ = write!(stream, "HTTP/1.1 {status} \r\ncontent-length: 0\r\n\r\n"),
                    None => unanswered.push(stream),
                }
            }
        });
        receiver
    }

    pub fn requests(&self, agent: &str) -> Vec<Request> {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|request| request.report["agent_id"] == agent).cloned().collect()
    }
}

fn read(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().skip(1).map_while(Result::ok);
    let headers =
        BTreeMap::from_iter(lines.map_while(|line| {
            line.split_once(": ").map(|(name, value)| (name.to_owned(), value.to_owned()))
        }));
    let body = reader.take(headers.get("content-length")?.parse().ok()?);
    Some(Request { headers, report: serde_json::from_reader(body).ok()? })
}
