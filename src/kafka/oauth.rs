//! Gets OAUTHBEARER tokens, and keeps every client supplied with one.
//!
//! librdkafka's own OIDC needs libcurl. Its callback for tokens takes no SASL extensions, and runs only
//! in a poll, which an admin client never makes. So one thread hands tokens to all the clients.

use std::ffi::{CStr, CString, c_char};
use std::process::Stdio;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rdkafka::bindings::rd_kafka_oauthbearer_set_token;
use rdkafka::types::{RDKafka, RDKafkaRespErr};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Url};
use serde_json::Value;

use crate::config::{OAuth, without_credentials};
use crate::domain::units::Timestamp;
use crate::observe::clock;

const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// For a token that doesn't say. Those of MSK IAM last 15 minutes.
const ASSUMED_LIFE_SECONDS: u32 = 300;

/// A client of librdkafka.
pub(super) trait Client: Send + Sync + 'static {
    /// Valid for as long as `self` is.
    fn handle(&self) -> *mut RDKafka;
}

pub(super) struct Tokens {
    settings: OAuth,
    state: Mutex<State>,
    tried: Condvar,
}

#[derive(Default)]
struct State {
    /// The thread runs while there are any.
    clients: Vec<Weak<dyn Client>>,
    token: Option<Token>,
    /// Why the last attempt failed.
    failure: Option<String>,
}

impl Tokens {
    /// None if `kafka.oauth` names no source of tokens.
    pub fn new(settings: &OAuth) -> Option<Arc<Self>> {
        let new = || Self { settings: settings.clone(), state: Mutex::default(), tried: Condvar::new() };
        settings.is_set().then(|| new().into())
    }

    /// Gives `client` the token now, or when there is one, and each later one while it lives.
    pub fn supply(self: &Arc<Self>, client: Arc<dyn Client>) {
        let mut state = self.lock();
        if let Some(Err(error)) = state.token.as_ref().map(|token| self.hand_over(token, &*client)) {
            tracing::debug!("{error:#}");
        }
        if state.clients.is_empty() {
            let tokens = Arc::clone(self);
            std::thread::spawn(move || tokens.renew());
        }
        state.clients.push(Arc::downgrade(&client));
    }

    /// Why there is no token that still holds. It blocks until the first attempt to get one has ended.
    pub fn obstacle(&self) -> Option<String> {
        let untried = |state: &mut State| state.token.is_none() && state.failure.is_none();
        let state = self.tried.wait_while(self.lock(), untried).unwrap_or_else(PoisonError::into_inner);
        let holds = state.token.as_ref().is_some_and(|token| token.expires > clock::now());
        state.failure.clone().filter(|_| !holds)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn renew(&self) {
        let mut due = Instant::now();
        loop {
            if Instant::now() >= due {
                due = Instant::now() + self.attempt();
            }
            std::thread::sleep(RETRY_AFTER);
            let mut state = self.lock();
            state.clients.retain(|client| client.strong_count() > 0);
            if state.clients.is_empty() {
                return;
            }
        }
    }

    /// Returns the time until the next is due.
    fn attempt(&self) -> Duration {
        let fetched = fetch(&self.settings);
        // Declared before the lock is taken, since dropping the last handle to a client can block.
        let clients: Vec<_>;
        let mut state = self.lock();
        clients = state.clients.iter().filter_map(Weak::upgrade).collect();
        let handed = fetched.and_then(|token| {
            clients.iter().try_for_each(|client| self.hand_over(&token, &**client)).map(|()| token)
        });
        self.tried.notify_all();
        match handed {
            Ok(token) => {
                // Half of its life is left for an outage of the issuer.
                let half_life = Duration::from_millis((token.expires.0 - clock::now().0).max(0) as u64 / 2);
                (state.token, state.failure) = (Some(token), None);
                half_life
            }
            Err(error) => {
                let failure = format!("can't get a token for Kafka: {error:#}");
                // With no token at all, whoever needs one says so.
                if state.token.is_some() && state.failure.as_ref() != Some(&failure) {
                    tracing::warn!("{failure}");
                }
                state.failure = Some(failure);
                RETRY_AFTER
            }
        }
    }

    fn hand_over(&self, token: &Token, client: &dyn Client) -> Result<()> {
        let words = self.settings.extension_pairs()?.into_iter().flat_map(|(name, value)| [name, value]);
        let words = words.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let mut extensions = Vec::from_iter(words.iter().map(|word| word.as_ptr()));
        let mut problem = [0 as c_char; 512];
        // SAFETY: the client and every string outlive the call, which copies them. librdkafka ends
        // what it writes to `problem` with a zero.
        unsafe {
            let code = rd_kafka_oauthbearer_set_token(
                client.handle(),
                token.value.as_ptr(),
                token.expires.0,
                c"rotwatch".as_ptr(),
                extensions.as_mut_ptr(),
                extensions.len(),
                problem.as_mut_ptr(),
                problem.len(),
            );
            if code != RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR {
                bail!("{}", CStr::from_ptr(problem.as_ptr()).to_string_lossy());
            }
        }
        Ok(())
    }
}

struct Token {
    value: CString,
    expires: Timestamp,
}

impl Token {
    /// `text` is the token itself, or an issuer's answer in JSON. No error quotes it.
    fn parse(text: &str, now: Timestamp) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let answer = serde_json::from_str::<Value>(text).ok().filter(Value::is_object);
        let value = match &answer {
            Some(answer) => answer["access_token"].as_str().context("it has no access_token")?,
            None => text,
        };
        ensure!(!value.is_empty(), "it is empty");
        ensure!(value.bytes().all(|byte| byte.is_ascii_graphic()), "it isn't one token");
        // Some issuers give this number as a string.
        let life = answer
            .as_ref()
            .and_then(|answer| answer["expires_in"].to_string().trim_matches('"').parse().ok());
        let expires = expiry_claim(value).unwrap_or(now.plus_seconds(life.unwrap_or(ASSUMED_LIFE_SECONDS)));
        ensure!(expires > now, "the token expired at {expires}");
        Ok(Self { value: CString::new(value)?, expires })
    }
}

/// None for a token that isn't a JWT.
fn expiry_claim(token: &str) -> Option<Timestamp> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    // librdkafka counts in microseconds, which a time much later would overflow.
    Some(Timestamp((seconds.min(u32::MAX.into()) * 1000.0) as i64))
}

fn fetch(settings: &OAuth) -> Result<Token> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (source, text) = match (&settings.token_url, &settings.token_file, settings.command.as_slice()) {
        (Some(url), ..) => (without_credentials(url), within_timeout(&runtime, ask_issuer(url, settings))),
        (_, Some(path), _) => (path.display().to_string(), std::fs::read_to_string(path).map_err(Into::into)),
        (.., [program, arguments @ ..]) => {
            (program.clone(), within_timeout(&runtime, run(program, arguments)))
        }
        _ => bail!("kafka.oauth names no source of tokens"),
    };
    text.and_then(|text| Token::parse(&text, clock::now())).context(source)
}

fn within_timeout(
    runtime: &tokio::runtime::Runtime,
    work: impl Future<Output = Result<String>>,
) -> Result<String> {
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await.context("no answer in time")? })
}

/// The client credentials grant of RFC 6749.
async fn ask_issuer(url: &str, settings: &OAuth) -> Result<String> {
    let mut client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    if let Some(path) = &settings.ca_file {
        let pem = std::fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
        client = Certificate::from_pem_bundle(&pem)?
            .into_iter()
            .fold(client, |client, ca| client.add_root_certificate(ca));
    }
    // A form is encoded as a query is.
    let mut form = Url::parse("form:")?;
    let optional = [("scope", &settings.scope), ("audience", &settings.audience)];
    form.query_pairs_mut()
        .append_pair("grant_type", "client_credentials")
        .extend_pairs(optional.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?))));
    let secret = settings.client_secret.as_ref().map(|secret| &secret.0);
    let request = client
        .build()?
        .post(url)
        .basic_auth(settings.client_id.as_deref().unwrap_or_default(), secret)
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form.query().unwrap_or_default().to_owned());
    let response = request.send().await.map_err(reqwest::Error::without_url)?;
    let (status, text) = (response.status(), response.text().await.map_err(reqwest::Error::without_url)?);
    if !status.is_success() {
        // Only the code, since the rest of an answer may repeat what was sent.
        let refusal = serde_json::from_str::<Value>(&text).unwrap_or_default();
        let code = refusal["error"].as_str().map(|code| format!(" ({code:.64})")).unwrap_or_default();
        bail!("the issuer answered {status}{code}");
    }
    Ok(text)
}

async fn run(program: &str, arguments: &[String]) -> Result<String> {
    let mut command = tokio::process::Command::new(program);
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    let last = complaints.trim().lines().last().unwrap_or_default();
    ensure!(output.status.success(), "it ended with {}: {last:.300}", output.status);
    String::from_utf8(output.stdout).context("its output isn't text")
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp(1_000_000_000);

    fn jwt(expires: i64) -> String {
        format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(format!(r#"{{"exp": {expires}}}"#)))
    }

    #[test]
    fn a_token_lasts_as_long_as_it_or_its_issuer_says() {
        for (text, seconds) in [
            (format!("\u{feff}{}\r\n", jwt(1_000_060)), 60),
            (format!(r#"{{"access_token": "{}", "expires_in": 900}}"#, jwt(1_000_060)), 60),
            (r#"{"access_token": "opaque", "expires_in": 900}"#.into(), 900),
            (r#"{"access_token": "opaque", "expires_in": "900"}"#.into(), 900),
            ("opaque\n".into(), ASSUMED_LIFE_SECONDS),
        ] {
            assert_eq!(Token::parse(&text, NOW).unwrap().expires, NOW.plus_seconds(seconds), "{text}");
        }
    }

    #[test]
    fn what_is_no_usable_token_is_named_and_never_quoted() {
        for (text, cause) in [
            ("\n", "it is empty"),
            ("Bearer secret", "it isn't one token"),
            (r#"{"token": "secret"}"#, "it has no access_token"),
            (&jwt(999_999), "the token expired at"),
        ] {
            let error = format!("{:#}", Token::parse(text, NOW).err().unwrap());
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}
