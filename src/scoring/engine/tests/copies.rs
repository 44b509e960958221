//! History that a session took over from another, as a fork does.

use super::*;
use crate::domain::event::Kind;

/// A context that overflowed and was compacted, and one more result.
fn copied_history() -> [Value; 5] {
    [call(150_000), output("old", 190_000), event("compacted"), call(5000), output("kept", 8000)]
        .map(|event| event.with(json!({"copied": true})))
}

/// Calls, tool calls, compactions and the results' tokens.
fn totals(run: Run) -> Value {
    let run = run.then([event("session_ended")]);
    let session = run.last().session.as_ref().unwrap();
    let reported = run.reports.iter().flat_map(|report| report.cost.tokens_by_tool.values());
    assert_eq!(session.tokens_by_tool["search"], reported.copied().sum());
    json!([session.llm_calls, session.tool_calls, session.compactions, session.tokens_by_tool["search"]])
}

#[test]
fn copied_history_is_in_the_context_and_in_no_report_or_total() {
    let run = Run::of(copied_history());
    assert_eq!(run.reports, []);
    let run = run.then([output("own", 100), call(9000)]);
    assert!(run.last().context.tokens_by_kind[&Kind::ToolResult].0 > 8000);
    assert_eq!(totals(run), json!([1, 1, 0, 100]));
}

#[test]
fn a_forks_own_compaction_counts_though_it_has_made_no_call() {
    let run = Run::of(copied_history()).then([event("compacted"), call(3000), output("own", 100)]);
    assert_eq!(totals(run), json!([1, 1, 1, 100]));
}

#[test]
fn after_a_sessions_first_call_nothing_is_a_copy() {
    assert_eq!(totals(Run::of([call(140_000)]).then(copied_history())), json!([3, 2, 1, 198_000]));
}
