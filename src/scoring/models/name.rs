//! Sees one model behind the many spellings that providers give its name.
//!
//! Only what is known to be decoration is dropped. Any other word stays in the name, so a model is
//! never taken for another that it starts with.

/// Makers and hosts that join their name to a model's with a hyphen, where it looks like any word.
const VENDORS: &[&str] =
    &["alibaba", "anthropic", "cohere", "databricks", "google", "meta", "nvidia", "openai", "zai"];

/// Tags after `:` or `@` that choose a route or a price. Others may choose a size or a window.
const ROUTES: &[&str] = &["default", "exacto", "floor", "free", "latest", "nitro", "online", "thinking"];

const PREVIEWS: &[&str] = &["beta", "exp", "experimental", "preview"];

/// How Claude Code asks for a window of a million tokens.
const MILLION: &str = "[1m]";

/// A spelling that is equal for names of one model. It is for comparing, not for showing.
///
/// A date stays in it only where it may tell two models apart.
pub fn key(name: &str) -> String {
    let name = Name::parse(name);
    let date = match &name.release {
        Release::Stamp(stamp) => format!("@{stamp}"),
        Release::Date(date) if !name.is_versioned() => format!("@{date}"),
        _ => String::new(),
    };
    let million = if name.million { MILLION } else { "" };
    format!("{}{date}{million}", name.family)
}

#[derive(Debug, PartialEq)]
pub struct Name {
    /// What all releases of the model share, version first: `claude-4-5-sonnet`.
    pub family: String,
    release: Release,
    preview: bool,
    /// Whether the name asks for a window of a million tokens.
    pub million: bool,
}

#[derive(Debug, PartialEq)]
enum Release {
    Unstated,
    Latest,
    /// A snapshot: `20250514`, `2024-08-06`, `03-2025` or `05-20`.
    Date(String),
    /// Four digits, which makers also use for a new model under an old name: `gpt-4-1106` has
    /// sixteen times the window of `gpt-4`.
    Stamp(String),
}

impl Name {
    pub fn parse(name: &str) -> Self {
        let name = name.trim().to_lowercase();
        let plain = name.strip_suffix(MILLION);
        let model = without_tags(without_provider(plain.unwrap_or(&name)));
        let mut words = words(&model);
        let preview = remove(&mut words, PREVIEWS);
        let latest = remove(&mut words, &["latest"]);
        let undated = if latest { Release::Latest } else { Release::Unstated };
        Self {
            release: take_date(&mut words).unwrap_or(undated),
            family: family(words),
            preview,
            million: plain.is_some(),
        }
    }

    /// How well a listed name of the same family stands for this one, if it can. Greater is better.
    pub fn likeness(&self, listed: &Self) -> Option<impl Ord + Copy + use<>> {
        let same_release = self.release == listed.release;
        let interchangeable = match self.release {
            Release::Stamp(_) => false,
            Release::Latest => self.is_versioned() && !self.is_series(),
            Release::Unstated | Release::Date(_) => self.is_versioned(),
        };
        let likeness = (same_release, self.preview == listed.preview, listed.release == Release::Unstated);
        (same_release || interchangeable).then_some(likeness)
    }

    /// The name without its version, and the version: `claude-opus` and 4.5.
    pub fn lineage(&self) -> Option<(String, Vec<u32>)> {
        let (before, rest) = self.family.split_at(self.family.find(is_digit)?);
        let mut words = rest.split('-').peekable();
        let mut version = Vec::new();
        while let Some(number) = words.next_if(|word| is_number(word)) {
            version.push(number.parse().ok()?);
        }
        (!version.is_empty()).then(|| (before.to_owned() + &Vec::from_iter(words).join("-"), version))
    }

    /// A name with no version, like `qwen-plus`, is a product line: each release is a new model.
    fn is_versioned(&self) -> bool {
        self.family.contains(is_digit)
    }

    /// Whether only a major version is named: the latest `glm-5` may be 5.2, with another window.
    fn is_series(&self) -> bool {
        let version = self.family.split_once('-');
        version.is_some_and(|(_, version)| is_number(version))
    }
}

/// Drops paths, ARNs, the owner of a fine-tune, and dotted prefixes such as `us.anthropic.`.
fn without_provider(name: &str) -> &str {
    let mut name = name.rsplit_once('/').map_or(name, |(_, last)| last);
    if let Some(tuned) = name.strip_prefix("ft:") {
        name = tuned.split_once(':').map_or(tuned, |(base, _)| base);
    }
    // Azure's fine-tunes are `<base>.ft-<id>`.
    name = name.split_once(".ft-").map_or(name, |(base, _)| base);
    // A whole name has to follow: `deepseek.r1` and `chat.prod` have no prefix.
    while let Some((prefix, rest)) = name.split_once('.')
        && !prefix.contains(is_digit)
        && rest.get(..2).is_some_and(is_letters)
        && rest.contains('-')
    {
        name = rest;
    }
    name
}

/// Drops routes and hosts' revisions: `:free`, `-v1:0`, and the `-v2` of `-v2@20241022`.
fn without_tags(name: &str) -> String {
    let mut parts = name.split([':', '@']);
    let mut model = parts.next().unwrap_or_default();
    let mut tags: Vec<_> = parts.filter(|tag| !ROUTES.contains(tag)).collect();
    if tags.first().is_some_and(|tag| is_number(tag))
        && let Some((rest, last)) = model.rsplit_once('-')
        // Without a `v`, it is a revision only after a size: `gpt-oss-120b-1:0`.
        && (last.strip_prefix('v').is_some_and(is_number) || (last == "1" && rest.ends_with('b')))
    {
        model = rest;
        tags.retain(|tag| tag.len() > 1);
    }
    tags.insert(0, model);
    tags.join("-")
}

/// Splits at punctuation, and so that `llama3.3`, `llama-3-3` and `llama-v3p3` agree.
fn words(model: &str) -> Vec<&str> {
    let mut words = Vec::new();
    let written = model.split(|c: char| !c.is_alphanumeric());
    for mut word in written.skip_while(|word| VENDORS.contains(word)) {
        if words.is_empty()
            && let Some(version) = word.find(is_digit)
        {
            words.push(&word[..version]);
            word = &word[version..];
        }
        match word.split_once('p') {
            Some((major, minor)) if major.ends_with(is_digit) && minor.starts_with(is_digit) => {
                words.extend([major, minor]);
            }
            _ => words.push(word),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

/// Removes `unwanted` from all but the first word, and says whether any was there.
fn remove(words: &mut Vec<&str>, unwanted: &[&str]) -> bool {
    let after_first = words.len().min(1)..;
    let removed = words.extract_if(after_first, |word| unwanted.contains(word));
    removed.count() > 0
}

fn take_date(words: &mut Vec<&str>) -> Option<Release> {
    let digits = |word: &str, count| word.len() == count && is_number(word);
    let year = |word: &str| digits(word, 4) && word.starts_with("20");
    let month = |word: &str| digits(word, 2) && ("01"..="12").contains(&word);
    let (start, length) = (1..words.len()).find_map(|start| match words[start..] {
        [y, m, d, ..] if year(y) && month(m) && digits(d, 2) => Some((start, 3)),
        [m, next, ..] if month(m) && (year(next) || digits(next, 2)) => Some((start, 2)),
        [date, ..] if digits(date, 8) || digits(date, 4) => Some((start, 1)),
        _ => None,
    })?;
    let date: String = words.drain(start..start + length).collect();
    Some(if length == 1 && date.len() == 4 { Release::Stamp(date) } else { Release::Date(date) })
}

fn family(mut words: Vec<&str>) -> String {
    // A first version, or one of Google's numbered builds, is the model itself.
    if let [_, .., last] = words[..]
        && (last == "v1" || (last.len() == 3 && last.starts_with("00")))
    {
        words.pop();
    }
    for word in &mut words {
        if let Some(version) = word.strip_prefix('v').filter(|rest| is_number(rest)) {
            *word = version;
        }
    }
    // `4.0` is `4`.
    words.dedup_by(|minor, major| *minor == "0" && is_number(major));
    // `claude-sonnet-4-5` is `claude-4-5-sonnet`.
    if let Some((_, rest)) = words.split_first_mut() {
        let tier = rest.iter().take_while(|word| is_letters(word)).count();
        let version = rest[tier..].iter().take_while(|word| is_number(word));
        let end = tier + version.count();
        rest[..end].rotate_left(tier);
    }
    words.join("-")
}

fn is_digit(c: char) -> bool {
    c.is_ascii_digit()
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.chars().all(is_digit)
}

fn is_letters(word: &str) -> bool {
    word.chars().all(char::is_alphabetic)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_same(pairs: &[(&str, &str)]) {
        for (a, b) in pairs {
            assert_eq!(key(a), key(b), "{a} and {b}");
        }
    }

    fn assert_distinct(pairs: &[(&str, &str)]) {
        for (a, b) in pairs {
            assert_ne!(key(a), key(b), "{a} and {b}");
        }
    }

    #[test]
    fn a_key_is_lower_case_with_the_version_first() {
        assert_eq!(key(" Claude-Sonnet-4.5 "), "claude-4-5-sonnet");
    }

    #[test]
    fn providers_and_regions_are_ignored() {
        for prefix in [
            "vertex_ai/",
            "models/",
            "openrouter/anthropic/",
            "accounts/fireworks/models/",
            "bedrock/us.anthropic.",
            "us-gov.anthropic.",
            "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.",
            "databricks-",
        ] {
            assert_same(&[(&format!("{prefix}claude-opus-4.1"), "claude-opus-4-1")]);
        }
        assert_same(&[("us.deepseek.r1-v1:0", "deepseek-r1")]);
    }

    #[test]
    fn a_fine_tune_is_its_base_model() {
        assert_same(&[
            ("ft:gpt-4.1-2025-04-14:acme:help.desk:B7x", "gpt-4.1"),
            ("gpt-4o-mini-2024-07-18.ft-0e208cf3", "gpt-4o-mini"),
        ]);
    }

    #[test]
    fn dates_and_release_suffixes_are_ignored() {
        assert_same(&[
            ("claude-opus-4-20250514-v1:0", "claude-opus-4"),
            ("claude-opus-4@20250514", "claude-opus-4"),
            ("claude-opus-4-6-v1", "claude-opus-4-6"),
            ("claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet-latest"),
            ("gpt-oss-120b-1:0", "gpt-oss:120b"),
            ("gpt-4o-2024-08-06", "gpt-4o"),
            ("gemini-2.5-pro-preview-05-06", "gemini-2.5-pro"),
            ("gemini-2.5-flash-preview-09-2025", "gemini-2.5-flash"),
            ("gemini-2.0-flash-001", "gemini-2.0-flash-exp:free"),
        ]);
    }

    #[test]
    fn a_version_may_be_written_in_many_ways() {
        assert_same(&[
            ("gpt-4-1-mini", "gpt-4.1-mini"),
            ("claude-haiku-3.5", "claude-3-5-haiku"),
            ("claude-opus-4-0", "claude-4-opus"),
            ("llama3.3-70b", "llama-v3p3-70b"),
            ("kimi-k2p5", "Kimi_K2.5"),
        ]);
    }

    #[test]
    fn a_longer_name_is_another_model() {
        assert_distinct(&[
            ("gpt-4", "gpt-4-32k"),
            ("gpt-4", "gpt-4-1106-preview"),
            ("gpt-4", "gpt-4o"),
            ("gpt-4o", "gpt-4o-transcribe"),
            ("o1", "o1-mini"),
            ("claude-opus-4", "claude-opus-4-1"),
            ("claude-opus-4", "claude-opus-4-1@20250805"),
            ("claude-sonnet-4", "claude-sonnet-4[1m]"),
            ("grok-4.2", "grok-4.20"),
            ("nemotron-nano-9b", "nemotron-nano-9b-v2"),
            ("kimi-k2", "kimi-k2-thinking"),
        ]);
    }

    #[test]
    fn tags_and_dates_that_choose_a_model_are_kept() {
        assert_distinct(&[
            ("qwen3:8b", "qwen3:32b"),
            ("nova-pro-v1:0", "nova-pro-v1:0:24k"),
            ("mistral-large-2411", "mistral-large-2512"),
            ("qwen-plus-2025-01-25", "qwen-plus-2025-09-11"),
        ]);
    }

    #[test]
    fn deployment_names_stay_apart() {
        assert_distinct(&[
            ("chat-1", "chat-2"),
            ("chat.prod", "search.prod"),
            ("beta", "preview"),
            ("beta-chat", "chat"),
            ("模型甲", "模型乙"),
        ]);
    }

    #[test]
    fn no_mix_of_fragments_panics() {
        let fragments = [
            "", "-", ".", ":", "@", "/", "ft:", "[1m]", "v1", "0", "4p5", "05", "2025", "é", "İ", "meta",
            "latest",
        ];
        for a in fragments {
            for b in fragments {
                for c in fragments {
                    for d in fragments {
                        key(&[a, b, c, d].concat());
                    }
                }
            }
        }
    }
}
