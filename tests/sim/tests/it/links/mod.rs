//! Two clusters on one clock: `west` mirrors the topics of `east`.

mod cursors;
mod events;
mod histories;
mod storm;

use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::{Broker, Context, Problem, PublishFailure, Stored};
use weirline_record::{Data, Event, EventBuilder, Limits};
use weirline_services::Services;
use weirline_services::links::{LinkState, LinkView};
use weirline_sim::World;
use weirline_sim::mirror::{Kept, read_topic};
use weirline_sim::world::FIRST_WALL_MS;

use crate::delivery::client::{Client, parse};

const EAST: &str = "https://east.example.com";
const SECOND: Duration = Duration::from_secs(1);

/// Of one node each. There is no link yet.
fn sites() -> (World, World) {
    let east = World::builder(1).cores(2).start();
    east.wan().name(EAST, &east);
    let west = World::builder(1).cores(2).beside(&east).start();
    (east, west)
}

#[track_caller]
fn serve<T: 'static>(world: &World, call: impl AsyncFnOnce(Services, Context) -> T + 'static) -> T {
    let services = world.node(1).services(0).unwrap();
    world.call(1, 0, async |_, context| call(services, context).await)
}

#[track_caller]
fn put_link(world: &World, server: &str, topics: &str) {
    let request = parse(json!({"server": server, "topics": topics}));
    serve(world, async |services, context| services.links.admin.put(&context, "l", request).await).unwrap();
}

#[track_caller]
fn link(world: &World) -> LinkView {
    serve(world, async |services, context| services.links.admin.get(&context, "l").await).unwrap()
}

#[track_caller]
fn promote(world: &World) -> LinkView {
    serve(world, async |services, context| services.links.admin.promote(&context, "l").await).unwrap()
}

/// Waits for a round that began after the call, and for `state`. A link that runs must have no lag.
#[track_caller]
fn await_state(world: &World, state: LinkState) -> LinkView {
    world.run_for(SECOND * 2);
    for _ in 0..60 {
        let view = link(world);
        if view.state == state && (state != LinkState::Running || view.lag_events == Some(0)) {
            return view;
        }
        world.run_for(SECOND);
    }
    panic!("the link does not come to be {state:?}: {:?}", link(world));
}

#[track_caller]
fn catch_up(world: &World) -> LinkView {
    await_state(world, LinkState::Running)
}

fn put_topic(world: &World, name: &'static str, settings: Value) -> Result<(), Problem> {
    let put = async move |broker: Broker, context: Context| broker.topics().put(&context, name, parse(settings)).await;
    world.call(1, 0, put).map(drop)
}

fn publish(world: &World, topic: &'static str, events: Vec<Event>) -> Result<Vec<Stored>, PublishFailure> {
    world.call(1, 0, async move |broker, context| broker.publisher().publish(&context, topic, events).await)
}

#[track_caller]
fn kept(world: &World, topic: &'static str) -> Vec<Kept> {
    world.call(1, 0, async move |broker, context| read_topic(&broker, &context, topic).await).unwrap()
}

/// Sorted.
#[track_caller]
fn ids(world: &World, topic: &'static str) -> Vec<u32> {
    let mut ids = Vec::from_iter(kept(world, topic).iter().map(|kept| kept.id.parse().unwrap()));
    ids.sort_unstable();
    ids
}

/// The same client, at another cluster.
fn at<'a>(world: &'a World, client: Client<'a>) -> Client<'a> {
    Client { world, ..client }
}

/// Its data cannot be compressed.
fn heavy(id: u32, bytes: usize) -> Event {
    let (name, mut data) = (id.to_string(), vec![0; bytes]);
    fastrand::Rng::with_seed(id.into()).fill(&mut data);
    EventBuilder::new(&name, "/test", "e").data(Data::Binary(&data)).build(&Limits::default()).unwrap()
}

/// Due so many seconds after the world began, which must be less than an hour.
fn scheduled(id: u32, due_s: u64) -> Event {
    let (name, due) = (id.to_string(), format!("2030-01-01T00:{:02}:{:02}Z", due_s / 60, due_s % 60));
    let event = EventBuilder::new(&name, "/test", "e").attribute("partitionkey", &*name);
    event.attribute("deliverafter", &*due).build(&Limits::default()).unwrap()
}

fn wall_ms(due_s: u64) -> u64 {
    FIRST_WALL_MS + due_s * 1_000
}
