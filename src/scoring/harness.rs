//! What agents' own programs do to a context, from `config/harnesses.toml`, which explains the fields.

use std::sync::LazyLock;

use figment::providers::{Format, Toml};
use serde::Deserialize;

use crate::domain::units::Tokens;

/// The labels that name a session's harness.
pub const NAME_LABEL: &str = "harness";
pub const VERSION_LABEL: &str = "harness_version";

pub static TABLES: LazyLock<Tables> = LazyLock::new(|| {
    Toml::from_str(include_str!("../../config/harnesses.toml")).expect("the embedded harnesses are valid")
});

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tables {
    pub skill_tools: Vec<String>,
    pub rules_files: Vec<String>,
    pub rules_folders: Vec<String>,
    harness: Vec<Harness>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Harness {
    pub name: String,
    windows: Vec<Window>,
    compacts: Vec<Threshold>,
    pub fixed_tokens: Tokens,
    pub carried_tokens: Tokens,
    #[serde(default)]
    pub counts_only_messages: bool,
    #[serde(default)]
    pub evicts: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    before: Option<String>,
    models: Option<Vec<String>>,
    pub window: Tokens,
    #[serde(default)]
    pub guess: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Threshold {
    before: Option<String>,
    share: Option<f64>,
    #[serde(default)]
    margin: Tokens,
}

impl Harness {
    pub fn find(name: &str) -> Option<&'static Self> {
        TABLES.harness.iter().find(|harness| harness.name == name)
    }

    /// `is_model` tests a name from the table.
    pub fn window(&self, version: Option<&str>, is_model: impl Fn(&str) -> bool) -> Option<&Window> {
        self.windows.iter().find(|row| {
            holds(row.before.as_deref(), version)
                && row.models.as_ref().is_none_or(|models| models.iter().any(|model| is_model(model)))
        })
    }

    /// The size at which it compacts by itself. A margin is meant for a window far larger than itself.
    pub fn compacts_at(&self, version: Option<&str>, window: Tokens) -> Option<Tokens> {
        let row = self.compacts.iter().find(|row| holds(row.before.as_deref(), version))?;
        (row.margin < window.times(0.5)).then(|| window.times(row.share.unwrap_or(1.0)) - row.margin)
    }
}

/// A version that is unknown, or can't be read, is taken to be the latest.
fn holds(before: Option<&str>, version: Option<&str>) -> bool {
    let numbers = |version: &str| -> Vec<u32> {
        version.split(['.', '-', ' ']).map_while(|part| part.parse().ok()).collect()
    };
    let version = version.map(numbers).filter(|numbers| !numbers.is_empty());
    before.is_none_or(|before| version.is_some_and(|version| version < numbers(before)))
}
