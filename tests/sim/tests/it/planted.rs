//! Each of these bugs is switched on in the production code, and the simulator's ordinary checks must find it.

use std::cell::Cell;
use std::thread::LocalKey;
use std::time::Duration;

use serde_json::json;
use weirline_broker::delivery::{SettleStatus, Settlement};
use weirline_cursors::planted::{BLAME_BYSTANDERS, READ_PAST_GROWTH, RETIRE_BEFORE_DEAD_LETTER, SKIP_EPOCH_CHECK};
use weirline_sim::history::*;
use weirline_sim::swarm::{Fault, Plan, Report, run};
use weirline_sim::{Weather, World};
use weirline_store::planted::FORGET_JOURNALED_COMMITS;

use crate::delivery::client::{Client, events, ranges};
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
    plan.restore_cores.clear();
    plan.mirror_cores.clear();
    plan.wildcards = false;
    plan.compaction = None;
    plan.grows = false;
    let topic = &mut plan.topics[0];
    (topic.replicas, topic.retention_ms, topic.retention_bytes) = (nodes as u32, None, None);
    plan
}

pub fn with_switch<T>(switch: &'static LocalKey<Cell<bool>>, work: impl FnOnce() -> T) -> T {
    switch.set(true);
    let result = work();
    switch.set(false);
    result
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
    let with_bug = |plan: &Plan| run(&Plan { tune: |s| s.raft.planted.acknowledge_before_sync = true, ..plan.clone() });
    is_caught(Breach::AcknowledgedEventLost, plans, with_bug);
}

#[test]
fn reusing_the_journal_before_the_segments_have_its_commits_loses_an_event() {
    let plans = |seed| plan(seed, 1, &[Fault::Crash]);
    is_caught(Breach::AcknowledgedEventLost, plans, |plan| with_switch(&FORGET_JOURNALED_COMMITS, || run(plan)));
}

#[test]
fn reading_past_a_growth_breaks_a_key_s_order() {
    let plans = |seed| Plan { grows: true, ..plan(seed, 1, &[]) };
    let shows = |plan: &Plan| with_switch(&READ_PAST_GROWTH, || run(plan)).failures.concat().contains("overtook");
    passes(&(0..SEEDS).map(plans).find(shows).expect("no seed shows the bug"));
}

/// What the checker finds when an ack is held up on the wire until another node has its cursor and delivers again.
/// Random faults line that up too seldom for a quick test.
fn breaches_of_an_ack_that_outlives_its_lease() -> Vec<Breach> {
    let world = World::builder(8).nodes(3).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    client.publish(events(0..1, "e"));
    let pull = |node| {
        let (asked, range) = (world.now(), ranges(&client.at(node).pull())[0]);
        let (cursor, epoch) = (Cursor { subscriber: 0, partition: 0 }, range.cursor.epoch.0);
        let id = DeliveryId { cursor, offset: range.offset.0, epoch, replay: 0, attempt: range.attempt, round: 0 };
        (range, Delivery { id, found: Found { event: 0, digest: 0 }, asked, received: world.now(), process: (node, 1) })
    };
    let (range, first) = pull(3);
    world.set_weather(Weather { cuts_hold_frames: true, ..Weather::default() });
    world.split(&[3]);
    let (began, ack) = (world.now(), client.at(3).start_settle(&[range], Settlement::Ack));
    world.run_for(Duration::from_millis(3_500));
    let (_, second) = pull(1);
    world.heal();
    let outcome = match world.finish(ack).unwrap().as_deref() {
        Ok([SettleStatus::Ok]) => Outcome::Done(world.now(), ()),
        Ok(_) => Outcome::Refused,
        Err(_) => Outcome::Unknown,
    };
    let history = History {
        topics: vec![Topic::default()],
        subscribers: vec![Subscriber { max_attempts: 6, ..Subscriber::default() }],
        events: vec![Event::default()],
        publishes: vec![Publish { event: 0, began: Duration::ZERO, outcome: Outcome::Unknown }],
        acks: vec![Ack { id: first.id, began, outcome }],
        deliveries: vec![first, second],
        ..History::default()
    };
    history.check().iter().map(|violation| violation.breach).collect()
}

#[test]
fn skipping_the_epoch_check_confirms_an_ack_that_does_not_hold() {
    assert_eq!(breaches_of_an_ack_that_outlives_its_lease(), []);
    assert_eq!(with_switch(&SKIP_EPOCH_CHECK, breaches_of_an_ack_that_outlives_its_lease), [Breach::DeliveredAfterAck]);
}

#[test]
fn retiring_before_the_dead_letter_is_written_loses_an_event() {
    let plans = |seed| {
        let mut plan = plan(seed, 1, &[Fault::CrashInWrite]);
        plan.topics[0].subscriptions.iter_mut().for_each(|subscription| subscription.max_attempts = 1);
        plan
    };
    is_caught(Breach::NeitherSettledNorDead, plans, |plan| with_switch(&RETIRE_BEFORE_DEAD_LETTER, || run(plan)));
}

#[test]
fn counting_an_attempt_for_all_that_a_lost_consumer_had_blames_a_bystander() {
    let plans = |seed| Plan { seeks: false, ..plan(seed, 1, &[]) };
    is_caught(Breach::BystanderBlamed, plans, |plan| with_switch(&BLAME_BYSTANDERS, || run(plan)));
}
