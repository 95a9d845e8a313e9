//! Modes, filters, seeks, dead letters and limits, on one node of two cores.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use weirline_broker::Code;
use weirline_broker::delivery::{AttachRequest, SettleRequest, SettleStatus, Settlement};
use weirline_record::time::format_rfc3339;
use weirline_record::{Data, Event, EventBuilder, Limits, Offset};
use weirline_sim::World;
use weirline_store::sim::Operation;

use super::client::{Client, NACK, events, numbers, parse, ranges};

fn one_node(seed: u64) -> World {
    World::builder(seed).cores(2).start()
}

pub fn large(number: u32) -> Vec<Event> {
    let (id, data) = (number.to_string(), vec![0; 100_000]);
    vec![EventBuilder::new(&id, "/test", "e").data(Data::Bytes(&data)).build(&Limits::default()).unwrap()]
}

pub fn start_offset(client: Client) -> u64 {
    let topic = client.call(async |broker, context| broker.topics().get(&context, "t").await).unwrap();
    serde_json::to_value(topic).unwrap()["partition_states"][0]["start_offset"].as_u64().unwrap()
}

#[test]
fn load_balance_gives_each_event_to_one_of_more_consumers_than_partitions() {
    let world = one_node(1);
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    let counts: Vec<_> = (0..4).map(|_| Rc::new(Cell::new(0))).collect();
    for (count, core) in counts.iter().cloned().zip([0, 1, 0, 1]) {
        Client { core, ..client }.stream(move |_| count.update(|count| count + 1));
    }
    client.publish(events(0..200, "e"));
    world.run_for(Duration::from_secs(2));
    assert!(counts.iter().all(|count| count.get() >= 20), "{counts:?}");
    assert_eq!((counts.iter().map(|count| count.get()).sum::<u32>(), client.view().lag), (200, Some(0)));
}

#[test]
fn a_multicast_subscriber_gets_what_both_its_filters_and_the_subscriptions_match() {
    let world = one_node(2);
    let client =
        Client::new(&world, json!({}), json!({"mode": "multicast", "filters": [{"prefix": {"type": "order."}}]}));
    assert!(client.named("paid").put_subscriber(json!({"filters": [{"suffix": {"type": ".paid"}}]})).unwrap());
    client.publish([events(0..2, "order.paid"), events(2..4, "order.sent"), events(4..6, "bill.paid")].concat());
    assert_eq!((client.named("paid").consume(), client.named("all").consume()), (vec![0, 1], vec![0, 1, 2, 3]));
    assert!(!client.named("paid").put_subscriber(json!({"filters": []})).unwrap());
    client.publish(events(6..7, "order.sent"));
    assert_eq!(client.named("paid").consume(), [6]);
}

#[test]
fn a_waiting_pull_is_answered_by_the_next_publish_and_an_empty_one_by_its_deadline() {
    let world = one_node(3);
    let client = Client::new(&world, json!({}), json!({}));
    let asked_at = world.now();
    assert!(client.try_pull(1, 700).unwrap().is_empty());
    assert_eq!((world.now() - asked_at).as_millis() / 100, 7);
    let pull = client.start_pull(10, 60_000);
    world.run_for(Duration::from_secs(10));
    let published_at = world.now();
    client.publish(events(0..1, "e"));
    assert_eq!(numbers(&world.finish(pull).unwrap().unwrap()), [0]);
    assert!(world.now() - published_at < Duration::from_millis(20));
}

#[test]
fn a_consumer_that_leaves_hands_on_at_once_and_a_cancelled_request_loses_nothing() {
    let world = one_node(4);
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    for core in 0..2 {
        let number = u32::from(core);
        Client { core, ..client }.call(async move |broker, context| {
            let (runtime, moment) = (broker.runtime(), Duration::from_millis(100));
            let pull = broker.consumers().pull(&context, "t", "s", parse(json!({"wait_ms": 60_000})));
            assert!(runtime.timeout(moment, pull).await.is_none());
            let consumer = broker.consumers().attach(&context, "t", "s", AttachRequest::default()).await.unwrap();
            assert!(runtime.timeout(moment, pin!(consumer.next(1, 1))).await.is_none());
            broker.publisher().publish(&context, "t", events(number..number + 1, "e")).await.unwrap();
            assert_eq!(ranges(&consumer.next(1, 1).await.unwrap())[0].attempt, 1);
        });
        let again = ranges(&Client { core, ..client }.pull());
        assert_eq!((again[0].offset, again[0].attempt), (Offset(core.into()), 2));
        client.ack(&again);
    }
}

#[test]
fn each_id_is_ok_stale_or_unknown() {
    let world = one_node(5);
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    let other = Client { name: "other", ..client };
    other.put(json!({})).unwrap();
    client.publish(events(0..2, "e"));
    let (stale, foreign) = (ranges(&client.pull()), ranges(&other.pull()));
    client.seek(json!({"to": "earliest"})).unwrap();
    let current = ranges(&client.pull());
    let mut delivery_ids =
        [current[0], current[1], current[0], stale[0], foreign[0]].map(|range| range.delivery_id()).to_vec();
    delivery_ids.push("nonsense".into());
    let request = SettleRequest { delivery_ids, ..SettleRequest::default() };
    let answer =
        client.call(async |broker, context| broker.consumers().ack(&context, "t", "s", request).await).unwrap();
    let statuses: Vec<_> = answer.results.iter().map(|result| result.status).collect();
    use SettleStatus::{Ok, Stale, Unknown};
    assert_eq!(statuses, [Ok, Ok, Ok, Stale, Unknown, Unknown]);
    assert_eq!((client.view().lag, other.view().lag), (Some(0), Some(2)));
}

#[test]
fn a_stream_cannot_settle_its_own_event_with_the_id_of_another_subscriptions() {
    let world = one_node(5);
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    let other = Client { name: "other", ..client };
    other.put(json!({})).unwrap();
    client.publish(events(0..1, "e"));
    let foreign = ranges(&other.pull());
    let statuses = client.call(async move |broker, context| {
        let consumer = broker.consumers().attach(&context, "t", "s", AttachRequest::default()).await.unwrap();
        assert_eq!(ranges(&consumer.next(1, 1).await.unwrap())[0].cursor.epoch, foreign[0].cursor.epoch);
        consumer.settle(foreign, Settlement::Ack).await.unwrap()
    });
    assert_eq!((statuses, client.view().lag, other.view().lag), (vec![SettleStatus::Unknown], Some(1), Some(1)));
}

#[test]
fn starts_and_seeks_go_to_either_end_an_offset_or_a_time() {
    let world = one_node(6);
    let client = Client::new(&world, json!({"partitions": 1}), json!({}));
    client.publish(events(0..3, "e"));
    world.run_for(Duration::from_secs(1));
    let time = format_rfc3339(client.call(async |broker, _| broker.runtime().wall_ms()));
    world.run_for(Duration::from_secs(1));
    client.publish(events(3..5, "e"));
    for (name, to, first) in [("a", "earliest", 0), ("b", "latest", 5), ("c", &time, 3)] {
        let fresh = Client { name, ..client };
        assert_eq!(fresh.put(json!({"start": to})).unwrap().0.lag, Some(5 - u64::from(first)));
        client.seek(json!({"to": to})).unwrap();
        assert_eq!([fresh.consume(), client.consume()], [(); 2].map(|()| (first..5).collect::<Vec<_>>()));
    }
    client.seek(json!({"offsets": {"0": 4}})).unwrap();
    assert_eq!(client.consume(), [4]);
    for bad in [json!({}), json!({"to": "soon"}), json!({"offsets": {"0": 6}}), json!({"offsets": {"1": 0}})] {
        assert_eq!(client.seek(bad).unwrap_err().code, Code::Invalid);
    }
}

#[test]
fn dead_letters_outlive_their_source_and_replay_to_their_own_subscriber_alone() {
    let world = one_node(7);
    let topic = json!({"partitions": 1, "retention_ms": 1_000});
    let client = Client::new(&world, topic, json!({"mode": "broadcast", "max_attempts": 1}));
    let (failing, healthy) = (client.named("failing"), client.named("healthy"));
    [failing, healthy].iter().for_each(|subscriber| assert!(subscriber.put_subscriber(json!({})).unwrap()));
    client.publish(events(0..5, "e"));
    healthy.consume();
    failing.settle(&ranges(&failing.pull()), NACK).unwrap();
    assert_eq!(client.dead_letters().len(), 5, "they are there when the nack is answered");
    world.run_for(Duration::from_secs(700));
    world.restart(1);
    assert_eq!(start_offset(client), 5);
    let letters = client.dead_letters();
    assert!(letters.iter().map(|letter| letter.event.bytes()).eq(events(0..5, "e").iter().map(Event::bytes)));
    assert_eq!(letters[0].subscriber.as_deref(), Some("failing"));
    let purge = async |broker: weirline_broker::Broker, context| {
        broker.dead_letters().purge(&context, "t", "s", parse(json!({"partition": 0, "offsets": [1]}))).await
    };
    assert_eq!(client.call(purge).unwrap().purged, 1);
    assert_eq!((client.replay(json!({"subscriber": "healthy"})), client.replay(json!({}))), (0, 4));
    assert_eq!((healthy.consume(), failing.consume()), (vec![], vec![0, 2, 3, 4]));
    assert_eq!((client.dead_letters().len(), client.view().lag), (0, Some(0)));
}

#[test]
fn drop_oldest_reports_the_gap_to_the_next_pull_and_in_a_metric() {
    let world = one_node(8);
    let client = Client::new(
        &world,
        json!({"partitions": 1, "retention_bytes": 1_000_000, "on_full": "drop_oldest"}),
        json!({}),
    );
    (0..30).for_each(|number| client.publish(large(number)));
    world.run_for(Duration::from_secs(10));
    let (start, deliveries) = (start_offset(client), client.pull());
    assert_eq!(deliveries.gaps.iter().map(|gap| (gap.from.0, gap.to.0)).collect::<Vec<_>>(), [(0, start)]);
    assert_eq!(numbers(&deliveries), (start as u32..30).collect::<Vec<_>>());
    client.ack(&ranges(&deliveries));
    assert_eq!(client.view().dropped, start);
    let metrics = client.call(async |broker, context| broker.metrics().scrape(&context).await).unwrap();
    assert!(metrics.contains(&format!("weirline_gap_events_total {start}\n")), "{metrics}");
    assert_eq!(client.seek(json!({"offsets": {"0": 0}})).unwrap_err().code, Code::Invalid);
}

#[test]
fn a_subscriber_is_removed_after_its_idle_limit_and_not_while_attached() {
    let world = one_node(9);
    let client = Client::new(&world, json!({}), json!({"mode": "broadcast", "subscriber_idle_ms": 20_000}));
    client.named("idle").put_subscriber(json!({})).unwrap();
    client.named("attached").stream(drop);
    world.node(1).step_wall_clock(3_600_000);
    world.run_for(Duration::from_secs(19));
    assert_eq!(client.view().subscribers, 2);
    world.run_for(Duration::from_secs(15));
    assert_eq!(client.view().cursors[0].subscriber.as_deref(), Some("attached"));
    assert_eq!(client.view().subscribers, 1);
}

#[test]
fn a_deleted_subscription_ends_its_consumers_and_shares_nothing_with_its_namesake() {
    let world = one_node(10);
    let client = Client::new(&world, json!({}), json!({}));
    client.publish(events(0..1, "e"));
    let (old, stream) = (ranges(&client.pull()), client.stream(drop));
    world.run_for(Duration::from_secs(1));
    client.call(async |broker, context| broker.subscriptions().delete(&context, "t", "s").await).unwrap();
    assert_eq!(world.finish(stream).unwrap().unwrap_err().code, Code::NotFound);
    assert!(client.put(json!({})).unwrap().1);
    assert_eq!(client.settle(&old, Settlement::Ack).unwrap(), [SettleStatus::Unknown]);
    assert_eq!(client.consume(), [0]);
}

#[test]
fn bad_settings_are_refused_by_name_and_a_sinks_secret_is_never_shown() {
    let world = one_node(11);
    let client = Client::new(&world, json!({}), json!({"sink": {"url": "https://example.com/in", "secret": "hush"}}));
    let shown = serde_json::to_string(&client.put(json!({"ordered": true})).unwrap().0).unwrap();
    assert!(shown.contains("https://example.com/in") && !shown.contains("hush"), "{shown}");
    assert!(client.put(json!({"sink": null})).unwrap().0.sink.is_none());
    for (request, code, cause) in [
        (json!({"mode": "broadcast"}), Code::Conflict, "load_balance"),
        (json!({"ack_timeout_ms": 0}), Code::Invalid, "ack_timeout_ms"),
        (json!({"ack_timeout_ms": u64::MAX}), Code::Invalid, "ack_timeout_ms"),
        (json!({"max_attempts": 0}), Code::Invalid, "max_attempts"),
        (json!({"max_in_flight": 0}), Code::Invalid, "max_in_flight"),
        (json!({"backoff_ms": [1, u64::MAX]}), Code::Invalid, "backoff_ms"),
        (json!({"start": "yesterday"}), Code::Invalid, "start"),
        (json!({"sink": {"url": "example.com"}}), Code::Invalid, "sink.url"),
        (json!({"filters": [{"sql": "type = "}]}), Code::InvalidFilter, "sql"),
    ] {
        let problem = client.put(request).unwrap_err();
        assert!(problem.code == code && problem.detail.contains(cause), "{problem}");
    }
    let broadcast = Client { name: "b", ..client };
    broadcast.put(json!({"mode": "broadcast"})).unwrap();
    for refused in [
        client.named("a").put_subscriber(json!({})).map(drop),
        broadcast.named("a").put_subscriber(json!({"filters": [{"exact": {"type": "e"}}]})).map(drop),
        broadcast.try_pull(1, 0).map(drop),
        broadcast.named("no spaces").try_pull(1, 0).map(drop),
        client.try_pull(0, 0).map(drop),
        client.settle(&[], Settlement::Nack { delay_ms: Some(u64::MAX), reason: None }).map(drop),
    ] {
        assert_eq!(refused.unwrap_err().code, Code::Invalid);
    }
}

#[test]
fn subscribers_at_the_tail_cause_no_disk_reads_and_share_their_metadata_writes() {
    let world = World::builder(12).cores(2).settings(|settings| settings.storage.scrub_bytes_per_s = 0).start();
    let client = Client::new(&world, json!({"partitions": 2}), json!({"mode": "broadcast"}));
    let delivered = Rc::new(Cell::new(0));
    for number in 0..100 {
        let delivered = delivered.clone();
        client.named(format!("s{number}").leak()).stream(move |_| delivered.update(|count| count + 1));
    }
    world.run_for(Duration::from_secs(1));
    let (reads, operations, cluster) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)), world.cluster());
    let counted = (reads.clone(), operations.clone());
    world.node(1).disk().set_latency(move |operation| {
        counted.0.update(|reads| reads + u32::from(matches!(operation, Operation::Read { .. })));
        counted.1.update(|operations| operations + 1);
        Box::pin(cluster.sleep(Duration::from_micros(200)))
    });
    (0..10).for_each(|number| client.publish(events(number..number + 1, "e")));
    world.wait_for("every subscriber to get every event", || delivered.get() == 1_000);
    assert!(reads.get() == 0 && operations.get() < 200, "{reads:?} reads in {operations:?} operations");
}
