//! Recognizes tool calls that wait for something that is still running, and so may repeat without looping.

use super::reads;
use super::shell::Command;

/// Tools that fetch a running process's new output. When they return nothing, it is still at work.
const POLLING_TOOLS: &[&str] = &["writestdin", "bashoutput", "taskoutput", "readbash"];
const UNFINISHED: &[&str] = &["running", "pending", "queued", "inprogress"];
/// Test runners print "running" too, so in all but a bare answer it must follow one of these.
const LABELS: &[&str] = &["status", "state", "phase", "still", "process"];
const BARE_ANSWER_WORDS: usize = 4;
/// A status comes before any output.
const HEAD_BYTES: usize = 256;
/// A shorter sleep is a pause before the real work of a command.
const LEAST_SLEEP_SECONDS: f64 = 5.0;

pub fn is_a_wait(tool: &str, commands: &[Command], result: &str) -> bool {
    let name = reads::plain_name(tool);
    ["wait", "sleep"].iter().any(|verb| name.starts_with(verb))
        || (POLLING_TOOLS.contains(&name.as_str()) && result.trim().is_empty())
        || commands.iter().any(sleeps)
        || says_unfinished(result)
}

fn sleeps(command: &Command) -> bool {
    let [program, time] = command.words.as_slice() else { return false };
    let is_long =
        || time.trim_end_matches('s').parse().is_ok_and(|seconds: f64| seconds >= LEAST_SLEEP_SECONDS);
    program == "sleep" && (time.ends_with(['m', 'h']) || is_long())
}

fn says_unfinished(result: &str) -> bool {
    let head = result.as_bytes().iter().take(HEAD_BYTES).filter(|byte| byte.is_ascii_alphabetic());
    let letters = String::from_iter(head.map(|byte| char::from(byte.to_ascii_lowercase())));
    let is_bare = result.len() <= HEAD_BYTES && result.split_whitespace().nth(BARE_ANSWER_WORDS).is_none();
    let mut places = UNFINISHED.iter().flat_map(|word| letters.match_indices(word));
    places.any(|(at, _)| {
        let before = &letters[..at];
        !before.ends_with("not") && (is_bare || LABELS.iter().any(|label| before.ends_with(label)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scoring::digest::shell;

    #[test]
    fn a_wait_shows_in_the_tool_the_command_or_the_answer() {
        let waits = |[tool, script, result]: [&str; 3]| is_a_wait(tool, &shell::commands(script), result);
        let waiting = [
            ["write_stdin", "", ""],
            ["wait_agent", "", "{}"],
            ["Bash", "sleep 30 && gh pr checks", "lint 0s"],
            ["TaskOutput", "", "<task_id>b1</task_id> <status>running</status> no new output so far"],
            ["job", "", r#"{"id": 7, "owner": "me", "state": "IN_PROGRESS"}"#],
            ["job", "", "Pending"],
        ];
        let others = [
            ["write_stdin", "", "Unknown process id 7"],
            ["Bash", "sleep 1; make", "No rule"],
            ["Bash", "cargo test", "running 3 tests\ntest total ... FAILED"],
            ["Bash", "service db status", "db is not running"],
        ];
        assert_eq!((waiting.map(waits), others.map(waits)), ([true; 6], [false; 4]));
    }
}
