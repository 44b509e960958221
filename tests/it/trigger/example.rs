//! A fleet like the example's, whose advice comes through `trigger` with default settings.

use serde_json::{Value, json};

use super::Site;
use super::harness::Receiver;

const AGENTS: usize = 40;
const BUDGET: u64 = 20_000;
const STEP: u64 = 3000;

#[test]
fn forty_agents_stay_within_their_budget_and_below_the_cap() {
    let site = Site::new(&format!("[[policy]]\nname = 'budget'\nbudget_tokens = {BUDGET}"));
    let receiver = Receiver::start(|_, _| Some(200));
    let mut trigger = site.trigger(&["--action", "compact_context", "--webhook", &receiver.url]);
    let mut agents = Vec::from_iter((0..AGENTS).map(|number| (format!("reader-{number}"), 0, 0)));

    for _ in 0..14 {
        let mut events = Vec::new();
        for (agent, tokens, followed) in &mut agents {
            if let Some(request) = receiver.requests(agent).get(*followed) {
                let advice = &request.report["recommendations"][0];
                (*tokens, *followed) = (advice["target_tokens"].as_u64().unwrap(), *followed + 1);
                events.push(json!({"type": "compacted", "agent_id": agent, "tokens_after": tokens,
                    "recommendation_id": advice["id"]}));
            }
            *tokens += STEP;
            assert!(*tokens <= BUDGET, "{agent} has {tokens} tokens");
            events.push(super::call(agent, *tokens as u32));
        }
        site.send(&events);

        // Each round waits for its advice, so that nothing depends on the machine's speed.
        let reports = site.reports();
        let advice = reports.iter().flat_map(|report| report["recommendations"].as_array().unwrap());
        let compacts = |advice: &&Value| advice["trigger"] == true && advice["action"] == "compact_context";
        let owed = advice.filter(compacts).count();
        trigger.until("the round's advice", |trigger| {
            assert!(!trigger.log().contains("max_per_minute has been reached"), "it met the cap");
            (trigger.lines().len() >= owed).then_some(())
        });
    }
    assert!(agents.iter().all(|(_, _, followed)| *followed > 1), "{agents:?}");
}
