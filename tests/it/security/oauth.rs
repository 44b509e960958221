//! OAUTHBEARER on the real broker, which checks each token's signature, audience and expiry.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::http::{HeaderMap, StatusCode};
use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::sign::Signer;

use super::*;

/// Short, so that the daemon outlives its first token.
const LIFE: Duration = Duration::from_secs(8);
/// How every token here begins.
const HEADER: &str = r#"{"alg":"RS256","kid":"only"}"#;

fn token(key: &PKey<Private>, audience: &str, life: Duration) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let claims = json!({"iss": "issuer", "sub": "rotwatch", "aud": audience, "iat": now.as_secs(), "exp": (now + life).as_secs()});
    let signed = [HEADER.to_owned(), claims.to_string()].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
    let signature = Signer::new(MessageDigest::sha256(), key).unwrap().sign_oneshot_to_vec(signed.as_bytes());
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature.unwrap()))
}

fn jwks(key: &PKey<Private>) -> String {
    let rsa = key.rsa().unwrap();
    let [n, e] = [rsa.n(), rsa.e()].map(|number| URL_SAFE_NO_PAD.encode(number.to_vec()));
    json!({"keys": [{"kty": "RSA", "kid": "only", "use": "sig", "alg": "RS256", "n": n, "e": e}]}).to_string()
}

/// Serves the client credentials grant on loopback. Returns its URL.
fn start_issuer(runtime: &tokio::runtime::Runtime, key: PKey<Private>) -> String {
    let issue = async move |headers: HeaderMap, form: String| {
        let known = format!("Basic {}", STANDARD.encode(format!("rotwatch:{SECRET}rotwatch")));
        if headers["authorization"] != known || form != "grant_type=client_credentials&scope=read+write" {
            return (StatusCode::UNAUTHORIZED, json!({"error": "invalid_client"}).to_string());
        }
        (
            StatusCode::OK,
            json!({"access_token": token(&key, "kafka", LIFE), "token_type": "Bearer"}).to_string(),
        )
    };
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/token", listener.local_addr().unwrap());
    runtime.spawn(
        axum::serve(listener, axum::Router::new().route("/token", axum::routing::post(issue))).into_future(),
    );
    url
}

/// One test, because a broker takes long to start.
#[test]
#[ignore = "needs servers: run scripts/test"]
fn tokens_come_from_an_issuer_a_file_or_a_command_and_are_renewed() {
    let (key, runtime) =
        (PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap(), tokio::runtime::Runtime::new().unwrap());
    let (stack, url) = (Stack::trusting(&jwks(&key)), start_issuer(&runtime, key.clone()));
    let (open, folder) = (stack.deployment(), stack.folder.path());
    let with = |subcommand, settings: &[(&str, &str)]| {
        let mut command = open.rotwatch(subcommand);
        command.env("ROTWATCH_KAFKA__BROKERS", stack.address("oauth"));
        command.env("ROTWATCH_KAFKA__PROPERTIES__SECURITY_PROTOCOL", "SASL_PLAINTEXT");
        command.envs(settings.iter().map(|(name, value)| (format!("ROTWATCH_KAFKA__{name}"), value)));
        command
    };
    let issuer = |secret| {
        [
            ("OAUTH__TOKEN_URL", &*url),
            ("OAUTH__CLIENT_ID", "rotwatch"),
            ("OAUTH__CLIENT_SECRET", secret),
            ("OAUTH__SCOPE", "read write"),
        ]
    };
    let mut serve = with("serve", &issuer("password-of-rotwatch"));
    serve.env("ROTWATCH_KAFKA__OAUTH__EXTENSIONS", "logicalCluster=one");
    serve.env("RUST_LOG", "trace").env("ROTWATCH_KAFKA__PROPERTIES__DEBUG", "security");
    let daemon = Daemon::spawn(&mut serve).ready();
    let first_token_expires = std::time::Instant::now() + LIFE;

    let hour = Duration::from_secs(3600);
    let file = write(folder, "token", &(token(&key, "kafka", hour) + "\n"));
    run(with("send", &[("OAUTH__TOKEN_FILE", &file)]).arg("-"), call("by-file", 1000)).ok();
    run(
        with("send", &[("OAUTH__COMMAND", &format!(r#"["cat", "{file}"]"#))]).arg("-"),
        call("by-command", 1000),
    )
    .ok();

    let for_others = write(folder, "other", &token(&key, "others", hour));
    thread::scope(|scope| {
        for (settings, cause, fix) in [
            (&issuer("password-of-no-one")[..], "401 Unauthorized (invalid_client)", "kafka.oauth"),
            (&[("OAUTH__TOKEN_FILE", "absent")], "absent: No such file", "kafka.oauth"),
            (
                &[("OAUTH__COMMAND", r#"["sh", "-c", "echo logged out >&2; exit 3"]"#)],
                "logged out",
                "kafka.oauth",
            ),
            (&[("OAUTH__TOKEN_FILE", &for_others)], "invalid_token", "audience"),
            (
                &[("PROPERTIES__SASL_MECHANISM", "OAUTHBEARER")],
                "takes its tokens from kafka.oauth",
                "docs/security.md",
            ),
        ] {
            let mut command = with("doctor", settings);
            scope.spawn(move || {
                let (found, advised) = problem(&doctor(&mut command), "kafka");
                assert_contains(&found, cause);
                assert_contains(&advised, fix);
            });
        }
    });

    thread::sleep(first_token_expires.saturating_duration_since(std::time::Instant::now()));
    assert_eq!(daemon.post("/v1/events", call("later", 1000)).1["accepted"], 1);
    open.await_history(3);
    let log = daemon.stop_for_log();
    assert_discreet(&log);
    assert!(!log.contains(&URL_SAFE_NO_PAD.encode(HEADER)), "a token was logged");
}
