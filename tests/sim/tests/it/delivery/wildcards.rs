//! One subscription over many topics: which topics it has, and that it keeps every promise of one over a single topic.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::Code;
use weirline_broker::delivery::{Deliveries, SettleStatus, Settlement};
use weirline_cursors::planted::RETAIN_FOR_NO_WILDCARD;
use weirline_record::{Event, EventBuilder, Limits};
use weirline_sim::World;

use super::client::{Client, NACK, events, numbers, parse, ranges};

pub fn make(client: Client, topic: &str, settings: Value) {
    let topic = topic.to_owned();
    client.call(async move |broker, context| broker.topics().put(&context, &topic, parse(settings)).await).unwrap();
}

pub fn publish(client: Client, topic: &str, events: Vec<Event>) {
    let topic = topic.to_owned();
    client.call(async move |broker, context| broker.publisher().publish(&context, &topic, events).await).unwrap();
}

/// Makes a topic of one partition, with these events.
pub fn fill(client: Client, topic: &str, numbers: std::ops::Range<u32>) {
    make(client, topic, json!({"partitions": 1}));
    publish(client, topic, events(numbers, "e"));
}

pub fn keyed(id: u32, key: &str) -> Event {
    EventBuilder::new(&id.to_string(), "/test", "e").attribute("partitionkey", key).build(&Limits::default()).unwrap()
}

fn delete(client: Client, topic: &'static str) {
    client.call(async move |broker, context| broker.topics().delete(&context, topic).await).unwrap();
}

/// Each delivery as `topic/partition/offset`, sorted.
fn places(deliveries: &Deliveries) -> Vec<String> {
    let place = |range: weirline_broker::delivery::DeliveryRange| {
        let (topic, partition) = deliveries.place(range.cursor.partition);
        format!("{}/{partition}/{}", topic.unwrap(), range.offset)
    };
    let mut places: Vec<String> = ranges(deliveries).into_iter().map(place).collect();
    places.sort();
    places
}

fn matched(client: Client) -> Vec<String> {
    client.view().matched_topics.unwrap()
}

#[test]
fn older_topics_join_at_the_start_and_later_ones_from_their_first_event() {
    let world = World::builder(1).nodes(3).cores(2).start();
    let none = Client::over(&world, "nothing.*", json!({}));
    let early = Client { topic: "orders.*", name: "early", ..none };
    fill(early, "orders.eu", 0..2);
    fill(early, "invoices", 2..3);
    let late = Client { name: "late", ..early };
    early.put(json!({"topics": "orders.*"})).unwrap();
    late.put(json!({"topics": "orders.*", "start": "latest"})).unwrap();
    fill(early.at(2), "orders.us", 3..4);
    publish(early.at(3), "orders.eu", events(4..5, "e"));
    assert_eq!(places(&early.pull()), ["orders.eu/0/0", "orders.eu/0/1", "orders.eu/0/2", "orders.us/0/0"]);
    assert_eq!(places(&late.pull()), ["orders.eu/0/2", "orders.us/0/0"]);
    assert_eq!(matched(late.at(3)), ["orders.eu", "orders.us"]);
    assert_eq!(late.put(json!({"topics": "*"})).unwrap_err().code, Code::Conflict);
    assert_eq!(Client { name: "late", ..none }.try_pull(1, 0).err().map(|it| it.code), Some(Code::NotFound));
    assert_eq!((none.view().lag, none.pull().count()), (Some(0), 0));
}

#[test]
fn attached_streams_get_the_events_of_topics_that_come_and_outlive_those_that_go() {
    let world = World::builder(2).nodes(3).cores(2).start();
    let (client, seen) = (Client::over(&world, "a.*", json!({})), Rc::new(RefCell::new(BTreeSet::new())));
    for node in 1..=3 {
        let seen = seen.clone();
        client.at(node).stream(move |number| seen.borrow_mut().extend([number]));
    }
    for round in 0..3 {
        make(client, "a.x", json!({"partitions": 3}));
        publish(client, "a.x", events(round * 20..round * 20 + 20, "e"));
        world.wait_for("the new topic's events", || seen.borrow().len() as u32 == round * 20 + 20);
        delete(client, "a.x");
    }
    world.run_for(Duration::from_secs(30));
    for broker in (0..2).map(|core| world.node(1).broker(core).unwrap()) {
        let groups = broker.inspect().cursor_groups().replicas();
        assert_eq!(groups.iter().map(|it| it.state().cursors().count()).sum::<usize>(), 0, "cursors are left behind");
    }
}

/// What is delivered of a topic that was made later, and whose events were old enough to go before anyone asked.
fn delivered_after_retention() -> Vec<u32> {
    let world = World::builder(3).start();
    let client = Client::over(&world, "a.*", json!({}));
    make(client, "a.brief", json!({"partitions": 1, "retention_ms": 1_000}));
    publish(client, "a.brief", events(0..3, "e"));
    world.run_for(Duration::from_secs(20));
    world.restart(1);
    world.run_for(Duration::from_secs(20));
    let delivered = client.consume();
    world.run_for(Duration::from_secs(20));
    let topic = client.call(async |broker, context| broker.topics().get(&context, "a.brief").await).unwrap();
    assert_eq!(topic.partition_states[0].start_offset.unwrap().0, 3, "what is settled goes");
    delivered
}

#[test]
fn retention_waits_for_a_subscription_that_has_never_read_the_topic() {
    assert_eq!(delivered_after_retention(), [0, 1, 2]);
    RETAIN_FOR_NO_WILDCARD.set(true);
    let with_bug = delivered_after_retention();
    RETAIN_FOR_NO_WILDCARD.set(false);
    assert_eq!(with_bug, [0; 0]);
}

#[test]
fn crash_at_any_step_of_making_a_topic_leaves_it_joined_or_unmade() {
    let world = World::builder(4).start();
    let client = Client::over(&world, "a.*", json!({}));
    for number in 0u64.. {
        let mut made = world.spawn_on(1, 0, async move |broker, context| {
            broker.topics().put(&context, &format!("a.{number}"), parse(json!({"partitions": 1}))).await
        });
        let crash_at = world.steps() + 6 * number;
        world.wait_for("the step of the crash", || world.steps() >= crash_at);
        let answered = futures_util::FutureExt::now_or_never(&mut made).is_some();
        world.restart(1);
        let topics = client.call(async |broker, context| broker.topics().list(&context).await).unwrap();
        assert_eq!(matched(client), Vec::from_iter(topics.into_iter().map(|topic| topic.name)), "at step {number}");
        if answered || matched(client).len() == 3 {
            break;
        }
    }
    let topics = matched(client);
    topics.iter().for_each(|topic| publish(client, topic, events(0..1, "e")));
    assert_eq!(places(&client.pull()), Vec::from_iter(topics.iter().map(|topic| format!("{topic}/0/0"))));
}

#[test]
fn deleted_topic_takes_its_deliveries_and_letters_along_and_its_name_starts_afresh() {
    let world = World::builder(5).start();
    let client = Client::over(&world, "a.*", json!({"max_attempts": 1}));
    fill(client, "a.x", 0..2);
    let old = ranges(&client.pull());
    client.settle(&old[..1], NACK).unwrap();
    fill(client, "a.y", 2..3);
    let other = ranges(&client.pull());
    delete(client, "a.x");
    assert_eq!((client.view().lag, client.view().dead_letters, client.dead_letters().len()), (Some(1), 0, 0));
    fill(client, "a.x", 3..5);
    assert_eq!(places(&client.pull()), ["a.x/0/0", "a.x/0/1"]);
    assert_eq!(client.settle(&old[1..], Settlement::Ack).unwrap(), [SettleStatus::Unknown]);
    client.ack(&other);
    assert_eq!(client.view().lag, Some(2));
}

#[test]
fn key_waits_only_behind_its_own_topics_event_and_the_limit_is_for_all_topics() {
    let world = World::builder(6).start();
    let client = Client::over(&world, "a.*", json!({"ordered": true}));
    for (topic, first) in [("a.x", 0), ("a.y", 10)] {
        make(client, topic, json!({"partitions": 2}));
        publish(client, topic, vec![keyed(first, "k"), keyed(first + 1, "k")]);
    }
    assert_eq!([client.consume(), client.consume()], [[0, 10], [1, 11]]);
    let narrow = Client { name: "narrow", ..client };
    narrow.put(json!({"topics": "a.*", "max_in_flight": 3})).unwrap();
    assert_eq!(narrow.pull().count() + narrow.pull().count(), 3);
}

#[test]
fn letters_name_their_topics_and_are_replayed_and_sought_by_topic_after_a_crash() {
    let world = World::builder(7).nodes(3).start();
    let client = Client::over(&world, "a.*", json!({"max_attempts": 1}));
    fill(client, "a.x", 0..2);
    fill(client, "a.y", 2..4);
    client.settle(&ranges(&client.pull()), NACK).unwrap();
    world.run_for(Duration::from_secs(3));
    world.nodes().iter().for_each(|node| node.crash());
    world.nodes().iter().for_each(|node| node.start());
    world.wait_until_ready();
    let letters =
        client.dead_letters().into_iter().map(|it| format!("{}/{}/{}", it.topic.unwrap(), it.partition, it.offset));
    assert_eq!(Vec::from_iter(letters), ["a.x/0/0", "a.x/0/1", "a.y/0/0", "a.y/0/1"]);
    assert_eq!(client.replay(json!({"topic": "a.y", "partition": 0, "offsets": [1]})), 1);
    assert_eq!(client.consume(), [3]);
    assert_eq!(client.replay(json!({"topic": "a.x"})), 2);
    assert_eq!(client.consume(), [0, 1]);

    assert_eq!(client.seek(json!({"offsets": {"0": 0}})).unwrap_err().code, Code::Invalid);
    client.seek(json!({"topic": "a.y", "offsets": {"0": 1}})).unwrap();
    assert_eq!(client.consume(), [3]);
    client.seek(json!({"to": "earliest"})).unwrap();
    assert_eq!(client.consume(), [0, 1, 2, 3]);
}

#[test]
fn each_subscriber_has_every_topic_whenever_either_was_made() {
    let world = World::builder(8).cores(2).start();
    let client = Client::over(&world, "a.*", json!({"mode": "broadcast", "start": "latest"}));
    fill(client, "a.gone", 0..1);
    fill(client, "a.x", 1..2);
    delete(client, "a.gone");
    assert_eq!(client.named("first").consume(), [0; 0]);
    fill(client, "a.y", 2..3);
    assert_eq!(client.named("second").consume(), [0; 0]);
    publish(client, "a.x", events(3..4, "e"));
    assert_eq!((client.named("first").consume(), client.named("second").consume()), (vec![2, 3], vec![3]));
}

#[test]
fn added_partitions_join_too() {
    let world = World::builder(9).start();
    let client = Client::over(&world, "a.*", json!({}));
    fill(client, "a.x", 0..1);
    fill(client, "a.y", 1..2);
    assert_eq!(client.consume(), [0, 1]);
    make(client, "a.x", json!({"partitions": 3}));
    publish(client, "a.x", events(2..30, "e"));
    let deliveries = client.pull();
    assert_eq!(numbers(&deliveries), Vec::from_iter(2..30));
    assert!(places(&deliveries).contains(&"a.x/2/0".to_owned()), "{:?}", places(&deliveries));
}

#[test]
fn event_that_kills_its_consumer_costs_another_topics_event_no_attempt() {
    let world = World::builder(10).start();
    let client = Client::over(&world, "a.*", json!({"max_attempts": 2, "ack_timeout_ms": 1_000, "backoff_ms": [10]}));
    (0..4).for_each(|number| fill(client, &format!("a.{number}"), number..number + 1));
    for _ in 0..30 {
        // The consumer dies with all that it has whenever it is given the first event.
        let deliveries = client.try_pull(100, 1_500).unwrap();
        if !numbers(&deliveries).contains(&0) {
            client.ack(&ranges(&deliveries));
        }
    }
    let letters = client.dead_letters();
    assert_eq!(Vec::from_iter(letters.iter().map(|letter| letter.topic.as_deref())), [Some("a.0")]);
    assert_eq!(client.view().lag, Some(0));
}
