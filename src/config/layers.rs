//! Gathers the defaults, a file and the environment, with the values that they keep in other files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use figment::Figment;
use figment::providers::Serialized;
use toml::{Table, Value};

use super::Config;
use super::keys::{self, Key, PROPERTIES};
use crate::formats::files::read_text;
use crate::scoring::settings::document::{defaults, describe, parse};

const PREFIX: &str = "ROTWATCH_";

#[derive(Clone, Default)]
pub struct Layers {
    merged: Figment,
    /// The file that gave a key its text. Each entry of a list has the same key, so both are needed.
    files: BTreeMap<(Key, String), String>,
    /// The settings file and its text.
    pub(super) file: Option<(PathBuf, String)>,
    pub(super) variables: Vec<(String, String)>,
}

impl fmt::Debug for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(may be secret)")
    }
}

impl Layers {
    pub(super) fn new() -> Self {
        Self { merged: defaults(), ..Self::default() }
    }

    pub fn read(file: Option<&Path>, variables: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let read = |path: &Path| read_text(path).with_context(|| format!("can't read {}", path.display()));
        let file = file.map(|path| read(path).map(|text| (path.to_owned(), text))).transpose()?;
        Self::of(file, variables.into_iter().filter(|(name, _)| name.starts_with(PREFIX)).collect())
    }

    pub(super) fn of(file: Option<(PathBuf, String)>, variables: Vec<(String, String)>) -> Result<Self> {
        let mut layers = Self { file: file.clone(), variables: variables.clone(), ..Self::new() };
        if let Some((path, text)) = file {
            layers = layers.add_text(&path.display().to_string(), &text)?;
        }
        let mut setters = BTreeMap::new();
        for (name, text) in variables {
            let Some(key) = key_of(&name).filter(|_| !text.is_empty()) else { continue };
            let setting = key.filled_by_file().unwrap_or_else(|| key.clone());
            if let Some(other) = setters.insert(setting.clone(), (key.clone(), name.clone())) {
                ensure!(other.0 == key, "{} and {name} both set {setting}: unset one", other.1);
            }
            layers = layers.add(name, key.alone(typed(&key, &text).unwrap_or(Value::String(text))))?;
        }
        Ok(layers)
    }

    pub fn config(&self) -> Result<Config> {
        let config: Config = self.merged.extract_lossy().map_err(describe)?;
        config.check()?;
        Ok(Config { layers: Arc::new(self.clone()), ..config })
    }

    /// Holds the secrets.
    pub(super) fn table(&self) -> Result<Table> {
        self.merged.extract().map_err(describe)
    }

    pub(super) fn file_of(&self, key: &Key, text: &str) -> Option<&str> {
        self.files.get(&(key.clone(), text.to_owned())).map(String::as_str)
    }

    pub(super) fn add_text(self, name: &str, toml: &str) -> Result<Self> {
        let table = parse(toml).with_context(|| format!("bad configuration (in {name})"))?;
        self.add(name.to_owned(), table)
    }

    fn add(mut self, name: String, mut layer: Table) -> Result<Self> {
        keys::each_table(&mut layer, &Key::default(), &mut |place, table| {
            if *place == Key::of(PROPERTIES) {
                *table = flat(std::mem::take(table));
            }
            self.read_files(place, table).map_err(|error| anyhow!("{error:#} (in {name})"))
        })?;
        Ok(Self { merged: self.merged.merge(Named(name, Serialized::defaults(layer))), ..self })
    }

    /// Turns each `KEY_file` into `KEY`.
    fn read_files(&mut self, place: &Key, table: &mut Table) -> Result<()> {
        for key in Vec::from_iter(table.keys().map(|name| place.child(name))) {
            let Some(setting) = key.filled_by_file() else { continue };
            let Some(Value::String(path)) = table.remove(key.name()) else {
                bail!("bad setting {key}: expected a path, in quotes");
            };
            ensure!(!table.contains_key(setting.name()), "{setting} and {key} are both set: remove one");
            let text =
                read_text(path.as_ref()).with_context(|| format!("can't read {setting} from {path}"))?;
            let text = text.trim_end_matches(['\r', '\n']).to_owned();
            table.insert(setting.name().to_owned(), text.clone().into());
            self.files.insert((setting, text), path);
        }
        Ok(())
    }
}

/// Kubernetes injects ROTWATCH_PORT and its like, so only `instance` goes without `__`.
fn key_of(variable: &str) -> Option<Key> {
    let name = variable.strip_prefix(PREFIX).filter(|name| name.contains("__") || *name == "INSTANCE")?;
    let path = name.to_lowercase().replace("__", ".");
    Some(match path.strip_prefix(PROPERTIES).and_then(|rest| rest.strip_prefix('.')) {
        // A variable's name can't hold dots, so in a Kafka property any underscore stands for one.
        Some(property) => Key::of(PROPERTIES).child(&property.replace('_', ".")),
        None => Key::of(&path),
    })
}

/// A number, a flag or a list is parsed only where the default is one, so that a password of `007` or
/// a broker at `[::1]:9092` is left as it is. figment would read a short decimal as an `f32`.
fn typed(key: &Key, text: &str) -> Option<Value> {
    let given = || serde_json::from_str::<Value>(text).ok();
    match defaults().extract_inner(&key.to_string()).ok()? {
        Value::Integer(_) | Value::Float(_) => given().filter(|value| value.is_integer() || value.is_float()),
        Value::Boolean(_) => given().filter(Value::is_bool),
        Value::Array(_) => given().filter(Value::is_array),
        _ => None,
    }
}

/// TOML reads the unquoted key `sasl.username` as a table. One spelling lets the layers override each other.
fn flat(properties: Table) -> Table {
    let entries = properties.into_iter().flat_map(|(name, value)| match value {
        Value::Table(inner) => {
            Vec::from_iter(flat(inner).into_iter().map(|(rest, value)| (format!("{name}.{rest}"), value)))
        }
        value => vec![(name, value)],
    });
    entries.collect()
}

/// A layer under the name that its errors should give.
struct Named<P>(String, P);

impl<P: figment::Provider> figment::Provider for Named<P> {
    fn metadata(&self) -> figment::Metadata {
        figment::Metadata::named(self.0.clone())
    }

    fn data(&self) -> figment::Result<figment::value::Map<figment::Profile, figment::value::Dict>> {
        self.1.data()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `FILE` stands for a file that holds `contents`.
    fn load(contents: &str, toml: &str, variables: &[(&str, &str)]) -> Result<Config> {
        let folder = tempfile::tempdir()?;
        let [secret, settings] = ["secret", "rotwatch.toml"].map(|name| folder.path().join(name));
        let placed = |text: &str| text.replace("FILE", secret.to_str().unwrap());
        std::fs::write(&secret, contents)?;
        std::fs::write(&settings, placed(toml))?;
        let variables = variables.iter().map(|(name, text)| (format!("{PREFIX}{name}"), placed(text)));
        Config::load(Some(&settings), variables)
    }

    #[test]
    fn a_file_gives_its_text_without_the_last_line_break() {
        for (contents, expected) in
            [("007\n", "007"), ("\u{feff} a b \r\n", " a b "), ("a\nb\n", "a\nb"), ("[1]", "[1]"), ("", "")]
        {
            let toml =
                "[[trigger.route]]\nwebhook_file = 'FILE'\n[kafka.properties]\nssl.key.pem_file = 'FILE'";
            let variables =
                [("CLICKHOUSE__PASSWORD_FILE", "FILE"), ("KAFKA__PROPERTIES__SASL_PASSWORD_FILE", "FILE")];
            let config = load(contents, toml, &variables).unwrap();
            assert_eq!(config.clickhouse.password.unwrap().0, expected);
            assert_eq!(config.trigger.route[0].webhook.as_ref().unwrap().0, expected);
            let properties = ["sasl.password", "ssl.key.pem"].map(|name| (name.into(), expected.into()));
            assert_eq!(config.kafka.flat_properties(), properties);
        }
    }

    #[test]
    fn a_name_that_only_ends_in_file_keeps_its_value() {
        let toml = "[[policy]]\nname = 'p'\nmatch.labels.source_file = '/no/a'";
        let variables = [
            ("CLICKHOUSE__CA_FILE", "/no/b"),
            ("KAFKA__PROPERTIES__SASL_OAUTHBEARER_ASSERTION_FILE", "/no/c"),
        ];
        let config = load("", toml, &variables).unwrap();
        assert!(format!("{:?}", config.policy).contains(r#""source_file": "/no/a""#));
        assert_eq!(config.clickhouse.ca_file.as_deref(), Some("/no/b".as_ref()));
        assert_eq!(
            config.kafka.flat_properties(),
            [("sasl.oauthbearer.assertion.file".into(), "/no/c".into())]
        );
    }

    #[test]
    fn a_variable_overrides_the_file_however_either_is_spelled() {
        for in_file in ["sasl.password = 'old'", "'sasl.password' = 'old'", "'sasl.password_file' = 'FILE'"] {
            for (variable, text, expected) in [("PASSWORD", "new", "new"), ("PASSWORD_FILE", "FILE", "kept")]
            {
                let variable = format!("KAFKA__PROPERTIES__SASL_{variable}");
                let config = load("kept", &format!("[kafka.properties]\n{in_file}"), &[(&variable, text)]);
                assert_eq!(
                    config.unwrap().kafka.flat_properties(),
                    [("sasl.password".into(), expected.into())]
                );
            }
        }
    }

    #[test]
    fn a_mistake_is_named_and_its_value_is_not() {
        let both = [("TRIGGER__SECRET_FILE", "FILE"), ("TRIGGER__SECRET", "hunter2")];
        for (toml, variables, named) in [
            (
                "",
                &both[..],
                "ROTWATCH_TRIGGER__SECRET_FILE and ROTWATCH_TRIGGER__SECRET both set trigger.secret",
            ),
            ("", &[("HTTP__READ_TOKEN_FILE", "/no/a")], "can't read http.read_token from /no/a"),
            ("", &[("HTTP__TOKEN_FILE", "FILE")], "bad setting http.token_file"),
            ("", &[("KAFKA__WORKERS_FILE", "FILE")], "bad setting kafka.workers"),
            ("[trigger]\nsecret = 'hunter2'\nsecret_file = 'FILE'", &[], "both set"),
            ("[trigger]\nsecret_file = 1", &[], "trigger.secret_file: expected a path"),
            ("[trigger]\n\nsecret = hunter2", &[], "line 3"),
            ("[trigger]\nsecret = 'hunter2", &[], "line 2"),
            ("[trigger]\nroute = 'https://example.com/hunter2'", &[], "trigger.route"),
            ("clickhouse = 'https://me:hunter2@example.com'", &[], "clickhouse"),
            ("[clickhouse]\nurl = 'tcp://me:hunter2@example.com'", &[], "clickhouse.url"),
            ("[kafka.properties]\nsasl.password = ['hunter2']", &[], "sasl.password"),
        ] {
            let error = format!("{:#}", load("hunter2", toml, variables).unwrap_err());
            assert!(error.contains(named) && !error.contains("hunter2"), "{error}");
        }
    }
}
