//! Replays of ranges of time, and what a dead letter keeps of a Kafka record.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::delivery::{Deliveries, ReplayState, ReplayView};
use weirline_broker::{Code, Problem};
use weirline_cursors::planted::{READ_PAST_GROWTH, RETAIN_FOR_NO_REPLAY};
use weirline_record::time::format_rfc3339;
use weirline_record::{KafkaBatchBuilder, KafkaFields, Limits, PartitionId, ProducerId};
use weirline_sim::{Task, World};

use super::client::{Client, NACK, events, numbers, parse, ranges};
use super::wildcards::{fill, keyed, make};

fn begin(client: Client, request: Value) -> Task<Result<ReplayView, Problem>> {
    let (topic, name) = (client.topic, client.name);
    client.world.spawn_on(client.node, client.core, async move |broker, context| {
        broker.replays().start(&context, topic, name, parse(request)).await
    })
}

pub fn start(client: Client, request: Value) -> Result<ReplayView, Problem> {
    client.world.finish(begin(client, request)).unwrap()
}

fn cancel(client: Client, id: u64) -> ReplayView {
    let (topic, name) = (client.topic, client.name);
    client.call(async move |broker, context| broker.replays().cancel(&context, topic, name, id).await).unwrap()
}

/// The state of each and what is left of it, the latest first.
fn progress(client: Client) -> Vec<(ReplayState, u64)> {
    let (topic, name) = (client.topic, client.name);
    let all = client.call(async move |broker, context| broker.replays().list(&context, topic, name).await).unwrap();
    all.iter().map(|replay| (replay.state, replay.remaining)).collect()
}

/// A time that lies between the publishes before the call and those after it.
fn mark(client: Client) -> String {
    client.world.run_for(Duration::from_millis(500));
    let now_ms = client.call(async |broker, _| broker.runtime().wall_ms());
    client.world.run_for(Duration::from_millis(500));
    format_rfc3339(now_ms)
}

/// A subscription that has settled these events, in one partition.
fn after_consuming(world: &World, subscription: Value, count: u32) -> Client<'_> {
    let client = Client::new(world, json!({"partitions": 1}), subscription);
    client.publish(events(0..count, "e"));
    assert_eq!(client.consume().len(), count as usize);
    client
}

#[test]
fn range_comes_again_through_both_filters_to_one_subscription_whose_cursors_stay() {
    let world = World::builder(1).nodes(3).cores(2).start();
    let client = Client::new(&world, json!({"partitions": 3}), json!({"filters": [{"not": {"exact": {"id": "12"}}}]}));
    let other = Client { name: "other", ..client };
    other.put(json!({})).unwrap();
    client.publish(events(0..10, "paid"));
    let from = mark(client);
    client.publish([events(10..15, "paid"), events(15..20, "shipped")].concat());
    let to = mark(client);
    client.publish(events(20..30, "paid"));
    assert_eq!((client.consume().len(), other.consume().len()), (29, 30));
    world.run_for(Duration::from_secs(1));
    let offsets = || Vec::from_iter(client.view().cursors.iter().map(|cursor| cursor.offset));
    let before = offsets();

    let replay = start(client.at(2), json!({"from": from, "to": to, "filters": [{"sql": "type = 'paid'"}]})).unwrap();
    assert_eq!((replay.id, replay.state, replay.events, client.view().lag), (1, ReplayState::Running, 10, Some(10)));
    assert_eq!(offsets(), before);
    assert_eq!((client.consume(), other.consume()), (vec![10, 11, 13, 14], vec![]));
    world.run_for(Duration::from_secs(3));
    assert_eq!(
        (progress(client), client.view().lag, client.view().dropped),
        (vec![(ReplayState::Done, 0)], Some(0), 0)
    );
    assert_eq!(offsets(), before);
    assert_eq!(start(client, json!({"from": to, "to": from})).unwrap_err().code, Code::Invalid);
    for from in ["latest", "2999-01-01T00:00:00Z"] {
        assert!(start(client, json!({"from": from})).unwrap_err().detail.contains("in the past"));
    }
}

#[test]
fn crash_at_any_step_of_a_start_leaves_the_whole_replay_or_none() {
    let world = World::builder(2).start();
    let (client, mut finished_by_recovery) = (after_consuming(&world, json!({}), 3), 0);
    for steps in (0..).step_by(3) {
        let known = client.call(async |broker, context| broker.replays().list(&context, "t", "s").await).unwrap();
        let mut started = begin(client, json!({"from": "earliest"}));
        let crash_at = world.steps() + steps;
        world.wait_for("the step of the crash", || world.steps() >= crash_at);
        let answered = futures_util::FutureExt::now_or_never(&mut started).is_some();
        world.restart(1);
        world.run_for(Duration::from_millis(1_200));
        let now = client.call(async |broker, context| broker.replays().list(&context, "t", "s").await).unwrap();
        let is_made = now.first().map(|it| it.id) != known.first().map(|it| it.id);
        assert!(is_made || !answered);
        assert_eq!(client.consume(), if is_made { vec![0, 1, 2] } else { vec![] }, "after a crash at step {steps}");
        finished_by_recovery += u32::from(is_made && !answered);
        if answered {
            break;
        }
    }
    assert!(finished_by_recovery > 0);
}

#[test]
fn progress_survives_a_crash_and_nothing_that_was_acked_comes_a_third_time() {
    let world = World::builder(3).start();
    let client = after_consuming(&world, json!({}), 10);
    start(client, json!({"from": "earliest"})).unwrap();
    let got = ranges(&client.try_pull(6, 1_000).unwrap());
    client.ack(&[got[0], got[1], got[4]]);
    world.restart(1);
    assert_eq!(progress(client), [(ReplayState::Running, 7)]);
    assert_eq!(client.consume(), [2, 3, 5, 6, 7, 8, 9]);
    assert_eq!(progress(client), [(ReplayState::Done, 0)]);
}

#[test]
fn cancel_drops_the_rest_of_one_replay_and_leaves_all_else_open() {
    let world = World::builder(4).start();
    let client = after_consuming(&world, json!({"ordered": true}), 10);
    start(client, json!({"from": "earliest"})).unwrap();
    start(client, json!({"from": "earliest", "filters": [{"exact": {"id": "3"}}]})).unwrap();
    let replayed = ranges(&client.try_pull(4, 1_000).unwrap());
    client.ack(&replayed[..1]);
    client.publish(events(10..11, "e"));
    let open = client.pull();
    let fresh: Vec<_> = ranges(&open).into_iter().filter(|range| range.replay == 0).collect();

    let cancelled = cancel(client, 1);
    assert_eq!((cancelled.state, cancelled.remaining), (ReplayState::Cancelled, 9));
    client.ack(&fresh);
    // The second replay's event has waited behind its key in the first.
    assert_eq!(client.consume(), [3]);
    world.run_for(Duration::from_secs(60));
    assert_eq!((client.consume(), client.view().lag, client.view().dropped), (vec![], Some(0), 0));
    assert_eq!(progress(client), [(ReplayState::Done, 0), (ReplayState::Cancelled, 9)]);
    assert_eq!(cancel(client, 2).state, ReplayState::Done);
}

#[test]
fn replayed_events_keep_their_keys_order_and_become_dead_letters_beside_replayed_letters() {
    let world = World::builder(5).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({"ordered": true, "max_attempts": 1}));
    client.publish((0..3).map(|id| keyed(id, "k")).collect());
    assert_eq!([(); 3].map(|()| client.consume()), [[0], [1], [2]]);
    start(client, json!({"from": "earliest"})).unwrap();
    assert_eq!(client.consume(), [0]);
    client.settle(&ranges(&client.pull()), NACK).unwrap();
    assert_eq!(Vec::from_iter(client.dead_letters().iter().map(|letter| letter.offset.0)), [1]);
    assert_eq!(client.replay(json!({})), 1);
    start(client, json!({"from": "earliest"})).unwrap();
    world.restart(1);
    assert_eq!([(); 5].map(|()| client.consume()), [[2], [1], [0], [1], [2]]);
    assert_eq!((client.view().lag, client.view().dead_letters), (Some(0), 0));
}

/// Whether each of ten keys is replayed in its order, when the topic grew twice among their events.
fn replay_keeps_order_across_growths(is_planted: bool) -> bool {
    let world = World::builder(11).nodes(3).cores(2).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({"ordered": true}));
    for (partitions, ids) in [(1, 0..30), (2, 30..60), (5, 60..90)] {
        make(client, "t", json!({"partitions": partitions}));
        client.publish(ids.map(|id| keyed(id, &format!("key {}", id % 10))).collect());
    }
    let consume_all = || {
        let mut all = Vec::new();
        for _ in 0..100 {
            let deliveries = client.try_pull(100, 200).unwrap();
            client.ack(&ranges(&deliveries));
            all.extend(numbers(&deliveries));
            if all.len() == 90 {
                return all;
            }
        }
        panic!("only {all:?} came");
    };
    consume_all();
    READ_PAST_GROWTH.set(is_planted);
    start(client, json!({"from": "earliest"})).unwrap();
    let replayed = consume_all();
    READ_PAST_GROWTH.set(false);
    (0..10).all(|key| replayed.iter().filter(|id| *id % 10 == key).is_sorted())
}

#[test]
fn key_that_moved_to_an_added_partition_is_replayed_in_its_order() {
    assert!(replay_keeps_order_across_growths(false));
    assert!(!replay_keeps_order_across_growths(true));
}

/// What a replay delivers if nobody asks for it until its events are past their retention.
fn replayed_after_retention() -> Vec<u32> {
    let world = World::builder(6).start();
    let client = Client::new(&world, json!({"partitions": 1, "retention_ms": 10_000}), json!({}));
    client.publish(events(0..3, "e"));
    client.consume();
    start(client, json!({"from": "earliest"})).unwrap();
    world.run_for(Duration::from_secs(40));
    let replayed = client.consume();
    world.run_for(Duration::from_secs(20));
    assert_eq!(start(client, json!({"from": "earliest"})).unwrap().events, 0, "what is settled again goes");
    replayed
}

#[test]
fn retention_waits_for_a_replay() {
    assert_eq!(replayed_after_retention(), [0, 1, 2]);
    RETAIN_FOR_NO_REPLAY.set(true);
    let with_bug = replayed_after_retention();
    RETAIN_FOR_NO_REPLAY.set(false);
    assert_eq!(with_bug, [0; 0]);
}

#[test]
fn replay_goes_to_the_subscriber_and_the_topic_that_it_names() {
    let world = World::builder(7).start();
    let client = Client::over(&world, "a.*", json!({"mode": "broadcast"}));
    assert_eq!(start(client, json!({"from": "earliest"})).unwrap_err().code, Code::Conflict);
    fill(client, "a.x", 0..2);
    fill(client, "a.y", 2..4);
    let consumed = || ["one", "two"].map(|name| client.named(name).consume());
    assert_eq!(consumed(), [[0, 1, 2, 3]; 2]);
    start(client, json!({"from": "earliest", "topic": "a.y", "subscriber": "two"})).unwrap();
    assert_eq!(consumed(), [vec![], vec![2, 3]]);
    assert_eq!(start(client, json!({"from": "earliest"})).unwrap().events, 8);
    client.call(async |broker, context| broker.topics().delete(&context, "a.y").await).unwrap();
    assert_eq!(consumed(), [[0, 1]; 2]);
    assert_eq!(progress(client), [(ReplayState::Done, 0); 2]);
}

#[test]
fn purge_of_the_topic_ends_a_replay_and_counts_its_events_as_dropped() {
    let world = World::builder(8).start();
    let client = after_consuming(&world, json!({}), 5);
    start(client, json!({"from": "earliest"})).unwrap();
    client.call(async |broker, context| broker.topics().purge(&context, "t").await).unwrap();
    assert_eq!(numbers(&client.try_pull(10, 1_000).unwrap()), [0; 0]);
    assert_eq!((progress(client), client.view().dropped), (vec![(ReplayState::Done, 0)], 5));
}

#[test]
fn kafka_record_keeps_its_key_headers_and_timestamp_as_a_letter_and_in_every_replay() {
    const RECORDS: [KafkaFields<'static>; 3] = [
        KafkaFields { timestamp_ms: 1_234, key: Some(&[0xff, 0]), headers: &[2, 2, b'h', 2, 0xfe] },
        KafkaFields { timestamp_ms: -1, key: None, headers: &[] },
        KafkaFields { timestamp_ms: 7, key: Some(&[]), headers: &[] },
    ];
    let world = World::builder(9).start();
    let client = Client::new(&world, json!({"partitions": 1}), json!({"max_attempts": 1}));
    client.call(async |broker, context| {
        let mut batch = KafkaBatchBuilder::with_capacity(0, &Limits::default());
        for (event, fields) in events(0..3, "e").iter().zip(RECORDS) {
            batch.push_event(event.view(), fields).unwrap();
        }
        let topic = broker.publisher().route(&context, "t", weirline_broker::Action::Publish).await.unwrap().id;
        let batch = batch.finish(ProducerId(0), 0);
        broker.publisher().publish_records(&context, topic, PartitionId(0), batch, false).await.unwrap();
    });
    let fail_all = |when: &str| {
        let deliveries: Deliveries = client.pull();
        let fields: Vec<_> = deliveries.runs.iter().flat_map(|run| run.events.iter().map(|it| it.kafka())).collect();
        assert_eq!(fields, RECORDS.map(Some), "{when}");
        client.settle(&ranges(&deliveries), NACK).unwrap();
    };
    fail_all("at first");
    for when in ["as a letter", "as the letter of a letter"] {
        world.restart(1);
        assert_eq!(client.replay(json!({})), 3);
        fail_all(when);
    }
    start(client, json!({"from": "earliest"})).unwrap();
    fail_all("in a range");
}
