//! Each of three bugs is switched on in the production code, and the simulator's ordinary checks must find it.

use std::cell::Cell;
use std::thread::LocalKey;
use std::time::Duration;

use weirline_meta::delivery::planted::{RETIRE_BEFORE_DEAD_LETTER, SKIP_EPOCH_CHECK};
use weirline_sim::history::Breach;
use weirline_sim::swarm::{Fault, Plan, Report, run};

use crate::seeds::passes;

/// Far more than any of them needs. The search keeps the tests true when a change of the code shifts every trace.
const SEEDS: u64 = 100;

/// A seed's own workload, busy and without retention, with these faults alone.
fn plan(seed: u64, nodes: usize, faults: &[Fault]) -> Plan {
    let mut plan = Plan { cores: vec![1; nodes], victim: 1, faults: faults.into(), ..Plan::from_seed(seed) };
    (plan.duration, plan.pace, plan.respite) =
        (Duration::from_secs(5), Duration::from_millis(100), Duration::from_secs(1));
    plan.largest_event_bytes = 64;
    plan.topics.truncate(1);
    let topic = &mut plan.topics[0];
    (topic.replicas, topic.retention_ms, topic.retention_bytes) = (nodes as u32, None, None);
    plan
}

fn with_switch(switch: &'static LocalKey<Cell<bool>>, plan: &Plan) -> Report {
    switch.set(true);
    let report = run(plan);
    switch.set(false);
    report
}

/// Some plan shows `breach` with the bug, and nothing without it.
#[track_caller]
fn is_caught(breach: Breach, plans: impl Fn(u64) -> Plan, with_bug: impl Fn(&Plan) -> Report) {
    let caught = (0..SEEDS).map(plans).find(|plan| with_bug(plan).shows(breach)).expect("no seed shows the bug");
    println!("caught by seed {}", caught.seed);
    passes(&caught);
}

#[test]
fn acknowledging_before_the_sync_loses_an_event() {
    let plans = |seed| plan(seed, 1, &[Fault::CrashInWrite]);
    let with_bug = |plan: &Plan| run(&Plan { tune: |s| s.hub.planted.acknowledge_before_sync = true, ..plan.clone() });
    is_caught(Breach::AcknowledgedEventLost, plans, with_bug);
}

#[test]
fn skipping_the_epoch_check_confirms_an_ack_that_does_not_hold() {
    let plans = |seed| Plan { seeks: true, ..plan(seed, 3, &[Fault::Pause, Fault::Split, Fault::Delay]) };
    is_caught(Breach::DeliveredAfterAck, plans, |plan| with_switch(&SKIP_EPOCH_CHECK, plan));
}

#[test]
fn retiring_before_the_dead_letter_is_written_loses_an_event() {
    let plans = |seed| {
        let mut plan = plan(seed, 1, &[Fault::CrashInWrite]);
        plan.topics[0].subscriptions.iter_mut().for_each(|subscription| subscription.max_attempts = 1);
        plan
    };
    is_caught(Breach::NeitherSettledNorDead, plans, |plan| with_switch(&RETIRE_BEFORE_DEAD_LETTER, plan));
}
