//! The windows and degradation profiles of well-known models, from `config/models.toml`.

use std::collections::HashMap;
use std::sync::LazyLock;

use figment::providers::{Format, Toml};
use serde::Deserialize;

use super::name::Name;

const SOURCE: &str = include_str!("../../../config/models.toml");

static FAMILIES: LazyLock<HashMap<String, Family>> = LazyLock::new(|| families(SOURCE));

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
    pub profile: Option<&'static Profile>,
}

/// Looks a model up under any of its spellings. In doubt it finds nothing, because a wrong window
/// raises false alarms or hides true ones.
pub fn find(name: &str) -> Option<Listing> {
    let name = Name::parse(name);
    let family = FAMILIES.get(&name.family);
    let window = if name.million { 1_000_000 } else { family?.window(&name)? };
    let profile = family.and_then(|family| family.profile.as_ref());
    Some(Listing { window, profile })
}

#[derive(Deserialize)]
struct Tables {
    profiles: Vec<Profile>,
    windows: HashMap<String, u64>,
}

#[derive(Default)]
struct Family {
    releases: Vec<(Name, u64)>,
    profile: Option<Profile>,
}

impl Family {
    /// The window of the releases most like `name`, if they agree on one.
    fn window(&self, name: &Name) -> Option<u64> {
        let candidates =
            self.releases.iter().filter_map(|(listed, window)| Some((name.likeness(listed)?, *window)));
        let (best, window) = candidates.clone().max()?;
        candidates
            .filter(|&(likeness, _)| likeness == best)
            .all(|(_, other)| other == window)
            .then_some(window)
    }
}

fn families(source: &str) -> HashMap<String, Family> {
    let tables: Tables = Toml::from_str(source).expect("the embedded catalog is valid");
    let mut families = HashMap::<_, Family>::new();
    for (name, window) in tables.windows {
        let name = Name::parse(&name);
        let family = families.entry(name.family.clone()).or_default();
        family.releases.push((name, window));
    }
    for profile in tables.profiles {
        let name = Name::parse(&profile.name);
        let family = families.entry(name.family.clone()).or_default();
        if family.releases.is_empty() {
            family.releases.push((name, profile.window));
        }
        family.profile = Some(profile);
    }
    families
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tables() -> Tables {
        Toml::from_str(SOURCE).unwrap()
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
        for (name, window) in tables().windows {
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
    fn a_profile_alone_lists_a_model() {
        let families = families(
            "profiles = [{ name = 'acme-1', window = 9, onset = 5, danger_zone = 7, \
             middle_loss = 0.4, base_accuracy = 0.9 }]\n[windows]",
        );
        assert_eq!(families["acme-1"].window(&Name::parse("acme-1")), Some(9));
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
        let families =
            families("profiles = []\n[windows]\nacme-1-20250101 = 8_000\nacme-1-20250601 = 32_000");
        for (name, window) in [
            ("acme-1-2025-01-01", Some(8_000)),
            ("acme-1@20250601", Some(32_000)),
            ("acme-1-20251201", None),
            ("acme-1", None),
        ] {
            let found = families["acme-1"].window(&Name::parse(name));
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
            "gpt-4-32k",
            "gpt-4-1106-preview",
            "gpt-4o-transcribe",
            "o1-mini",
            "claude-opus-4-9",
            "glm-5-latest",
            "deepseek-r1:8b",
            "qwen3-235b-a22b-2507",
        ] {
            assert_windows(&[(name, None)]);
        }
    }
}
