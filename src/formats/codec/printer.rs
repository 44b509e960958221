//! Writes a report as the same JSON that serde_json does, but sooner: most of a report is field
//! names and our own words, which need no escaping.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::domain::event::{Cause, Kind, Outcome, Verdict};
use crate::domain::labels::Labels;
use crate::domain::report::*;
use crate::domain::units::{Timestamp, Tokens, nearest};

pub trait Print {
    fn print(&self, out: &mut Vec<u8>);
}

/// Those in brackets are left out when they are None. A field that isn't listed fails the build.
macro_rules! objects {
    ($($type:ident { $first:ident $($field:ident $(= $name:literal)?)* $([$($rare:ident)+])? })+) => {
        $(impl Print for $type {
            fn print(&self, out: &mut Vec<u8>) {
                let Self { $first, $($field,)* $($($rare,)+)? } = self;
                member(concat!("{\"", stringify!($first), "\":"), $first, out);
                $(member(key!($field $($name)?), $field, out);)*
                $($($rare.iter().for_each(|value| member(key!($rare), value, out));)+)?
                out.push(b'}');
            }
        })+
    };
}

macro_rules! key {
    ($field:ident) => {
        concat!(",\"", stringify!($field), "\":")
    };
    ($field:ident $name:literal) => {
        concat!(",\"", $name, "\":")
    };
}

objects! {
    Report {
        schema_version report_id sequence timestamp cause agent_id session_id agent_name parent_agent_id
        task_id trace_id labels policy health_score status limiting_signal model context window capacity
        quality patterns recommendations [error compaction result session]
    }
    AppliedPolicy { name mode revision }
    ModelSummary { name profile context_window window_source onset danger_zone }
    ContextSummary { tokens projected_tokens utilization calls_until_full generation last_call_id tokens_by_kind }
    WindowSummary { llm_calls tool_calls tool_errors tokens_added tokens_by_tool }
    Capacity { score retrieval_accuracy middle_content_risk hallucination_risk tool_call_burden session_length_risk }
    Quality { score density contamination_score freshness insufficient_context coverage }
    Patterns { score lost_in_middle poisoning distraction confusion clash looping = "loop" }
    Recommendation {
        id action signal priority bucket trigger attempt expires_at reason estimated_quality_gain
        [target_tokens evict chunk_ids tool]
    }
    Compaction { inferred recommendation_id delay_seconds predicted_gain tokens_freed actual_gain }
    RecommendationResult { recommendation_id result }
    SessionSummary {
        started_at outcome llm_calls tool_calls input_tokens cache_read_tokens cache_write_tokens
        output_tokens peak_tokens lowest_score compactions overflows
    }
}

/// Inlined, so that copying the key takes a few moves and no call.
#[inline(always)]
fn member(key: &str, value: &impl Print, out: &mut Vec<u8>) {
    out.extend_from_slice(key.as_bytes());
    value.print(out);
}

fn quoted(text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    out.extend_from_slice(text);
    out.push(b'"');
}

fn listed<T>(
    brackets: &[u8; 2],
    items: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    print: fn(T, &mut Vec<u8>),
) {
    out.push(brackets[0]);
    for item in items {
        print(item, out);
        out.push(b',');
    }
    out.pop_if(|last| *last == b',');
    out.push(brackets[1]);
}

fn entry((key, value): (&(impl Print + ?Sized), &(impl Print + ?Sized)), out: &mut Vec<u8>) {
    key.print(out);
    out.push(b':');
    value.print(out);
}

macro_rules! printed {
    ($($($type:ty),+: |$value:ident, $out:ident| $body:expr;)+) => {
        $($(impl Print for $type {
            fn print(&self, $out: &mut Vec<u8>) {
                let $value = self;
                $body
            }
        })+)+
    };
}

printed! {
    Accuracy, Action, Bucket, Cause, Kind, Level, Mode, Outcome, Priority, Signal, Status, Verdict, WindowSource:
        |word, out| quoted(word.as_str().as_bytes(), out);
    u8, u32, i32, i64: |number, out| out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes());
    bool: |flag, out| out.extend_from_slice(if *flag { b"true" } else { b"false" });
    Tokens: |tokens, out| i64::from(*tokens).print(out);
    Timestamp: |time, out| quoted(&time.printed(), out);
    String: |text, out| text.as_str().print(out);
    Labels: |labels, out| listed(b"{}", labels.iter(), out, entry);
    Vec<Recommendation>, Arc<[String]>: |list, out| listed(b"[]", list.iter(), out, Print::print);
    BTreeMap<Kind, Tokens>, BTreeMap<String, Tokens>: |map, out| listed(b"{}", map.iter(), out, entry);
}

impl Print for f64 {
    fn print(&self, out: &mut Vec<u8>) {
        // Nearly all have been rounded to four places or fewer, and then those digits are the shortest.
        let scaled = nearest(self * 1e4);
        if !(0..1_000_000_000).contains(&scaled) || (scaled as f64 / 1e4).to_bits() != self.to_bits() {
            return serde_json::to_writer(out, self).expect("a vector takes any number");
        }
        let (whole, part) = (scaled as u32 / 10_000, scaled as u32 % 10_000);
        whole.print(out);
        out.push(b'.');
        out.extend_from_slice(&[1000, 100, 10, 1].map(|unit| b'0' + (part / unit % 10) as u8));
        out.truncate(out.len() - [10, 100, 1000].iter().filter(|unit| part % **unit == 0).count());
    }
}

impl Print for str {
    fn print(&self, out: &mut Vec<u8>) {
        match is_plain_json(self) {
            true => quoted(self.as_bytes(), out),
            false => serde_json::to_writer(out, self).expect("a vector takes any text"),
        }
    }
}

impl<T: Print> Print for Option<T> {
    #[inline]
    fn print(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.print(out),
            None => out.extend_from_slice(b"null"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn assert_printed_alike(value: impl Print + serde::Serialize) {
        let mut out = Vec::new();
        value.print(&mut out);
        assert_eq!(String::from_utf8(out).unwrap(), serde_json::to_string(&value).unwrap());
    }

    #[test]
    fn rounded_numbers_are_printed_as_serde_json_would() {
        let edges = [-0.0, 99_999.999_9, 100_000.0, 1e-5, 1e300, f64::INFINITY, f64::NAN];
        (-100..=30_000).map(|count| f64::from(count) / 1e4).chain(edges).for_each(assert_printed_alike);
    }

    #[test]
    fn a_character_is_escaped_wherever_it_stands() {
        for (length, at) in (1..50).flat_map(|length| (0..length).map(move |at| (length, at))) {
            for odd in ['"', '\\', '\0', '\u{1f}', ' ', '\u{7f}', 'é'] {
                assert_printed_alike(String::from_iter((0..length).map(|n| if n == at { odd } else { 'a' })));
            }
        }
    }

    proptest! {
        #[test]
        fn any_number_is_printed_as_serde_json_would(any: f64, count in 0..2_000_000_000) {
            assert_printed_alike(any);
            assert_printed_alike(f64::from(count) / 1e4);
        }
    }
}
