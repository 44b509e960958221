//! Who may call: bearer tokens, and the checks that keep other sites' pages away from a local daemon.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use utoipa::openapi::security::SecurityRequirement;
use utoipa_axum::router::OpenApiRouter;

use super::ApiError;
use crate::config::{self, Secret};

#[derive(Clone)]
pub struct Access {
    read: Token,
    ingest: Token,
    /// None if nobody may use its routes.
    admin: Option<Token>,
    hosts: Hosts,
}

#[derive(Clone)]
pub struct Token {
    pub setting: &'static str,
    /// None if the routes that it guards are open.
    pub secret: Option<Secret>,
}

#[derive(Clone)]
struct Hosts {
    listed: Vec<String>,
    any: bool,
}

impl Access {
    /// A process without the API has only its probes and metrics, so it needs no tokens.
    pub fn new(settings: &config::Http, address: SocketAddr, has_api: bool) -> Result<Self> {
        let read = Token::read(settings)?;
        let ingest = Token::ingest(settings)?;
        let exposed = has_api && !address.ip().to_canonical().is_loopback();
        let open = [&read, &ingest].into_iter().filter(|token| token.secret.is_none());
        let open = Vec::from_iter(open.map(|token| token.setting)).join(" and ");
        if exposed && !open.is_empty() {
            ensure!(
                settings.allow_unauthenticated,
                "{address} can be reached from other machines: set {open}, or http.allow_unauthenticated = true"
            );
            tracing::warn!("without {open}, anyone who can reach {address} is let in");
        }
        let names = settings.allowed_hosts.iter().flat_map(|names| names.split(','));
        let listed =
            Vec::from_iter(names.map(str::trim).filter(|name| !name.is_empty()).map(str::to_lowercase));
        for name in &listed {
            ensure!(
                !name.contains([':', '/']),
                "http.allowed_hosts takes names without a scheme or a port, not {name:?}"
            );
        }
        // A page that points its own name at us gains nothing where every route wants a token.
        let any = listed.iter().any(|name| name == "*") || (exposed && open.is_empty() && listed.is_empty());
        let (admin, mut others) = (Token::admin(settings)?, read.secret.iter().chain(&ingest.secret));
        // A token or a name shows that others can reach even a loopback address, as through a proxy.
        let is_private = !exposed && listed.is_empty() && others.clone().next().is_none();
        ensure!(
            admin.secret.as_ref().is_none_or(|admin| others.all(|other| other.0 != admin.0)),
            "http.admin_token must differ from the other tokens, which may not delete"
        );
        let admin = Some(admin).filter(|admin| admin.secret.is_some() || is_private);
        Ok(Self { read, ingest, admin, hosts: Hosts { listed, any } })
    }

    pub(super) fn guard_tokens(&self, reading: OpenApiRouter, ingesting: OpenApiRouter) -> OpenApiRouter {
        let reading = reading.route_layer(from_fn_with_state(self.read.clone(), check_token));
        reading.merge(ingesting.route_layer(from_fn_with_state(self.ingest.clone(), check_token)))
    }

    pub(super) fn guard_admin(&self, routes: OpenApiRouter) -> OpenApiRouter {
        match &self.admin {
            Some(token) => routes.route_layer(from_fn_with_state(token.clone(), check_token)),
            None => routes.route_layer(from_fn(async |_: Request, _: Next| {
                ApiError(
                    StatusCode::FORBIDDEN,
                    "nobody may delete here: set http.admin_token on the daemon".into(),
                )
            })),
        }
    }

    pub(super) fn guard_site(&self, routes: OpenApiRouter) -> OpenApiRouter {
        routes.route_layer(from_fn_with_state(self.hosts.clone(), check_site))
    }

    /// A token keeps other sites' pages out by itself, so with one a scraper may use any name.
    pub(super) fn guard_metrics(&self, route: OpenApiRouter) -> OpenApiRouter {
        match self.read.secret {
            Some(_) => route.route_layer(from_fn_with_state(self.read.clone(), check_token)),
            None => self.guard_site(route),
        }
    }
}

impl Token {
    pub fn read(settings: &config::Http) -> Result<Self> {
        Self::new("http.read_token", &settings.read_token)
    }

    pub fn ingest(settings: &config::Http) -> Result<Self> {
        Self::new("http.ingest_token", &settings.ingest_token)
    }

    pub fn admin(settings: &config::Http) -> Result<Self> {
        Self::new("http.admin_token", &settings.admin_token)
    }

    fn new(setting: &'static str, token: &Option<Secret>) -> Result<Self> {
        // A token that is read from a file often ends in a newline.
        let token = token.as_ref().map(|token| Secret(token.0.trim().to_owned()));
        let fits =
            |token: &Secret| !token.0.is_empty() && token.0.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(token.as_ref().is_none_or(fits), "{setting} must be printable ASCII, with no spaces");
        Ok(Self { setting, secret: token })
    }
}

/// For the OpenAPI document: the token, or nothing where none is set.
pub fn requirement(token: &str) -> [SecurityRequirement; 2] {
    [SecurityRequirement::new(token, [""; 0]), SecurityRequirement::default()]
}

async fn check_token(State(token): State<Token>, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let fault = match (&token.secret, bearer) {
        (Some(_), None) => "is missing",
        (Some(secret), Some((_, given))) if given.trim().as_bytes().ct_ne(secret.0.as_bytes()).into() => {
            "is wrong"
        }
        _ => return next.run(request).await,
    };
    let message = format!("the token {fault}: send {} as `Authorization: Bearer TOKEN`", token.setting);
    ([(WWW_AUTHENTICATE, "Bearer")], ApiError(StatusCode::UNAUTHORIZED, message)).into_response()
}

async fn check_site(State(hosts): State<Hosts>, request: Request, next: Next) -> Response {
    match hosts.admit(request.headers(), request.uri().authority()) {
        Ok(()) => next.run(request).await,
        Err(refusal) => ApiError(StatusCode::FORBIDDEN, refusal).into_response(),
    }
}

impl Hosts {
    /// HTTP/2 sends an `authority` in place of `Host`.
    fn admit(&self, headers: &HeaderMap, authority: Option<&Authority>) -> Result<(), String> {
        let header =
            |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase());
        let name_in = |site: &str| site.parse::<Authority>().ok().map(|site| site.host().to_owned());
        let host = authority.map(|site| site.as_str().to_lowercase()).or(header(HOST)).unwrap_or_default();
        // No other site can make one of these its own name.
        let is_ours =
            |name: &str| name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if !self.any && !name_in(&host).is_some_and(|name| is_ours(&name) || self.listed.contains(&name)) {
            return Err(format!("the Host {host:?} isn't allowed: add its name to http.allowed_hosts"));
        }
        let Some(origin) = header(ORIGIN) else { return Ok(()) };
        // A proxy may rewrite Host, so a listed name also counts as this site.
        let is_here =
            |site: &str| site == host || name_in(site).is_some_and(|name| self.listed.contains(&name));
        if origin.split_once("://").is_some_and(|(_, site)| is_here(site)) {
            return Ok(());
        }
        Err(format!("the Origin {origin:?} is another site: if it is this one, add it to http.allowed_hosts"))
    }
}

#[cfg(test)]
mod tests {
    use axum::http::HeaderValue;

    use super::*;
    use crate::config::Config;

    const TOKENS: &str = "read_token = 'r'\ningest_token = 'i'";

    fn access(settings: &str, address: &str) -> Result<Access> {
        Access::new(&Config::with(&format!("[http]\n{settings}"))?.http, address.parse()?, true)
    }

    fn admits(access: &Access, host: &'static str, origin: Option<&'static str>) -> bool {
        let headers = [(HOST, host)].into_iter().chain(origin.map(|origin| (ORIGIN, origin)));
        access
            .hosts
            .admit(&headers.map(|(name, text)| (name, HeaderValue::from_static(text))).collect(), None)
            .is_ok()
    }

    #[test]
    fn another_address_needs_both_tokens_or_consent() {
        let refusal = |settings| access(settings, "0.0.0.0:1").err().map(|error| error.to_string());
        assert!(refusal("").unwrap().contains("set http.read_token and http.ingest_token, or"));
        assert!(refusal("read_token = 'r'").unwrap().contains("set http.ingest_token, or"));
        assert!(refusal("read_token = ''\ningest_token = 'i'").unwrap().contains("http.read_token must"));
        assert_eq!([refusal(TOKENS), refusal("allow_unauthenticated = true")], [None, None]);
        assert!(access("", "[::1]:1").is_ok());
        assert!(Access::new(&Config::with("").unwrap().http, "0.0.0.0:1".parse().unwrap(), false).is_ok());
    }

    #[test]
    fn beyond_loopback_consent_to_reading_is_none_to_deleting() {
        let admin = |settings| access(settings, "0.0.0.0:1").unwrap().admin;
        assert!(admin("allow_unauthenticated = true").is_none());
        assert!(admin("allow_unauthenticated = true\nadmin_token = 'a'").unwrap().secret.is_some());
    }

    #[test]
    fn a_name_must_be_listed_unless_tokens_guard_a_public_address() {
        let local = access(TOKENS, "127.0.0.1:1").unwrap();
        assert!(
            ["localhost:1", "LOCALHOST", "127.0.0.1:1", "[::1]:1"]
                .iter()
                .all(|host| admits(&local, host, None))
        );
        assert!(!["a.example", "localhost.a.example", ""].iter().any(|host| admits(&local, host, None)));
        for (settings, admitted) in [
            (TOKENS.to_owned(), true),
            (format!("{TOKENS}\nallowed_hosts = 'b.example'"), false),
            ("allow_unauthenticated = true".into(), false),
            ("allow_unauthenticated = true\nallowed_hosts = 'b.example, A.example'".into(), true),
            ("allow_unauthenticated = true\nallowed_hosts = '*'".into(), true),
        ] {
            assert_eq!(
                admits(&access(&settings, "0.0.0.0:1").unwrap(), "a.example:1", None),
                admitted,
                "{settings}"
            );
        }
    }

    #[test]
    fn only_this_site_may_call_from_a_browser() {
        let access = access("allowed_hosts = '*,proxy.example'", "127.0.0.1:1").unwrap();
        let from = |origin| admits(&access, "localhost:1", Some(origin));
        assert!(from("http://localhost:1") && from("https://proxy.example"));
        assert!(!from("http://localhost:2") && !from("https://a.example") && !from("null"));
    }
}
