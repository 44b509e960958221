//! The files named on the command line, as one stream of events, with progress and problems shown.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::timeline::printable;
use crate::event::{Body, Event};
use crate::sources::{Item, Reader};
use crate::units::{Tokens, hash};
use crate::{files, limits};

/// A job shorter than this shows no progress.
const PATIENCE: Duration = Duration::from_secs(1);
/// Without a terminal, progress is a line this often.
const BETWEEN_LINES: Duration = Duration::from_secs(5);
const EXTENSIONS: &[&str] = &["json", "jsonl", "ndjson", "gz"];

#[derive(clap::Args)]
pub struct Inputs {
    /// Events or transcripts, or folders of them. `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Take this as the model of every call, and its window in place of the file's
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Take this as the window of every call
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u64).range(1..=limits::TOKENS))]
    context_window: Option<u64>,
}

/// Where an event came from.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a Path,
    pub line: usize,
}

/// The files to read, and how far the reading has got.
pub struct Reading<'a> {
    inputs: &'a Inputs,
    paths: Vec<PathBuf>,
    /// How many of them have each name.
    stems: HashMap<String, usize>,
    bar: ProgressBar,
    problems: std::cell::Cell<usize>,
}

impl Inputs {
    pub fn window(&self) -> Option<Tokens> {
        self.context_window.map(Tokens)
    }

    /// Fails before anything is read if a file is missing.
    pub fn open(&self) -> Result<Reading<'_>> {
        let (mut paths, mut bytes) = (Vec::new(), 0);
        for path in &self.files {
            let before = paths.len();
            list(path, &mut paths, &mut bytes).with_context(|| format!("can't read {}", path.display()))?;
            ensure!(paths.len() > before, "{} has no .json or .jsonl files", path.display());
        }
        let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::with_draw_target(Some(bytes), ProgressDrawTarget::hidden()).with_style(style);
        let mut stems = HashMap::new();
        paths.iter().for_each(|path| *stems.entry(stem(path)).or_default() += 1);
        Ok(Reading { inputs: self, paths, stems, bar, problems: 0.into() })
    }
}

fn list(path: &Path, paths: &mut Vec<PathBuf>, bytes: &mut u64) -> io::Result<()> {
    if !path.is_dir() {
        *bytes += if path == "-" { 0 } else { fs::metadata(path)?.len() };
        paths.push(path.to_owned());
        return Ok(());
    }
    let mut entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::path);
    for entry in entries {
        let is_data =
            entry.path().extension().is_some_and(|ending| EXTENSIONS.iter().any(|known| ending == *known));
        if is_data || entry.file_type()?.is_dir() {
            list(&entry.path(), paths, bytes)?;
        }
    }
    Ok(())
}

impl Reading<'_> {
    /// Calls `take` with each event, and names each record that isn't one.
    pub fn each<'s>(&'s self, mut take: impl FnMut(Event, Place<'s>) -> Result<()>) -> Result<()> {
        let (started, mut last_line) = (Instant::now(), Instant::now());
        let mut wants_bar = io::stderr().is_terminal();
        for file in &self.paths {
            let unreadable = || format!("can't read {}", file.display());
            let input: Box<dyn Read> = if file == "-" {
                Box::new(io::stdin())
            } else {
                Box::new(File::open(file).with_context(unreadable)?)
            };
            let input = files::decoded(self.bar.wrap_read(input)).with_context(unreadable)?;
            for item in Reader::new(input, &self.agent_name(file)) {
                match item.with_context(unreadable)? {
                    Item::Event { line, event } => take(self.overridden(*event), Place { file, line })?,
                    Item::Bad { line, why } => self.reject(Place { file, line }, &why),
                    Item::Note { line, text } => {
                        self.say(Place { file, line }, &format_args!("warning: {text}"))
                    }
                }
                if wants_bar && started.elapsed() > PATIENCE {
                    self.bar.set_draw_target(ProgressDrawTarget::stderr());
                    wants_bar = false;
                } else if !wants_bar && last_line.elapsed() > BETWEEN_LINES && self.bar.is_hidden() {
                    let total = self.bar.length().filter(|total| *total > 0);
                    let total = total.map(|total| format!(" of {}", HumanBytes(total))).unwrap_or_default();
                    eprintln!("read {}{total}", HumanBytes(self.bar.position()));
                    last_line = Instant::now();
                }
            }
        }
        self.bar.finish_and_clear();
        Ok(())
    }

    /// For a transcript that doesn't name its agent. Files of one name are told apart by their paths.
    fn agent_name(&self, file: &Path) -> String {
        let name = stem(file);
        if self.stems[&name] == 1 {
            name
        } else {
            format!("{name}-{:08x}", hash(&file.to_string_lossy()) >> 32)
        }
    }

    fn overridden(&self, mut event: Event) -> Event {
        if let Body::LlmCall(call) = &mut event.body {
            if let Some(model) = &self.inputs.model {
                (call.model, call.context_window) = (Some(model.clone()), None);
            }
            call.context_window = self.inputs.window().or(call.context_window);
        }
        event
    }

    pub fn reject(&self, place: Place, why: &dyn std::fmt::Display) {
        self.problems.set(self.problems.get() + 1);
        self.say(place, why);
    }

    fn say(&self, Place { file, line }: Place, what: &dyn std::fmt::Display) {
        let file = if file == "-" { Path::new("standard input") } else { file };
        self.bar.suspend(|| eprintln!("{}", printable(&format!("{}, line {line}: {what}", file.display()))));
    }

    /// Keeps the bar from being drawn over what `print` writes.
    pub fn printing<T>(&self, print: impl FnOnce() -> T) -> T {
        if self.bar.is_hidden() || !io::stdout().is_terminal() { print() } else { self.bar.suspend(print) }
    }

    /// Fails if any record was rejected. All the others have been taken.
    pub fn finish(&self) -> Result<()> {
        match self.problems.get() {
            0 => Ok(()),
            1 => anyhow::bail!("1 record was left out; all the others were processed"),
            problems => anyhow::bail!("{problems} records were left out; all the others were processed"),
        }
    }
}

fn stem(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let stem = EXTENSIONS
        .iter()
        .rev()
        .fold(&*name, |name, ending| name.strip_suffix(&format!(".{ending}")).unwrap_or(name));
    if stem.is_empty() || stem == "-" { "stdin" } else { stem }.to_owned()
}
