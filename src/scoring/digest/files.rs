//! Finds the files that a tool call reads and those that it changes, so that a read can go stale.

use serde_json::Value;

use super::reads;
use super::shell::{self, Command};
use crate::domain::file_key::FileKey;
use crate::domain::limits;

const SEARCHING_TOOLS: &[&str] = &["grep", "grepsearch", "searchfilecontent", "searchfiles"];
/// A tool that is given a path changes it if its name has one of these.
const WRITING_VERBS: &[&str] = &["edit", "write", "replace", "create", "insert", "patch", "delete"];
/// What comes before a path in the patches that Codex and others apply.
const PATCH_HEADERS: &[&str] = &["*** Update File: ", "*** Add File: ", "*** Delete File: "];

#[derive(Debug, Default)]
pub struct Files {
    pub read: Vec<FileKey>,
    pub written: Vec<FileKey>,
}

impl Files {
    /// `said` is all the text in the arguments, and `commands` are those of their script.
    pub fn of(tool: &str, arguments: &Value, said: &str, commands: &[Command]) -> Self {
        let (mut files, name) = (Self::default(), reads::plain_name(tool));
        let mut folder = shell::folder(arguments).unwrap_or_default().to_owned();
        let path = reads::path(arguments).map(|(_, path)| path).or(arguments.as_str());
        if reads::is_a_reading_tool(tool, arguments) {
            add(&mut files.read, &folder, path);
        } else if SEARCHING_TOOLS.contains(&name.as_str()) {
            add(&mut files.read, &folder, reads::path(arguments).map(|(_, path)| path).or(Some(".")));
        } else if said.contains("*** Begin Patch") {
            let named = |line| PATCH_HEADERS.iter().find_map(|header| str::strip_prefix(line, header));
            add(&mut files.written, &folder, said.lines().filter_map(named).map(str::trim));
        } else if WRITING_VERBS.iter().any(|verb| name.contains(verb)) {
            add(&mut files.written, &folder, path);
        } else {
            commands.iter().for_each(|command| files.run(command, &mut folder));
        }
        files
    }

    fn run(&mut self, Command { words, outputs }: &Command, folder: &mut String) {
        add(&mut self.written, folder, outputs.iter().map(String::as_str));
        let Some((program, rest)) = words.split_first() else { return };
        let is_operand =
            |word: &&str| !word.starts_with('-') && !word.bytes().all(|byte| byte.is_ascii_digit());
        let mut operands = rest.iter().map(String::as_str).filter(is_operand);
        let in_place =
            rest.iter().any(|word| ["-i", "-pi", "--in-place"].iter().any(|flag| word.starts_with(flag)));
        // The first operand of sed, perl and grep is a script or a pattern.
        match program.as_str() {
            "cd" => *folder = join(folder, operands.next().unwrap_or("~")),
            "sed" | "perl" if in_place => add(&mut self.written, folder, operands.skip(1)),
            "tee" | "rm" | "mv" => add(&mut self.written, folder, operands),
            "cp" => add(&mut self.written, folder, operands.next_back()),
            _ if !outputs.is_empty() => {}
            "cat" | "head" | "tail" | "nl" => add(&mut self.read, folder, operands),
            "sed" | "grep" | "rg" => add(&mut self.read, folder, operands.skip(1)),
            _ => {}
        }
    }
}

fn add<'a>(keys: &mut Vec<FileKey>, folder: &str, paths: impl IntoIterator<Item = &'a str>) {
    for key in paths.into_iter().map(|path| FileKey::of(&join(folder, path))) {
        if keys.len() < limits::FILES && !keys.contains(&key) {
            keys.push(key);
        }
    }
}

fn join(folder: &str, path: &str) -> String {
    let is_full = path.starts_with(['/', '\\', '~']) || path.get(1..2) == Some(":");
    if is_full { path.to_owned() } else { format!("{folder}/{path}") }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::scoring::digest::tool_call;

    #[track_caller]
    fn assert_touches(tool: &str, arguments: Value, read: &[&str], written: &[&str]) {
        let call = tool_call(tool.into(), Some(&arguments), Some("done"), None);
        let keys = |paths: &[&str]| Vec::from_iter(paths.iter().copied().map(FileKey::of));
        assert_eq!((call.files_read, call.files_written), (keys(read), keys(written)));
    }

    #[test]
    fn tools_for_files_name_theirs() {
        assert_touches("Read", json!({"file_path": "/a/b.py", "offset": 9}), &["/a/b.py"], &[]);
        assert_touches("str_replace_editor", json!({"command": "view", "path": "b.py"}), &["b.py"], &[]);
        assert_touches("str_replace_editor", json!({"command": "insert", "path": "b.py"}), &[], &["b.py"]);
        assert_touches("mcp__fs__write_file", json!({"path": "b.py", "content": "cat c"}), &[], &["b.py"]);
        assert_touches("TodoWrite", json!({"todos": ["b.py"]}), &[], &[]);
        let patch = "*** Begin Patch\n*** Update File: a.go\n+x\n*** Add File: b/c.go\n*** End Patch";
        assert_touches("apply_patch", json!(patch), &[], &["a.go", "b/c.go"]);
    }

    #[test]
    fn so_do_shell_commands() {
        let run = |script: &str| json!({"cmd": script, "workdir": "/shop"});
        let reads = "cd src && nl -ba a.py | sed -n '1,40p'; head -n 5 /etc/b";
        assert_touches("shell", run(reads), &["/shop/src/a.py", "/etc/b"], &[]);
        assert_touches("shell", run("sed -i '' 's/a/b/' a.py && pytest 2>&1"), &[], &["/shop/a.py"]);
        assert_touches("shell", run("cat > a.py <<EOF\ncat b > c\nEOF"), &[], &["/shop/a.py"]);
    }
}
