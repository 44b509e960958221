//! The Claude Code hook. It scores the transcript afresh each time, and remembers only what it has said.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::timeline::printable;
use crate::domain::event::Event;
use crate::domain::limits;
use crate::domain::report::{Action, Mode, Priority, Recommendation, Report, Signal};
use crate::domain::units::{Tokens, hash};
use crate::formats::codec::json;
use crate::formats::files;
use crate::formats::item::Item;
use crate::formats::reader::Reader;
use crate::formats::transcripts::FIXED_TIME;
use crate::scoring::engine::{Applied, Engine, Rules};

/// The events whose output reaches the model. At any other, advice would be used up unheard.
const HEARD: &[&str] = &["PostToolUse", "PostToolUseFailure", "PreToolUse", "UserPromptSubmit"];
const MOST_AT_ONCE: usize = 3;
const REMEMBERED_FOR: Duration = Duration::from_secs(30 * 86_400);

/// Claude Code hook: tell the agent its new advice. Needs no daemon, and always exits with 0
#[derive(clap::Args)]
#[command(after_help = r#"Example, in .claude/settings.json:
  {"hooks": {"PostToolUse": [{"hooks": [{"type": "command", "command": "rotwatch hook"}]}]}}"#)]
pub struct Hook {
    /// Only this priority and above: low, medium, high or critical
    #[arg(long, value_name = "PRIORITY", default_value = "low")]
    min_priority: Priority,
    /// Take this as the limit, in place of the size at which Claude Code compacts by itself
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u64).range(1..=limits::TOKENS))]
    context_window: Option<u64>,
}

#[derive(Deserialize)]
struct Input {
    hook_event_name: String,
    transcript_path: PathBuf,
    /// Only inside a sub-agent.
    agent_id: Option<String>,
}

/// Whether a command line that can't be parsed was meant for the hook. Claude Code takes the usual
/// exit code for that, 2, as an order to block the prompt or the tool.
pub fn is_meant(command: clap::Command) -> bool {
    let matches = command.ignore_errors(true).try_get_matches().ok();
    match matches.as_ref().and_then(clap::ArgMatches::subcommand_name) {
        Some(name) => name == "hook",
        None => std::env::args_os().any(|word| word == "hook"),
    }
}

impl Hook {
    /// Whatever goes wrong is only said on standard error.
    pub fn run(self, config: Option<&Path>) {
        if let Ok(Err(error)) = catch_unwind(AssertUnwindSafe(|| self.advise(config))) {
            _ = writeln!(io::stderr(), "rotwatch: {}", printable(&format!("{error:#}")));
        }
    }

    fn advise(&self, config: Option<&Path>) -> Result<()> {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        let input: Input = json::parse(&bytes).context("expected a Claude Code hook's input")?;
        if !HEARD.contains(&input.hook_event_name.as_str()) {
            return Ok(());
        }
        // No model hub: the agent is waiting.
        let mut rules = super::load(config)?.rules()?;
        rules.models.window_flag = self.context_window.map(Tokens);
        let path = input.transcript();
        let report =
            standing(&path, &input, rules).with_context(|| format!("can't read {}", path.display()))?;
        let Some(report) = report.filter(|report| report.policy.mode == Mode::Enforce) else {
            return Ok(());
        };
        let mut news = Vec::new();
        // Cost advice is `low` unless a policy asks for it.
        let is_wanted = |advice: &&Recommendation| {
            advice.priority >= self.min_priority
                && (advice.signal, advice.priority) != (Signal::Cost, Priority::Low)
        };
        for advice in report.recommendations.iter().filter(is_wanted) {
            if news.len() < MOST_AT_ONCE && is_news(&report, advice)? {
                news.push(advice);
            }
        }
        if !news.is_empty() {
            writeln!(io::stdout(), "{}", output(&input, &report, &news))?;
        }
        Ok(())
    }
}

impl Input {
    /// A sub-agent has a file of its own, or else lines in its parent's.
    fn transcript(&self) -> PathBuf {
        let main = match (self.transcript_path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.transcript_path.clone(),
        };
        let Some(id) = &self.agent_id else { return main };
        // A workflow keeps its own in `subagents/workflows/<run>/`.
        let files = walkdir::WalkDir::new(main.with_extension("").join("subagents")).max_depth(3);
        let name = format!("agent-{id}.jsonl");
        let own = files.into_iter().flatten().find(|file| file.file_name() == name.as_str());
        own.map_or(main, walkdir::DirEntry::into_path)
    }

    fn is_about(&self, event: &Event) -> bool {
        match (&self.agent_id, &event.parent_agent_id) {
            (Some(id), Some(parent)) => event.agent_id == format!("{parent}/{id}"),
            (id, parent) => id.is_none() && parent.is_none(),
        }
    }
}

/// The agent's latest report, with the advice that has triggered and still holds.
fn standing(path: &Path, input: &Input, rules: Rules) -> Result<Option<Report>> {
    match fs::metadata(path) {
        // The first prompt comes before the file does.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => ensure!(found?.is_file(), "it isn't a file"),
    }
    let (mut engine, mut triggered, mut latest) = (Engine::new(rules.into()), HashSet::new(), None);
    for item in Reader::new(files::decoded(File::open(path)?)?, "claude-code") {
        if let Item::Event { event, .. } = item?
            && input.is_about(&event)
            && let Ok(Applied::Reported(report)) =
                engine.apply(&event, event.timestamp.unwrap_or(FIXED_TIME), true)
        {
            triggered.extend(report.triggers().map(|advice| advice.id.clone()));
            latest = Some(*report);
        }
    }
    if let Some(report) = &mut latest {
        report.recommendations.retain(|advice| triggered.contains(&advice.id));
    }
    Ok(latest)
}

fn is_news(report: &Report, advice: &Recommendation) -> Result<bool> {
    // The danger zone and then overflow each order a compaction, which to the agent is the same advice.
    let order = format!("{} {} {}", report.agent_id, report.context.generation, advice.priority);
    Ok(mark(&advice.id)? && (advice.action != Action::CompactContext || mark(&order)?))
}

/// True once for each name. Parallel tool calls run their hooks at once, and only one can make a file.
fn mark(name: &str) -> Result<bool> {
    let folder = files::state_folder("told")?;
    let mark = folder.join(format!("{:016x}", hash(name)));
    let cannot =
        || format!("can't write to {}, so advice would be repeated; set XDG_STATE_HOME", folder.display());
    fs::create_dir_all(&folder).with_context(cannot)?;
    match File::create_new(mark) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
        made => made.with_context(cannot)?,
    };
    for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|mark| mark.modified()).ok().and_then(|at| at.elapsed().ok());
        if age.is_some_and(|age| age > REMEMBERED_FOR) {
            _ = fs::remove_file(entry.path());
        }
    }
    Ok(true)
}

fn output(input: &Input, report: &Report, news: &[&Recommendation]) -> serde_json::Value {
    let (tokens, limit) = (report.context.projected_tokens, report.model.limit());
    let of = if report.model.limit_is_a_guess() { "of perhaps" } else { "of" };
    let mut text = format!("rotwatch: this context holds about {tokens} {of} {limit} tokens.");
    for advice in news {
        let Recommendation { priority, action, reason, .. } = advice;
        text += &format!("\n- {action} ({priority}): {} {}", printable(reason), within_reach(*action));
    }
    let mut output = json!({"hookSpecificOutput": {"hookEventName": input.hook_event_name, "additionalContext": text.trim_end()}});
    // Only the person can compact, and only the main conversation.
    let for_the_person = |advice: &&&Recommendation| {
        input.agent_id.is_none()
            && matches!(advice.action, Action::CompactContext | Action::ImmediateContextReset)
    };
    if let Some(advice) = news.iter().find(for_the_person) {
        let command = if advice.action == Action::CompactContext { "/compact" } else { "/clear" };
        output["systemMessage"] = format!("rotwatch: {} Consider {command}.", advice.reason).into();
    }
    output
}

/// The nearest that the model can come to an action, since it can't edit its own context.
fn within_reach(action: Action) -> &'static str {
    use Action::*;
    match action {
        PlanCompaction => "Carry on, and prefer narrow reads and short output.",
        CompactContext | ImmediateContextReset => {
            "Note your progress and next steps so that they survive a compaction, then carry on."
        }
        SessionCheckpoint | OffloadToMemory => "Note what must not be lost, then carry on.",
        EvictChunks | TruncateContext => "Rely on the newest results, and don't fetch what you already have.",
        RefreshChunks => "Read old results again before you rely on them.",
        RestateAtEnd => "Restate the task and its constraints before the next step.",
        VerifyOutputs => "Check recent conclusions against their sources.",
        BreakIntoSubtasks => "Hand self-contained parts of the work to sub-agents.",
        LimitToolOutput => "Ask for less at a time: line ranges, filters and limits.",
        BreakLoop => "Unless you are waiting for something, try another approach.",
    }
}
