//! The SDK's producer and consumer. Each is made once, and has to ride out every fault by itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::TryStreamExt;
use serde_json::json;
use tokio::task::JoinSet;
use weirline_client::{Client, ClientOptions, ConsumerOptions, ProducerOptions, PublishError, Status};
use weirline_e2e::DEADLINE;
use weirline_record::json::parse_event;
use weirline_sim::history::{Cursor, DeliveryId};

use super::Via;
use super::http::SUBSCRIBER;
use super::record::Record;

/// How often an idle consumer looks whether it should stop.
const IDLE: Duration = Duration::from_millis(200);

pub(super) fn block_on(client: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(client);
}

async fn connect(servers: Vec<String>) -> Client {
    let options = ClientOptions { connect_timeout: DEADLINE, ..ClientOptions::new(&servers[0]) };
    Client::connect(ClientOptions { servers, ..options }).await.unwrap()
}

pub(super) async fn publish(servers: Vec<String>, record: Arc<Record>) {
    let options = ProducerOptions { deadline: record.plan.publish_deadline, ..Default::default() };
    let (client, mut receipts) = (connect(servers).await, JoinSet::new());
    let producer = client.producer("t", options).await.unwrap();
    while record.publishing.load(Relaxed) {
        for (number, event) in record.begin_round(Via::Sdk) {
            let event = parse_event(event.to_string().as_bytes(), &producer.limits()).unwrap();
            let (receipt, record) = (producer.send_raw(event.view()).await.unwrap(), record.clone());
            receipts.spawn(async move {
                match receipt.await {
                    Ok(position) => record.stored(number, position.partition.0, position.offset.0),
                    Err(PublishError::Rejected(_)) => record.rejected(number),
                    Err(PublishError::Unknown(_)) => {}
                }
            });
        }
        tokio::time::sleep(record.plan.pace).await;
    }
    receipts.join_all().await;
}

pub(super) async fn consume(servers: Vec<String>, record: Arc<Record>) {
    let options = ConsumerOptions { subscriber: Some(SUBSCRIBER.into()), ..Default::default() };
    let (client, mut confirmations) = (connect(servers).await, JoinSet::new());
    // The SDK gives credit by itself, so all that is known of a delivery is that it was made after this.
    let asked = record.now();
    let mut consumer = client.consumer("t", Via::Sdk.name(), options).await.unwrap();
    let mut rounds: HashMap<DeliveryId, HashMap<_, u32>> = HashMap::new();
    while record.consuming.load(Relaxed) {
        let Ok(next) = tokio::time::timeout(IDLE, consumer.try_next()).await else { continue };
        let delivery = next.unwrap().expect("the stream should go on");
        let mut id = DeliveryId {
            cursor: Cursor { subscriber: Via::Sdk as usize, partition: delivery.partition().0 },
            offset: delivery.offset().0,
            epoch: delivery.epoch().0,
            replay: 0,
            attempt: delivery.attempt(),
            round: 0,
        };
        // The SDK shows no round, so the ids that differ in nothing else are numbered here.
        let alike = rounds.entry(id).or_default();
        let next = alike.len() as u32;
        id.round = *alike.entry(delivery.id()).or_insert(next);
        let raw = delivery.raw();
        let event = json!({
            "id": raw.id(), "source": raw.source(), "type": raw.event_type(), "partitionkey": raw.partition_key(),
            "data": serde_json::from_slice::<serde_json::Value>(&raw.content()).ok(),
        });
        record.delivered(id, &event, asked, delivery.node().0);
        let (ack, record) = (record.begin_ack(id), record.clone());
        let confirmation = consumer.ack(delivery.id());
        // The SDK resends an ack that got no answer, so `stale` does not prove that none took effect.
        confirmations.spawn(async move { record.end_ack(ack, confirmation.await == Ok(Status::Ok), true) });
    }
    confirmations.join_all().await;
}
