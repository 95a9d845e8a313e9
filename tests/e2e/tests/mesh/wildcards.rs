//! Subscriptions over many topics and replays of ranges, through the SDK and the command line.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use weirline_client::{Compression, ConsumerOptions, Delivery, ProducerOptions, WorkerOptions};
use weirline_e2e::{DEADLINE, Finished, Http, Node, event, wait_for, wait_until, with_client};
use weirline_record::{Data, EventBuilder, Limits};

/// A topic, a partition, an offset and an id.
type Stored = (String, u64, u64, String);

/// Makes a topic, and publishes `count` events to it.
fn fill(node: &Http, topic: &str, count: usize) -> Vec<Stored> {
    let path = format!("/v1/topics/{topic}");
    wait_until("the topic", || node.put(&path, json!({"partitions": 3, "dedup_window_ms": 600_000})).status < 300);
    let events: Vec<Value> = (0..count).map(|at| event(format!("{topic}-{at}"), &at.to_string())).collect();
    let answer = wait_for("the publish", || node.try_publish(topic, &events).ok().filter(|it| it.status == 200)).json();
    let stored = |(result, event): (&Value, &Value)| {
        let [partition, offset] = ["partition", "offset"].map(|field| result[field].as_u64().unwrap());
        (topic.to_owned(), partition, offset, event["id"].as_str().unwrap().to_owned())
    };
    answer["results"].as_array().unwrap().iter().zip(&events).map(stored).collect()
}

fn place(delivery: &Delivery) -> Stored {
    let topic = delivery.topic().unwrap().to_owned();
    (topic, delivery.partition().0.into(), delivery.offset().0, delivery.raw().id().to_owned())
}

#[track_caller]
fn cli(node: &Node, line: &str) -> Finished {
    node.cli(&line.split(' ').collect::<Vec<_>>(), b"")
}

#[test]
fn consumer_and_worker_get_every_topics_events_through_a_nodes_death() {
    let mut cluster = Node::builder().start_cluster(3);
    let (first, worked) = (Http::clone(&cluster[1]), Arc::new(Mutex::new(BTreeSet::new())));
    with_client(cluster[1].url(), async |client| {
        for name in ["stream", "work"] {
            client.create_subscription("orders.*", name, &json!({})).await.unwrap();
        }
        let mut consumer = client.consumer("orders.*", "stream", ConsumerOptions::default()).await.unwrap();
        let (worker, handled) = (client.worker("*", "work", WorkerOptions::default()).await.unwrap(), worked.clone());
        tokio::spawn(worker.run(std::future::pending::<()>(), move |delivery| {
            handled.lock().unwrap().insert(place(&delivery));
            async { Ok::<(), String>(()) }
        }));
        let (mut expected, mut seen) = (BTreeSet::new(), BTreeSet::new());
        fill(&first, "invoices", 3);
        for topic in ["orders.eu", "orders.us", "orders.asia"] {
            expected.extend(fill(&first, topic, 30));
            if topic == "orders.us" {
                cluster[3].kill();
            }
            while seen.len() < expected.len() {
                let delivery = consumer.try_next().await.unwrap().unwrap();
                seen.insert(place(&delivery));
                consumer.ack(delivery.id());
            }
        }
        assert_eq!(seen, expected);
        wait_until("the worker to have all", || *worked.lock().unwrap() == expected);
        wait_until("the worker's acks", || first.get("/v1/subscriptions/work").json()["lag"] == 0);
        client.delete_subscription("tests.*", "work").await.unwrap();
        assert!(client.consumer("orders.*", "work", ConsumerOptions::default()).await.is_ok(), "it was deleted");
        client.delete_subscription("*", "work").await.unwrap();
        first.get("/v1/subscriptions/work").expect(404);
    });
}

#[test]
fn range_of_compressed_blocks_is_replayed_over_quic_event_by_event() {
    let node = Node::start();
    with_client(node.url(), async |client| {
        client.create_topic("t", &json!({"partitions": 1})).await.unwrap();
        let options = ProducerOptions { compression: Compression::Zstd, deadline: DEADLINE, ..Default::default() };
        let producer = client.producer("t", options).await.unwrap();
        for id in (0..700).map(|number: u32| number.to_string()) {
            let data = id.repeat(50);
            let event = EventBuilder::new(&id, "/tests", "t").data(Data::Bytes(data.as_bytes()));
            producer.send_raw(event.build(&Limits::FORMAT).unwrap().view()).await.unwrap();
        }
        producer.flush().await.unwrap();
        client.create_subscription("t", "s", &json!({"start": "latest"})).await.unwrap();
        let mut consumer = client.consumer("t", "s", ConsumerOptions::default()).await.unwrap();
        node.post("/v1/topics/t/subscriptions/s/replays", json!({"from": "earliest"})).expect(200);
        for offset in 0..700 {
            let delivery = consumer.try_next().await.unwrap().unwrap();
            assert_eq!((delivery.topic(), delivery.offset().0), (None, offset));
            assert_eq!(delivery.raw().data().bytes(), offset.to_string().repeat(50).as_bytes());
            consumer.ack(delivery.id());
        }
        assert_eq!(consumer.flush().await.unwrap().stale, 0);
        assert_eq!(node.get("/v1/topics/t/subscriptions/s/replays/1").expect(200)["state"], "done");
    });
}

#[test]
fn command_line_consumes_many_topics_and_replays_a_range_across_a_restart() {
    let mut node = Node::start();
    assert!(cli(&node, "subscription create orders.* audit --max-attempts 1").success().contains("topics orders.*"));
    for topic in ["orders.eu", "orders.us"] {
        fill(&node, topic, 1);
    }
    let printed = cli(&node, "consume orders.* --subscription audit --max 2 --envelope").success();
    let topics = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["topic"].to_string());
    assert_eq!(BTreeSet::from_iter(topics), [r#""orders.eu""#, r#""orders.us""#].map(String::from).into());
    assert!(cli(&node, "subscription show * audit").success().contains("\norders.us  "));
    assert!(cli(&node, "subscription list *").success().contains("orders.*  audit"));
    assert!(cli(&node, "cluster status").success().contains("orders.*  audit"));
    for mistaken in
        ["subscription delete tests.* audit --yes", "dlq purge tests.* audit", "consume tests.* --subscription audit"]
    {
        cli(&node, mistaken).assert_fails(1, &["tests.*"]);
    }

    let started = cli(&node, "replay start * audit --from 1h --topic orders.us").success();
    assert_eq!(started, "Replay 1 is running, with 1 of 1 event left\n");
    cli(&node, "replay start * audit --from earliest").success();
    assert!(cli(&node, "replay cancel * audit 2").success().contains("cancelled, with 2 of 2 events left"));
    node.restart();
    cli(&node, "consume * --subscription audit --max 1 --exec false").success();
    assert!(cli(&node, "replay show * audit 1 --wait").success().contains("is done"));
    cli(&node, "replay show * audit 2 --wait").assert_fails(1, &["cancelled"]);
    assert!(cli(&node, "dlq list * audit").success().contains("\norders.us  "));
    assert_eq!(cli(&node, "dlq purge * audit --topic orders.eu").success(), "Purged 0 dead letters\n");
    assert_eq!(node.get("/v1/subscriptions/audit").expect(200)["lag"], 0);
}

#[test]
fn export_and_apply_carry_a_subscription_over_many_topics() {
    let node = Node::start();
    let apply = |file: &str, flag: &str| node.cli(&["apply", "-f", "-", flag], file.as_bytes());
    node.put("/v1/subscriptions/audit", json!({"topics": "*.eu", "max_attempts": 3})).expect(201);
    let file = cli(&node, "export").success();
    assert!(apply(&file, "--prune").success().contains("Nothing to change"), "{file}");
    assert!(apply("topics: {}", "--prune").success().contains("- subscription */audit"));
    apply(&file, "--prune").success();
    let view = node.get("/v1/subscriptions/audit").expect(200);
    assert_eq!((&view["topics"], &view["max_attempts"]), (&json!("*.eu"), &json!(3)));
    apply(&file.replace(".eu", ".us"), "--dry-run").assert_fails(1, &["topics is *.eu, and cannot change"]);
    apply("subscriptions: {bare: {}}", "--dry-run").assert_fails(1, &["it needs topics"]);
}

#[test]
fn request_that_mixes_up_the_two_kinds_is_told_where_to_go() {
    let node = Node::start();
    node.put("/v1/topics/t", json!({"partitions": 1})).expect(201);
    for (path, body, advice) in [
        ("/v1/subscriptions/s", json!({}), "needs topics"),
        ("/v1/subscriptions/s", json!({"topics": "orders.>"}), "with '*' for any run"),
        ("/v1/topics/t/subscriptions/s", json!({"topics": "t*"}), "/v1/subscriptions"),
        ("/v1/topics/t*/subscriptions/s", json!({}), "/v1/subscriptions"),
    ] {
        let problem = node.put(path, body).expect(400);
        assert!(problem["detail"].as_str().unwrap().contains(advice), "{problem}");
    }
}
