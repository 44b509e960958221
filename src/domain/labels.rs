//! An agent's labels. Nearly every event has them and every report repeats them, so they are kept small.

use std::collections::BTreeMap;
use std::fmt;

use compact_str::CompactString;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The key and value on every event that is read from a transcript. Such an event may be sent long after it
/// happened, so its session is live by its own clock and not by its arrival. The stores' migrations name it too.
pub const FROM_TRANSCRIPT: (&str, &str) = ("read_from", "transcript");

/// In order of key, with each key once.
#[derive(Clone, Default, PartialEq, schemars::JsonSchema)]
#[schemars(with = "BTreeMap<String, String>", description = "")]
pub struct Labels(Vec<(CompactString, CompactString)>);

impl Labels {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        Some(&self.0[self.position(key).ok()?].1)
    }

    pub fn insert(&mut self, key: &str, value: &str) {
        match self.position(key) {
            Ok(at) => self.0[at].1 = value.into(),
            Err(at) => self.0.insert(at, (key.into(), value.into())),
        }
    }

    fn position(&self, key: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(known, _)| known.as_str().cmp(key))
    }
}

/// Of two values for one key, the later stands.
impl<K: AsRef<str>, V: AsRef<str>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter();
        let mut labels = Self(Vec::with_capacity(pairs.size_hint().0));
        pairs.for_each(|(key, value)| labels.insert(key.as_ref(), value.as_ref()));
        labels
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(BTreeMap::<String, String>::deserialize(deserializer)?.into_iter().collect())
    }
}
