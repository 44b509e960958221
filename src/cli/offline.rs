//! The daemon's engine, run on files: nothing is stored, and no session expires by itself.

use std::sync::Arc;

use anyhow::Result;

use super::input::{Inputs, Place, Reading};
use crate::config::Config;
use crate::domain::event::{Body, Event, LlmCall};
use crate::domain::report::Report;
use crate::domain::units::Timestamp;
use crate::formats::transcripts::FIXED_TIME;
use crate::http::hub::Hub;
use crate::scoring::engine::{Applied, Engine, Rules};

const UNSTORED: usize = 100_000;
/// In state records.
const CLOSED_AT_ONCE: usize = 1000;

pub struct Offline {
    pub engine: Engine,
    rules: Arc<Rules>,
    hub: Option<Hub>,
    /// An event with no time arrives just as the one before it did.
    now: Timestamp,
}

impl Offline {
    pub fn new(config: &Config, inputs: &Inputs) -> Result<Self> {
        let mut rules = config.rules()?;
        rules.models.window_flag = inputs.window();
        let rules = Arc::new(rules);
        Ok(Self {
            engine: Engine::new(Arc::clone(&rules)),
            rules,
            hub: Hub::new(config.hub.look_up),
            now: FIXED_TIME,
        })
    }

    pub fn forget(&mut self) {
        self.engine = Engine::new(Arc::clone(&self.rules));
    }

    /// Gives the closing report of each session that is still open.
    pub fn close_all(&mut self) -> impl Iterator<Item = Report> {
        std::iter::from_fn(|| {
            self.engine.store_changes(|_, _| {});
            (self.engine.session_count() > 0).then(|| self.engine.expire(Timestamp(i64::MAX), CLOSED_AT_ONCE))
        })
        .flatten()
    }

    pub fn score(&mut self, event: &Event, place: Place, reading: &Reading) -> Option<Report> {
        self.now = event.timestamp.unwrap_or(self.now);
        if let (Some(hub), Body::LlmCall(LlmCall { model: Some(name), context_window: None, .. })) =
            (&self.hub, &event.body)
        {
            hub.look_up(name, &self.rules.models);
        }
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
