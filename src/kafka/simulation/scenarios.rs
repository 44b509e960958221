//! Single troubles of a cluster, and what the worker must do about each.

use std::ops::Range;

use super::*;
use crate::observe::Condition;

impl Simulation {
    fn calm(seed: u64) -> Self {
        let simulation = Self::new(seed, None);
        simulation.cluster.borrow_mut().faults = false;
        simulation
    }

    /// One call for each number, from agents in every partition.
    fn send(&self, numbers: Range<u32>) {
        for number in numbers {
            let call = format!(
                r#"{{"type": "llm_call", "agent_id": "agent-{}", "input_tokens": {}}}"#,
                number % 20,
                number + 1
            );
            let home = home_of(&decode_event(call.as_bytes()).unwrap(), PARTITIONS);
            let record = Outgoing::new(Topic::Events, Some(home), Vec::new(), Some(call.into_bytes()));
            self.cluster.borrow_mut().append(record.lend(), None);
        }
    }

    fn steps(&mut self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.step())
    }

    fn reports(&self) -> usize {
        self.cluster.borrow().committed(Topic::Reports, 0).len()
    }
}

#[test]
fn a_partition_whose_leader_is_silent_holds_up_no_other_and_is_named() {
    let mut simulation = Simulation::calm(1);
    simulation.cluster.borrow_mut().unanswering = Some(0);
    simulation.send(0..20);
    simulation.steps(200).unwrap();
    let held_up = simulation.cluster.borrow().committed(Topic::Events, 0).len();
    assert!(held_up > 0);
    assert_eq!(simulation.reports(), 20 - held_up);
    let stalled =
        simulation.config.stats.parts().into_iter().find(|part| part.condition == Condition::Stalled);
    assert_eq!(stalled.unwrap().cause.unwrap(), "can't resume events partition 0: its leader doesn't answer");

    simulation.cluster.borrow_mut().unanswering = None;
    simulation.steps(200).unwrap();
    assert_eq!(simulation.reports(), 20);
}

#[test]
fn an_events_topic_that_is_made_anew_is_never_read_from_the_old_offsets() {
    for seed in 0..20 {
        let mut simulation = Simulation::calm(seed);
        simulation.send(0..20);
        simulation.steps(200).unwrap();
        if seed % 2 == 0 {
            simulation.stop_workers();
        }
        simulation.cluster.borrow_mut().replace_events();
        simulation.send(20..120);
        let error = simulation.steps(200).unwrap_err().to_string();
        assert!(error.contains("events was deleted and made anew"), "{error}");
        assert_eq!(simulation.reports(), 20);

        simulation.stop_workers();
        Arc::get_mut(&mut simulation.config).unwrap().input.skip_expired_events = true;
        simulation.steps(600).unwrap();
        assert_eq!(simulation.reports(), 120);
    }
}
