//! The summary as one CSV table. Its first column says what each row is about.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Document, words};
use crate::cli::timeline::printable;

/// After `section` and `name`. They are the JSON's fields, and a row leaves empty those that it lacks.
const COLUMNS: &[&str] = &[
    "sessions",
    "cost_usd",
    "llm_calls",
    "unpriced_calls",
    "cache_misses",
    "cache_miss_usd",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "compactions",
    "mid_task_compactions",
    "overflows",
    "peak_tokens",
    "lowest_score",
    "first_at",
    "last_at",
    "lowest_at",
    "limiting_signal",
    "share",
    "tokens",
    "saving_usd",
];

/// With `by`, only that section.
pub fn print(document: &Document, by: Option<&str>) -> Result<Vec<u8>> {
    // Quotes keep a `;` in its cell where a spreadsheet takes that for the separator.
    let mut table =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    table.write_record(["section", "name"].iter().chain(COLUMNS))?;
    for (section, name, fields) in rows(document).iter().filter(|row| by.is_none_or(|by| row.0 == by)) {
        let cells = COLUMNS.iter().map(|column| match &fields[column] {
            Value::Null => String::new(),
            Value::String(text) => as_text(text),
            number => number.to_string(),
        });
        table.write_record([as_text(section), as_text(name)].into_iter().chain(cells))?;
    }
    Ok(table.into_inner()?)
}

fn rows(Document { summary, savings, what_if }: &Document) -> Vec<(&str, String, Value)> {
    fn row<'a>(section: &'a str, name: &str, fields: impl Serialize) -> (&'a str, String, Value) {
        (section, name.into(), json!(fields))
    }
    let mut total = row("total", "", &summary.total);
    total.2["mid_task_compactions"] = summary.forced_compactions.into();
    let mut rows = vec![total];
    for (by, groups) in &summary.by {
        rows.extend(groups.iter().map(|group| row(by, group.name.as_deref().unwrap_or_default(), group)));
    }
    rows.extend(summary.cache_miss_causes.iter().map(|miss| {
        row("cache_miss", &miss.cause, json!({"cache_misses": miss.calls, "cache_miss_usd": miss.cost_usd}))
    }));
    rows.extend(summary.context.iter().map(|part| row("context", &part.kind, part)));
    for (section, tools) in [("tool", &summary.tools), ("mcp_server", &summary.mcp_servers)] {
        rows.extend(tools.iter().map(|tool| row(section, &tool.name, tool)));
    }
    let lists =
        [("costliest_session", &summary.costliest_sessions), ("worst_session", &summary.worst_sessions)];
    for (section, sessions) in lists {
        rows.extend(sessions.iter().map(|session| {
            row(section, &words::session_name(&session.agent_id, session.session_id.as_deref()), session)
        }));
    }
    rows.extend(summary.latest_forced_compactions.iter().map(|forced| {
        let name = words::session_name(&forced.agent_id, forced.session_id.as_deref());
        row("forced_compaction", &name, json!({"first_at": forced.timestamp, "tokens": forced.tokens_freed}))
    }));
    rows.extend(savings.iter().map(|saving| row("saving", &saving.change, saving)));
    if let Some(what_if) = what_if {
        rows.extend([
            row("what_if", "actual", what_if.actual),
            row("what_if", "simulated", what_if.simulated),
        ]);
    }
    rows
}

/// A spreadsheet runs a cell that starts as a formula does, unless an apostrophe comes first.
fn as_text(text: &str) -> String {
    let text = printable(text);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula { format!("'{text}") } else { text }
}
