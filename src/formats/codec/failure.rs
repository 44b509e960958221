//! From a provider's error to its kind and the limit that it names. The words go, as they can quote the prompt.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use crate::domain::event::LlmCall;
use crate::domain::limits;
use crate::domain::units::Tokens;

/// The kind of an error that the table doesn't know.
const UNKNOWN: &str = "error";
/// The cause is at one end of a message, so of a long one only this much of each end is read.
const END_BYTES: usize = 4096;
/// No model has a smaller window, so a smaller number is something else.
const LEAST_LIMIT: u64 = 500;

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../config/errors.toml")).expect("the embedded errors are valid")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    limits: Vec<String>,
    kind: Vec<ErrorKind>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ErrorKind {
    name: String,
    phrases: Vec<String>,
    #[serde(default)]
    statuses: Vec<u16>,
}

/// A call that failed with `message`.
pub fn failed_call(message: &str) -> LlmCall {
    let plain = ends(message).to_lowercase().replace('_', " ");
    let statuses = Vec::from_iter(plain.split(|c: char| !c.is_alphanumeric()).flat_map(str::parse::<u16>));
    let kinds = || TABLE.kind.iter();
    let kind = kinds()
        .find(|kind| kind.name == message)
        .or_else(|| kinds().find(|kind| kind.phrases.iter().any(|phrase| after(&plain, phrase).is_some())))
        .or_else(|| kinds().find(|kind| kind.statuses.iter().any(|status| statuses.contains(status))));
    let call = LlmCall { error: Some(kind.map_or(UNKNOWN, |kind| &kind.name).into()), ..LlmCall::default() };
    let named = || TABLE.limits.iter().find_map(|phrase| limit(after(&plain, phrase)?));
    LlmCall { limit_tokens: call.overflowed().then(named).flatten(), ..call }
}

/// The kind of error alone.
pub fn call_error(message: &str) -> String {
    failed_call(message).error.unwrap_or_default()
}

/// Senders that always fill in `error` have many ways to say that there was none.
pub fn is_error(value: &Value) -> bool {
    const NONE: &[&str] =
        &["", "false", "0", "null", "none", "nil", "undefined", "ok", "success", "{}", "[]"];
    match value {
        Value::Null => false,
        Value::Bool(failed) => *failed,
        Value::Number(code) => code.as_f64() != Some(0.0),
        Value::String(text) => !NONE.iter().any(|word| text.trim().eq_ignore_ascii_case(word)),
        Value::Array(items) => items.iter().any(is_error),
        Value::Object(fields) => fields.values().any(is_error),
    }
}

fn ends(message: &str) -> String {
    let head = message.floor_char_boundary(END_BYTES);
    let tail = message.floor_char_boundary(message.len().saturating_sub(END_BYTES)).max(head);
    [&message[..head], &message[tail..]].concat()
}

/// What follows `phrase` in `text`.
fn after<'a>(text: &'a str, phrase: &str) -> Option<&'a str> {
    phrase.split('*').try_fold(text, |rest, piece| Some(rest.split_once(piece)?.1))
}

/// The count of tokens that `text` starts with, after any punctuation and linking words.
fn limit(text: &str) -> Option<Tokens> {
    let (link, rest) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
    let mut words = link.split([' ', ':', '=', '(', '"', '\'', '\\']);
    let unit = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
    let count = rest[..rest.len() - unit.len()].replace(',', "").parse().ok()?;
    let is_limit = words.all(|word| ["", "is", "of", "only"].contains(&word))
        && !["char", "byte"].iter().any(|other| unit.trim_start().starts_with(other))
        && (LEAST_LIMIT..=limits::TOKENS).contains(&count);
    is_limit.then_some(Tokens(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overflow_is_known_in_any_host_s_words_with_the_limit_that_it_names() {
        for (message, limit) in [
            ("prompt is too long: 210000 tokens > 200000 maximum", Some(200_000)),
            ("input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000", Some(200_000)),
            (
                "This model's maximum context length is 128,000 tokens. However, you requested 130429",
                Some(128_000),
            ),
            ("Input length (265330) exceeds model's maximum context length (262144).", Some(262_144)),
            (
                "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
                Some(1_048_575),
            ),
            (
                "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
                Some(131_072),
            ),
            (
                "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
                Some(32_768),
            ),
            ("prompt token count of 70001 exceeds the limit of 64000", Some(64_000)),
            ("Range of input length should be [1, 30720]", Some(30_720)),
            ("Your request exceeded model token limit: 131072 (requested: 140000)", Some(131_072)),
            ("400 request (9000 tokens) exceeds the available context size (8192 tokens)", Some(8_192)),
            (r#"{"type":"exceed_context_size_error","n_prompt_tokens":9000,"n_ctx":8192}"#, Some(8_192)),
            ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", Some(8_192)),
            (
                "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
                Some(8_192),
            ),
            ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 4000 `inputs` tokens", Some(4_096)),
            ("invalid params, context window exceeds limit (2013)", None),
            (r#"{"code":"1261","message":"Prompt too long"}"#, None),
            ("prompt too long; exceeded max context length by 4000 tokens", None),
            ("the request exceeds the available context size, try increasing it (request 81234)", None),
            ("ContextWindowExceededError", None),
            ("context_length_exceeded", None),
        ] {
            let call = failed_call(message);
            assert_eq!((call.overflowed(), call.limit_tokens), (true, limit.map(Tokens)), "{message}");
        }
    }

    #[test]
    fn any_other_error_keeps_only_its_kind() {
        for (message, kind) in [
            ("ThrottlingException: Too many tokens, please wait before trying again.", "rate_limit"),
            (
                "413 Request too large on tokens per minute (TPM): Limit 6000, reduce the length of the messages",
                "rate_limit",
            ),
            (
                "max_tokens: 100000 > 64000, which is the maximum allowed (invalid_request_error)",
                "invalid_request",
            ),
            ("400 Invalid value for 'content': 'my secret'", "invalid_request"),
            ("529", "overloaded"),
            ("the model disliked 'my secret'", "error"),
        ] {
            assert_eq!(
                failed_call(message),
                LlmCall { error: Some(kind.into()), ..LlmCall::default() },
                "{message}"
            );
        }
    }

    #[test]
    fn a_kind_that_is_sent_on_stays_as_it_is() {
        for kind in TABLE.kind.iter().map(|kind| kind.name.as_str()).chain([UNKNOWN]) {
            assert_eq!(failed_call(kind).error.as_deref(), Some(kind));
        }
    }

    #[test]
    fn the_cause_is_found_after_a_long_quotation() {
        assert!(failed_call(&format!("'{}': prompt is too long", "é".repeat(50_000))).overflowed());
    }
}
