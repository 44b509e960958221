//! Context windows of Hugging Face models, from their `config.json`.

use std::collections::HashMap;
use std::io::Read;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::config::LookUp;
use crate::domain::units::Tokens;
use crate::scoring::engine::Rules;
use crate::scoring::models::Models;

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

pub struct Hub {
    access: Access,
    scope: LookUp,
    /// Held during a request, so that there is one at a time.
    asked: Mutex<Asked>,
    queue: Semaphore,
}

#[derive(Default)]
struct Asked {
    /// For each repository: its window if we have it, and when we asked.
    answers: HashMap<String, (Option<Tokens>, Instant)>,
    latest: Option<Instant>,
}

impl Hub {
    /// None if nothing may be looked up.
    pub fn new(scope: LookUp) -> Option<Self> {
        let access = Access::from_environment().filter(|_| scope != LookUp::None)?;
        Some(Self { access, scope, asked: Mutex::default(), queue: Semaphore::new(QUEUED) })
    }

    /// Looks up, on a thread, the names that scoring under `rules` meets, for as long as they are in use.
    pub fn serve(self, rules: &Arc<Rules>) {
        let rules = Arc::downgrade(rules);
        thread::spawn(move || {
            while let Some(rules) = rules.upgrade() {
                let rules = rules.replacement().unwrap_or(rules);
                rules.models.lookups.take_wanted().iter().for_each(|name| self.look_up(name, &rules.models));
                thread::sleep(BETWEEN_REQUESTS);
            }
        });
    }

    /// Gives `models` the window of `name`, if they lack it and the hub has it. Blocks meanwhile.
    pub fn look_up(&self, name: &str, models: &Models) {
        let allowed = |repo: &&str| self.scope == LookUp::All || has_public_publisher(repo);
        let repo = repository(name).filter(allowed).filter(|_| models.lacks_window(name));
        if let Some(window) = repo.and_then(|repo| self.window(repo)) {
            models.lookups.insert(name, window);
        }
    }

    fn window(&self, repo: &str) -> Option<Tokens> {
        // With the queue full, a later call asks again.
        let _place = self.queue.try_acquire().ok()?;
        let Asked { answers, latest } = &mut *self.asked.lock().unwrap_or_else(PoisonError::into_inner);
        match answers.get(repo) {
            Some((window, asked)) if window.is_some() || asked.elapsed() < RETRY_AFTER => return *window,
            _ if answers.len() >= CACHED => answers.clear(),
            _ => {}
        }
        thread::sleep(
            latest.map_or(Duration::ZERO, |latest| BETWEEN_REQUESTS.saturating_sub(latest.elapsed())),
        );
        let window = fetch(&self.access, repo)
            .inspect_err(|error| tracing::warn!(repo, "no window from the model hub: {error:#}"))
            .ok();
        answers.insert(repo.to_owned(), (window, *latest.insert(Instant::now())));
        window
    }
}

fn has_public_publisher(repo: &str) -> bool {
    #[derive(Deserialize)]
    struct Table {
        publishers: Vec<String>,
    }
    static TABLE: LazyLock<Table> = LazyLock::new(|| {
        toml::from_str(include_str!("../../config/publishers.toml"))
            .expect("the table of publishers is valid")
    });
    let owner = repo.split('/').next().unwrap_or_default();
    TABLE.publishers.iter().any(|publisher| publisher.eq_ignore_ascii_case(owner))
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
    let mut text = String::new();
    access.open(repo, "config.json", TIMEOUT)?.take(CONFIG_BYTES).read_to_string(&mut text)?;
    // Python writes these though JSON lacks them. No string is read, so replacing them in one does no harm.
    let text = ["-Infinity", "Infinity", "NaN"].iter().fold(text, |text, word| text.replace(word, "null"));
    let config: Value = serde_json::from_str(&text).context("config.json isn't JSON")?;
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
