//! `[kafka.oauth]`: where tokens for SASL's OAUTHBEARER come from.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Secret;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuth {
    pub token_url: Option<String>,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub scope: Option<String>,
    pub audience: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub command: Vec<String>,
    pub extensions: Option<String>,
}

impl OAuth {
    pub fn is_set(&self) -> bool {
        self.sources() > 0
    }

    pub fn extension_pairs(&self) -> Result<Vec<(&str, &str)>> {
        let entries = self.extensions.iter().flat_map(|list| list.split(',')).map(str::trim);
        let pairs = entries.filter(|entry| !entry.is_empty()).map(|entry| entry.split_once('='));
        pairs.collect::<Option<_>>().context("kafka.oauth.extensions must be like name=value,name=value")
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.sources() <= 1, "kafka.oauth takes only one of token_url, token_file and command");
        let issuer = [self.token_url.is_some(), self.client_id.is_some(), self.client_secret.is_some()];
        ensure!(
            issuer == [true; 3] || issuer == [false; 3],
            "kafka.oauth needs token_url, client_id and client_secret together"
        );
        self.extension_pairs().map(drop)
    }

    fn sources(&self) -> usize {
        [self.token_url.is_some(), self.token_file.is_some(), !self.command.is_empty()]
            .into_iter()
            .filter(|set| *set)
            .count()
    }
}
