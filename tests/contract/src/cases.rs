//! The cases. Each uses the topic `t` and its subscription `s`, and panics where the back end breaks the contract.

use serde_json::json;
use weirline_broker::delivery::{SettleStatus, Settlement};
use weirline_broker::{Code, Settings};
use weirline_record::{Offset, PartitionId, partition_for_key};
use weirline_store::Capabilities;

use crate::BackEnd;
use crate::node::Node;
use crate::samples::{event, key, request};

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
        node.broker.dead_letters().list(&node.context, "t", "s", request(json!({}))).await.unwrap().dead_letters;
    let found: Vec<_> = letters.iter().map(|it| (it.attempts, &*it.reason, it.event.bytes())).collect();
    assert_eq!(found, [(2, "it failed", event(3).bytes())]);
    node.broker.dead_letters().replay(&node.context, "t", "s", request(json!({}))).await.unwrap();
    assert_eq!((node.consume(1).await, node.backlog().await), (vec![3], (Some(0), 0)));
    node.stop().await;
}

pub async fn outage_confirms_nothing_and_heals_by_itself(back_end: BackEnd) {
    let node = Node::subscribed(&back_end, 1, json!({})).await;
    node.publish(0..3).await;
    node.plug.dead.replace(["partitions", "journals"].map(|name| back_end.directory.join(name)).into());
    node.try_publish(3).await.expect_err("nothing can be written");
    assert_eq!(node.try_publish(3).await.expect_err("it is fenced").problem.code, Code::Fenced);
    node.plug.dead.take();
    node.until("the partition to open again", async || node.try_publish(3).await.ok()).await;
    assert_eq!((node.stored(0).await, node.consume(2).await), (vec![0, 1, 2, 3], vec![0, 1]));

    let ranges = node.take(2).await.into_iter().map(|(_, range)| range).collect();
    node.plug.dead.replace(vec![back_end.directory.clone()]);
    node.broker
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
    let cases: [(Capabilities, Tune, &str); 6] = [
        (
            Capabilities { durable: false, ..all },
            |it| it.storage.require_durable = Some(true),
            "storage.require_durable",
        ),
        (Capabilities { direct: false, ..all }, |_| {}, "storage.scrub_bytes_per_s"),
        (Capabilities { allocates: false, ..all }, |_| {}, "replication.reserve_bytes"),
        (Capabilities { reports_free_space: false, ..all }, |_| {}, "replication.reserve_bytes"),
        (all, |it| it.storage.segment_bytes = 1, "storage.segment_bytes"),
        (all, |it| it.storage.journal_bytes = 2 << 30, "storage.journal_bytes"),
    ];
    for (claims, tune, setting) in cases {
        let refusal = Node::start_with(&back_end, Some(claims), tune).await.err();
        assert!(refusal.as_ref().is_some_and(|cause| cause.starts_with(setting)), "{setting}: {refusal:?}");
    }
    let modest: Tune = |it| (it.storage.scrub_bytes_per_s, it.raft.reserve_bytes) = (0, 0);
    let node = Node::start_with(&back_end, Some(Capabilities::NONE), modest).await.expect("no setting needs more");
    node.broker.topics().put(&node.context, "t", request(json!({"partitions": 1}))).await.unwrap();
    node.publish(0..2).await;
    assert_eq!(node.stored(0).await, [0, 1]);
    node.stop().await;
}
