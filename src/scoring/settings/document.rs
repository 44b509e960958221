//! Settings as TOML over the defaults, with errors that never quote a value.

use anyhow::{Result, anyhow};
use figment::Figment;
use figment::error::Kind;
use figment::providers::{Format, Toml};
use toml::Table;

pub fn defaults() -> Figment {
    Figment::from(Toml::string(include_str!("../../../config/default.toml")))
}

/// The parser's own message would quote the line, which may hold a password.
pub fn parse(text: &str) -> Result<Table> {
    text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = before.split('\n').count();
        anyhow!("line {line} isn't valid TOML: {}", error.message().replace('\n', "; "))
    })
}

pub fn describe(error: figment::Error) -> anyhow::Error {
    let source = error.metadata.as_ref().map_or(String::new(), |metadata| format!(" (in {})", metadata.name));
    let problem = match error.kind {
        // The usual message would quote the value, which may be a secret in the wrong place.
        Kind::InvalidType(_, expected) => format!("expected {expected}"),
        other => other.to_string(),
    };
    match error.path.join(".") {
        key if key.is_empty() => anyhow!("bad configuration{source}: {problem}"),
        key => anyhow!("bad setting {key}{source}: {problem}"),
    }
}
