//! The summary on one terminal screen.

use super::{Document, words};
use crate::cli::timeline::printable;
use crate::store::summary::{Session, Summary, Tool};

const WIDTH: usize = 80;
const GROUPS: usize = 4;
const ROWS: usize = 3;

/// With `by`, that table is shown whole.
pub fn print(document: &Document, by: Option<&str>) -> String {
    let summary = &document.summary;
    if summary.total.sessions == 0 {
        return format!("{}\n", words::NOTHING);
    }
    let parts = [
        headline(document),
        groups(summary, by),
        tools(summary),
        sessions(summary),
        savings(document),
        what_if(document),
    ];
    let parts = parts.iter().filter(|lines| !lines.is_empty());
    let paragraph = |lines: &Vec<String>| {
        lines.iter().map(|line| fit(line, WIDTH).trim_end().to_owned() + "\n").collect()
    };
    parts.map(paragraph).collect::<Vec<String>>().join("\n")
}

/// Makes users' text safe, and pads or cuts it to `width`.
fn fit(text: &str, width: usize) -> String {
    let text = printable(text);
    if text.chars().count() <= width {
        format!("{text:<width$}")
    } else {
        format!("{text:.0$}…", width - 1)
    }
}

/// As many of `items` as fit on a line after `title`.
fn listing(title: &str, mut items: impl Iterator<Item = String>) -> Option<String> {
    let mut line = format!("{title} {}", items.next()?);
    for item in items {
        if line.len() + item.len() + 2 > WIDTH {
            break;
        }
        line = format!("{line}, {item}");
    }
    Some(line)
}

fn headline(document: &Document) -> Vec<String> {
    let Summary { total, cache_miss_causes, context, forced_compactions, .. } = &document.summary;
    let (calls, sessions) =
        (words::counted(total.llm_calls, "call"), words::counted(total.sessions, "session"));
    let cost = total.cost_usd.map_or("Unknown cost".into(), |_| words::cost(total));
    let share = words::share(total.cache_miss_usd, total.cost_usd);
    let share = share.map(|share| format!(" ({})", words::percent(Some(share)))).unwrap_or_default();
    let causes = cache_miss_causes
        .iter()
        .map(|miss| format!("{} {}", words::plain(&miss.cause), words::dollars(miss.cost_usd)));
    let kinds = context
        .iter()
        .map(|part| format!("{} {}", words::kind(&part.kind), words::percent(Some(part.share))));
    let compactions = format!(
        "Compactions   {}, of which {} forced in mid-task; {} refused as too long",
        words::count(total.compactions),
        words::count(*forced_compactions),
        words::counted(total.overflows, "call"),
    );
    let lines = [
        Some(format!("{cost} for {calls} in {sessions}, {} UTC", words::span(total))),
        words::unpriced(document),
        listing(&format!("Cache misses  {}{share}:", words::dollars(total.cache_miss_usd)), causes),
        listing("Contexts hold", kinds),
        Some(compactions),
    ];
    lines.into_iter().flatten().collect()
}

fn groups(summary: &Summary, by: Option<&str>) -> Vec<String> {
    let divides = |name: &&str| summary.by.get(*name).is_some_and(|groups| groups.len() > 1);
    let name = by.or(["team", "project"].into_iter().find(divides)).unwrap_or("model");
    let groups = summary.by.get(name).map_or(&[][..], Vec::as_slice);
    let (shown, rest) =
        groups.split_at(if by.is_some() || groups.len() <= GROUPS + 1 { groups.len() } else { GROUPS });
    let row = |name: &str, [cost, share, misses, sessions, calls, lowest]: [&str; 6]| {
        format!("{} {cost:>9} {share:>5} {misses:>9} {sessions:>8} {calls:>10} {lowest:>6}", fit(name, 27))
    };
    let mut lines =
        vec![row(&format!("By {name}"), ["cost", "share", "misses", "sessions", "calls", "lowest"])];
    for group in shown {
        let figures = &group.figures;
        let cells = [
            &words::cost(figures),
            &words::percent(words::share(figures.cost_usd, summary.total.cost_usd)),
            &words::dollars(figures.cost_usd.and(figures.cache_miss_usd)),
            &words::count(figures.sessions),
            &words::count(figures.llm_calls),
            &words::score(figures.lowest_score),
        ];
        lines.push(row(&format!("  {}", words::group_name(group)), cells.map(String::as_str)));
    }
    lines.extend((!rest.is_empty()).then(|| format!("  and {}", words::rest(rest))));
    lines
}

/// Tools on the left, and MCP servers on the right.
fn tools(summary: &Summary) -> Vec<String> {
    let column = |title: &str, tools: &[Tool]| {
        let row = |name: &str, cost: &str, tokens: &str| format!("{} {cost:>9} {tokens:>8}", fit(name, 20));
        let rows = tools.iter().take(ROWS).map(|tool| {
            row(&format!("  {}", tool.name), &words::dollars(tool.cost_usd), &words::tokens(tool.tokens))
        });
        let heading = (!tools.is_empty()).then(|| row(title, "carrying", "returned"));
        Vec::from_iter(heading.into_iter().chain(rows))
    };
    let mut servers = column("MCP servers", &summary.mcp_servers).into_iter();
    let tools = column("Tools", &summary.tools).into_iter();
    tools.map(|tool| format!("{tool}  {}", servers.next().unwrap_or_default())).collect()
}

fn sessions(summary: &Summary) -> Vec<String> {
    let row = |name: String, place: &str, figure: String, when: String| {
        format!("  {} {} {figure:>7} {when}", fit(&name, 12), fit(place, 10))
    };
    let of = |session: &Session, figure, when| {
        let name = words::session_name(&session.agent_id, session.session_id.as_deref());
        row(name, words::place(&session.at_lowest.labels), figure, when)
    };
    let costliest = summary.costliest_sessions.iter().filter(|session| session.figures.cost_usd.is_some());
    let costliest = costliest.take(ROWS).map(|session| {
        let began = session.figures.first_at.map(words::day).unwrap_or_default();
        of(session, words::cost(&session.figures), format!("{began} {}", words::why_costly(session)))
    });
    let worst = summary.worst_sessions.iter().take(ROWS).map(|session| {
        let when =
            format!("{} {}", words::minute(session.at_lowest.lowest_at), words::why_unhealthy(session));
        of(session, words::score(session.figures.lowest_score), when)
    });
    let forced = summary.latest_forced_compactions.iter().take(ROWS).map(|forced| {
        let name = words::session_name(&forced.agent_id, forced.session_id.as_deref());
        row(
            name,
            words::place(&forced.labels),
            words::tokens(forced.tokens_freed),
            words::minute(forced.timestamp),
        )
    });
    [
        titled("Costliest sessions", costliest),
        titled("Worst sessions, by lowest score", worst),
        titled("Latest compactions forced in mid-task, with the tokens dropped", forced),
    ]
    .concat()
}

fn savings(document: &Document) -> Vec<String> {
    let rows = document
        .savings
        .iter()
        .map(|saving| format!("  {:>7}  {}", words::dollars(Some(saving.saving_usd)), saving.change));
    titled("What would save most (estimates, which overlap)", rows)
}

fn what_if(document: &Document) -> Vec<String> {
    let rows = document.what_if.iter().flat_map(words::compared);
    let rows = rows.map(|[name, actual, simulated, change]| {
        format!("  {name:<25} {actual:>9} {simulated:>9} {change:>6}")
    });
    titled(&format!("{:<27} {:>9} {:>9}", "If agents obeyed the policy", "actual", "simulated"), rows)
}

/// Nothing, if there are no rows.
fn titled(title: &str, rows: impl Iterator<Item = String>) -> Vec<String> {
    let rows = Vec::from_iter(rows);
    if rows.is_empty() { rows } else { [vec![title.into()], rows].concat() }
}
