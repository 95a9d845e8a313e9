//! More partitions for a topic that is in use.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use weirline_client::{ConsumerOptions, ProducerOptions};
use weirline_e2e::{Http, Node, Process, event, wait_for, wait_until, with_client};
use weirline_record::{EventBuilder, Limits};

const TOPIC: &str = "/v1/topics/t";
const KEYS: u32 = 20;

#[test]
fn running_producer_and_ordered_consumer_follow_two_growths_without_an_error_or_a_duplicate() {
    let cluster = Node::builder().settings(crate::LONG_LEASES).start_cluster(3);
    let node = Http::clone(&cluster[2]);
    wait_until("the topic", || node.put(TOPIC, json!({"partitions": 2})).status < 300);
    with_client(cluster[1].url(), async |client| {
        client.create_subscription("t", "s", &json!({"ordered": true})).await.unwrap();
        let mut consumer = client.consumer("t", "s", ConsumerOptions::default()).await.unwrap();
        let producer = client.producer("t", ProducerOptions::default()).await.unwrap();
        let (mut receipts, mut sent) = (Vec::new(), 0_u32..);
        for partitions in [3, 8] {
            let growing = node.clone();
            let put = std::thread::spawn(move || {
                let ask = || Some(growing.put(TOPIC, json!({"partitions": partitions}))).filter(|it| it.status != 503);
                wait_for("the growth", ask).expect(200)
            });
            let mut rounds_after = 0;
            while rounds_after < 3 {
                rounds_after += u32::from(put.is_finished());
                for number in sent.by_ref().take(KEYS as usize) {
                    let (id, key) = (number.to_string(), (number % KEYS).to_string());
                    let event = EventBuilder::new(&id, "/tests", "t").attribute("partitionkey", key.as_str());
                    receipts.push(producer.send_raw(event.build(&Limits::default()).unwrap().view()).await.unwrap());
                }
                producer.flush().await.unwrap();
            }
            assert_eq!(put.join().unwrap()["partitions"], partitions);
        }
        let mut positions = BTreeMap::new();
        for (number, receipt) in (0..).zip(receipts) {
            positions.insert(number, receipt.await.map(|it| (it.partition, it.offset)).unwrap());
        }
        assert!(positions.values().any(|(partition, _)| partition.0 >= 3));

        let mut next = Vec::from_iter(0..KEYS);
        for _ in 0..positions.len() {
            let delivery = consumer.try_next().await.unwrap().unwrap();
            let number: u32 = delivery.raw().id().parse().unwrap();
            assert_eq!(number, next[(number % KEYS) as usize]);
            assert_eq!((delivery.partition(), delivery.offset()), positions[&number]);
            next[(number % KEYS) as usize] += KEYS;
            consumer.ack(delivery.id());
        }
        let stored: u64 = wait_for("every leader", || {
            let states = node.get(TOPIC).expect(200)["partition_states"].take();
            states.as_array().unwrap().iter().map(|it| it["end_offset"].as_u64()).sum::<Option<u64>>()
        });
        assert_eq!(stored, positions.len() as u64);
    });
}

#[test]
fn repeats_over_http_get_their_first_positions_after_a_growth_and_a_restart() {
    let mut node = Node::start();
    node.put(TOPIC, json!({"partitions": 2})).expect(201);
    node.put("/v1/topics/d", json!({"partitions": 2, "dedup_window_ms": 600_000})).expect(201);
    let events = Vec::from_iter((0..KEYS).map(|id| event(id, &id.to_string())));
    let places = |results: &Value| {
        Vec::from_iter(results.as_array().unwrap().iter().map(|it| json!([it["partition"], it["offset"]])))
    };
    let send = |node: &Node| {
        let (batch, body) = ([("content-type", "application/cloudevents-batch+json")], json!(events).to_string());
        let numbered = node.send("POST", &format!("{TOPIC}/events?producer=p&sequence=1"), &batch, body.as_bytes());
        [places(&numbered.expect(200)["results"]), places(&json!(node.publish("d", &events)))]
    };
    let first = send(&node);
    for topic in ["t", "d"] {
        node.cli(&["topic", "update", topic, "--partitions", "5"], b"").success();
    }
    assert_eq!(send(&node), first);
    node.restart();
    assert_eq!(send(&node), first);
    assert_eq!(node.get(TOPIC).expect(200)["growths"][0]["partitions"], 2);
}

#[test]
fn apply_raises_the_count_but_never_lowers_it_and_tail_follows() {
    let node = Node::start();
    let apply = |partitions: u32| {
        node.cli(&["apply", "-f", "-"], format!("topics:\n  t: {{partitions: {partitions}}}").as_bytes())
    };
    apply(1).success();
    let tail = Process::start(node.command(&["tail", "t"]));
    wait_until("tail to follow", || {
        node.publish("t", &[event("early", "k")]);
        tail.stdout().contains("early")
    });
    assert!(apply(4).success().contains("partitions"));
    apply(2).assert_fails(1, &["partitions", "4"]);
    assert_eq!(node.put(TOPIC, json!({"partitions": 3})).expect(409)["code"], "conflict");
    node.publish("t", &Vec::from_iter((0..KEYS).map(|id| event(format!("late-{id}."), &id.to_string()))));
    wait_until("tail to show every partition", || (0..KEYS).all(|id| tail.stdout().contains(&format!("late-{id}."))));
}
