use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use weirline_client::Position;

use super::*;

/// A producer that keeps batches in flight on every partition, and records each event's position.
pub struct Load {
    acknowledged: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    task: tokio::task::JoinHandle<Vec<Position>>,
}

impl Load {
    pub async fn start(client: &Client) -> Load {
        const IN_FLIGHT: usize = 64;
        let options = ProducerOptions { batch_bytes: 1024, deadline: DEADLINE, ..Default::default() };
        let producer = client.producer("t", options).await.unwrap();
        let (acknowledged, stop) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (count, stopped) = (acknowledged.clone(), stop.clone());
        let task = tokio::spawn(async move {
            let (mut receipts, mut positions) = (std::collections::VecDeque::new(), Vec::new());
            loop {
                while receipts.len() < IN_FLIGHT && !stopped.load(Ordering::Relaxed) {
                    let number = (positions.len() + receipts.len()) as u64;
                    receipts.push_back(producer.send_raw(numbered(number, 200).view()).await.unwrap());
                }
                let Some(oldest) = receipts.pop_front() else { return positions };
                positions.push(oldest.await.expect("every event is stored in the end"));
                count.fetch_add(1, Ordering::Relaxed);
            }
        });
        Load { acknowledged, stop, task }
    }

    /// Waits until events that had not been sent before this call are acknowledged, for every key.
    pub async fn progress(&self) {
        let goal = self.acknowledged.load(Ordering::Relaxed) + 100;
        while self.acknowledged.load(Ordering::Relaxed) < goal {
            assert!(!self.task.is_finished(), "the producer has failed");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    pub async fn finish(self) -> Vec<Position> {
        self.stop.store(true, Ordering::Relaxed);
        self.task.await.unwrap()
    }
}

/// The log holds each event exactly once, where its receipt said, and in order within its key.
pub async fn assert_log_matches(node: &Node, client: &Client, positions: &[Position]) {
    assert_eq!(stored_events(node), positions.len() as u64);
    node.put(&format!("{TOPIC}/subscriptions/check"), json!({})).expect(201);
    let options = ConsumerOptions { max_events: Some(positions.len() as u64), ..Default::default() };
    let deliveries = take_and_ack(&mut client.consumer("t", "check", options).await.unwrap(), positions.len()).await;
    assert_keys_in_order(&deliveries);
    for delivery in deliveries {
        let (number, position) = (number_of(&delivery), positions[number_of(&delivery) as usize]);
        assert_eq!((position.partition, position.offset), (delivery.partition(), delivery.offset()));
        assert_eq!(delivery.into_raw(), numbered(number, 200));
    }
}

#[test]
fn fifty_kills_under_load_lose_no_acknowledged_event_and_store_no_retry_twice() {
    run(async {
        let mut node = Node::builder().settings("[storage]\nsegment_bytes = 262144").start();
        let client = prepare_plain(&node, 2).await;
        let load = Load::start(&client).await;
        for _ in 0..50 {
            load.progress().await;
            node.restart();
        }
        let positions = load.finish().await;
        assert_log_matches(&node, &client, &positions).await;
    });
}
