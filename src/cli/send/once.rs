//! `send` without `--follow`: one reading of the inputs, of which only what is new goes out.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context as _, Result, bail};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::destination::{Destination, with_grace};
use super::{Send, Totals};
use crate::cli::input::{Place, Reading, is_regular, unreadable};
use crate::config::Config;
use crate::domain::event::Event;
use crate::formats::files;
use crate::formats::reader::Live;
use crate::runtime::daemon::stop_on_signals;
use crate::runtime::sent_log::{self, BATCH_EVENTS, SentLog};

/// Blocks. `show` is called once all has been sent.
pub fn run(command: &Send, config: &Config, runtime: &Handle, show: impl FnOnce(Totals)) -> Result<()> {
    let mut reading = command.inputs.open(&config.otlp)?;
    reading.is_live = true;
    let destination = runtime.block_on(command.connect(config))?;
    let (mut memory, stop) = (None, CancellationToken::new());
    if !command.again && reading.paths().iter().any(|path| is_regular(path)) {
        reading.gives_ids = true;
        memory = Some(Memory::open(&runtime.block_on(destination.id())?, reading.paths())?);
        // A signal couldn't end the wait for a pipe.
        if reading.paths().iter().all(|path| is_regular(path)) {
            stop_on_signals(&stop)?;
        }
    }
    let mut sender = Sender { destination: &destination, reading: &reading, memory, stop };
    let (read, totals) = std::thread::scope(|scope| {
        let (queue, waiting) = mpsc::sync_channel(BATCH_EVENTS);
        let sending = scope.spawn(|| sender.drain(waiting, runtime));
        let read = reading.each(move |event, place| queue.send((event, place)).ok().context("can't send"));
        (read, sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let totals = totals?;
    read?;
    sender.memory.map(Memory::record_whole_files).transpose()?;
    show(totals);
    reading.finish()
}

struct Sender<'a> {
    destination: &'a Destination,
    reading: &'a Reading<'a>,
    memory: Option<Memory<'a>>,
    stop: CancellationToken,
}

impl<'a> Sender<'a> {
    /// A batch is whatever was read while the last was on its way, so a slow pipe's events never wait.
    fn drain(&mut self, queue: Receiver<(Event, Place<'a>)>, runtime: &Handle) -> Result<Totals> {
        let mut totals = Totals::to(self.destination);
        while let Ok(first) = queue.recv() {
            let stopped = format!("stopped after sending {} events", totals.sent);
            let (mut events, mut places) = (Vec::new(), Vec::new());
            for (mut event, place) in [first].into_iter().chain(queue.try_iter()).take(BATCH_EVENTS) {
                if self.memory.as_mut().map_or(Ok(true), |memory| memory.is_new(&mut event, place.file))? {
                    events.push(event);
                    places.push(place);
                } else {
                    totals.already_sent += 1;
                }
            }
            let answer = match self.stop.is_cancelled() {
                true => None,
                false if events.is_empty() => continue,
                false => runtime.block_on(with_grace(&self.stop, self.destination.send(&events))),
            };
            let Some(answer) = answer else { bail!("{stopped}; the same command sends the rest") };
            let refused = answer.context(stopped)?;
            totals.sent += events.len().saturating_sub(refused.len());
            for (position, cause) in refused {
                let (Some(event), Some(place)) = (events.get(position), places.get(position)) else {
                    continue;
                };
                self.reading.reject(*place, &cause);
                self.memory.iter_mut().for_each(|memory| memory.leave_out(event, place.file));
            }
            self.memory.as_mut().map(Memory::confirm).transpose()?;
        }
        Ok(totals)
    }
}

/// Tells what is new in regular files. A pipe gives only what is new anyway.
struct Memory<'a> {
    log: SentLog,
    files: HashMap<&'a Path, FileState>,
    /// The keys of the batch in hand.
    unconfirmed: HashSet<u64>,
    numbering: Numbering<'a>,
}

struct FileState {
    /// Of its name and bytes. A transcript that doesn't name its agent is named after its place among
    /// the other files, so its events' keys wouldn't show that it has only moved.
    key: u64,
    was_sent: bool,
    /// None until it gives an event.
    is_accepted: Option<bool>,
}

impl<'a> Memory<'a> {
    fn open(destination_id: &str, paths: &'a [std::path::PathBuf]) -> Result<Self> {
        let log =
            SentLog::of(destination_id).context("can't remember what is sent, which --again does without")?;
        let mut files = HashMap::new();
        for path in paths.iter().filter(|path| is_regular(path)) {
            let key = file_key(path).map_err(|error| unreadable(path, error))?;
            files.insert(&**path, FileState { key, was_sent: log.has(key)?, is_accepted: None });
        }
        Ok(Self { log, files, unconfirmed: HashSet::new(), numbering: Numbering::default() })
    }

    fn is_new(&mut self, event: &mut Event, path: &'a Path) -> Result<bool> {
        let Some(file) = self.files.get_mut(path) else { return Ok(true) };
        file.is_accepted.get_or_insert(true);
        self.numbering.give_id(event, path);
        let key = sent_log::key(event);
        Ok(!file.was_sent && !self.log.has(key)? && self.unconfirmed.insert(key))
    }

    /// Has the next `send` try a refused event again.
    fn leave_out(&mut self, event: &Event, path: &Path) {
        self.unconfirmed.remove(&sent_log::key(event));
        if let Some(file) = self.files.get_mut(path) {
            file.is_accepted = Some(false);
        }
    }

    fn confirm(&mut self) -> Result<()> {
        self.log.record(self.unconfirmed.drain(), &[])
    }

    fn record_whole_files(self) -> Result<()> {
        let whole = self.files.values().filter(|file| file.is_accepted == Some(true));
        self.log.record(whole.map(|file| file.key), &[])
    }
}

fn file_key(path: &Path) -> io::Result<u64> {
    let (mut file, mut hasher, mut block) = (File::open(path)?, Xxh3::new(), vec![0; 1 << 16]);
    hasher.update(files::stem(path).as_bytes());
    loop {
        match io::Read::read(&mut file, &mut block)? {
            0 => return Ok(hasher.digest()),
            length => hasher.update(&block[..length]),
        }
    }
}

/// Gives ids to the events that their reader gave none, as in an Avro file.
#[derive(Default)]
struct Numbering<'a> {
    file: Option<&'a Path>,
    /// A hash of the file's events so far, which is the same at every reading.
    history: u64,
}

impl<'a> Numbering<'a> {
    fn give_id(&mut self, event: &mut Event, file: &'a Path) {
        if self.file.replace(file) != Some(file) {
            self.history = 0;
        }
        if event.event_id.is_none() {
            self.history = xxh3_64_with_seed(&Live::likeness(event).to_le_bytes(), self.history);
            event.event_id = Some(format!("{:016x}", self.history));
        }
    }
}
