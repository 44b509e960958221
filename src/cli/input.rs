//! The files named on the command line, as one stream of events, with progress and problems shown.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::timeline::printable;
use crate::domain::event::{Body, Event};
use crate::domain::limits;
use crate::domain::units::{Tokens, hash};
use crate::formats::files;
use crate::formats::item::{FOREIGN, Item, may_be_foreign};
use crate::formats::reader::{Live, Reader};
use crate::formats::{avro_file, otlp, transcripts};

/// A job shorter than this shows no progress.
const PATIENCE: Duration = Duration::from_secs(1);
/// Without a terminal, progress is a line this often.
const BETWEEN_LINES: Duration = Duration::from_secs(5);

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
    otlp: otlp::Settings,
    paths: Vec<PathBuf>,
    /// How many of them have each name.
    stems: HashMap<String, usize>,
    bar: ProgressBar,
    problems: AtomicUsize,
    /// Whether the events of regular files get ids that are the same at every reading.
    pub gives_ids: bool,
    /// Whether someone is waiting for a pipe's events, so that none may wait for a later record.
    pub is_live: bool,
}

impl Inputs {
    pub fn window(&self) -> Option<Tokens> {
        self.context_window.map(Tokens)
    }

    /// Fails before anything is read if a file is missing.
    pub fn open(&self, otlp: &otlp::Settings) -> Result<Reading<'_>> {
        let (mut paths, mut bytes) = (Vec::new(), 0);
        for path in &self.files {
            let before = paths.len();
            for found in files::list(path, files::DATA) {
                let found = found.map_err(|(path, error)| unreadable(&path, error))?;
                if found != Path::new("-") {
                    bytes += fs::metadata(&found).map_err(|error| unreadable(&found, error))?.len();
                }
                paths.push(found);
            }
            ensure!(paths.len() > before, "{} has no .json or .jsonl files", path.display());
        }
        put_parts_in_order(&mut paths);
        let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes}, {eta} left")?;
        let bar = ProgressBar::with_draw_target(Some(bytes), ProgressDrawTarget::hidden()).with_style(style);
        let mut stems = HashMap::new();
        paths.iter().for_each(|path| *stems.entry(files::stem(path)).or_default() += 1);
        Ok(Reading {
            inputs: self,
            otlp: otlp.clone(),
            paths,
            stems,
            bar,
            problems: 0.into(),
            gives_ids: false,
            is_live: false,
        })
    }

    /// Applies `--model` and `--context-window`.
    pub fn overridden(&self, mut event: Event) -> Event {
        if let Body::LlmCall(call) = &mut event.body {
            if let Some(model) = &self.model {
                (call.model, call.context_window) = (Some(model.clone()), None);
            }
            call.context_window = self.window().or(call.context_window);
        }
        event
    }
}

/// As against a pipe, which can't be read twice.
pub fn is_regular(path: &Path) -> bool {
    path != "-" && path.is_file()
}

pub fn unreadable(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow::Error::new(error).context(format!("can't read {}", path.display()))
}

/// By name, as a folder or a shell lists them, `run.cont-1.json` comes before `run.json`.
fn put_parts_in_order(paths: &mut Vec<PathBuf>) {
    let (mut runs, mut ranked) = (HashMap::new(), Vec::new());
    for (position, path) in paths.drain(..).enumerate() {
        let stem = files::stem(&path);
        let (run, part) = transcripts::continued(&stem);
        ranked.push((path.with_file_name(run), part, position, path));
    }
    for (run, _, position, _) in ranked.iter().filter(|(_, part, ..)| *part == 0) {
        runs.insert(run.clone(), *position);
    }
    ranked.sort_by_key(|(run, part, position, _)| match runs.get(run) {
        Some(first) if *part > 0 => (*first, *part),
        _ => (*position, 0),
    });
    paths.extend(ranked.into_iter().map(|(.., path)| path));
}

impl Reading<'_> {
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Calls `take` with each event, and names each record that isn't one.
    pub fn each<'s>(&'s self, mut take: impl FnMut(Event, Place<'s>) -> Result<()>) -> Result<()> {
        let (started, mut last_line) = (Instant::now(), Instant::now());
        let mut wants_bar = io::stderr().is_terminal();
        let mut skipped = 0;
        for file in &self.paths {
            let unreadable = || format!("can't read {}", file.display());
            let input: Box<dyn Read> = if file == "-" {
                Box::new(io::stdin())
            } else {
                Box::new(File::open(file).with_context(unreadable)?)
            };
            let input = files::decoded(self.bar.wrap_read(input)).with_context(unreadable)?;
            // A folder may hold any JSON or protobuf, so complaints about types wait until the file shows an event.
            let mut doubts = (!self.inputs.files.contains(file)).then(Vec::new);
            let is_protobuf = file.extension().is_some_and(|ending| ending == "pb" || ending == "binpb");
            let name = self.agent_name(file);
            let as_json = |input| match is_regular(file) {
                true if self.gives_ids => Live::new(&name).at(file).whole_file(input),
                false if self.is_live => Box::new(Reader::of_pipe(input, &name).at(file)),
                _ => Box::new(Reader::new(input, &name).at(file)),
            };
            let items = avro_file::read_or(input, |input| otlp::read_or(input, &self.otlp, as_json));
            for item in items.with_context(unreadable)? {
                let item = item.with_context(unreadable)?;
                if let (Item::Bad { line, why }, Some(doubts)) = (&item, &mut doubts)
                    && (may_be_foreign(why) || is_protobuf)
                {
                    doubts.push((*line, why.clone()));
                    continue;
                }
                for (line, why) in doubts.take().into_iter().flatten() {
                    self.reject(Place { file, line }, &why);
                }
                match item {
                    Item::Event { line, event } => {
                        take(self.inputs.overridden(*event), Place { file, line })?
                    }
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
            if let Some([(line, why), ..]) = doubts.as_deref() {
                self.say(Place { file, line: *line }, &format_args!("warning: {} ({why})", FOREIGN));
                skipped += 1;
            }
        }
        self.bar.finish_and_clear();
        ensure!(skipped < self.paths.len(), "none of the files has events or a transcript");
        Ok(())
    }

    /// For a transcript that doesn't name its agent. Files of one name are told apart by their paths.
    fn agent_name(&self, file: &Path) -> String {
        let name = files::stem(file);
        if self.stems[&name] == 1 {
            name
        } else {
            format!("{name}-{:08x}", hash(&file.to_string_lossy()) >> 32)
        }
    }

    pub fn reject(&self, place: Place, why: &dyn std::fmt::Display) {
        self.problems.fetch_add(1, Relaxed);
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
        match self.problems.load(Relaxed) {
            0 => Ok(()),
            1 => anyhow::bail!("1 record was left out; all the others were processed"),
            problems => anyhow::bail!("{problems} records were left out; all the others were processed"),
        }
    }
}
