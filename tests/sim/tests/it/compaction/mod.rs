//! Compacted topics: what stays and what goes, reading over holes, the runs' copies, and keys that change partitions.

mod copies;
mod keeping;
mod moved_keys;
mod reading;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::thread::LocalKey;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::{Problem, Stored, TopicView};
use weirline_record::{Data, Event, EventBuilder, Limits, Offset, PartitionId};
use weirline_sim::World;

use crate::delivery::client::{Client, parse};

const SECOND: Duration = Duration::from_secs(1);

/// With runs of 32 KiB, 16 keys in memory, and passes at any time.
fn world(nodes: u32) -> World {
    let builder = World::builder(1).nodes(nodes).settings(|settings| {
        let storage = &mut settings.storage;
        (storage.segment_bytes, storage.compaction_keys, storage.compaction_rest_ms) = (32 << 10, 16, 200);
    });
    builder.start()
}

fn put(world: &World, settings: Value) -> Result<TopicView, Problem> {
    world.call(1, 0, async move |broker, context| Ok(broker.topics().put(&context, "t", parse(settings)).await?.0))
}

/// A world with the compacted topic `t`, of one partition unless `more` says otherwise.
fn compacted(nodes: u32, more: Value) -> World {
    let (world, mut settings) = (world(nodes), json!({"partitions": 1, "compact": true, "compact_after_ms": 0}));
    settings.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
    put(&world, settings).unwrap();
    world
}

fn subscribe(world: &World, settings: Value) -> Client<'_> {
    Client::new(world, json!({}), settings)
}

fn with_data(id: u32, key: u32, data: Data<'_>) -> Event {
    let (id, key) = (id.to_string(), key.to_string());
    let event = EventBuilder::new(&id, "/test", "set").attribute("partitionkey", key.as_str()).data(data);
    event.build(&Limits::default()).unwrap()
}

/// Its 100 bytes of data cannot be compressed.
fn value(id: u32, key: u32) -> Event {
    let mut data = [0; 100];
    fastrand::Rng::with_seed(id.into()).fill(&mut data);
    with_data(id, key, Data::Binary(&data))
}

fn deletion(id: u32, key: u32) -> Event {
    with_data(id, key, Data::Absent)
}

#[track_caller]
fn publish(world: &World, node: u32, events: impl IntoIterator<Item = Event>) -> Vec<Stored> {
    let (events, mut stored) = (Vec::from_iter(events), Vec::new());
    for batch in events.chunks(50).map(<[Event]>::to_vec) {
        let answer =
            world.call(node, 0, async |broker, context| broker.publisher().publish(&context, "t", batch).await);
        stored.extend(answer.unwrap());
    }
    stored
}

/// Gives each of `ids` to the key that `key_of` names, and says which of them are their keys' last.
#[track_caller]
fn write(world: &World, ids: std::ops::Range<u32>, key_of: impl Fn(u32) -> u32) -> Vec<u32> {
    publish(world, 1, ids.clone().map(|id| value(id, key_of(id))));
    let mut last = BTreeMap::new();
    for id in ids {
        last.insert(key_of(id), id);
    }
    let mut last = Vec::from_iter(last.into_values());
    last.sort_unstable();
    last
}

/// Keys that come again at no regular interval.
fn scattered(keys: u32) -> impl Fn(u32) -> u32 {
    move |id| fastrand::Rng::with_seed(u64::from(id) * 7919).fork().u32(..keys)
}

fn topic(world: &World, node: u32) -> TopicView {
    world.call(node, 0, async |broker, context| broker.topics().get(&context, "t").await).unwrap()
}

/// The offset and the id of each event, partition by partition, read in small pages.
fn try_stored(world: &World, node: u32) -> Result<Vec<(u64, u32)>, Problem> {
    let partitions = topic(world, node).partitions;
    world.call(node, 0, async move |broker, context| {
        let mut found = Vec::new();
        for partition in (0..partitions).map(PartitionId) {
            let mut from = Offset(0);
            loop {
                let page = broker.topics().browse(&context, "t", partition, from, 70).await?;
                found.extend(page.events.iter().map(|(at, event)| (at.0, event.view().id().parse::<u32>().unwrap())));
                if page.events.is_empty() {
                    break;
                }
                from = page.next_offset;
            }
        }
        Ok(found)
    })
}

/// The ids of all events, sorted.
#[track_caller]
fn ids(world: &World, node: u32) -> Vec<u32> {
    let mut ids = Vec::from_iter(try_stored(world, node).unwrap().into_iter().map(|(_, id)| id));
    ids.sort_unstable();
    ids
}

#[track_caller]
fn await_ids(world: &World, node: u32, expected: &[u32]) {
    for _ in 0..120 {
        if ids(world, node) == expected {
            return;
        }
        world.run_for(SECOND / 2);
    }
    assert_eq!(ids(world, node), expected, "{:?}", topic(world, node));
}

fn try_get(world: &World, node: u32, key: u32) -> Result<Option<u32>, Problem> {
    let found =
        world.call(node, 0, async move |broker, context| broker.keys().get(&context, "t", &key.to_string()).await);
    Ok(found?.map(|found| found.event.view().id().parse().unwrap()))
}

/// The id of the key's latest event.
#[track_caller]
fn get(world: &World, node: u32, key: u32) -> Option<u32> {
    try_get(world, node, key).unwrap()
}

fn metric(world: &World, node: u32, name: &str) -> u64 {
    let text = world.call(node, 0, async |broker, context| broker.metrics().scrape(&context).await.unwrap());
    text.lines().find_map(|line| line.strip_prefix(&format!("weirline_{name} "))?.parse().ok()).unwrap()
}

/// A node's files whose names end so, with their sizes.
fn files(world: &World, node: u32, ending: &str) -> Vec<(std::path::PathBuf, u64)> {
    let mut files = world.node(node).disk().files();
    files.retain(|(path, _)| path.to_string_lossy().ends_with(ending));
    files
}

/// Asks again each quarter of a second, for a minute.
#[track_caller]
fn eventually(world: &World, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = world.now() + SECOND * 60;
    while !condition() {
        assert!(world.now() < deadline, "waited in vain for {what}");
        world.run_for(SECOND / 4);
    }
}

/// What `scenario` gives without a planted fault, and with it.
fn without_and_with<T>(fault: &'static LocalKey<Cell<bool>>, scenario: impl Fn() -> T) -> [T; 2] {
    [true, false].map(|is_sound| {
        fault.set(!is_sound);
        let outcome = scenario();
        fault.set(false);
        outcome
    })
}
