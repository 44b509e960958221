//! Query parameters: how each is described, and how it is read.

use jiff::{SignedDuration, Span, SpanRelativeTo};
use utoipa::openapi::path::{self, ParameterBuilder, ParameterIn};
use utoipa::openapi::{ObjectBuilder, Type};

use crate::domain::limits;
use crate::domain::units::Timestamp;
use crate::observe::clock;
use crate::store::Selection;

const MOST_ROWS: usize = 1000;

pub struct Parameter {
    name: &'static str,
    about: &'static str,
    shape: Shape,
    read: fn(&mut Selection, String) -> Result<(), String>,
}

#[derive(PartialEq)]
enum Shape {
    Text,
    /// May be given more than once.
    List,
    Count,
}

impl Parameter {
    pub fn describe(&self) -> path::Parameter {
        let parameter = ParameterBuilder::new().name(self.name).parameter_in(ParameterIn::Query);
        let of = |kind| ObjectBuilder::new().schema_type(kind);
        let parameter = match self.shape {
            Shape::Text => parameter.schema(Some(of(Type::String))),
            Shape::List => parameter.schema(Some(utoipa::openapi::Array::new(of(Type::String)))),
            Shape::Count => {
                parameter.schema(Some(of(Type::Integer).minimum(Some(1)).maximum(Some(MOST_ROWS))))
            }
        };
        parameter.description(Some(self.about)).build()
    }
}

/// A parameter that sets the field of its name: to its text, or to what `read` makes of that.
macro_rules! parameter {
    ($name:ident, $about:literal) => {
        parameter!($name, $about, Text, |text| Ok::<_, String>(Some(text)))
    };
    ($name:ident, $about:literal, $shape:ident, $read:expr) => {
        Parameter {
            name: stringify!($name),
            about: $about,
            shape: Shape::$shape,
            read: |selection, text| $read(text).map(|value| selection.$name = value),
        }
    };
}

pub const IDS: &[Parameter] = &[
    parameter!(agent_id, "Only this agent. It overrides an id in the path, where `.` and `..` can't go."),
    parameter!(session_id, "Only this session. Empty for events that named none."),
];

pub const FILTERS: &[Parameter] = &[
    parameter!(agent_name, "Only agents of this kind."),
    parameter!(model, "Only this model, as its events spell it."),
    parameter!(search, "Part of an agent's id or name, or of a session's id. ASCII case is ignored."),
    Parameter {
        name: "label",
        about: "`key=value`. Repeat it to require more.",
        shape: Shape::List,
        read: label,
    },
];

pub const PARENT: &[Parameter] = &[
    parameter!(parent_agent_id, "Only this agent's sub-agents."),
    parameter!(parent_session_id, "With `parent_agent_id`, only the sub-agents of this session."),
];

pub const STATE: &[Parameter] = &[parameter!(
    state,
    "`live` (the default): not ended, and seen in the last 15 minutes or since `since`. Or `idle`, `ended` or `all`.",
    Text,
    word
)];

pub const RANKING: &[Parameter] = &[
    Parameter {
        name: "status",
        about: "`healthy`, `warning`, `degraded` or `critical`. Repeat it, or use commas, to allow more.",
        shape: Shape::List,
        read: status,
    },
    parameter!(
        sort,
        "`health_score` (the default) or `lowest_score`, the lowest first. Or `cost_usd`, `cache_miss_usd` or `seen_at`, the highest first.",
        Text,
        word
    ),
];

pub const TRIGGER_ORDER: &[Parameter] = &[Parameter {
    name: "sort",
    about: "`recorded_at` (the default) for arrival, or `timestamp` for event time.",
    shape: Shape::Text,
    read: |selection, text| word(text).map(|sort| selection.trigger_sort = sort),
}];

pub const GROUPING: &[Parameter] = &[parameter!(
    by,
    "`model` (the default), `agent_name`, or `label:KEY`, such as `label:team`.",
    Text,
    word
)];

pub const GROUP_LIMIT: &[Parameter] =
    &[parameter!(limit, "The most groups. The default is 100.", Count, limit)];

pub const SAMPLING: &[Parameter] = &[parameter!(
    sample,
    "Only about this share of the sessions, such as `0.1`, and always the same ones.",
    Text,
    share
)];

pub const TIME_RANGE: &[Parameter] = &[
    parameter!(
        since,
        "From this time: RFC 3339, a date in UTC, epoch seconds or milliseconds, or an age such as `15m`.",
        Text,
        optional_time
    ),
    parameter!(until, "Before this time, written as `since` is.", Text, optional_time),
];

pub const PAGING: &[Parameter] = &[
    parameter!(limit, "The most rows on a page. The default is 100.", Count, limit),
    parameter!(cursor, "The `next_cursor` of the page before."),
];

/// An unknown name is an error, or a misspelled filter would pass for one that matched everything.
pub fn read(given: Vec<(String, String)>, known: &[&Parameter]) -> Result<Selection, String> {
    let (mut selection, mut seen) = (Selection::default(), Vec::new());
    for (name, text) in given {
        let Some(parameter) = known.iter().find(|parameter| parameter.name == name) else {
            let names = Vec::from_iter(known.iter().map(|parameter| parameter.name));
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            return Err(format!("there is no parameter {name:?}; this route takes {names}"));
        };
        if parameter.shape != Shape::List && seen.contains(&name) {
            return Err(format!("{name}: give it only once"));
        }
        (parameter.read)(&mut selection, text).map_err(|why| format!("{name}: {why}"))?;
        seen.push(name);
    }
    if selection.since.zip(selection.until).is_some_and(|(since, until)| since > until) {
        return Err("since: expected a time before until".into());
    }
    Ok(selection)
}

fn label(selection: &mut Selection, pair: String) -> Result<(), String> {
    if selection.labels.len() == limits::LABELS {
        return Err(format!("give at most {}", limits::LABELS));
    }
    selection.labels.push(label_pair(&pair)?);
    Ok(())
}

pub fn label_pair(text: &str) -> Result<String, String> {
    let (key, value) = text.split_once('=').ok_or("expected key=value, such as team=search")?;
    Ok(format!("{}={}", key.trim_matches(' '), value.trim_matches(' ')))
}

fn share(text: String) -> Result<Option<f64>, String> {
    let share = text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0);
    share.map(Some).ok_or_else(|| "expected a number above 0 and at most 1".into())
}

fn word<T: std::str::FromStr<Err = String>>(text: String) -> Result<T, String> {
    text.trim().parse()
}

fn status(selection: &mut Selection, names: String) -> Result<(), String> {
    names.split(',').try_for_each(|word| word.trim().parse().map(|status| selection.statuses.push(status)))
}

fn limit(text: String) -> Result<Option<usize>, String> {
    let limit = text.parse().ok().filter(|limit| (1..=MOST_ROWS).contains(limit));
    limit.map(Some).ok_or_else(|| format!("expected a number from 1 to {MOST_ROWS}"))
}

fn optional_time(text: String) -> Result<Option<Timestamp>, String> {
    time(&text).map(Some).map_err(|why| format!("{why}. A + is %2B in a URL"))
}

pub fn time(text: &str) -> Result<Timestamp, String> {
    let age = text.parse::<Span>().and_then(|age| age.to_duration(SpanRelativeTo::days_are_24_hours()));
    match age.ok().filter(|age| *age >= SignedDuration::ZERO) {
        Some(age) => Ok(Timestamp((clock::now().0 - age.as_millis() as i64).max(0))),
        None => {
            let time = format!("{text}T00:00:00Z").parse().or_else(|_| text.parse());
            time.map_err(|why| format!("{why}; or a date such as 2026-03-01, or an age such as 15m"))
        }
    }
}
