//! `rotwatch grow`. The simulation interrupts it at every step; here it is on the real broker.

use std::ops::Range;
use std::process::Stdio;
use std::time::Duration;

use super::*;

const AGENTS: u32 = 40;

/// A call from every agent in each second. Their contexts grow, so a report depends on all before it.
fn rounds(seconds: Range<u32>) -> String {
    let call = |second: u32, agent| json!({"type": "llm_call", "agent_id": format!("agent-{agent}"), "model": "gpt-4o", "timestamp": 1_772_355_600 + second, "input_tokens": 12_000 * (second + 1)});
    lines(&Vec::from_iter(seconds.flat_map(|second| (0..AGENTS).map(move |agent| call(second, agent)))))
}

fn await_rounds(deployment: &Deployment, count: u32) {
    assert_same_reports(deployment.await_reports((count * AGENTS) as usize), replay(&rounds(0..count)));
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn growing_keeps_sessions_and_waiting_events_though_it_is_killed_half_way() {
    let deployment = Deployment::new();
    let daemon = start(&deployment).ready();
    deployment.send(&rounds(0..3));
    await_rounds(&deployment, 3);
    daemon.stop();
    deployment.send(&rounds(3..6));
    assert_contains(&run(deployment.rotwatch("grow").arg("2"), "").error(), "can't take any away");

    let mut first_try = deployment.rotwatch("grow").arg("7").stdout(Stdio::null()).spawn().unwrap();
    // From here it waits six seconds for producers, so it can't have finished.
    let observer: BaseConsumer = deployment.client().create().unwrap();
    eventually("more partitions", || {
        let metadata =
            observer.fetch_metadata(Some(&deployment.topic("events")), Duration::from_secs(5)).ok()?;
        (metadata.topics()[0].partitions().len() == 7).then_some(())
    });
    first_try.kill().unwrap();
    assert!(!first_try.wait().unwrap().success());
    assert_contains(&start(&deployment).failure(), "`rotwatch grow` hasn't finished");

    deployment.send(&rounds(6..8));
    let grown = run(deployment.rotwatch("grow").args(["7", "--format", "json"]), "").ok().json().remove(0);
    assert_eq!([&grown["partitions"], &grown["sessions"]], [7, AGENTS]);
    deployment.send(&rounds(8..10));
    let daemon = start(&deployment).ready();
    await_rounds(&deployment, 10);
    daemon.stop();
    assert!(
        deployment.records("events").iter().all(|event| !event.headers.contains_key("rotwatch-forwarded"))
    );
}

#[test]
#[ignore = "needs servers: run scripts/test"]
fn partitions_that_were_added_by_hand_show_with_their_lag_until_grow_takes_them_up() {
    let deployment = Deployment::new();
    let running = start(&deployment).ready();
    deployment.send(&rounds(0..2));
    await_rounds(&deployment, 2);
    add_partitions(&deployment, "events", 8);
    let cause = format!("{} has gained partitions", deployment.topic("events"));
    let stalled = || running.await_part("score.0", "stalled", &cause);
    stalled();
    deployment.send(&rounds(2..4));
    let waiting =
        deployment.records("events").iter().filter(|event| event.partition >= Deployment::PARTITIONS).count();
    assert!(waiting > 0);
    eventually("the lag", || (stalled()["lag"] == waiting).then_some(()));

    assert_contains(&run(&mut deployment.rotwatch("grow"), "").error(), "stop every scorer first");
    running.stop();
    assert_contains(&start(&deployment).failure(), "run `rotwatch grow 8`");
    run(&mut deployment.rotwatch("grow"), "").ok();
    let _daemon = start(&deployment);
    deployment.send(&rounds(4..6));
    await_rounds(&deployment, 6);
}
