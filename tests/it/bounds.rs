//! The daemon under a memory cap and a low file limit, with clients that are many, large or slow.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::blocking::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const FILES: usize = 256;
const EVENT: &str = r#"{"type": "llm_call", "agent_id": "a", "input_tokens": 5}"#;

struct Capped {
    daemon: Daemon,
    _home: TempDir,
}

impl Capped {
    /// With the chart's 1 GiB.
    fn new() -> Self {
        let (home, mut shell) = (TempDir::new().unwrap(), Command::new("sh"));
        let script = format!("ulimit -n {FILES} && ulimit -d 1048576 && exec \"$0\" serve \"$@\"");
        shell.args(["-c", &script]).arg(rotwatch().get_program()).env_clear().env("HF_HUB_OFFLINE", "1");
        // The cap counts what the allocator only reserves, and each thread's stack.
        shell.envs([("MALLOC_CONF", "retain:false"), ("TOKIO_WORKER_THREADS", "2")]);
        Self { daemon: Daemon::spawn(shell.current_dir(&home)).ready(), _home: home }
    }

    fn connect(&self, sent: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.daemon.url.trim_start_matches("http://")).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(sent.as_bytes()).unwrap();
        stream
    }

    /// The status, `Retry-After` and the body.
    fn post(&self, path: &str, encoding: &str, body: Vec<u8>) -> (u16, bool, Value) {
        let client = Client::builder().timeout(None).build().unwrap();
        let request = client.post(format!("{}{path}", self.daemon.url)).header("content-encoding", encoding);
        let answer = request.body(body).send().unwrap();
        (answer.status().as_u16(), answer.headers().contains_key("retry-after"), answer.json().unwrap())
    }
}

fn post_head(length: usize) -> String {
    format!(
        "POST /v1/events HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
    )
}

fn status_of(stream: &mut TcpStream) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn idle_and_slow_connections_never_silence_the_probes_and_are_timed_out() {
    let capped = Capped::new();
    let mut idle = Vec::from_iter((0..FILES + 50).map(|_| capped.connect("GET /hea")));
    assert_eq!([capped.daemon.get("/healthz").0, capped.daemon.post("/v1/events", EVENT).0], [200, 200]);
    idle.clear();

    // On a busy machine, the slow ones may time out before the next request comes.
    let (mut slow, refusal) = eventually("a refusal", || {
        let slow = Vec::from_iter((0..FILES + 50).map(|_| capped.connect(&post_head(100))));
        let mut probe = capped.connect("GET /healthz HTTP/1.1\r\n\r\n");
        assert_eq!(status_of(&mut probe), "200");
        let answer = std::io::read_to_string(capped.connect(&(post_head(EVENT.len()) + EVENT))).unwrap();
        answer.starts_with("HTTP/1.1 429").then_some((slow, answer))
    });
    assert_contains(&refusal, "retry-after: 2");
    assert_contains(&refusal, "96 requests are in flight");
    let mut silent = capped.connect("");

    // It is told to come back until the slow ones have timed out.
    run(rotwatch().args(["send", "-", "--url", &capped.daemon.url]), EVENT).ok();
    assert!(
        slow.iter_mut()
            .any(|stream| std::io::read_to_string(stream).is_ok_and(|said| said.contains(" 408 ")))
    );
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
}

#[test]
fn many_large_requests_at_once_are_each_taken_or_told_to_come_back() {
    let capped = Capped::new();
    let padded = format!(
        r#"{{"type": "llm_call", "agent_id": "a", "input_tokens": 5, "x": "{}"}}"#,
        "x".repeat(1 << 20)
    );
    let plain = format!("{padded}\n").repeat(30).into_bytes();
    let packed = gzip(&plain);
    let answers = std::thread::scope(|scope| {
        let requests = [("identity", &plain), ("gzip", &packed)].repeat(16).into_iter();
        let posts = requests
            .map(|(encoding, body)| scope.spawn(|| capped.post("/v1/events", encoding, body.clone())));
        Vec::from_iter(Vec::from_iter(posts).into_iter().map(|post| post.join().unwrap()))
    });
    let (taken, refused): (Vec<_>, Vec<_>) = answers.into_iter().partition(|answer| answer.0 == 200);
    assert!(!taken.is_empty() && !refused.is_empty());
    for (status, retry, refusal) in refused {
        assert_eq!((status, retry), (429, true), "{refusal}");
        assert_contains(refusal["error"].as_str().unwrap(), "http.memory_mb");
    }
    assert_eq!(capped.daemon.get("/v1/stats").1["counters"]["events"], 30 * taken.len());
    assert_eq!(capped.post("/v1/events", "gzip", packed).2["accepted"], 30);
}

#[test]
fn a_small_request_that_would_decode_to_gigabytes_is_refused() {
    let capped = Capped::new();
    let objects = [r#"{"a":0}"#].repeat(1_900_000).join(",");
    let event = format!(r#"{{"type": "tool_call", "agent_id": "a", "tool": "t", "result": [{objects}]}}"#);
    let spans = format!(r#"{{"resourceSpans": [{{"scopeSpans": [{{"spans": [{objects}]}}]}}]}}"#);
    for (path, body) in [("/v1/events", &event), ("/v1/traces", &spans), ("/mcp", &spans)] {
        let (status, _, refusal) = capped.post(path, "identity", body.clone().into());
        assert_eq!(status, 413, "{path}: {refusal}");
        assert_contains(&refusal.to_string(), "http.memory_mb allows for decoding");
    }
    assert_eq!(capped.daemon.post("/v1/events", EVENT).0, 200);
}

#[test]
fn answers_that_nobody_reads_are_bounded() {
    let capped = Capped::new();
    let labels = Value::from_iter((0..60).map(|key| (format!("k{key}"), "v".repeat(500))));
    let call =
        |tokens| json!({"type": "llm_call", "agent_id": "a", "input_tokens": tokens, "labels": labels});
    assert_eq!(capped.daemon.post("/v1/events", lines(&Vec::from_iter((1..300).map(call)))).0, 200);

    let read = || capped.connect("GET /v1/reports HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let mut readers = Vec::from_iter((0..10).map(|_| read()));
    let statuses = Vec::from_iter(readers.iter_mut().map(status_of));
    assert_eq!(statuses.iter().filter(|status| *status == "200").count(), 6, "{statuses:?}");
    let (status, refusal) = capped.daemon.get("/v1/reports");
    assert_eq!(status, 429);
    assert_contains(refusal["error"].as_str().unwrap(), "unread answers");
    assert_eq!(capped.daemon.get("/v1/agents/a").0, 200);
    readers.clear();
    eventually("the answers to be freed", || (capped.daemon.get("/v1/reports").0 == 200).then_some(()));
}
