//! Recognizes a prompt that leans on the conversation before it, and so begins no new task.
//!
//! The words are English. A prompt in another language is judged only by the work that follows it.

/// A prompt that opens with one of these answers or continues something.
const OPENINGS: &[&str] = &[
    "and", "but", "so", "or", "then", "yes", "yeah", "yep", "no", "nope", "ah", "oh", "hmm", "wait",
    "actually", "continue", "resume", "proceed",
];
/// In a first sentence, these can only point at what came before.
const REFERENCES: &[&str] =
    &["this", "that", "these", "those", "it", "them", "also", "too", "again", "still", "instead"];
/// Further into a sentence, a pronoun has likely found something in the sentence itself to point at.
const FIRST_WORDS: usize = 30;

pub fn is_a_follow_up(prompt: &str) -> bool {
    // A template may open with tags or comments.
    let line = prompt.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('<'));
    let line = line.unwrap_or_default();
    let end = [". ", "? ", "! ", ": "].iter().filter_map(|stop| line.find(stop)).min();
    let words = line[..end.unwrap_or(line.len())].split(|letter: char| !letter.is_alphanumeric());
    let mut words = words.filter(|word| !word.is_empty()).take(FIRST_WORDS).peekable();
    let is_in = |list: &[&str], word: &str| list.iter().any(|listed| listed.eq_ignore_ascii_case(word));
    words.peek().is_some_and(|first| is_in(OPENINGS, first)) || words.any(|word| is_in(REFERENCES, word))
}
