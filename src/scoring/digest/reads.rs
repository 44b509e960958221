//! Recognizes tool calls that only read a file, so that two copies of it can be compared.
//!
//! Other calls get no source: a test run or a poll that answers differently is no clash.

use serde_json::Value;

use super::shell;

const READING_TOOLS: &[&str] = &["read", "readfile", "view", "viewfile", "openfile", "readtextfile", "cat"];
const READING_COMMANDS: &[&str] = &["cat", "head", "nl", "sed"];
const PATH_KEYS: &[&str] =
    &["file_path", "path", "filename", "file", "absolute_path", "target_file", "filePath", "notebook_path"];

/// Names the file and the part of it that was read.
pub fn source(tool: &str, arguments: &Value) -> Option<String> {
    if is_a_reading_tool(tool, arguments) {
        return part_of_file(arguments);
    }
    let (script, folder) = (shell::script(arguments)?, shell::folder(arguments));
    only_reads(script).then(|| format!("{}$ {}", folder.unwrap_or_default(), script.trim()))
}

/// A tool's name without its server, its case or its separators.
pub fn plain_name(tool: &str) -> String {
    tool.rsplit("__").next().unwrap_or(tool).to_lowercase().replace(['_', '-'], "")
}

pub fn is_a_reading_tool(tool: &str, arguments: &Value) -> bool {
    READING_TOOLS.contains(&plain_name(tool).as_str()) || shell::script(arguments) == Some("view")
}

/// The argument that names a file, and its value.
pub fn path(arguments: &Value) -> Option<(&'static str, &str)> {
    PATH_KEYS.iter().find_map(|key| Some((*key, arguments.get(key)?.as_str()?)))
}

/// Several agents answer a second read with a pointer to the first, which is no new version.
pub fn points_back(result: &str) -> bool {
    result.len() < 1000 && result.contains("File unchanged since last read")
}

fn part_of_file(arguments: &Value) -> Option<String> {
    let Value::Object(fields) = arguments else {
        return arguments.as_str().map(str::to_owned);
    };
    let (key, path) = path(arguments)?;
    let range = fields.iter().filter(|(name, value)| *name != key && *name != "command" && !value.is_null());
    Some(range.fold(path.to_owned(), |source, (name, value)| format!("{source} {name}={value}")))
}

fn only_reads(script: &str) -> bool {
    let reads = |stage: &str| {
        let mut words = stage.split_whitespace();
        words.next().is_some_and(|program| READING_COMMANDS.contains(&program))
            && words.all(|word| !word.starts_with("-i") && word != "--in-place")
    };
    let script = script.trim();
    let after_cd = script.strip_prefix("cd ").and_then(|rest| Some(rest.split_once("&&")?.1));
    let script = after_cd.unwrap_or(script);
    !script.contains(['>', '<', ';', '&', '\n', '`']) && script.split('|').all(reads)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_whole_file_is_named_by_its_path() {
        assert_eq!(source("Read", &json!({"file_path": "a.py"})).unwrap(), "a.py");
        assert_eq!(source("mcp__fs__read_file", &json!({"path": "a.py"})).unwrap(), "a.py");
        assert_eq!(source("editor", &json!({"command": "view", "path": "a.py"})).unwrap(), "a.py");
    }

    #[test]
    fn different_parts_of_a_file_are_different_sources() {
        let part = |offset: u32| source("Read", &json!({"file_path": "a.py", "offset": offset}));
        assert_ne!(part(1), part(200));
    }

    #[test]
    fn only_shell_commands_that_just_read_have_a_source() {
        let reads = |script: &str| source("bash", &json!({"command": script})).is_some();
        assert!(["cat a.py", "cd /repo && nl -ba a.py | sed -n '1,40p'"].into_iter().all(reads));
        let others = ["pytest", "sed -i s/a/b/ a.py", "cat > a.py", "cat a.py | python", "cat a; rm a"];
        assert!(!others.into_iter().any(reads));
    }
}
