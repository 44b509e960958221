//! Recognizes tool calls that load a skill or a rules file, which govern the work that follows.

use crate::scoring::harness::TABLES;

/// `source` is the file or the command, if the call only reads.
pub fn are_loaded_by(tool: &str, source: Option<&str>) -> bool {
    let bare = tool.rsplit("__").next().unwrap_or(tool);
    TABLES.skill_tools.iter().any(|name| name.eq_ignore_ascii_case(bare))
        || source.is_some_and(|source| source.split([' ', '"', '\'']).any(is_a_rules_file))
}

fn is_a_rules_file(path: &str) -> bool {
    let name = path.rsplit(['/', '\\']).next().unwrap_or(path);
    TABLES.rules_files.iter().any(|file| file.eq_ignore_ascii_case(name))
        || TABLES.rules_folders.iter().any(|folder| path.contains(folder.as_str()))
}
