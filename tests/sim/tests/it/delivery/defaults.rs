//! What default settings do to healthy events when consumers or nodes misbehave, and what idleness may take.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use weirline_broker::delivery::{AttachRequest, Reach, Settlement};
use weirline_record::time::format_rfc3339;
use weirline_sim::World;

use super::client::{Client, NACK, events, numbers, ranges};
use super::subscriptions::{large, start_offset};

fn dead_numbers(client: Client) -> Vec<String> {
    client.dead_letters().iter().map(|letter| letter.event.view().id().to_owned()).collect()
}

/// One life of a process that is attached at each of `nodes`. It dies of event 0 or
/// after two seconds, with whatever it has from any node.
fn live_once(world: &World, nodes: &[u32], handled: &Rc<RefCell<Vec<u32>>>) {
    let dead = Rc::new(Cell::new(false));
    let stream = |&node: &u32| {
        let (dead, handled) = (dead.clone(), handled.clone());
        world.spawn_on(node, 0, async move |broker, context| {
            let request = AttachRequest { reach: Reach::EveryNode, ..AttachRequest::default() };
            let consumer = broker.consumers().attach(&context, "t", "s", request).await.unwrap();
            while !dead.get() {
                let next = broker.runtime().timeout(Duration::from_millis(20), consumer.next(100, usize::MAX));
                for run in next.await.map(Result::unwrap).unwrap_or_default().runs {
                    for (range, event) in run.iter() {
                        broker.runtime().sleep(Duration::from_millis(10)).await;
                        dead.set(dead.get() || event.id() == "0");
                        if !dead.get() {
                            handled.borrow_mut().push(event.id().parse().unwrap());
                            drop(consumer.settle(vec![range], Settlement::Ack));
                        }
                    }
                }
            }
        })
    };
    let streams: Vec<_> = nodes.iter().map(stream).collect();
    world.run_for(Duration::from_secs(2));
    dead.set(true);
    streams.into_iter().for_each(|stream| world.finish(stream).unwrap());
}

#[test]
fn poison_is_the_only_dead_letter_of_a_consumer_that_is_attached_everywhere_or_moves_from_node_to_node() {
    for (seed, lives) in [(1, [&[1, 2, 3][..]; 3]), (2, [&[1], &[2], &[3]])] {
        let world = World::builder(seed).nodes(3).start();
        let client = Client::new(&world, json!({"partitions": 3}), json!({}));
        client.publish(events(0..100, "e"));
        let handled = Rc::default();
        for nodes in lives.iter().cycle().take(40).take_while(|_| client.view().lag != Some(0)) {
            live_once(&world, nodes, &handled);
        }
        assert_eq!((dead_numbers(client), client.view().lag), (vec!["0".to_owned()], Some(0)));
        assert!((1..100).all(|number| handled.borrow().contains(&number)));
    }
}

#[test]
fn late_ack_withdraws_the_dead_letter_also_when_it_is_sent_to_another_node() {
    let world = World::builder(3).nodes(3).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({"max_attempts": 1}));
    client.publish(events(0..1, "e"));
    let got = ranges(&client.pull());
    world.run_for(Duration::from_secs(60));
    assert_eq!(dead_numbers(client), ["0"]);
    let holder = super::client::redirect(client.at(2).settle(&got, Settlement::Ack));
    client.at(holder).ack(&got);
    assert_eq!(client.view().dead_letters, 0);
}

#[test]
fn open_deliveries_that_drop_oldest_takes_are_freed_and_reported_without_a_timeout() {
    let world = World::builder(4).start();
    let topic = json!({"partitions": 1, "retention_bytes": 1_000_000, "on_full": "drop_oldest"});
    let client = Client::new(&world, topic, json!({"max_in_flight": 2, "ack_timeout_ms": 3_600_000}));
    (0..2).for_each(|number| client.publish(large(number)));
    assert_eq!(numbers(&client.pull()), [0, 1]);
    (2..30).for_each(|number| client.publish(large(number)));
    world.run_for(Duration::from_secs(10));
    let (start, deliveries) = (start_offset(client), client.pull());
    let lost: u64 = deliveries.gaps.iter().map(|gap| gap.to.0 - gap.from.0).sum();
    assert_eq!((lost, numbers(&deliveries)), (start, vec![start as u32, start as u32 + 1]));
}

#[test]
fn idle_subscriber_keeps_its_filters_and_dead_letters_but_not_the_events() {
    let world = World::builder(5).start();
    let subscription = json!({"mode": "multicast", "subscriber_idle_ms": 8_000, "max_attempts": 1});
    let client = Client::new(&world, json!({"partitions": 1, "retention_ms": 4_000}), subscription);
    let (eu, failing) = (client.named("eu"), client.named("failing"));
    eu.put_subscriber(json!({"filters": [{"exact": {"type": "eu"}}]})).unwrap();
    client.named("plain").put_subscriber(json!({})).unwrap();
    client.publish(events(0..1, "us"));
    failing.settle(&ranges(&failing.pull()), NACK).unwrap();
    client.publish(events(1..3, "eu"));
    world.run_for(Duration::from_secs(40));
    assert_eq!((client.view().subscribers, dead_numbers(client), start_offset(client)), (2, vec!["0".to_owned()], 3));

    client.publish([events(3..4, "us"), events(4..5, "eu")].concat());
    let deliveries = eu.pull();
    let gaps: Vec<_> = deliveries.gaps.iter().map(|gap| (gap.from.0, gap.to.0)).collect();
    assert_eq!((gaps, numbers(&deliveries)), (vec![(0, 3)], vec![4]));
    world.run_for(Duration::from_secs(20));
    assert!(start_offset(client) <= 4, "it holds what it has not settled again");
}

#[test]
fn start_or_seek_in_the_future_passes_over_what_is_stored_before_it() {
    let world = World::builder(6).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    let soon = format_rfc3339(client.call(async |broker, _| broker.runtime().wall_ms()) + 10_000);
    let (later, named) = (Client { name: "later", ..client }, Client { name: "named", ..client }.named("a"));
    later.put(json!({"start": soon})).unwrap();
    named.put(json!({"start": soon, "mode": "broadcast"})).unwrap();
    named.put_subscriber(json!({})).unwrap();
    client.seek(json!({"to": soon})).unwrap();
    client.publish(events(0..2, "e"));
    assert_eq!(later.consume(), [0; 0]);
    world.run_for(Duration::from_secs(10));
    client.publish(events(2..3, "e"));
    assert_eq!([client, later, named].map(Client::consume), [[2], [2], [2]]);
    later.seek(json!({"to": "earliest"})).unwrap();
    assert_eq!(later.consume(), [0, 1, 2]);
}
