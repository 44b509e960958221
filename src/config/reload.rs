//! Which settings a running process can take anew from its file.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use toml::{Table, Value};

use super::{Config, Layers};

/// The chart leaves the same sections out of its pods' checksum.
const RELOADABLE: [&str; 3] = ["model", "policy", "trigger"];

pub struct Reloaded {
    /// The settings that the process started with, and the reloadable ones as they are now.
    pub config: Config,
    /// The other keys that have changed since it started.
    pub need_restart: Vec<String>,
}

impl Config {
    /// The file that these settings were read from, and the text that it had.
    pub fn file(&self) -> Option<(&Path, &str)> {
        self.layers.file.as_ref().map(|(path, text)| (path.as_path(), text.as_str()))
    }

    /// Takes `text` as the file's. All of it must be valid, so that a restart would succeed too.
    pub fn reload(&self, text: &str) -> Result<Reloaded> {
        let file = self.file().map(|(path, _)| (path.to_owned(), text.to_owned()));
        let layers = Layers::of(file, self.layers.variables.clone())?;
        let Self { model, policy, trigger, .. } = layers.config()?;
        let [mut before, mut after] = [self.layers.table()?, layers.table()?];
        for table in [&mut before, &mut after] {
            table.retain(|section, _| !RELOADABLE.contains(&section));
        }
        let config = Self { model, policy, trigger, ..self.clone() };
        Ok(Reloaded { config, need_restart: changed_keys(&before, &after) })
    }
}

fn changed_keys(before: &Table, after: &Table) -> Vec<String> {
    let names = BTreeSet::from_iter(before.keys().chain(after.keys()));
    let changes = names.into_iter().flat_map(|name| match (before.get(name), after.get(name)) {
        (Some(Value::Table(before)), Some(Value::Table(after))) => {
            Vec::from_iter(changed_keys(before, after).iter().map(|key| format!("{name}.{key}")))
        }
        (before, after) => Vec::from_iter((before != after).then(|| name.clone())),
    });
    changes.collect()
}
