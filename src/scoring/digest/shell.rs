//! Splits a shell script into commands, well enough to see what they read and write. Nothing is expanded.

use serde_json::Value;

/// The rest of a longer script is nearly always a file's contents.
const LONGEST_SCRIPT: usize = 4096;

#[derive(Debug, Default, PartialEq)]
pub struct Command {
    pub words: Vec<String>,
    /// The files that its output is redirected to.
    pub outputs: Vec<String>,
}

/// The script in a tool call's arguments, if it may be one.
pub fn script(arguments: &Value) -> Option<&str> {
    match arguments.get("command").or(arguments.get("cmd")).unwrap_or(arguments) {
        // In the list form, as in ["bash", "-lc", "cat a.py"], the script comes last.
        Value::Array(words) => words.last()?.as_str(),
        script => script.as_str(),
    }
}

/// The folder that a tool call's arguments say to run in.
pub fn folder(arguments: &Value) -> Option<&str> {
    ["workdir", "cwd"].iter().find_map(|key| arguments.get(key)?.as_str())
}

/// The commands up to the first here-document, whose lines are data.
pub fn commands(script: &str) -> Vec<Command> {
    let data = script.find("<<").and_then(|at| Some(at + script[at..].find('\n')?));
    let letters = script[..data.unwrap_or(script.len())].chars().take(LONGEST_SCRIPT);
    let (mut commands, mut command, mut word) = (Vec::new(), Command::default(), String::new());
    let (mut quote, mut redirect) = (None, None);
    for letter in letters.chain(['\n']) {
        match (quote, letter) {
            (Some(open), _) if open == letter => quote = None,
            (None, '\'' | '"') => quote = Some(letter),
            (None, ' ' | '\t' | '\r' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>') => {
                if !word.is_empty() {
                    let word = std::mem::take(&mut word);
                    match redirect.take() {
                        Some('>') if !word.starts_with("/dev/") => command.outputs.push(word),
                        Some(_) => {}
                        None => command.words.push(word),
                    }
                }
                match (letter, redirect) {
                    ('<' | '>', _) | ('&', Some('>')) => redirect = Some(letter),
                    (' ' | '\t' | '\r', _) => {}
                    _ => commands.push(std::mem::take(&mut command)),
                }
            }
            _ => word.push(letter),
        }
    }
    commands.retain(|command| *command != Command::default());
    commands
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_redirections_and_here_documents_are_told_from_words() {
        let found = commands("grep 'a > b; c' x 2>&1 >/dev/null | cat <<'END' >> \"my notes\"\nrm y\nEND");
        assert_eq!(
            Vec::from_iter(found.iter().map(|command| command.words.join(","))),
            ["grep,a > b; c,x,2", "cat"]
        );
        assert_eq!((found[0].outputs.len(), found[1].outputs.as_slice()), (0, &["my notes".to_owned()][..]));
    }
}
