//! Figures and phrases for people, which the screen and the page share. Names in them are still raw.

use std::collections::BTreeMap;

use super::Document;
use crate::domain::units::{Timestamp, Tokens};
use crate::scoring::what_if::{Comparison, Totals};
use crate::store::summary::{Figures, Group, Session};

pub const NOTHING: &str = "There are no model calls to report on.";

pub fn count(number: i64) -> String {
    Tokens(number.max(0).cast_unsigned()).to_string()
}

pub fn counted(number: i64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn dollars(usd: Option<f64>) -> String {
    match usd {
        None => "unknown".into(),
        Some(usd @ 99.995..) => format!("${}", count(usd.round() as i64)),
        Some(usd) if usd > 0.0 && usd < 0.005 => "<$0.01".into(),
        Some(usd) => format!("${:.2}", usd.max(0.0)),
    }
}

/// A `+` says that there were unpriced calls as well.
pub fn cost(figures: &Figures) -> String {
    let is_partial = figures.cost_usd.is_some() && figures.unpriced_calls > 0;
    dollars(figures.cost_usd) + if is_partial { "+" } else { "" }
}

pub fn tokens(number: i64) -> String {
    match number as f64 {
        many @ 999.95e6.. => format!("{:.1}B", many / 1e9),
        many @ 999.5e3.. => format!("{:.1}M", many / 1e6),
        many @ 1e4.. => format!("{:.0}K", many / 1e3),
        _ => count(number),
    }
}

pub fn share(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some(part? / whole.filter(|whole| *whole > 0.0)?)
}

pub fn percent(share: Option<f64>) -> String {
    share.map(|share| format!("{:.0}%", share * 100.0)).unwrap_or_default()
}

pub fn score(score: Option<f64>) -> String {
    score.map(|score| format!("{score:.0}")).unwrap_or_default()
}

pub fn day(time: Timestamp) -> String {
    time.to_string()[..10].into()
}

pub fn minute(time: Timestamp) -> String {
    time.to_string()[..16].replace('T', " ")
}

pub fn span(figures: &Figures) -> String {
    let [first, last] = [figures.first_at, figures.last_at].map(|at| at.map(day).unwrap_or_default());
    if first == last { first } else { format!("{first} to {last}") }
}

/// One of our own names, such as `model_changed`.
pub fn plain(name: &str) -> String {
    name.replace('_', " ")
}

pub fn kind(name: &str) -> String {
    match name {
        "system" => "system prompt".into(),
        "tools" => "tool definitions".into(),
        "task" => "user prompts".into(),
        "reply" => "replies".into(),
        "summary" => "summaries".into(),
        "tool_result" | "message" | "document" => plain(name) + "s",
        other => plain(other),
    }
}

pub fn group_name(group: &Group) -> &str {
    group.name.as_deref().unwrap_or("(none)")
}

/// Says what the groups that aren't shown come to.
pub fn rest(groups: &[Group]) -> String {
    let figures = Figures {
        cost_usd: groups.iter().filter_map(|group| group.figures.cost_usd).reduce(|a, b| a + b),
        unpriced_calls: groups.iter().map(|group| group.figures.unpriced_calls).sum(),
        ..Figures::default()
    };
    format!("{} more, which cost {}", count(groups.len() as i64), cost(&figures))
}

pub fn session_name(agent_id: &str, session_id: Option<&str>) -> String {
    match session_id.filter(|session| !agent_id.starts_with(session)) {
        Some(session) => format!("{agent_id} {session}"),
        None => agent_id.into(),
    }
}

/// Where a session worked.
pub fn place(labels: &BTreeMap<String, String>) -> &str {
    labels.get("project").or(labels.get("team")).map_or("", String::as_str)
}

pub fn why_costly(Session { figures, .. }: &Session) -> String {
    let peak = tokens(figures.peak_tokens.unwrap_or_default());
    let missed = share(figures.cache_miss_usd, figures.cost_usd).filter(|share| *share >= 0.005);
    let missed = missed.map(|share| format!(", {} misses", percent(Some(share)))).unwrap_or_default();
    format!("{}, peak {peak}{missed}", counted(figures.llm_calls, "call"))
}

pub fn why_unhealthy(Session { figures, at_lowest, .. }: &Session) -> String {
    let signal = plain(at_lowest.limiting_signal.as_deref().unwrap_or("unhealthy"));
    match figures.overflows {
        0 => format!("{signal}, peak {}", tokens(figures.peak_tokens.unwrap_or_default())),
        refused => format!("{signal}, {} refused", counted(refused, "call")),
    }
}

/// Says how many calls the dollars leave out, if any.
pub fn unpriced(Document { summary, .. }: &Document) -> Option<String> {
    let calls = Some(summary.total.unpriced_calls).filter(|calls| *calls > 0)?;
    let models =
        summary.by.get("model").into_iter().flatten().filter(|model| model.figures.unpriced_calls > 0);
    let mut models = Vec::from_iter(models.map(|model| model.name.as_deref().unwrap_or("no model named")));
    if models.len() > 3 {
        models.splice(3.., ["others"]);
    }
    Some(format!("{} with no known price, not in the dollars: {}", counted(calls, "call"), models.join(", ")))
}

/// Each measure's name, its value as things went, its value under the policy, and the change.
pub fn compared(what_if: &Comparison) -> [[String; 4]; 4] {
    let row = |name: &str, of: fn(&Totals) -> f64, spell: &dyn Fn(&Totals) -> String| {
        let change = share(Some(of(&what_if.simulated)), Some(of(&what_if.actual)));
        let change = change.map(|ratio| format!("{:+.0}%", (ratio - 1.0) * 100.0)).unwrap_or_default();
        [name.into(), spell(&what_if.actual), spell(&what_if.simulated), change]
    };
    let number = |name, of: fn(&Totals) -> f64| row(name, of, &|totals| count(of(totals) as i64));
    let bill = |totals: &Totals| {
        let cost_usd = Some(totals.cost_usd).filter(|usd| *usd > 0.0 || totals.unpriced_calls == 0);
        cost(&Figures { cost_usd, unpriced_calls: totals.unpriced_calls.cast_signed(), ..Figures::default() })
    };
    [
        row("Bill", |totals| totals.cost_usd, &bill),
        number("Compactions", |totals| totals.compactions as f64),
        number("In mid-task", |totals| totals.mid_task_compactions as f64),
        number("Overflows", |totals| totals.overflows as f64),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_or_tiny_cost_is_never_shown_as_nothing() {
        let shown = [None, Some(0.0), Some(0.001), Some(12.345_6), Some(99.999), Some(1144.4)].map(dollars);
        assert_eq!(shown, ["unknown", "$0.00", "<$0.01", "$12.35", "$100", "$1,144"]);
    }
}
