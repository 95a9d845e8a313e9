//! What a crash or a failed write may and may not do.

use std::time::Duration;

use serde_json::json;
use weirline_broker::Code;
use weirline_broker::delivery::{AttachRequest, Reach, SettleStatus, Settlement};
use weirline_record::{Data, EventBuilder, Limits};
use weirline_sim::World;

use super::client::{Client, NACK, events, numbers, ranges};

fn one_partition(world: &World, subscription: serde_json::Value) -> Client<'_> {
    Client::new(world, json!({"partitions": 1}), subscription)
}

#[test]
fn a_failed_cursor_write_fails_the_ack_and_the_event_comes_again() {
    let world = World::builder(1).nodes(3).start();
    let client = one_partition(&world, json!({}));
    client.publish(events(0..1, "e"));
    let got = ranges(&client.pull());
    world.split(&[1]);
    assert_eq!(client.settle(&got, Settlement::Ack).unwrap_err().code.http_status(), 503);
    world.run_for(Duration::from_secs(5));
    assert_eq!(numbers(&client.at(2).pull()), [0]);
}

#[test]
fn an_ack_from_before_a_restart_retires_no_other_delivery() {
    let world = World::builder(2).cores(2).start();
    let client = one_partition(&world, json!({}));
    client.publish(events(0..2, "e"));
    let before = ranges(&client.pull());
    world.restart(1);
    assert_eq!(client.holders(), [Some(1)], "the lease is back by the time the node is ready");
    let after = ranges(&client.pull());
    assert!(after.len() == 2 && after.iter().all(|range| !before.contains(range)));
    assert_eq!(client.settle(&before, Settlement::Ack).unwrap(), [SettleStatus::Stale; 2]);
    assert_eq!(client.view().lag, Some(2));
}

#[test]
fn a_acks_b_does_not_the_node_is_killed_and_only_b_gets_the_event_again() {
    let world = World::builder(3).cores(2).start();
    let client = one_partition(&world, json!({"mode": "broadcast"}));
    client.publish(events(0..1, "e"));
    assert_eq!((client.named("a").consume(), numbers(&client.named("b").pull())), (vec![0], vec![0]));
    world.restart(1);
    assert_eq!((client.named("a").consume(), client.named("b").consume()), (vec![], vec![0]));
}

#[test]
fn recovery_never_takes_an_open_delivery_for_an_acked_one() {
    let world = World::builder(4).start();
    let client = one_partition(&world, json!({}));
    client.publish(events(0..10, "e"));
    let got = ranges(&client.pull());
    client.ack(&[1, 2, 5, 9].map(|index| got[index]));
    for graceful in [false, true] {
        if graceful {
            world.stop(1);
        }
        world.restart(1);
        let again = client.pull();
        assert_eq!(numbers(&again), [0, 3, 4, 6, 7, 8]);
        assert!(ranges(&again).iter().all(|range| range.attempt == 1));
    }
}

#[test]
fn a_crash_at_each_step_of_dead_lettering_leaves_exactly_one_dead_letter() {
    let world = World::builder(5).start();
    let client = one_partition(&world, json!({"max_attempts": 1}));
    let (mut redelivered, mut finished_by_recovery) = (0, 0);
    // The crash comes one task step later each time, until it comes after the answer to the nack.
    for number in 0.. {
        client.publish(events(number..number + 1, "e"));
        let got = ranges(&client.pull());
        let mut nack = client.start_settle(&got, NACK);
        let crash_at = world.steps() + u64::from(number);
        world.wait_for("the step of the crash", || world.steps() >= crash_at);
        let answered = futures_util::FutureExt::now_or_never(&mut nack).is_some();
        world.restart(1);
        world.run_for(Duration::from_millis(100));
        let again = ranges(&client.pull());
        client.settle(&again, NACK).unwrap();
        redelivered += again.len();
        finished_by_recovery += usize::from(again.is_empty() && !answered);
        let view = client.view();
        assert_eq!((view.dead_letters, view.lag), (u64::from(number) + 1, Some(0)), "after a crash at step {number}");
        if answered {
            break;
        }
    }
    assert!(redelivered > 0 && finished_by_recovery > 0, "{redelivered} and {finished_by_recovery}");
    for (letter, number) in client.dead_letters().iter().zip(0..) {
        assert_eq!(letter.event.bytes(), events(number..number + 1, "e")[0].bytes());
    }
}

#[test]
fn a_cursor_that_starts_with_a_dead_letter_still_hears_of_new_events() {
    for steps in 0.. {
        let world = World::builder(5).start();
        let client = one_partition(&world, json!({"max_attempts": 1}));
        client.publish(events(0..1, "e"));
        let mut nack = client.start_settle(&ranges(&client.pull()), NACK);
        let crash_at = world.steps() + steps;
        world.wait_for("the step of the crash", || world.steps() >= crash_at);
        if futures_util::FutureExt::now_or_never(&mut nack).is_some() {
            break;
        }
        world.restart(1);
        let mut stream = world.spawn_on(1, 0, async |broker, context| {
            let request = AttachRequest { subscriber: None, reach: Reach::EveryNode, prefetch: None };
            let consumer = broker.consumers().attach(&context, "t", "s", request).await.unwrap();
            // The dead letter is written before the consumer asks for anything.
            broker.runtime().sleep(Duration::from_millis(100)).await;
            while !numbers(&consumer.next(5, usize::MAX).await.unwrap()).contains(&1) {}
        });
        world.run_for(Duration::from_millis(200));
        client.publish(events(1..2, "e"));
        world.run_for(Duration::from_millis(100));
        assert!(futures_util::FutureExt::now_or_never(&mut stream).is_some(), "after a crash at step {steps}");
    }
}

#[test]
fn a_failed_dead_letter_write_leaves_the_delivery_open() {
    let world = World::builder(6).settings(|settings| settings.raft.reserve_bytes = 64 << 20).start();
    let client = one_partition(&world, json!({"max_attempts": 1}));
    let data = vec![7; 900_000];
    client.publish(vec![
        EventBuilder::new("0", "/test", "e").data(Data::Bytes(&data)).build(&Limits::default()).unwrap(),
    ]);
    // Only the metadata log may use the reserve.
    world.node(1).disk().set_capacity(Some(60 << 20));
    world.restart(1);
    let got = ranges(&client.pull());
    client.settle(&got, Settlement::Nack { delay_ms: None, reason: Some("bad input".into()) }).unwrap();
    world.run_for(Duration::from_secs(5));
    assert_eq!((client.view().lag, client.dead_letters().len()), (Some(1), 0));
    world.node(1).disk().set_capacity(None);
    world.run_for(Duration::from_secs(5));
    let letters = client.dead_letters();
    assert_eq!((client.view().lag, letters.len(), &*letters[0].reason), (Some(0), 1, "bad input"));
}

#[test]
fn failed_attempts_survive_a_crash_and_timeouts_end_in_a_dead_letter_with_nobody_pulling() {
    let world = World::builder(7).start();
    let client = one_partition(&world, json!({"max_attempts": 2, "ack_timeout_ms": 10_000}));
    client.publish(events(0..1, "e"));
    client.settle(&ranges(&client.pull()), NACK).unwrap();
    world.restart(1);
    assert_eq!(ranges(&client.try_pull(1, 5_000).unwrap())[0].attempt, 2);
    world.run_for(Duration::from_secs(11));
    let letters = client.dead_letters();
    assert_eq!((letters.len(), letters[0].attempts, &*letters[0].reason), (1, 2, "the ack timeout passed"));
}

#[test]
fn in_a_metadata_outage_delivery_stops_and_then_resumes_by_itself() {
    let world = World::builder(8).nodes(3).start();
    let client = one_partition(&world, json!({}));
    client.publish(events(0..2, "e"));
    let got = ranges(&client.try_pull(1, 0).unwrap());
    (1..=3).for_each(|node| world.split(&[node]));
    world.run_for(Duration::from_secs(3));
    assert_eq!(client.try_pull(1, 0).unwrap_err().code, Code::Unavailable);
    assert_eq!(client.settle(&got, Settlement::Extend).unwrap_err().code, Code::Unavailable);
    world.heal();
    world.wait_until_ready();
    assert!(numbers(&client.try_pull(10, 5_000).unwrap()).contains(&1));
}
