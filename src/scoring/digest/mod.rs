//! The one place where text becomes sizes, hashes and sketches.

mod files;
mod follow_ups;
mod instructions;
mod reads;
mod repeats;
mod scan;
mod shell;
mod size;
mod stems;
mod terms;
mod waits;
mod words;

use serde_json::Value;

use crate::domain::event::{Kind, NewChunk, ToolCall};
use crate::domain::sketch::{self, Gist, Meaning, Sentences, Sketch};
use crate::domain::units::TextHash;
use files::Files;

pub use size::{BYTES_PER_TOKEN, IMAGE, attachment, estimate, estimate_parts};

/// Gives a sentence's embedding. Without one, text is judged by its words.
pub type Embedder = dyn Fn(&str) -> Option<Vec<f32>> + Send + Sync;

/// The sketch of a task's description, whose key words are drawn from all of its sentences.
pub fn task(description: &str, embedder: Option<&Embedder>) -> Sketch {
    let (_, topic) = words::read(&words::sample(description, usize::MAX));
    let held = terms::first(description, sketch::TERMS);
    let gist = Gist { topic, held, ..Gist::default() };
    Sketch { gist, sentences: Sentences::default(), meanings: meanings([description], embedder) }
}

pub fn chunk(chunk_id: String, kind: Kind, text: &str, embedder: Option<&Embedder>) -> NewChunk {
    NewChunk {
        chunk_id,
        kind,
        tokens: estimate(text),
        text_hash: Some(TextHash::of(text)),
        sketch: Some(if kind == Kind::Task { task(text, embedder) } else { sketch(text, "", embedder) }),
        follows_up: kind == Kind::Task && follow_ups::is_a_follow_up(text),
        ..NewChunk::default()
    }
}

pub fn tool_call(
    tool: String,
    arguments: Option<&Value>,
    result: Option<&str>,
    embedder: Option<&Embedder>,
) -> ToolCall {
    // OpenAI's APIs and Avro carry arguments as JSON in a string.
    let nested = arguments.and_then(Value::as_str).filter(|text| text.starts_with(['{', '[']));
    let nested = nested.and_then(|text| serde_json::from_str::<Value>(text).ok());
    let arguments = nested.as_ref().or(arguments);
    let mut said = String::new();
    arguments.inspect(|arguments| gather_strings(arguments, &mut said));
    let source = arguments.and_then(|arguments| reads::source(&tool, arguments));
    let commands = arguments.and_then(shell::script).map(shell::commands).unwrap_or_default();
    let files = arguments.map(|arguments| Files::of(&tool, arguments, &said, &commands)).unwrap_or_default();
    ToolCall {
        files_read: files.read,
        files_written: files.written,
        waiting: result.is_some_and(|result| waits::is_a_wait(&tool, &commands, result)),
        argument_tokens: estimate(&said),
        instructions: instructions::are_loaded_by(&tool, source.as_deref()),
        result_tokens: result.map(estimate).unwrap_or_default(),
        arguments_hash: arguments.map(repeats::arguments_hash),
        result_hash: result.map(TextHash::of),
        outcome_hash: result.and_then(repeats::outcome_hash),
        source: source
            .filter(|_| !result.is_some_and(reads::points_back))
            .map(|source| TextHash::of(&source)),
        sketch: (result.is_some() || !said.is_empty())
            .then(|| sketch(result.unwrap_or_default(), &said, embedder)),
        tool,
        ..ToolCall::default()
    }
}

fn sketch(text: &str, arguments: &str, embedder: Option<&Embedder>) -> Sketch {
    let sample = words::sample(text, sketch::SENTENCES);
    let (sentences, topic) = words::read(&sample);
    let said = terms::first(arguments, sketch::ARGUMENT_TERMS);
    let held = terms::first(text, sketch::TERMS - said.len());
    Sketch {
        gist: Gist { topic, said, held },
        sentences,
        meanings: meanings(sample.into_iter().map(|(_, sentence)| sentence), embedder),
    }
}

/// None at all if any fails, which leaves the text to be judged by its words.
fn meanings<'a>(texts: impl IntoIterator<Item = &'a str>, embedder: Option<&Embedder>) -> Vec<Meaning> {
    let embedded =
        |embed: &Embedder| texts.into_iter().map(|text| Some(Meaning::of(&embed(text)?))).collect();
    embedder.and_then(embedded).unwrap_or_default()
}

fn gather_strings(value: &Value, text: &mut String) {
    match value {
        Value::String(string) => text.extend([string, "\n"]),
        Value::Array(items) => items.iter().for_each(|item| gather_strings(item, text)),
        Value::Object(fields) => fields.values().for_each(|field| gather_strings(field, text)),
        _ => {}
    }
}
