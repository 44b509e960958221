//! The page's charts. They are boxes and not pictures, so their text keeps its size on a phone.

use super::html::Html;
use super::words;
use crate::domain::units::Timestamp;
use crate::store::summary::{Figures, Group};

const DAY_MILLIS: i64 = 86_400_000;
/// Past this many days, a column is a whole number of weeks.
const MOST_COLUMNS: i64 = 70;

fn sized(tag: &'static str, side: &str, share: f64, content: impl Into<Html>) -> Html {
    Html::with(tag, &[("style", format!("{side}:{:.1}%", share.clamp(0.0, 1.0) * 100.0))], content)
}

/// A bar of `share` of the full width, of which the part `missed` is in the colour of cache misses.
pub fn bar(share: Option<f64>, missed: Option<f64>) -> Html {
    let missed = sized("i.missed", "width", missed.unwrap_or_default(), "");
    Html::new("span.bar", sized("i", "width", share.unwrap_or_default(), missed))
}

#[derive(Clone, Default)]
struct Column {
    value: f64,
    missed: f64,
}

/// The cost of each day, or its calls if no price is known.
pub fn over_time(days: &[Group], total: &Figures) -> Html {
    let day = |figures: &Figures| figures.first_at.unwrap_or_default().0 / DAY_MILLIS;
    let (first, last) = (day(total), total.last_at.unwrap_or_default().0 / DAY_MILLIS);
    let step = if last - first < MOST_COLUMNS { 1 } else { 7 * ((last - first) / (7 * MOST_COLUMNS) + 1) };
    let is_priced = total.cost_usd.is_some();
    let spell = |value: f64| {
        if is_priced { words::dollars(Some(value)).replace(".00", "") } else { value.to_string() }
    };
    let date = |day: i64| words::day(Timestamp(day * DAY_MILLIS));

    let mut columns = vec![Column::default(); ((last - first) / step + 1) as usize];
    for Group { figures, .. } in days {
        // A daemon may have taken more between two of the queries.
        let Some(column) = columns.get_mut(((day(figures) - first) / step) as usize) else { continue };
        column.value +=
            if is_priced { figures.cost_usd.unwrap_or_default() } else { figures.llm_calls as f64 };
        column.missed += figures.cache_miss_usd.unwrap_or_default();
    }
    let top = round_up(columns.iter().map(|column| column.value).fold(0.0, f64::max).max(if is_priced {
        0.02
    } else {
        2.0
    }));
    let columns = columns.iter().zip((first..).step_by(step as usize)).map(|(column, start)| {
        let missed = sized(
            "i.missed",
            "height",
            words::share(Some(column.missed), Some(column.value)).unwrap_or_default(),
            "",
        );
        let title = format!("{}: {}", date(start), spell(column.value));
        Html::with("span", &[("title", title)], sized("i", "height", column.value / top, missed))
    });
    let labels =
        |labels: Vec<String>| Html::from_iter(labels.into_iter().map(|label| Html::new("span", label)));
    let mut dates = vec![date(first), date(last)];
    dates.dedup();
    let period = if step == 1 { "day".into() } else { format!("span of {step} days") };
    let legend = match is_priced {
        true => [
            Html::new("span.key", format!("Cost of each {period}")),
            Html::new("span.key.missed", "of which cache misses"),
        ]
        .into(),
        false => Html::new("span.key", format!("Calls in each {period}")),
    };
    let chart = [
        Html::new("div.scale", labels(vec![spell(top), spell(top / 2.0), "0".into()])),
        Html::new("div.columns", Html::from_iter(columns)),
        Html::new("div.dates", labels(dates)),
    ];
    [Html::new("p.note", legend), Html::new("div.chart", chart)].into()
}

/// To the next whole multiple of a power of ten.
fn round_up(value: f64) -> f64 {
    let unit = 10_f64.powf(value.log10().floor());
    (value / unit).ceil() * unit
}
