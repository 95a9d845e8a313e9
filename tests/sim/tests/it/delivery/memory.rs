//! The memory of events that are read for consumers.

use std::time::Duration;

use serde_json::json;
use weirline_broker::delivery::AttachRequest;
use weirline_sim::World;

use super::client::{Client, numbers, ranges};
use super::subscriptions::large;

const BUDGET_BYTES: u64 = 4 << 20;

fn metric(client: Client, name: &str) -> u64 {
    let metrics = client.call(async |broker, context| broker.metrics().scrape(&context).await).unwrap();
    let lines = metrics.lines().filter(|line| line.starts_with(name));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).reduce(|a, b| a + b).unwrap()
}

#[test]
fn stalled_streams_stay_within_the_budget_and_then_cost_others_nothing() {
    let world = World::builder(1).settings(|it| it.delivery.read_ahead_bytes = BUDGET_BYTES as usize).start();
    let client =
        Client::new(&world, json!({"partitions": 1}), json!({"mode": "broadcast", "ack_timeout_ms": 3_600_000}));
    (0..40).for_each(|number| client.publish(large(number)));
    for number in 0..30 {
        world.spawn_on(1, 0, async move |broker, context| {
            let request =
                AttachRequest { subscriber: Some(format!("n{number}")), prefetch: Some(1), ..Default::default() };
            let consumer = broker.consumers().attach(&context, "t", "s", request).await.unwrap();
            while consumer.next(100, usize::MAX).await.is_ok() {}
        });
    }
    for _ in 0..40 {
        world.run_for(Duration::from_millis(100));
        let held = metric(client, "weirline_delivery_memory_bytes");
        assert!(held <= BUDGET_BYTES * 11 / 10, "{held} bytes are held");
    }
    assert_eq!(metric(client, "weirline_open_deliveries"), 30);
    let reads = metric(client, "weirline_log_reads");
    world.run_for(Duration::from_secs(2));
    assert_eq!(metric(client, "weirline_log_reads"), reads, "what was dropped is not read again unasked");

    let (healthy, started, mut got) = (client.named("healthy"), world.now(), Vec::new());
    while got.len() < 40 && world.now() - started < Duration::from_millis(200) {
        let pulled = healthy.pull();
        got.extend(numbers(&pulled));
        healthy.ack(&ranges(&pulled));
    }
    assert_eq!(got, Vec::from_iter(0..40));
}
