//! The daemon's engine, run on files: nothing is stored, and nobody expires.

use std::sync::Arc;

use anyhow::Result;

use super::input::{Inputs, Place, Reading};
use crate::config::Config;
use crate::domain::event::Event;
use crate::domain::report::Report;
use crate::domain::units::Timestamp;
use crate::formats::transcripts::FIXED_TIME;
use crate::http::hub::HuggingFace;
use crate::scoring::engine::{Applied, Engine, Rules};

const UNSTORED: usize = 100_000;

pub struct Offline {
    pub engine: Engine,
    rules: Arc<Rules>,
    /// An event with no time arrives just as the one before it did.
    now: Timestamp,
}

impl Offline {
    pub fn new(config: &Config, inputs: &Inputs) -> Result<Self> {
        let mut rules = config.rules()?;
        rules.models.hub = HuggingFace::from_environment(true);
        rules.models.window_flag = inputs.window();
        let rules = Arc::new(rules);
        Ok(Self { engine: Engine::new(Arc::clone(&rules)), rules, now: FIXED_TIME })
    }

    pub fn forget(&mut self) {
        self.engine = Engine::new(Arc::clone(&self.rules));
    }

    pub fn score(&mut self, event: &Event, place: Place, reading: &Reading) -> Option<Report> {
        self.now = event.timestamp.unwrap_or(self.now);
        if self.engine.unstored() > UNSTORED {
            self.engine.take_changes();
        }
        match self.engine.apply(event, self.now, true) {
            Ok(Applied::Reported(report)) => return Some(*report),
            Ok(Applied::Quietly | Applied::Ignored) => {}
            Err(refusal) => reading.reject(place, &refusal),
        }
        None
    }
}
