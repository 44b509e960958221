//! The windows, curves and prices of well-known models.
//!
//! `config/catalog.json` is generated from a public source. `config/models.toml` has our curves, and
//! the windows that the source lacks or has wrong.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use super::name::Name;
use super::prices::Prices;

const GENERATED: &str = include_str!("../../../config/catalog.json");
const OURS: &str = include_str!("../../../config/models.toml");

// Both wait for the first name, since many commands never look one up.
static BUILT_IN: LazyLock<Generated> =
    LazyLock::new(|| Generated::parse(GENERATED).expect("the embedded catalog is valid"));
static OWN: LazyLock<Own> = LazyLock::new(|| Own::parse(OURS));

/// How a model's quality falls as its context grows. `config/models.toml` explains the fields.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub name: String,
    pub window: u64,
    pub onset: u64,
    pub danger_zone: u64,
    pub middle_loss: f64,
    pub base_accuracy: f64,
    pub pattern_thresholds: Option<(u64, u64)>,
}

#[derive(Debug, Clone, Copy)]
pub struct Listing {
    /// The most tokens that a call may send. The profile may be drawn for another window.
    pub window: u64,
    /// Whether output has a limit of its own. Otherwise it shares the window with the prompt.
    pub input_limit: bool,
    pub profile: Option<&'static Profile>,
}

/// What is built in, and perhaps a newer copy of the generated part.
#[derive(Default)]
pub struct Catalog {
    newer: Option<Generated>,
}

impl Catalog {
    pub fn with(newer: Option<&str>) -> Result<Self, String> {
        Ok(Self { newer: newer.map(Generated::parse).transpose()? })
    }

    /// Looks a model up under any of its spellings. In doubt it finds nothing, because a wrong window
    /// raises false alarms or hides true ones.
    pub fn find(&self, name: &str) -> Option<Listing> {
        let name = Name::parse(name);
        let profile = OWN.profiles.get(&name.family);
        let listed = self.limits().find_map(|limits| limits.find(&name).copied());
        let Limit { window, input_limit } = match listed {
            _ if name.million => Limit { window: 1_000_000, input_limit: false },
            Some(limit) => limit,
            None => Limit { window: profile?.window, input_limit: false },
        };
        Some(Listing { window, input_limit, profile })
    }

    /// A guess for a model that isn't listed: the limit of the latest one before it in its line.
    pub fn predecessor(&self, name: &str) -> Option<Listing> {
        let (line, version) = Name::parse(name).lineage()?;
        let listed = self.limits().flat_map(|limits| limits.0.values().flatten());
        let earlier = listed.filter_map(|(listed, limit)| {
            let (its_line, its_version) = listed.lineage()?;
            (its_line == line && its_version <= version).then_some((its_version, *limit))
        });
        let (_, Limit { window, input_limit }) = earlier.max()?;
        Some(Listing { window, input_limit, profile: None })
    }

    /// Prices are never guessed.
    pub fn prices(&self, name: &str) -> Option<Arc<Prices>> {
        let name = Name::parse(name);
        self.copies().find_map(|copy| copy.prices.find(&name)).cloned()
    }

    fn copies(&self) -> impl Iterator<Item = &Generated> {
        self.newer.iter().chain([&*BUILT_IN])
    }

    /// The most trusted come first.
    fn limits(&self) -> impl Iterator<Item = &ByName<Limit>> {
        [&OWN.limits].into_iter().chain(self.copies().map(|copy| &copy.limits))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Limit {
    window: u64,
    input_limit: bool,
}

/// For each family, its listed releases and a fact about each.
struct ByName<T>(HashMap<String, Vec<(Name, T)>>);

impl<T: PartialEq> ByName<T> {
    fn new() -> Self {
        Self(HashMap::new())
    }

    /// Of two spellings of one release, the first is kept.
    fn insert(&mut self, name: &str, fact: T) {
        let name = Name::parse(name);
        let releases = self.0.entry(name.family.clone()).or_default();
        if releases.iter().all(|(listed, _)| *listed != name) {
            releases.push((name, fact));
        }
    }

    /// The fact of the releases most like `name`, if they agree on one.
    fn find(&self, name: &Name) -> Option<&T> {
        let releases = self.0.get(&name.family)?.iter();
        let candidates = releases.filter_map(|(listed, fact)| Some((name.likeness(listed)?, fact)));
        let (best, fact) = candidates.clone().max_by_key(|(likeness, _)| *likeness)?;
        candidates.filter(|&(likeness, _)| likeness == best).all(|(_, other)| other == fact).then_some(fact)
    }
}

/// A file that `scripts/update_catalog.py` wrote.
struct Generated {
    limits: ByName<Limit>,
    prices: ByName<Arc<Prices>>,
}

impl Generated {
    /// Unknown fields are allowed, so that a later script's file can be loaded.
    fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct File {
            models: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            names: Vec<String>,
            window: Option<std::num::NonZeroU32>,
            #[serde(default)]
            input_limit: bool,
            prices: Option<Arc<Prices>>,
        }
        let file: File = serde_json::from_str(json).map_err(|why| format!("not a model catalog: {why}"))?;
        let mut copy = Self { limits: ByName::new(), prices: ByName::new() };
        for Entry { names, window, input_limit, prices } in file.models {
            for name in &names {
                if let Some(window) = window {
                    copy.limits.insert(name, Limit { window: window.get().into(), input_limit });
                }
                if let Some(prices) = &prices {
                    copy.prices.insert(name, prices.clone());
                }
            }
        }
        Ok(copy)
    }
}

/// `config/models.toml`.
struct Own {
    limits: ByName<Limit>,
    /// By family.
    profiles: HashMap<String, Profile>,
}

#[derive(Deserialize)]
struct Tables {
    profiles: Vec<Profile>,
    windows: BTreeMap<String, u64>,
    input_limits: BTreeMap<String, u64>,
}

impl Own {
    fn parse(source: &str) -> Self {
        let tables: Tables = toml::from_str(source).expect("the embedded models are valid");
        let mut limits = ByName::new();
        for (table, input_limit) in [(tables.windows, false), (tables.input_limits, true)] {
            table.into_iter().for_each(|(name, window)| limits.insert(&name, Limit { window, input_limit }));
        }
        let profiles =
            tables.profiles.into_iter().map(|profile| (Name::parse(&profile.name).family, profile));
        Self { limits, profiles: profiles.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::units::Tokens;

    fn tables() -> Tables {
        toml::from_str(OURS).unwrap()
    }

    fn find(name: &str) -> Option<Listing> {
        Catalog::default().find(name)
    }

    fn assert_windows(cases: &[(&str, Option<u64>)]) {
        for &(name, window) in cases {
            assert_eq!(find(name).map(|found| found.window), window, "{name}");
        }
    }

    fn profile_name(name: &str) -> Option<&'static str> {
        Some(&find(name)?.profile?.name)
    }

    #[test]
    fn every_listed_name_finds_its_own_window() {
        for (name, window) in tables().windows.into_iter().chain(tables().input_limits) {
            assert_windows(&[(&name, Some(window))]);
        }
    }

    #[test]
    fn every_profile_is_found_and_ordered() {
        for profile in tables().profiles {
            assert_eq!(find(&profile.name).unwrap().profile, Some(&profile));
            assert!(profile.onset < profile.danger_zone, "{profile:?}");
            assert!(profile.danger_zone < profile.window, "{profile:?}");
        }
    }

    #[test]
    fn a_profile_serves_every_spelling_of_its_model_and_no_other() {
        for (name, profile) in [
            ("claude-3-5-haiku-20241022", Some("claude-haiku-3.5")),
            ("vertex_ai/claude-opus-4@20250514", Some("claude-opus-4")),
            ("models/gemini-3-pro-preview", Some("gemini-3-pro")),
            ("claude-opus-4-1", None),
            ("o3-mini", None),
        ] {
            assert_eq!(profile_name(name), profile, "{name}");
        }
    }

    #[test]
    fn the_window_is_the_exact_input_limit() {
        assert_windows(&[("gpt-4.1", Some(1_047_576)), ("gpt-5", Some(272_000))]);
    }

    #[test]
    fn a_window_is_shared_with_the_output_or_is_an_input_limit() {
        for (name, input_limit) in [
            ("gpt-5", true),
            ("gpt-5.5", true),
            ("gpt-6-sol", true),
            ("gemini-2.5-flash", true),
            ("gpt-5.2-chat-latest", false),
            ("gpt-4o", false),
            ("claude-opus-5", false),
            ("qwen3-32b", false),
        ] {
            assert_eq!(find(name).unwrap().input_limit, input_limit, "{name}");
        }
    }

    #[test]
    fn a_successor_takes_after_the_latest_model_before_it_in_its_line() {
        for (name, window) in [
            ("claude-opus-99", Some(1_000_000)),
            ("us.anthropic.claude-haiku-4-6-20270101-v1:0", Some(200_000)),
            ("gpt-5.45-mini", Some(272_000)),
            ("kimi-k2.95", Some(262_144)),
            ("claude-opus-1", None),
            ("claude-ballad-9", None),
            ("prod-3", None),
        ] {
            assert!(find(name).is_none(), "{name}");
            assert_eq!(Catalog::default().predecessor(name).map(|guess| guess.window), window, "{name}");
        }
    }

    #[test]
    fn prices_are_found_under_any_spelling_and_never_guessed() {
        let rates = |name, time: &str, prompt| {
            let rates = Catalog::default().prices(name)?.rates(time.parse().unwrap(), Tokens(prompt));
            Some([rates.input, rates.cache_read, rates.cache_write, rates.cache_write_1h, rates.output])
        };
        let (before, after) = ("2026-03-01T00:00:00Z", "2026-04-01T00:00:00Z");
        assert_eq!(
            rates("us.anthropic.claude-opus-4-6-v1", before, 300_000),
            Some([10.0, 1.0, 12.5, 20.0, 37.5])
        );
        assert_eq!(rates("claude-opus-4.6[1m]", after, 300_000), Some([5.0, 0.5, 6.25, 10.0, 25.0]));
        assert_eq!(rates("gpt-4o-2024-05-13", after, 1).unwrap()[0], 5.0);
        assert_eq!(rates("gpt-4o-2025-01-01", after, 1).unwrap()[0], 2.5);
        assert_eq!(rates("claude-opus-99", after, 1), None);
    }

    #[test]
    fn a_newer_copy_wins_over_the_built_in_one_but_not_over_our_corrections() {
        let newer =
            r#"{"models": [{"names": ["acme-1", "claude-opus-5", "gpt-4.1"], "window": 9, "new": 1}]}"#;
        let catalog = Catalog::with(Some(newer)).unwrap();
        let windows =
            ["acme-1", "claude-opus-5", "gpt-4.1", "o3"].map(|name| catalog.find(name).unwrap().window);
        assert_eq!(windows, [9, 9, 1_047_576, 200_000]);
        for bad in ["{}", "<html>", r#"{"models": [{"names": ["a"], "window": 0}]}"#] {
            assert!(Catalog::with(Some(bad)).err().unwrap().starts_with("not a model catalog"));
        }
    }

    #[test]
    fn the_million_marker_sets_the_window_of_any_model() {
        assert_windows(&[
            ("claude-sonnet-4-5", Some(200_000)),
            ("claude-sonnet-4-5[1m]", Some(1_000_000)),
            ("opus[1M]", Some(1_000_000)),
        ]);
        assert_eq!(profile_name("claude-sonnet-4[1m]"), Some("claude-sonnet-4"));
    }

    #[test]
    fn an_unlisted_snapshot_has_the_window_of_its_family() {
        assert_windows(&[
            ("claude-3-5-sonnet-20240620", Some(200_000)),
            ("claude-3-7-sonnet-latest", Some(200_000)),
            ("gpt-5.2-chat-2025-12-11", Some(128_000)),
            ("grok-4.20-reasoning", Some(1_000_000)),
        ]);
    }

    #[test]
    fn releases_that_disagree_answer_only_for_themselves() {
        let mut windows = ByName::new();
        windows.insert("acme-1-20250101", 8_000);
        windows.insert("acme-1-20250601", 32_000);
        for (name, window) in [
            ("acme-1-2025-01-01", Some(8_000)),
            ("acme-1@20250601", Some(32_000)),
            ("acme-1-20251201", None),
            ("acme-1", None),
        ] {
            let found = windows.find(&Name::parse(name)).copied();
            assert_eq!(found, window, "{name}");
        }
    }

    #[test]
    fn a_product_line_resolves_only_for_listed_releases() {
        assert_windows(&[
            ("mistral-large-2411", Some(131_072)),
            ("mistral-large@2512", Some(262_144)),
            ("mistral-large-latest", Some(262_144)),
            ("mistral-large-2402", None),
            ("mistral-large", None),
            ("codestral:latest", None),
            ("devstral-small-latest", None),
            ("qwen-plus-2025-01-25", None),
            ("qwen-max-latest", None),
        ]);
    }

    #[test]
    fn a_listed_preview_is_told_from_its_successor() {
        assert_windows(&[("o1-preview-2024-09-12", Some(128_000)), ("o1-2024-12-17", Some(200_000))]);
    }

    #[test]
    fn an_unlisted_relative_finds_nothing() {
        for name in [
            "",
            "gpt",
            "gpt-4-64k",
            "gpt-4o-transcribe",
            "o1-nano",
            "claude-opus-4-9",
            "glm-5-latest",
            "deepseek-r1:8b",
            "qwen3-235b-a22b-2507",
        ] {
            assert_windows(&[(name, None)]);
        }
    }
}
