//! The QUIC adapter and the SDK, against real nodes.
//!
//! The harness blocks, so each test's runtime has a worker thread that keeps the SDK's own tasks running.

mod bad_input;
mod bench;
mod compression;
mod consumer;
mod failover;
mod kills;
mod producer;
mod raw;

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use weirline_client::{Client, ClientOptions, Consumer, ConsumerOptions, Delivery, Producer, ProducerOptions};
use weirline_e2e::{DEADLINE, Node};
use weirline_record::{Data, Event, EventBuilder, Limits};

const TOPIC: &str = "/v1/topics/t";
const SUBSCRIPTION: &str = "/v1/topics/t/subscriptions/s";

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE * 3, test).await.expect("the test should end") });
}

/// Makes topic `t` and its subscription `s`, and connects.
async fn prepare(node: &Node, topic: Value, subscription: Value) -> Client {
    node.put(TOPIC, topic).expect(201);
    node.put(SUBSCRIPTION, subscription).expect(201);
    Client::connect(options(node)).await.unwrap()
}

async fn prepare_plain(node: &Node, partitions: u32) -> Client {
    prepare(node, json!({ "partitions": partitions }), json!({})).await
}

fn options(node: &Node) -> ClientOptions {
    ClientOptions { connect_timeout: DEADLINE, ..ClientOptions::new(node.url()) }
}

async fn producer(client: &Client) -> Producer {
    client.producer("t", ProducerOptions { deadline: DEADLINE, ..Default::default() }).await.unwrap()
}

async fn consumer(client: &Client, options: ConsumerOptions) -> Consumer {
    client.consumer("t", "s", ConsumerOptions { settle_deadline: DEADLINE, ..options }).await.unwrap()
}

/// Event `number`, with one of 16 keys.
fn numbered(number: u64, data_bytes: usize) -> Event {
    let (id, key, data) = (number.to_string(), format!("key-{}", number % 16), vec![number as u8; data_bytes]);
    let event = EventBuilder::new(&id, "/tests", "test.happened").attribute("partitionkey", &key);
    event.data(Data::Binary(&data)).build(&Limits::FORMAT).unwrap()
}

fn number_of(delivery: &Delivery) -> u64 {
    delivery.raw().id().parse().unwrap()
}

async fn publish(producer: &Producer, numbers: std::ops::Range<u64>) {
    for number in numbers {
        producer.send_raw(numbered(number, 10).view()).await.unwrap();
    }
    producer.flush().await.unwrap();
}

async fn take(consumer: &mut Consumer, count: usize) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    while deliveries.len() < count {
        let next = tokio::time::timeout(DEADLINE, consumer.try_next()).await;
        let next = next.unwrap_or_else(|_| panic!("only {} of {count} deliveries came", deliveries.len()));
        deliveries.push(next.unwrap().expect("the stream should go on"));
    }
    deliveries
}

async fn take_and_ack(consumer: &mut Consumer, count: usize) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    while deliveries.len() < count {
        deliveries.extend(take(consumer, 1).await);
        consumer.ack(deliveries[deliveries.len() - 1].id());
    }
    consumer.flush().await.unwrap();
    deliveries
}

fn stored_events(node: &Node) -> u64 {
    let topic = node.get(TOPIC).expect(200);
    topic["partition_states"].as_array().unwrap().iter().map(|state| state["end_offset"].as_u64().unwrap()).sum()
}

#[track_caller]
fn assert_keys_in_order(deliveries: &[Delivery]) {
    for key in 0..16 {
        let numbers = deliveries.iter().map(number_of).filter(|number| number % 16 == key);
        assert!(numbers.is_sorted_by(|earlier, later| earlier < later), "key {key} is repeated or out of order");
    }
}
