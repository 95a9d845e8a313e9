use std::time::Duration;

use futures_util::StreamExt;
use weirline_client::{Code, Status};

use super::*;

const NEVER_MS: u64 = 3_600_000;

#[test]
fn a_confirmed_ack_survives_a_kill_and_the_same_consumer_gets_the_rest() {
    run(async {
        let mut node = Node::start();
        let client = prepare_plain(&node, 1).await;
        publish(&producer(&client).await, 0..10).await;
        let mut consumer = consumer(&client, Default::default()).await;
        let before = take(&mut consumer, 10).await;
        for delivery in &before[..6] {
            assert_eq!(consumer.ack(delivery.id()).await, Ok(Status::Ok));
        }
        node.restart();
        assert_eq!(consumer.ack(before[6].id()).await, Ok(Status::Stale));
        assert_eq!(consumer.flush().await.unwrap().stale, 1);
        assert_eq!(Vec::from_iter(take(&mut consumer, 4).await.iter().map(number_of)), [6, 7, 8, 9]);
    });
}

#[test]
fn max_events_takes_no_more_than_it_gives() {
    run(async {
        let node = Node::builder().cores(2).start();
        let client = prepare_plain(&node, 4).await;
        publish(&producer(&client).await, 0..100).await;
        let mut numbers = Vec::new();
        for count in [0, 1, 32, 67] {
            let options = ConsumerOptions { max_events: Some(count), prefetch_events: 20, ..Default::default() };
            let mut consumer = consumer(&client, options).await;
            let deliveries = take_and_ack(&mut consumer, count as usize).await;
            assert!(consumer.next().await.is_none());
            assert!(deliveries.iter().all(|delivery| delivery.attempt() == 1));
            numbers.extend(deliveries.iter().map(number_of));
            consumer.close().await.unwrap();
        }
        numbers.sort();
        assert_eq!(numbers, Vec::from_iter(0..100));
    });
}

#[test]
fn a_stalled_consumer_holds_only_its_prefetch_and_a_dropped_one_is_handed_on() {
    run(async {
        let node = Node::start();
        let settings = json!({ "ack_timeout_ms": NEVER_MS, "backoff_ms": [NEVER_MS] });
        let client = prepare(&node, json!({ "partitions": 1 }), settings).await;
        publish(&producer(&client).await, 0..100).await;
        let mut stalled = consumer(&client, ConsumerOptions { prefetch_events: 1, ..Default::default() }).await;
        take(&mut stalled, 1).await;
        let mut other = consumer(&client, Default::default()).await;
        let mut deliveries = take_and_ack(&mut other, 98).await;
        drop(stalled);
        deliveries.extend(take_and_ack(&mut other, 2).await);
        let mut numbers = Vec::from_iter(deliveries.iter().map(number_of));
        numbers.sort();
        assert_eq!(numbers, Vec::from_iter(0..100));
    });
}

#[test]
fn an_event_larger_than_the_byte_prefetch_still_comes() {
    run(async {
        let node = Node::start();
        let client = prepare_plain(&node, 1).await;
        publish(&producer(&client).await, 0..20).await;
        let mut consumer = consumer(&client, ConsumerOptions { prefetch_bytes: 1, ..Default::default() }).await;
        assert_eq!(Vec::from_iter(take(&mut consumer, 20).await.iter().map(number_of)), Vec::from_iter(0..20));
    });
}

#[test]
fn nacks_lead_to_a_dead_letter_with_their_reason() {
    run(async {
        let node = Node::start();
        let client =
            prepare(&node, json!({ "partitions": 1 }), json!({ "max_attempts": 2, "backoff_ms": [NEVER_MS] })).await;
        publish(&producer(&client).await, 0..1).await;
        let mut consumer = consumer(&client, Default::default()).await;
        for attempt in [1, 2] {
            let delivery = take(&mut consumer, 1).await.remove(0);
            assert_eq!((delivery.attempt(), consumer.extend(delivery.id()).await), (attempt, Ok(Status::Ok)));
            let nacked = consumer.acker().nack(delivery.id(), Some(Duration::ZERO), Some("out of stock"));
            assert_eq!(nacked.await, Ok(Status::Ok));
        }
        let letters = || node.get(&format!("{SUBSCRIPTION}/dead-letters")).expect(200)["dead_letters"].get(0).cloned();
        assert_eq!(weirline_e2e::wait_for("the dead letter", letters)["reason"], "out of stock");
        node.post(&format!("{SUBSCRIPTION}/dead-letters/replay"), json!({})).expect(200);
        let replayed = take(&mut consumer, 1).await.remove(0);
        assert_eq!((number_of(&replayed), consumer.ack(replayed.id()).await), (0, Ok(Status::Ok)));
    });
}

#[test]
fn poison_is_the_only_dead_letter_of_a_consumer_on_two_cores() {
    run(async {
        let node = Node::builder().cores(2).start();
        let client = prepare(&node, json!({}), json!({ "max_attempts": 2 })).await;
        publish(&producer(&client).await, 0..100).await;
        let (mut handled, view) = (std::collections::BTreeSet::new(), || node.get(SUBSCRIPTION).expect(200));
        while view()["lag"] != 0 {
            let mut consumer = consumer(&client, Default::default()).await;
            while view()["lag"] != 0 {
                let Ok(next) = tokio::time::timeout(Duration::from_millis(100), consumer.try_next()).await else {
                    continue;
                };
                let delivery = next.unwrap().unwrap();
                if number_of(&delivery) == 7 {
                    break;
                }
                handled.insert(number_of(&delivery));
                consumer.ack(delivery.id()).await.unwrap();
            }
        }
        let letters = node.get(&format!("{SUBSCRIPTION}/dead-letters")).expect(200);
        let ids =
            Vec::from_iter(letters["dead_letters"].as_array().unwrap().iter().map(|it| it["event"]["id"].clone()));
        assert_eq!((ids, handled.len()), (vec![json!("7")], 99));
    });
}

#[test]
fn each_broadcast_subscriber_gets_everything_and_must_have_a_name() {
    run(async {
        let node = Node::start();
        let client = prepare(&node, json!({ "partitions": 2 }), json!({ "mode": "broadcast" })).await;
        let nameless = client.consumer("t", "s", Default::default()).await.err().unwrap();
        assert!(nameless.code() == Some(Code::InvalidRequest) && nameless.to_string().contains("subscriber"));
        publish(&producer(&client).await, 0..50).await;
        for name in ["a", "b"] {
            let options = ConsumerOptions { subscriber: Some(name.into()), ..Default::default() };
            assert_keys_in_order(&take_and_ack(&mut consumer(&client, options).await, 50).await);
        }
    });
}

#[test]
fn a_deleted_subscription_ends_the_stream_with_not_found() {
    run(async {
        let node = Node::start();
        let client = prepare_plain(&node, 1).await;
        let mut consumer = consumer(&client, Default::default()).await;
        node.delete(SUBSCRIPTION).expect(204);
        assert_eq!(consumer.try_next().await.unwrap_err().code(), Some(Code::NotFound));
        assert!(consumer.next().await.is_none());
        assert_eq!(client.consumer("t", "s", Default::default()).await.err().unwrap().code(), Some(Code::NotFound));
    });
}

#[test]
fn events_that_retention_dropped_are_reported_as_a_gap() {
    run(async {
        let node = Node::builder().settings("[storage]\nsegment_bytes = 65536").start();
        let topic = json!({ "partitions": 1, "retention_bytes": 300_000, "on_full": "drop_oldest" });
        let client = prepare(&node, topic, json!({})).await;
        let options = ProducerOptions { compression: weirline_client::Compression::None, ..Default::default() };
        let producer = client.producer("t", ProducerOptions { deadline: DEADLINE, ..options }).await.unwrap();
        for number in 0..30 {
            producer.send_raw(numbered(number, 50_000).view()).await.unwrap().await.unwrap();
        }
        weirline_e2e::wait_until("retention", || {
            node.get(TOPIC).expect(200)["partition_states"][0]["start_offset"] != 0
        });
        let mut consumer = consumer(&client, Default::default()).await;
        let first = take(&mut consumer, 1).await.remove(0);
        let gap = consumer.take_gaps()[0];
        assert!(gap.from.0 == 0 && gap.to >= first.offset() && first.offset().0 > 0, "{gap:?} before {first:?}");
    });
}

#[test]
fn an_application_that_gathers_a_large_batch_gets_it_and_can_release_it() {
    run(async {
        let node = Node::start();
        let client = prepare(&node, json!({ "partitions": 1 }), json!({ "max_attempts": 1 })).await;
        publish(&producer(&client).await, 0..500).await;
        let mut consumer = consumer(&client, Default::default()).await;
        let first = take(&mut consumer, 500).await;
        first.iter().for_each(|delivery| drop(consumer.release(delivery.id(), None)));
        let second = take_and_ack(&mut consumer, 500).await;
        assert!(second.iter().all(|again| again.attempt() == 1 && first.iter().all(|it| it.id() != again.id())));
        assert_eq!(consumer.close().await.unwrap().stale, 0);
    });
}

#[test]
fn a_stop_of_the_node_costs_an_open_delivery_no_attempt() {
    run(async {
        let mut node = Node::start();
        let client = prepare(&node, json!({ "partitions": 1 }), json!({ "max_attempts": 1 })).await;
        publish(&producer(&client).await, 0..1).await;
        let mut consumer = consumer(&client, Default::default()).await;
        take(&mut consumer, 1).await;
        node.stop();
        node.restart();
        assert_eq!(take(&mut consumer, 1).await[0].attempt(), 1);
    });
}
