//! The `[otlp]` section of the configuration.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::scoring::settings::names;

/// But for `topics`, each is a list of attributes. They are tried in order, and before a convention's own.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "names")]
    pub agent_id: Vec<String>,
    #[serde(deserialize_with = "names")]
    pub agent_name: Vec<String>,
    #[serde(deserialize_with = "names")]
    pub session_id: Vec<String>,
    #[serde(deserialize_with = "names")]
    pub labels: Vec<String>,
    #[serde(deserialize_with = "names")]
    pub partition_by: Vec<String>,
    #[serde(deserialize_with = "names")]
    pub topics: Vec<String>,
}
