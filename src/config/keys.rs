//! What a key is. The schema of `Config` is asked, so a new setting needs no entry in any list.

use std::fmt;
use std::sync::LazyLock;

use anyhow::Result;
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;
use schemars::Schema;
use schemars::generate::SchemaSettings;
use toml::{Table, Value};

use super::Config;

pub const PROPERTIES: &str = "kafka.properties";
/// In the names of the Kafka properties that hold credentials.
const SECRET_WORDS: &[&str] = &["password", "passphrase", "secret", "key.pem", "oauthbearer.config", "jaas"];

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(Vec<Step>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Name(String),
    /// Any entry of a list.
    Entry,
}

impl Key {
    pub fn of(dotted: &str) -> Self {
        Self(dotted.split('.').map(|name| Step::Name(name.into())).collect())
    }

    pub fn child(&self, name: &str) -> Self {
        self.then(Step::Name(name.into()))
    }

    fn then(&self, step: Step) -> Self {
        Self([&self.0[..], &[step]].concat())
    }

    fn parent(&self) -> Self {
        Self(self.0[..self.0.len().saturating_sub(1)].to_vec())
    }

    pub fn name(&self) -> &str {
        match self.0.last() {
            Some(Step::Name(name)) => name,
            _ => "",
        }
    }

    /// A layer that sets nothing else.
    pub fn alone(&self, value: Value) -> Table {
        let nested = self.0.iter().rev().fold(value, |inner, step| match step {
            Step::Name(name) => Table::from_iter([(name.clone(), inner)]).into(),
            Step::Entry => vec![inner].into(),
        });
        nested.as_table().cloned().unwrap_or_default()
    }

    /// `password` for `password_file`, but none for a setting in its own right, such as `ca_file`.
    pub fn filled_by_file(&self) -> Option<Self> {
        let stem = self.name().strip_suffix("file")?.strip_suffix(['_', '.'])?;
        Some(self.parent().child(stem)).filter(|setting| setting.exists() && !self.exists())
    }

    /// A Kafka property that doesn't exist counts, since it may be a password that is misspelled.
    pub fn is_secret(&self) -> bool {
        if self.is_property() {
            return SECRET_WORDS.iter().any(|word| self.name().contains(word)) || !self.exists();
        }
        self.schema().is_some_and(|schema| schema["writeOnly"] == true)
    }

    fn is_property(&self) -> bool {
        self.parent() == Self::of(PROPERTIES)
    }

    fn exists(&self) -> bool {
        if self.is_property() {
            let tried = ClientConfig::new().set(self.name(), "").create_native_config();
            return !matches!(
                tried,
                Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..))
            );
        }
        self.schema().is_some()
    }

    /// None for a key that `Config` doesn't have.
    fn schema(&self) -> Option<&'static serde_json::Value> {
        static CONFIG: LazyLock<Schema> = LazyLock::new(|| {
            let inlined = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
            inlined.into_generator().into_root_schema_for::<Config>()
        });
        self.0.iter().try_fold(CONFIG.as_value(), |table, step| match step {
            Step::Entry => table.get("items"),
            Step::Name(name) => {
                let in_any_map = table.get("additionalProperties").filter(|schema| schema.is_object());
                table["properties"].get(name).or(in_any_map)
            }
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().filter_map(|step| match step {
            Step::Name(name) => Some(name.as_str()),
            Step::Entry => None,
        });
        f.write_str(&Vec::from_iter(names).join("."))
    }
}

/// Visits `table`, and then every table that is left inside it.
pub fn each_table(
    table: &mut Table,
    place: &Key,
    visit: &mut impl FnMut(&Key, &mut Table) -> Result<()>,
) -> Result<()> {
    visit(place, table)?;
    for (name, value) in table {
        match value {
            Value::Table(inner) => each_table(inner, &place.child(name), visit)?,
            Value::Array(entries) => {
                for inner in entries.iter_mut().filter_map(Value::as_table_mut) {
                    each_table(inner, &place.child(name).then(Step::Entry), visit)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}
