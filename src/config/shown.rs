//! The settings in force, fit to print.

use anyhow::Result;
use toml::{Table, Value};

use super::Layers;
use super::keys::{self, Key};

/// With a space, which no token may hold: settings that were printed can't let anyone in.
const HIDDEN: &str = "(not shown)";

impl Layers {
    /// Loads again. A value from a file is given as that file, and any other secret is hidden.
    pub fn shown(&self) -> Result<Table> {
        self.config()?;
        let mut all = self.table()?;
        keys::each_table(&mut all, &Key::default(), &mut |place, table| {
            let entries = std::mem::take(table).into_iter();
            table.extend(entries.map(|(name, value)| self.entry(&place.child(&name), value)));
            Ok(())
        })?;
        Ok(all)
    }

    fn entry(&self, key: &Key, value: Value) -> (String, Value) {
        if let Some(path) = value.as_str().and_then(|text| self.file_of(key, text)) {
            return (format!("{}_file", key.name()), path.into());
        }
        let shown = match value {
            Value::Table(_) => value,
            _ if key.is_secret() => HIDDEN.into(),
            Value::String(text) => without_credentials(&text).into(),
            Value::Datetime(time) => time.to_string().into(),
            // Its arguments may hold a token.
            Value::Array(words) if key.name() == "command" && words.len() > 1 => {
                vec![words[0].clone(), HIDDEN.into()].into()
            }
            _ => value,
        };
        (key.name().to_owned(), shown)
    }
}

/// Goes by the text, because a password that isn't escaped would mislead a URL parser.
pub fn without_credentials(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.to_owned() };
    let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
    if query.contains('@') {
        return format!("{scheme}://***");
    }
    let address = address.rsplit_once('@').map_or(address.to_owned(), |(_, host)| format!("***@{host}"));
    format!("{scheme}://{address}{}", if query.is_empty() { "" } else { "?***" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_its_user_and_its_query() {
        for (url, shown) in [
            ("https://example.com:8443/a", "https://example.com:8443/a"),
            ("https://me:p@s/s@example.com/a", "https://***@example.com/a"),
            ("https://example.com/?password=pass", "https://example.com/?***"),
            ("https://example.com/?password=p@ss", "https://***"),
            ("https://me:p?ss@example.com", "https://***"),
            ("claude-opus-4@20250514", "claude-opus-4@20250514"),
        ] {
            assert_eq!(without_credentials(url), shown);
        }
    }
}
