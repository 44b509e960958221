//! Tokens, and the checks of Host and Origin, on a running daemon.

use reqwest::Method;
use reqwest::blocking::Client;

use crate::site::*;
use crate::support::*;

const READING: [&str; 8] = [
    "/v1/agents",
    "/v1/agents/a",
    "/v1/agents/a/history",
    "/v1/triggers",
    "/v1/fleet",
    "/v1/stats",
    "/v1/reports",
    "/mcp",
];

fn status(site: &Site, path: &str, headers: &[(&str, &str)]) -> u16 {
    let method = if ["/v1/events", "/mcp"].contains(&path) { Method::POST } else { Method::GET };
    let body = match path {
        "/mcp" => r#"{"jsonrpc": "2.0", "id": 1, "method": "ping"}"#,
        "/v1/events" => r#"{"type": "llm_call", "agent_id": "a", "input_tokens": 5}"#,
        _ => "",
    };
    let request = Client::new().request(method, format!("{}{path}", site.reader().url)).body(body);
    let usual = [("content-type", "application/json"), ("accept", "application/json, text/event-stream")];
    let request =
        usual.iter().chain(headers).fold(request, |request, (name, value)| request.header(*name, *value));
    request.send().unwrap().status().as_u16()
}

#[test]
fn each_token_opens_its_own_routes_and_is_never_logged() {
    let site = Site::on_sqlite();
    let with = |path, token: &str| status(&site, path, &[("authorization", &format!("bearer {token}"))]);
    let guarded = [("/v1/events", INGEST_TOKEN, READ_TOKEN)].into_iter();
    for (path, right, other) in guarded.chain(READING.map(|path| (path, READ_TOKEN, INGEST_TOKEN))) {
        let answers =
            [status(&site, path, &[]), with(path, other), with(path, &right[..5]), with(path, right)];
        assert_eq!(answers, [401, 401, 401, 200], "{path}");
    }
    for path in ["/", "/assets/main.js", "/openapi.json", "/healthz", "/readyz"] {
        assert_eq!(status(&site, path, &[]), 200, "{path}");
    }
    let refused = run(rotwatch().args(["send", "-", "--url", &site.writer().url]), fleet()).error();
    assert_contains(&refused, "the token is missing: send http.ingest_token");
    assert!(!site.writer().log().contains("secret"));
}

#[test]
fn another_sites_page_is_refused_everywhere_but_the_probes() {
    let site = Site::on_sqlite();
    for foreign in [("host", "rebound.example"), ("origin", "https://other.example")] {
        for path in READING.into_iter().chain(["/", "/v1/events"]) {
            assert_eq!(status(&site, path, &[foreign]), 403, "{path} {foreign:?}");
        }
        assert_eq!(status(&site, "/readyz", &[foreign]), 200);
    }
    assert_eq!(status(&site, "/", &[("origin", &site.reader().url)]), 200);
}

#[test]
fn listening_beyond_loopback_without_tokens_is_refused() {
    let home = tempfile::TempDir::new().unwrap();
    let error = run(rotwatch().args(["serve", "--listen", "0.0.0.0:0"]).current_dir(&home), "").error();
    assert_contains(
        &error,
        "set http.read_token and http.ingest_token, or http.allow_unauthenticated = true",
    );
}
