//! Subscriptions take up the new partitions, and an ordered one keeps each key's order.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use weirline_broker::delivery::{Deliveries, Settlement};
use weirline_cursors::planted::READ_PAST_GROWTH;
use weirline_sim::World;

use super::{grow, key_in, keyed};
use crate::delivery::client::{Client, events, numbers, ranges};

/// What comes within a while.
#[track_caller]
fn next(client: Client<'_>) -> Deliveries {
    client.try_pull(100, 2_000).unwrap()
}

#[track_caller]
fn take(client: Client<'_>) -> Vec<u32> {
    let deliveries = next(client);
    client.ack(&ranges(&deliveries));
    numbers(&deliveries)
}

fn ordered(world: &World, partitions: u32) -> Client<'_> {
    Client::new(world, json!({"partitions": partitions}), json!({"ordered": true, "ack_timeout_ms": 600_000}))
}

/// What comes while the key's event from before the growth is unsettled, and what comes once it is settled.
fn deliveries_around_an_ack(nodes: u32) -> [Vec<u32>; 2] {
    let world = World::builder(1).nodes(nodes).cores(2).start();
    let (client, key) = (ordered(&world, 1), key_in(&[(1, 2)]));
    client.publish(vec![keyed(0, &key)]);
    let held = next(client);
    grow(&world, 1, 2);
    client.publish(vec![keyed(1, &key)]);
    let early = take(client);
    client.ack(&ranges(&held));
    [early, take(client)]
}

#[test]
fn key_that_has_moved_waits_for_its_event_in_the_old_partition() {
    for nodes in [1, 3] {
        assert_eq!(deliveries_around_an_ack(nodes), [vec![], vec![1]], "{nodes} nodes");
    }
}

#[test]
fn reading_past_a_growth_lets_an_event_overtake() {
    READ_PAST_GROWTH.set(true);
    let with_bug = deliveries_around_an_ack(1);
    READ_PAST_GROWTH.set(false);
    assert_eq!(with_bug, [vec![1], vec![]]);
}

#[test]
fn backlog_over_several_growths_comes_in_order_also_after_a_seek_and_a_restart() {
    let world = World::builder(2).nodes(3).start();
    let (client, keys) = (ordered(&world, 2), 12);
    let round = |round: u32| (0..keys).map(|key| keyed(round * keys + key, &key.to_string())).collect();
    client.publish(round(0));
    for (number, partitions) in (1..).zip([3, 4, 8]) {
        grow(&world, 1, partitions);
        client.publish(round(number));
    }
    let drain = || {
        let mut next_rounds = vec![0; keys as usize];
        while next_rounds != vec![4; keys as usize] {
            let taken = take(client);
            assert!(!taken.is_empty(), "stuck at {next_rounds:?}");
            for number in taken {
                assert_eq!(number / keys, next_rounds[(number % keys) as usize], "event {number}");
                next_rounds[(number % keys) as usize] += 1;
            }
        }
    };
    drain();
    client.seek(json!({"to": "earliest"})).unwrap();
    drain();
    client.seek(json!({"to": "earliest"})).unwrap();
    (1..=3).for_each(|node| world.restart(node));
    world.run_for(Duration::from_secs(10));
    drain();
}

#[test]
fn dead_letter_lets_its_key_go_on_and_a_doubled_count_waits_for_one_partition_alone() {
    let world = World::builder(3).start();
    let client = ordered(&world, 2);
    let (stuck, free) = (key_in(&[(2, 4)]), key_in(&[(3, 4)]));
    client.publish(vec![keyed(0, &stuck)]);
    let held = next(client);
    grow(&world, 1, 4);
    client.publish(vec![keyed(1, &stuck), keyed(2, &free)]);
    assert_eq!(take(client), [2]);
    client.settle(&ranges(&held), Settlement::Reject).unwrap();
    assert_eq!(take(client), [1]);
}

#[test]
fn earlier_events_that_are_filtered_out_purged_or_skipped_hold_nothing_back() {
    let world = World::builder(6).nodes(3).start();
    let filtered =
        Client::new(&world, json!({"partitions": 1}), json!({"ordered": true, "filters": [{"exact": {"id": "1"}}]}));
    let [skipping, purged] = ["skipping", "purged"].map(|name| Client { name, ..filtered });
    [skipping, purged].iter().for_each(|client| drop(client.put(json!({"ordered": true})).unwrap()));
    let key = key_in(&[(1, 2)]);
    filtered.publish(vec![keyed(0, &key)]);
    grow(&world, 1, 2);
    filtered.publish(vec![keyed(1, &key)]);
    assert_eq!(take(filtered), [1]);
    skipping.seek(json!({"offsets": {"0": 1}})).unwrap();
    assert_eq!(take(skipping), [1]);
    purged.call(async |broker, context| broker.topics().purge(&context, "t").await).unwrap();
    purged.publish(vec![keyed(2, &key)]);
    // An answer may hold only a gap.
    assert_eq!(Vec::from_iter((0..3).flat_map(|_| take(purged))), [2]);
}

#[test]
fn subscription_without_order_waits_for_nothing() {
    let world = World::builder(4).start();
    let (client, key) = (Client::new(&world, json!({"partitions": 1}), json!({})), key_in(&[(1, 2)]));
    client.publish(vec![keyed(0, &key)]);
    assert_eq!(numbers(&next(client)), [0]);
    grow(&world, 1, 2);
    client.publish(vec![keyed(1, &key)]);
    assert_eq!(take(client), [1]);
}

#[test]
fn running_consumers_get_the_new_partitions_from_their_first_events_though_they_began_at_the_end() {
    let world = World::builder(5).nodes(3).cores(2).start();
    let shared = Client::new(&world, json!({"partitions": 1}), json!({"start": "latest"}));
    let broadcast = Client { name: "b", ..shared }.named("one");
    broadcast.put(json!({"mode": "broadcast", "start": "latest"})).unwrap();
    broadcast.put_subscriber(json!({})).unwrap();
    let wildcard = Client::over(&world, "t*", json!({"ordered": true}));
    let seen = [shared, broadcast, wildcard].map(|client| {
        let seen = Rc::new(RefCell::new(Vec::new()));
        let own = seen.clone();
        (seen, client.stream(move |number| own.borrow_mut().push(number)))
    });
    shared.publish(events(0..10, "e"));
    grow(&world, 2, 6);
    shared.at(3).publish(events(10..60, "e"));
    for (seen, _) in &seen {
        world.wait_for("all events", || seen.borrow().len() >= 60);
        seen.borrow_mut().sort_unstable();
        assert_eq!(*seen.borrow(), Vec::from_iter(0..60));
    }
    assert_eq!(shared.view().cursors.len(), 6);
}

#[test]
fn keys_backlog_from_before_a_growth_flows_while_its_partitions_later_events_wait() {
    let world = World::builder(6).start();
    let (client, stuck, busy) = (ordered(&world, 2), key_in(&[(1, 2)]), key_in(&[(0, 2), (0, 3)]));
    client.publish(vec![keyed(0, &stuck)]);
    next(client);
    client.publish((1..101).map(|id| keyed(id, &busy)).collect());
    grow(&world, 1, 3);
    client.publish(vec![keyed(101, &busy)]);
    let now = || client.call(async |broker, _| broker.runtime().now());
    let started = now();
    assert_eq!(Vec::from_iter((0..100).flat_map(|_| take(client))), Vec::from_iter(1..101));
    assert!(now() - started < Duration::from_secs(2), "{:?}", now() - started);
    assert_eq!(take(client), [0; 0]);
}

#[test]
fn consumer_that_pauses_until_its_read_ahead_is_dropped_gets_the_rest_across_a_growth() {
    let world = World::builder(7).start();
    let (client, keys) = (ordered(&world, 2), 12);
    let round = |round: u32| (0..keys).map(|key| keyed(round * keys + key, &key.to_string())).collect();
    client.publish(round(0));
    grow(&world, 1, 3);
    client.publish(round(1));
    let first = client.try_pull(1, 1_000).unwrap();
    world.run_for(Duration::from_secs(10));
    client.ack(&ranges(&first));
    let rest = std::iter::repeat_with(|| take(client)).take_while(|taken| !taken.is_empty()).flatten();
    assert_eq!(rest.count() as u32, 2 * keys - 1);
}
