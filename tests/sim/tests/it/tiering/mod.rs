//! Topics whose old events are in an object store.

mod copies;
mod faults;
mod reading;
mod retention;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use weirline_archive::sim::SimStore;
use weirline_broker::Problem;
use weirline_control::{DEFAULT_TENANT, Partition};
use weirline_record::{Data, Event, EventBuilder, Limits, Offset, PartitionId};
use weirline_replica::GroupId;
use weirline_sim::World;
use weirline_sim::archive::audit;

use crate::engine::calls::*;

/// A world with the topic `t`, of one partition, whose events leave the disks at once.
fn tiered(seed: u64, nodes: u32, settings: Value) -> (World, SimStore) {
    let store = SimStore::new(seed);
    (tiered_in(&store, seed, nodes, settings), store)
}

fn tiered_in(store: &SimStore, seed: u64, nodes: u32, settings: Value) -> World {
    let builder = World::builder(seed).nodes(nodes).archive(store);
    let world = builder.settings(|settings| settings.storage.segment_bytes = 32 << 10).start();
    put_topic(&world, 1, json!({"partitions": 1, "local_retention_ms": 0})).unwrap();
    put_topic(&world, 1, settings).unwrap();
    world
}

/// Its data does not compress, and it is in the flow of its last digit.
fn numbered(number: u64, bytes: usize) -> Event {
    let (id, flow, mut data) = (number.to_string(), format!("flow-{}", number % 10), vec![0; bytes]);
    fastrand::Rng::with_seed(number).fill(&mut data);
    let builder = EventBuilder::new(&id, "/test", "test").attribute("correlationid", flow.as_str());
    builder.data(Data::Binary(&data)).build(&Limits::default()).unwrap()
}

/// Each event's number is its offset.
#[track_caller]
fn fill(world: &World, node: u32, numbers: Range<u64>, bytes: usize) {
    for number in numbers {
        assert_eq!(publish(world, node, vec![numbered(number, bytes)]).unwrap()[0].offset.0, number);
    }
}

/// The numbers of all that browsing gives. Each must be the event that was published at its offset.
fn browse(world: &World, node: u32) -> Result<Vec<u64>, Problem> {
    world.call(node, 0, async |broker, context| {
        let (mut numbers, mut next) = (Vec::new(), Offset(0));
        loop {
            let page = broker.topics().browse(&context, "t", PartitionId(0), next, 100).await?;
            for (offset, event) in &page.events {
                let sent = numbered(offset.0, event.view().data().bytes().len());
                assert_eq!(event.view().encoded()[..], sent.view().encoded()[..], "at {offset}");
                numbers.push(offset.0);
            }
            if page.events.is_empty() {
                return Ok(numbers);
            }
            next = page.next_offset;
        }
    })
}

fn partition(world: &World, node: u32) -> (GroupId, Partition) {
    let broker = world.node(node).broker(0).unwrap();
    let state = broker.inspect().metadata();
    let topic = state.topics.named(DEFAULT_TENANT, "t").unwrap();
    (topic.group(PartitionId(0)), topic.partitions[0].clone())
}

/// All in the store but the claims.
fn runs(store: &SimStore) -> BTreeMap<String, Bytes> {
    store.objects().into_iter().filter(|(name, _)| !name.contains(".claims/")).collect()
}

/// Where a node's own log starts.
fn log_start(world: &World, node: u32) -> Option<u64> {
    let (id, broker) = (partition(world, node).0, world.node(node).broker(0)?);
    let groups = broker.inspect().groups();
    groups.iter().find(|(group, _)| *group == id).map(|(_, group)| group.start_offset().0)
}

#[track_caller]
fn await_leaving(world: &World, nodes: &[u32], end: u64) {
    let starts = || Vec::from_iter(nodes.iter().map(|&node| log_start(world, node)));
    for _ in 0..800 {
        if starts().iter().all(|&start| start >= Some(end)) {
            return;
        }
        world.run_for(Duration::from_millis(250));
    }
    panic!("the logs start at {:?}, and not at {end}: {:?}", starts(), health(world, nodes[0]).causes);
}

/// Waits until the store has what the lists reach, and nothing else.
#[track_caller]
fn await_tidy(world: &World, node: u32, store: &SimStore) {
    let complaint = || {
        let broker = world.node(node).broker(0).unwrap();
        audit(&broker.inspect().metadata(), store).err()
    };
    for _ in 0..280 {
        if complaint().is_none() {
            return;
        }
        world.run_for(Duration::from_secs(1));
    }
    panic!("{:?}", complaint());
}

fn metric(world: &World, node: u32, name: &str) -> u64 {
    let text = world.call(node, 0, async |broker, context| broker.metrics().scrape(&context).await.unwrap());
    let lines = text.lines().filter(|line| line.starts_with(&format!("weirline_{name}")));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[track_caller]
fn await_cause(world: &World, node: u32, part: &str) {
    eventually(world, part, || health(world, node).causes.iter().any(|cause| cause.contains(part)));
}
