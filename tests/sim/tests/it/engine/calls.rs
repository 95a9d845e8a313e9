//! Short calls into a running world, for the scenarios about topics and the cluster.

use serde_json::Value;
use weirline_broker::{Action, Appended, ClusterHealth, ClusterStatus, Problem, PublishFailure, Stored, TopicView};
use weirline_record::{BatchBuilder, Data, Event, EventBuilder, Limits, Offset, PartitionId, ProducerId};
use weirline_sim::World;

pub fn event(id: &str) -> Event {
    sized_event(id, 16)
}

pub fn sized_event(id: &str, bytes: usize) -> Event {
    EventBuilder::new(id, "/test", "test").data(Data::Binary(&vec![7; bytes])).build(&Limits::default()).unwrap()
}

pub fn put_topic(world: &World, node: u32, settings: Value) -> Result<TopicView, Problem> {
    let request = serde_json::from_value(settings).unwrap();
    world.call(node, 0, async |broker, context| Ok(broker.topics().put(&context, "t", request).await?.0))
}

pub fn topic(world: &World, node: u32) -> TopicView {
    world.call(node, 0, async |broker, context| broker.topics().get(&context, "t").await.unwrap())
}

pub fn status(world: &World, node: u32) -> ClusterStatus {
    world.call(node, 0, async |broker, context| broker.cluster().status(&context).await.unwrap())
}

pub fn health(world: &World, node: u32) -> ClusterHealth {
    world.call(node, 0, async |broker, context| broker.cluster().health(&context).await.unwrap())
}

pub fn leader(world: &World, node: u32) -> u32 {
    topic(world, node).partition_states[0].leader.unwrap().0
}

pub fn publish(world: &World, node: u32, events: Vec<Event>) -> Result<Vec<Stored>, PublishFailure> {
    world.call(node, 0, async |broker, context| broker.publisher().publish(&context, "t", events).await)
}

/// Sends producer 9's batch to partition 0, on core 0 of `node`.
pub fn send(world: &World, node: u32, sequence: u64, ids: &[&str]) -> Result<Appended, Problem> {
    let mut builder = BatchBuilder::new();
    ids.iter().for_each(|id| builder.push(event(id).view()));
    let batch = builder.finish(ProducerId(9), sequence).into_bytes();
    world.call(node, 0, async |broker, context| {
        let route = broker.publisher().route(&context, "t", Action::Publish).await?;
        broker.publisher().publish_batch(&context, route.id, PartitionId(0), batch).await
    })
}

/// The ids of every stored event, partition by partition.
pub fn stored_ids(world: &World, node: u32) -> Vec<String> {
    let partitions = topic(world, node).partitions;
    world.call(node, 0, async move |broker, context| {
        let mut ids = Vec::new();
        for partition in (0..partitions).map(PartitionId) {
            let page = broker.topics().browse(&context, "t", partition, Offset(0), usize::MAX).await.unwrap();
            ids.extend(page.events.iter().map(|(_, event)| event.view().id().to_owned()));
        }
        ids
    })
}

/// Asks again each virtual quarter second, for a virtual minute.
#[track_caller]
pub fn eventually(world: &World, what: &str, mut condition: impl FnMut() -> bool) {
    for _ in 0..240 {
        if condition() {
            return;
        }
        world.run_for(std::time::Duration::from_millis(250));
    }
    panic!("waited in vain for {what}");
}

/// The bytes of a node's files whose path holds `part`.
pub fn bytes_in(world: &World, node: u32, part: &str) -> u64 {
    let files = world.node(node).disk().files();
    files.iter().filter(|(path, _)| path.to_string_lossy().contains(part)).map(|(_, bytes)| bytes).sum()
}
