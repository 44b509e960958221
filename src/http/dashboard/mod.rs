//! The dashboard's files, built into the binary. They get their data from the query API.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/assets/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/assets/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/assets/address.js", SCRIPT, include_str!("address.js")),
    ("/assets/agent.js", SCRIPT, include_str!("agent.js")),
    ("/assets/api.js", SCRIPT, include_str!("api.js")),
    ("/assets/axes.js", SCRIPT, include_str!("axes.js")),
    ("/assets/charts.js", SCRIPT, include_str!("charts.js")),
    ("/assets/dom.js", SCRIPT, include_str!("dom.js")),
    ("/assets/filters.js", SCRIPT, include_str!("filters.js")),
    ("/assets/fleet.js", SCRIPT, include_str!("fleet.js")),
    ("/assets/groups.js", SCRIPT, include_str!("groups.js")),
    ("/assets/lenses.js", SCRIPT, include_str!("lenses.js")),
    ("/assets/lists.js", SCRIPT, include_str!("lists.js")),
    ("/assets/main.js", SCRIPT, include_str!("main.js")),
    ("/assets/marks.js", SCRIPT, include_str!("marks.js")),
    ("/assets/parts.js", SCRIPT, include_str!("parts.js")),
    ("/assets/service.js", SCRIPT, include_str!("service.js")),
];

/// Nothing from elsewhere and nothing inline, so an id could run no script even if it became markup.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, text)))
    })
}
