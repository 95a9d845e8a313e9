//! An ordered subscription on which some keys do not move, while their events go on arriving.

use std::collections::BTreeSet;

use weirline_control::delivery::{Command, ConfigChange};
use weirline_delivery::{DeliveryRange, Gap, Settlement};
use weirline_record::{Offset, PartitionId};

use super::rig::{FIRST, KEY, Rig, keyed, offsets, run_of, singles};

const DAY_MS: u64 = 86_400_000;
const STICK: Settlement = Settlement::Nack { delay_ms: Some(DAY_MS), reason: None };

/// One partition of a topic that has `partitions`.
fn ordered(partitions: u32) -> Rig {
    Rig::holding(
        1,
        partitions,
        ConfigChange { ordered: Some(true), max_in_flight: Some(1 << 20), ..Default::default() },
    )
}

/// Publishes an event of each key, which then waits for a day.
fn stick(rig: &mut Rig, keys: &[&str]) {
    rig.publish(0, &keyed(keys));
    let got = rig.pull(u32::MAX);
    assert_eq!(got.len(), keys.len());
    rig.settle(&got, STICK);
}

/// Acks until nothing more comes, and gives the offsets in the order of delivery.
fn drain(rig: &mut Rig) -> Vec<u64> {
    let mut all = Vec::new();
    loop {
        let got = rig.pull(u32::MAX);
        if got.is_empty() && rig.dispatcher.unwritten().next().is_none() {
            rig.advance(50);
            rig.flush();
            return all;
        }
        rig.settle(&got, Settlement::Ack);
        all.extend(offsets(&got));
    }
}

fn stored_entries(rig: &Rig) -> usize {
    let log = &rig.cursor(0).log;
    log.settled.len() + log.failures.len() + log.parked.keys.len()
}

fn lag(rig: &Rig) -> u64 {
    rig.cursor(0).log.lag(0..rig.end(0))
}

/// Publishes batches of a thousand events of the stuck key, with one of another key after every `spacing`.
fn other_keys_flow_past(followers: u64, spacing: usize) -> Rig {
    let mut rig = ordered(8);
    stick(&mut rig, &["stuck"]);
    let others: Vec<_> = (0..1_000 / spacing).map(|key| key.to_string()).collect();
    let keys = others.iter().flat_map(|other| [vec!["stuck"; spacing], vec![other]].concat());
    let batch = run_of(&keyed(&keys.collect::<Vec<_>>()));
    for _ in 0..followers / 1_000 {
        rig.publish_run(0, batch.clone());
        assert_eq!(drain(&mut rig).len(), others.len());
        assert!(rig.dispatcher.entries() < 1_000, "{} in memory", rig.dispatcher.entries());
        assert!(stored_entries(&rig) < 300, "{} in the cursor", stored_entries(&rig));
    }
    assert_eq!((rig.cursor(0).floor(), lag(&rig)), (Offset(0), followers + 1));
    rig
}

#[test]
fn other_keys_flow_past_forty_thousand_events_of_a_stuck_key_in_bounded_memory() {
    let mut rig = other_keys_flow_past(40_000, 4);
    rig.restart();
    rig.bytes_read = 0;
    rig.publish(0, &keyed(&["stuck", "other"]));
    assert_eq!(drain(&mut rig), [rig.end(0) - 1]);
    assert!(rig.bytes_read < 3 << 20, "a new epoch does not read what is parked: {}", rig.bytes_read);
}

#[test]
#[ignore = "takes about 20 s in an unoptimised build"]
fn other_keys_flow_past_ten_million_events_of_a_stuck_key_in_bounded_memory() {
    other_keys_flow_past(10_000_000, 100);
}

#[test]
fn a_key_that_moves_again_gets_each_parked_event_once_and_in_order_through_restarts() {
    let mut rig = ordered(1_024);
    stick(&mut rig, &["stuck"]);
    (0..20).for_each(|_| rig.publish(0, &keyed(&["stuck", "other"].repeat(10))));
    assert_eq!(drain(&mut rig).len(), 200);
    rig.advance(DAY_MS);
    for (turn, expected) in [0].into_iter().chain((1..400).step_by(2)).enumerate() {
        if turn % 23 == 0 {
            rig.restart();
        }
        let mut got = rig.pull(10);
        if got.is_empty() {
            rig.flush();
            got = rig.pull(10);
        }
        assert_eq!((offsets(&got), lag(&rig)), (vec![expected], 201 - turn as u64));
        assert!(rig.cursor(0).floor().0 <= expected);
        rig.settle(&got, Settlement::Ack);
    }
    assert!(rig.is_drained() && stored_entries(&rig) == 1);
}

#[test]
fn other_keys_flow_past_a_thousand_stuck_keys() {
    let (mut rig, names) = (ordered(64), (0..1_000).map(|key| key.to_string()).collect::<Vec<_>>());
    let stuck: Vec<_> = names.iter().map(String::as_str).collect();
    stick(&mut rig, &stuck);
    let batch = run_of(&keyed(&stuck.chunks(50).flat_map(|keys| [keys, &["other"]].concat()).collect::<Vec<_>>()));
    for round in 0..20 {
        if round == 10 {
            rig.restart();
        }
        rig.publish_run(0, batch.clone());
        assert_eq!(drain(&mut rig).len(), 20);
    }
    assert!(rig.dispatcher.entries() < 6_000 && stored_entries(&rig) < 3_000);
    assert_eq!(lag(&rig), 21_000);
}

#[test]
fn a_partition_at_its_limit_of_stuck_keys_goes_on_when_they_move_also_after_a_restart() {
    let (mut rig, names) = (ordered(1_024), (0..300).map(|key| key.to_string()).collect::<Vec<_>>());
    rig.publish_run(0, run_of(&keyed(&names.iter().flat_map(|key| [key.as_str(); 12]).collect::<Vec<_>>())));
    assert_eq!(rig.pull(u32::MAX).len(), 300, "one stretch is judged whole");
    rig.advance(50);
    rig.flush();
    rig.restart();
    assert_eq!(drain(&mut rig).into_iter().collect::<BTreeSet<_>>().len(), 3_600);
    assert!(rig.is_drained());
}

/// A stuck key at offset 0, then a hundred more of its events, each followed by an acked one.
fn with_parked_events() -> Rig {
    let mut rig = ordered(1_024);
    stick(&mut rig, &["stuck"]);
    (0..10).for_each(|_| rig.publish(0, &keyed(&["stuck", "other"].repeat(10))));
    drain(&mut rig);
    assert_eq!(rig.cursor(0).log.parked.keys.len(), 1);
    rig
}

fn set_ordered(rig: &mut Rig, ordered: bool) {
    let topic = rig.state.subscription(KEY.subscription).unwrap().topic;
    let change = ConfigChange { ordered: Some(ordered), ..ConfigChange::default() };
    rig.apply(Command::PutSubscription { topic, name: "s".into(), change, start: Vec::new(), not_before_ms: 0 });
    rig.restart();
}

#[test]
fn parked_events_go_out_once_when_order_is_switched_off() {
    let mut rig = with_parked_events();
    set_ordered(&mut rig, false);
    rig.publish(0, &keyed(&["stuck"; 3]));
    let mut got = drain(&mut rig);
    got.sort_unstable();
    assert_eq!(got, (1..200).step_by(2).chain(201..204).collect::<Vec<_>>());
}

#[test]
fn events_acked_before_order_was_switched_on_are_not_parked() {
    let mut rig = Rig::holding(1, 1_024, ConfigChange::default());
    rig.publish(0, &keyed(&["a"; 40]));
    let got = rig.pull(40);
    rig.settle(&got[30..31], Settlement::Ack);
    set_ordered(&mut rig, true);
    assert_eq!(drain(&mut rig), (0..30).chain(31..40).collect::<Vec<_>>());
}

#[test]
fn parked_events_that_retention_drops_are_reported_and_counted() {
    let mut rig = with_parked_events();
    rig.surroundings.floors[0] = Offset(101);
    rig.dispatcher.rest();
    rig.dispatcher.trimmed(PartitionId(0), Offset(101), rig.now);
    let (mut gaps, mut got): (Vec<Gap>, Vec<DeliveryRange>) = Default::default();
    for _ in 0..200 {
        let deliveries = rig.pull_as(FIRST, 10, usize::MAX);
        rig.settle(&singles(&deliveries), Settlement::Ack);
        got.extend(singles(&deliveries));
        gaps.extend(deliveries.gaps);
    }
    assert!((1..101).step_by(2).all(|lost| gaps.iter().any(|gap| (gap.from.0..gap.to.0).contains(&lost))), "{gaps:?}");
    assert_eq!(offsets(&got), (101..200).step_by(2).collect::<Vec<_>>());
    assert!(rig.is_drained());
    assert_eq!(rig.tally().dropped, 51);
}

#[test]
fn a_write_that_commits_after_parked_events_were_reopened_does_not_settle_them() {
    let mut rig = with_parked_events();
    rig.publish(0, &keyed(&["other"]));
    let got = rig.pull(1);
    rig.dispatcher.settle(&got[0], &Settlement::Ack, rig.now);
    let stray = rig.dispatcher.take_writes(|_| true, rig.now);
    stray.iter().for_each(|write| rig.dispatcher.written(write, false));
    rig.advance(DAY_MS);
    for _ in 0..12 {
        let got = rig.pull(1);
        rig.settle(&got, Settlement::Ack);
    }
    let before = rig.cursor(0).clone();
    rig.commit(stray);
    assert_eq!(rig.cursor(0), &before);
}
