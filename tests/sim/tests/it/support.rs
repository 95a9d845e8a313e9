//! Short forms for scripted scenarios.

use weirline_broker::{PublishFailure, Stored, TopicRequest};
use weirline_record::{Data, Event, EventBuilder, Limits, Offset, PartitionId};
use weirline_sim::World;

pub fn event(id: &str) -> Event {
    EventBuilder::new(id, "/scenario", "step").data(Data::Bytes(id.as_bytes())).build(&Limits::default()).unwrap()
}

/// Creates a topic of one partition, with up to three replicas.
#[track_caller]
pub fn create_topic(world: &World, name: &'static str) {
    let request = TopicRequest { partitions: Some(1), ..TopicRequest::default() };
    world.call(1, 0, async move |broker, context| broker.topics().put(&context, name, request).await).unwrap();
}

#[track_caller]
pub fn publish(world: &World, node: u32, topic: &'static str, id: &str) -> Result<Stored, PublishFailure> {
    let events = vec![event(id)];
    world.call(node, 0, async move |broker, context| Ok(broker.publisher().publish(&context, topic, events).await?[0]))
}

/// The ids of the events in partition 0.
#[track_caller]
pub fn stored_ids(world: &World, node: u32, topic: &'static str) -> Vec<String> {
    let page = world.call(node, 0, async move |broker, context| {
        broker.topics().browse(&context, topic, PartitionId(0), Offset(0), usize::MAX).await
    });
    page.unwrap().events.iter().map(|(_, event)| event.view().id().to_owned()).collect()
}
