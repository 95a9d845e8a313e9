//! Scheduled events: what a user sees of them, what faults do to them, and finding events by their `id`.

mod faults;
mod finding;
mod using;

use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::{Code, Dedup, Numbered, Problem, PublishFailure, Stored};
use weirline_record::time::format_rfc3339;
use weirline_record::{DELIVER_AFTER, Data, Event, EventBuilder, Limits, Offset, PartitionId};
use weirline_services::schedules::{Query, ScheduledPage};
use weirline_sim::{Task, World};

use crate::delivery::client::parse;

const SECOND: Duration = Duration::from_secs(1);
const HOUR_MS: u64 = 3_600_000;
const SOURCE: &str = "/shop";

fn put_topic(world: &World, settings: Value) {
    world.call(1, 0, async move |broker, context| broker.topics().put(&context, "t", parse(settings)).await).unwrap();
}

/// With the topic `t` of one partition.
fn world_of(seed: u64, nodes: u32, memory_bytes: usize) -> World {
    let world = World::builder(seed).nodes(nodes).settings(move |it| it.storage.schedule_memory_bytes = memory_bytes);
    let world = world.start();
    put_topic(&world, json!({"partitions": 1, "retention_ms": null}));
    world
}

fn now_ms(world: &World) -> u64 {
    let node = world.nodes().into_iter().find(|node| node.is_up()).unwrap();
    node.broker(0).unwrap().runtime().wall_ms()
}

fn step_clocks(world: &World, by_ms: i64) {
    world.nodes().iter().for_each(|node| node.step_wall_clock(by_ms));
}

/// Its `id` and its key are its number.
fn timer(number: u64, due_ms: u64) -> Event {
    let (id, time) = (number.to_string(), format_rfc3339(due_ms));
    let event = EventBuilder::new(&id, SOURCE, "due").attribute("partitionkey", &id).attribute(DELIVER_AFTER, &time);
    event.data(Data::Bytes(id.as_bytes())).build(&Limits::default()).unwrap()
}

fn number_of(event: &Event) -> u64 {
    event.view().id().parse().unwrap()
}

/// Under one producer id, with this sequence if one is given.
fn start_publish(
    world: &World,
    node: u32,
    events: Vec<Event>,
    sequence: Option<u64>,
) -> Task<Result<Vec<Stored>, PublishFailure>> {
    let numbered = sequence.map(|sequence| Numbered::new("shop", sequence).unwrap());
    world.spawn_on(node, 0, async move |broker, context| {
        broker.publisher().publish_numbered(&context, "t", events, Dedup::Identity, numbered).await
    })
}

#[track_caller]
fn publish(world: &World, events: Vec<Event>) -> Vec<Stored> {
    world.finish(start_publish(world, 1, events, None)).unwrap().unwrap()
}

#[track_caller]
fn cancel_at(world: &World, node: u32, number: u64) -> Result<u64, Code> {
    let schedules = world.node(node).services(0).unwrap().schedules;
    let cancel = async move |_, context| schedules.cancel(&context, "t", SOURCE, &number.to_string()).await;
    world.call(node, 0, cancel).map_err(|problem: Problem| problem.code)
}

#[track_caller]
fn cancel(world: &World, number: u64) -> Result<u64, Code> {
    cancel_at(world, 1, number)
}

#[track_caller]
fn page(world: &World, topic: &'static str, query: Query<'static>) -> ScheduledPage {
    let schedules = world.node(1).services(0).unwrap().schedules;
    world.call(1, 0, async move |_, context| schedules.list(&context, topic, query).await).unwrap()
}

/// All that wait, read in pages of `max`.
#[track_caller]
fn waiting_in(world: &World, topic: &'static str, max: usize) -> Vec<u64> {
    let (mut numbers, mut after) = (Vec::new(), None);
    loop {
        let page = page(world, topic, Query { identity: None, after, max });
        numbers.extend(page.events.iter().map(|it| number_of(&it.event)));
        after = page.next.map(|next| next.parse().unwrap());
        if after.is_none() {
            assert_eq!(page.count, numbers.len() as u64, "the count is that of the list");
            return numbers;
        }
    }
}

#[track_caller]
fn waiting(world: &World) -> Vec<u64> {
    waiting_in(world, "t", 1_000)
}

/// A partition's events, each with how long after its `deliverafter` it was stored. None may be early.
#[track_caller]
fn entered(world: &World, node: u32, topic: &'static str, partition: u32) -> Vec<(u64, u64)> {
    let page = world.call(node, 0, async move |broker, context| {
        broker.topics().browse(&context, topic, PartitionId(partition), Offset(0), usize::MAX).await
    });
    let page = page.unwrap();
    let lateness = |((_, event), stored_ms): (&(Offset, Event), &u64)| {
        let late_ms = stored_ms.checked_sub(event.view().head().deliver_after_ms().unwrap());
        (number_of(event), late_ms.unwrap_or_else(|| panic!("{event:?} is early, at {}", format_rfc3339(*stored_ms))))
    };
    page.events.iter().zip(&page.stored_ms).map(lateness).collect()
}

#[track_caller]
fn released(world: &World) -> Vec<u64> {
    entered(world, 1, "t", 0).into_iter().map(|(number, _)| number).collect()
}
