//! The engine, for a program of your own. These wrappers are all that the library promises.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;

use crate::domain::report::Mode;
use crate::domain::units::Timestamp;
use crate::formats::codec::{self, Encoding, json};
use crate::scoring::engine::{Applied, Engine, Restore, Rules};

/// A scorer that isn't stored lets this many changes gather before it drops them.
const UNSTORED: usize = 20_000;

/// Bad settings, a bad event or damaged state. The message names the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

fn error(cause: impl std::fmt::Display) -> Error {
    Error(format!("{cause:#}"))
}

/// A checked event. It holds sizes, hashes and sketches in place of any text.
#[derive(Debug, Clone, PartialEq)]
pub struct Event(crate::domain::event::Event);

impl Event {
    /// Reads a JSON object, or Avro in single-object encoding.
    pub fn decode(bytes: impl AsRef<[u8]>) -> Result<Self, Error> {
        codec::decode_event(bytes.as_ref()).map(Self).map_err(error)
    }

    /// Its key on the events topic.
    pub fn agent_id(&self) -> &str {
        &self.0.agent_id
    }

    /// As JSON, with no text.
    pub fn to_json(&self) -> String {
        json::print(&self.0)
    }

    /// As Avro in single-object encoding, with no text.
    pub fn to_avro(&self) -> Vec<u8> {
        Encoding::Avro.event(&self.0)
    }
}

/// An agent's health and what to do about it. It serializes to the fields of the reports topic.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Report(Box<crate::domain::report::Report>);

impl Report {
    /// The agent that it is about.
    pub fn agent_id(&self) -> &str {
        &self.0.agent_id
    }

    /// From 0 to 100.
    pub fn health_score(&self) -> f64 {
        self.0.health_score
    }

    /// The actions to take now, most urgent first. There are none if its policy only observes.
    pub fn triggers(&self) -> impl Iterator<Item = &str> {
        self.0.triggers().filter(|_| self.0.policy.mode == Mode::Enforce).map(|advice| advice.action.as_str())
    }

    /// As on the reports topic.
    pub fn to_json(&self) -> String {
        String::from_utf8(Encoding::Json.report(&self.0)).expect("JSON is UTF-8")
    }

    /// As Avro in single-object encoding.
    pub fn to_avro(&self) -> Vec<u8> {
        Encoding::Avro.report(&self.0)
    }
}

/// Turns events into reports, as the daemon does. It does no I/O and reads no clock.
pub struct Scorer {
    engine: Engine,
    stored: bool,
}

impl Scorer {
    /// A scorer that lives in memory alone. `settings` is the text of a configuration file, and
    /// may be empty. Its `[scoring]`, `[[model]]` and `[[policy]]` sections count.
    pub fn new(settings: &str) -> Result<Self, Error> {
        Ok(Self { stored: false, ..Self::restore::<&[u8]>(settings, [])? })
    }

    /// A scorer whose state you store, through [`take_changes`](Self::take_changes). `records` are
    /// the keys and values stored so far, in any order. Later releases read them too.
    ///
    /// ```
    /// use std::{collections::HashMap, time::SystemTime};
    /// use rotwatch::{Event, Scorer};
    ///
    /// let call = Event::decode(r#"{"type": "llm_call", "agent_id": "a", "event_id": "1", "input_tokens": 9}"#)?;
    /// let mut store = HashMap::<Vec<u8>, Vec<u8>>::new();
    /// let mut scorer = Scorer::restore("", &store)?;
    /// assert!(scorer.score(&call, SystemTime::now())?.is_some());
    /// for (key, value) in scorer.take_changes() {
    ///     match value {
    ///         Some(value) => store.insert(key, value),
    ///         None => store.remove(&key),
    ///     };
    /// }
    ///
    /// let mut restarted = Scorer::restore("", &store)?;
    /// assert!(restarted.score(&call, SystemTime::now())?.is_none(), "the resend is known");
    /// # Ok::<(), rotwatch::Error>(())
    /// ```
    pub fn restore<B: AsRef<[u8]>>(
        settings: &str,
        records: impl IntoIterator<Item = (B, B)>,
    ) -> Result<Self, Error> {
        let rules = Rules::from_toml(settings).map_err(error)?;
        let mut restore = Restore::default();
        for (key, value) in records {
            restore.take(key.as_ref(), Some(value.as_ref())).map_err(error)?;
        }
        Ok(Self { engine: Engine::restore(rules.into(), restore).map_err(error)?, stored: true })
    }

    /// Returns the event's report, if it has one. `arrival` times an event that has no timestamp,
    /// and starts its agent's count to expiry.
    pub fn score(&mut self, event: &Event, arrival: SystemTime) -> Result<Option<Report>, Error> {
        if !self.stored && self.engine.unstored() > UNSTORED {
            self.engine.take_changes();
        }
        Ok(match self.engine.apply(&event.0, timestamp(arrival)?, true).map_err(error)? {
            Applied::Reported(report) => Some(Report(report)),
            Applied::Quietly | Applied::Ignored => None,
        })
    }

    /// Forgets the sessions that have been idle too long, and returns their closing reports.
    pub fn expire(&mut self, now: SystemTime) -> Result<Vec<Report>, Error> {
        let reports = self.engine.expire(timestamp(now)?, usize::MAX);
        Ok(reports.into_iter().map(|report| Report(report.into())).collect())
    }

    /// Keys to set or, with no value, to delete, in this order. Store them in one transaction with
    /// the reports since the last call. A scorer from [`new`](Self::new) has none.
    pub fn take_changes(&mut self) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let changes = self.engine.take_changes().into_iter().filter(|_| self.stored);
        changes.map(|change| (change.key, change.value)).collect()
    }
}

fn timestamp(time: SystemTime) -> Result<Timestamp, Error> {
    Timestamp::bounded(time.duration_since(UNIX_EPOCH).map_or(-1.0, |since| since.as_millis() as f64))
        .map_err(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_observed_session_has_nothing_to_act_on_and_expires_like_any_other() {
        let call = Event::decode(
            r#"{"type": "llm_call", "agent_id": "a", "model": "gpt-4o", "input_tokens": 127000}"#,
        )
        .unwrap();
        for (settings, triggers) in [("", 1), ("[[policy]]\nname = 'trial'\nmode = 'observe'", 0)] {
            let mut scorer = Scorer::new(settings).unwrap();
            assert_eq!(scorer.score(&call, UNIX_EPOCH).unwrap().unwrap().triggers().count(), triggers);
            assert_eq!(scorer.expire(SystemTime::now()).unwrap().len(), 1);
            assert_eq!(scorer.take_changes(), []);
        }
        assert!(Scorer::new("[scoring]\nwindow = 1").err().unwrap().to_string().contains("scoring.window"));
    }
}
