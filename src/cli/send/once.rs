//! `send` without `--follow`: one reading of the inputs, of which only what is new goes out.

use std::sync::mpsc::{self, Receiver};

use anyhow::{Context as _, Result, bail};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::destination::{Destination, with_grace};
use super::{Send, Totals};
use crate::cli::deduplicator::Deduplicator;
use crate::cli::input::{Place, Reading, is_regular};
use crate::config::Config;
use crate::domain::event::Event;
use crate::runtime::daemon::stop_on_signals;
use crate::runtime::sent_log::{BATCH_EVENTS, SentLog};

/// Blocks. `show` is called once all has been sent.
pub fn run(command: &Send, config: &Config, runtime: &Handle, show: impl FnOnce(Totals)) -> Result<()> {
    let mut reading = command.inputs.open(&config.otlp)?;
    reading.is_live = true;
    let destination = runtime.block_on(command.connect(config))?;
    let (mut deduplicator, stop) = (None, CancellationToken::new());
    if !command.again && reading.paths().iter().any(|path| is_regular(path)) {
        reading.gives_ids = true;
        let log = SentLog::of(&runtime.block_on(destination.id())?)
            .context("can't remember what is sent, which --again does without")?;
        deduplicator = Some(Deduplicator::new(log, reading.paths())?);
        // A signal couldn't end the wait for a pipe.
        if reading.paths().iter().all(|path| is_regular(path)) {
            stop_on_signals(&stop)?;
        }
    }
    let mut sender = Sender { destination: &destination, reading: &reading, deduplicator, stop };
    let (read, totals) = std::thread::scope(|scope| {
        let (queue, waiting) = mpsc::sync_channel(BATCH_EVENTS);
        let sending = scope.spawn(|| sender.drain(waiting, runtime));
        let read = reading.each(move |event, place| queue.send((event, place)).ok().context("can't send"));
        (read, sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let totals = totals?;
    read?;
    sender.deduplicator.map(Deduplicator::record_whole_files).transpose()?;
    show(totals);
    reading.finish()
}

struct Sender<'a> {
    destination: &'a Destination,
    reading: &'a Reading<'a>,
    deduplicator: Option<Deduplicator<'a>>,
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
                if self
                    .deduplicator
                    .as_mut()
                    .map_or(Ok(true), |deduplicator| deduplicator.is_new(&mut event, place.file))?
                {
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
                self.deduplicator
                    .iter_mut()
                    .for_each(|deduplicator| deduplicator.leave_out(event, place.file));
            }
            self.deduplicator.as_mut().map(Deduplicator::confirm).transpose()?;
        }
        Ok(totals)
    }
}
