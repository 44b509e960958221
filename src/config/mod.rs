//! Settings, in layers: the embedded defaults, a file, the environment, then flags.

mod keys;
mod layers;
mod oauth;
mod reload;
mod shown;

use std::collections::BTreeMap;
use std::fmt;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

pub use layers::Layers;
pub use oauth::OAuth;
pub use reload::Reloaded;
pub use shown::without_credentials;

use crate::domain::report::Priority;
use crate::formats::codec::Encoding;
use crate::scoring::engine::Rules;
use crate::scoring::fleet_metrics::Metrics;
use crate::scoring::models::CustomModel;
use crate::scoring::policy::{Policy, Scope};
use crate::scoring::settings::Scoring;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub instance: Option<String>,
    pub http: Http,
    pub kafka: Kafka,
    pub schema_registry: SchemaRegistry,
    pub clickhouse: ClickHouse,
    pub standalone: Standalone,
    pub history: History,
    pub hub: Hub,
    pub limits: Limits,
    pub log: Log,
    pub metrics: Metrics,
    pub trigger: Trigger,
    pub otlp: crate::formats::otlp::Settings,
    #[serde(default)]
    pub model: Vec<CustomModel>,
    #[serde(default)]
    pub policy: Vec<Policy>,
    pub scoring: Scoring,
    /// What all this was read from.
    #[serde(skip)]
    layers: Arc<Layers>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Http {
    pub listen: String,
    pub read_token: Option<Secret>,
    pub ingest_token: Option<Secret>,
    pub admin_token: Option<Secret>,
    pub allow_unauthenticated: bool,
    pub allowed_hosts: Option<String>,
    pub memory_mb: usize,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kafka {
    pub brokers: Option<String>,
    pub prefix: String,
    #[schemars(with = "String")]
    pub output_format: Encoding,
    pub workers: NonZeroU16,
    pub commit_ms: u16,
    pub partitions: NonZeroU16,
    pub replication_factor: Option<i16>,
    pub skip_expired_events: bool,
    pub dead_letter_text: bool,
    pub topics: TopicNames,
    #[serde(default)]
    pub oauth: OAuth,
    pub properties: BTreeMap<String, Property>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TopicNames {
    pub events: Option<String>,
    pub reports: Option<String>,
    pub state: Option<String>,
    pub dead_letters: Option<String>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, a whole number, true or false")]
pub enum Property {
    Text(String),
    Number(i64),
    Flag(bool),
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SchemaRegistry {
    /// It may hold a password.
    pub url: Option<Secret>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub token: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    pub auto_register: bool,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClickHouse {
    pub url: Option<String>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    pub database: String,
    pub cluster: Option<String>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Standalone {
    pub path: PathBuf,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct History {
    pub retention_days: NonZeroU32,
    pub summary_retention_days: NonZeroU32,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hub {
    pub look_up: LookUp,
}

/// Which models' names may be sent to the hub.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LookUp {
    Public,
    All,
    None,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub memory_mb: Option<NonZeroUsize>,
    pub agents: Option<NonZeroUsize>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Log {
    pub level: String,
    pub format: LogFormat,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Trigger {
    pub secret: Option<Secret>,
    pub max_per_minute: NonZeroU32,
    pub timeout_seconds: NonZeroU32,
    pub tries: Option<NonZeroU32>,
    pub max_clock_lag_seconds: u32,
    #[serde(default)]
    pub route: Vec<Route>,
    #[serde(default)]
    pub notify: Vec<Notify>,
}

impl Trigger {
    pub fn timeout(&self) -> std::time::Duration {
        std::time::Duration::from_secs(self.timeout_seconds.get().into())
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Notify {
    #[serde(default, rename = "match")]
    pub scope: Scope,
    /// The URL holds a token.
    pub slack: Secret,
    #[serde(default = "Notify::min_priority")]
    pub min_priority: Priority,
    #[serde(default = "Notify::group_seconds")]
    pub group_seconds: u32,
}

impl Notify {
    fn min_priority() -> Priority {
        Priority::High
    }

    fn group_seconds() -> u32 {
        30
    }
}

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    #[serde(default, rename = "match")]
    pub scope: Scope,
    /// A URL may hold a token.
    pub webhook: Option<Secret>,
    pub secret: Option<Secret>,
    pub command: Option<Vec<String>>,
}

/// A setting of this type is hidden by `rotwatch config`, and left out of every error.
#[derive(Clone, JsonSchema)]
#[schemars(extend("writeOnly" = true))]
pub struct Secret(pub String);

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)
            .map(Self)
            .map_err(|_| serde::de::Error::custom("expected a string, in quotes"))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

impl fmt::Debug for Property {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(may be secret)")
    }
}

impl Config {
    pub fn load(file: Option<&Path>, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        Layers::read(file, variables)?.config()
    }

    /// The defaults, under the text of a file.
    #[cfg(test)]
    pub fn with(toml: &str) -> Result<Self> {
        Layers::new().add_text("the settings", toml)?.config()
    }

    fn check(&self) -> Result<()> {
        // ClickHouse's TTL is a time that ends in 2106, and one past that would wrap round.
        const MOST_DAYS: u32 = 10_000;
        let History { retention_days, summary_retention_days } = self.history;
        ensure!(
            retention_days.max(summary_retention_days).get() <= MOST_DAYS,
            "history: keep at most {MOST_DAYS} days"
        );
        ensure!(
            self.kafka.commit_ms <= 5000,
            "kafka.commit_ms must be at most 5000, well inside the session timeout"
        );
        self.kafka.oauth.check()?;
        if let Some(url) = &self.clickhouse.url
            && !reqwest::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
        {
            bail!("clickhouse.url must be a URL such as http://localhost:8123");
        }
        self.rules().map(drop)
    }

    pub fn rules(&self) -> Result<Rules> {
        Rules::new(self.scoring.clone(), &self.metrics, self.model.clone(), self.policy.clone())
            .map_err(|problem| anyhow!(problem))
    }
}

impl Kafka {
    /// None in standalone mode.
    pub fn brokers(&self) -> Option<&str> {
        self.brokers.as_deref().filter(|brokers| !brokers.trim().is_empty())
    }

    /// `properties`, as librdkafka spells them.
    pub fn flat_properties(&self) -> Vec<(String, String)> {
        let text = |property: &Property| match property {
            Property::Text(text) => text.clone(),
            Property::Number(number) => number.to_string(),
            Property::Flag(flag) => flag.to_string(),
        };
        self.properties.iter().map(|(name, property)| (name.clone(), text(property))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_variables(variables: &[(&str, &str)]) -> Result<Config> {
        Config::load(None, variables.iter().map(|(name, text)| (name.to_string(), text.to_string())))
    }

    #[test]
    fn variables_override_the_defaults_and_text_stays_text() {
        let config = with_variables(&[
            ("ROTWATCH_KAFKA__BROKERS", "[::1]:9092,b:9092"),
            ("ROTWATCH_KAFKA__WORKERS", "3"),
            ("ROTWATCH_KAFKA__PREFIX", "2026"),
            ("ROTWATCH_KAFKA__SKIP_EXPIRED_EVENTS", "true"),
            ("ROTWATCH_KAFKA__PROPERTIES__SASL_PASSWORD", "007"),
            ("ROTWATCH_SCORING__SIZE__TARGET", "0.3"),
            ("ROTWATCH_SCORING__UNKNOWN_MODEL__WINDOW", "150000"),
            ("ROTWATCH_SCORING__CAPACITY__TOOL_CALLS", "[1, 2, 3]"),
            ("ROTWATCH_METRICS__LABELS", "team, region"),
            ("ROTWATCH_PORT", "tcp://10.0.0.1:7411"),
        ])
        .unwrap();
        let kafka = &config.kafka;
        assert_eq!(kafka.brokers.as_deref(), Some("[::1]:9092,b:9092"));
        assert_eq!(
            (kafka.workers.get(), kafka.prefix.as_str(), kafka.skip_expired_events),
            (3, "2026", true)
        );
        assert_eq!(kafka.flat_properties(), [("sasl.password".into(), "007".into())]);
        assert_eq!((*config.scoring.size.target, config.scoring.capacity.tool_calls), (0.3, [1, 2, 3]));
        assert_eq!(config.metrics.labels, ["team", "region"]);
        assert!(!format!("{config:?}").contains("\"007\""));
    }

    #[test]
    fn kafka_properties_may_be_quoted_or_not() {
        let config =
            Config::with("\u{feff}[kafka.properties]\r\n\"linger.ms\" = 5\r\nsasl.username = \"u\"\r\n")
                .unwrap();
        let expected = [("linger.ms".into(), "5".into()), ("sasl.username".into(), "u".into())];
        assert_eq!(config.kafka.flat_properties(), expected);
    }

    #[test]
    fn a_bad_setting_is_named() {
        let from_variable = with_variables(&[("ROTWATCH_KAFKA__BROKER", "b")]).unwrap_err().to_string();
        assert!(from_variable.contains("kafka.broker (in ROTWATCH_KAFKA__BROKER)"), "{from_variable}");
        for (toml, named) in [
            ("[htp]\nlisten = 'x'", "htp"),
            ("[scoring.size]\ntarget = 1.5", "scoring.size.target"),
            ("[scoring]\nwindow_seconds = 0", "scoring.window_seconds"),
            ("[kafka]\noutput_format = 'xml'", "kafka.output_format"),
            ("[clickhouse]\nurl = 'localhost:8123'", "clickhouse.url"),
            ("[[policy]]\nname = 'p'\npercent = 500", "percent"),
            ("[[model]]\nname = 'm'\nsame_as = 'gpt-0'", "same_as"),
            ("[kafka\n", "line 1"),
            ("[clickhouse]\npassword = 1234", "expected a string, in quotes"),
            ("[history]\nretention_days = 36500", "at most 10000 days"),
        ] {
            let error = format!("{:#}", Config::with(toml).unwrap_err());
            assert!(error.contains(named), "{error}");
        }
    }
}
