//! The cases. Each uses the topic `t` and its subscription `s`, and panics where the back end breaks the contract.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weirline_broker::delivery::{DeliveryRange, SettleStatus, Settlement};
use weirline_broker::{Code, PublishFailure, Settings, Stored};
use weirline_record::{Data, Event, EventBuilder, Limits, Offset, PartitionId, partition_for_key};
use weirline_store::Capabilities;

use crate::BackEnd;
use crate::node::Node;

fn request<T: DeserializeOwned>(fields: Value) -> T {
    serde_json::from_str(&fields.to_string()).expect("a valid request")
}

fn key(number: u32) -> String {
    format!("key-{}", number % 7)
}

/// Sizes run from nothing to several blocks, so that events straddle blocks and segments.
fn event(number: u32) -> Event {
    let (id, key) = (number.to_string(), key(number));
    let data: Vec<u8> = (0..number % 10 * 1500).map(|at| (at ^ number) as u8).collect();
    let builder = EventBuilder::new(&id, "/contract", "case").attribute("partitionkey", &*key);
    builder.data(Data::Binary(&data)).build(&Limits::default()).expect("a valid event")
}

/// A delivery: the event's number, and what settles it.
type Taken = (u32, DeliveryRange);

fn numbers(taken: &[Taken]) -> Vec<u32> {
    taken.iter().map(|(number, _)| *number).collect()
}

impl Node {
    async fn subscribed(back_end: &BackEnd, partitions: u32, subscription: Value) -> Node {
        let node = Node::start(back_end).await;
        node.engine.put_topic(&node.context, "t", request(json!({"partitions": partitions}))).await.unwrap();
        node.engine.subscriptions().put(&node.context, "t", "s", request(subscription)).await.unwrap();
        node
    }

    async fn try_publish(&self, number: u32) -> Result<Stored, PublishFailure> {
        Ok(self.engine.publish(&self.context, "t", vec![event(number)]).await?[0])
    }

    async fn publish(&self, numbers: Range<u32>) {
        for number in numbers {
            self.try_publish(number).await.unwrap();
        }
    }

    /// The numbers of a partition's events, each of which is as it was published, at offsets without holes.
    async fn stored(&self, partition: u32) -> Vec<u32> {
        let page = self.engine.browse(&self.context, "t", PartitionId(partition), Offset(0), usize::MAX).await.unwrap();
        let check = |((offset, found), at): (&(Offset, Event), u64)| {
            let number = found.view().id().parse().unwrap();
            assert!(offset.0 == at && found.bytes() == event(number).bytes(), "event {number} at offset {offset}");
            number
        };
        page.events.iter().zip(0..).map(check).collect()
    }

    async fn take(&self, count: usize) -> Vec<Taken> {
        let mut taken = Vec::new();
        self.until("deliveries", async || {
            let wish = request(json!({"max": count - taken.len(), "wait_ms": 1000}));
            let pulled = self.engine.consumers().pull(&self.context, "t", "s", wish).await.ok()?;
            for run in &pulled.runs {
                let numbers = run.events.iter().map(|event| event.id().parse::<u32>().unwrap());
                taken.extend(numbers.zip(run.iter().map(|(range, _)| range)));
            }
            (taken.len() == count).then_some(())
        })
        .await;
        taken
    }

    async fn settle(&self, taken: &[Taken], settlement: Settlement, expected: SettleStatus) {
        let ranges = taken.iter().map(|(_, range)| *range).collect();
        let statuses = self.engine.consumers().settle(&self.context, "t", "s", ranges, settlement).await.unwrap();
        assert_eq!(statuses, vec![expected; taken.len()]);
    }

    async fn consume(&self, count: usize) -> Vec<u32> {
        let taken = self.take(count).await;
        self.settle(&taken, Settlement::Ack, SettleStatus::Ok).await;
        numbers(&taken)
    }

    /// The subscription's lag and its dead letters.
    async fn backlog(&self) -> (Option<u64>, u64) {
        let view = self.engine.subscriptions().get(&self.context, "t", "s").await.unwrap();
        (view.lag, view.dead_letters)
    }

    async fn seek(&self, fields: Value) {
        self.engine.subscriptions().seek(&self.context, "t", "s", request(fields)).await.unwrap();
    }
}

pub async fn events_come_back_as_they_went_in(back_end: BackEnd) {
    let node = Node::subscribed(&back_end, 1, json!({})).await;
    node.publish(0..30).await;
    assert_eq!((node.stored(0).await, node.consume(30).await), ((0..30).collect(), (0..30).collect()));
    assert_eq!(node.backlog().await, (Some(0), 0));
    node.stop().await;
}

pub async fn events_and_cursors_survive_a_crash_and_a_stop(back_end: BackEnd) {
    let node = Node::subscribed(&back_end, 1, json!({})).await;
    node.publish(0..20).await;
    let taken = node.take(10).await;
    node.settle(&taken[..5], Settlement::Ack, SettleStatus::Ok).await;
    node.settle(&taken[7..], Settlement::Ack, SettleStatus::Ok).await;
    node.crash().await;

    let node = Node::start(&back_end).await;
    assert_eq!(node.consume(3).await, [5, 6, 10]);
    assert_eq!(node.try_publish(20).await.unwrap().offset, Offset(20));
    node.stop().await;

    let node = Node::start(&back_end).await;
    assert_eq!((node.stored(0).await, node.consume(10).await), ((0..21).collect(), (11..21).collect()));
    node.stop().await;
}

pub async fn seek_moves_a_cursor_and_voids_open_deliveries(back_end: BackEnd) {
    let node = Node::subscribed(&back_end, 1, json!({})).await;
    node.publish(0..12).await;
    let time_ms = back_end.runtime.wall_ms() + 1;
    node.until("the clock to move", async || (back_end.runtime.wall_ms() > time_ms).then_some(())).await;
    node.publish(12..20).await;
    let open = node.take(2).await;
    node.seek(json!({"offsets": {"0": 17}})).await;
    node.settle(&open, Settlement::Ack, SettleStatus::Stale).await;
    assert_eq!(node.consume(3).await, [17, 18, 19]);
    node.seek(json!({"to": weirline_record::time::format_rfc3339(time_ms)})).await;
    node.crash().await;

    let node = Node::start(&back_end).await;
    assert_eq!(node.consume(1).await, [12]);
    node.seek(json!({"to": "earliest"})).await;
    assert_eq!(node.consume(1).await, [0]);
    node.seek(json!({"to": "latest"})).await;
    assert_eq!(node.backlog().await, (Some(0), 0));
    node.stop().await;
}

pub async fn keys_keep_their_partition_and_their_order(back_end: BackEnd) {
    let node = Node::subscribed(&back_end, 4, json!({})).await;
    node.publish(0..14).await;
    node.crash().await;

    let node = Node::start(&back_end).await;
    node.publish(14..28).await;
    let delivered = node.consume(28).await;
    for partition in 0..4 {
        let belongs = |number: &u32| partition_for_key(&key(*number), 4) == PartitionId(partition);
        let expected: Vec<u32> = (0..28).filter(belongs).collect();
        assert_eq!(node.stored(partition).await, expected);
        assert_eq!(delivered.iter().copied().filter(belongs).collect::<Vec<_>>(), expected);
    }
    node.stop().await;
}

pub async fn failed_event_is_retried_then_buried_and_can_be_replayed(back_end: BackEnd) {
    let nack = || Settlement::Nack { delay_ms: None, reason: Some("it failed".into()) };
    let node = Node::subscribed(&back_end, 1, json!({"max_attempts": 2, "backoff_ms": [10]})).await;
    node.publish(3..4).await;
    node.settle(&node.take(1).await, nack(), SettleStatus::Ok).await;
    node.crash().await;

    let node = Node::start(&back_end).await;
    node.settle(&node.take(1).await, nack(), SettleStatus::Ok).await;
    node.until("the dead letter", async || (node.backlog().await == (Some(0), 1)).then_some(())).await;
    node.crash().await;

    let node = Node::start(&back_end).await;
    let letters =
        node.engine.dead_letters().list(&node.context, "t", "s", request(json!({}))).await.unwrap().dead_letters;
    let found: Vec<_> = letters.iter().map(|it| (it.attempts, &*it.reason, it.event.bytes())).collect();
    assert_eq!(found, [(2, "it failed", event(3).bytes())]);
    node.engine.dead_letters().replay(&node.context, "t", "s", request(json!({}))).await.unwrap();
    assert_eq!((node.consume(1).await, node.backlog().await), (vec![3], (Some(0), 0)));
    node.stop().await;
}

pub async fn outage_confirms_nothing_and_heals_by_itself(back_end: BackEnd) {
    let node = Node::subscribed(&back_end, 1, json!({})).await;
    node.publish(0..3).await;
    node.plug.dead.replace(Some(back_end.directory.join("partitions")));
    node.try_publish(3).await.expect_err("nothing can be written");
    assert_eq!(node.try_publish(3).await.expect_err("it is fenced").problem.code, Code::Fenced);
    node.plug.dead.take();
    node.until("the partition to open again", async || node.try_publish(3).await.ok()).await;
    assert_eq!((node.stored(0).await, node.consume(2).await), (vec![0, 1, 2, 3], vec![0, 1]));

    let ranges = node.take(2).await.into_iter().map(|(_, range)| range).collect();
    node.plug.dead.replace(Some(back_end.directory.clone()));
    node.engine
        .consumers()
        .settle(&node.context, "t", "s", ranges, Settlement::Ack)
        .await
        .expect_err("no cursor can be written");
    node.crash().await;

    let node = Node::start(&back_end).await;
    assert_eq!(node.consume(2).await, [2, 3]);
    node.stop().await;
}

pub async fn setting_that_cannot_be_honoured_is_refused_by_name(back_end: BackEnd) {
    type Tune = fn(&mut Settings);
    let all = Capabilities::ALL;
    let cases: [(Capabilities, Tune, &str); 5] = [
        (
            Capabilities { durable: false, ..all },
            |it| it.storage.require_durable = Some(true),
            "storage.require_durable",
        ),
        (Capabilities { direct: false, ..all }, |_| {}, "storage.scrub_bytes_per_s"),
        (Capabilities { allocates: false, ..all }, |_| {}, "replication.reserve_bytes"),
        (Capabilities { reports_free_space: false, ..all }, |_| {}, "replication.reserve_bytes"),
        (all, |it| it.storage.segment_bytes = 1, "storage.segment_bytes"),
    ];
    for (claims, tune, setting) in cases {
        let refusal = Node::start_with(&back_end, Some(claims), tune).await.err();
        assert!(refusal.as_ref().is_some_and(|cause| cause.starts_with(setting)), "{setting}: {refusal:?}");
    }
    let modest: Tune = |it| (it.storage.scrub_bytes_per_s, it.hub.reserve_bytes) = (0, 0);
    let node = Node::start_with(&back_end, Some(Capabilities::NONE), modest).await.expect("no setting needs more");
    node.engine.put_topic(&node.context, "t", request(json!({"partitions": 1}))).await.unwrap();
    node.publish(0..2).await;
    assert_eq!(node.stored(0).await, [0, 1]);
    node.stop().await;
}
