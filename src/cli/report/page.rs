//! The summary as one page, which needs no script, other file or network.

use super::html::Html;
use super::{Document, charts, words};
use crate::domain::report::Status;
use crate::store::summary::{Group, Session, Summary, Tool};

const GROUPS: usize = 10;

pub fn print(document: &Document) -> String {
    let summary = &document.summary;
    let title = Html::new("title", format!("Agent report {}", words::span(&summary.total)));
    let content =
        if summary.total.sessions == 0 { Html::new("p", words::NOTHING) } else { content(document) };
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         {title}\n<style>\n{}</style>\n<main>{content}</main>\n</html>\n",
        include_str!("page.css")
    )
}

fn content(document: &Document) -> Html {
    let summary = &document.summary;
    let days = summary.by.get("day").map_or(&[][..], Vec::as_slice);
    let breakdowns = summary
        .by
        .iter()
        .filter(|(by, groups)| *by != "day" && groups.iter().any(|group| group.name.is_some()));
    let cards = [
        card("Over time", charts::over_time(days, &summary.total)),
        savings(document),
        context(summary),
        tools("Tools", &summary.tools),
        misses(summary),
        tools("MCP servers", &summary.mcp_servers),
        breakdowns.map(|(by, groups)| breakdown(by, groups)).collect(),
        costliest(summary),
        worst(summary),
        forced(summary),
    ];
    let footer = "Made by rotwatch. Times are UTC. Costs are at list prices, unless the sender or the settings gave others.";
    [
        Html::new("h1", "What the agents cost, and how they fared"),
        Html::new("p.note", words::span(&summary.total)),
        words::unpriced(document).map(|text| Html::new("p.notice", text)).unwrap_or_default(),
        tiles(summary),
        what_if(document),
        Html::new("div.cards", cards),
        Html::new("p.note", footer),
    ]
    .into()
}

fn tiles(summary: &Summary) -> Html {
    let total = &summary.total;
    let tile = |name: &str, figure: String, note: String| {
        Html::new("div.tile", [name.into(), Html::new("b", figure), Html::new("small", note)])
    };
    let missed = match words::share(total.cache_miss_usd, total.cost_usd) {
        None => words::counted(total.cache_misses, "call"),
        share => format!("{} of the cost", words::percent(share)),
    };
    let cached = words::share(Some(total.cache_read_tokens as f64), Some(total.input_tokens as f64));
    let tiles = [
        tile(
            "Cost",
            words::cost(total),
            format!(
                "{} in {}",
                words::counted(total.llm_calls, "call"),
                words::counted(total.sessions, "session")
            ),
        ),
        tile("Cache misses", words::dollars(total.cost_usd.and(total.cache_miss_usd)), missed),
        tile(
            "Prompt tokens",
            words::tokens(total.input_tokens),
            format!("{} read from the cache", words::percent(cached.or(Some(0.0)))),
        ),
        tile(
            "Forced in mid-task",
            words::count(summary.forced_compactions),
            format!(
                "of {}; {}",
                words::counted(total.compactions, "compaction"),
                words::counted(total.overflows, "overflow")
            ),
        ),
    ];
    Html::new("div.tiles", tiles)
}

fn card(title: &str, content: impl Into<Html>) -> Html {
    Html::new("section", [Html::new("h2", title), content.into()])
}

/// A card with a table, or nothing if there are no rows. A row is a name and then figures.
fn table<const N: usize>(
    title: &str,
    note: &str,
    columns: [&str; N],
    rows: impl Iterator<Item = (Html, [Html; N])>,
) -> Html {
    let row = |tag, name, cells: [Html; N]| {
        Html::new("tr", Html::from_iter([name].into_iter().chain(cells).map(|cell| Html::new(tag, cell))))
    };
    let rows = Vec::from_iter(rows.map(|(name, cells)| row("td", name, cells)));
    if rows.is_empty() {
        return Html::default();
    }
    let table =
        Html::new("table", [row("th", Html::default(), columns.map(Html::from)), Html::from_iter(rows)]);
    card(title, [table, if note.is_empty() { Html::default() } else { Html::new("p.note", note) }])
}

fn with_bar(name: &str, share: Option<f64>, missed: Option<f64>) -> Html {
    [name.into(), charts::bar(share, missed)].into()
}

fn with_note(name: impl Into<Html>, note: &str) -> Html {
    [name.into(), Html::new("small", note)].into()
}

fn savings(Document { summary, savings, .. }: &Document) -> Html {
    let rows = savings.iter().map(|saving| {
        let usd = Some(saving.saving_usd);
        let share = words::percent(words::share(usd, summary.total.cost_usd));
        (
            with_note(saving.change.as_str(), &saving.basis),
            [Html::new("b.saving", words::dollars(usd)), share.into()],
        )
    });
    table(
        "What would save most",
        "These estimates overlap, so they don't add up.",
        ["Saves", "Of cost"],
        rows,
    )
}

fn what_if(document: &Document) -> Html {
    let rows = document.what_if.iter().flat_map(words::compared);
    let rows = rows.map(|[name, figures @ ..]| (name.into(), figures.map(Html::from)));
    let note = "A simulation: the same work and pauses, with compactions where the policy advises them.";
    table("If agents obeyed the policy", note, ["Actual", "Simulated", "Change"], rows)
}

fn misses(summary: &Summary) -> Html {
    let rows = summary.cache_miss_causes.iter().map(|miss| {
        let cause = match miss.cause.as_str() {
            "idle" => "The cache expired during a pause",
            "model_changed" => "The model changed",
            "prefix_changed" => "An earlier part of the prompt changed",
            other => other,
        };
        let name = with_bar(cause, words::share(miss.cost_usd, summary.total.cache_miss_usd), Some(1.0));
        (name, [words::dollars(miss.cost_usd), words::count(miss.calls)].map(Html::from))
    });
    table("Why the cache missed", "A miss costs what a hit would have saved.", ["Cost", "Calls"], rows)
}

fn context(summary: &Summary) -> Html {
    let most = summary.context.first().map(|part| part.share);
    let rows = summary.context.iter().filter(|part| part.share >= 0.005).map(|part| {
        let name = with_bar(&words::kind(&part.kind), words::share(Some(part.share), most), None);
        (name, [words::percent(Some(part.share)).into()])
    });
    table("What fills the contexts", "", ["Share"], rows)
}

fn breakdown(by: &str, groups: &[Group]) -> Html {
    let most = groups.first().and_then(|group| group.figures.cost_usd);
    let (shown, rest) = groups.split_at(groups.len().min(GROUPS));
    let rows = shown.iter().map(|group| {
        let figures = &group.figures;
        let missed = words::share(figures.cache_miss_usd, figures.cost_usd);
        let name = with_bar(words::group_name(group), words::share(figures.cost_usd, most), missed);
        (name, [words::cost(figures), words::percent(missed), words::count(figures.sessions)].map(Html::from))
    });
    let note = if rest.is_empty() { String::new() } else { format!("And {}.", words::rest(rest)) };
    table(&format!("By {by}"), &note, ["Cost", "Misses", "Sessions"], rows)
}

fn tools(title: &str, tools: &[Tool]) -> Html {
    let most = tools.first().and_then(|tool| tool.cost_usd);
    let rows = tools.iter().map(|tool| {
        let name = with_bar(&tool.name, words::share(tool.cost_usd, most), None);
        (name, [words::dollars(tool.cost_usd), words::tokens(tool.tokens)].map(Html::from))
    });
    table(title, "The cost counts every call that carried the output.", ["Cost", "Tokens"], rows)
}

/// Where and when it was, above its id and `why`.
fn session(id: String, place: &str, when: &str, why: &str) -> Html {
    let heading = [Html::new("b", place), Html::new("time", when)];
    [heading.into(), Html::new("small", why), Html::new("small.id", id)].into()
}

fn listed(listed: &Session, when: &str, why: &str) -> Html {
    let id = words::session_name(&listed.agent_id, listed.session_id.as_deref());
    let why = listed.at_lowest.model.as_ref().map_or(why.into(), |model| format!("{why}, on {model}"));
    session(id, words::place(&listed.at_lowest.labels), when, &why)
}

fn costliest(summary: &Summary) -> Html {
    let rows = summary.costliest_sessions.iter().filter(|session| session.figures.cost_usd.is_some()).map(
        |session| {
            (
                listed(session, &words::span(&session.figures), &words::why_costly(session)),
                [words::cost(&session.figures).into()],
            )
        },
    );
    table("Costliest sessions", "", ["Cost"], rows)
}

fn worst(summary: &Summary) -> Html {
    let rows = summary.worst_sessions.iter().map(|session| {
        let score = session.figures.lowest_score;
        let status = Status::of(score.unwrap_or_default()).to_string();
        let badge = Html::with("b", &[("class", status.clone())], words::score(score));
        let name =
            listed(session, &words::minute(session.at_lowest.lowest_at), &words::why_unhealthy(session));
        (name, [with_note(badge, &status)])
    });
    table(
        "Worst sessions",
        "A score is out of 100. It measures the risk in a context, and not the outcome.",
        ["Lowest score"],
        rows,
    )
}

fn forced(summary: &Summary) -> Html {
    let latest = &summary.latest_forced_compactions;
    let rows = latest.iter().map(|forced| {
        let id = words::session_name(&forced.agent_id, forced.session_id.as_deref());
        let name = session(id, words::place(&forced.labels), &words::minute(forced.timestamp), "");
        (name, [words::tokens(forced.tokens_freed).into()])
    });
    let note = format!("The latest {} of {}.", latest.len(), words::count(summary.forced_compactions));
    table("Compactions forced in mid-task", &note, ["Tokens dropped"], rows)
}
