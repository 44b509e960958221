//! Context windows of Hugging Face models, from their `config.json`.

use std::collections::HashMap;
use std::io::Read;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use serde_json::Value;

use crate::domain::units::Tokens;
use crate::scoring::models::Hub;

const WINDOW_KEYS: &[&str] =
    &["max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length"];
/// Gateways put these before a repository's id.
const ROUTES: &[&str] = &["huggingface/", "hf/", "hf.co/", "hosted_vllm/", "vllm/"];
const PLAUSIBLE: std::ops::RangeInclusive<u64> = 256..=100_000_000;
const CONFIG_BYTES: u64 = 4 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);
const BETWEEN_REQUESTS: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(600);
const QUEUED: usize = 64;
const CACHED: usize = 10_000;

pub struct HuggingFace {
    answers: Arc<Answers>,
    requests: SyncSender<(String, SyncSender<()>)>,
    waits: bool,
}

/// For each repository: its window if we have it, and when we asked.
#[derive(Default)]
struct Answers(Mutex<HashMap<String, (Option<Tokens>, Instant)>>);

impl Answers {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, (Option<Tokens>, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl HuggingFace {
    /// None if `HF_HUB_OFFLINE` is set. An offline command `waits` for answers; a daemon doesn't.
    pub fn from_environment(waits: bool) -> Option<Arc<dyn Hub>> {
        let access = Access::from_environment()?;
        let (requests, queue) = sync_channel::<(String, SyncSender<()>)>(QUEUED);
        let answers = Arc::<Answers>::default();
        let hub = Self { answers: Arc::clone(&answers), requests, waits };
        thread::spawn(move || {
            // Dropping `done` wakes whoever waits.
            for (repo, done) in queue {
                let fetched = fetch(&access, &repo);
                let window = fetched
                    .inspect_err(|error| tracing::warn!(repo, "no window from the model hub: {error:#}"));
                answers.lock().insert(repo, (window.ok(), Instant::now()));
                drop(done);
                thread::sleep(BETWEEN_REQUESTS);
            }
        });
        Some(Arc::new(hub))
    }
}

impl Hub for HuggingFace {
    fn window(&self, name: &str) -> Option<Tokens> {
        let repo = repository(name)?;
        let mut answers = self.answers.lock();
        match answers.get(repo) {
            Some((window, asked)) if window.is_some() || asked.elapsed() < RETRY_AFTER => return *window,
            _ if answers.len() >= CACHED => answers.clear(),
            _ => {}
        }
        let (done, finished) = sync_channel(0);
        // With the queue full, a later call asks again.
        self.requests.try_send((repo.to_owned(), done)).ok()?;
        answers.insert(repo.to_owned(), (None, Instant::now()));
        drop(answers);
        if self.waits {
            _ = finished.recv();
        }
        self.answers.lock().get(repo)?.0
    }
}

/// `owner/name`, if that is all there is. Nothing else from an event may reach a URL.
pub fn repository(model: &str) -> Option<&str> {
    let model = ROUTES.iter().find_map(|route| model.strip_prefix(route)).unwrap_or(model);
    let repo = model.split(':').next()?;
    let is_name = |part: &str| {
        let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        (1..=96).contains(&part.len())
            && part.chars().all(allowed)
            && !part.starts_with(['.', '-'])
            && !part.contains("..")
    };
    let (owner, name) = repo.split_once('/')?;
    (is_name(owner) && is_name(name)).then_some(repo)
}

pub struct Access {
    endpoint: String,
    token: Option<String>,
}

impl Access {
    /// None if `HF_HUB_OFFLINE` is set.
    pub fn from_environment() -> Option<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let is_on = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let offline = variable("HF_HUB_OFFLINE").is_some_and(is_on);
        (!offline)
            .then(|| Self { endpoint: endpoint.trim_end_matches('/').into(), token: variable("HF_TOKEN") })
    }

    pub fn open(&self, repo: &str, file: &str, timeout: Duration) -> Result<reqwest::blocking::Response> {
        let client = reqwest::blocking::Client::builder().timeout(timeout).build()?;
        let mut request = client.get(format!("{}/{repo}/resolve/main/{file}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.send().and_then(|response| response.error_for_status());
        Ok(response.map_err(reqwest::Error::without_url)?)
    }
}

fn fetch(access: &Access, repo: &str) -> Result<Tokens> {
    let body = access.open(repo, "config.json", TIMEOUT)?.take(CONFIG_BYTES);
    let config: Value =
        serde_json::from_reader(std::io::BufReader::new(body)).context("config.json isn't JSON")?;
    // In a multimodal model, the top level may describe the vision part.
    let mut places = [&config["text_config"], &config["llm_config"], &config].into_iter();
    let window = places.find_map(|place| WINDOW_KEYS.iter().find_map(|key| place[key].as_u64()));
    window
        .filter(|window| PLAUSIBLE.contains(window))
        .map(Tokens)
        .context("config.json has no plausible window")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_repository_id_is_looked_up() {
        assert_eq!(repository("hosted_vllm/acme/Tiny-1.5B"), Some("acme/Tiny-1.5B"));
        assert_eq!(repository("acme/tiny:fastest"), Some("acme/tiny"));
        for name in ["tiny", "a/b/c", "../b", "a/..", "a/b?c", "a/b c", "/b", "http://a/b", "a@b/c"] {
            assert_eq!(repository(name), None, "{name}");
        }
    }
}
