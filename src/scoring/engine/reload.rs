//! Replacing the rules of engines that are running, wherever they are.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{Engine, Rules};

/// How holders of some rules find the ones that have replaced them.
#[derive(Default)]
pub(super) struct Replacement {
    /// Read with every event, where a lock would be too slow.
    exists: AtomicBool,
    /// Shared by all the rules that have replaced each other.
    latest: Arc<Mutex<Weak<Rules>>>,
}

impl Rules {
    /// Every holder of `current`, or of earlier rules, goes over to `next` for as long as the caller keeps
    /// `current`. The two must have the same `scoring`, by which sessions' windows are laid out.
    pub fn replace(current: &mut Arc<Self>, mut next: Self) {
        next.label_sets = Arc::clone(&current.label_sets);
        next.models.lookups.copy_from(&current.models.lookups);
        next.replacement.latest = Arc::clone(&current.replacement.latest);
        let next = Arc::new(next);
        *next.replacement.latest.lock().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&next);
        std::mem::replace(current, next).replacement.exists.store(true, Ordering::Release);
    }

    /// The rules that are in force, if these no longer are.
    pub fn replacement(&self) -> Option<Arc<Self>> {
        let Replacement { exists, latest } = &self.replacement;
        exists
            .load(Ordering::Acquire)
            .then(|| latest.lock().unwrap_or_else(PoisonError::into_inner).upgrade())?
    }
}

impl Engine {
    /// Sessions keep all that they have said, so they go on as they would after a restart.
    pub(super) fn follow_rules(&mut self) {
        let Some(rules) = self.rules.replacement() else { return };
        self.rules = rules;
        for session in self.sessions.open_mut() {
            let model = &mut session.context.identity.edit().model;
            *model = model.unresolved();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::report::{Mode, Signal};
    use crate::scoring::engine::tests::{Run, START, call};

    const PLAIN: &str = "[[policy]]\nname = 'p'\n";

    /// Returns the rules too, since they stay in force only while they are held.
    fn reloaded(run: Run, files: &[&str]) -> (Run, Arc<Rules>) {
        let mut rules = Arc::clone(&run.engine.rules);
        files.iter().for_each(|file| Rules::replace(&mut rules, Rules::from_toml(file).unwrap()));
        (run, rules)
    }

    #[test]
    fn a_session_under_way_takes_the_latest_models_and_policies() {
        let latest = "[[model]]\nname = 'claude-sonnet-4'\ncontext_window = 50000\n[[policy]]\nname = 'q'\nmode = 'observe'";
        let (run, _rules) = reloaded(Run::under(PLAIN).then([call(1000)]), &[PLAIN, latest]);
        let run = run.then([call(2000)]);
        let report = run.last();
        assert_eq!((report.model.context_window.0, report.policy.mode), (50_000, Mode::Observe));
        assert_eq!(report.sequence, 2);
    }

    #[test]
    fn a_reload_repeats_no_trigger_even_through_a_mute() {
        let mut run = Run::under(PLAIN).then([call(170_000)]);
        for file in [PLAIN, &format!("{PLAIN}mute = ['degradation']"), PLAIN] {
            let (next, _rules) = reloaded(run, &[file]);
            run = next.then([call(170_100)]);
        }
        assert_eq!(run.fired(Signal::Degradation).len(), 1);
    }

    #[test]
    fn muted_advice_is_listed_and_triggers_once_when_its_time_is_up() {
        let until = START.plus_seconds(12);
        for (signal, tokens) in [(Signal::Degradation, 170_000), (Signal::Overflow, 199_000)] {
            let triggers = |mute: String| {
                let run = Run::under(&format!("{PLAIN}mute = [{mute}]")).then(vec![call(tokens); 5]);
                assert!(run.reports.iter().all(|report| report.recommendations[0].signal == signal));
                Vec::from_iter(run.reports.iter().map(|report| report.recommendations[0].trigger))
            };
            assert_eq!(triggers(format!("'{signal}'")), [false; 5]);
            assert_eq!(triggers("'loop'".into()), [true, false, false, false, false]);
            for time in [format!("{until}"), format!("'{until}'")] {
                let mute = format!("{{ signal = '{signal}', until = {time} }}");
                assert_eq!(triggers(mute), [false, false, false, true, false]);
            }
        }
    }

    #[test]
    fn a_bad_mute_is_named() {
        for (mute, cause) in [
            ("'lop'", "expected one of"),
            ("{ signal = 'loop', until = 2026-03-01T09:00:00 }", "until: expected a time zone"),
            ("{ signal = 'loop', till = 1 }", "till"),
        ] {
            let error = Rules::from_toml(&format!("{PLAIN}mute = [{mute}]")).err().unwrap().to_string();
            assert!(error.contains("policy.0.mute") && error.contains(cause), "{error}");
        }
    }
}
