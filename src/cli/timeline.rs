//! Reports, for people.

use std::collections::HashSet;
use std::io::{self, Write};

use super::Format;
use crate::domain::report::Report;
use crate::formats::codec::json;

pub struct Timeline {
    format: Format,
    /// Sessions take turns, so each line names its agent.
    interleaved: bool,
    current: Option<(String, Option<String>)>,
    sessions: HashSet<(String, Option<String>)>,
    reports: usize,
    triggers: usize,
}

impl Timeline {
    pub fn by_session(format: Format) -> Self {
        Self { format, interleaved: false, current: None, sessions: HashSet::new(), reports: 0, triggers: 0 }
    }

    pub fn of_fleet(format: Format) -> Self {
        Self { interleaved: true, ..Self::by_session(format) }
    }

    pub fn show(&mut self, report: &Report, out: &mut impl Write) -> io::Result<()> {
        if self.format == Format::Json {
            return writeln!(out, "{}", json::print(report));
        }
        let (time, context) = (report.timestamp.to_string(), &report.context);
        let (day, time) = (&time[..10], &time[11..19]);
        let agent =
            if self.interleaved { format!("{:<16} ", printable(&report.agent_id)) } else { String::new() };
        if !self.interleaved {
            self.heading(report, day, out)?;
        }
        let line = format!(
            "{time}  {agent}{:<14} {:>9} {:>4.0}%  {:>9}  {:>5.1} {:<8}  {}",
            report.cause,
            context.tokens,
            context.utilization * 100.0,
            context.projected_tokens,
            report.health_score,
            report.status,
            report.limiting_signal.map_or("", |signal| signal.as_str()),
        );
        if self.interleaved && self.reports == 0 {
            writeln!(out, "time      {:<16} {COLUMNS}", "agent")?;
        }
        writeln!(out, "{}", line.trim_end())?;
        self.reports += 1;
        self.triggers += report.triggers().count();
        remarks(report).iter().try_for_each(|remark| writeln!(out, "          {}", printable(remark)))
    }

    fn heading(&mut self, report: &Report, day: &str, out: &mut impl Write) -> io::Result<()> {
        let session = (report.agent_id.clone(), report.session_id.clone());
        if self.current.as_ref() == Some(&session) {
            return Ok(());
        }
        let gap = if self.current.replace(session.clone()).is_some() { "\n" } else { "" };
        let title = printable(&session_title(report));
        if !self.sessions.insert(session) {
            return writeln!(out, "{gap}{title}, continued");
        }
        let (model, name) =
            (&report.model, printable(report.model.name.as_deref().unwrap_or("unknown model")));
        let limit = model
            .limit_source
            .map(|source| format!(", limit {} ({source})", model.limit()))
            .unwrap_or_default();
        writeln!(
            out,
            "{gap}{title}: {name}, window {} ({}){limit}, {day} UTC",
            model.context_window, model.window_source
        )?;
        writeln!(out, "time      {COLUMNS}")
    }

    pub fn sum_up(&self, out: &mut impl Write) -> io::Result<()> {
        if self.format == Format::Json {
            return Ok(());
        }
        let gap = if self.reports > 0 { "\n" } else { "" };
        writeln!(
            out,
            "{gap}Sessions: {}. Reports: {}. Triggers: {}.",
            self.sessions.len(),
            self.reports,
            self.triggers
        )
    }
}

const COLUMNS: &str = "event             tokens  full  next call  score status    limited by";

pub fn session_title(report: &Report) -> String {
    match report.session_id.as_ref().filter(|session| **session != report.agent_id) {
        Some(session) => format!("{}, session {session}", report.agent_id),
        None => report.agent_id.clone(),
    }
}

fn remarks(report: &Report) -> Vec<String> {
    let failure = report.error.iter().map(|error| format!("the call failed: {error}"));
    let compaction = report.compaction.iter().map(|done| {
        let how = if done.inferred { "a compaction was inferred" } else { "compacted" };
        format!("{how}: {} tokens freed, score {:+.1}", done.tokens_freed, done.actual_gain)
    });
    let triggers = report.triggers().map(|advice| {
        let evict =
            advice.evict.as_ref().map(|ids| format!(" Chunks to drop: {}.", ids.len())).unwrap_or_default();
        let (action, priority, gain) = (advice.action, advice.priority, advice.estimated_quality_gain);
        format!("=> {action} ({priority}, {}, {gain:+.1}): {}{evict}", advice.signal, advice.reason)
    });
    let ending = report.session.iter().map(|session| {
        format!(
            "closed after {} calls: peak {} tokens, lowest score {:.1}",
            session.llm_calls, session.peak_tokens, session.lowest_score
        )
    });
    failure.chain(compaction).chain(triggers).chain(ending).collect()
}

/// Ids are users' text, and mustn't steer the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { safe.extend(letter.escape_default()) } else { safe.push(letter) }
    }
    safe
}
